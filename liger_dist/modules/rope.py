"""The forward of an attention module whose RoPE calls are fused."""

from types import FunctionType
from typing import Any

from torch import nn

from liger_dist._internals.transformers import kernel_functions
from liger_dist.patches.fused import FusedModule
from liger_dist.patches.patch import Fusion, own_forward
from liger_dist.probe.rope import rebound
from liger_dist.probe.rope_call import last_refusal
from liger_dist.report import Declined


class FusedRope(FusedModule):
    part = "rope"

    @classmethod
    def of(cls, module: nn.Module) -> "FusedRope | None":
        forward = getattr(type(module), "forward", None)
        found = rebound(forward) if isinstance(forward, FunctionType) else None
        if found is not None and found.forward is None and found.refusal:
            raise Declined(found.refusal)
        return None if found is None or found.forward is None else cls(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies():
            return self.stock(*args, **kwargs)
        found, last_refusal.reason = rebound(type(self.module).forward), None
        result = self.stock(*args, **kwargs) if found.forward is None else found.forward(self.module, *args, **kwargs)
        if reason := last_refusal.reason if found.forward else "its function has changed since `apply`":
            self.fall_short("rope", "applies RoPE unfused", reason, Declined(reason).remedy)
        return result

    def _new_guard(self, *more: object) -> None:
        return None

    def is_as_probed(self) -> bool:
        return True  # the module's own code runs, and `rebound` watches its RoPE functions

    def others_code(self, fusion: Fusion) -> str | None:
        functions = (own_forward(function, fusion) for function in kernel_functions(self.module))
        return "it runs a hub kernel that was asked for" if any(functions) else None
