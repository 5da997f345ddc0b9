"""Run a weightless clone of a model on a tiny batch, with stubs for its layers and head, to learn what its code allows.

Its layers may be given a stand-in for a mask only if the code round them just passes masks on. Padding may be dropped
only if the call then has the results and the gradients that it has with the padding, and keeps nothing on the side.
"""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._home import home
from liger_dist._internals.modules import is_wrapper_name, unwrapped
from liger_dist._internals.transformers import supports_sdpa
from liger_dist._types import Kwargs
from liger_dist.engines.live import weights_of
from liger_dist.fuse.callers import Anyone, Classifier
from liger_dist.fuse.sample_batch import LABELS, REAL, media_in, sample_batch
from liger_dist.head.causal_loss import counted
from liger_dist.head.lazy_logits import LazyLogits, LogitsRecipe, Source
from liger_dist.layers.attention.form import calls_attention
from liger_dist.layers.call import ArgumentKind, CallForm, MaskKind, kinds_of
from liger_dist.layers.trial import TrialCache, Untouchable, is_shared
from liger_dist.probe.clone import Stub, overlapping, weightless_clone
from liger_dist.probe.code import features
from liger_dist.probe.followed import Followed
from liger_dist.probe.samples import isolated, probing, sample
from liger_dist.probe.tokenwise import check_causal
from liger_dist.report import Declined, declining_errors
from liger_dist.state.guard import Guard, outcome_of, result_of
from liger_dist.tokens import masks
from liger_dist.tokens.recurrent import deferring_forward

SampleCall = dict[int | str, ArgumentKind]  # a layer's arguments, by position or keyword
_HUGE = 1e6  # at the padding it passes any threshold, and no small factor hides it


class SampleMask(NamedTuple):
    number: int  # in the order in which the model asks for them


class Dropping(NamedTuple):
    """How a call may drop its padding."""

    trunk: str  # its path
    after: list[str]  # the paths of the modules that would see no padding or zeros, beside layers and head
    pads_between_layers: bool


def passes_masks_on(guard: Guard, layers: Sequence[nn.Module], arguments: Kwargs) -> list[tuple[str, SampleCall]]:
    """The paths of the `layers` to which such a call of the guard's model hands its masks, and how it calls each.

    Raises `Declined` if it does more with them.
    """
    dry_run = _DryRun(guard, None, layers)
    dry_run.run(arguments)
    return list(zip(dry_run.layers, dry_run.calls, strict=True))


def packed_forms(guard: Guard, layers: Sequence[nn.Module], arguments: Kwargs) -> list[tuple[str, CallForm]]:
    """The paths of the `layers` that get masks in such a call on packed rows, and the form of each one's call.

    Raises `Declined` if the model does more with its masks, or if they do not have the documents.
    """
    dry_run = _PackedDryRun(guard, None, layers)
    dry_run.run(arguments)
    # A model with nothing but recurrent layers gets the documents from the call's own positions.
    if any(mask.is_causal for mask in dry_run.asked) and any(map(calls_attention, guard.modules()[0].modules())):
        raise Declined("the model gives its masks no positions")
    return list(zip(dry_run.layers, map(dry_run.form, dry_run.calls), strict=True))


def passes_states_on(guard: Guard, layers: Sequence[nn.Module], arguments: Kwargs, count: int) -> None:
    """Raises `Declined` unless such a call gives each layer's result to the next, and does nothing else with it.

    `count` is the number of calls that `passes_masks_on` has found.
    """
    dry_run = _ChainDryRun(guard, None, layers)
    dry_run.count = count
    dry_run.run(arguments)


def attends_causally(
    guard: Guard,
    layers: Sequence[nn.Module],
    probed: Sequence[nn.Module],
    caches: SampleCall,
    arguments: Kwargs,
    kept: Literal["real", "blind"] | None = None,
) -> None:
    """Raises `Declined` if, in such a call with stock's masks, a `probed` layer reads the padding at the end of a row.

    `caches` has the types of the key-value caches that the layers get, which a dry run goes without. With `kept` the
    layer must not read other padding either: only the real tokens, or also the last pad on the left.
    """
    dry_run = _CausalDryRun(guard, None, layers)
    dry_run.probed, dry_run.caches, dry_run.kept = probed, caches, kept
    dry_run.run(arguments)


def drops_padding(
    guard: Guard, trunk: nn.Module, layers: Sequence[nn.Module], caller: Any, experts: int, must_pad: bool
) -> Dropping:
    """Raises `Declined` unless the caller's call of the guard's model may do so. With `experts`, it has router logits.

    A dry run has no images, so with those the trunk's code always gets padded rows, as where it `must_pad`.
    """

    def check(pads_between_layers: bool) -> Dropping:
        dry_run.pads_between_layers = pads_between_layers
        zeros, huge = (dry_run.run(arguments, filler) for filler in (0.0, _HUGE))
        same = [it.shape for it in whole] == [it.shape for it in zeros] == [it.shape for it in huge]
        if not same or not all(
            a.allclose(b, 1e-4, 1e-6) and b.equal(c) for a, b, c in zip(whole, zeros, huge, strict=True)
        ):
            raise Declined("something that the model returns depends on the padding")
        return Dropping(dry_run.place, dry_run.others, pads_between_layers)

    dry_run, arguments = _DryRun(guard, trunk, layers, caller, experts), caller.arguments()
    whole = dry_run.run(arguments)
    if must_pad or media_in(arguments):
        return check(True)
    joined = outcome_of(check, False)
    return check(True) if isinstance(joined, Declined) and not guard.foreign else result_of(joined)


class _DryRun:
    """With a `caller`, it has results."""

    pads_between_layers = False
    _returns_tuples = False  # whether the layers do

    def __init__(
        self, guard: Guard, trunk: nn.Module | None, layers: Sequence[nn.Module], caller: Any = None, experts: int = 0
    ) -> None:
        self._guard, self._model = guard, guard.modules()[0]
        self._layers, self._caller, self._head, self._experts = layers, caller, caller and caller.head, experts
        name = "" if trunk is None else next((name for name, it in self._model.named_modules() if it is trunk), None)
        if name is None:
            raise Declined("the model is called from inside another")
        self.place = ".".join(part for part in name.split(".") if not is_wrapper_name(part))
        self._weights = weights_of(self._model)
        self._filler: float | None = None
        self._made: list[object] = []
        self._routed: tuple[Tensor, ...] = ()
        self.layers: list[str] = []  # the paths of those that are called
        self.calls: list[SampleCall] = []  # of each of those
        self.others: list[str] = []  # the paths of what else runs from the first of them on

    def defer(self, mask: masks.Mask) -> object:
        """A mask that the model's own code can do nothing with."""
        if (asking := masks.asking_module()) is None or vars(asking) is not vars(self._trunk):
            return mask.dense
        self._made.append(masks.Whole())
        return self._made[-1]

    def run(self, arguments: Kwargs, filler: float | None = None) -> list[Tensor]:
        """All that the model returns, and for logits the hidden states that count. Last, the layers' gradient.

        With a `filler` the padding is dropped, and the trunk's outputs have random values of that size in its place.
        """
        self._filler = filler
        try:
            with probing(self._guard):
                outcome = outcome_of(isolated, self._run, arguments)
                if isinstance(outcome, Declined) and filler is None:  # perhaps its layers return tuples
                    reached, self._returns_tuples = len(self.layers), True
                    second = outcome_of(isolated, self._run, arguments)
                    outcome = outcome if isinstance(second, Declined) and len(self.layers) <= reached else second
                return result_of(outcome)
        except Declined as reason:
            if str(reason).startswith("it"):
                raise Declined(f"of the model's own forward, {reason}", reason.remedy) from None
            raise

    def _batch(self, arguments: Kwargs) -> dict[str, Any]:
        """transformers' own code only embeds images, and takes a classifier's loss of the logits that it returns."""
        classifier = self._caller if isinstance(self._caller, Classifier) else None
        forwards = (type(it).forward for it in self._model.modules() if hasattr(type(it), "config_class"))
        is_known = all(home(inspect.unwrap(forward)).startswith("transformers.") for forward in forwards)
        left_out = [*media_in(arguments), *["labels"] * bool(classifier)] if is_known else []
        given = {name: it for name, it in arguments.items() if name not in (*left_out, "output_hidden_states")}
        batch = sample_batch(given, classifier and classifier.pad_token)  # type: ignore[arg-type]
        self._needed = classifier.needed_in(batch) if classifier else counted(self._model, LABELS)
        self._kept = (REAL | self._needed).flatten().nonzero()[:, 0]
        return batch

    def _run(self, arguments: Kwargs) -> list[Tensor]:
        head, masks.thread.maker, batch = self._head, self, self._batch(arguments)
        self.layers, self.calls, self.others, self._made = [], [], [], []
        stubs = {layer: Stub(layer, partial(self._layer, layer)) for layer in self._layers}
        layers = set(stubs.values())
        if head is not None:
            stubs[unwrapped(head)] = Stub(head, _lazy_head(head))
            vars(stubs[unwrapped(head)])["weight"] = torch.empty(0, dtype=torch.float32, device="cpu")  # for its type
        what = "masks" if self._caller is None else "tokens"
        with declining_errors(f"the model does more with its {what} than pass them on"):
            copy = weightless_clone(self._model, self._weights, overlapping, "cpu", stubs.get)
            for name, module in list(copy.named_modules())[1:]:
                if module in layers or not isinstance(module, Stub):
                    module.register_forward_hook(partial(self._returns, name))
            for module in copy.modules():
                if hasattr(type(module), "config_class") and (forward := deferring_forward(module)):
                    vars(module)["forward"] = partial(forward, weakref.proxy(module))
            self._trunk = weakref.proxy(copy.get_submodule(self.place))
            self._trunk.register_forward_hook(self._after_trunk)
            with torch.random.fork_rng(devices=[]), Followed(copy, self._guard.foreign) as followed:
                self._followed: Any = weakref.proxy(followed)  # it holds the clone, which holds this
                returned = self._results(copy(**batch | _no_cache(copy)))
        if not self.layers:
            raise Declined("the model gives no layer a mask of transformers' own making")
        if self._caller is not None:
            followed.check()
        return returned

    def _results(self, output: Any) -> list[Tensor]:
        """Router logits that are returned as they are do not count: whoever reads those gets their true values."""
        if self._caller is None or not self.layers:
            return []
        if isinstance(self._caller, Anyone):
            return self._followed.finish([output["last_hidden_state"][REAL | self._needed]])
        results = _returned(output, self._needed, self._routed)
        if self._routed and any(it.shape == self._routed[0].shape for it in results):
            raise Declined("the model returns its router logits in a form of its own")
        return self._followed.finish(results)

    def _returns(self, name: str, module: nn.Module, *_: Any) -> None:
        if self.calls:
            (self.layers if isinstance(module, Stub) else self.others).append(name)

    def _layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Those before the first that gets a mask run as in stock."""
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs if args else {"hidden_states": None} | kwargs
        x, *others = given.values()
        numbers = {id(mask): number for number, mask in enumerate(self._made)}
        pairs = zip(others, kinds_of(others, REAL.shape, len(kwargs) - (not args)), strict=True)
        kinds = [SampleMask(numbers[id(value)]) if id(value) in numbers else kind for value, kind in pairs]
        has_mask, first, drop = any(id(it) in numbers for it in others), not self.calls, self._filler is not None
        if has_mask or not first:
            self.calls.append(dict(zip(given, (None, *kinds), strict=True)))
            self._check_shape(x, drop and not first and not self.pads_between_layers)
            x = self._followed.start(x) if first else x
        if drop and has_mask and (first or self.pads_between_layers):
            x = x.flatten(0, 1)[self._kept][None]
        for shared in (value for value, kind in zip(others, kinds, strict=True) if is_shared(kind)):
            shared["keys"] = x.detach()
        x = x + (x.roll(1, -1) + 1).sin()
        x = self._padded(x[0]).unflatten(0, REAL.shape) if drop and has_mask and self.pads_between_layers else x
        return (x, None) if self._returns_tuples else x

    def _padded(self, x: Tensor) -> Tensor:
        if self._filler is None:
            return x
        filled = sample((REAL.numel(), x.shape[-1]), 2).detach().to(x.dtype) * self._filler
        return filled.index_put_((self._kept,), x)

    def _check_shape(self, x: Tensor, joined: bool) -> None:
        if x.shape[:-1] != ((1, len(self._kept)) if joined else REAL.shape):
            raise Declined("the model's hidden states are not (batch, length, width)")

    def _after_trunk(self, _: nn.Module, __: Any, output: Any) -> None:
        self._followed.expects_loss = True
        if self._caller is not None:
            states, is_padded = output["last_hidden_state"], self._filler is None or self.pads_between_layers
            self._check_shape(states, not is_padded)
            states = states.flatten(0, 1)[self._kept if is_padded and self._filler is not None else slice(None)]
            output["last_hidden_state"] = self._padded(states).unflatten(0, REAL.shape)
        if self._experts:
            logits = sample((REAL.numel(), self._experts), 0).detach()
            output["router_logits"] = self._routed = 2 * (
                self._padded(logits if self._filler is None else logits[self._kept]),
            )


class _CausalDryRun(_DryRun):
    """It supplies each layer's arguments, for a probe of that layer's own code."""

    probed: Sequence[nn.Module]
    caches: dict[int | str, Any]
    kept: str | None

    def defer(self, mask: masks.Mask) -> object:
        self._made.append(mask.dense)
        return mask.dense

    def _layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(enumerate(args)) | kwargs | {name: TrialCache(kind, []) for name, kind in self.caches.items()}
        x = given.pop(0 if args else "hidden_states")
        others = (
            [given[index] for index in range(1, len(args))],
            {key: it for key, it in given.items() if type(key) is str},
        )
        kept = self.kept and (REAL if self.kept == "real" else REAL | self._needed)
        if layer in self.probed and (
            reason := outcome_of(isolated, check_causal, layer, self._weights, x, REAL, *others, kept)
        ):
            raise reason.within(f"of a {type(layer).__name__}")
        return super()._layer(layer, *args, **kwargs)


class _PackedDryRun(_DryRun):
    """With no padding, the sample's positions make several documents of each row."""

    def _batch(self, arguments: Kwargs) -> dict[str, Any]:
        self.asked: list[masks.Mask] = []
        return super()._batch(arguments) | {"attention_mask": None}

    def defer(self, mask: masks.Mask) -> object:
        made = super().defer(mask)
        self.asked += [mask] * isinstance(made, masks.Whole)
        return made

    def _layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._width = (args[0] if args else kwargs["hidden_states"]).shape[-1]
        return super()._layer(layer, *args, **kwargs)

    def form(self, call: SampleCall) -> CallForm:
        has_choice = supports_sdpa(self._model)
        of_masks = [MaskKind(mask.backend, has_choice, has_blind_tokens=False) for mask in self.asked]
        kinds = tuple(of_masks[it.number] if type(it) is SampleMask else it for it in call.values())
        keywords = tuple(name for name in call if isinstance(name, str))
        return CallForm(keywords, kinds, torch.float32, torch.device("cpu"), self._width, None)


class _ChainDryRun(_DryRun):
    """Each layer but the last returns something that can only be passed on."""

    count: int  # of the layers
    _states: Tensor
    _random: Tensor

    def _run(self, arguments: Kwargs) -> list[Tensor]:
        self._given: list[weakref.ref[Untouchable]] = []
        return super()._run(arguments)

    def _layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.pop("hidden_states")
        if self._given:
            is_kept = any(it() is not None for it in self._given[:-1])
            if x is not self._given[-1]() or is_kept or not torch.get_rng_state().equal(self._random):
                raise Declined("the model does more between its layers than pass their results on")
            x = self._states
        self._states, self._random = super()._layer(layer, x, *args[1:], **kwargs), torch.get_rng_state()
        if type(self._states) is not Tensor:
            raise Declined("its layers return more than hidden states")
        if not 0 < len(self.calls) < self.count:
            return self._states
        self._given.append(weakref.ref(result := Untouchable()))
        return result

    def _results(self, output: Any) -> list[Tensor]:
        if len(self.calls) != self.count or any(it() is not None for it in self._given):
            raise Declined("the model keeps the results of its layers")
        return []


class _Head(Source):
    """Its loss is the cross-entropy of a few made-up logits, and whole ones cannot be had."""

    def build(self, use: str) -> Tensor:
        raise Declined(f"the model needs its logits whole ({use})")

    def cross_entropy(self, logits: LazyLogits, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return F.cross_entropy(logits.recipe.hidden[:, :3], target, *args, **kwargs)


def _lazy_head(head: nn.Module) -> Callable[[Tensor], LazyLogits]:
    source = _Head()
    source.vocabulary = max((features(module) or (0, 0))[1] for module in head.modules())
    return lambda hidden: LazyLogits(source, LogitsRecipe(hidden, hidden.dtype, hidden.device))


def _no_cache(model: nn.Module) -> dict[str, bool]:
    parameters = inspect.signature(model.forward).parameters.values()
    return {"use_cache": False} if any(it.name == "use_cache" or it.kind is it.VAR_KEYWORD for it in parameters) else {}


def _returned(output: Any, needed: Tensor, but: object) -> list[Tensor]:
    if output is but:
        return []
    if isinstance(output, LazyLogits):
        return [output.recipe.hidden[needed]]
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        output = vars(output)
    if isinstance(output, Mapping | tuple | list):
        items = output.values() if isinstance(output, Mapping) else output
        return [tensor for item in items for tensor in _returned(item, needed, but)]
    return [output] if isinstance(output, Tensor) else []
