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
FEW = tl.constexpr(4)  # groups of a tile at a tensor's end, where each element has registers for its own address
TENSORS = tl.constexpr(128)  # in a launch
STRIDE = tl.constexpr(0x61C88647)  # of the noise, from one element of a group to the next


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
    group = tl.arange(0, GROUPS if WHOLE else FEW)[:, None]
    at = group * GROUP + tl.arange(0, GROUP)[None, :]
    # A mask that may end anywhere would make every load one of a single element.
    inside = at < (GROUPS * GROUP if WHOLE else left)
    weights, corrections, ratios, squares = weights + start, corrections + start, ratios + start, squares + start
    grids += start // GROUP + group
    gradient = tl.load(gradients + start + at, inside, 0.0).to(tl.float32)
    high = tl.load(weights + at, inside, 0).to(tl.int32) << 16
    low = tl.load(corrections + at, inside, 0).to(tl.int32) << 8
    grid = tl.load(grids, group * GROUP < left, 0)
    square = _float((grid >> 11 << 17) + tl.load(squares + at, inside, 0).to(tl.int32) * (1 << 17 + (grid >> 8 & 7)))
    mean = tl.load(ratios + at, inside, 0).to(tl.float32) * _float((grid & 255) << 23) * tl.sqrt(square)
    weight = _float(high >> 31 << 31 | tl.maximum((high & 0x7FFFFFFF) + low, 0))

    mean += (gradient - mean) * take1
    square += (gradient * gradient - square) * take2
    square = tl.maximum(square, floor, tl.PropagateNan.ALL)
    weight -= weight * decay + rate * mean * quick_reciprocal(tl.sqrt(square) * unbias2 + eps)
    # A weight that is too large makes a NaN, and without a sign the bits of any NaN are larger than any number's.
    most = tl.max((square + (weight + weight) * 0).to(tl.uint32, bitcast=True), 1, keep_dims=True)
    least = tl.min(tl.where(inside, _bits(square), 0x7F000000), 1, keep_dims=True)
    sound = most < 0x7F000000
    most = tl.minimum(most, 0x7F000000).to(tl.int32)

    noise = row_keys((start // GROUP).to(tl.int32) + group, seed) + tl.arange(0, GROUP)[None, :].to(tl.uint32) * STRIDE
    shift = tl.maximum((_bits(((most - least) >> 17).to(tl.float32)) >> 23) - 117, 17)
    shift = tl.minimum(shift + (((most + (1 << shift) - 1) >> shift) - (least >> shift) > 255).to(tl.int32), 23)
    cell = (_bits(square) + (noise >> (32 - shift).to(tl.uint32)).to(tl.int32)) >> shift
    ratio = mean * tl.rsqrt(_float(cell * (1 << shift)))
    exponent = tl.maximum(((_bits(tl.max(tl.abs(ratio), 1, keep_dims=True)) + 0x1FFFF) >> 23) - 6, 1)
    # Beside that constant a float has 8 bits after the point, and the code is the next byte.
    code = _bits(ratio * _float((254 - exponent) << 23) + 49152.0) + (noise >> 8 & 255).to(tl.int32)
    rounded = _bits(weight) + (noise & 255).to(tl.int32)

    written = inside & sound
    tl.store(weights + at, ((rounded + 0x8000) >> 16).to(tl.int16), written)
    tl.store(corrections + at, (rounded >> 8).to(tl.int8), written)
    tl.store(ratios + at, (code >> 8).to(tl.int8), written)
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
    for done in range(whole, left, FEW * GROUP):
        _tile(pointers, first + done, left - done, seed, numbers, False)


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
