"""A step of AdamW on the compact state of `liger_dist/ops/_adamw.py`, for many tensors in a launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.dropout import row_keys
from liger_dist_kernels.numerics import quick_reciprocal
from liger_dist_kernels.runtime import cdiv, launch

GROUP, GROUPS, TILES = tl.constexpr(32), tl.constexpr(32), tl.constexpr(8)  # of a tile, and tiles of a program
TENSORS = tl.constexpr(128)  # in a launch


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _address(row: tl.tensor, column: tl.constexpr, dtype: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(row + column * TENSORS).to(tl.pointer_type(dtype))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _tile(
    pointers: tl.tuple, start: tl.tensor, left: tl.tensor, seed: tl.tensor, numbers: tl.tuple, WHOLE: tl.constexpr
) -> None:
    weights, gradients, corrections, ratios, squares, grids = pointers
    take1, take2, rate, unbias2, eps, decay, floor = numbers
    group = tl.arange(0, GROUPS)[:, None]
    at = group * GROUP + tl.arange(0, GROUP)[None, :]
    # A mask that may end anywhere would make every load one of a single element.
    inside = at < (GROUPS * GROUP if WHOLE else left)
    weights, corrections, ratios, squares = weights + start, corrections + start, ratios + start, squares + start
    grids += start // GROUP + group
    gradient = tl.load(gradients + start + at, inside, 0.0).to(tl.float32)
    high = tl.load(weights + at, inside, 0).to(tl.int32) << 16
    low = tl.load(corrections + at, inside, 0).to(tl.int32) << 8
    grid = tl.load(grids, group * GROUP < left, 0)
    square = _float((grid >> 11 << 17) + (tl.load(squares + at, inside, 0).to(tl.int32) << (17 + (grid >> 8 & 7))))
    mean = tl.load(ratios + at, inside, 0).to(tl.float32) * _float((grid & 255) << 23) * tl.sqrt(square)
    weight = _float(high >> 31 << 31 | tl.maximum((high & 0x7FFFFFFF) + low, 0))

    mean += (gradient - mean) * take1
    square += (gradient * gradient - square) * take2
    square_bits = tl.maximum(_bits(square) & 0x7FFFFFFF, _bits(floor))
    weight -= weight * decay + rate * mean * quick_reciprocal(tl.sqrt(_float(square_bits)) * unbias2 + eps)
    size = _bits(weight) & 0x7FFFFFFF
    most = tl.max(tl.where(size < 0x7F000000, square_bits, 0x7F000000), 1, keep_dims=True)
    least = tl.min(tl.where(inside, square_bits, 0x7F000000), 1, keep_dims=True)
    sound = most < 0x7F000000
    most = tl.minimum(most, 0x7F000000)

    noise = row_keys(start.to(tl.int32) + at, seed)
    shift = tl.full(most.shape, 17, tl.int32)
    for bits in tl.static_range(17, 23):
        shift += (((most + (1 << bits) - 1) >> bits) - (least >> bits) > 255).to(tl.int32)
    cell = (square_bits + (((noise >> 16).to(tl.int32) << 7) >> (23 - shift))) >> shift
    ratio = mean * tl.rsqrt(_float(cell << shift))
    largest = tl.max(_bits(ratio) & 0x7FFFFFFF, 1, keep_dims=True)
    exponent = tl.maximum(((largest + 0x1FFFF) >> 23) - 6, 1)
    code = tl.floor(ratio * _float((254 - exponent) << 23) + (((noise >> 8) & 255).to(tl.float32) + 0.5) * (1 / 256))
    size = (size + (noise & 255).to(tl.int32)) >> 8
    rounded = (size + 128) >> 8

    written = inside & sound
    tl.store(weights + at, (rounded | (_bits(weight) >> 31 << 15)).to(tl.int16), written)
    tl.store(corrections + at, (size - (rounded << 8)).to(tl.int8), written)
    tl.store(ratios + at, code.to(tl.int8), written)
    tl.store(squares + at, (cell - (least >> shift)).to(tl.uint8), written)
    tl.debug_barrier()  # every thread has read the old grid
    tl.store(grids, least >> shift << shift >> 17 << 11 | (shift - 17) << 8 | exponent, sound & (group * GROUP < left))


@triton.jit(do_not_specialize=["seed"])
def _step(
    table: tl.tensor,
    seed: tl.tensor,
    take1: tl.tensor,
    take2: tl.tensor,
    rate: tl.tensor,
    unbias2: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    floor: tl.tensor,
    WIDE_GRADIENTS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A column of `table` has a tensor's first program, its size, and its six addresses."""
    row = table + tl.sum((tl.load(table + tl.arange(0, TENSORS)) <= tl.program_id(0)).to(tl.int32)) - 1
    first, size = (tl.program_id(0) - tl.load(row)) * (TILES * GROUPS * GROUP), tl.load(row + TENSORS)
    pointers = (
        _address(row, 2, tl.int16, ALIGNED),
        _address(row, 3, tl.float32 if WIDE_GRADIENTS else tl.bfloat16, ALIGNED),
        _address(row, 4, tl.int8, ALIGNED),
        _address(row, 5, tl.int8, ALIGNED),
        _address(row, 6, tl.uint8, ALIGNED),
        _address(row, 7, tl.int32, ALIGNED),
    )
    numbers = take1, take2, rate, unbias2, eps, decay, tl.cast(floor, tl.float32)
    left = tl.minimum(size - first, TILES * GROUPS * GROUP).to(tl.int32)
    whole = left // (GROUPS * GROUP) * (GROUPS * GROUP)
    for done in range(0, whole, GROUPS * GROUP):
        _tile(pointers, first + tl.multiple_of(done, GROUPS * GROUP), GROUPS * GROUP, seed, numbers, True)
    if whole < left:
        _tile(pointers, first + whole, left - whole, seed, numbers, False)


def step(parts: Sequence[Sequence[Tensor]], seed: int, numbers: Sequence[float]) -> None:
    """Each part is a weight, its gradient and its four tensors of state: contiguous, not empty, on one device."""
    kinds: dict[tuple[bool, bool], list[list[int]]] = {}
    for part in parts:
        addresses = [tensor.data_ptr() for tensor in part]
        kind = part[1].dtype == torch.float32, not any(address % 16 for address in addresses)
        kinds.setdefault(kind, []).append([part[0].numel(), *addresses])
    device, most = parts[0][0].device, TENSORS.value
    for (wide, aligned), rows in kinds.items():
        for start in range(0, len(rows), most):
            columns, programs = [], 0
            for row in rows[start : start + most]:
                columns.append([programs, *row])
                programs += cdiv(row[0], TILES.value * GROUPS.value * GROUP.value)
            columns += [[programs] * 8] * (most - len(columns))
            table = torch.tensor(list(zip(*columns, strict=True)), device="cpu", pin_memory=device.type == "cuda")
            table = table.to(device, non_blocking=True)
            launch(_step, (programs,), table, seed, *numbers, WIDE_GRADIENTS=wide, ALIGNED=aligned)
