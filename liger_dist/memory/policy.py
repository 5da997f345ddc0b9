"""How the fused forms inside a layer learn that layer's level."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import saved_tensor_hooks
from liger_dist.state.guard import Guard

_NOTHING = nullcontext()


class CheckpointPolicy:
    """One run of one layer. A subclass is the layer's pack hook, and so is current while it decides what is saved.

    Under any checkpoint or hooks that somebody opens further in, no policy is current, in forward and in the recompute
    alike, and the fused modules take their plain form both times.
    """

    stops_early = False  # whether it is a checkpoint, whose recompute stops once all is saved
    rebuilds = False  # whether the blocks keep only their inputs, and compute the rest again by themselves
    rebuilds_all = False  # whether they then do so even with what is expensive: attention's results, and an MLP's
    guard: Guard | None = None  # of the layer, if modules in it run their own code

    def __init__(self, level: str, tile_tokens: int) -> None:
        self.level, self.tile_tokens = level, tile_tokens
        self.reached = "keep"  # the furthest level that has changed what the layer keeps

    @property
    def trusts_versions(self) -> bool:
        """Whether no code in the layer changes a tensor in a way that autograd cannot see."""
        return self.guard is None or not self.guard.raw

    def run(self, forward: "Callable[[CheckpointPolicy, Tensor], Any]", hidden: Tensor, only_blocks: bool) -> Any:
        """`only_blocks`: no module runs its own code, and attention keeps no more than its inputs and results."""
        return forward(self, hidden)

    def reach(self, level: str) -> None:
        if self.level != "keep" and self.reached != "mlp":
            self.reached = level

    def rebuildable(self, output: Tensor, rebuild: Callable[..., Tensor], *inputs: Tensor | None) -> None:
        """Note that `output` need not be kept, since it is `rebuild(*inputs)` and those are kept anyway."""

    def no_attention(self) -> AbstractContextManager[Any]:
        """For a stretch that is known to have none, and so need not be watched for it."""
        return _NOTHING

    def before_save(self) -> None:
        """A node is about to save its tensors, and computes its output only after `after_save`."""

    def after_save(self) -> None:
        """A recompute that now has all that it needs ends here, and so skips the layer's last GEMM."""

    def replayed(self) -> Sequence[Tensor] | None:
        """The first run's results of something that is expensive to compute. Either way, `record` them next."""
        return None

    def record(self, *results: Tensor) -> None:
        pass

    def once(self, function: Callable[[], Tensor], device: torch.device) -> Tensor:
        """`function()`, which a recompute does not repeat: all that it saves is kept. It may draw random numbers."""
        return function()

    def restore(self, out: Tensor) -> bool:
        """Fill `out` from the first run. If this is False, compute it and `record` it."""
        if (known := self.replayed()) is not None:
            out.data.copy_(known[0])
        return known is not None


def current_policy() -> CheckpointPolicy | None:
    hooks = saved_tensor_hooks()
    return (
        hooks[0] if hooks is not None and isinstance(hooks[0], CheckpointPolicy) and torch.is_grad_enabled() else None
    )
