"""Passes over the head's gradients: scale them, and sum them in fp16 rows that each carry a unit."""

import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import blocks_of, store
from liger_dist_kernels.runtime import launch, multiprocessors, next_power_of_2
from liger_dist_kernels.softmax import row_unit


@triton.jit(do_not_specialize=["parts"])
def _scale_rows(
    source: tl.tensor,
    units: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    value = tl.load(source + row * stride + columns, columns < width).to(tl.float32)
    for part in range(1, parts):
        value += tl.load(source + (part * tl.num_programs(0) + row) * stride + columns, columns < width).to(tl.float32)
    value *= tl.load(units + row)
    if index is not None:
        row = tl.load(index + row)
    store(out + row * width + columns, value, columns < width)


def scale_rows(source: Tensor, units: Tensor, out: Tensor, index: Tensor | None = None) -> None:
    """`out[index] = source * units[:, None]`. `out` is contiguous, and may lie in the memory of `source`.

    A source of three dimensions is contiguous, and is summed over the first.
    """
    parts, rows, width = (1, *source.shape)[-3:]
    launch(_scale_rows, (rows,), source, units, out, index, parts, width, source.stride(-2), **_whole_row(width))


@triton.jit
def _scale(values: tl.tensor, factor: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    by = tl.load(factor)
    if by != 1:
        for block in range(tl.program_id(0), blocks_of(size, BLOCK), tl.num_programs(0)):
            at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            store(values + at, tl.load(values + at, at < size).to(tl.float32) * by, at < size)


def scale(values: Tensor, factor: Tensor) -> None:
    """`values *= factor`. The usual factor is 1, and then no memory is touched, without the host having to know."""
    launch(_scale, (multiprocessors(values.device) * 8,), values, factor, values.numel(), BLOCK=8192, num_warps=8)


@triton.jit
def _fold(
    total: tl.tensor,
    units: tl.tensor,
    part: tl.tensor,
    part_unit: tl.tensor,
    width: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    at, inside = row * width + columns, columns < width
    value = tl.load(part + at, inside, 0.0).to(tl.float32)
    if part_unit is not None:
        value *= tl.load(part_unit)
    if not FIRST:
        value += tl.load(total + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32) * tl.load(units + row)
    unit = row_unit(tl.max(tl.abs(value)))
    tl.debug_barrier()  # every thread has read the old unit
    tl.store(units + row, unit)
    store(total + at, value * (1 / unit), inside)


def fold(total: Tensor, units: Tensor, part: Tensor, part_unit: Tensor | None, first: bool) -> None:
    """Add `part * part_unit` to the sum `total * units[:, None]`, or start it, and choose each row's unit anew."""
    rows, width = total.shape
    launch(_fold, (rows,), total, units, part, part_unit, width, FIRST=first, **_whole_row(width))


def _whole_row(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 1024, 1), 16)}
