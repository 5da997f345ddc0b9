"""The products of adapters, with a dropout that keeps a seed and no mask."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from liger_dist._shadow import shadowed
from liger_dist.ops._dispatch import kernels, on_triton
from liger_dist.ops._head import add_product

_BITS = 0xFFFFFFFF
_DRAW = 4  # the least by which the offset of a GPU's generator can move
_MOST_RANK = 64  # beyond it cuBLAS is faster, unless there is dropout


class DeviceSeed(NamedTuple):
    """The seed `number ^ drawn`. A CUDA graph would repeat a plain number, and with it the mask."""

    number: int
    drawn: Tensor

    def __xor__(self, salt: int) -> "DeviceSeed":
        return DeviceSeed(self.number ^ salt, self.drawn)


Seed = int | DeviceSeed


class _Thread(threading.local):
    given: Iterator[Seed] | None = None
    drawn = 0  # how many seeds it has taken from a GPU's generator


_thread = _Thread()


class LowRankForm(NamedTuple):
    width: int
    rank: int
    offset: int  # of its columns in the narrow matrix
    tall: bool  # whether its matrix is (width, rank), as B is, and not (rank, width)
    threshold: int = 0  # of 2 ** 31: the probability that an element of the wide matrix is dropped


class LowRankJob(NamedTuple):
    wide: Tensor
    low: Tensor
    matrix: Tensor
    seed: Seed
    factor: float
    form: LowRankForm


class Placed(NamedTuple):
    """An adapter's matrix times a factor, as (width, rank), from this row on and in its own columns."""

    matrix: Tensor
    factor: float
    top: int
    form: LowRankForm


class Dropout(NamedTuple):
    """The arguments of `dropped`."""

    first: int
    seed: Seed
    threshold: int


def given_seeds(seeds: Iterator[Seed]) -> AbstractContextManager[None]:
    """Inside, `draw_seed` takes the next of these."""
    return shadowed(_thread, "given", seeds)


def draw_seed(device: torch.device) -> Seed:
    """From the device's generator, which a checkpoint restores, and with no wait for it. It always has 63 bits."""
    if _thread.given is not None:
        return next(_thread.given)
    if device.type != "cuda":
        return int(torch.randint(2**62, (), device="cpu")) | 2**62
    generator = _generator(device)
    generator.set_offset((offset := generator.get_offset()) + _DRAW)
    _thread.drawn += 1
    return hash((generator.initial_seed(), offset)) % 2**62 | 2**62


def other_draws(device: torch.device) -> int:
    """A number that moves when anything but `draw_seed` uses a GPU's generator."""
    return _generator(device).get_offset() - _DRAW * _thread.drawn if device.type == "cuda" else 0


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def multiply(
    kind: Literal["shrink", "collect", "expand", "sum"], jobs: Sequence[LowRankJob], first: int = 0, adds: bool = False
) -> None:
    """With W the matrix as (width, rank), each times its factor. `first` is the number of the first row, for dropout.

    shrink: `low = dropout(wide) @ W`. collect: `W = dropout(wide).T @ low`. expand: `wide = dropout(low @ W.T)`, where
    each job has a wide matrix of its own. sum: the same, summed into the one that they share. With `adds`, those two
    keep what is there.
    """
    fits = bool(jobs) and on_triton(jobs[0].wide)
    for wide, low, matrix, _, _, form in jobs if fits else ():
        dense = wide.is_contiguous() and low.is_contiguous() and matrix.is_contiguous()
        fits = fits and dense and (form.rank <= _MOST_RANK or form.threshold > 0)
    if fits:
        kernels("low_rank").run(kind, jobs, first, adds)
        return
    for index, (wide, low, matrix, seed, factor, (_, rank, offset, tall, threshold)) in enumerate(jobs):
        low, matrix = low[:, offset : offset + rank], matrix if tall else matrix.T
        add = adds or (kind == "sum" and index > 0)
        matrix = matrix if kind == "collect" else matrix.to(wide.dtype)
        if threshold or kind == "collect":
            _in_steps(kind, wide, low, matrix, factor, Dropout(first, seed, threshold), add)
        elif kind == "shrink":
            low.addmm_(wide, matrix, beta=0, alpha=factor)
        else:
            wide.addmm_(low, matrix.T, beta=int(add), alpha=factor)


def side_by_side(parts: Sequence[Placed], out: Tensor) -> Tensor:
    """Write them to `out`, with zeros round them, for a GEMM that takes the adapters as further columns."""
    if on_triton(out) and len(parts) <= kernels("low_rank").SLOTS:
        kernels("low_rank").side_by_side(parts, out)
        return out
    out.zero_()
    for matrix, factor, top, (width, rank, offset, tall, _) in parts:
        torch.mul(matrix if tall else matrix.T, factor, out=out[top : top + width, offset : offset + rank])
    return out


def _in_steps(kind: str, wide: Tensor, low: Tensor, matrix: Tensor, factor: float, dropout: Dropout, add: bool) -> None:
    (first, seed, threshold), width = dropout, len(matrix)
    # So few rows at a time that the hash's integers stay small beside the wide matrix.
    step = max(min(2**20 // width, len(wide) // 16), 2**10 // width, 1) if threshold else max(len(wide), 1)
    total = (
        matrix
        if kind != "collect" or matrix.dtype.itemsize > 2
        else matrix.new_empty(matrix.shape, dtype=torch.float32)
    )
    for start in range(0, max(len(wide), 1), step):  # with no rows, `collect` must still write its zeros
        rows, mask = slice(start, start + step), (first + start, seed, threshold)
        if kind == "shrink":
            add_product(low[rows], dropped(wide[rows], *mask), matrix, True, factor)
        elif kind == "collect":
            add_product(total, dropped(wide[rows], *mask).T, low[rows], start == 0, factor)
        else:
            (wide[rows] if add else wide[rows].zero_()).add_(dropped(low[rows] @ matrix.T, *mask), alpha=factor)
    if total is not matrix:
        matrix.copy_(total)


def dropped(x: Tensor, first: int, seed: Seed, threshold: int) -> Tensor:
    """With zeros where `is_dropped`. `first` is the number of the first row."""
    if not threshold:
        return x
    rows, columns = torch.arange(first, first + len(x), device=x.device), torch.arange(x.shape[1], device=x.device)
    return x.masked_fill(is_dropped(rows, columns, seed, threshold), 0)


def is_dropped(rows: Tensor, columns: Tensor, seed: Seed, threshold: int) -> Tensor:
    """Where the hash of the seed, the row's number and the column's falls below the threshold."""
    whole = seed.drawn ^ seed.number if isinstance(seed, DeviceSeed) else seed
    rows, columns = row_keys(rows, whole & _BITS)[:, None], row_keys(columns, whole >> 31 & _BITS)
    mixed = ((rows | 1) * columns).addcmul_(rows << 16 | rows >> 16, columns << 16 | columns >> 16 | 1)
    return mixed.bitwise_and_(_BITS) < 2 * threshold


def row_keys(place: Tensor, seed: int | Tensor) -> Tensor:
    x = (place * 0x61C88647 + seed) & _BITS
    x = (x ^ x >> 16) * 0x85EBCA6B & _BITS
    x = (x ^ x >> 13) * 0xC2B2AE35 & _BITS
    return x ^ x >> 16
