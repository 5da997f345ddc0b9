"""The products of adapters, up to three in a launch. They read the matrices as they are stored, in fp32 or not.

Through cuBLAS each would be a cast and a GEMM, and those calls take a host longer than the whole layer takes the card.
A job has a wide matrix (rows, width), RANK columns of a narrow one from an offset on, and an adapter's matrix, which is
(RANK, width), or with TALL its transpose. All are contiguous. With a THRESHOLD, the wide one has dropout.

Triton traces each form of a kernel in Python, where threads do not help. So the widths and the number of jobs are no
constants, and a program picks its own job. That leaves five forms for a model whose adapters are all alike.
"""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.dropout import dropped, whole_seed
from liger_dist_kernels.numerics import dot, narrow, store
from liger_dist_kernels.runtime import Launch, by_sizes, cdiv, next_power_of_2

SLOTS = 3
_Outline = tuple[tuple[int, ...], float, torch.dtype]  # of a job: its form, its factor, and the type of its matrix
# Rows, columns, warps and stages, from an H100 at 8192 rows of 512 to 8192.
TILES = {"shrink": (32, 128, 4, 4), "collect": (128, 64, 4, 4), "expand": (32, 128, 4, 1), "sum": (64, 64, 4, 1)}


@triton.jit
def _place(rank: tl.tensor, column: tl.tensor, width: tl.tensor, RANK: tl.constexpr, tall: tl.tensor) -> tl.tensor:
    return tl.where(tall, column * RANK + rank, rank * width + column)


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x if x.dtype == dtype else narrow(x.to(tl.float32), dtype)


@triton.jit
def _shrink(job: tl.tuple, row: tl.tensor, rank: tl.tensor, FORM: tl.constexpr, BLOCK: tl.constexpr) -> None:
    wide, low, matrix, seed, factor, width, _, count, first, stride = job
    total = tl.full((row.shape[0], rank.shape[0]), 0, tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        tile = tl.load(wide + row[:, None] * width + column, (row[:, None] < count) & (column < width), 0.0)
        at = matrix + _place(rank[None, :], column[:, None], width, FORM[0], FORM[1])
        small = _rounded(tl.load(at, (rank < FORM[0]) & (column[:, None] < width), 0.0), tile.dtype)
        total = dot(dropped(tile, row + first, column, seed, FORM[2]), small, total)
    store(low + row[:, None] * stride + rank, total * factor, (row[:, None] < count) & (rank < FORM[0]))


@triton.jit
def _collect(job: tl.tuple, column: tl.tensor, rank: tl.tensor, FORM: tl.constexpr, ROWS: tl.constexpr) -> None:
    wide, low, matrix, seed, factor, width, tall, count, first, stride = job
    total = tl.full((column.shape[0], rank.shape[0]), 0, tl.float32)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS).to(tl.int64)
        tile = tl.load(wide + row[:, None] * width + column, (row[:, None] < count) & (column < width), 0.0)
        small = tl.load(low + row[:, None] * stride + rank, (row[:, None] < count) & (rank < FORM[0]), 0.0)
        total = dot(tl.trans(dropped(tile, row + first, column, seed, FORM[2])), small, total)
    at = matrix + _place(rank[None, :], column[:, None], width, FORM[0], tall != 0)
    store(at, total * factor, (rank < FORM[0]) & (column[:, None] < width))


@triton.jit
def _expand(job: tl.tuple, row: tl.tensor, column: tl.tensor, FORM: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    _, low, matrix, seed, factor, width, _, count, first, stride = job
    total = tl.full((row.shape[0], column.shape[0]), 0, tl.float32)
    for lowest in range(0, FORM[0], RANKS):
        rank = lowest + tl.arange(0, RANKS)
        tile = tl.load(low + row[:, None] * stride + rank, (row[:, None] < count) & (rank < FORM[0]), 0.0)
        at = matrix + _place(rank[:, None], column[None, :], width, FORM[0], FORM[1])
        small = tl.load(at, (rank[:, None] < FORM[0]) & (column < width), 0.0)
        total = dot(tile, _rounded(small, tile.dtype), total)
    return dropped(total * factor, row + first, column, seed, FORM[2])


@triton.jit
def _of(own: tl.tensor, values: tl.tuple) -> tl.tensor:
    return tl.where(own == 0, values[0], tl.where(own == 1, values[1], values[2]))


@triton.jit
def _job(own: tl.tensor, slots: tl.tuple, shared: tl.tuple, UNITS: tl.constexpr) -> tuple[tl.tensor, ...]:
    wides, lows, matrices, seeds, factors, widths, offsets = slots
    device_seed, talls, count, first, stride = shared
    tensors = _of(own, wides), _of(own, lows) + _of(own, offsets) * UNITS[1], _of(own, matrices)
    numbers = whole_seed(_of(own, seeds), device_seed), _of(own, factors), _of(own, widths) * UNITS[0]
    return tensors + numbers + (talls >> own & 1, count, first, stride * UNITS[1])


@triton.jit(do_not_specialize=range(10, 28))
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
    width0: tl.tensor,
    offset0: tl.tensor,
    factor1: tl.tensor,
    width1: tl.tensor,
    offset1: tl.tensor,
    factor2: tl.tensor,
    width2: tl.tensor,
    offset2: tl.tensor,
    jobs: tl.tensor,
    talls: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    across: tl.tensor,
    KIND: tl.constexpr,
    FORM: tl.constexpr,
    UNITS: tl.constexpr,
    ADD: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """FORM is the RANK, TALL and THRESHOLD of all jobs. Only `collect` reads `talls` instead, with a bit for each.

    UNITS are those of the widths, and of the offsets and the stride. They tell the compiler how the rows are aligned.
    Programs that read the same rows are neighbours, and share them in L2.
    """
    tensors = (wide0, wide1, wide2), (low0, low1, low2), (matrix0, matrix1, matrix2)
    numbers = (seed0, seed1, seed2), (factor0, factor1, factor2), (width0, width1, width2), (offset0, offset1, offset2)
    slots = tensors + numbers
    shared, apart = (device_seed, talls, count, first, stride), 1 if KIND == "sum" else jobs
    job, left = _job(tl.program_id(0) % apart, slots, shared, UNITS), tl.program_id(0) // apart % across * BLOCK
    row = (tl.program_id(0) // (apart * across)).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column, width = left + tl.arange(0, BLOCK), job[5]
    if left < width:
        if KIND == "shrink" or KIND == "collect":
            for lowest in range(0, FORM[0], RANKS):
                if KIND == "shrink":
                    _shrink(job, row, lowest + tl.arange(0, RANKS), FORM, BLOCK)
                else:
                    _collect(job, column, lowest + tl.arange(0, RANKS), FORM, ROWS)
        else:
            total = _expand(job, row, column, FORM, RANKS)
            if KIND == "sum":
                for own in range(1, jobs):
                    total += _expand(_job(own, slots, shared, UNITS), row, column, FORM, RANKS)
            at, inside = job[0] + row[:, None] * width + column, (row[:, None] < count) & (column < width)
            if ADD:
                total += tl.load(at, inside).to(tl.float32)
            store(at, total, inside)


def _launch(kind: str, jobs: Sequence[_Outline], shape: torch.Size, add: bool, size: int) -> Launch:
    """Of jobs that are alike. `shape` is that of the narrow matrices, and `size` the bytes of one of their elements."""
    (rows, block, warps, stages), (count, stride) = TILES[kind], shape
    widths, ranks, offsets, talls, thresholds = zip(*(form for form, _, _ in jobs), strict=True)
    block = max(min(block * 2 // size, next_power_of_2(max(widths))), 16)
    units = math.gcd(8, *widths), math.gcd(8, stride, *offsets)
    down, across = 1 if kind == "collect" else cdiv(count, rows), 1 if kind == "shrink" else cdiv(max(widths), block)
    numbers = [(float(factor), form[0] // units[0], form[2] // units[1]) for form, factor, _ in jobs]
    return Launch(
        _adapters,
        (down * across * (1 if kind == "sum" else len(jobs)),),
        *(number for slot in (numbers * SLOTS)[:SLOTS] for number in slot),
        *(len(jobs), sum(tall << own for own, tall in enumerate(talls)), count, stride // units[1], across),
        KIND=kind,
        FORM=(ranks[0], kind != "collect" and talls[0], thresholds[0]),
        UNITS=units,
        ADD=add,
        RANKS=min(max(next_power_of_2(ranks[0]), 16), 64),
        ROWS=rows,
        BLOCK=block,
        num_warps=warps,
        num_stages=stages,
    )


@by_sizes
def _launches(
    kind: str, jobs: tuple[_Outline, ...], shape: torch.Size, add: bool, size: int
) -> list[tuple[Launch, list[int]]]:
    """Each with the numbers of the jobs in its slots. Spare slots repeat those."""

    def constants(index: int) -> tuple[object, ...]:
        (_, rank, _, tall, threshold), _, dtype = jobs[index]
        return rank, kind != "collect" and tall, threshold, dtype

    found = list[tuple[Launch, list[int]]]()
    for alike in ([*group] for _, group in groupby(range(len(jobs)), constants)):
        for own in (alike[start : start + SLOTS] for start in range(0, len(alike), SLOTS)):
            adds = add or (kind == "sum" and bool(found))
            found.append((_launch(kind, [jobs[it] for it in own], shape, adds, size), (own * SLOTS)[:SLOTS]))
    return found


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
    device_seed, seeds, outlines = None, list[int](), tuple[_Outline, ...]()
    for _, _, matrix, seed, factor, form in jobs:
        if type(seed) is not int:
            seed, device_seed = seed
        seeds.append(seed)
        outlines += ((form, factor, matrix.dtype),)
    for launch, (a, b, c) in _launches(kind, outlines, jobs[0].low.shape, add, jobs[0].wide.element_size()):
        launch(*jobs[a][:3], *jobs[b][:3], *jobs[c][:3], device_seed, own=(first, seeds[a], seeds[b], seeds[c]))
