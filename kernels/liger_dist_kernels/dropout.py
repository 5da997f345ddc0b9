"""An adapter's three products with its dropped-out input. No mask is stored: each is a hash of a seed and a place.

`ops/_dropout.py` has the same hash in PyTorch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import ON_HOST, store
from liger_dist_kernels.runtime import cdiv, launch, multiprocessors, next_power_of_2

# Rows, columns, warps and stages, from an H100 at 8192 rows of 2048 and 8192.
TILES = {"project": (32, 256, 4, 3), "collect": (64, 128, 4, 3), "spread": (64, 128, 4, 1)}
_VARYING = ["count", "first", "row_seed", "column_seed", "threshold"]


@triton.jit
def _key(place: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser."""
    x = place.to(tl.uint32) * 0x61C88647 + seed.to(tl.uint32)
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _kept(rows: tl.tensor, columns: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """From the keys of the two, which are well mixed, so that an element needs only five operations."""
    x = (rows[:, None] ^ columns[None, :]) * 0x7FEB352D
    return (x ^ (x >> 15)) * 0x2C1B3C6D >= threshold.to(tl.uint32) * 2


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if ON_HOST:  # the interpreter has no bf16 arithmetic
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit(do_not_specialize=_VARYING)
def _project(
    x: tl.tensor,
    a: tl.tensor,
    low: tl.tensor,
    x_stride: tl.tensor,
    low_stride: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    row_seed: tl.tensor,
    column_seed: tl.tensor,
    threshold: tl.tensor,
    gain: float,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rank = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    keys, total = _key(row + first, row_seed), tl.zeros((ROWS, RANKS), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        tile = tl.load(x + row[:, None] * x_stride + column, (row[:, None] < count) & (column < WIDTH), 0.0)
        matrix = tl.load(a + rank * WIDTH + column[:, None], (rank < RANK) & (column[:, None] < WIDTH), 0.0)
        total = _dot(tl.where(_kept(keys, _key(column, column_seed), threshold), tile, 0.0), matrix, total)
    store(low + row[:, None] * low_stride + rank, total * gain, (row[:, None] < count) & (rank < RANK))


@triton.jit(do_not_specialize=_VARYING)
def _collect(
    x: tl.tensor,
    parts: tl.tensor,
    low: tl.tensor,
    x_stride: tl.tensor,
    low_stride: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    row_seed: tl.tensor,
    column_seed: tl.tensor,
    threshold: tl.tensor,
    gain: float,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column, part = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(2).to(tl.int64)
    rank = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    keys, total = _key(column, column_seed), tl.zeros((RANKS, BLOCK), tl.float32)
    for start in range(tl.program_id(2) * ROWS, count, tl.num_programs(2) * ROWS):
        row = start + tl.arange(0, ROWS).to(tl.int64)
        tile = tl.load(x + row[:, None] * x_stride + column, (row[:, None] < count) & (column < WIDTH), 0.0)
        grad = tl.load(low + row * low_stride + rank[:, None], (row < count) & (rank[:, None] < RANK), 0.0)
        total = _dot(grad, tl.where(_kept(_key(row + first, row_seed), keys, threshold), tile, 0.0), total)
    inside = (rank[:, None] < RANK) & (column < WIDTH)
    tl.store(parts + (part * RANK + rank[:, None]) * WIDTH + column, total * gain, inside)


@triton.jit(do_not_specialize=_VARYING)
def _spread(
    out: tl.tensor,
    a: tl.tensor,
    low: tl.tensor,
    out_stride: tl.tensor,
    low_stride: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    row_seed: tl.tensor,
    column_seed: tl.tensor,
    threshold: tl.tensor,
    gain: float,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column, total = tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, RANK, RANKS):
        rank = start + tl.arange(0, RANKS)
        grad = tl.load(low + row[:, None] * low_stride + rank, (row[:, None] < count) & (rank < RANK), 0.0)
        matrix = tl.load(a + rank[:, None] * WIDTH + column, (rank[:, None] < RANK) & (column < WIDTH), 0.0)
        total = _dot(grad, matrix, total)
    total = tl.where(_kept(_key(row + first, row_seed), _key(column, column_seed), threshold), total * gain, 0.0)
    at, inside = out + row[:, None] * out_stride + column, (row[:, None] < count) & (column < WIDTH)
    if ADD:
        total += tl.load(at, inside).to(tl.float32)
    store(at, total, inside)


def _options(name: str, wide: Tensor, low: Tensor) -> dict[str, int]:
    (rows, block, warps, stages), width, rank = TILES[name], wide.shape[1], low.shape[1]
    block = max(min(block * 2 // wide.element_size(), next_power_of_2(width)), 16)
    sizes = {"WIDTH": width, "RANK": rank, "RANKS": min(max(next_power_of_2(rank), 16), 64)}
    return sizes | {"ROWS": rows, "BLOCK": block, "num_warps": warps, "num_stages": stages}


def project(x: Tensor, a: Tensor, low: Tensor, *mask: float) -> None:
    """`low = dropout(x) @ a.T`. `mask` is the first row's number, the two seeds, the threshold and the gain.

    Here and below each matrix has adjacent columns, and `a` is contiguous.
    """
    options = _options("project", x, low)
    grid = cdiv(len(x), options["ROWS"]), cdiv(len(a), options["RANKS"])
    launch(_project, grid, x, a, low, x.stride(0), low.stride(0), len(x), *mask, **options)


def collect(x: Tensor, low: Tensor, *mask: float) -> Tensor:
    """`low.T @ dropout(x)` in fp32. Parts of the rows are summed apart and then in order, with no atomics."""
    options, (count, width), rank = _options("collect", x, low), x.shape, low.shape[1]
    grid = cdiv(width, options["BLOCK"]), cdiv(rank, options["RANKS"])
    shares = max(min(4 * multiprocessors(x.device) // (grid[0] * grid[1]), cdiv(count, options["ROWS"])), 1)
    parts = x.new_empty(shares, rank, width, dtype=torch.float32)
    launch(_collect, (*grid, shares), x, parts, low, x.stride(0), low.stride(0), count, *mask, **options)
    return parts.sum(0)


def spread(out: Tensor, a: Tensor, low: Tensor, add: bool, *mask: float) -> None:
    """`out = dropout(low @ a)`, or with `add`, `+=`."""
    options = _options("spread", out, low)
    grid = (cdiv(len(out), options["ROWS"]) * cdiv(out.shape[1], options["BLOCK"]),)
    launch(_spread, grid, out, a, low, out.stride(0), low.stride(0), len(out), *mask, ADD=add, **options)
