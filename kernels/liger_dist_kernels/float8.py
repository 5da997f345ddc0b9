"""Casts to e4m3 with a scale for each row or for each column, as `liger_dist/ops/_float8.py` defines them."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import ON_HOST
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2

ROW_BLOCK, TILE_ROWS, TILE_COLUMNS, TALL_ROWS = 4096, 128, 64, 512  # not tuned


@triton.jit
def _sizes(x: tl.tensor) -> tl.tensor:
    """As integers, so that a NaN is the largest."""
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale_and_inverse(most: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    exponent = tl.maximum(((tl.minimum(most, 0x7F800000) + 0x1FFFFF) >> 23) - 8, 1)
    scale = tl.where(most < 0x7F800000, exponent << 23, 0x7FC00000).to(tl.float32, bitcast=True)
    return scale, ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _e4m3(x: tl.tensor) -> tl.tensor:
    """As bytes. The interpreter's own cast rounds otherwise than a card's."""
    if ON_HOST:
        size = _sizes(x)
        normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3)
        small = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 15
        code = tl.minimum(tl.where(size < 121 << 23, small, normal), 0x7E)
        return (code | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
    else:
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)


@triton.jit
def _rows(
    out: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    first_stride: tl.tensor,
    second_stride: tl.tensor,
    third_stride: tl.tensor,
    ENDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """ENDS has 0, and where each part ends in a row of `out`. A row is read twice, the second time from the cache."""
    row, at = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    parts = first + row * first_stride, second + row * second_stride, third + row * third_stride
    most = tl.zeros((BLOCK,), tl.int32)
    for part in tl.static_range(3):
        for start in range(0, ENDS[part + 1] - ENDS[part], BLOCK):
            x = tl.load(parts[part] + start + at, start + at < ENDS[part + 1] - ENDS[part], 0.0)
            most = tl.maximum(most, _sizes(x))
    scale, inverse = _scale_and_inverse(tl.max(most))
    tl.store(scales + row, scale)
    for part in tl.static_range(3):
        for start in range(0, ENDS[part + 1] - ENDS[part], BLOCK):
            inside = start + at < ENDS[part + 1] - ENDS[part]
            x = tl.load(parts[part] + start + at, inside, 0.0).to(tl.float32)
            tl.store(out + row * ENDS[3] + ENDS[part] + start + at, _e4m3(x * inverse), inside)


@triton.jit
def _column_maxima(
    x: tl.tensor,
    maxima: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    TALL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    column, most = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, TALL, ROWS):
        row = (tl.program_id(0) // across).to(tl.int64) * TALL + start + tl.arange(0, ROWS)[:, None]
        most = tl.maximum(most, _sizes(tl.load(x + row * stride + column, (row < count) & (column < width), 0.0)))
    tl.atomic_max(maxima + column, tl.max(most, 0), column < width, sem="relaxed")


@triton.jit
def _transposed(
    x: tl.tensor,
    maxima: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    filled: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The rows from `count` to `filled` are zeros."""
    across = tl.cdiv(width, COLUMNS)
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    scale, inverse = _scale_and_inverse(tl.load(maxima + column, column < width, 0))
    tl.store(scales + column, scale, column < tl.where(tl.program_id(0) < across, width, 0))
    tile = tl.load(x + row * stride + column, (row < count) & (column < width), 0.0).to(tl.float32)
    tl.store(out + column * out_stride + row, _e4m3(tile * inverse), (row < filled) & (column < width))


def by_rows(parts: Sequence[Tensor], out: Tensor, scales: Tensor) -> None:
    """Up to three matrices side by side. Here and below their rows are dense, and `out` is contiguous bytes."""
    widths, given = [*(it.shape[1] for it in parts), 0, 0], (*parts, parts[0], parts[0])[:3]
    ends, block = (0, widths[0], sum(widths[:2]), sum(widths)), min(next_power_of_2(max(widths)), ROW_BLOCK)
    launch(_rows, (len(out),), out, scales, *given, *(it.stride(0) for it in given), ENDS=ends, BLOCK=block)


def by_columns(parts: Sequence[Tensor], out: Tensor, scales: Tensor) -> None:
    """Matrices above each other, transposed. What is left of the rows of `out` becomes zeros."""
    maxima, width, done = torch.zeros_like(scales, dtype=torch.int32), len(out), 0
    across, tile = cdiv(width, TILE_COLUMNS), {"ROWS": TILE_ROWS, "COLUMNS": TILE_COLUMNS}
    for x in parts:
        grid = (across * cdiv(len(x), TALL_ROWS),)
        launch(_column_maxima, grid, x, maxima, len(x), width, x.stride(0), TALL=TALL_ROWS, **tile)
    for index, x in enumerate(parts, 1):
        filled = len(x) if index < len(parts) else out.shape[1] - done
        sizes = len(x), filled, width, x.stride(0), out.stride(0)
        launch(_transposed, (across * cdiv(filled, TILE_ROWS),), x, maxima, out[:, done:], scales, *sizes, **tile)
        done += len(x)
