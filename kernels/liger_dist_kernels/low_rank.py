"""The products of adapters, up to three in a launch. They read the matrices as they are stored, in fp32 or not.

Through cuBLAS each would be a cast and a GEMM, and those calls take a host longer than the whole layer takes the card.
A job has a wide matrix (rows, WIDTH), RANK columns of a narrow one from OFFSET on, and an adapter's matrix, which is
(RANK, WIDTH), or with TALL its transpose. All are contiguous. With a THRESHOLD, the wide one has dropout.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.dropout import dropped, whole_seed
from liger_dist_kernels.numerics import dot, narrow, store
from liger_dist_kernels.runtime import Launch, by_sizes, cdiv, next_power_of_2

SLOTS = 3
# Rows, columns, warps and stages, from an H100 at 8192 rows of 512 to 8192.
TILES = {"shrink": (32, 128, 4, 4), "collect": (128, 64, 4, 4), "expand": (32, 128, 4, 1), "sum": (64, 64, 4, 1)}


@triton.jit
def _place(
    rank: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, RANK: tl.constexpr, TALL: tl.constexpr
) -> tl.tensor:
    return column * RANK + rank if TALL else rank * WIDTH + column


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x if x.dtype == dtype else narrow(x.to(tl.float32), dtype)


@triton.jit
def _job(
    wide: tl.tensor,
    low: tl.tensor,
    matrix: tl.tensor,
    seed: tl.tensor,
    factor: tl.tensor,
    count: tl.tensor,
    first: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    OFFSET: tl.constexpr,
    TALL: tl.constexpr,
    THRESHOLD: tl.constexpr,
    STRIDE: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    part: tl.tensor,
    row: tl.tensor,
) -> tl.tensor:
    """One program's share: `part` numbers its rows to shrink, and else its columns. To expand, it returns its tile."""
    dtype: tl.constexpr = wide.dtype.element_ty
    result = tl.zeros((ROWS, BLOCK), tl.float32)
    for lowest in range(0, RANK, RANKS):
        rank = lowest + tl.arange(0, RANKS)
        if KIND == "shrink":
            total = tl.zeros((ROWS, RANKS), tl.float32)
            for start in range(0, WIDTH, BLOCK):
                column = start + tl.arange(0, BLOCK)
                tile = tl.load(wide + row[:, None] * WIDTH + column, (row[:, None] < count) & (column < WIDTH), 0.0)
                at = matrix + _place(rank[None, :], column[:, None], WIDTH, RANK, TALL)
                small = _rounded(tl.load(at, (rank < RANK) & (column[:, None] < WIDTH), 0.0), dtype)
                total = dot(dropped(tile, row + first, column, seed, THRESHOLD), small, total)
            store(low + row[:, None] * STRIDE + OFFSET + rank, total * factor, (row[:, None] < count) & (rank < RANK))
        elif KIND == "collect":
            column, total = part * BLOCK + tl.arange(0, BLOCK), tl.zeros((BLOCK, RANKS), tl.float32)
            for start in range(0, count if part * BLOCK < WIDTH else 0, ROWS):
                rows = start + tl.arange(0, ROWS).to(tl.int64)
                tile = tl.load(wide + rows[:, None] * WIDTH + column, (rows[:, None] < count) & (column < WIDTH), 0.0)
                small = tl.load(
                    low + rows[:, None] * STRIDE + OFFSET + rank, (rows[:, None] < count) & (rank < RANK), 0.0
                )
                total = dot(tl.trans(dropped(tile, rows + first, column, seed, THRESHOLD)), small, total)
            at = matrix + _place(rank[None, :], column[:, None], WIDTH, RANK, TALL)
            store(at, total * factor, (rank < RANK) & (column[:, None] < WIDTH))
        else:
            column = part * BLOCK + tl.arange(0, BLOCK)
            tile = tl.load(low + row[:, None] * STRIDE + OFFSET + rank, (row[:, None] < count) & (rank < RANK), 0.0)
            at = matrix + _place(rank[:, None], column[None, :], WIDTH, RANK, TALL)
            result = dot(tile, _rounded(tl.load(at, (rank[:, None] < RANK) & (column < WIDTH), 0.0), dtype), result)
    if KIND == "expand" or KIND == "sum":
        result = dropped(result * factor, row + first, part * BLOCK + tl.arange(0, BLOCK), seed, THRESHOLD)
    return result


@triton.jit(do_not_specialize=["seed0", "seed1", "seed2", "count", "first"])
def _adapters(
    wide0: tl.tensor,
    low0: tl.tensor,
    matrix0: tl.tensor,
    wide1: tl.tensor,
    low1: tl.tensor,
    matrix1: tl.tensor,
    wide2: tl.tensor,
    low2: tl.tensor,
    matrix2: tl.tensor,
    device_seed: tl.tensor,
    first: tl.int64,
    seed0: tl.int64,
    seed1: tl.int64,
    seed2: tl.int64,
    factor0: tl.tensor,
    factor1: tl.tensor,
    factor2: tl.tensor,
    count: tl.tensor,
    KIND: tl.constexpr,
    JOBS: tl.constexpr,
    FORMS: tl.constexpr,
    ADD: tl.constexpr,
    ACROSS: tl.constexpr,
    STRIDE: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """FORMS has five numbers for each job. Programs that read the same rows are neighbours, and share them in L2."""
    wides, lows, matrices = (wide0, wide1, wide2), (low0, low1, low2), (matrix0, matrix1, matrix2)
    seeds, factors = (seed0, seed1, seed2), (factor0, factor1, factor2)
    APART: tl.constexpr = 1 if KIND == "sum" else JOBS
    own, part = tl.program_id(0) % APART, tl.program_id(0) // APART % ACROSS
    row = (tl.program_id(0) // (APART * ACROSS)).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for job in tl.static_range(JOBS):
        if (own == job % APART) & (part * BLOCK < FORMS[5 * job]):
            tile = _job(
                *(wides[job], lows[job], matrices[job], whole_seed(seeds[job], device_seed), factors[job]),
                *(count, first, KIND),
                *(FORMS[5 * job], FORMS[5 * job + 1], FORMS[5 * job + 2], FORMS[5 * job + 3], FORMS[5 * job + 4]),
                *(STRIDE, RANKS, ROWS, BLOCK, part, row),
            )
            if KIND == "sum":
                total += tile
            elif KIND == "expand":
                _put(wides[job], tile, row, part, count, FORMS[5 * job], ADD)
    if KIND == "sum":
        _put(wide0, total, row, part, count, FORMS[0], ADD)


@triton.jit
def _put(
    wide: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    column = part * tile.shape[1] + tl.arange(0, tile.shape[1])
    at, inside = wide + row[:, None] * WIDTH + column, (row[:, None] < count) & (column < WIDTH)
    if ADD:
        tile += tl.load(at, inside).to(tl.float32)
    store(at, tile, inside)


@by_sizes
def _launch(
    kind: str, forms: tuple[int, ...], factors: tuple[float, ...], shape: torch.Size, add: bool, size: int
) -> Launch:
    """`shape` is that of the narrow matrices, and `size` the bytes of an element of the wide ones."""
    (rows, block, warps, stages), width, (count, stride) = TILES[kind], max(forms[::5]), shape
    block = max(min(block * 2 // size, next_power_of_2(width)), 16)
    down, across = 1 if kind == "collect" else cdiv(count, rows), 1 if kind == "shrink" else cdiv(width, block)
    return Launch(
        _adapters,
        (down * across * (1 if kind == "sum" else len(factors)),),
        *(*factors, None, None)[:SLOTS],
        count,
        KIND=kind,
        JOBS=len(factors),
        FORMS=forms,
        ADD=add,
        ACROSS=across,
        STRIDE=stride,
        RANKS=min(max(next_power_of_2(max(forms[1::5])), 16), 64),
        ROWS=rows,
        BLOCK=block,
        num_warps=warps,
        num_stages=stages,
    )


@triton.jit
def _side_by_side(
    out: tl.tensor,
    matrix0: tl.tensor,
    matrix1: tl.tensor,
    matrix2: tl.tensor,
    factor0: tl.tensor,
    factor1: tl.tensor,
    factor2: tl.tensor,
    FORMS: tl.constexpr,
    HEIGHT: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """FORMS has for each matrix its first row in `out`, and then its WIDTH, RANK, OFFSET and TALL."""
    matrices, factors = (matrix0, matrix1, matrix2), (factor0, factor1, factor2)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, RANKS)[None, :]
    total = tl.zeros((ROWS, RANKS), tl.float32)
    for job in tl.static_range(3):
        if matrices[job] is not None:
            own, rank = row - FORMS[5 * job], column - FORMS[5 * job + 3]
            inside = (own >= 0) & (own < FORMS[5 * job + 1]) & (rank >= 0) & (rank < FORMS[5 * job + 2])
            at = _place(rank, own, FORMS[5 * job + 1], FORMS[5 * job + 2], FORMS[5 * job + 4])
            total += tl.load(matrices[job] + at, inside, 0.0).to(tl.float32) * factors[job]
    store(out + row * STRIDE + column, total, (row < HEIGHT) & (column < STRIDE))


@by_sizes
def _side_by_side_launch(shape: torch.Size, forms: tuple[int, ...], factors: tuple[float, ...]) -> Launch:
    ranks = next_power_of_2(shape[1])
    sizes = {"HEIGHT": shape[0], "STRIDE": shape[1], "ROWS": (rows := max(1024 // ranks, 1)), "RANKS": ranks}
    return Launch(_side_by_side, (cdiv(shape[0], rows),), *(*factors, None, None)[:SLOTS], FORMS=forms, **sizes)


def side_by_side(parts: Sequence[Any], out: Tensor) -> None:
    """`parts` are `Placed` matrices."""
    matrices, factors, forms = list[Any](), tuple[float, ...](), tuple[int, ...]()
    for matrix, factor, top, form in parts:
        matrices.append(matrix.contiguous())
        factors += (float(factor),)
        forms += top, *form[:4]
    _side_by_side_launch(out.shape, forms, factors)(out, *(*matrices, None, None)[:SLOTS])


def run(kind: str, jobs: Sequence[Any], first: int, add: bool) -> None:
    """`jobs` are `LowRankJob`s of one node, whose narrow matrices are of one width. `multiply` has each `kind`."""
    device_seed = None
    tensors, own, factors, forms = list[Any](), [first], tuple[float, ...](), tuple[int, ...]()
    for wide, low, matrix, seed, factor, form in jobs:
        tensors += wide, low, matrix
        if type(seed) is not int:
            seed, device_seed = seed
        own.append(seed)
        factors += (factor,)
        forms += form
    absent, launch = SLOTS - len(jobs), _launch(kind, forms, factors, low.shape, add, wide.element_size())
    launch(*tensors, *[None] * 3 * absent, device_seed, own=own + [0] * absent)
