"""Try a call of code that we don't know on sample tokens, with stand-ins for its masks and its other arguments."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import descendants, parameters
from liger_dist.engines.live import Weights
from liger_dist.layers.attention.documents import SINKS, AttentionFunction, MaskStandIn, check_within_documents
from liger_dist.layers.attention.form import calls_attention
from liger_dist.layers.attention.patch import check_takes_documents, own_forward_within_documents
from liger_dist.layers.call import ArgumentKind, CallForm, MaskKind, PerToken, Template, fill
from liger_dist.layers.description import ChildCall
from liger_dist.layers.mixers.form import MixerForm, forward_of, may_be_mixer
from liger_dist.layers.mixers.functions import BOUNDS, within
from liger_dist.layers.mixers.patch import mixer_form
from liger_dist.patches.fused import check_own_code
from liger_dist.patches.patch import Fusion
from liger_dist.probe.samples import sample
from liger_dist.probe.tokenwise import PICKED, SAMPLE_SHAPE, Trial, check_tokenwise
from liger_dist.report import Declined
from liger_dist.tokens.cache import is_cache
from liger_dist.tokens.masks import RECURRENT


def check_own_call(
    child: ChildCall, form: CallForm, fusion: Fusion, weights: Callable[[], Weights], in_rows: bool = False
) -> None:
    """Raises `Declined` unless the module's own code can take the call's masks, and the joined tokens.

    `in_rows` asks less: that on stock's rows it mixes tokens only where stock's masks hide the padding.
    """
    kinds, mixers = masks_of(child, form), list[MixerForm]()
    recurrent = next((kind for kind in kinds if kind.backend == RECURRENT), None)
    for module in child.module.modules() if kinds else ():
        if calls_attention(module):
            check_takes_documents(module, fusion)
        elif recurrent is not None and may_be_mixer(module):
            mixers.append(mixer_form(module, form.width or 0, fusion, weights))
            if recurrent.after_padding and not mixers[-1].ignores_left_padding:
                raise Declined(f"in its {type(module).__name__}, padding leaves a trace in the tokens after it")
        elif any(calls_attention(it) or (recurrent and may_be_mixer(it)) for it in descendants(module)):
            check_own_code([module], fusion)  # it passes the mask on
    (trial := _CallTrial(child, form, mixers)).in_rows = in_rows
    check_tokenwise(child.module, form.width or 0, weights, trial)


def masks_of(child: ChildCall, form: CallForm) -> list[MaskKind]:
    def masks_in(value: Template) -> list[MaskKind]:
        items = value.values() if type(value) is dict else value if type(value) in (tuple, list) else ()
        return [value] if type(value) is MaskKind else [kind for item in items for kind in masks_in(item)]

    return masks_in(fill((child.args, child.kwargs), (*form.kinds, None)))


def is_shared(kind: ArgumentKind) -> bool:
    """Whether it is a mapping, in which a layer may leave its keys and values for later ones."""
    return isinstance(kind, type) and issubclass(kind, Mapping) and not is_cache(kind)


class _CallTrial(Trial):
    """Only the arguments with an entry for each token are tensors. The code may pass the others on, and no more."""

    def __init__(self, child: ChildCall, form: CallForm, mixers: list[MixerForm]) -> None:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        self._arguments, self._part, self._form = (child.args, child.kwargs), child.part, form
        self._checks: list[Callable[[], None]] = []
        self.attends, self._mixers = bool(masks_of(child, form)), mixers
        self.allows_dropout = not form.shares_prefixes
        self.key = repr(fill(self._arguments, (*form.kinds, "x"))), child.part, self.allows_dropout
        self.key += (form, *mixers, *ALL_ATTENTION_FUNCTIONS.values()) if self.attends else ()

    def prepare(self, clone: nn.Module) -> None:
        for module in filter(calls_attention, clone.modules()) if self.attends else ():
            vars(module)["forward"] = own_forward_within_documents(module)
        for module, mixer in zip([*filter(may_be_mixer, clone.modules())], self._mixers, strict=False):
            vars(module)["forward"] = partial(_mixer_in_a_trial, forward_of(module), mixer)

    def run(self, clone: nn.Module, x: Tensor, arrange: Callable[[Tensor], Tensor]) -> list[Tensor]:
        def stand_in(kind: ArgumentKind) -> object:
            if type(kind) is PerToken:
                given.append(arrange(_sample_of(kind, len(given))))
                return given[-1]
            if type(kind) is MaskKind:
                if kind.backend == RECURRENT:
                    return _TrialRecurrentMask(self._form.drops_padding, seen)
                return _TrialMask(self._form, seen, given, self._checks)
            if is_shared(kind) and self.attends:
                return _TrialShared(seen)
            if type(kind) is tuple:
                return tuple(map(stand_in, kind))
            return (TrialCache(kind, seen) if is_cache(kind) else Untouchable()) if isinstance(kind, type) else kind

        given, seen = list[Tensor](), list[Tensor]()
        args, kwargs = fill(self._arguments, (*map(stand_in, self._form.kinds), x))
        result = clone(*args, **kwargs)
        if self._part is None and type(result) is tuple:  # of a layer, whose weights of attention are None
            results = [it for it in result if it is not None]
        else:
            results = [result if self._part is None else result[self._part]]
        results += [it.transpose(1, 2) for it in seen]
        seen.clear()
        if any(type(it) is not Tensor or it.shape[:2] != x.shape[:2] for it in results):
            raise Declined("it does not keep its tokens as (batch, length)")
        return results

    def check(self) -> None:
        for check in self._checks:
            check()


def _sample_of(kind: PerToken, seed: int) -> Tensor:
    values = sample(
        (*SAMPLE_SHAPE, *kind.shape), 10 + seed, torch.complex64 if kind.dtype.is_complex else torch.float32
    )
    if kind.dtype.is_floating_point or kind.dtype.is_complex:
        return values.detach()
    if kind.dtype == torch.bool:
        return values > 0
    # Positions beyond any model's thresholds. The largest are among the tokens that are left out.
    return (
        values.detach().abs() * torch.where(PICKED, 2**18, 2**20).view(*SAMPLE_SHAPE, *[1] * len(kind.shape))
    ).long()


class Untouchable:
    def _refuse(self, *_: object) -> NoReturn:
        raise Declined("it reads its mask, or another argument that has no entry for each token")

    __getattr__ = __bool__ = __eq__ = __ne__ = __getitem__ = __iter__ = __len__ = _refuse
    __class__ = property(_refuse)  # type: ignore[assignment]


class _TrialMask(Untouchable, MaskStandIn):
    """Its attention treats each token alone. q, k and v count among the results, so that each must be at its place."""

    def __init__(
        self, form: CallForm, seen: list[Tensor], given: list[Tensor], checks: list[Callable[[], None]]
    ) -> None:
        self._form, self._seen, self._given, self._checks = form, seen, given, checks

    def attend(self, function: AttentionFunction, /, *args: Any, **options: Any) -> tuple[Tensor, None]:
        module, q, k, v, *rest = args
        k, v = (q if type(it) is _SharedStates else it for it in (k, v))
        options.pop("attention_mask", None)
        sinks = next((name for name, it in parameters(module).items() if it is options.get(SINKS, self)), None)
        own = {key for key, it in options.items() if type(it) is Tensor and not any(it is each for each in self._given)}
        if len(rest) > 1 or own or (options.get(SINKS) is not None and sinks is None):
            raise Declined("attention is given more than the model's mask")
        if k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1] or not v.shape[3] <= q.shape[3] == k.shape[3]:
            raise Declined("its queries, keys and values have shapes that `ops.attention` does not take")
        # An argument that is passed on is a type again, as it is in the form of the call.
        options = {key: object if issubclass(type(it), Untouchable | TrialCache) else it for key, it in options.items()}
        self._checks.append(partial(check_within_documents, function, module, options, q.shape[3], sinks, self._form))
        self._seen += q, k, v
        return v.repeat_interleave(q.shape[1] // k.shape[1], 1).transpose(1, 2).contiguous(), None


class _TrialRecurrentMask(Untouchable):
    def __init__(self, drops_padding: bool, seen: list[Tensor]) -> None:
        self.drops_padding, self.seen = drops_padding, seen


def _mixer_in_a_trial(forward: Callable[..., Any], form: MixerForm, /, *args: Any, **kwargs: Any) -> Any:
    """With its mask it keeps the documents apart, so here it mixes no tokens."""
    x, *others = *args, *kwargs.values()
    if (mask := next((it for it in others if type(it) is _TrialRecurrentMask), None)) is None:
        return forward(*args, **kwargs)
    if any(type(it) is TrialCache for it in others):
        raise Declined("it has a recurrent state in a cache", "pass use_cache=False")
    if mask.drops_padding and any(kwargs.get(name) is not None for name in BOUNDS):
        raise Declined("it is given documents beside a mask", "pass one of the two")
    if not form.joins:
        if any(type(it) is Untouchable and it is kwargs.get(name) for name in _named(forward) for it in others):
            raise Declined("a mixer is given an argument that has no entry for each token")
        return x.sin() if form.results is None else (x.sin(), *[None] * (form.results - 1))
    with within(None, seen := list[Tensor]()):
        out = forward(
            *(None if it is mask else it for it in args), **{k: None if it is mask else it for k, it in kwargs.items()}
        )
    mask.seen += (it.transpose(1, 2) for it in seen)
    return out


def _named(forward: Callable[..., Any]) -> set[str]:
    return inspect.signature(forward).parameters.keys() - BOUNDS


class _SharedStates(Untouchable):
    """The keys or the values of an earlier layer. They may be moved, and given to attention."""

    def to(self, device: torch.device) -> "_SharedStates":
        return self if type(device) is torch.device else self._refuse()


class _TrialShared(Untouchable):
    def __init__(self, seen: list[Tensor]) -> None:
        self._seen = seen

    def __getitem__(self, key: object) -> tuple[_SharedStates, _SharedStates]:  # type: ignore[override]
        return _SharedStates(), _SharedStates()

    def __setitem__(self, key: object, states: object) -> None:
        if type(states) is not tuple or [type(it) is Tensor and it.ndim for it in states] != [4, 4]:
            self._refuse()
        self._seen += states


class TrialCache:
    """It allows what a `DeferredCache` does."""

    def __init__(self, kind: type, seen: list[Tensor]) -> None:
        self._kind, self._seen = kind, seen

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> NoReturn:
        raise Declined(f"it uses `{name}` of the key-value cache", "pass use_cache=False")

    def update(self, k: Tensor, v: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        if k.ndim != 4 or k.shape[::2] != v.shape[::2]:
            raise Declined("its key-value cache is of an unusual shape", "pass use_cache=False")
        self._seen += k.detach(), v.detach()
        return k, v
