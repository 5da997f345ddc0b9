"""Run a weightless clone of a model on a tiny batch, with stubs for its layers and head, to learn what its code allows.

Its layers may be given a stand-in for a mask only if the code round them just passes masks on. Padding may be dropped
only if the call then has the results and the gradients that it has with the padding, and keeps nothing on the side.
"""

import dataclasses
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._internals.modules import is_wrapper_name, unwrapped
from liger_dist._types import Kwargs
from liger_dist.engines.live import weights_of
from liger_dist.head.causal_loss import targets
from liger_dist.head.lazy_logits import LazyLogits, LogitsRecipe, Source
from liger_dist.layers.call import ArgumentKind, MaskKind, kinds_of
from liger_dist.layers.opaque import TrialCache
from liger_dist.probe.clone import Stub, overlapping, weightless_clone
from liger_dist.probe.code import features
from liger_dist.probe.followed import Followed
from liger_dist.probe.samples import isolated, probing, sample
from liger_dist.probe.tokenwise import check_causal
from liger_dist.report import Declined
from liger_dist.state.guard import Guard, outcome_of
from liger_dist.tokens import masks

SampleCall = dict[
    int | str, ArgumentKind
]  # a layer's arguments, by position or keyword. `MaskKind` stands for the mask.
# The 3 rows of 7 keep 13 positions. All three are primes, so that no reshape of the joined tokens works by accident.
_REAL = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 1, 1, 0]], device="cpu").bool()
# The last pad on the left predicts a label, and so does each real token, even where a pad follows it.
_LABELS = torch.where(_REAL.roll(1, 1) | (_REAL & (_REAL.cumsum(1) == 1)), 2, -100)
_HUGE = 1e6  # at the padding it passes any threshold, and no small factor hides it
# Numbers that differ from step to step, and whose meaning is known.
_COUNTS = ("num_items_in_batch", "max_length_q", "max_length_k")


def form_of(arguments: Kwargs) -> tuple[Hashable, ...]:
    """All of a call that a dry run depends on."""

    def kind(name: str, value: object) -> object:
        if isinstance(value, Tensor):
            return value.ndim, value.is_floating_point()
        return (type(value), value) if type(value) in (bool, int, float, str) and name not in _COUNTS else type(value)

    return tuple((name, kind(name, value)) for name, value in arguments.items())


def passes_masks_on(guard: Guard, layers: Sequence[nn.Module], arguments: Kwargs) -> list[tuple[str, SampleCall]]:
    """The paths of the `layers` to which such a call of the guard's model hands its masks, and how it calls each.

    Raises `Declined` if it does more with them.
    """
    dry_run = _DryRun(guard, None, layers, None)
    dry_run.run(arguments)
    return list(zip(dry_run.layers, dry_run.calls, strict=True))


def attends_causally(
    guard: Guard, layers: Sequence[nn.Module], probed: Sequence[nn.Module], caches: SampleCall, arguments: Kwargs
) -> None:
    """Raises `Declined` if, in such a call with stock's masks, a `probed` layer reads the padding at the end of a row.

    `caches` has the types of the key-value caches that the layers get, which a dry run goes without.
    """
    dry_run = _CausalDryRun(guard, None, layers, None)
    dry_run.probed, dry_run.caches = probed, caches
    dry_run.run(arguments)


def drops_padding(
    guard: Guard, trunk: nn.Module, layers: Sequence[nn.Module], head: Any, arguments: Kwargs, experts: int
) -> tuple[str, list[str]]:
    """Raises `Declined` unless such a call of the guard's model may do so. With `experts`, it has router logits.

    Returns the path of `trunk`, and those of the modules that would see no padding or zeros, beside layers and head.
    """
    dry_run = _DryRun(guard, trunk, layers, head, experts)
    whole, zeros, huge = (dry_run.run(arguments, filler) for filler in (None, 0.0, _HUGE))
    same = [it.shape for it in whole] == [it.shape for it in zeros] == [it.shape for it in huge]
    if not same or not all(
        a.allclose(b, 1e-4, 1e-6) and b.equal(c) for a, b, c in zip(whole, zeros, huge, strict=True)
    ):
        raise Declined("something that the model returns depends on the padding")
    return dry_run.place, dry_run.others


class _DryRun:
    def __init__(
        self, guard: Guard, trunk: nn.Module | None, layers: Sequence[nn.Module], head: Any, experts: int = 0
    ) -> None:
        self._guard, self._model = guard, guard.modules()[0]
        self._layers, self._head, self._experts = layers, head, experts
        name = "" if trunk is None else next((name for name, it in self._model.named_modules() if it is trunk), None)
        if name is None:
            raise Declined("the model is called from inside another")
        self.place = ".".join(part for part in name.split(".") if not is_wrapper_name(part))
        self._weights = weights_of(self._model)
        self._needed = targets(_LABELS) != -100
        self._kept = (_REAL | self._needed).flatten().nonzero()[:, 0]
        self._filler: float | None = None
        self._made: list[object] = []
        self._routed: tuple[Tensor, ...] = ()
        self.layers: list[str] = []  # the paths of those that are called
        self.calls: list[SampleCall] = []  # of each of those
        self.others: list[str] = []  # the paths of what else runs from the first of them on

    def defer(self, _: masks.Mask) -> object:
        """A mask that the model's own code can do nothing with."""
        self._made.append(object())
        return self._made[-1]

    def run(self, arguments: Kwargs, filler: float | None = None) -> list[Tensor]:
        """All that the model returns, and for logits the hidden states that count. Last, the layers' gradient.

        With a `filler` the padding is dropped, and the trunk's outputs have random values of that size in its place.
        """
        self._filler, self.layers, self.calls, self.others = filler, [], [], []
        try:
            with probing(self._guard):
                return isolated(self._run, arguments)
        except Declined as reason:
            if str(reason).startswith("it"):
                raise Declined(f"of the model's own forward, {reason}", reason.remedy) from None
            raise

    def _run(self, arguments: Kwargs) -> list[Tensor]:
        head, masks.thread.maker = self._head, self
        stubs = {layer: Stub(layer, partial(self._layer, layer)) for layer in self._layers}
        layers = set(stubs.values())
        stubs |= {} if head is None else {unwrapped(head): Stub(head, _lazy_head(head))}
        try:
            copy = weightless_clone(self._model, self._weights, overlapping, "cpu", stubs.get)
            for name, module in list(copy.named_modules())[1:]:
                if module in layers or not isinstance(module, Stub):
                    module.register_forward_hook(partial(self._returns, name))
            copy.get_submodule(self.place).register_forward_hook(self._after_trunk)
            with torch.random.fork_rng(devices=[]), Followed(copy, self._guard.foreign) as followed:
                self._followed: Any = weakref.proxy(followed)  # it holds the clone, which holds this
                returned = self._results(copy(**_tiny(arguments) | _no_cache(copy)))
        except Declined:
            raise
        except Exception as error:
            what = "masks" if head is None else "tokens"
            raise Declined(f"the model does more with its {what} than pass them on ({type(error).__name__})") from None
        if not self.layers:
            raise Declined("the model calls none of its layers")
        if head is not None:
            followed.check()
        return returned

    def _results(self, output: Any) -> list[Tensor]:
        """Router logits that are returned as they are do not count: whoever reads those gets their true values."""
        if self._head is None or not self.layers:
            return []
        results = _returned(output, self._needed, self._routed)
        if self._routed and any(it.shape == self._routed[0].shape for it in results):
            raise Declined("the model returns its router logits in a form of its own")
        return self._followed.finish(results)

    def _returns(self, name: str, module: nn.Module, *_: Any) -> None:
        if isinstance(module, Stub) or self.layers:
            (self.layers if isinstance(module, Stub) else self.others).append(name)

    def _layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs if args else {"hidden_states": None} | kwargs
        x, *others = given.values()
        is_mask = [any(value is mask for mask in self._made) for value in others]
        if sum(is_mask) != 1:
            raise Declined("the model does not give each layer one mask of transformers' own making")
        kinds = [MaskKind if flag else it for flag, it in zip(is_mask, kinds_of(others, _REAL.shape), strict=True)]
        self.calls.append(dict(zip(given, (None, *kinds), strict=True)))
        first, drop = not self.layers, self._filler is not None
        self._check_shape(x, drop and not first)
        if first:
            x = self._followed.start(x)
        if drop and first:
            x = x.flatten(0, 1)[self._kept][None]
        return x + (x.roll(1, -1) + 1).sin()

    def _check_shape(self, x: Tensor, joined: bool) -> None:
        if x.shape[:-1] != ((1, len(self._kept)) if joined else _REAL.shape):
            raise Declined("the model's hidden states are not (batch, length, width)")

    def _after_trunk(self, _: nn.Module, __: Any, output: Any) -> None:
        def padded(x: Tensor) -> Tensor:
            if self._filler is None:
                return x
            filled = sample((_REAL.numel(), x.shape[-1]), 2).detach().to(x.dtype) * self._filler
            return filled.index_put_((self._kept,), x)

        self._followed.expects_loss = True
        if self._head is not None:
            self._check_shape(output["last_hidden_state"], self._filler is not None)
            output["last_hidden_state"] = padded(output["last_hidden_state"].flatten(0, 1)).unflatten(0, _REAL.shape)
        if self._experts:
            logits = sample((_REAL.numel(), self._experts), 0).detach()
            output["router_logits"] = self._routed = 2 * (
                padded(logits if self._filler is None else logits[self._kept]),
            )


class _CausalDryRun(_DryRun):
    """It supplies each layer's arguments, for a probe of that layer's own code."""

    probed: Sequence[nn.Module]
    caches: dict[int | str, Any]

    def defer(self, mask: masks.Mask) -> object:
        self._made.append(mask.dense)
        return mask.dense

    def _layer(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        given = dict(enumerate(args)) | kwargs | {name: TrialCache(kind, []) for name, kind in self.caches.items()}
        x = given.pop(0 if args else "hidden_states")
        others = (
            [given[index] for index in range(1, len(args))],
            {key: it for key, it in given.items() if type(key) is str},
        )
        if layer in self.probed and (
            reason := outcome_of(isolated, check_causal, layer, self._weights, x, _REAL, *others)
        ):
            raise reason.within(f"of a {type(layer).__name__}")
        return super()._layer(layer, *args, **kwargs)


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


def _tiny(arguments: Kwargs) -> dict[str, Any]:
    """`arguments` with three short rows in place of the batch."""
    ids = torch.arange(_REAL.numel()).view(_REAL.shape) % 5 + 3
    known = {"input_ids": ids, "attention_mask": _REAL.long(), "labels": _LABELS, "shift_labels": targets(_LABELS)}
    known["position_ids"] = (_REAL.cumsum(1) - 1).clamp(min=0)
    tiny = {}
    for name, value in arguments.items():
        if "Cache" in type(value).__name__:
            raise Declined("the call has a key-value cache", "pass none")
        if not isinstance(value, Tensor):
            tiny[name] = value if value is None or type(value) in (bool, int, float, str) else _refuse(name)
        elif name in known and value.ndim == 2:
            tiny[name] = known[name]
        elif name == "inputs_embeds":
            tiny[name] = sample((*_REAL.shape, value.shape[-1]), 0).detach()
        elif value.ndim < 2 and (value.numel() == 1 or not value.is_floating_point()) and name != "logits_to_keep":
            tiny[name] = torch.full(value.shape, 0.7 if value.is_floating_point() else 1, dtype=value.dtype)
        elif (
            value.ndim == 2 and not value.is_floating_point()
        ):  # as a factor, neither it nor its reverse hides the padding
            tiny[name] = (ids * 0 if name.endswith("token_type_ids") else ids % 2).to(value.dtype)
        else:
            _refuse(name)
    return tiny | {"attention_mask": known["attention_mask"]}


def _no_cache(model: nn.Module) -> dict[str, bool]:
    parameters = inspect.signature(model.forward).parameters.values()
    return {"use_cache": False} if any(it.name == "use_cache" or it.kind is it.VAR_KEYWORD for it in parameters) else {}


def _refuse(name: str) -> NoReturn:
    raise Declined(f"the call has `{name}`, whose meaning for each token is not known")


def _returned(output: Any, needed: Tensor, but: object) -> list[Tensor]:
    if output is but:
        return []
    if isinstance(output, LazyLogits):
        return [output.recipe.hidden[needed]]
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        output = vars(output)
    if isinstance(output, dict | tuple | list):
        items = output.values() if isinstance(output, dict) else output
        return [tensor for item in items for tensor in _returned(item, needed, but)]
    return [output] if isinstance(output, Tensor) else []
