"""A fused forward that steps aside when its module is no longer the one that was probed."""

from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import nn

from liger_dist._home import home
from liger_dist._internals.engines import known_to_zero3
from liger_dist._internals.modules import any_hook, foreign_hook, only_moved
from liger_dist.config import Config
from liger_dist.engines.zero3 import children_muted
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.pending import expect_recompute
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Fusion, Patch, is_stock, own_forward, patch_of, patches
from liger_dist.report import Declined
from liger_dist.state.guard import Guard

_Fused = TypeVar("_Fused", bound="FusedModule")


class FusedModule(Patch):
    """`bypassed` names the children that the fused form never calls."""

    _wraps_anything = False
    _guard: Guard | None = None
    _is_as_probed = True

    def __init__(self, module: nn.Module, bypassed: Sequence[str] = ()) -> None:
        super().__init__(module)
        if not hasattr(type(module).forward, "__code__"):
            raise Declined(self.unreached)
        inside = (pair for name in bypassed for pair in module.get_submodule(name).named_modules(prefix=name))
        self.bypassed = dict(inside)
        self._guard = self._new_guard()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_guard": None}

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """It changes nothing. None for a module of another kind; `Declined` for one that cannot be fused."""
        raise NotImplementedError

    def recognised(self) -> object:
        """What the probe has found the module to compute."""
        raise NotImplementedError

    def _new_guard(self, *more: object) -> Guard | None:
        """The probes cover both modes."""
        return Guard([self.module, *self.bypassed.values()], *more, calls=False, ignored=["training"])

    def others_code(self, fusion: Fusion) -> str | None:
        """What of somebody else's the fused form would bypass."""
        for path, child in self.bypassed.items():
            if hook := foreign_hook(child):
                return f"its child `{path}` has a hook ({hook}), which the fused form would bypass"
            if reason := own_forward(child, fusion) or (None if only_moved(child) else "it has a hook"):
                return f"the fused form would bypass its child `{path}`, and {reason}"
        return None

    def is_as_probed(self) -> bool:
        """After any change to what its code may read, the module is probed again."""
        if self._guard is None or not self._guard.holds():
            try:
                now = self.of(self.module)
            except Declined:
                now = None
            self._is_as_probed = now is not None and now.recognised() == self.recognised()
            self.bypassed = self.bypassed if now is None else now.bypassed
            self._guard = self._new_guard()
        return self._is_as_probed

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
        if obstacle := mode_obstacle() or self.obstacle():
            self.fall_short(self.part, "runs unfused", str(obstacle), obstacle.remedy)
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
        self.fall_short(self.part, "runs unfused", reason, "give it plain tensors in bf16, fp16 or fp32")
        return self.stock(*args, **kwargs)

    def cost(self, width: int, precision: Precision) -> Part | None:
        """For the planner, where it differs from that of the module's own code. `width` is the stream's."""
        return None


def check_bypass(module: nn.Module, forward: object = None) -> None:
    """Raises `Declined` if a call of `module` runs anything but `forward`, or by default its class's."""
    if hook := any_hook(module):
        raise _hooked(module, hook)
    kind = type(module)
    patched = kind in (nn.Dropout, nn.Identity) and home(kind.forward) != kind.__module__  # no probe looks at these
    if patched or module.__dict__.get("forward") != forward:
        raise _replaced(module)


def check_no_hook(module: nn.Module) -> None:
    """Raises `Declined` if it has one that may read a tensor."""
    if hook := foreign_hook(module, captures=False):
        raise _hooked(module, hook)


def check_own_code(modules: Iterable[nn.Module], fusion: Fusion) -> None:
    """Raises `Declined` if anybody but an engine would see other shapes than stock's go through these modules."""
    for module in modules:
        check_no_hook(module)
        ours = [patch for patch in patches(module) if patch.slot == "forward" and patch.ensure_installed()]
        replaced = not is_stock(module, ours[0].previous, fusion) if ours else own_forward(module, fusion)
        if replaced or not only_moved(module):
            raise _replaced(module)


def _hooked(module: nn.Module, hook: str) -> Declined:
    return Declined(f"a {type(module).__name__} has a hook ({hook})", "remove it while you train")


def _replaced(module: nn.Module) -> Declined:
    return Declined(f"something has replaced the forward of a {type(module).__name__}", "undo that")


class NotFused(Declined):
    """`apply` has put no fused form on a module. Only the config tells whether the user can change that."""

    def __init__(self, module: nn.Module, kind: type[FusedModule]) -> None:
        super().__init__(f"its {type(module).__name__} is not fused")
        self.part = kind.part

    def under(self, config: Config) -> Declined:
        if getattr(config, self.part or "enabled"):
            return Declined(f"{self}, since it was of no form that we know when `apply` ran")
        return Declined(str(self), f'set "{self.part}": true')


def fused_patch(module: nn.Module, kind: type[_Fused]) -> _Fused:
    """The patch of `module`. Raises `Declined` unless calling `module` would run that one's fused form and no more."""
    patch = patch_of(module, kind)
    if patch is None:
        raise NotFused(module, kind)
    if not patch.ensure_installed():
        raise Declined(f"its {type(module).__name__} is not fused: {own_forward(module, patch.fusion)}", "undo that")
    check_bypass(module, patch.entry)
    if obstacle := patch.obstacle():
        raise Declined(f"its {type(module).__name__} is not fused: {obstacle}", obstacle.remedy)
    return patch
