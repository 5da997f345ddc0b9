"""Attention where torch's FlashAttention falls short: any range of keys, a softcap, our dropout, and large heads.

The scores are summed over pieces of the head, and each program computes one part of the result's features. So a head
of any size fits. Backward has one kernel for the queries and one for the keys and values, and needs no atomics.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.card import generation
from liger_dist_kernels.dropout import Seed, dropped, parts, whole_seed
from liger_dist_kernels.numerics import dot, lowest, narrow, store, tanh
from liger_dist_kernels.runtime import INTERPRETED, cdiv, has_wide_tiles, launch, next_power_of_2

# The table of `KeyRanges`, the scale, the softcap, and the dropout's threshold and seed.
Settings = tuple[Tensor, float, float | None, int, Seed]


class _Tiles(NamedTuple):
    BLOCK: int  # tokens of a program
    STEP: int  # tokens of the other side
    PIECE: int
    PART: int
    num_warps: int
    num_stages: int


# By the largest head: for forward, the queries' gradient and the keys'. They won on an H200, in bf16, with 4 documents
# of 2048 tokens.
_ON_HOPPER = {
    128: (_Tiles(128, 64, 128, 128, 8, 3), _Tiles(128, 64, 128, 128, 8, 3), _Tiles(128, 32, 128, 128, 8, 3)),
    256: (_Tiles(128, 64, 256, 256, 8, 2), _Tiles(128, 32, 256, 256, 8, 2), _Tiles(64, 32, 256, 256, 4, 2)),
    512: (_Tiles(128, 64, 512, 256, 8, 1), _Tiles(64, 128, 64, 512, 8, 3), _Tiles(64, 64, 64, 512, 8, 4)),
}


@triton.jit
def _tile(
    head: tl.tensor, stride: tl.tensor, token: tl.tensor, feature: tl.tensor, live: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(head + token.to(tl.int64)[:, None] * stride + feature, live[:, None] & (feature < SIZE), 0.0)


@triton.jit
def _products(left: tl.tuple, right: tl.tuple, SIZE: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """Of each token of one side with each of the other. A side is a head, a stride, tokens and which are live."""
    total = tl.zeros((left[2].shape[0], right[2].shape[0]), tl.float32)
    for start in range(0, SIZE, PIECE):  # unrolled, it would keep whole heads in the shared memory
        feature = start + tl.arange(0, PIECE)
        a = _tile(left[0], left[1], left[2], feature, left[3], SIZE)
        total = dot(a, tl.trans(_tile(right[0], right[1], right[2], feature, right[3], SIZE)), total)
    return total


@triton.jit
def _scores(products: tl.tensor, scale: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """And their derivative by the products."""
    if softcap is None:
        return products * scale, scale
    else:
        capped = tanh(products * (scale / softcap))
        return capped * softcap, (1 - capped * capped) * scale


@triton.jit
def _dropout_factors(
    query: tl.tensor, key: tl.tensor, head: tl.tensor, seed: tl.tensor, HEADS: tl.constexpr, THRESHOLD: tl.constexpr
) -> tl.tensor:
    kept = tl.full((query.shape[0], key.shape[0]), 2**31 / (2**31 - THRESHOLD), tl.float32)
    return dropped(kept, query * HEADS + head, key, seed, THRESHOLD)


@triton.jit
def _own_tokens(ranges: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tokens, which of them exist, the range of each, and the range of them all."""
    first = tl.program_id(0) * BLOCK
    token = first + tl.arange(0, BLOCK)
    live = token < count
    starts, ends = tl.load(ranges + token, live, 0), tl.load(ranges + count + token, live, 0)
    end = tl.load(ranges + count + tl.minimum(first + BLOCK, count) - 1)
    return token, live, starts[:, None], ends[:, None], tl.load(ranges + first), end


@triton.jit(do_not_specialize=["count", "seed"])
def _forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    ranges: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    seed: tl.int64,
    device_seed: tl.tensor,
    HEADS: tl.constexpr,
    SHARED: tl.constexpr,
    SIZE: tl.constexpr,
    THRESHOLD: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    PIECE: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    query, live, starts, ends, start, end = _own_tokens(ranges, count, BLOCK)
    head, feature = tl.program_id(1), tl.program_id(2) * PART + tl.arange(0, PART)
    shared, stride = head // (HEADS // SHARED) * SIZE, SHARED * SIZE
    queries = q + head * SIZE, HEADS * SIZE, query, live
    top, total = tl.zeros((BLOCK,), tl.float32) + lowest(), tl.zeros((BLOCK,), tl.float32)
    result = tl.zeros((BLOCK, PART), tl.float32)
    for first in range(start, end, STEP):
        key = first + tl.arange(0, STEP)
        scores, _ = _scores(_products(queries, (k + shared, stride, key, key < end), SIZE, PIECE), scale, softcap)
        scores = tl.where((key >= starts) & (key < ends), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        if THRESHOLD > 0:
            weights *= _dropout_factors(query, key, head, whole_seed(seed, device_seed), HEADS, THRESHOLD)
        values = _tile(v + shared, stride, key, feature, key < end, SIZE)
        result = dot(narrow(weights, values.dtype), values, result * shrink[:, None])
    total = tl.where(live, total, 1.0)
    at = (query.to(tl.int64)[:, None] * HEADS + head) * SIZE + feature
    store(out + at, result / total[:, None], live[:, None] & (feature < SIZE))
    if tl.program_id(2) == 0:
        tl.store(lse + head.to(tl.int64) * count + query, top + tl.log(total), live)


@triton.jit(do_not_specialize=["count", "seed"])
def _backward_queries(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    along: tl.tensor,
    of_q: tl.tensor,
    ranges: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    seed: tl.int64,
    device_seed: tl.tensor,
    HEADS: tl.constexpr,
    SHARED: tl.constexpr,
    SIZE: tl.constexpr,
    THRESHOLD: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    PIECE: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """It also writes `along`: the product of each result with its gradient."""
    query, live, starts, ends, start, end = _own_tokens(ranges, count, BLOCK)
    head, feature = tl.program_id(1), tl.program_id(2) * PART + tl.arange(0, PART)
    shared, stride = head // (HEADS // SHARED) * SIZE, SHARED * SIZE
    queries, grads = (q + head * SIZE, HEADS * SIZE, query, live), (grad + head * SIZE, HEADS * SIZE, query, live)
    own = tl.zeros((BLOCK,), tl.float32)
    for offset in range(0, SIZE, PIECE):
        piece = offset + tl.arange(0, PIECE)
        outs = _tile(out + head * SIZE, HEADS * SIZE, query, piece, live, SIZE).to(tl.float32)
        own += tl.sum(outs * _tile(grads[0], grads[1], query, piece, live, SIZE).to(tl.float32), 1)
    place = head.to(tl.int64) * count + query
    if tl.program_id(2) == 0:
        tl.store(along + place, own, live)
    log_total, result = tl.load(lse + place, live, 0.0), tl.zeros((BLOCK, PART), tl.float32)
    for first in range(start, end, STEP):
        key = first + tl.arange(0, STEP)
        scores, slope = _scores(_products(queries, (k + shared, stride, key, key < end), SIZE, PIECE), scale, softcap)
        weights = tl.exp(tl.where((key >= starts) & (key < ends), scores - log_total[:, None], -float("inf")))
        of_weights = _products(grads, (v + shared, stride, key, key < end), SIZE, PIECE)
        if THRESHOLD > 0:
            of_weights *= _dropout_factors(query, key, head, whole_seed(seed, device_seed), HEADS, THRESHOLD)
        keys = _tile(k + shared, stride, key, feature, key < end, SIZE)
        result = dot(narrow(weights * (of_weights - own[:, None]) * slope, keys.dtype), keys, result)
    store(
        of_q + (query.to(tl.int64)[:, None] * HEADS + head) * SIZE + feature, result, live[:, None] & (feature < SIZE)
    )


@triton.jit(do_not_specialize=["key_count", "count", "seed"])
def _backward_keys(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    along: tl.tensor,
    of_k: tl.tensor,
    of_v: tl.tensor,
    key_count: tl.tensor,
    ranges: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    seed: tl.int64,
    device_seed: tl.tensor,
    HEADS: tl.constexpr,
    SHARED: tl.constexpr,
    SIZE: tl.constexpr,
    THRESHOLD: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    PIECE: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """Here the keys are the rows of each tile. `of_k` and `of_v` have a head for each of q's, and one may be None."""
    key, live, starts, ends, start, end = _own_tokens(ranges + 2 * count.to(tl.int64), key_count, BLOCK)
    head, feature, stride = tl.program_id(1), tl.program_id(2) * PART + tl.arange(0, PART), HEADS * SIZE
    shared = head // (HEADS // SHARED) * SIZE
    keys, values = (k + shared, SHARED * SIZE, key, live), (v + shared, SHARED * SIZE, key, live)
    sum_k, sum_v = tl.zeros((BLOCK, PART), tl.float32), tl.zeros((BLOCK, PART), tl.float32)
    for first in range(start, end, STEP):
        query = first + tl.arange(0, STEP)
        inside, place = query < end, head.to(tl.int64) * count + query
        scores, slope = _scores(_products(keys, (q + head * SIZE, stride, query, inside), SIZE, PIECE), scale, softcap)
        scores -= tl.load(lse + place, inside, 0.0)
        weights, factors = tl.exp(tl.where((query >= starts) & (query < ends), scores, -float("inf"))), 1.0
        if THRESHOLD > 0:
            factors = tl.trans(_dropout_factors(query, key, head, whole_seed(seed, device_seed), HEADS, THRESHOLD))
        if of_v is not None:
            grads = _tile(grad + head * SIZE, stride, query, feature, inside, SIZE)
            sum_v = dot(narrow(weights * factors, grads.dtype), grads, sum_v)
        if of_k is not None:
            of_weights = _products(values, (grad + head * SIZE, stride, query, inside), SIZE, PIECE) * factors
            of_products = weights * (of_weights - tl.load(along + place, inside, 0.0)) * slope
            queries = _tile(q + head * SIZE, stride, query, feature, inside, SIZE)
            sum_k = dot(narrow(of_products, queries.dtype), queries, sum_k)
    at, mask = (key.to(tl.int64)[:, None] * HEADS + head) * SIZE + feature, live[:, None] & (feature < SIZE)
    if of_k is not None:
        store(of_k + at, sum_k, mask)
    if of_v is not None:
        store(of_v + at, sum_v, mask)


def _tiles(q: Tensor) -> tuple[_Tiles, ...]:
    size, is_wide = q.shape[2], has_wide_tiles(q)
    if is_wide and size <= max(_ON_HOPPER) and (INTERPRETED or generation(q.device) == 9):
        return next(tiles for largest, tiles in _ON_HOPPER.items() if size <= largest)
    stages = 2 if size * q.element_size() <= 512 else 1
    wide = _Tiles(64, 64, 128, 128, 4, stages) if size <= 128 else _Tiles(64, 32, 128, 256, 8, stages)
    return (wide if is_wide else _Tiles(64, 32, 32, 64, 4, stages),) * 3


def _run(kernel: Any, tiles: _Tiles, settings: Settings, q: Tensor, k: Tensor, *others: Tensor | int | None) -> None:
    (ranges, scale, softcap, threshold, seed), (count, heads, size) = settings, q.shape
    whole = max(next_power_of_2(size), 16)
    tiles = tiles._replace(PIECE=min(tiles.PIECE, whole), PART=min(tiles.PART, whole))
    launch(
        kernel,
        (cdiv(len(k) if kernel is _backward_keys else count, tiles.BLOCK), heads, cdiv(size, tiles.PART)),
        *(q, k, *others, ranges, count, float(scale), None if softcap is None else float(softcap), *parts(seed)),
        **{"HEADS": heads, "SHARED": k.shape[1], "SIZE": size, "THRESHOLD": threshold, **tiles._asdict()},
    )


def forward(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp as (heads, tokens)."""
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[1::-1], dtype=torch.float32)
    _run(_forward, _tiles(q)[0], settings, *map(Tensor.contiguous, (q, k, v)), out, lse)
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    inputs, along = [*map(Tensor.contiguous, (q, k, v, grad, lse))], lse.new_empty(lse.shape)
    _, for_queries, for_keys = _tiles(q)
    of_q, of_k, of_v = (q.new_empty(len(it), *q.shape[1:]) for it in (q, k, v))
    _run(_backward_queries, for_queries, settings, *inputs, out.contiguous(), along, of_q)
    # The registers have room for two sums only with small heads.
    for results in ((of_k, of_v),) if q.shape[2] <= 128 else ((of_k, None), (None, of_v)):
        _run(_backward_keys, for_keys, settings, *inputs, along, *results, len(k))
    if k.shape[1] != q.shape[1]:
        of_k, of_v = (it.unflatten(1, (k.shape[1], -1)).sum(2) for it in (of_k, of_v))
    return of_q, of_k, of_v
