"""int8 activations times 2-bit weights.

It computes the transpose of the product, since tensor cores take only their left operand from registers, and that is
where the weights are unpacked.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.card import generation
from liger_dist_kernels.runtime import INTERPRETED, cdiv, launch, next_power_of_2


@triton.jit(do_not_specialize=["count"])
def _matmul(
    a: tl.tensor,
    packed: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = ((tl.program_id(0) // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[None, :]
    column = (tl.program_id(0) % BLOCKS * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    sums = tl.zeros((COLUMNS, ROWS), tl.int32)
    for start in range(0, DEPTH, STEP):
        inner = start + tl.arange(0, STEP)
        at = inner[None, :].to(tl.int64) * WIDTH + column
        bits = tl.load(packed + at, (inner[None, :] < DEPTH) & (column < WIDTH), 0)
        for part in tl.static_range(4):
            x = tl.load(a + (row * 4 + part) * DEPTH + inner[:, None], (inner[:, None] < DEPTH) & (row < count), 0)
            weights = (((bits >> (2 * part)) & 3).to(tl.int8) - 1).to(tl.int8)
            sums = tl.dot(weights, x, sums, out_dtype=tl.int32)
    tl.store(out + row * WIDTH + column, sums, (row < count) & (column < WIDTH))


def runs_on(device: torch.device) -> bool:
    """Triton compiles no product of integers for NVIDIA's cards before Ampere."""
    return INTERPRETED or (generation(device) or 8) >= 8


def matmul(a: Tensor, packed: Tensor) -> Tensor:
    """Bits 2i and 2i + 1 of `packed` hold the i-th quarter of the weights' rows, each plus one."""
    (depth, width), rows = packed.shape, min(max(next_power_of_2(len(a)), 32), 128)
    out, grid = a.new_empty(len(a), width, dtype=torch.int32), (cdiv(len(a), rows) * cdiv(width, 128),)
    tile = {"ROWS": rows, "COLUMNS": 128, "STEP": 64, "num_warps": 8, "num_stages": 3}
    launch(_matmul, grid, a, packed, out, len(a), DEPTH=depth, WIDTH=width, **tile)
    return out
