"""A head that tensor parallelism has split by rows of the vocabulary."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from liger_dist._internals.autograd import needs_order
from liger_dist._internals.modules import unwrapped
from liger_dist._internals.parallel import split_rows
from liger_dist.ops._exchange import exchange
from liger_dist.ops._head import Head, Shard
from liger_dist.patches.patch import patches


class Split(NamedTuple):
    shard: Shard
    sizes: list[int]  # the rows of each rank
    gathers: bool  # whether the head's own call returns all the logits, or only this rank's

    @property
    def columns(self) -> int:
        return self.shard.classes if self.gathers else self.sizes[self.shard.group.rank()]

    def as_returned(self, head: Head) -> Head:
        """From this rank's rows, an ordinary head with the logits that the module returns. All ranks must call it."""
        if not self.gathers:
            return replace(head, hidden=exchange("share", head.hidden, self.shard.group))
        bias = None if head.bias is None else self._gathered(head.bias)
        return replace(head, weight=self._gathered(head.weight), bias=bias)

    def _gathered(self, rows: Tensor) -> Tensor:
        padded = torch.cat((rows, rows.new_zeros(max(self.sizes) - len(rows), *rows.shape[1:])))
        parts = exchange("gather", padded, self.shard.group)
        return torch.cat([part[:size] for part, size in zip(parts, self.sizes, strict=True)])


def split_of(head: nn.Module) -> Split | None:
    """None unless a call of `head` gives this rank's logits, or gathers those of all ranks, and does no more."""
    if not dist.is_initialized():
        return None
    linear = unwrapped(head)
    forward = vars(linear).get("forward")
    for patch in patches(linear)[::-1]:
        forward = patch.previous if forward == patch.entry else forward
    if (found := split_rows(linear, forward)) is None or not all(found[1]):
        return None
    group, sizes, gathers = found
    return Split(Shard(group, sum(sizes[: group.rank()]), sum(sizes)), sizes, gathers or len(sizes) == 1)


def all_fuse(head: nn.Module, fuses: bool, device: torch.device) -> bool:
    """Whether every rank of a split head will fuse this call. The two forms have different collectives."""
    if not needs_order() or (split := split_of(head)) is None:
        return fuses
    dist.all_reduce(flag := torch.tensor([int(fuses)], device=device), dist.ReduceOp.MIN, split.shard.group)
    return bool(flag)


def local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
