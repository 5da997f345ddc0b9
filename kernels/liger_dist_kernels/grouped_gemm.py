"""Grouped GEMMs that `grouped_mm` lacks: with one narrow side, for adapters, and with one side's rows left unsorted.

Rows are contiguous and sorted by expert. `ids` has each row's expert, `ends` where each expert's rows end, and `order`
where each row is on an unsorted side. Rows that have no expert come last, and are not read. Nothing is atomic.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import dot, store
from liger_dist_kernels.rows import load, own_tile
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2

# The longest side of a tile of 16-bit elements, and the stages. They are not tuned.
_SIDE, _STAGES = 64, 3
# With an unsorted side, on Hopper.
LARGE = {"ROWS": 128, "BLOCK": 256, "STEP": 64, "num_warps": 8}
_INDEXED_STAGES = 7  # half of which go to the rows' numbers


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


@triton.jit(do_not_specialize=["count"])
def _unsorted_product(
    rows: tl.tensor,
    stack: tl.tensor,
    out: tl.tensor,
    scores: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    count: tl.tensor,
    expert_stride: tl.tensor,
    input_stride: tl.tensor,
    output_stride: tl.tensor,
    GATHERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each expert's rows start a new tile. The rows that have none are one more group, whose results are zeros."""
    ACROSS: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    group, down = tl.arange(0, GROUPS), tl.program_id(0) // ACROSS
    stops = tl.load(ends + group, group < EXPERTS, count)
    starts = tl.where(group > 0, tl.load(ends + group - 1, (group > 0) & (group <= EXPERTS), count), 0)
    tiles = (stops - starts + ROWS - 1) // ROWS
    after = tl.cumsum(tiles, 0)
    expert = tl.sum((after <= down).to(tl.int32))
    if expert <= EXPERTS:
        row = tl.sum(tl.where(group == expert, starts + (down - after + tiles) * ROWS, 0)) + tl.arange(0, ROWS)
        live = row < tl.sum(tl.where(group == expert, stops, 0))
        moved, row = tl.load(order + row, live, 0), tl.where(live, row, 0).to(tl.int64)
        column, inner = tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK), tl.arange(0, STEP)
        inside = (column < OUTPUTS if OUTPUTS % BLOCK else tl.full((BLOCK,), 1, tl.int1))[None, :]
        left = rows + (moved if GATHERS else row)[:, None] * INPUTS + inner[None, :]
        right = stack + expert.to(tl.int64) * expert_stride + inner[:, None] * input_stride + column * output_stride
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for _ in range(tl.where(expert < EXPERTS, INPUTS // STEP, 0)):
            total = dot(tl.load(left), tl.load(right, inside, 0.0), total)
            left, right = left + STEP, right + STEP * input_stride
        if scores is not None:
            total *= tl.where(expert < EXPERTS, tl.load(scores + moved).to(tl.float32), 0.0)[:, None]
        store(out + (row if GATHERS else moved)[:, None] * OUTPUTS + column, total, live[:, None] & inside)


@triton.jit
def _at(order: tl.tensor, row: tl.tensor, end: tl.tensor) -> tl.tensor:
    if order is not None:
        row = tl.load(order + row, row < end, 0)
    return row[:, None]


@triton.jit
def _outer(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    left_order: tl.tensor,
    right_order: tl.tensor,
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
        row = first + tl.arange(0, STEP).to(tl.int64)
        live = (row < end)[:, None]
        a = tl.load(left + _at(left_order, row, end) * HEIGHT + of_left, live & (of_left < HEIGHT), 0.0)
        b = tl.load(right + _at(right_order, row, end) * WIDTH + of_right, live & (of_right < WIDTH), 0.0)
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


def unsorted_product(
    rows: Tensor, stack: Tensor, out: Tensor, scores: Tensor | None, order: Tensor, ends: Tensor, gathers: bool
) -> None:
    """The same where `rows` is unsorted, if it `gathers`, or else `out`. The inputs are a multiple of LARGE's STEP."""
    experts, inputs, outputs = stack.shape
    launch(
        _unsorted_product,
        ((len(rows) // LARGE["ROWS"] + experts + 1) * cdiv(outputs, LARGE["BLOCK"]),),
        *(rows, stack, out, scores, order, ends, len(rows), *stack.stride()),
        **{"GATHERS": gathers, "EXPERTS": experts, "GROUPS": next_power_of_2(experts + 1)},
        **{"INPUTS": inputs, "OUTPUTS": outputs, **LARGE, "num_stages": 4},
    )


def outer(left: Tensor, right: Tensor, ends: Tensor, out: Tensor, orders: Sequence[Tensor | None] = ()) -> None:
    """`out` is, for each expert, `left.T @ right` over its rows. With `orders`, the side that has one is unsorted."""
    experts, height, width = out.shape
    tile = {"ROWS": _side(height), "BLOCK": _side(width), "STEP": _SIDE * 2 // left.itemsize, "num_stages": _STAGES}
    tile = LARGE | {"num_stages": _INDEXED_STAGES} if orders else tile
    grid = (experts * cdiv(height, tile["ROWS"]) * cdiv(width, tile["BLOCK"]),)
    launch(_outer, grid, left, right, out, *(orders or (None, None)), ends, HEIGHT=height, WIDTH=width, **tile)
