"""GRPO's clipped objective with a ratio for each token, its KL term and its slope. In PyTorch that is 60 launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.runtime import cdiv, launch

_BLOCK = 256


@triton.jit(do_not_specialize=["count", "length", "nll_row", "advantage_row", "advantage_column"])
def _costs(
    nll: tl.tensor,
    old: tl.tensor,
    reference: tl.tensor,
    advantages: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    nll_row: tl.tensor,
    advantage_row: tl.tensor,
    advantage_column: tl.tensor,
    low: float,
    high: float,
    delta: float,
    beta: float,
    WEIGHTED_KL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at, count = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), count.to(tl.int64)
    row, column, inside = at // length, at % length, at < count
    live = inside if mask is None else inside & (tl.load(mask + at, inside, 0) != 0)
    logprobs = -tl.load(nll + row * nll_row + column, live, 0.0)
    advantage = tl.load(advantages + row * advantage_row + column * advantage_column, live, 0.0).to(tl.float32)
    ratio = tl.exp(logprobs - (logprobs if old is None else tl.load(old + at, live, 0.0).to(tl.float32)))
    free, held = (
        tl.where(ratio > delta, delta, ratio) * advantage,
        tl.where(ratio < low, low, tl.where(ratio > high, high, ratio)) * advantage,
    )
    # As `torch.minimum`, which shares the gradient between equal terms.
    share = tl.where(free < held, 1.0, tl.where(free == held, 0.5, 0.0))
    passes = share * (ratio <= delta) + (1 - share) * ((ratio >= low) & (ratio <= high))
    cost, slope = -tl.where(held < free, held, free), -advantage * ratio * passes
    kl = tl.zeros((BLOCK,), tl.float32)
    if reference is not None:  # in float64: near the reference, the difference cancels all of fp32's digits
        gap = (tl.load(reference + at, live, 0.0).to(tl.float32) - logprobs).to(tl.float64)
        rise = tl.where(tl.abs(gap) < 1e-4, gap * gap * (0.5 + gap / 6), tl.exp(gap) - 1 - gap)
        kl, of_kl = rise.to(tl.float32), -(rise + gap).to(tl.float32)
        if WEIGHTED_KL:
            kl, of_kl = kl * ratio, -gap.to(tl.float32) * ratio
        cost, slope = cost + beta * kl, slope + beta * of_kl
    clipped = ((ratio < low) & (advantage < 0)) | ((ratio > high) & (advantage > 0))
    tl.store(out + at, cost, inside)
    tl.store(out + count + at, kl, inside)
    tl.store(out + 2 * count + at, clipped.to(tl.float32), inside)
    tl.store(out + 3 * count + at, live.to(tl.float32), inside)
    tl.store(out + 4 * count + at, -slope, inside)


def costs(
    nll: Tensor, advantages: Tensor, others: tuple[Tensor | None, ...], *settings: float, weighted: bool
) -> Tensor:
    """(5, rows, length): the cost, the KL, whether a bound holds, the mask, and the cost's slope in `nll`.

    nll: fp32 rows that may be longer. others: the old and the reference's log-probabilities and the mask, each
    contiguous or None. settings: the ratio's two bounds, delta and beta.
    """
    (rows, length), (old, reference, mask) = advantages.shape, others
    out = nll.new_empty(5, rows, length, dtype=torch.float32)
    sizes = rows * length, length, nll.stride(0), *advantages.stride()
    tensors = nll, old, reference, advantages, mask, out
    launch(_costs, (cdiv(rows * length, _BLOCK),), *tensors, *sizes, *settings, WEIGHTED_KL=weighted, BLOCK=_BLOCK)
    return out
