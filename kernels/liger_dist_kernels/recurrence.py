"""Linear attention with one decay for each head and token: the gated delta rule, and Mamba-2's scan.

It follows the chunked form of "Gated Delta Networks" (Yang, Kautz and Hatamizadeh, arXiv 2412.06464). In one chunk,
with S the state before it, G the running sum of the log decays, and D[i, j] = exp(G[i] - G[j]) for j up to i:

    T = inverse(I + beta * (K @ K.T) * D, below the diagonal)
    U = T @ (beta * (V - exp(G) * K @ S))           Without the delta rule, U = beta * V.
    O = scale * (exp(G) * Q @ S + P @ U)            P = (Q @ K.T) * D
    S = exp(G[-1]) * S + K.T @ (exp(G[-1] - G) * U)

Only the two scans go from chunk to chunk. The other kernels work on all chunks at once. Backward computes the states
again, so forward keeps nothing but its inputs. No exponent is ever positive.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.card import generation
from liger_dist_kernels.numerics import PTX, dot, narrow, store
from liger_dist_kernels.runtime import INTERPRETED, cdiv, has_wide_tiles, launch, next_power_of_2

CHUNK = tl.constexpr(64)
LARGEST_KEY_BYTES = 512  # of one head


@triton.jit
def _tokens(bounds: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    token = tl.load(bounds + chunk) + tl.arange(0, CHUNK)
    return token.to(tl.int64), token < tl.load(bounds + chunk + 1)


@triton.jit
def _tile(
    head: tl.tensor, stride: tl.tensor, token: tl.tensor, live: tl.tensor, feature: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(head + token[:, None] * stride + feature, live[:, None] & (feature < SIZE), 0.0)


@triton.jit
def _square(number: tl.tensor) -> tl.tensor:
    """The offsets of one of many matrices of a chunk by a chunk."""
    place = tl.arange(0, CHUNK)
    return (number * CHUNK + place[:, None]) * CHUNK + place


@triton.jit
def _decays(total: tl.tensor) -> tl.tensor:
    place = tl.arange(0, CHUNK)
    return tl.exp(tl.where(place[:, None] >= place, total[:, None] - total, -float("inf")))


@triton.jit
def _totals(totals: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """G, and its last entry."""
    return tl.load(totals + number * CHUNK + tl.arange(0, CHUNK)), tl.load(totals + number * CHUNK + CHUNK - 1)


@triton.jit
def _inverse(below: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Of `I + below`. Each round joins two inverted blocks on the diagonal, which is as stable as substitution."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row >> 1 == column >> 1, -below, 0.0))
    for level in range(1, 6):
        between = tl.where((row ^ column) >> level == 1, below, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _prepare(
    q: tl.tensor,
    k: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    totals: tl.tensor,
    weights: tl.tensor,
    inverses: tl.tensor,
    bounds: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """G, P and T."""
    head = tl.program_id(1)
    token, live = _tokens(bounds, tl.program_id(0))
    number, shared, place = tl.program_id(0).to(tl.int64) * HEADS + head, head // GROUP * KEY, tl.arange(0, CHUNK)
    total = tl.cumsum(tl.load(decay + token * HEADS + head, live, 0.0).to(tl.float32), 0)
    tl.store(totals + number * CHUNK + place, total)
    with_queries, with_keys = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for start in range(0, KEY, STEP):
        feature = start + tl.arange(0, STEP)
        keys = _tile(k + shared, k_stride, token, live, feature, KEY)
        with_queries = dot(_tile(q + shared, q_stride, token, live, feature, KEY), tl.trans(keys), with_queries)
        if inverses is not None:
            with_keys = dot(keys, tl.trans(keys), with_keys)
    decays = _decays(total)
    store(weights + _square(number), with_queries * decays, None)
    if inverses is not None:
        rate = tl.load(beta + token * HEADS + head, live, 0.0).to(tl.float32)
        below = tl.where(place[:, None] > place, rate[:, None] * with_keys * decays, 0.0)
        # TF32 has three bits more than bf16. It has none more than fp16, and cuts them off in each of ten products.
        SHORT: tl.constexpr = "tf32" if k.dtype.element_ty.is_bf16() else "tf32x3"
        PRECISION: tl.constexpr = SHORT if PTX and k.dtype.element_ty.primitive_bitwidth == 16 else "ieee"
        store(inverses + _square(number), _inverse(below, PRECISION), None)


@triton.jit
def _state_places(
    KEY: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, PART: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Of this program's part of a state: its rows, its columns, its offsets and its mask."""
    key, value = tl.arange(0, KEYS), tl.program_id(2) * PART + tl.arange(0, PART)
    return key, value, key[:, None] * VALUE + value, (key[:, None] < KEY) & (value < VALUE)


@triton.jit
def _scan(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    beta: tl.tensor,
    totals: tl.tensor,
    weights: tl.tensor,
    inverses: tl.tensor,
    initial: tl.tensor,
    out: tl.tensor,
    final: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    bounds: tl.tensor,
    first_chunks: tl.tensor,
    scale: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEYS: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """Through one document. For forward it writes `out`, and for backward the `states` and the `updates`, U."""
    document, head = tl.program_id(0), tl.program_id(1)
    dtype: tl.constexpr = k.dtype.element_ty
    key, value, at, mask = _state_places(KEY, VALUE, KEYS, PART)
    own, shared = (document.to(tl.int64) * HEADS + head) * (KEY * VALUE) + at, head // GROUP * KEY
    state = tl.zeros((KEYS, PART), tl.float32)
    if initial is not None:
        state += tl.load(initial + own, mask, 0.0).to(tl.float32)
    zeros = tl.zeros((CHUNK, PART), tl.float32)
    for chunk in range(tl.load(first_chunks + document), tl.load(first_chunks + document + 1)):
        token, live = _tokens(bounds, chunk)
        number = tl.cast(chunk, tl.int64) * HEADS + head
        total, last = _totals(totals, number)
        keys, rounded = _tile(k + shared, k_stride, token, live, key, KEY), narrow(state, dtype)
        update = _tile(v + head * VALUE, v_stride, token, live, value, VALUE).to(tl.float32)
        if inverses is not None:
            update -= tl.exp(total)[:, None] * dot(keys, rounded, zeros)
        update *= tl.load(beta + token * HEADS + head, live, 0.0).to(tl.float32)[:, None]
        if inverses is not None:
            update = dot(tl.load(inverses + _square(number)), narrow(update, dtype), zeros)
        rows, inside = (token[:, None] * HEADS + head) * VALUE + value, live[:, None] & (value < VALUE)
        if out is not None:
            read = tl.exp(total)[:, None] * dot(_tile(q + shared, q_stride, token, live, key, KEY), rounded, zeros)
            store(out + rows, dot(tl.load(weights + _square(number)), narrow(update, dtype), read) * scale, inside)
        else:
            tl.store(states + number * (KEY * VALUE) + at, rounded, mask)
            store(updates + rows, update, inside)
        state = dot(tl.trans(keys), narrow(update * tl.exp(last - total)[:, None], dtype), state * tl.exp(last))
    if final is not None:
        store(final + own, state, mask)


@triton.jit
def _scan_back(
    q: tl.tensor,
    k: tl.tensor,
    grad: tl.tensor,
    beta: tl.tensor,
    totals: tl.tensor,
    weights: tl.tensor,
    inverses: tl.tensor,
    of_final: tl.tensor,
    of_initial: tl.tensor,
    of_states: tl.tensor,
    of_writes: tl.tensor,
    bounds: tl.tensor,
    first_chunks: tl.tensor,
    scale: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEYS: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """It writes the gradient of the state after each chunk, and `of_writes`: that of what T multiplies."""
    document, head = tl.program_id(0), tl.program_id(1)
    dtype: tl.constexpr = k.dtype.element_ty
    key, value, at, mask = _state_places(KEY, VALUE, KEYS, PART)
    own, shared = (document.to(tl.int64) * HEADS + head) * (KEY * VALUE) + at, head // GROUP * KEY
    of_state = tl.zeros((KEYS, PART), tl.float32)
    if of_final is not None:
        of_state += tl.load(of_final + own, mask, 0.0).to(tl.float32)
    zeros, end = tl.zeros((CHUNK, PART), tl.float32), tl.load(first_chunks + document + 1)
    for step in range(end - tl.load(first_chunks + document)):
        token, live = _tokens(bounds, end - 1 - step)
        number = (end - 1 - step).to(tl.int64) * HEADS + head
        total, last = _totals(totals, number)
        keys, rounded = _tile(k + shared, k_stride, token, live, key, KEY), narrow(of_state, dtype)
        tl.store(of_states + number * (KEY * VALUE) + at, rounded, mask)
        incoming = _tile(grad + head * VALUE, HEADS * VALUE, token, live, value, VALUE)
        of_write = dot(tl.trans(tl.load(weights + _square(number))), incoming, zeros) * scale
        of_write += tl.exp(last - total)[:, None] * dot(keys, rounded, zeros)
        if inverses is not None:
            of_write = dot(tl.trans(tl.load(inverses + _square(number))), narrow(of_write, dtype), zeros)
        store(of_writes + (token[:, None] * HEADS + head) * VALUE + value, of_write, live[:, None] & (value < VALUE))
        of_read = narrow(incoming.to(tl.float32) * (tl.exp(total) * scale)[:, None], dtype)
        of_state = dot(tl.trans(_tile(q + shared, q_stride, token, live, key, KEY)), of_read, of_state * tl.exp(last))
        if inverses is not None:
            factor = tl.exp(total) * tl.load(beta + token * HEADS + head, live, 0.0).to(tl.float32)
            of_state = dot(tl.trans(keys), narrow(of_write * -factor[:, None], dtype), of_state)
    if of_initial is not None:
        store(of_initial + own, of_state, mask)


@triton.jit
def _gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    beta: tl.tensor,
    totals: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    of_states: tl.tensor,
    of_writes: tl.tensor,
    of_q: tl.tensor,
    of_k: tl.tensor,
    of_v: tl.tensor,
    of_decay: tl.tensor,
    of_beta: tl.tensor,
    bounds: tl.tensor,
    scale: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    DELTA: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Of one chunk. `of_q` and `of_k` have one head for each of v's."""
    head = tl.program_id(1)
    token, live = _tokens(bounds, tl.program_id(0))
    dtype: tl.constexpr = k.dtype.element_ty
    number, shared, place = tl.program_id(0).to(tl.int64) * HEADS + head, head // GROUP * KEY, tl.arange(0, CHUNK)
    total, last = _totals(totals, number)
    rate, stride = tl.load(beta + token * HEADS + head, live, 0.0).to(tl.float32), HEADS * VALUE
    of_weights, of_below = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    of_rate = tl.zeros((CHUNK,), tl.float32)
    for start in range(0, VALUE, STEP):
        value = start + tl.arange(0, STEP)
        update = tl.trans(_tile(updates + head * VALUE, stride, token, live, value, VALUE))
        of_write = _tile(of_writes + head * VALUE, stride, token, live, value, VALUE)
        of_weights = dot(_tile(grad + head * VALUE, stride, token, live, value, VALUE), update, of_weights)
        if DELTA:
            of_below = dot(of_write, update, of_below)
        values = _tile(v + head * VALUE, v_stride, token, live, value, VALUE)
        of_rate += tl.sum(of_write.to(tl.float32) * values.to(tl.float32), 1)
        rows = (token[:, None] * HEADS + head) * VALUE + value
        store(of_v + rows, of_write.to(tl.float32) * rate[:, None], live[:, None] & (value < VALUE))
    # Each is rounded once, and serves both of two terms that cancel in the decay's gradient.
    decays = _decays(total)
    of_products = narrow(of_weights * decays * scale, dtype)
    by_rate = tl.where(place[:, None] > place, -of_below * decays, 0.0)
    of_key_products = narrow(by_rate * rate[:, None], dtype)
    of_total, of_last = tl.zeros((CHUNK,), tl.float32), tl.zeros((STEP,), tl.float32)
    to_the_end = tl.zeros((CHUNK,), tl.float32)
    for first in range(0, KEY, STEP):
        key, zeros = first + tl.arange(0, STEP), tl.zeros((CHUNK, STEP), tl.float32)
        read, written, looked_up = zeros, zeros, zeros
        for start in range(0, VALUE, STEP):
            value = start + tl.arange(0, STEP)
            at = number * (KEY * VALUE) + key[:, None] * VALUE + value
            mask = (key[:, None] < KEY) & (value < VALUE)
            state, of_state = tl.load(states + at, mask, 0.0), tl.load(of_states + at, mask, 0.0)
            of_last += tl.sum(state.to(tl.float32) * of_state.to(tl.float32), 1)
            read = dot(_tile(grad + head * VALUE, stride, token, live, value, VALUE), tl.trans(state), read)
            written = dot(_tile(updates + head * VALUE, stride, token, live, value, VALUE), tl.trans(of_state), written)
            if DELTA:
                of_write = _tile(of_writes + head * VALUE, stride, token, live, value, VALUE)
                looked_up = dot(of_write, tl.trans(state), looked_up)
        queries = _tile(q + shared, q_stride, token, live, key, KEY)
        keys = _tile(k + shared, k_stride, token, live, key, KEY)
        wide_keys = keys.to(tl.float32)
        of_queries = dot(of_products, keys, read * (tl.exp(total) * scale)[:, None])
        written *= tl.exp(last - total)[:, None]
        to_the_end += tl.sum(written * wide_keys, 1)
        # A key's gradient as an earlier token's, whose G is subtracted, and as the later token's.
        as_earlier, as_later = dot(tl.trans(of_products), queries, written), zeros
        if DELTA:
            looked_up *= -tl.exp(total)[:, None]
            of_rate += tl.sum(dot(narrow(by_rate, dtype), keys, looked_up) * wide_keys, 1)
            as_earlier = dot(tl.trans(of_key_products), keys, as_earlier)
            as_later = dot(of_key_products, keys, looked_up * rate[:, None])
        of_total += tl.sum(of_queries * queries.to(tl.float32) + (as_later - as_earlier) * wide_keys, 1)
        rows, inside = (token[:, None] * HEADS + head) * KEY + key, live[:, None] & (key < KEY)
        store(of_q + rows, of_queries, inside)
        store(of_k + rows, as_earlier + as_later, inside)
    of_all = tl.sum(to_the_end) + tl.exp(last) * tl.sum(of_last)
    store(of_decay + token * HEADS + head, tl.cumsum(of_total, 0, reverse=True) + of_all, live)
    store(of_beta + token * HEADS + head, of_rate, live)


def takes(k: Tensor) -> bool:
    """A scan holds all rows of its state, and Turing has too little shared memory for any."""
    return k.shape[2] * k.element_size() <= LARGEST_KEY_BYTES and (INTERPRETED or generation(k.device) != 7)


class Inputs(NamedTuple):
    """q, k: (tokens, fewer or as many heads, key). v: (tokens, heads, value). decay, beta: (tokens, heads)."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    beta: Tensor
    initial: Tensor | None  # (documents, heads, key, value)


class _Chunks:
    """What both directions start from. `chunks` is that of `Documents`.

    The settings won on an H100, with 4 documents of 2048 tokens and 16 heads of 128.
    """

    def __init__(self, inputs: Inputs, chunks: tuple[Tensor, Tensor], scale: float, delta: bool) -> None:
        self.q, self.k, self.v = q, k, v = [
            x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in inputs[:3]
        ]
        self.beta, self.initial = (
            inputs.beta.contiguous(),
            None if inputs.initial is None else inputs.initial.contiguous(),
        )
        self.chunks, self.scale, self.strides = chunks, float(scale), (q.stride(0), k.stride(0), v.stride(0))
        (_, heads, value), key, is_wide = v.shape, k.shape[2], has_wide_tiles(v)
        self.grid, self.state = (len(chunks[0]) - 1, heads), (key, value)
        self.sizes: dict[str, Any] = {"HEADS": heads, "GROUP": heads // k.shape[1], "KEY": key}
        self.step, part = 64 if is_wide else 16, 32 if is_wide else 16
        self.scan_grid = len(chunks[1]) - 1, heads, cdiv(value, part)
        self.scan_sizes = self.sizes | {"VALUE": value, "KEYS": max(next_power_of_2(key), 16), "PART": part}
        self.scan_sizes["num_stages"] = 2 if is_wide and key <= 128 else 1
        squares = *self.grid, CHUNK.value, CHUNK.value
        totals = v.new_empty(squares[:3], dtype=torch.float32)
        self.prepared = totals, v.new_empty(squares), v.new_empty(squares) if delta else None
        tensors = q, k, inputs.decay.contiguous(), self.beta, *self.prepared, chunks[0]
        launch(_prepare, self.grid, *tensors, *self.strides[:2], **self.sizes, STEP=self.step, num_stages=2)

    def scan(self, *results: Tensor | None) -> None:
        tensors = self.q, self.k, self.v, self.beta, *self.prepared, self.initial, *results, *self.chunks
        launch(_scan, self.scan_grid, *tensors, self.scale, *self.strides, **self.scan_sizes)


def forward(
    inputs: Inputs, chunks: tuple[Tensor, Tensor], scale: float, delta: bool, gives_final: bool
) -> tuple[Tensor, Tensor | None]:
    """The result, and each document's last state in fp32."""
    run, out = _Chunks(inputs, chunks, scale, delta), inputs.v.new_empty(inputs.v.shape)
    final = out.new_empty(*run.scan_grid[:2], *run.state, dtype=torch.float32) if gives_final else None
    run.scan(out, final, None, None)
    return out, final


def backward(
    grad: Tensor, of_final: Tensor | None, inputs: Inputs, chunks: tuple[Tensor, Tensor], scale: float, delta: bool
) -> tuple[Tensor | None, ...]:
    """The gradients of all the `inputs`."""
    run, grad, new = _Chunks(inputs, chunks, scale, delta), grad.contiguous(), inputs.v.new_empty
    states, of_states = new(*run.grid, *run.state), new(*run.grid, *run.state)
    updates, of_writes, of_v = new(grad.shape), new(grad.shape), new(grad.shape)
    run.scan(None, None, states, updates)
    of_initial = None if run.initial is None else torch.empty_like(run.initial)
    ends = None if of_final is None else of_final.contiguous(), of_initial
    tensors = run.q, run.k, grad, run.beta, *run.prepared, *ends, of_states, of_writes, *chunks
    launch(_scan_back, run.scan_grid, *tensors, run.scale, *run.strides[:2], **run.scan_sizes)
    of_q, of_k = (new(*grad.shape[:2], run.state[0]) for _ in range(2))
    of_decay, of_beta = (it.new_empty(it.shape) for it in (inputs.decay, inputs.beta))
    known = run.q, run.k, run.v, grad, run.beta, run.prepared[0], states, updates, of_states, of_writes
    # With a second stage Triton 3.6 compiles it wrongly for Hopper: the results are off by up to 0.5%.
    sizes = run.sizes | {"VALUE": run.state[1], "DELTA": delta, "STEP": run.step, "num_stages": 1, "num_warps": 8}
    results = of_q, of_k, of_v, of_decay, of_beta
    launch(_gradients, run.grid, *known, *results, chunks[0], run.scale, *run.strides, **sizes)
    if (group := run.sizes["GROUP"]) > 1:
        of_q, of_k = (it.unflatten(1, (-1, group)).sum(2) for it in (of_q, of_k))
    return of_q, of_k, of_v, of_decay, of_beta, of_initial
