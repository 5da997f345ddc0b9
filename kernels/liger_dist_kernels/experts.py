"""What lies round the grouped GEMMs of experts: tokens to rows sorted by expert, the gate, and rows back to tokens.

A slot is one choice of one token. `places` has each slot's row, `order` each row's slot, and `ids` each row's expert,
which is EXPERTS where there is none here. Such rows come last, and are neither read nor written. Nothing is atomic.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.glu import activate
from liger_dist_kernels.numerics import store
from liger_dist_kernels.runtime import cdiv, launch, next_power_of_2

# From an H100: the most columns of a program, the elements of the gate's tile, and warps.
TILES = {"copy": (1024, 4), "gate": (256, 256, 1)}


@triton.jit
def _scatter(
    x: tl.tensor, places: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, CHOICES: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, column = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * WIDTH + column, column < WIDTH).to(tl.float32)
    for choice in tl.static_range(CHOICES):
        store(rows + tl.load(places + token * CHOICES + choice) * WIDTH + column, values, column < WIDTH)


@triton.jit
def _combine(
    rows: tl.tensor,
    places: tl.tensor,
    ids: tl.tensor,
    scores: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token, column = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        row = tl.load(places + token * CHOICES + choice)
        expert = tl.load(ids + row).to(tl.int64)
        inside = column < tl.where(expert < EXPERTS, WIDTH, 0)
        values = tl.load(rows + row * WIDTH + column, inside, 0.0).to(tl.float32)
        if bias is not None:
            values += tl.load(bias + expert * WIDTH + column, inside, 0.0).to(tl.float32)
        if scores is not None:
            values *= tl.load(scores + token * CHOICES + choice, expert < EXPERTS, 0.0).to(tl.float32)
        total += values
    store(out + token * WIDTH + column, total, column < WIDTH)


@triton.jit
def _pair(
    at: tl.tensor,
    start: tl.tensor,
    here: tl.tensor,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """BLOCK columns of the gate and of up, from the rows that start `at`."""
    if INTERLEAVED:
        both = 2 * start + tl.arange(0, 2 * BLOCK)
        values = tl.load(at + both, here & (both < 2 * INNER), 0.0).to(tl.float32)
        gate, up = tl.split(tl.reshape(values, (values.shape[0], BLOCK, 2)))
    else:
        column = start + tl.arange(0, BLOCK)
        gate = tl.load(at + column, here & (column < INNER), 0.0).to(tl.float32)
        up = gate if PARTS == 1 else tl.load(at + INNER + column, here & (column < INNER), 0.0).to(tl.float32)
    return gate, up


@triton.jit(do_not_specialize=["count"])
def _gate(
    projected: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    scores: tl.tensor,
    inner: tl.tensor,
    of_projected: tl.tensor,
    of_scores: tl.tensor,
    count: tl.tensor,
    alpha: float,
    limit: float,
    offset: float,
    ACTIVATION: tl.constexpr,
    CLAMPED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PRODUCT: tl.constexpr,
    EXPERTS: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 1 if ACTIVATION == "relu_squared" else 2  # which is the ReLU of a value, times that value
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.load(ids + row, row < count, EXPERTS).to(tl.int64)
    here, along = expert < EXPERTS, tl.zeros((ROWS, BLOCK), tl.float32)
    score = 1.0
    if scores is not None:
        slot = tl.load(order + row, row < count, 0)
        score = tl.load(scores + slot, here, 0.0).to(tl.float32)
    for start in range(0, INNER, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = here & (column < INNER)
        gate, up = _pair(projected + row * (PARTS * INNER), start, here, INNER, BLOCK, INTERLEAVED, PARTS)
        if bias is not None:
            gate_bias, up_bias = _pair(bias + expert * (PARTS * INNER), start, here, INNER, BLOCK, INTERLEAVED, PARTS)
            gate, up = gate + gate_bias, up + up_bias
        gate_passes, up_passes = 1.0, 1.0
        if CLAMPED:  # in a way that keeps a NaN
            gate_passes, up_passes = tl.where(gate > limit, 0.0, 1.0), tl.where(tl.abs(up) > limit, 0.0, 1.0)
            gate, up = (
                tl.where(gate > limit, limit, gate),
                tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)),
            )
        if PARTS == 1:
            activated, slope = tl.where(gate < 0, 0.0, gate), tl.where(gate < 0, 0.0, 1.0)
        else:
            activated, slope = activate(gate * alpha, ACTIVATION)
        activated, up = activated * (1 / alpha), up + offset
        if of_projected is not None:
            grad = tl.load(inner + row * INNER + column, inside, 0.0).to(tl.float32)
            along += grad * activated * up
            of_gate, of_up = grad * score * up * slope * gate_passes, grad * score * activated * up_passes
            tl.debug_barrier()  # the results may replace the inputs, and other threads may have loaded those
            if PARTS == 1:
                store(of_projected + row * INNER + column, of_gate + of_up, inside)
            elif INTERLEAVED:
                both = 2 * start + tl.arange(0, 2 * BLOCK)
                store(of_projected + row * (2 * INNER) + both, tl.interleave(of_gate, of_up), here & (both < 2 * INNER))
            else:
                store(of_projected + row * (2 * INNER) + column, of_gate, inside)
                store(of_projected + row * (2 * INNER) + INNER + column, of_up, inside)
        if PRODUCT:
            store(inner + row * INNER + column, activated * up * score, inside)
    if of_scores is not None:
        tl.store(of_scores + slot, tl.sum(along, 1, keep_dims=True), row < count)


def _copying(tokens: Tensor, places: Tensor) -> tuple[tuple[int], dict[str, int]]:
    (most, warps), width = TILES["copy"], tokens.shape[1]
    block = min(next_power_of_2(width), most)
    options = {"WIDTH": width, "CHOICES": places.shape[1], "BLOCK": block, "num_warps": warps}
    return (len(tokens) * cdiv(width, block),), options


def scatter(x: Tensor, places: Tensor, rows: Tensor) -> None:
    """Copy each token to its rows. Here and below all tensors are contiguous."""
    grid, options = _copying(x, places)
    launch(_scatter, grid, x, places, rows, **options)


def combine(rows: Tensor, places: Tensor, ids: Tensor, scores: Any, bias: Any, out: Tensor, experts: int) -> None:
    """`out` is the sum over a token's rows of `score * (row + bias)`, in fp32 and in the order of its choices."""
    grid, options = _copying(out, places)
    launch(_combine, grid, rows, places, ids, scores, bias, out, EXPERTS=experts, **options)


def gate(tensors: tuple[Any, ...], form: Any, experts: int, product: bool) -> None:
    """`tensors` are the kernel's. With `product`, `inner` receives the gated product, times the scores if given.

    With `of_projected`, which may be `projected`, `inner` first holds the gradient of the product without its score.
    """
    (count, width), (most, elements, warps) = tensors[5].shape, TILES["gate"]
    block = min(next_power_of_2(width), most)
    launch(
        _gate,
        (cdiv(count, elements // block),),
        *(*tensors, count, float(form.alpha), float(form.limit or 0), float(form.up_offset)),
        ACTIVATION=form.activation,
        CLAMPED=form.limit is not None,
        INTERLEAVED=form.interleaved,
        PRODUCT=product,
        EXPERTS=experts,
        INNER=width,
        ROWS=elements // block,
        BLOCK=block,
        num_warps=warps,
    )
