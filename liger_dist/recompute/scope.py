"""How the fused modules inside a layer learn that layer's level."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


class Scope:
    """One run of one layer. It is the layer's pack hook, and so is current exactly while it decides what is saved.

    Under any checkpoint or hooks that somebody opens further in, no scope is current, in forward and in the repeat
    alike, and the fused modules take their plain form both times.
    """

    def __init__(self, level: str, tile_tokens: int) -> None:
        self.level, self.tile_tokens = level, tile_tokens

    def __call__(self, tensor: Tensor) -> Any:
        raise NotImplementedError

    def rebuildable(self, output: Tensor, rebuild: Callable[..., Tensor], *inputs: Tensor | None) -> None:
        """Note that `output` need not be kept, since it is `rebuild(*inputs)` and those are kept anyway."""

    def no_attention(self) -> AbstractContextManager[Any]:
        """For a stretch that is known to have none, and so need not be watched for it."""
        return nullcontext()

    def node(self, save: Callable[[], Tensor], compute: Callable[[Tensor], object]) -> Tensor:
        """`save` applies an autograd function that leaves its output empty, and `compute` then fills it.

        A checkpoint's repeat stops at the last save, and so skips the computing.
        """
        out = save()
        with torch.no_grad():
            compute(out.data)
        return out


def top_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[attr-defined]


def current() -> Scope | None:
    hooks = top_hooks()
    return hooks[0] if hooks is not None and isinstance(hooks[0], Scope) and torch.is_grad_enabled() else None
