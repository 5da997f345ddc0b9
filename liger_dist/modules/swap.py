"""Replace the forward of one module instance, and put it back."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from torch import nn

# These hooks gather and release weights. They never read what a module returns as activations or logits.
_ENGINE_PACKAGES = ("deepspeed.", "torch.distributed.fsdp.", "torch.distributed._composable", "liger_dist.")
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_HOOKS = tuple(getattr(nn.modules.module, f"_global{table}") for table in _HOOK_TABLES)


class Swap:
    """A forward that lives in one module's `__dict__`, where it shadows the class's.

    It is an object and no closure, so that `deepcopy` and pickle bind the copy's forward to the copy.
    """

    part: ClassVar[str]  # what the report calls it
    of_model: ClassVar[bool] = False

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous: Callable[..., Any] | None = None
        self.removed = False
        # What stands in the module. torch.compile compiles each layer anew unless the forwards inside it are methods.
        # A whole model's only looks like one, since Accelerate binds its function to the model.
        self.forward: Callable[..., Any] = self if self.of_model else self.__call__
        if self.of_model:
            self.__func__ = _Unbound(self)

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
        state["forward"] = self.forward
        state["_replicate_for_data_parallel"] = partial(_stock_replica, self.module)
        state.setdefault("_liger_dist_swaps", []).append(self)

    def uninstall(self) -> None:
        self.removed = True


class _Unbound:
    """A swap as the function of a method. Accelerate wraps that and binds it anew, to a copy of the model too."""

    def __init__(self, swap: Swap) -> None:
        self._swap, self._position = swap, len(swaps(swap.module))

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return (self._swap if module is self._swap.module else swaps(module)[self._position])(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self._swap.module).forward)


def _stock_replica(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's `__dict__`, and a forward of ours in it would use the original's weights."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name in ("forward", "_liger_dist_swaps", "_replicate_for_data_parallel"):
        replica.__dict__.pop(name, None)
    return replica


def swaps(module: nn.Module) -> list[Swap]:
    """What is installed on `module`, innermost first."""
    return module.__dict__.get("_liger_dist_swaps", [])


def restore(module: nn.Module) -> None:
    """Take all our forwards off `module`."""
    for swap in swaps(module)[::-1]:
        take_off(swap)


def take_off(swap: Swap) -> None:
    """A forward that somebody has wrapped since stays in their chain, marked `removed`."""
    module, state = swap.module, swap.module.__dict__
    swap.uninstall()
    swaps(module).remove(swap)
    if not swaps(module):
        del state["_liger_dist_swaps"]
        state.pop("_replicate_for_data_parallel", None)
    # Accelerate parks the forward that it wraps under one of the latter names.
    for slot in ("forward", "_old_forward", "_original_forward"):
        if state.get(slot) != swap.forward:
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
        if module.__dict__[table] and (name := _first_outside(module.__dict__[table], _ENGINE_PACKAGES)):
            return name
    return _global_hook() if any(_GLOBAL_HOOKS) else None


def _global_hook() -> str | None:
    """The name of a hook on all modules. Those of torch's own counters only look, and should see what really runs."""
    return next(filter(None, (_first_outside(hooks, ("torch.",)) for hooks in _GLOBAL_HOOKS)), None)


def _first_outside(hooks: dict[int, Any], packages: tuple[str, ...]) -> str | None:
    for hook in hooks.values():
        hook = getattr(hook, "func", hook)
        if not (getattr(hook, "__module__", None) or "").startswith(packages):
            return getattr(hook, "__qualname__", type(hook).__name__)
    return None


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside FSDP1's and torch's checkpointing wrappers."""
    for name in ("_fsdp_wrapped_module", "_checkpoint_wrapped_module"):
        if name in module._modules:
            return unwrapped(getattr(module, name))
    return module


def is_sharding_unit(module: nn.Module) -> bool:
    """Whether an engine gathers the weights of this module's children for the length of its call."""
    wrapped = "_fsdp_wrapped_module" in module._modules or hasattr(type(module), "_get_fsdp_state")
    return wrapped or bool(module.__dict__.get("_z3_leaf"))


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of `module` does anything besides its forward."""
    state = module.__dict__
    if type(module).__call__ is not nn.Module.__call__ or (any(_GLOBAL_HOOKS) and _global_hook()):
        return True
    if not (state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]):
        return bool(state["_backward_pre_hooks"])
    return any(hook is not muted_hook for table in _HOOK_TABLES for hook in state[table].values())


def muted_hook(*_: Any) -> None:
    """Holds the place of an engine's hook that is not needed just now."""
