"""Cross-entropy over rows of logits: one pass for the statistics, and one for the gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import log1p, lowest, store
from liger_dist_kernels.runtime import launch, next_power_of_2
from liger_dist_kernels.softmax import class_weights, moved_moment, row_unit, transform


@triton.jit(do_not_specialize=["rows", "targets", "ignored", "seed_stride"])
def _rows(
    logits: tl.tensor,
    grads: tl.tensor,
    targets: tl.tensor,
    class_weight: tl.tensor,
    seeds: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    reach: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    grad_stride: tl.tensor,
    ignored: tl.tensor,
    seed_stride: tl.tensor,
    seed_factor: float,
    scale: float,
    softcap: float,
    smoothing: float,
    z_loss: float,
    SOFTCAP: tl.constexpr,
    SMOOTH: tl.constexpr,
    BY_PROBABILITY: tl.constexpr,
    ACCURACY: tl.constexpr,
    PREDICT: tl.constexpr,
    ENTROPY: tl.constexpr,
    MOMENTS: tl.constexpr,
    NORMALISE: tl.constexpr,
    KNOWN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), rows.to(tl.int64)
    logits += row * row_stride
    target, out = tl.load(targets + row), values + row
    if ignored is not None:  # noqa: SIM102 (this one is decided by the compiler)
        if (target == ignored) | (target < 0) | (target >= width):  # such a row may hold anything, NaN too
            if KNOWN:
                for start in range(0, width, BLOCK):
                    columns = start + tl.arange(0, BLOCK)
                    store(grads + row * grad_stride + columns, tl.zeros((BLOCK,), tl.float32), columns < width)
            else:
                each = tl.arange(0, 4)
                tl.store(out + each * rows, tl.where((each == 3) & PREDICT, -1.0, 0.0))
            return
    picked = transform(tl.load(logits + target * column_stride), scale, softcap, SOFTCAP)[0]

    top, total, others, moment, best = lowest(), 0.0, 0.0, 0.0, 0.0
    weights, weighted, beaten, summed, squares = 0.0, 0.0, 0.0, 0.0, 0.0
    if KNOWN:
        top, others, weights = tl.load(out + 4 * rows), tl.load(out + 5 * rows), tl.load(out + 6 * rows)
    for start in range(0, 0 if KNOWN else width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        raw = tl.load(logits + columns.to(tl.int64) * column_stride, columns < reach, eviction_policy="evict_last")
        y = transform(raw, scale, softcap, SOFTCAP)[0]
        if SMOOTH:
            w = class_weights(class_weight, columns, inside)
            weights += tl.sum(w)
            weighted += tl.sum(tl.where(inside, w * y, 0.0))
        if MOMENTS:
            summed += tl.sum(tl.where(inside, y, 0.0))
        y = tl.where(inside, y, float("-inf"))
        if PREDICT:
            if tl.max(y) > top:
                best = (start + tl.argmax(y, 0)).to(tl.float32)
        elif ACCURACY:  # argmax takes the first of equal logits
            ahead = ((y > picked) & (columns != target)) | ((y == picked) & (columns < target))
            beaten += tl.sum(ahead.to(tl.float32))
        new_top = tl.maximum(top, tl.max(y))
        decay, terms = tl.exp(top - new_top), tl.exp(y - new_top)
        if ENTROPY:
            moment = moved_moment(moment, total, decay, top - new_top) + tl.sum(terms * tl.maximum(y - new_top, -1e38))
            total = total * decay + tl.sum(terms)
        if MOMENTS:
            squares = squares * decay * decay + tl.sum(terms * terms)
        others = others * decay + tl.sum(tl.where(columns == target, 0.0, terms))
        top = new_top

    # The target's term is kept apart: a probability that rounds to 1 would leave no loss and no gradient.
    behind = tl.where(picked == top, 0.0, top - picked)
    total = others + tl.exp(-behind)
    log_total = tl.where(picked == top, log1p(others), tl.log(total))
    lse, nll, entropy = top + log_total, behind + log_total, log_total - moment / total
    hard = 1.0 - smoothing
    if class_weight is not None:
        hard *= tl.load(class_weight + target)
    soft = smoothing / width
    factor = 1.0
    if BY_PROBABILITY:
        factor = tl.exp(-nll)
    penalty = z_loss * lse * lse
    if not KNOWN:
        tl.store(out, factor * (hard * nll + soft * (weights * lse - weighted) + penalty))
        tl.store(out + rows, entropy)
        tl.store(out + 2 * rows, factor * penalty)
        tl.store(out + 3 * rows, best if PREDICT else tl.where(beaten == 0, 1.0, 0.0))
        tl.store(out + 4 * rows, summed / width if MOMENTS else top)
        tl.store(out + 5 * rows, tl.log(squares) - 2 * log_total if MOMENTS else others)
        if seeds is None:
            tl.store(out + 6 * rows, weights)

    if seeds is not None:
        seed = tl.load(seeds + row * seed_stride) * seed_factor * factor * scale
        on_target, on_all, on_entropy = seed * hard, seed * soft, 0.0
        on_rest = seed * (soft * weights + 2 * z_loss * lse)
        on_softmax, at_target = on_target + on_rest, (tl.exp(-behind) * on_rest - others * on_target) / total
        if ENTROPY:
            on_entropy = tl.load(seeds + rows + row) * scale
        inverse = 1.0
        if NORMALISE:
            bound = tl.abs(on_softmax) + tl.abs(on_target) + tl.abs(on_all * weights) + tl.abs(on_entropy) * 16
            unit = row_unit(bound)
            tl.store(out + 6 * rows, unit)
            inverse = 1 / unit
        tl.debug_barrier()  # `grads` may be `logits`, and every thread reads the target's
        grads += row * grad_stride
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            inside = columns < width
            raw = tl.load(logits + columns.to(tl.int64) * column_stride, columns < reach, eviction_policy="evict_first")
            y, slope = transform(raw, scale, softcap, SOFTCAP)
            p = tl.exp(y - top) * (1 / total)
            grad = tl.where(columns == target, at_target, p * on_softmax)
            if SMOOTH:
                grad -= on_all * class_weights(class_weight, columns, inside)
            if ENTROPY:
                grad -= on_entropy * (p * (tl.maximum(y - top, -1e38) - log_total + entropy))
            store(grads + columns, grad * slope * inverse, columns < reach)


def rows(
    logits: Tensor,
    target: Tensor,
    seeds: Tensor | None,
    grads: Tensor | None,
    *,
    class_weight: Tensor | None,
    label_smoothing: float,
    z_loss: float,
    scale: float,
    softcap: float | None,
    by_probability: bool,
    accuracy: bool,
    entropy: bool,
    moments: bool,
    predict: bool,
    ignored: int | None = None,
    known: Tensor | None = None,
    factor: float = 1.0,
) -> Tensor:
    """(7, rows) in fp32: loss, entropy, z-loss, whether it is predicted, two moments, and the unit of the gradient.

    With `predict`, the fourth is the predicted class. `seeds`, contiguous, holds the gradients of the first row of that
    result, and of the second with `entropy`. Given them, the logits' gradient goes to `grads`. If that is `logits`
    itself, a scratch with padded rows, it is stored in each row's unit.

    With `ignored`, a row with that label or one out of range has zeros, and predicts -1. `known` is an earlier result
    without seeds, entropy or moments, whose last three rows spare the first pass. `seeds` may then be one number, or
    one a row with any stride, and `factor` multiplies it.
    """
    count, width = logits.shape
    # Accesses are 16 bytes wide only under a mask that is aligned, so they run on into the scratch's padding.
    scratch = grads is logits and known is None
    reach = logits.stride(0) if scratch else width
    values = logits.new_empty(7, count, dtype=torch.float32) if known is None else known
    seed_stride = 1 if known is None or seeds is None else seeds.ndim and seeds.stride(0)
    block = min(next_power_of_2(width), 16384)
    launch(
        _rows,
        (count,),
        *(logits, grads, target, class_weight, seeds, values, count, width, reach, *logits.stride()),
        *(0 if grads is None else grads.stride(0), ignored, seed_stride, factor),
        *(scale, softcap or 0.0, label_smoothing, z_loss),
        SOFTCAP=softcap is not None,
        SMOOTH=label_smoothing > 0,
        BY_PROBABILITY=by_probability,
        ACCURACY=accuracy,
        PREDICT=predict,
        ENTROPY=entropy,
        MOMENTS=moments,
        NORMALISE=scratch,
        KNOWN=known is not None,
        BLOCK=block,
        num_warps=max(block // 1024, 1),
    )
    return values
