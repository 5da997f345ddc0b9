"""The statistics of one rank's part of each row of logits, from which the ranks put a cross-entropy together."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import lowest, store
from liger_dist_kernels.runtime import launch, next_power_of_2
from liger_dist_kernels.softmax import class_weights, moved_moment, row_unit, transform


@triton.jit(do_not_specialize=["rows", "targets"])
def _statistics(
    logits: tl.tensor,
    grads: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    seeds: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    reach: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    grad_stride: tl.tensor,
    scale: float,
    softcap: float,
    SOFTCAP: tl.constexpr,
    SMOOTH: tl.constexpr,
    ALL: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), rows.to(tl.int64)
    logits, out, target = logits + row * row_stride, out + row, tl.load(targets + row)
    here = (target >= 0) & (target < width)
    picked = transform(tl.load(logits + target * column_stride, here, 0.0), scale, softcap, SOFTCAP)[0]
    tl.store(out + rows, picked)

    top, total, moment, squares, weighted, summed, earlier = lowest(), 0.0, 0.0, 0.0, 0.0, 0.0, float("-inf")
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        y = transform(tl.load(logits + columns.to(tl.int64) * column_stride, columns < reach), scale, softcap, SOFTCAP)[
            0
        ]
        finite, y = tl.where(columns < width, y, 0.0), tl.where(columns < width, y, float("-inf"))
        higher = tl.maximum(top, tl.max(y))
        terms, decay = tl.exp(y - higher), tl.exp(top - higher)
        if SMOOTH:
            weighted += tl.sum(finite * class_weights(weights, columns, columns < width))
        if ALL:
            moment = moved_moment(moment, total, decay, top - higher) + tl.sum(terms * tl.maximum(y - higher, -1e38))
            squares, summed = squares * decay * decay + tl.sum(terms * terms), summed + tl.sum(finite)
            earlier = tl.maximum(earlier, tl.max(tl.where(columns < target, y, float("-inf"))))
        top, total = higher, total * decay + tl.sum(terms)
    total = tl.maximum(total, 1.0)  # it is less only if the whole part is masked with -inf
    log_total = tl.log(total)
    entropy = log_total - moment / total
    tl.store(out, top + log_total)
    tl.store(out + 2 * rows, weighted)
    tl.store(out + 3 * rows, entropy)
    tl.store(out + 4 * rows, top)
    tl.store(out + 5 * rows, earlier)
    tl.store(out + 6 * rows, summed)
    tl.store(out + 7 * rows, tl.log(tl.maximum(squares, 1.0)) - 2 * log_total)

    if seeds is not None:
        of_lse, of_picked = tl.load(seeds + row) * scale, tl.load(seeds + rows + row) * scale
        of_weighted, of_entropy, inverse = 0.0, 0.0, 1.0
        if SMOOTH:
            of_weighted = tl.load(seeds + 2 * rows + row) * scale
        if ALL:
            of_entropy = tl.load(seeds + 3 * rows + row) * scale
        if NORMALISE:
            unit = row_unit(tl.abs(of_lse) + tl.abs(of_picked) + tl.abs(of_weighted) + 16 * tl.abs(of_entropy))
            tl.store(out + 8 * rows, unit)
            inverse = 1 / unit
        tl.debug_barrier()  # `grads` may be `logits`
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            raw = tl.load(logits + columns.to(tl.int64) * column_stride, columns < reach)
            y, slope = transform(raw, scale, softcap, SOFTCAP)
            logprob = tl.maximum(y - top, -1e38) - log_total
            grad = tl.exp(logprob) * of_lse + tl.where(columns == target, of_picked, 0.0)
            if SMOOTH:
                grad += of_weighted * class_weights(weights, columns, columns < width)
            if ALL:
                grad -= of_entropy * (tl.exp(logprob) * (logprob + entropy))
            store(grads + row * grad_stride + columns, grad * slope * inverse, columns < reach)


def statistics(
    logits: Tensor,
    target: Tensor,
    weights: Tensor | None,
    seeds: Tensor | None,
    grads: Tensor | None,
    transformation: tuple[float, float | None],
    *,
    smooth: bool,
    everything: bool,
) -> Tensor:
    """(9, rows) in fp32: the rows of `liger_dist.ops._vocabulary_parallel`, and the scale of the gradient's rows.

    `target` counts from this part's first column, and may lie outside it. `weights` are at most 1. `seeds` and `grads`
    are as for `cross_entropy.rows`.
    """
    (count, width), (scale, softcap) = logits.shape, transformation
    out, block = torch.empty(9, count, dtype=torch.float32, device=logits.device), min(next_power_of_2(width), 8192)
    sizes = count, width, logits.stride(0) if grads is logits else width, *logits.stride()
    launch(
        _statistics,
        (count,),
        *(logits, grads, target, weights, seeds, out, *sizes, 0 if grads is None else grads.stride(0)),
        *(float(scale), float(softcap or 0)),
        SOFTCAP=softcap is not None,
        SMOOTH=smooth,
        ALL=everything,
        NORMALISE=grads is logits,
        BLOCK=block,
        num_warps=max(block // 1024, 1),
    )
    return out
