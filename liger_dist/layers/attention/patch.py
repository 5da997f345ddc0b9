"""The forward of an attention module that runs its own code: with RoPE fused, and within documents."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from liger_dist._internals.transformers import kernel_functions
from liger_dist._types import Args, Kwargs
from liger_dist.layers.attention import images
from liger_dist.layers.attention.form import calls_attention
from liger_dist.layers.attention.rebound import Rebound, rebound
from liger_dist.layers.attention.rope import last_refusal
from liger_dist.memory.pending import expect_recompute
from liger_dist.patches.fused import FusedModule, check_own_code
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Fusion, Patch, own_forward, patch_of
from liger_dist.report import Declined
from liger_dist.tokens.masks import Mask


class AttentionPatch(Patch):
    """It lets the module take a `Mask` in place of a dense one."""

    wraps_anything = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.removed or not isinstance(type(self.module).forward, FunctionType):
            return self.stock(*args, **kwargs)
        result = self._within_images(rebound(type(self.module).forward), False, args, kwargs)
        return result[0] if result else self.stock(*args, **kwargs)

    def _within_images(self, code: Rebound, with_rope: bool, args: Args, kwargs: Kwargs) -> tuple[Any] | None:
        """The result, if the module is a tower's and this call can be made so."""
        if code.for_images is None or not self.fusion.config.attention or self.previous is not None or mode_obstacle():
            return None
        if images.takes(self.module, code.parameters, args, kwargs) and (forward := code.forward(with_rope, True)):
            expect_recompute()
            try:
                return (forward(self.module, *args, **kwargs),)
            except Declined as reason:
                self.note("attends to each image by itself", str(reason), "")
        return None

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or Mask not in map(type, (*args, *kwargs.values())):
            return super().stock(*args, **kwargs)
        return own_forward_within_documents(self.module)(*args, **kwargs)


def own_forward_within_documents(module: nn.Module) -> Callable[..., Any]:
    forward = type(module).forward
    if not isinstance(forward, FunctionType) or (copy := rebound(forward).forward(with_rope=False)) is None:
        raise Declined(f"the forward of its {type(module).__name__} cannot be given another attention function")
    return partial(copy, module)


def check_takes_documents(module: nn.Module, fusion: Fusion) -> None:
    """Raises `Declined` unless a call of this attention module would show a `Mask` to its own code alone."""
    check_own_code([module], fusion)
    if (patch := patch_of(module, AttentionPatch)) is None or not patch.ensure_installed():
        raise Declined(f"its {type(module).__name__} has come since `apply`", "call `apply` again")
    own_forward_within_documents(module)


class FusedRope(FusedModule, AttentionPatch):
    part, label = "rope", "RoPE"

    @classmethod
    def of(cls, module: nn.Module) -> "FusedRope | None":
        if not isinstance(forward := getattr(type(module), "forward", None), FunctionType):
            return None
        if (found := rebound(forward)).calls and found.forward(with_rope=True) is not None:
            return cls(module)
        if found.refusal:
            raise Declined(found.refusal)
        return None

    @classmethod
    def fuse(cls, module: nn.Module, name: str, fusion: Fusion) -> None:
        super().fuse(module, name, fusion)
        if fusion.config.attention and calls_attention(module) and patch_of(module, cls) is None:
            AttentionPatch(module).install(fusion, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies():
            return self.stock(*args, **kwargs)
        found, last_refusal.reason = rebound(type(self.module).forward), None
        forward = found.forward(with_rope=True) if found.calls else None
        (result,) = self._within_images(found, forward is not None, args, kwargs) or (
            self.stock(*args, **kwargs) if forward is None else forward(self.module, *args, **kwargs),
        )
        if reason := last_refusal.reason if forward else "its function has changed since `apply`":
            self.fall_short("rope", "applies RoPE unfused", reason, "")
        return result

    def _new_probe_guard(self, *more: object) -> None:
        return None

    def is_as_probed(self) -> bool:
        return True  # the module's own code runs, and `rebound` watches its RoPE functions

    def others_code(self, fusion: Fusion) -> str | None:
        functions = (own_forward(function, fusion) for function in kernel_functions(self.module))
        return "it runs a hub kernel that was asked for" if any(functions) else None
