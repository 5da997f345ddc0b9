"""Replace the forward of one module instance, and put it back."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn

# These hooks gather and release weights. They never read what a module returns as activations or logits.
_ENGINE_PACKAGES = ("deepspeed.", "torch.distributed.fsdp.", "torch.distributed._composable", "liger_dist.")
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class Swap:
    """A forward that lives in one module's `__dict__`, where it shadows the class's.

    It is an object and no closure, so that `deepcopy` and pickle bind the copy's forward to the copy.
    """

    part: ClassVar[str]  # what the report calls it

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous: Callable[..., Any] | None = None
        self.removed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        """Run what the module ran before. The class is looked up now, because FSDP2 swaps it."""
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        # Trainer and `generate` choose their arguments by the signature of `forward`.
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def install(self) -> None:
        state = self.module.__dict__
        self.previous = state.get("forward")
        state["forward"] = self
        state.setdefault("_liger_dist_swaps", []).append(self)


def swaps(module: nn.Module) -> list[Swap]:
    """What is installed on `module`, innermost first."""
    return module.__dict__.get("_liger_dist_swaps", [])


def restore(module: nn.Module) -> None:
    """Take our forwards off `module`. One that somebody has wrapped since stays in their chain, marked `removed`."""
    state = module.__dict__
    for swap in reversed(state.pop("_liger_dist_swaps", [])):
        swap.removed = True
        # Accelerate parks the forward that it wraps under one of the latter names.
        for slot in ("forward", "_old_forward", "_original_forward"):
            if state.get(slot) is not swap:
                continue
            if swap.previous is not None:
                state[slot] = swap.previous
            elif slot == "forward":
                del state[slot]
            else:
                state[slot] = type(module).forward.__get__(module)


def foreign_hook(module: nn.Module) -> str | None:
    """The name of a hook on `module` that belongs to no sharding engine."""
    for table in _HOOK_TABLES:
        for hook in module.__dict__[table].values():
            hook = getattr(hook, "func", hook)
            if not (getattr(hook, "__module__", None) or "").startswith(_ENGINE_PACKAGES):
                return getattr(hook, "__qualname__", type(hook).__name__)
    return None
