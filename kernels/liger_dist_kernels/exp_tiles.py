"""The GEMM of `exp_gemm` in plain Triton, for the interpreter and for releases on which `exp_warps` has not run."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from liger_dist_kernels.hopper import COLUMNS, halves, place
from liger_dist_kernels.numerics import LOG2E, ON_HOST, dot, narrow

# Won on an H100 at widths 1024 to 4096, among eleven tilings. The epilogue takes a tile in halves, which leaves shared
# memory for a fourth stage.
OPTIONS = {"BM": 128, "BN": COLUMNS.value, "BK": 64, "GROUP": 16, "num_warps": 8, "num_stages": 4}


@triton.jit
def _fast_tanh(x: tl.tensor) -> tl.tensor:
    """The card's own tanh: one instruction, good to 2^-11, where stock rounds its result to bf16's 2^-9."""
    if ON_HOST:
        return 2 / (1 + tl.exp(-2 * x)) - 1
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def exponentials(
    raw: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    shift: tl.tensor,
    target: tl.tensor,
    bias: tl.tensor,
    width: tl.tensor,
    scale: float,
    softcap: float,
    SOFTCAP: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a tile from column `first` on: its unnormalised gradient, and each row's sum and height, target aside.

    `columns` counts the tile's own from 0.
    """
    if bias is not None:
        raw += tl.load(bias + first + columns, columns < width - first, 0.0).to(tl.float32)[None, :]
    if SOFTCAP:
        squashed = _fast_tanh(raw * (scale / softcap))
        bits = squashed * (softcap * LOG2E) - shift[:, None]
    else:
        bits = raw * (scale * LOG2E) - shift[:, None]
    counted = columns[None, :] != (target - first)[:, None]
    if RAGGED:
        counted &= columns[None, :] < width - first
    bits = tl.where(counted, bits, float("-inf"))
    terms = tl.exp2(bits)
    grad = terms * (1 - squashed * squashed) if SOFTCAP else terms
    return narrow(grad, tl.bfloat16), tl.sum(terms, 1), tl.max(bits, 1)


@triton.jit(do_not_specialize=["rows", "again", "targets"])
def gemm(
    state: tl.tensor,
    overflow: tl.tensor,
    partials: tl.tensor,
    targets: tl.tensor,
    bias: tl.tensor,
    hidden: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    grads: tl.tensor_descriptor,
    rows: tl.tensor,
    again: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    scale: float,
    softcap: float,
    SOFTCAP: tl.constexpr,
    RAGGED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    down, across = tl.cdiv(rows, BM), tl.cdiv(width, BN)
    tiles = tl.where(again > tl.load(overflow), 0, down * across)
    # The epilogue counts tiles apart from the loads, so that the next tile's loads can be issued ahead of it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        m, n = place(tile, down, across, GROUP)
        raw = tl.zeros((BM, BN), tl.float32)
        for k in range(tl.cdiv(depth, BK)):
            raw = dot(hidden.load([m * BM, k * BK]), weight.load([n * BN, k * BK]).T, raw)

        finished += tl.num_programs(0)
        m, n = place(finished, down, across, GROUP)
        row = m * BM + tl.arange(0, BM)
        shift = tl.load(state + row, row < rows, 0.0)
        target = tl.load(targets + row, row < rows, 0).to(tl.int32)
        parts = halves(raw)
        total, top = tl.zeros((BM,), tl.float32), tl.full((BM,), float("-inf"), tl.float32)
        for half in tl.static_range(2):
            first = n * BN + half * (BN // 2)
            grad, more, height = exponentials(
                parts[half], first, tl.arange(0, BN // 2), shift, target, bias, width, scale, softcap, SOFTCAP, RAGGED
            )
            total = tl.where(first < width, total + more, total)
            top = tl.where(first < width, tl.maximum(top, height), top)
            if grads is not None:
                grads.store([m * BM, first], grad)
        out = partials + n.to(tl.int64) * 2 * rows + row
        tl.store(out, total, row < rows)
        tl.store(out + rows, top, row < rows)


def operands(hidden: Tensor, weight: Tensor, grads: Tensor | None) -> tuple[Any, ...]:
    bm, bn, bk = OPTIONS["BM"], OPTIONS["BN"], OPTIONS["BK"]
    blocks = (hidden, [bm, bk]), (weight, [bn, bk]), (grads, [bm, bn // 2])
    return tuple(None if matrix is None else TensorDescriptor.from_tensor(matrix, block) for matrix, block in blocks)
