"""Softmax and sparsemax of rows. Backward needs only the result."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import lowest, store
from liger_dist_kernels.rare.plans import along_row, whole_row
from liger_dist_kernels.rows import load
from liger_dist_kernels.runtime import launch


@triton.jit
def _read(x: tl.tensor, columns: tl.tensor, width: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.where(columns < end, load(x + columns, columns < width), -float("inf"))


@triton.jit(do_not_specialize=["height"])
def _forward(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    SPARSE: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, first = tl.program_id(0), tl.arange(0, BLOCK)
    x += row.to(tl.int64) * width
    out += row.to(tl.int64) * width
    end = tl.where(height > 0, tl.minimum(row % tl.maximum(height, 1) + 1, width), width)
    if WHOLE and not SPARSE:
        values = _read(x, first, width, end)
        shares = tl.exp(values - tl.max(values))
        store(out + first, shares * (1 / tl.sum(shares)), first < width)
    else:
        top, total = lowest(), 0.0
        for start in range(0, end, BLOCK):
            z = _read(x, start + first, width, end)
            new_top = tl.maximum(top, tl.max(z))
            if not SPARSE:
                total = total * tl.exp(top - new_top) + tl.sum(tl.exp(z - new_top))
            top = new_top
        # Newton's method for the threshold rises from below, and is exact once the support stops shrinking.
        threshold, previous = -1.0, -2.0
        if SPARSE:
            while threshold > previous:
                mass, support = 0.0, 0.0
                for start in range(0, end, BLOCK):
                    z = _read(x, start + first, width, end) - top
                    mass += tl.sum(tl.where(z > threshold, z, 0.0))
                    support += tl.sum(tl.where(z > threshold, 1.0, 0.0))
                previous = threshold
                threshold = (mass - 1) / support
        for start in range(0, width, BLOCK):
            z = _read(x, start + first, width, end) - top
            result = tl.where(z <= threshold, 0.0, z - threshold) if SPARSE else tl.exp(z) * (1 / total)
            store(out + start + first, result, start + first < width)


@triton.jit
def _slopes(result: tl.tensor, inside: tl.tensor, SPARSE: tl.constexpr) -> tl.tensor:
    """`s`, where the Jacobian is `diag(s) - s sᵀ / sum(s)`."""
    y = load(result, inside)
    return tl.where(y > 0, 1.0, y) if SPARSE else y


@triton.jit
def _backward(
    grad: tl.tensor,
    result: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    SPARSE: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offset, first = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    if WHOLE:
        at, inside = offset + first, first < width
        g, s = load(grad + at, inside), _slopes(result + at, inside, SPARSE)
        if SPARSE:
            store(out + at, s * (g - tl.sum(g * s) / tl.sum(s)), inside)
        else:
            # A shift changes nothing, except that a probability that rounds to 1 keeps its gradient.
            g -= tl.sum(tl.where(s > 0.5, g, 0.0))
            store(out + at, s * (g - tl.sum(g * s)), inside)
    else:
        weighted, total, shift = 0.0, 0.0, 0.0
        for start in range(0, width, BLOCK):
            at, inside = offset + start + first, start + first < width
            g, s = load(grad + at, inside), _slopes(result + at, inside, SPARSE)
            if not SPARSE:
                shift += tl.sum(tl.where(s > 0.5, g, 0.0))
                s = tl.where(s > 0.5, 0.0, s)
            weighted += tl.sum(g * s)
            total += tl.sum(s)
        mean = weighted / total if SPARSE else weighted - shift * total
        for start in range(0, width, BLOCK):
            at, inside = offset + start + first, start + first < width
            store(out + at, _slopes(result + at, inside, SPARSE) * (load(grad + at, inside) - shift - mean), inside)


def _plan(width: int) -> dict[str, Any]:
    return {"WHOLE": True, **whole_row(width)} if width <= 16384 else {"WHOLE": False, **along_row(width)}


def forward(x: Tensor, sparse: bool, causal: bool) -> Tensor:
    """With `causal`, row i of each matrix sees the columns up to i."""
    out, width = torch.empty_like(x), x.shape[-1]
    launch(_forward, (x.numel() // width,), x, out, width, x.shape[-2] if causal else 0, SPARSE=sparse, **_plan(width))
    return out


def backward(grad: Tensor, result: Tensor, sparse: bool) -> Tensor:
    out, width = torch.empty_like(result), result.shape[-1]
    launch(_backward, (out.numel() // width,), grad, result, out, width, SPARSE=sparse, **_plan(width))
    return out
