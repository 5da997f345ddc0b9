"""Count, check and pack the labels in one launch. The first GEMM waits for this, so each launch saved shows."""

import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.runtime import launch


@triton.jit(do_not_specialize=["size", "ignore_index"])
def _pack(
    labels: tl.tensor,
    index: tl.tensor,
    target: tl.tensor,
    summary: tl.tensor,
    size: tl.tensor,
    ignore_index: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    count = 0
    lowest, highest = tl.zeros((BLOCK,), tl.int64), tl.zeros((BLOCK,), tl.int64)
    for start in range(0, size, BLOCK):
        position = start + tl.arange(0, BLOCK)
        label = tl.load(labels + position, position < size, 0).to(tl.int64)
        counted = (position < size) & (label != ignore_index)
        label = tl.where(counted, label, 0)
        slot = count + tl.cumsum(counted.to(tl.int32), 0) - 1
        tl.store(index + slot, position, counted)
        tl.store(target + slot, label, counted)
        count += tl.sum(counted.to(tl.int32))
        lowest, highest = tl.minimum(lowest, label), tl.maximum(highest, label)
    tl.store(summary, count)
    tl.store(summary + 1, tl.min(lowest))
    tl.store(summary + 2, tl.max(highest))


def pack(labels: Tensor, ignore_index: int, index: Tensor, target: Tensor, summary: Tensor) -> None:
    """The positions and values of the labels that count, from the front; and their number, least and greatest."""
    launch(_pack, (1,), labels, index, target, summary, len(labels), ignore_index, BLOCK=4096, num_warps=16)
