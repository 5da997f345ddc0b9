"""A recompute runs the hooks that the first run ran. Some are set for the forward pass alone, as PEFT does."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from liger_dist._internals.modules import foreign_hook, forward_hook_state, survey
from liger_dist._shadow import shadowed


def with_first_hooks(root: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which in later calls finds the users' forward hooks in `root` as they were in the first."""
    first: dict[nn.Module, dict[str, Any]] | None = None

    def call(*args: Any) -> Any:
        nonlocal first
        now = {module: forward_hook_state(module) for module in survey(root)[0] if foreign_hook(module)}
        first = now if first is None else first
        with ExitStack() as stack:
            for module in first.keys() | now.keys() if now != first else ():
                for name, table in (first.get(module) or forward_hook_state(module, only_engines=True)).items():
                    stack.enter_context(shadowed(module, name, table))
            return function(*args)

    return call
