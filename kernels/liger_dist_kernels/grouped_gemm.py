"""Grouped GEMMs with one narrow side, for adapters on experts. They read the experts' bounds on the device.

Rows are contiguous and sorted by expert. `ids` has each row's expert, and `ends` where each expert's rows end. Rows
that have no expert come last, and are neither read nor written. Nothing is atomic.
"""

import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import dot, store
from liger_dist_kernels.rows import load, own_tile
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2

# The longest side of a tile of 16-bit elements, and the stages. They are not tuned.
_SIDE, _STAGES = 64, 3


@triton.jit
def _span(ends: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)


@triton.jit(do_not_specialize=["count"])
def _product(
    rows: tl.tensor,
    stack: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    expert_stride: tl.tensor,
    input_stride: tl.tensor,
    output_stride: tl.tensor,
    ADD: tl.constexpr,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A tile whose rows belong to several experts is multiplied once for each."""
    row, column, inside = own_tile(count, OUTPUTS, ROWS, BLOCK)
    experts = tl.load(ids + row, row < count, EXPERTS).to(tl.int32)
    for expert in range(tl.min(experts), tl.max(tl.where(experts < EXPERTS, experts + 1, 0))):
        start, end = _span(ends, expert)
        here, total = experts == expert, tl.zeros((ROWS, BLOCK), tl.float32)
        matrix = stack + tl.cast(expert, tl.int64) * expert_stride + column.to(tl.int64) * output_stride
        for first in range(0, tl.where(start < end, INPUTS, 0), STEP):
            inner = first + tl.arange(0, STEP)
            left = tl.load(rows + row * INPUTS + inner[None, :], here & (inner[None, :] < INPUTS), 0.0)
            at = matrix + inner[:, None].to(tl.int64) * input_stride
            total = dot(left, tl.load(at, (inner[:, None] < INPUTS) & (column < OUTPUTS), 0.0), total)
        if ADD:
            total += load(out + row * OUTPUTS + column, here & inside)
        store(out + row * OUTPUTS + column, total, here & inside)


@triton.jit
def _outer(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    ends: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    DOWN: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    expert, tile = tl.program_id(0) // (DOWN * ACROSS), tl.program_id(0) % (DOWN * ACROSS)
    of_left, of_right = tile // ACROSS * ROWS + tl.arange(0, ROWS), tile % ACROSS * BLOCK + tl.arange(0, BLOCK)
    start, end = _span(ends, expert)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(start, end, STEP):
        row = (first + tl.arange(0, STEP).to(tl.int64))[:, None]
        a = tl.load(left + row * HEIGHT + of_left[None, :], (row < end) & (of_left[None, :] < HEIGHT), 0.0)
        b = tl.load(right + row * WIDTH + of_right[None, :], (row < end) & (of_right[None, :] < WIDTH), 0.0)
        total = dot(tl.trans(a), b, total)
    at = out + (expert.to(tl.int64) * HEIGHT + of_left[:, None]) * WIDTH + of_right[None, :]
    store(at, total, (of_left[:, None] < HEIGHT) & (of_right[None, :] < WIDTH))


def _side(size: int, most: int = _SIDE) -> int:
    return min(max(next_power_of_2(size), 16), most)


def product(rows: Tensor, stack: Tensor, ids: Tensor, ends: Tensor, out: Tensor, add: bool) -> None:
    """`out` is, or with `add` gains, each row times its expert's matrix. stack: (experts, inputs, outputs)."""
    (experts, inputs, outputs), block = stack.shape, _side(stack.shape[2])
    launch(
        _product,
        (cdiv(len(rows), _SIDE) * cdiv(outputs, block),),
        *(rows, stack, out, ids, ends, len(rows), *stack.stride()),
        ADD=add,
        EXPERTS=experts,
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=_SIDE,
        BLOCK=block,
        STEP=_side(inputs, _SIDE * 2 // rows.itemsize),
        num_stages=_STAGES,
    )


def outer(left: Tensor, right: Tensor, ends: Tensor, out: Tensor) -> None:
    """`out` is, for each expert, `left.T @ right` over its rows."""
    experts, height, width = out.shape
    rows, block = _side(height), _side(width)
    grid = (experts * cdiv(height, rows) * cdiv(width, block),)
    tile = {"ROWS": rows, "BLOCK": block, "STEP": _SIDE * 2 // left.itemsize, "num_stages": _STAGES}
    launch(_outer, grid, left, right, out, ends, HEIGHT=height, WIDTH=width, **tile)
