"""Opaque blocks: code that we don't know runs as itself, with the norms, MLPs, experts and LoRA inside it still ours.

If it treats each token alone, but for calls of transformers' attention interface, it gets the real tokens. If not, it
alone gets its padded rows back.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import descendants, parameters
from liger_dist._internals.peft import LORA, LORA_ON_PARAMETER, kind_name
from liger_dist.engines.live import Weights
from liger_dist.layers.attention.documents import SINKS, AttentionFunction, MaskStandIn, check_within_documents
from liger_dist.layers.attention.form import calls_attention
from liger_dist.layers.attention.patch import check_takes_documents, own_forward_within_documents
from liger_dist.layers.call import ArgumentKind, CallForm, LayerCall, MaskKind, PerToken, Step, Template, fill
from liger_dist.layers.description import ChildCall, SublayerForm
from liger_dist.layers.experts import AdaptedExperts, FusedExperts
from liger_dist.layers.linear.modules import FusedLora
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.patches.fused import check_own_code
from liger_dist.patches.patch import Fusion, installing, patches, patches_in
from liger_dist.probe.samples import sample
from liger_dist.probe.tokenwise import PICKED, SAMPLE_SHAPE, Trial, check_tokenwise
from liger_dist.report import Declined
from liger_dist.tokens.cache import is_cache
from liger_dist.tokens.masks import Mask


class OwnLayer(Step):
    def run(self, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Any:
        return call.run_own_code(x)


class OwnSublayer(Step):
    def __init__(self, form: SublayerForm) -> None:
        self._calls, self._scale = (
            [(weakref.ref(it.module), (it.args, it.kwargs), it.part) for it in form.calls],
            form.scale,
        )

    def run(self, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Tensor:
        made = x
        for module, arguments, part in self._calls:
            args, kwargs = fill(arguments, (*call.values, made))
            made = cast(nn.Module, module())(*args, **kwargs)
            del args, kwargs
            made = made if part is None else made[part]
        return x + (made if self._scale == 1 else made * self._scale)


class WithRows(Step):
    """A step on padded rows, with stock's arguments. What stands at the padding is not stock's, so it must not read
    that: see `check_causal`."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def run(self, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Tensor:
        layout = cast(Mask, call.mask).layout
        return layout.unpadded(self._step.run(call.with_rows, policy, layout.refilled(x)))

    def for_warm_up(self) -> Step | None:
        return (step := self._step.for_warm_up()) and WithRows(step)


def cover_adapters(layer: nn.Module, fusion: Fusion, name: str) -> None:
    """Patch the adapters in a layer. They may come at any time after `apply`."""
    with installing:
        for path, module in layer.named_modules(prefix=name):
            if kind_name(module) in LORA and not patches(module):
                FusedLora(module).install(fusion, path)
            outermost = kind_name(module) == LORA_ON_PARAMETER and not path.endswith(".base_layer")
            if outermost and not patches(module) and any(patches_in(module, FusedExperts)):
                AdaptedExperts(module).install(fusion, path)


def check_own_call(child: ChildCall, form: CallForm, fusion: Fusion, weights: Callable[[], Weights]) -> None:
    """Raises `Declined` unless the module's own code can take the call's mask, and the joined tokens."""
    trial = _CallTrial(child, form)
    for module in descendants(child.module) if trial.attends else ():
        if calls_attention(module):
            check_takes_documents(module, fusion)
        elif any(map(calls_attention, descendants(module))):
            check_own_code([module], fusion)  # it passes the mask on
    check_tokenwise(child.module, form.width or 0, weights, trial)


def takes_mask(child: ChildCall, form: CallForm) -> bool:
    def has_mask(value: Template) -> bool:
        items = value.values() if type(value) is dict else value if type(value) in (tuple, list) else ()
        return type(value) is MaskKind or any(map(has_mask, items))

    return has_mask(fill((child.args, child.kwargs), (*form.kinds, None)))


class _CallTrial(Trial):
    """Only the arguments with an entry for each token are tensors. The code may pass the others on, and no more."""

    def __init__(self, child: ChildCall, form: CallForm) -> None:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        self._arguments, self._part, self._form = (child.args, child.kwargs), child.part, form
        self._checks: list[Callable[[], None]] = []
        self.attends = takes_mask(child, form)
        self.key = repr(fill(self._arguments, (*form.kinds, "x"))), child.part
        self.key += (form, *ALL_ATTENTION_FUNCTIONS.values()) if self.attends else ()

    def prepare(self, clone: nn.Module) -> None:
        for module in filter(calls_attention, clone.modules()) if self.attends else ():
            vars(module)["forward"] = own_forward_within_documents(module)

    def run(self, clone: nn.Module, x: Tensor, arrange: Callable[[Tensor], Tensor]) -> list[Tensor]:
        def stand_in(kind: ArgumentKind) -> object:
            if type(kind) is PerToken:
                given.append(arrange(_sample_of(kind, len(given))))
                return given[-1]
            if type(kind) is MaskKind:
                return _TrialMask(self._form, seen, given, self._checks)
            if type(kind) is tuple:
                return tuple(map(stand_in, kind))
            return (TrialCache(kind, seen) if is_cache(kind) else _Untouchable()) if isinstance(kind, type) else kind

        given, seen = list[Tensor](), list[Tensor]()
        args, kwargs = fill(self._arguments, (*map(stand_in, self._form.kinds), x))
        result = clone(*args, **kwargs)
        results = [result if self._part is None else result[self._part], *(it.transpose(1, 2) for it in seen)]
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


class _Untouchable:
    def _refuse(self, *_: object) -> NoReturn:
        raise Declined("it reads its mask, or another argument that has no entry for each token")

    __getattr__ = __bool__ = __eq__ = __ne__ = __getitem__ = __iter__ = __len__ = _refuse
    __class__ = property(_refuse)  # type: ignore[assignment]


class _TrialMask(_Untouchable, MaskStandIn):
    """Its attention treats each token alone. q, k and v count among the results, so that each must be at its place."""

    def __init__(
        self, form: CallForm, seen: list[Tensor], given: list[Tensor], checks: list[Callable[[], None]]
    ) -> None:
        self._form, self._seen, self._given, self._checks = form, seen, given, checks

    def attend(self, function: AttentionFunction, /, *args: Any, **options: Any) -> tuple[Tensor, None]:
        module, q, k, v, *rest = args
        options.pop("attention_mask", None)
        sinks = next((name for name, it in parameters(module).items() if it is options.get(SINKS, self)), None)
        own = {key for key, it in options.items() if type(it) is Tensor and not any(it is each for each in self._given)}
        if len(rest) > 1 or own or (options.get(SINKS) is not None and sinks is None):
            raise Declined("attention is given more than the model's mask")
        if k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1] or not v.shape[3] <= q.shape[3] == k.shape[3]:
            raise Declined("its queries, keys and values have shapes that `ops.attention` does not take")
        # An argument that is passed on is a type again, as it is in the form of the call.
        options = {
            key: object if issubclass(type(it), _Untouchable | TrialCache) else it for key, it in options.items()
        }
        self._checks.append(partial(check_within_documents, function, module, options, q.shape[3], sinks, self._form))
        self._seen += q, k, v
        return v.repeat_interleave(q.shape[1] // k.shape[1], 1).transpose(1, 2).contiguous(), None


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
