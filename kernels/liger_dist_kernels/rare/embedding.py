"""The gradient of an embedding table, summed in fp32 over sorted ids, with no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rows import load
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2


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
    ordered, order = ids.flatten().sort(stable=True)
    arguments = grad, ordered, order, out, len(order), -1 if padding is None else padding
    launch(_sum_runs, (len(order), cdiv(width, block)), *arguments, WIDTH=width, ROWS=4, BLOCK=block)
    return out
