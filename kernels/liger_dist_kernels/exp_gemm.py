"""Cross-entropy for Hopper: the logits GEMM takes exp in its epilogue, so that no pass over the logits follows.

A row is shifted by its target's logit, which is known beforehand, in place of its largest, which is not. The GEMM also
notes how far the row rises above that shift. If any row comes near overflow, the GEMM runs again with the true maxima.
That launch is always queued and usually finds nothing to do, so the host never waits for the answer.
"""

from functools import cache
from importlib import import_module
from types import ModuleType

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels import exp_tiles, hopper
from liger_dist_kernels.numerics import LOG2E, narrow, store
from liger_dist_kernels.runtime import cdiv, launch, multiprocessors, next_power_of_2
from liger_dist_kernels.softmax import transform

# In bits. The first shift lies this far above the target's logit, and a row may rise this far above its shift: together
# a loss of 61. Sums then stay within 2^±80, which leaves room in fp32 for the factors on either side.
_HEADROOM = tl.constexpr(30.0)
_LIMIT = tl.constexpr(58.0)


@triton.jit(do_not_specialize=["rows", "targets", "index"])
def _targets(
    state: tl.tensor,
    overflow: tl.tensor,
    hidden: tl.tensor,
    index: tl.tensor,
    gathered: tl.tensor,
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
    place = row if index is None else tl.load(index + row)
    x = tl.load(hidden + place * hidden_stride + features, features < depth, 0.0).to(tl.float32)
    if index is not None:
        x = narrow(x, gathered.dtype.element_ty)
        tl.store(gathered + row * depth + features, x, features < depth)
    w = tl.load(weight + target * weight_stride + features, features < depth, 0.0).to(tl.float32)
    raw = tl.sum(x.to(tl.float32) * w)
    if bias is not None:
        raw += tl.load(bias + target).to(tl.float32)
    picked, slope = transform(raw, scale, softcap, SOFTCAP)
    # A bias may mask the target out altogether.
    tl.store(state + row, tl.where(picked == float("-inf"), 0.0, picked * LOG2E + _HEADROOM))
    tl.store(state + rows + row, picked * LOG2E)
    tl.store(state + 2 * rows + row, slope)
    if row == 0:
        tl.store(overflow + tl.arange(0, 4), tl.zeros((4,), tl.int32))


@triton.jit(do_not_specialize=["rows", "again", "across", "targets"])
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
    nll = tl.where(shift - picked < _HEADROOM + 1, tl.log(total / own), tl.log(total) + (shift - picked) / LOG2E)
    tl.store(values + row, nll, live)
    if seeds is not None:
        tl.store(values + rows + row, tl.load(seeds + row, live, 0.0) * scale / total, live)
        # p - 1 is minus the share of all the others, so nothing cancels.
        store(grads + row * grad_stride + tl.load(targets + row, live, 0), -others * slope, live)

    tl.debug_barrier()
    risen = live & (top > _LIMIT)
    tl.store(state + row, shift + top, risen)
    tl.store(overflow + tl.zeros_like(row), 1, risen)


@cache
def _with_warps() -> ModuleType:
    """Imported only where it runs, since Gluon changes from release to release."""
    return import_module("liger_dist_kernels.exp_warps")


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
    source: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """(2, rows) in fp32: each row's loss, and the unit in which its logits' gradient went to `grads`.

    `seeds` holds the gradients of the losses. Without them and `grads`, no logit is ever written.
    With a `source`, a matrix and an index, `hidden` is contiguous and is first filled with those rows.
    """
    (count, depth), width = hidden.shape, weight.shape[0]
    across, form = cdiv(width, hopper.COLUMNS.value), _with_warps() if hopper.WARPS_APART else exp_tiles
    state, values, partials = (hidden.new_empty(n, count, dtype=torch.float32) for n in (3, 2, 2 * across))
    overflow = hidden.new_empty(4, dtype=torch.int32)  # the flag, and then a count of tiles for each launch
    capping, read = (scale, softcap or 0.0), (hidden, None, None) if source is None else (*source, hidden)
    launch(
        _targets,
        (count,),
        *(state, overflow, *read, weight, bias, target, count, depth, read[0].stride(0), weight.stride(0), *capping),
        SOFTCAP=softcap is not None,
        BLOCK=next_power_of_2(depth),
    )
    operands = form.operands(hidden, weight, grads)
    for again in (0, 1):
        launch(
            form.gemm,
            (multiprocessors(hidden.device),),
            *(state, overflow, partials, target, bias, *operands, count, again, width, depth, *capping),
            SOFTCAP=softcap is not None,
            RAGGED=width % (hopper.COLUMNS.value // 2) != 0,
            **form.OPTIONS,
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
