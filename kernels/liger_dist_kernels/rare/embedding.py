"""The gradient of an embedding table, summed in fp32 over sorted ids, with no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rows import load
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2

# Up to so many ids, one launch that compares all pairs sorts them sooner than the host has queued `sort`'s eighteen.
_MOST_PAIRED = 16384


@triton.jit(do_not_specialize=["count"])
def _sort(
    ids: tl.tensor, ordered: tl.tensor, order: tl.tensor, count: tl.tensor, OWN: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * OWN + tl.arange(0, OWN)
    own, before = tl.load(ids + at, at < count, 0).to(tl.int32)[:, None], tl.zeros((OWN, BLOCK), tl.int32)
    for start in range(0, count, BLOCK):
        others = (start + tl.arange(0, BLOCK))[None, :]
        other = tl.load(ids + others, others < count, 2**31 - 1).to(tl.int32)
        before += ((other < own) | ((other == own) & (others < at[:, None]))).to(tl.int32)
    place = tl.sum(before, 1)
    tl.store(ordered + place, tl.load(ids + at, at < count, 0), at < count)
    tl.store(order + place, at, at < count)


@triton.jit(do_not_specialize=["count", "skipped"])
def _sum_runs(
    grad: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    skipped: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The program at the start of each run of equal ids sums it."""
    position, columns = tl.program_id(0), (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    own = tl.load(ids + position)
    if (tl.load(ids + position - 1, position > 0, -1) != own) & (own != skipped):
        sums = tl.zeros((ROWS, BLOCK), tl.float32)
        while tl.load(ids + position, position < count, -1) == own:
            at = position + tl.arange(0, ROWS)[:, None]
            same = tl.load(ids + at, at < count, -1) == own
            sums += load(grad + tl.load(order + at, same, 0) * WIDTH + columns, same & (columns < WIDTH))
            position += ROWS
        store(out + own.to(tl.int64) * WIDTH + columns, tl.sum(sums, 0, keep_dims=True), columns < WIDTH)


def backward(grad: Tensor, ids: Tensor, rows: int, padding: int | None) -> Tensor:
    width = grad.shape[-1]
    out, block = grad.new_zeros(rows, width), min(next_power_of_2(width), 1024)
    if (count := ids.numel()) <= _MOST_PAIRED and rows < 2**31:
        ordered, order = (ids.new_empty(count, dtype=torch.int64) for _ in range(2))
        launch(_sort, (cdiv(count, 16),), ids.contiguous(), ordered, order, count, OWN=16, BLOCK=256)
    else:
        ordered, order = ids.flatten().sort(stable=True)
    arguments = grad, ordered, order, out, count, -1 if padding is None else padding
    launch(_sum_runs, (count, cdiv(width, block)), *arguments, WIDTH=width, ROWS=4, BLOCK=block)
    return out
