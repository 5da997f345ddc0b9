"""Dropout's mask as a hash of a seed, a row and a column: the same as `dropped` in `ops/_low_rank.py`."""

import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import PTX

# A number, or one with a second on the device, with which a kernel mixes it. Each replay of a graph has its own.
Seed = int | tuple[int, Tensor]

# Clears each half of a register by itself. The compiler would take the two apart, select, and join them again.
_KEEP_PAIR = tl.constexpr("""{
    .reg .pred low, high;
    setp.lt.u32 low, $2, $4;
    setp.lt.u32 high, $3, $5;
    mov.b32 $0, $1;
    @low and.b32 $0, $0, 0xFFFF0000;
    @high and.b32 $0, $0, 0x0000FFFF;
}""")


def parts(seed: Seed) -> tuple[int, Tensor | None]:
    return (seed, None) if isinstance(seed, int) else seed


@triton.jit
def whole_seed(seed: tl.tensor, on_device: tl.tensor) -> tl.tensor:
    if on_device is not None:
        seed ^= tl.load(on_device)
    return seed


@triton.jit
def row_keys(row: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser."""
    x = row.to(tl.uint32) * 0x61C88647 + seed.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def column_keys(column: tl.tensor, seed: tl.tensor) -> tl.tensor:
    return row_keys(column, seed >> 31)


@triton.jit
def _swapped(keys: tl.tensor) -> tl.tensor:
    return keys << 16 | keys >> 16


@triton.jit
def by_keys(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, THRESHOLD: tl.constexpr) -> tl.tensor:
    """The kernels that drop are bound by its instructions. The keys are well mixed, so two products hash an element.

    One would not: keys that differ only in their high bits would get masks that are alike.
    """
    x = (rows | 1)[:, None] * columns[None, :] + _swapped(rows)[:, None] * (_swapped(columns) | 1)[None, :]
    if PTX and tile.dtype.primitive_bitwidth == 16:
        operands = [tile, x, tl.full(x.shape, 2 * THRESHOLD, tl.uint32)]
        return tl.inline_asm_elementwise(_KEEP_PAIR, "=&r,r,r,r,r,r", operands, tile.dtype, True, 2)
    else:
        return tl.where(x >= 2 * THRESHOLD, tile, 0.0)


@triton.jit
def dropped(tile: tl.tensor, row: tl.tensor, column: tl.tensor, seed: tl.tensor, THRESHOLD: tl.constexpr) -> tl.tensor:
    """With zeros at a share of THRESHOLD / 2^31 of its places."""
    if THRESHOLD > 0:
        tile = by_keys(tile, row_keys(row, seed), column_keys(column, seed), THRESHOLD)
    return tile
