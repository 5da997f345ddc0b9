"""What the layer kernels share: tensors as rows, tiles of rows, and the sum of partial weight gradients."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.runtime import Launch, by_sizes, cdiv, multiprocessors


class Plan(NamedTuple):
    """Launch settings. They never depend on the number of rows, so that a new length compiles nothing."""

    rows: int
    block: int
    warps: int
    stages: int = 1
    programs_per_multiprocessor: int = 1

    def persistent_grid(self, count: int, width: int, device: torch.device) -> tuple[int, int]:
        """(programs that share the rows between them, blocks of columns)."""
        blocks = cdiv(width, self.block)
        return min(
            cdiv(count, self.rows), cdiv(multiprocessors(device) * self.programs_per_multiprocessor, blocks or 1)
        ), blocks


def row_stride(x: Tensor) -> int | None:
    """The distance between the rows of x, or None unless they are evenly spaced and each is contiguous."""
    shape = x.shape
    if x.is_contiguous():
        return shape[-1]
    strides = x.stride()
    if strides[-1] != 1 and shape[-1] != 1:
        return None
    stride, span = 0, None
    for size, step in zip(shape[-2::-1], strides[-2::-1], strict=True):
        if size == 1:
            continue
        if span is None:
            stride = step
        elif step != span:
            return None
        span = size * step
    return stride


def new_rows(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A dense buffer with contiguous rows, laid out as an element-wise op on x would: heads stay transposed."""
    out = torch.empty_like(x) if dtype is None else torch.empty_like(x, dtype=dtype)
    return out if out.is_contiguous() or out.stride(-1) == 1 else x.new_empty(x.shape, dtype=dtype)


def as_rows(x: Tensor, like: Tensor, width: int) -> tuple[Tensor, int]:
    """x, copied if it must be, and its row stride, so that its rows come in the order of the dense buffer `like`."""
    if x.stride() == like.stride():
        return x, width
    stride = row_stride(x) if like.is_contiguous() else None
    if stride is None:
        return torch.empty_like(like, dtype=x.dtype).copy_(x), width
    return x, stride


def dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In fp32, and zero where masked."""
    return tl.load(pointer, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A column of row numbers. They are 64-bit, and so is every offset made from them."""
    return (tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def own_tile(count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Rows, columns and mask of this program's tile, on a flat grid that walks along the rows."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = tile_rows(tl.program_id(0) // BLOCKS, ROWS)
    # A flat tensor is one row, whose columns may need 64 bits too.
    block = tl.cast(tl.program_id(0) % BLOCKS, tl.int64 if WIDTH > 2**31 - BLOCK else tl.int32)
    column = (block * BLOCK + tl.arange(0, BLOCK))[None, :]
    return row, column, (row < count) & (column < WIDTH)


@triton.jit
def store_partial(partials: tl.tensor, sums: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Write a tile's column sums to this program's row of `partials`."""
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    tl.store(partials + offset, tl.sum(sums, 0, keep_dims=True), mask=column < WIDTH)


@triton.jit
def _sum_columns(
    partials: tl.tensor, out: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[None, :]
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(tl.cdiv(count, ROWS)):
        row = tile_rows(tile, ROWS)
        sums += load(partials + row * WIDTH + column, (row < count) & (column < WIDTH))
    store(out + column, tl.sum(sums, 0, keep_dims=True), column < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _sum_partials(
    partials: tl.tensor,
    out: tl.tensor,
    more_partials: tl.tensor,
    more_out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if tl.program_id(1) == 0:
        _sum_columns(partials, out, count, WIDTH, 256, 16)
    elif more_out is not None:
        _sum_columns(more_partials, more_out, count, WIDTH, 256, 16)


def new_partials(needed: bool, like: Tensor, count: int, width: int) -> Tensor | None:
    """A row for each program, since atomic adds would make a weight's gradient differ from run to run."""
    return like.new_empty(count, width, dtype=torch.float32) if needed else None


def sum_partials(
    partials: Tensor | None, weight: Tensor | None, bias_partials: Tensor | None = None, bias: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of weight and bias in their own dtypes, in one launch. None for one that has no partials."""
    if partials is None or weight is None:
        return None, None if bias_partials is None else sum_partials(bias_partials, bias)[0]
    grad_weight = torch.empty_like(weight)
    grad_bias = None if bias_partials is None or bias is None else torch.empty_like(bias)
    _sum_launch(*partials.shape, 1 if grad_bias is None else 2)(partials, grad_weight, bias_partials, grad_bias)
    return grad_weight, grad_bias


@by_sizes
def _sum_launch(count: int, width: int, sums: int) -> Launch:
    return Launch(_sum_partials, (cdiv(width, 16), sums), count, WIDTH=width, num_warps=8)
