"""Casts to e4m3 with a scale for each row or for each column, as `liger_dist/ops/_float8.py` defines them.

A kernel that writes whole rows can cast them too: its launcher calls `reserve`, and the kernel `store_cast`.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import ON_HOST, narrow
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2

Cast = tuple[Tensor, Tensor]  # the bytes, and their scales
WIDEST_ROW = 16384  # that a program holds whole
ROW_BLOCK, TILE_ROWS, TILE_COLUMNS, TALL_ROWS, WARPS = 8192, 128, 64, 512, 4
_RESERVED = "_liger_dist_e4m3"


@triton.jit
def _sizes(x: tl.tensor) -> tl.tensor:
    """As integers, so that a NaN is the largest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _scale_and_inverse(most: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    size = tl.maximum(most, 0x0D800000).to(tl.float32, bitcast=True)  # 2^-100
    return tl.where(most < 0x7F800000, size * (1 / 448), float("nan")), tl.div_rn(448.0, size)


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
def store_cast(
    out: tl.tensor,
    scales: tl.tensor,
    tiles: tl.tuple,
    place: tl.tuple,
    dtype: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Cast one or two tiles of whole rows, side by side, as they are once rounded to `dtype`.

    `place` is their rows, their columns, and the number of all rows.
    """
    row, column, count = place
    mask = (row < count) & (column < WIDTH)
    first = tl.where(mask, narrow(tiles[0], dtype).to(tl.float32), 0.0)
    second = tl.where(mask, narrow(tiles[len(tiles) - 1], dtype).to(tl.float32), 0.0)
    scale, inverse = _scale_and_inverse(tl.max(tl.maximum(_sizes(first), _sizes(second)), 1, keep_dims=True))
    tl.store(scales + row, scale, row < count)
    out += row * (len(tiles) * WIDTH) + column
    tl.store(out, _e4m3(first * inverse), mask)
    if len(tiles) > 1:
        tl.store(out + WIDTH, _e4m3(second * inverse), mask)


@triton.jit
def _load(source: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """In fp32. `source` is a matrix, its stride, and None or the scales of its blocks, whose sizes are in BLOCKS."""
    x = tl.load(source[0] + row * source[1] + column, mask, 0.0).to(tl.float32)
    if source[2] is not None:
        x *= tl.load(source[2] + row // BLOCKS[0] * BLOCKS[2] + column // BLOCKS[1], mask, 0.0).to(tl.float32)
    return x


@triton.jit
def cast_row(
    out: tl.tensor,
    scales: tl.tensor,
    sources: tl.tuple,
    row: tl.tensor,
    ENDS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr = None,
) -> None:
    """ENDS has 0, and where each source ends in a row of `out`. A row is read twice, the second time from the cache."""
    at, most = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32)
    for part in tl.static_range(3):
        for start in range(0, ENDS[part + 1] - ENDS[part], BLOCK):
            inside = start + at < ENDS[part + 1] - ENDS[part]
            most = tl.maximum(most, _sizes(_load(sources[part], row, start + at, inside, BLOCKS)))
    scale, inverse = _scale_and_inverse(tl.max(most))
    tl.store(scales + row, scale)
    for part in tl.static_range(3):
        for start in range(0, ENDS[part + 1] - ENDS[part], BLOCK):
            inside = start + at < ENDS[part + 1] - ENDS[part]
            x = _load(sources[part], row, start + at, inside, BLOCKS)
            tl.store(out + row * ENDS[3] + ENDS[part] + start + at, _e4m3(x * inverse), inside)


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
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    ENDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sources = (first, first_stride, blocks), (second, second_stride, None), (third, third_stride, None)
    cast_row(out, scales, sources, tl.program_id(0).to(tl.int64), ENDS, BLOCK, BLOCKS)


@triton.jit(do_not_specialize=["count"])
def _column_maxima(
    x: tl.tensor,
    blocks: tl.tensor,
    maxima: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    BLOCKS: tl.constexpr,
    TALL: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    column, most = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, TALL, ROWS):
        row = (tl.program_id(0) // across).to(tl.int64) * TALL + start + tl.arange(0, ROWS)[:, None]
        tile = _load((x, stride, blocks), row, column, (row < count) & (column < width), BLOCKS)
        most = tl.maximum(most, _sizes(tile))
    tl.atomic_max(maxima + column, tl.max(most, 0), column < width, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _transposed(
    x: tl.tensor,
    blocks: tl.tensor,
    maxima: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    filled: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    out_stride: tl.tensor,
    BLOCKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The rows from `count` to `filled` are zeros."""
    across = tl.cdiv(width, COLUMNS)
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    scale, inverse = _scale_and_inverse(tl.load(maxima + column, column < width, 0))
    tl.store(scales + column, scale, column < tl.where(tl.program_id(0) < across, width, 0))
    tile = _load((x, stride, blocks), row, column, (row < count) & (column < width), BLOCKS)
    tl.store(out + column * out_stride + row, _e4m3(tile * inverse), (row < filled) & (column < width))


def _blank(like: Tensor, rows: int, width: int) -> Cast:
    return like.new_empty(rows, width, dtype=torch.uint8), like.new_empty(rows, dtype=torch.float32)


def reserve(owner: Tensor, width: int) -> Cast:
    """What the next `by_rows` that starts with this very tensor will return. The caller must fill it."""
    vars(owner)[_RESERVED] = cast = _blank(owner, len(owner), width)
    return cast


def _source(part: Any) -> tuple[Tensor, Tensor | None, tuple[int, ...] | None]:
    """A part is a matrix, or one in e4m3 with the scales of its blocks and their size."""
    if isinstance(part, Tensor):
        return part if part.stride(1) == 1 else part.contiguous(), None, None
    values, scales, block = part
    return values.contiguous(), scales.contiguous(), (*block, scales.shape[1])


def by_rows(parts: Sequence[Any]) -> Cast:
    """Up to three matrices side by side, of which only the first may have blocks."""
    if isinstance(parts[0], Tensor) and (reserved := vars(parts[0]).pop(_RESERVED, None)):
        return reserved
    matrices, (blocks, *_), (sizes, *_) = zip(*map(_source, parts), strict=True)
    widths, given = [*(it.shape[1] for it in matrices), 0, 0], (*matrices, matrices[0], matrices[0])[:3]
    ends, block = (0, widths[0], sum(widths[:2]), sum(widths)), min(next_power_of_2(max(widths)), ROW_BLOCK)
    cast = _blank(given[0], len(given[0]), ends[3])
    arguments = *cast, *given, *(it.stride(0) for it in given), blocks
    launch(_rows, (len(given[0]),), *arguments, num_warps=max(block // 512, 4), BLOCKS=sizes, ENDS=ends, BLOCK=block)
    return cast


def by_columns(parts: Sequence[Any], alignment: int) -> Cast:
    """Matrices above each other, transposed, with zeros up to the alignment."""
    sources, done = [*map(_source, parts)], 0
    total, width = sum(len(it[0]) for it in sources), sources[0][0].shape[1]
    out, scales = _blank(sources[0][0], width, total + -total % alignment)
    maxima, across = torch.zeros_like(scales, dtype=torch.int32), cdiv(width, TILE_COLUMNS)
    tile = {"ROWS": TILE_ROWS, "COLUMNS": TILE_COLUMNS, "num_warps": WARPS}
    for x, blocks, sizes in sources:
        grid = (across * cdiv(len(x), TALL_ROWS),)
        launch(
            _column_maxima, grid, x, blocks, maxima, len(x), width, x.stride(0), BLOCKS=sizes, TALL=TALL_ROWS, **tile
        )
    for index, (x, blocks, sizes) in enumerate(sources, 1):
        filled = len(x) if index < len(sources) else out.shape[1] - done
        arguments = x, blocks, maxima, out[:, done:], scales, len(x), filled, width, x.stride(0), out.stride(0)
        launch(_transposed, (across * cdiv(filled, TILE_ROWS),), *arguments, BLOCKS=sizes, **tile)
        done += len(x)
    return out, scales
