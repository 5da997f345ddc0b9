"""A fused forward that steps aside when its module is no longer the one that was probed."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn

from liger_dist._internals.autograd import TRANSFORMED, version
from liger_dist._internals.engines import known_to_zero3
from liger_dist._internals.modules import any_hook, buffers, descendants, foreign_hook, only_moved
from liger_dist.engines.zero3 import children_muted
from liger_dist.modules.swap import Fusion, Swap, own_forward, swap_of, swaps
from liger_dist.recognition.code import scalar_settings, settings
from liger_dist.recognition.trace import Declined
from liger_dist.recompute.cost import Part, Precision
from liger_dist.recompute.pending import expect_recompute

_T = TypeVar("_T")
_Guarded = TypeVar("_Guarded", bound="Guarded")


class Guarded(Swap):
    """`bypassed` names the children that the fused form never calls."""

    _wraps_anything = False

    def __init__(self, module: nn.Module, bypassed: Sequence[str] = ()) -> None:
        super().__init__(module)
        if not hasattr(type(module).forward, "__code__"):
            raise Declined(self.unreached)
        watched = {"__class__.forward.__code__.co_code": type(module).forward.__code__.co_code, **self._settings()}
        self.bypassed: dict[str, nn.Module] = {}
        for name in bypassed:
            for path, child in module.get_submodule(name).named_modules(prefix=name):
                watched |= {path: child} | {f"{path}.{key}": value for key, value in settings(child).items()}
                self.bypassed[path] = child
        self._read = attrgetter(*watched)
        self._probed = tuple(watched.values()) if len(watched) > 1 else next(iter(watched.values()))

    def _settings(self) -> dict[str, Any]:
        return settings(self.module)

    def others_code(self, fusion: Fusion) -> str | None:
        """What of somebody else's the fused form would bypass."""
        for path, child in self.bypassed.items():
            if hook := foreign_hook(child):
                return f"its child `{path}` has a hook ({hook}), which the fused form would bypass"
            if reason := own_forward(child, fusion) or (None if only_moved(child) else "it has a hook"):
                return f"the fused form would bypass its child `{path}`, and {reason}"
        return None

    def is_as_probed(self) -> bool:
        try:
            return self._read(self._module()) == self._probed
        except (AttributeError, RuntimeError):  # a setting was deleted, or has become a tensor
            return False

    def obstacle(self) -> Declined | None:
        """Why the fused form may not run now."""
        if not self.is_as_probed():
            return Declined("it has changed since `apply`", "call `apply` again")
        reason = self.others_code(self.fusion)
        return None if reason is None else Declined(reason, "undo that, if it should be fused")

    def applies(self) -> bool:
        """The compiler gets the stock code, which it fuses by itself."""
        if torch.compiler.is_compiling() or self.removed:
            return False
        self.reached = True
        expect_recompute()
        if obstacle := transformed() or self.obstacle():
            self.note("runs unfused", str(obstacle), obstacle.remedy)
        return obstacle is None

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.bypassed or not known_to_zero3(self.module):
            return super().stock(*args, **kwargs)
        # ZeRO-3 needs all ranks to call the same modules, and the others may be running the fused form.
        with children_muted(self.module, list(self.bypassed.values())):
            return super().stock(*args, **kwargs)

    def unusual(self, *args: Any, **kwargs: Any) -> Any:
        """`stock`, for a call that the fused form does not take."""
        reason = "it has more than one input, or a tensor of a shape, type or class that the kernels don't take"
        self.note("runs unfused", reason, "give it plain tensors in bf16, fp16 or fp32")
        return self.stock(*args, **kwargs)

    def cost(self, width: int, precision: Precision) -> Part | None:
        """For the planner, where it differs from that of the module's own code. `width` is the stream's."""
        return None


def check_bypass(module: nn.Module, forward: object = None) -> None:
    """Raises `Declined` if a call of `module` runs anything but `forward`, or by default its class's."""
    if hook := any_hook(module):
        raise _hooked(module, hook)
    if module.__dict__.get("forward") != forward:
        raise _replaced(module)


def check_own_code(modules: Iterable[nn.Module], fusion: Fusion) -> None:
    """Raises `Declined` if anybody but an engine would see other shapes than stock's go through these modules."""
    for module in modules:
        if hook := foreign_hook(module, captures=False):
            raise _hooked(module, hook)
        if not swaps(module) and own_forward(module, fusion):
            raise _replaced(module)


def _hooked(module: nn.Module, hook: str) -> Declined:
    return Declined(f"a {type(module).__name__} has a hook ({hook})", "remove it while you train")


def _replaced(module: nn.Module) -> Declined:
    return Declined(f"something has replaced the forward of a {type(module).__name__}", "undo that")


def watching_state(swap: Swap, call: Callable[[], _T]) -> _T:
    """`call()`, which will be recomputed. The first time, note it if that changes the modules, as an observer would."""

    def state() -> list[Any]:
        inside = descendants(swap.module)
        tensors = (it for module in inside for it in buffers(module).values() if it is not None)
        return [*scalar_settings(inside), *((id(it), it.is_inference() or version(it)) for it in tensors)]

    if not swap.fusion.first_time(("state", swap.name)):
        return call()
    before, result = state(), call()
    if state() != before:
        reason = "a module in it changes its own state in forward, and does so again in a recompute"
        swap.note("may get other gradients than with no checkpointing", reason, 'set "activations": "lean"')
    return result


def fused_swap(module: nn.Module, kind: type[_Guarded]) -> _Guarded:
    """The swap of `module`. Raises `Declined` unless calling `module` would run that one's fused form and no more."""
    swap = swap_of(module, kind)
    if swap is None:
        remedy = f'set "{kind.part}": true, or see the reason among the skipped modules'
        raise Declined(f"its {type(module).__name__} is not fused", remedy)
    if not swap.stand():
        raise Declined(f"its {type(module).__name__} is not fused: {own_forward(module, swap.fusion)}", "undo that")
    check_bypass(module, swap.entry)
    if obstacle := swap.obstacle():
        raise Declined(f"its {type(module).__name__} is not fused: {obstacle}", obstacle.remedy)
    return swap


def transformed() -> Declined | None:
    if TRANSFORMED.value() or torch.jit.is_tracing():
        return Declined("`torch.func` or `torch.jit.trace` is at work", "call the model outside them")
    return None
