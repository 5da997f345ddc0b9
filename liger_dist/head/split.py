"""A head that tensor parallelism has split by rows of the vocabulary."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from liger_dist._internals.autograd import needs_order
from liger_dist._internals.modules import unwrapped
from liger_dist._internals.parallel import split_rows
from liger_dist.ops._head import Shard
from liger_dist.patches.patch import patches


class Split(NamedTuple):
    shard: Shard
    columns: int  # of the logits that the head's own call returns: all, or this rank's

    @property
    def gathers(self) -> bool:
        return self.columns == self.shard.classes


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
    return Split(Shard(group, sum(sizes[: group.rank()]), sum(sizes)), sum(sizes) if gathers else sizes[group.rank()])


def all_fuse(head: nn.Module, fuses: bool, device: torch.device) -> bool:
    """Whether every rank of a split head will fuse this call. The two forms have different collectives."""
    if not needs_order() or (split := split_of(head)) is None:
        return fuses
    dist.all_reduce(flag := torch.tensor([int(fuses)], device=device), dist.ReduceOp.MIN, split.shard.group)
    return bool(flag)


def local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
