"""Sum the gradients of each row's copies, in fp32 and in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2


@triton.jit
def _sum(
    grad: tl.tensor, by_source: tl.tensor, starts: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in range(tl.load(starts + row), tl.load(starts + row + 1)):
        copy = tl.load(by_source + place).to(tl.int64)
        total += tl.load(grad + copy * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    store(out + row.to(tl.int64) * WIDTH + column, total, column < WIDTH)


def summed(grad: Tensor, by_source: Tensor, starts: Tensor) -> Tensor:
    """Row `i` sums the rows of `grad` that `by_source` names from `starts[i]` up to `starts[i + 1]`."""
    out, width = grad.new_empty(len(starts) - 1, grad.shape[1]), grad.shape[1]
    block = min(next_power_of_2(width), 1024)
    launch(_sum, (len(out), cdiv(width, block)), grad.contiguous(), by_source, starts, out, WIDTH=width, BLOCK=block)
    return out
