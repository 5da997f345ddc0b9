"""Casts to e4m3 with a scale for each row or for each column, as `liger_dist/ops/_float8.py` defines them.

A kernel that writes whole rows can cast them too: its launcher calls `reserve`, and the kernel `store_cast`.
"""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import ON_HOST, narrow
from liger_dist_kernels.runtime import Launch, by_sizes, cdiv, next_power_of_2

Cast = tuple[Tensor, Tensor]  # the bytes, and their scales
_Form = tuple[Any, ...]  # of a matrix: its rows, its width, its stride, and the three sizes of its blocks
WIDEST_ROW = 16384  # that a program holds whole
# A tile, and the rows of a program that finds maxima. On an H100 at 8192 x 14336 each cast has 93% of a copy's speed.
_ROWS, _COLUMNS, _TALL = tl.constexpr(128), tl.constexpr(64), tl.constexpr(512)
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
def _load(source: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In fp32. `source` is a matrix, its stride, and None or the scales of its blocks.

    With those it goes on with their height, their width, and how many lie side by side.
    """
    x = tl.load(source[0] + row * source[1] + column, mask, 0.0).to(tl.float32)
    if source[2] is not None:
        x *= tl.load(source[2] + row // source[3] * source[5] + column // source[4], mask, 0.0).to(tl.float32)
    return x


@triton.jit
def cast_row(
    out: tl.tensor,
    scales: tl.tensor,
    sources: tl.tuple,
    row: tl.tensor,
    ENDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """ENDS has 0, and where each source ends in a row of `out`. A row is read twice, the second time from the cache."""
    at, most = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32)
    for part in tl.static_range(len(ENDS) - 1):
        for start in range(0, ENDS[part + 1] - ENDS[part], BLOCK):
            inside = start + at < ENDS[part + 1] - ENDS[part]
            most = tl.maximum(most, _sizes(_load(sources[part], row, start + at, inside)))
    scale, inverse = _scale_and_inverse(tl.max(most))
    tl.store(scales + row, scale)
    for part in tl.static_range(len(ENDS) - 1):
        for start in range(0, ENDS[part + 1] - ENDS[part], BLOCK):
            inside = start + at < ENDS[part + 1] - ENDS[part]
            x = _load(sources[part], row, start + at, inside)
            tl.store(out + row * ENDS[len(ENDS) - 1] + ENDS[part] + start + at, _e4m3(x * inverse), inside)


@triton.jit
def _raise_maxima(maxima: tl.tensor, source: tl.tuple, count: tl.tensor, WIDTH: tl.constexpr) -> None:
    ACROSS: tl.constexpr = (WIDTH + _COLUMNS - 1) // _COLUMNS
    column, top = tl.program_id(0) % ACROSS * _COLUMNS + tl.arange(0, _COLUMNS), tl.program_id(0) // ACROSS * _TALL
    if top < count:
        most = tl.zeros((_ROWS, _COLUMNS), tl.int32)
        for start in range(0, _TALL, _ROWS):
            row = top.to(tl.int64) + start + tl.arange(0, _ROWS)[:, None]
            most = tl.maximum(most, _sizes(_load(source, row, column, (row < count) & (column < WIDTH))))
        tl.atomic_max(maxima + column, tl.max(most, 0), column < WIDTH, sem="relaxed")


@triton.jit
def _transpose(results: tl.tuple, source: tl.tuple, count: tl.tensor, filled: tl.tensor, WIDTH: tl.constexpr) -> None:
    """The rows from `count` to `filled` are zeros. It starts at the end, which the maxima have left in the cache."""
    ACROSS: tl.constexpr = (WIDTH + _COLUMNS - 1) // _COLUMNS
    out, stride, scales, maxima = results
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    column, top = tile % ACROSS * _COLUMNS + tl.arange(0, _COLUMNS), tile // ACROSS * _ROWS
    if top < filled:
        row = top + tl.arange(0, _ROWS)[:, None]
        scale, inverse = _scale_and_inverse(tl.load(maxima + column, column < WIDTH, 0))
        tl.store(scales + column, scale, column < tl.where(top == 0, WIDTH, 0))
        x = _load(source, row, column, (row < count) & (column < WIDTH))
        tl.store(out + column * stride + row, _e4m3(x * inverse), (row < filled) & (column < WIDTH))


@triton.jit(do_not_specialize=["count0", "count1", "count2"])
def _cast(
    out: tl.tensor,
    scales: tl.tensor,
    maxima: tl.tensor,
    x0: tl.tensor,
    blocks0: tl.tensor,
    x1: tl.tensor,
    blocks1: tl.tensor,
    x2: tl.tensor,
    blocks2: tl.tensor,
    count0: tl.tensor,
    count1: tl.tensor,
    count2: tl.tensor,
    stride0: tl.tensor,
    stride1: tl.tensor,
    stride2: tl.tensor,
    start1: tl.tensor,
    start2: tl.tensor,
    end: tl.tensor,
    KIND: tl.constexpr,
    PARTS: tl.constexpr,
    ENDS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Up to three matrices. If they are above each other, the second axis of the grid takes them in turn."""
    sources = (
        (x0, stride0, blocks0, BLOCKS[0], BLOCKS[1], BLOCKS[2]),
        (x1, stride1, blocks1, BLOCKS[3], BLOCKS[4], BLOCKS[5]),
        (x2, stride2, blocks2, BLOCKS[6], BLOCKS[7], BLOCKS[8]),
    )
    counts, starts, row = (count0, count1, count2), (0, start1, start2, end), tl.program_id(0).to(tl.int64)
    if KIND == "beside":
        cast_row(out, scales, sources, row, ENDS, BLOCK)
    else:
        for part in tl.static_range(PARTS):
            if tl.program_id(1) == (PARTS - 1 - part if KIND == "transposed" else part):
                source, start = sources[part], starts[part]
                if KIND == "maxima":
                    _raise_maxima(maxima, source, counts[part], ENDS[1])
                elif KIND == "transposed":
                    results, filled = (out + start, end, scales, maxima), starts[part + 1] - start
                    _transpose(results, source, counts[part], filled, ENDS[1])
                elif row < counts[part]:
                    first = tl.cast(start, tl.int64)
                    cast_row(out + first * ENDS[1], scales + first, (source,), row, ENDS, BLOCK)


@by_sizes
def _launch(kind: str, forms: tuple[_Form, ...], end: int) -> Launch:
    """`end` is where the last matrix ends, if they are above each other."""
    (counts, widths, strides, blocks), absent = zip(*forms, strict=True), (0,) * (3 - len(forms))
    block = min(next_power_of_2(max(widths)), WIDEST_ROW)
    grid, warps = (max(counts), 1 if kind == "beside" else len(forms)), min(max(block // 512, 4), 16)
    if kind in ("maxima", "transposed"):
        down = cdiv(grid[0], _TALL.value) if kind == "maxima" else cdiv(grid[0] + end - sum(counts), _ROWS.value)
        grid, warps = (down * cdiv(widths[0], _COLUMNS.value), grid[1]), 4
    starts = (0, 0, 0) if kind == "beside" else (*accumulate(counts[:-1]), end, end, end)[:3]
    ends = 0, *accumulate(widths if kind == "beside" else widths[:1])
    constants = {"PARTS": len(forms), "ENDS": ends, "BLOCKS": (*chain(*blocks), *absent * 3), "BLOCK": block}
    return Launch(_cast, grid, *counts, *absent, *strides, *absent, *starts, KIND=kind, **constants, num_warps=warps)


def _sources(parts: Sequence[Any]) -> tuple[list[Any], tuple[_Form, ...]]:
    """The kernel's six tensors. A part is a matrix, or one in e4m3 with the scales of its blocks and their size."""
    tensors, forms = list[Any](), list[_Form]()
    for part in parts:
        x, blocks = (part, None) if isinstance(part, Tensor) else (part[0], part[1].contiguous())
        x = x if x.stride(1) == 1 else x.contiguous()
        tensors += x, blocks
        forms.append((*x.shape, x.stride(0), (0, 0, 0) if blocks is None else (*part[2], blocks.shape[1])))
    return tensors + [None] * (6 - len(tensors)), (*forms,)


def _blank(like: Tensor, rows: int, width: int) -> Cast:
    return like.new_empty(rows, width, dtype=torch.uint8), like.new_empty(rows, dtype=torch.float32)


def reserve(owner: Tensor, width: int) -> Cast:
    """What the next `beside` that starts with this very tensor will return. The caller must fill it."""
    vars(owner)[_RESERVED] = cast = _blank(owner, owner.shape[0], width)
    return cast


def beside(parts: Sequence[Tensor]) -> Cast:
    """Matrices side by side, with a scale for each row."""
    if reserved := vars(parts[0]).pop(_RESERVED, None):
        return reserved
    tensors, forms = _sources(parts)
    cast = _blank(tensors[0], forms[0][0], sum([it[1] for it in forms]))
    _launch("beside", forms, 0)(*cast, None, *tensors)
    return cast


def above(parts: Sequence[Any]) -> Cast:
    """Matrices above each other, with a scale for each row."""
    tensors, forms = _sources(parts)
    cast = _blank(tensors[0], count := sum([it[0] for it in forms]), forms[0][1])
    _launch("above", forms, count)(*cast, None, *tensors)
    return cast


def transposed(parts: Sequence[Any], alignment: int) -> Cast:
    """The same with a scale for each column, transposed, and with zeros up to the alignment."""
    tensors, forms = _sources(parts)
    end = cdiv(sum([it[0] for it in forms]), alignment) * alignment
    cast, maxima = _blank(tensors[0], forms[0][1], end), tensors[0].new_zeros(forms[0][1], dtype=torch.int32)
    _launch("maxima", forms, end)(*cast, maxima, *tensors)
    _launch("transposed", forms, end)(*cast, maxima, *tensors)
    return cast
