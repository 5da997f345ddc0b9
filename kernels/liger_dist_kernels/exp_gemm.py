"""Cross-entropy for Hopper: the logits GEMM takes exp in its epilogue, so that no pass over the logits follows.

A row is shifted by its target's logit, which is known beforehand, in place of its largest, which is not. The GEMM also
notes how far the row rises above that shift. If any row comes near overflow, the GEMM runs again with the true maxima.
That launch is always queued and usually finds nothing to do, so the host never waits for the answer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from liger_dist_kernels.hopper import halves, place, product
from liger_dist_kernels.numerics import narrow, store
from liger_dist_kernels.runtime import INTERPRETED, cdiv, launch, next_power_of_2, processors
from liger_dist_kernels.softmax import transform

_LOG2E = tl.constexpr(1.4426950408889634)
_ON_HOST = tl.constexpr(INTERPRETED)
# In bits. The first shift lies this far above the target's logit, and a row may rise this far above its shift: together
# a loss of 61. Sums then stay within 2^±80, which leaves room in fp32 for the factors on either side.
_HEADROOM = tl.constexpr(30.0)
_LIMIT = tl.constexpr(58.0)

# Won on an H100 at widths 1024 to 4096, among eleven tilings. The epilogue takes a tile in halves, which leaves shared
# memory for a fourth stage.
_TILING = {"BM": 128, "BN": 256, "BK": 64, "GROUP": 16, "num_warps": 8, "num_stages": 4}


@triton.jit(do_not_specialize=["rows", "targets"])
def _targets(
    state: tl.tensor,
    overflow: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    hidden_stride: tl.tensor,
    weight_stride: tl.tensor,
    scale: float,
    softcap: float,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Fill `state`: each row's shift and target logit, in bits, and the softcap's slope at the target."""
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    features = tl.arange(0, BLOCK)
    x = tl.load(hidden + row * hidden_stride + features, features < depth, 0.0).to(tl.float32)
    w = tl.load(weight + target * weight_stride + features, features < depth, 0.0).to(tl.float32)
    raw = tl.sum(x * w)
    if bias is not None:
        raw += tl.load(bias + target).to(tl.float32)
    picked, slope = transform(raw, scale, softcap, SOFTCAP)
    # A bias may mask the target out altogether.
    tl.store(state + row, tl.where(picked == float("-inf"), 0.0, picked * _LOG2E + _HEADROOM))
    tl.store(state + rows + row, picked * _LOG2E)
    tl.store(state + 2 * rows + row, slope)
    tl.store(overflow, 0, mask=row == 0)


@triton.jit
def _fast_tanh(x: tl.tensor) -> tl.tensor:
    """The card's own tanh: one instruction, good to 2^-11, where stock rounds its result to bf16's 2^-9."""
    if _ON_HOST:
        return 2 / (1 + tl.exp(-2 * x)) - 1
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _exponentials(
    raw: tl.tensor,
    first: tl.tensor,
    shift: tl.tensor,
    target: tl.tensor,
    bias: tl.tensor,
    width: tl.tensor,
    scale: float,
    softcap: float,
    SOFTCAP: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a tile from column `first` on: its unnormalised gradient, and each row's sum and height, target aside."""
    columns = tl.arange(0, raw.shape[1])
    if bias is not None:
        raw += tl.load(bias + first + columns, columns < width - first, 0.0).to(tl.float32)[None, :]
    if SOFTCAP:
        squashed = _fast_tanh(raw * (scale / softcap))
        bits = squashed * (softcap * _LOG2E) - shift[:, None]
    else:
        bits = raw * (scale * _LOG2E) - shift[:, None]
    counted = columns[None, :] != (target - first)[:, None]
    if RAGGED:
        counted &= columns[None, :] < width - first
    bits = tl.where(counted, bits, float("-inf"))
    terms = tl.exp2(bits)
    grad = terms * (1 - squashed * squashed) if SOFTCAP else terms
    return narrow(grad, tl.bfloat16), tl.sum(terms, 1), tl.max(bits, 1)


@triton.jit(do_not_specialize=["rows", "again", "targets"])
def _gemm(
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
    PROGRAMS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    down, across = tl.cdiv(rows, BM), tl.cdiv(width, BN)
    tiles = tl.where(again > tl.load(overflow), 0, down * across)
    # The epilogue counts tiles apart from the loads, so that the next tile's loads can be issued ahead of it.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        m, n = place(tile, down, across, GROUP)
        raw = tl.zeros((BM, BN), tl.float32)
        for k in range(tl.cdiv(depth, BK)):
            raw = product(hidden.load([m * BM, k * BK]), weight.load([n * BN, k * BK]).T, raw)

        finished += PROGRAMS
        m, n = place(finished, down, across, GROUP)
        row = m * BM + tl.arange(0, BM)
        shift = tl.load(state + row, row < rows, 0.0)
        target = tl.load(targets + row, row < rows, 0).to(tl.int32)
        parts = halves(raw)
        total, top = tl.zeros((BM,), tl.float32), tl.full((BM,), float("-inf"), tl.float32)
        for half in tl.static_range(2):
            first = n * BN + half * (BN // 2)
            grad, more, height = _exponentials(
                parts[half], first, shift, target, bias, width, scale, softcap, SOFTCAP, RAGGED
            )
            total = tl.where(first < width, total + more, total)
            top = tl.where(first < width, tl.maximum(top, height), top)
            if grads is not None:
                grads.store([m * BM, first], grad)
        out = partials + n.to(tl.int64) * 2 * rows + row
        tl.store(out, total, row < rows)
        tl.store(out + rows, top, row < rows)


@triton.jit(do_not_specialize=["rows", "again", "targets"])
def _finish(
    state: tl.tensor,
    overflow: tl.tensor,
    partials: tl.tensor,
    targets: tl.tensor,
    seeds: tl.tensor,
    grads: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    again: tl.tensor,
    across: tl.tensor,
    grad_stride: tl.tensor,
    scale: float,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    if again > tl.load(overflow):
        return
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    sums, tops = tl.zeros((TILES, ROWS), tl.float32), tl.full((TILES, ROWS), float("-inf"), tl.float32)
    for start in range(0, across, TILES):
        tile = (start + tl.arange(0, TILES)).to(tl.int64)[:, None]
        where, inside = partials + tile * 2 * rows + row[None, :], (tile < across) & live[None, :]
        sums += tl.load(where, inside, 0.0)
        tops = tl.maximum(tops, tl.load(where + rows, inside, float("-inf")))
    others, top = tl.sum(sums, 0), tl.max(tops, 0)

    shift, picked = tl.load(state + row, live, 0.0), tl.load(state + rows + row, live, 0.0)
    slope = tl.load(state + 2 * rows + row, live, 0.0)
    own = tl.exp2(picked - shift)
    total = others + own
    # The quotient keeps a loss near zero exact. Once a row has been shifted anew, `own` may be 0.
    nll = tl.where(shift - picked < _HEADROOM + 1, tl.log(total / own), tl.log(total) + (shift - picked) / _LOG2E)
    tl.store(values + row, nll, live)
    if seeds is not None:
        tl.store(values + rows + row, tl.load(seeds + row, live, 0.0) * scale / total, live)
        # p - 1 is minus the share of all the others, so nothing cancels.
        store(grads + row * grad_stride + tl.load(targets + row, live, 0), -others * slope, live)

    tl.debug_barrier()
    risen = live & (top > _LIMIT)
    tl.store(state + row, shift + top, risen)
    tl.store(overflow + tl.zeros_like(row), 1, risen)


def rows(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    seeds: Tensor | None,
    grads: Tensor | None,
    *,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """(2, rows) in fp32: each row's loss, and the unit in which its logits' gradient went to `grads`.

    `seeds` holds the gradients of the losses. Without them and `grads`, no logit is ever written.
    """
    (count, depth), width = hidden.shape, weight.shape[0]
    bm, bn, bk = _TILING["BM"], _TILING["BN"], _TILING["BK"]
    across, programs = cdiv(width, bn), processors(hidden.device)
    state, values, partials = (hidden.new_empty(n, count, dtype=torch.float32) for n in (3, 2, 2 * across))
    overflow = hidden.new_empty(1, dtype=torch.int32)
    capping = (scale, softcap or 0.0)
    launch(
        _targets,
        (count,),
        *(state, overflow, hidden, weight, bias, target, count, depth, hidden.stride(0), weight.stride(0), *capping),
        SOFTCAP=softcap is not None,
        BLOCK=next_power_of_2(depth),
    )
    operands = (
        TensorDescriptor.from_tensor(hidden, [bm, bk]),
        TensorDescriptor.from_tensor(weight, [bn, bk]),
        None if grads is None else TensorDescriptor.from_tensor(grads, [bm, bn // 2]),
    )
    for again in (0, 1):
        launch(
            _gemm,
            (programs,),
            *(state, overflow, partials, target, bias, *operands, count, again, width, depth, *capping),
            SOFTCAP=softcap is not None,
            RAGGED=width % (bn // 2) != 0,
            PROGRAMS=programs,
            **_TILING,
        )
        launch(
            _finish,
            (cdiv(count, 16),),
            *(state, overflow, partials, target, seeds, grads, values, count, again, across),
            *(0 if grads is None else grads.stride(0), scale),
            ROWS=16,
            TILES=128,
        )
    return values
