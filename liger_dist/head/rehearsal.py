"""Run a twin of a model on a tiny batch, with stubs for its layers and its head, to learn what its own code allows.

Its layers may be given a stand-in for a mask only if the code round them just passes masks on. Padding may be dropped
only if the call then has the results and the gradients that it has with the padding, and keeps nothing on the side.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._internals.modules import is_wrapper_name, unwrapped
from liger_dist.batches import masks
from liger_dist.engines.live import weights_of
from liger_dist.head.causal_loss import targets
from liger_dist.head.lazy_logits import LazyLogits, Recipe, Source
from liger_dist.recognition.followed import Followed
from liger_dist.recognition.hollow import Stub, hollow, overlapping
from liger_dist.recognition.mlp import features
from liger_dist.recognition.probe import isolated, sample
from liger_dist.recognition.tokenwise import check_causal
from liger_dist.recognition.trace import Declined

_REAL = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1, 0]], device="cpu").bool()
# The last pad on the left predicts a label, and so does each real token, even where a pad follows it.
_LABELS = torch.where(_REAL.roll(1, 1) | (_REAL & (_REAL.cumsum(1) == 1)), 2, -100)


def passes_masks_on(trunk: nn.Module, layers: Sequence[nn.Module], arguments: dict[str, Any]) -> list[str]:
    """The paths of the `layers` that such a call of `trunk` hands its masks to. `Declined` if it does more."""
    rehearsal = _Rehearsal(trunk, trunk, layers, None)
    isolated(rehearsal.run, arguments, False)
    return rehearsal.called[True]


def attends_causally(trunk: nn.Module, layers: Sequence[nn.Module], arguments: dict[str, Any]) -> None:
    """Raises `Declined` unless, in such a call with stock's masks, no layer reads the padding at the end of a row."""
    isolated(_CausalRehearsal(trunk, trunk, layers, None).run, arguments, False)


def drops_padding(
    model: nn.Module, trunk: nn.Module, layers: Sequence[nn.Module], head: Any, arguments: dict[str, Any], experts: int
) -> tuple[str, list[str]]:
    """Raises `Declined` unless such a call of `model` may do so. With `experts`, the trunk returns router logits.

    Returns the path of `trunk`, and those of the modules in it that would see no padding, beside the layers.
    """
    rehearsal = _Rehearsal(model, trunk, layers, head, experts)
    whole, dropped = (isolated(rehearsal.run, arguments, drop) for drop in (False, True))
    pairs = zip(whole, dropped, strict=False)
    if len(whole) != len(dropped) or not all(a.shape == b.shape and a.allclose(b, 1e-4, 1e-6) for a, b in pairs):
        raise Declined("something that the model returns depends on the padding")
    return rehearsal.place, rehearsal.called[False]


class _Rehearsal:
    def __init__(
        self, model: nn.Module, trunk: nn.Module, layers: Sequence[nn.Module], head: Any, experts: int = 0
    ) -> None:
        self._model, self._layers, self._head, self._experts = model, layers, head, experts
        name = next((name for name, module in model.named_modules() if module is trunk), None)
        if name is None:
            raise Declined("the model is called from inside another")
        self.place = ".".join(part for part in name.split(".") if not is_wrapper_name(part))
        self._weights = weights_of(model)
        self._needed = targets(_LABELS) != -100
        self._kept = (_REAL | self._needed).flatten().nonzero()[:, 0]
        self._drop, self._made = False, list[object]()
        self.called: dict[bool, list[str]] = {}  # the layers, and under False what else runs from the first on

    def put_off(self, _: masks.Mask) -> object:
        """A mask that the model's own code can do nothing with."""
        self._made.append(object())
        return self._made[-1]

    def run(self, arguments: dict[str, Any], drop: bool) -> list[Tensor]:
        """All that the model returns, and for logits the hidden states that count. Last, the layers' gradient."""
        model, head = self._model, self._head
        stubs = {layer: Stub(layer, partial(self._layer, layer)) for layer in self._layers}
        stubs |= {} if head is None else {unwrapped(head): Stub(head, _lazy_head(head))}
        self._drop, self.called, masks.thread.maker = drop, {True: [], False: []}, self
        try:
            copy = hollow(model, self._weights, overlapping, "cpu", stubs.get)
            trunk = copy.get_submodule(self.place)
            for name, module in list(trunk.named_modules())[1:]:
                module.register_forward_hook(partial(self._returns, name))
            trunk.register_forward_hook(self._after_trunk)
            with torch.random.fork_rng(devices=[]), Followed(copy) as followed:
                self._followed: Any = weakref.proxy(followed)  # it holds the twin, which holds this
                returned = self._results(copy(**_tiny(arguments)))
        except Declined:
            raise
        except Exception as error:
            what = "masks" if head is None else "tokens"
            raise Declined(f"the model does more with its {what} than pass them on ({type(error).__name__})") from None
        if not self.called[True]:
            raise Declined("the model calls none of its layers")
        if head is not None:
            followed.check()
        return returned

    def _results(self, output: Any) -> list[Tensor]:
        if self._head is None or not self.called[True]:
            return []
        return self._followed.finish(_returned(output, self._needed))

    def _returns(self, name: str, module: nn.Module, *_: Any) -> None:
        if isinstance(module, Stub) or self.called[True]:
            self.called[isinstance(module, Stub)].append(name)

    def _layer(self, layer: nn.Module, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if sum(any(value is mask for mask in self._made) for value in (*args, *kwargs.values())) != 1:
            raise Declined("the model does not give each layer one mask of transformers' own making")
        x, first = hidden_states, not self.called[True]
        if x.shape[:-1] != ((1, len(self._kept)) if self._drop and not first else _REAL.shape):
            raise Declined("the model's hidden states are not (batch, length, width)")
        if first:
            x = self._followed.start(x)
        if self._drop and first:
            x = x.flatten(0, 1)[self._kept][None]
        return x + (x.roll(1, -1) + 1).sin()

    def _after_trunk(self, _: nn.Module, __: Any, output: Any) -> None:
        def padded(x: Tensor) -> Tensor:
            return x.new_zeros(_REAL.numel(), x.shape[-1]).index_put_((self._kept,), x) if self._drop else x

        self._followed.expects_loss = True
        if self._head is not None:
            output["last_hidden_state"] = padded(output["last_hidden_state"].flatten(0, 1)).unflatten(0, _REAL.shape)
        if self._experts:
            logits = sample((_REAL.numel(), self._experts), 0).detach()
            output["router_logits"] = (padded(logits[self._kept] if self._drop else logits),)


class _CausalRehearsal(_Rehearsal):
    """It supplies each layer's arguments, for a probe of that layer's own code."""

    def put_off(self, mask: masks.Mask) -> object:
        self._made.append(mask.dense)
        return mask.dense

    def _layer(self, layer: nn.Module, /, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        try:
            isolated(check_causal, layer, self._weights, hidden_states, _REAL, args, kwargs)
        except Declined as reason:
            raise Declined(f"of a {type(layer).__name__}, {reason}", reason.remedy) from None
        return super()._layer(layer, hidden_states, *args, **kwargs)


class _Head(Source):
    """Its loss is the cross-entropy of a few made-up logits, and whole ones cannot be had."""

    def build(self, use: str) -> Tensor:
        raise Declined(f"the model needs its logits whole ({use})")

    def cross_entropy(self, logits: LazyLogits, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return F.cross_entropy(logits.recipe.hidden[:, :3], target, *args, **kwargs)


def _lazy_head(head: nn.Module) -> Callable[[Tensor], LazyLogits]:
    source = _Head()
    source.vocabulary = max((features(module) or (0, 0))[1] for module in head.modules())
    return lambda hidden: LazyLogits(source, Recipe(hidden, hidden.dtype, hidden.device))


def _tiny(arguments: dict[str, Any]) -> dict[str, Any]:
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
        elif value.numel() == 1 or (value.ndim <= 2 and not value.is_floating_point() and name != "logits_to_keep"):
            tiny[name] = torch.ones(value.shape, dtype=value.dtype) if value.ndim < 2 else torch.zeros_like(ids)
        else:
            _refuse(name)
    return tiny | {"attention_mask": known["attention_mask"], "use_cache": False}


def _refuse(name: str) -> NoReturn:
    raise Declined(f"the call has `{name}`, whose meaning for each token is not known")


def _returned(output: Any, needed: Tensor) -> list[Tensor]:
    if isinstance(output, LazyLogits):
        return [output.recipe.hidden[needed]]
    if isinstance(output, dict | tuple | list):
        # Router logits are there for the balancing loss, which is among the rest.
        items = [v for k, v in output.items() if k != "router_logits"] if isinstance(output, dict) else output
        return [tensor for item in items for tensor in _returned(item, needed)]
    return [output] if isinstance(output, Tensor) else []
