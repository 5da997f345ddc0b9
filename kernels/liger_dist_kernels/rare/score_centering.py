"""Score centring between the two passes over a chunk's logits: each token's values, and its gradient at its few ids."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rare.plans import whole_row
from liger_dist_kernels.runtime import launch
from liger_dist_kernels.softmax import row_unit


@triton.jit
def _log_weighted(
    log_p: tl.tensor, log_q: tl.tensor, positive: tl.tensor, bounds: tl.tuple, FORM: tl.constexpr
) -> tl.tensor:
    """`bounds` are the logarithms of the ratio's lower and upper bound, and of PPO's for a negative advantage."""
    if FORM == "":
        result = log_q
    else:
        low, high = log_q + bounds[0], tl.where(bounds[1] == float("inf"), float("inf"), log_q + bounds[1])
        within = (log_p >= low) & (log_p <= high)
        if FORM == "ppo clamp" or FORM == "ppo drop":
            within = tl.where(positive, log_p <= high, (log_p >= low) & (log_p <= log_q + bounds[2]))
        if FORM == "ppo clamp" or FORM == "both clamp":
            result = tl.where(within, log_p, tl.minimum(tl.maximum(log_p, low), high))
        else:
            result = tl.where(within, log_p, float("-inf"))
    return result


@triton.jit(do_not_specialize=["ids", "sampler", "advantages", "seeds"])
def _centre(
    logits: tl.tensor,
    ids: tl.tensor,
    sampler: tl.tensor,
    advantages: tl.tensor,
    lse: tl.tensor,
    entropies: tl.tensor,
    seeds: tl.tensor,
    values: tl.tensor,
    spare: tl.tensor,
    at_ids: tl.tensor,
    stride: tl.tensor,
    scale: float,
    eps: float,
    low: float,
    high: float,
    dual: float,
    CENTRE: tl.constexpr,
    FORM: tl.constexpr,
    IDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, rows, lane = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, head, first, bounds = lane < IDS, (lane > 0) & (lane < IDS), row * IDS, (low, high, dual)
    own = tl.load(ids + first + lane, inside, 0)
    log_p = tl.load(logits + row * stride + own).to(tl.float32) * scale - tl.load(lse + row)
    log_q, advantage, entropy = (
        tl.load(sampler + first + lane, inside, 0.0),
        tl.load(advantages + row),
        tl.load(entropies + row),
    )
    log_ratio = tl.minimum(tl.maximum(tl.sum(tl.where(lane == 0, log_p - log_q, 0.0)), -20.0), 20.0)
    zero, positive = tl.zeros_like(advantage), advantage >= 0
    weight = tl.exp(_log_weighted(log_ratio, zero, positive, bounds, FORM))
    p, q = tl.where(head, tl.exp(log_p), 0.0), tl.where(head, tl.exp(log_q), 0.0)
    tail = 1 - tl.sum(q)
    tails = tl.maximum(tail, 0.0) / tl.maximum(1 - tl.sum(p), eps)
    kl = tl.sum(q * tl.where(q != 0, log_q - log_p, 0.0)) + tail * tl.log(tl.maximum(tails, 1e-9))
    share, excess = zero, tl.zeros_like(p)
    if CENTRE:
        share = tl.exp(_log_weighted(zero, tl.log(tails), positive, bounds, FORM))
        excess = tl.where(head, tl.exp(_log_weighted(log_p, log_q, positive, bounds, FORM)) - share * p, 0.0)
    slopes = advantage * tl.where(lane == 0, -weight, excess)
    tl.store(values + row, tl.sum(slopes * tl.where(slopes != 0, log_p, 0.0)) - advantage * share * entropy)
    tl.store(values + rows + row, entropy)
    tl.store(values + 2 * rows + row, kl)
    tl.store(values + 3 * rows + row, tl.where(weight == 0, 1.0, 0.0))
    if seeds is not None:
        slopes *= tl.load(seeds + row) * scale
        unit = row_unit(tl.sum(tl.abs(slopes)))
        slopes *= 1 / unit
        tl.store(spare + first + lane, slopes, inside)
        tl.debug_barrier()
        merged, total = tl.zeros_like(slopes), tl.sum(slopes)
        for other in range(IDS):  # an id may come twice, and each gets the sum of its slopes
            merged += tl.where(own == tl.load(ids + first + other), tl.load(spare + first + other), 0.0)
        store(at_ids + first + lane, merged - total * tl.exp(log_p), inside)
        tl.store(values + 4 * rows + row, unit)
        tl.store(values + 5 * rows + row, -total)


def centre(logits: Tensor, rows: tuple[Any, ...], *numbers: float, centred: bool, form: str) -> tuple[Tensor, Tensor]:
    """(6, rows): the four values, the unit, and what multiplies the softmax. And the gradient at the ids, in that unit.

    `rows` and `numbers` are the kernel's, from the ids to the seeds and from the scale on. `form` is the correction's
    sign and what is outside, or empty.
    """
    shape = rows[0].shape
    values, spare = (logits.new_empty(size, dtype=torch.float32) for size in ((6, len(logits)), shape))
    at_ids = logits.new_empty(shape)
    tensors = logits, *(None if it is None else it.contiguous() for it in rows), values, spare, at_ids
    constants = {"CENTRE": centred, "FORM": form, "IDS": shape[1], **whole_row(shape[1])}
    launch(_centre, (len(logits),), *tensors, logits.stride(0), *map(float, numbers), **constants)
    return values, at_ids
