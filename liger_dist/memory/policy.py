"""The checkpoint policy, through which the fused modules in a layer learn that layer's level."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import saved_tensor_hooks
from liger_dist._internals.modes import unseen_by_selective_checkpoint
from liger_dist.state.guard import Guard

LayerForward = Callable[["CheckpointPolicy", Tensor], Any]  # it returns whatever the layer does


class CheckpointPolicy:
    """The policy of one run of one layer. This base class keeps everything.

    A subclass installs itself as the layer's pack hook, and `current_policy` finds it there. Under a checkpoint or
    hooks that somebody opens further in, no policy is current. The fused modules then take their plain form, in forward
    and in the recompute alike.
    """

    stops_early = False  # whether it is a checkpoint, whose recompute stops once all is saved
    rebuilds = False  # whether the blocks keep only their inputs, and compute the rest again by themselves
    rebuilds_all = False  # whether they then compute even the outputs of attention and of the MLP again
    guard: Guard | None = None  # the layer's, if modules in it run their own code

    def __init__(self, level: str, tile_tokens: int) -> None:
        self.level, self.tile_tokens = level, tile_tokens
        self.reached = "keep"  # the furthest level that has changed what the layer keeps

    @property
    def trusts_versions(self) -> bool:
        """Whether no code in the layer changes a tensor in a way that autograd cannot see."""
        return self.guard is None or not self.guard.raw

    def run(self, forward: LayerForward, hidden: Tensor, only_blocks: bool) -> Any:
        """Run the layer.

        `only_blocks` says that no module runs its own code, and that attention keeps only its inputs and results.
        """
        return forward(self, hidden)

    def reach(self, level: str) -> None:
        """Record that `level` has changed what the layer keeps."""
        if self.level != "keep" and self.reached != "mlp":
            self.reached = level

    def rebuildable(self, output: Tensor, rebuild: Callable[..., Tensor], *inputs: Tensor | None) -> None:
        """Note that `output` need not be kept, since it is `rebuild(*inputs)` and those are kept anyway."""

    def no_attention(self) -> AbstractContextManager[object]:
        """Return a context for our own ops, among which no checkpoint need look for attention or results to keep."""
        return unseen_by_selective_checkpoint()

    def before_save(self) -> None:
        """A node calls this before it saves its tensors. It computes its output only after `after_save`."""

    def after_save(self) -> None:
        """A recompute that now has all that it needs ends here, and so skips the layer's last GEMM."""

    def replayed(self) -> Sequence[Tensor] | None:
        """In a recompute, return the first run's results of an expensive call. Either way, call `record` next."""
        return None

    def record(self, *results: Tensor) -> None:
        """Keep these results for the recompute."""

    def once(self, function: Callable[[], Tensor], device: torch.device) -> Tensor:
        """Return `function()`, which may draw random numbers. A recompute skips it, so all that it saves is kept."""
        return function()

    def restore(self, out: Tensor) -> bool:
        """Fill `out` from the first run. If this returns False, compute `out` and `record` it."""
        if (known := self.replayed()) is not None:
            out.data.copy_(known[0])
        return known is not None


def current_policy() -> CheckpointPolicy | None:
    """Return the policy of the layer that is running with gradients, or None."""
    hooks = saved_tensor_hooks()
    if hooks is not None and isinstance(hooks[0], CheckpointPolicy) and torch.is_grad_enabled():
        return hooks[0]
    return None
