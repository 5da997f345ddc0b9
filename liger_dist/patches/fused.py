"""The base of the patches that fuse one module. Each runs the stock code if the module is no longer as probed."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import nn

from liger_dist._home import home
from liger_dist._internals.engines import known_to_zero3
from liger_dist._internals.expert_parallel import dispatchers
from liger_dist._internals.modules import any_hook, foreign_hook, forward_slot, only_moved, only_moves_inputs
from liger_dist.config import Config
from liger_dist.engines.zero3 import children_muted
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.pending import expect_recompute
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Fusion, Patch, is_bound_stock, own_forward, patch_of, patches
from liger_dist.report import Declined
from liger_dist.state.guard import Guard, outcome_of

_Fused = TypeVar("_Fused", bound="FusedModule")


class FusedModule(Patch):
    """The patch of one kind of block. `apply` tries each subclass that has an `of` on each module.

    `bypassed` names the children that the fused form never calls.
    """

    kinds: ClassVar[list[type["FusedModule"]]] = []
    form: Any  # what the probe has found, unless the kind has a `recognised` of its own
    wraps_anything = False
    _probe_guard: Guard | None = None
    _is_as_probed = True

    def __init_subclass__(cls) -> None:
        if "of" in vars(cls):
            FusedModule.kinds.append(cls)

    def __init__(self, module: nn.Module, bypassed: Sequence[str] = ()) -> None:
        super().__init__(module)
        if not hasattr(type(module).forward, "__code__"):
            raise Declined(self.unreached)
        inside = (pair for name in bypassed for pair in module.get_submodule(name).named_modules(prefix=name))
        self.bypassed = dict(inside)
        self._probe_guard = self._new_probe_guard()

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"_probe_guard": None}

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """Return a patch for `module`, and change nothing.

        The result is None for a module of another kind. One of this kind that cannot be fused raises `Declined`.
        """
        raise NotImplementedError

    @classmethod
    def fuse(cls, module: nn.Module, name: str, fusion: Fusion) -> None:
        """Install a patch on `module` if it is of this kind, and tell the report.

        One kind's refusal does not count if another kind fuses the module, so no kind needs to know of the others.
        """
        option = cls.part or "enabled"
        patch = outcome_of(cls.of, module) if getattr(fusion.config, option) else None
        if isinstance(patch, Declined):
            if not any(other.part == option for other in patches(module)):
                fusion.skip(name, option, str(patch), patch.remedy)
        elif patch is not None:
            fusion.claim(name, option)
            # It stays installed even if other code is in its way, which may go: a hub kernel can, at `train()`.
            installed = patch.install(fusion, name).ensure_installed()
            if obstacle := patch.others_code(fusion) if installed else own_forward(module, fusion):
                patch.set_aside(obstacle, aloud=False)

    def recognised(self) -> object:
        """Return what the probe has found the module to compute, in a form that can be compared."""
        return self.form

    def _new_probe_guard(self, *more: object) -> Guard | None:
        """It ignores `training`, since the probes try both modes."""
        return Guard([self.module, *self.bypassed.values()], *more, calls=False, ignored=["training"])

    def others_code(self, fusion: Fusion) -> str | None:
        """Name the hook or the replaced forward that the fused form would bypass. None if there is none."""
        for path, child in self.bypassed.items():
            if hook := foreign_hook(child):
                return f"its child `{path}` has a hook ({hook}), which the fused form would bypass"
            if reason := own_forward(child, fusion) or (None if only_moved(child) else "it has a hook"):
                return f"the fused form would bypass its child `{path}`, and {reason}"
        return None

    def is_as_probed(self) -> bool:
        """Whether the module still computes the same. It is probed again after any change that its guard sees."""
        if self._probe_guard is None or not self._probe_guard.holds():
            now = outcome_of(self.of, self.module)
            now = None if isinstance(now, Declined) else now
            self._is_as_probed = now is not None and now.recognised() == self.recognised()
            self.bypassed = self.bypassed if now is None else now.bypassed
            self._probe_guard = self._new_probe_guard()
        return self._is_as_probed

    def obstacle(self) -> Declined | None:
        """Return the reason why the fused form may not run now, or None."""
        if not self.is_as_probed():
            return Declined("it has changed since `apply`", "call `apply` again")
        reason = self.others_code(self.fusion)
        return None if reason is None else Declined(reason, "undo that, if it should be fused")

    def is_in_effect(self) -> bool:
        return super().is_in_effect() and self.obstacle() is None

    def applies(self) -> bool:
        """Whether this call runs fused. torch.compile gets the stock code, which it fuses by itself."""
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
        """Run the stock code for a call that the fused form does not take, and note that."""
        reason = "it has more than one input, or a tensor of a shape, type or class that the kernels don't take"
        self.fall_short(self.part, "runs unfused", reason, "give it plain tensors in bf16, fp16 or fp32")
        return self.stock(*args, **kwargs)

    def cost(self, width: int, precision: Precision) -> Part | None:
        """Return the cost for the planner, or None if it is that of the stock code. `width` is the hidden size."""
        return None


def check_bypass(module: nn.Module) -> None:
    """Raises `Declined` unless a call of `module` runs its class's forward, or a patch that equals it, and no more.

    The hook of a `device_map` does not count: a block runs only on an input that is on the device of its weights.
    """
    if hook := any_hook(module):
        raise _hooked(module, hook)
    if not only_moves_inputs(module):
        raise Declined(f"Accelerate offloads a {type(module).__name__}, or has another hook on it", "undo that")
    kind, forward = type(module), module.__dict__.get(forward_slot(module))
    patched = kind in (nn.Dropout, nn.Identity) and home(kind.forward) != kind.__module__  # no probe checks these two
    ours = (patch.entry for patch in patches(module) if not patch.wraps_anything)
    if patched or not (forward in (None, *ours) or is_bound_stock(module, forward)):
        raise _replaced(module)


def check_no_hook(module: nn.Module) -> None:
    """Raises `Declined` if the module has a hook that may read a tensor."""
    if hook := foreign_hook(module, captures=False):
        raise _hooked(module, hook)


def check_own_code(modules: Iterable[nn.Module], fusion: Fusion) -> None:
    """Raises `Declined` if anybody but an engine would see other shapes than stock's go through these modules."""
    for module in modules:
        check_no_hook(module)
        ours = [patch for patch in patches(module) if patch.slot == "forward" and patch.ensure_installed()]
        replaced = not ours[0].covers_stock() if ours else own_forward(module, fusion)
        if (replaced and not dispatchers(module)) or not only_moved(module):  # a dispatcher takes any number of tokens
            raise _replaced(module)


def _hooked(module: nn.Module, hook: str) -> Declined:
    return Declined(f"a {type(module).__name__} has a hook ({hook})", "remove it while you train")


def _replaced(module: nn.Module) -> Declined:
    return Declined(f"something has replaced the forward of a {type(module).__name__}", "undo that")


def fused_patch(module: nn.Module, kind: type[_Fused], config: Config) -> _Fused:
    """Return the patch of `module`. Raises `Declined` unless a call of `module` would run just its fused form."""
    patch = patch_of(module, kind)
    if patch is None:
        if not getattr(config, kind.part or "enabled"):
            raise Declined(f"its {type(module).__name__} is not fused", f'set "{kind.part}": true')
        raise Declined(f"its {type(module).__name__} was of no form that we know when `apply` ran")
    if not patch.ensure_installed():
        raise Declined(f"its {type(module).__name__} is not fused: {own_forward(module, patch.fusion)}", "undo that")
    check_bypass(module)
    if obstacle := patch.obstacle():
        raise Declined(f"its {type(module).__name__} is not fused: {obstacle}", obstacle.remedy)
    return patch
