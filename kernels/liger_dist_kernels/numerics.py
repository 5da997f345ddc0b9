"""Device functions that several kernels share. They behave alike on a GPU and in Triton's interpreter."""

import math

import torch
import triton
import triton.language as tl

from liger_dist_kernels.runtime import INTERPRETED

LN2, LOG2E = tl.constexpr(math.log(2)), tl.constexpr(1 / math.log(2))
ON_HOST = tl.constexpr(INTERPRETED)
PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)


@triton.jit
def lowest() -> tl.tensor:
    """Where a running maximum starts. A row that is masked with `finfo.min` reaches it, and -inf would give NaN."""
    return tl.full((), -3.4028234663852886e38, tl.float32)


@triton.jit
def blocks_of(size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """`tl.cdiv`, whose sum overflows for a size just under 2^31."""
    return size // BLOCK + (size % BLOCK + BLOCK - 1) // BLOCK


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """fp32 to `dtype`, rounding to nearest even. The interpreter's own cast to bf16 truncates."""
    if ON_HOST and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Store fp32 values in the pointer's own type."""
    tl.store(pointer, narrow(value, pointer.dtype.element_ty), mask=mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`, with no rounding of fp32 to TF32. The interpreter has no bf16 arithmetic."""
    if ON_HOST:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def quick_log2(x: tl.tensor) -> tl.tensor:
    """One instruction, good to 2^-22, where `tl.log2` takes about thirty. A subnormal counts as 0."""
    if PTX:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tl.log2(x)


@triton.jit
def quick_exp2(x: tl.tensor) -> tl.tensor:
    """One instruction, good to two fp32 steps. A subnormal result becomes 0."""
    if PTX:
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return tl.exp2(x)


@triton.jit
def quick_reciprocal(x: tl.tensor) -> tl.tensor:
    """One instruction, good to one fp32 step, where a division takes five. A subnormal counts as 0."""
    if PTX:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 1 / x


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For x of 0 or more. The quotient undoes the rounding of the sum."""
    rounded = 1 + x
    return tl.where(rounded == 1, x, tl.log(rounded) * (x / tl.where(rounded == 1, 1.0, rounded - 1)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Good to a few fp32 steps. The series covers the range in which the quotient cancels."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    decay = tl.exp(-2 * tl.abs(x))
    size = (1 - decay) / (1 + decay)
    return tl.where(square < 0.0625, series, tl.where(x < 0, -size, size))
