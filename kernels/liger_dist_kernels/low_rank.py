"""The products of adapters, up to three in a launch. They read the matrices as they are stored, in fp32 or not.

Through cuBLAS each would be a cast and a GEMM, and those calls take a host longer than the whole layer takes the card.
A job has a wide matrix (rows, width), RANK columns of a narrow one from an offset on, and an adapter's matrix, which is
(RANK, width), or with TALL its transpose. All are contiguous. With a THRESHOLD, the wide one has dropout.

A step with LoRA has 18 forms of this kernel, and Triton traces them in Python, so threads do not speed that part up. It
traces a loop's body twice and a function once, which is why no function here has a loop inside another.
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
def _place(rank: tl.tensor, column: tl.tensor, width: tl.tensor, RANK: tl.constexpr, TALL: tl.constexpr) -> tl.tensor:
    return column * RANK + rank if TALL else rank * width + column


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x if x.dtype == dtype else narrow(x.to(tl.float32), dtype)


@triton.jit
def _shrink(
    job: tl.tuple,
    row: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
    TALL: tl.constexpr,
    THRESHOLD: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wide, low, matrix, seed, factor, count, first, width, offset = job
    total = tl.full((row.shape[0], rank.shape[0]), 0, tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        tile = tl.load(wide + row[:, None] * width + column, (row[:, None] < count) & (column < width), 0.0)
        at = matrix + _place(rank[None, :], column[:, None], width, RANK, TALL)
        small = _rounded(tl.load(at, (rank < RANK) & (column[:, None] < width), 0.0), tile.dtype)
        total = dot(dropped(tile, row + first, column, seed, THRESHOLD), small, total)
    store(low + row[:, None] * STRIDE + offset + rank, total * factor, (row[:, None] < count) & (rank < RANK))


@triton.jit
def _collect(
    job: tl.tuple,
    part: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
    TALL: tl.constexpr,
    THRESHOLD: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wide, low, matrix, seed, factor, count, first, width, offset = job
    column, total = part * BLOCK + tl.arange(0, BLOCK), tl.full((BLOCK, rank.shape[0]), 0, tl.float32)
    for start in range(0, count if part * BLOCK < width else 0, ROWS):
        rows = start + tl.arange(0, ROWS).to(tl.int64)
        tile = tl.load(wide + rows[:, None] * width + column, (rows[:, None] < count) & (column < width), 0.0)
        small = tl.load(low + rows[:, None] * STRIDE + offset + rank, (rows[:, None] < count) & (rank < RANK), 0.0)
        total = dot(tl.trans(dropped(tile, rows + first, column, seed, THRESHOLD)), small, total)
    at = matrix + _place(rank[None, :], column[:, None], width, RANK, TALL)
    store(at, total * factor, (rank < RANK) & (column[:, None] < width))


@triton.jit
def _expand(
    job: tl.tuple,
    row: tl.tensor,
    part: tl.tensor,
    RANK: tl.constexpr,
    TALL: tl.constexpr,
    THRESHOLD: tl.constexpr,
    STRIDE: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    _, low, matrix, seed, factor, count, first, width, offset = job
    total = tl.full((row.shape[0], BLOCK), 0, tl.float32)
    for lowest in range(0, RANK, RANKS):
        rank, column = lowest + tl.arange(0, RANKS), part * BLOCK + tl.arange(0, BLOCK)
        tile = tl.load(low + row[:, None] * STRIDE + offset + rank, (row[:, None] < count) & (rank < RANK), 0.0)
        at = matrix + _place(rank[:, None], column[None, :], width, RANK, TALL)
        total = dot(tile, _rounded(tl.load(at, (rank[:, None] < RANK) & (column < width), 0.0), tile.dtype), total)
    return dropped(total * factor, row + first, part * BLOCK + tl.arange(0, BLOCK), seed, THRESHOLD)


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
    """FORMS has five numbers for each job. Programs that read the same rows are neighbours, and share them in L2.

    `part` numbers a program's block of columns.
    """
    wides, lows, matrices = (wide0, wide1, wide2), (low0, low1, low2), (matrix0, matrix1, matrix2)
    seeds, factors = (seed0, seed1, seed2), (factor0, factor1, factor2)
    APART: tl.constexpr = 1 if KIND == "sum" else JOBS
    own, part = tl.program_id(0) % APART, tl.program_id(0) // APART % ACROSS
    row = (tl.program_id(0) // (APART * ACROSS)).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    total = tl.full((ROWS, BLOCK), 0, tl.float32)
    for i in tl.static_range(JOBS):
        # As tensors these let jobs share one trace of a function. They are constants again once it is inlined.
        width, offset = tl.full((), FORMS[5 * i], tl.int32), tl.full((), FORMS[5 * i + 2], tl.int32)
        if (own == i % APART) & (part * BLOCK < width):
            RANK: tl.constexpr = FORMS[5 * i + 1]
            TALL: tl.constexpr = FORMS[5 * i + 3]
            THRESHOLD: tl.constexpr = FORMS[5 * i + 4]
            seed = whole_seed(seeds[i], device_seed)
            job = wides[i], lows[i], matrices[i], seed, factors[i], count, first, width, offset
            if KIND == "shrink" or KIND == "collect":
                for lowest in range(0, RANK, RANKS):
                    rank = lowest + tl.arange(0, RANKS)
                    if KIND == "shrink":
                        _shrink(job, row, rank, RANK, TALL, THRESHOLD, STRIDE, BLOCK)
                    else:
                        _collect(job, part, rank, RANK, TALL, THRESHOLD, STRIDE, ROWS, BLOCK)
            else:
                tile = _expand(job, row, part, RANK, TALL, THRESHOLD, STRIDE, RANKS, BLOCK)
                if KIND == "sum":
                    total += tile
                else:
                    _put(wides[i], tile, row, part, count, width, ADD)
    if KIND == "sum":
        _put(wide0, total, row, part, count, FORMS[0], ADD)


@triton.jit
def _put(
    wide: tl.tensor,
    tile: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    column = part * tile.shape[1] + tl.arange(0, tile.shape[1])
    at, inside = wide + row[:, None] * width + column, (row[:, None] < count) & (column < width)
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
    """FORMS has for each matrix its first row in `out`, and then its width, RANK, offset and TALL."""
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
