"""The RMSNorm of each head and RoPE after it, for q and k in one launch. Pairs are the two halves of a head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.numerics import store
from liger_dist_kernels.rows import load, new_partials, sum_partials, tile_rows
from liger_dist_kernels.runtime import Launch, by_sizes, cdiv, multiprocessors, next_power_of_2


@triton.jit
def _halves(start: tl.tensor, mask: tl.tensor, HALF: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    pair = tl.arange(0, BLOCK)[None, :]
    return load(start + pair, mask & (pair < HALF)), load(start + HALF + pair, mask & (pair < HALF))


@triton.jit
def _store_halves(start: tl.tensor, a: tl.tensor, b: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> None:
    pair = tl.arange(0, a.shape[1])[None, :]
    store(start + pair, a, mask & (pair < HALF))
    store(start + HALF + pair, b, mask & (pair < HALF))


@triton.jit
def _heads(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    common: tl.tuple,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Forward without `grad`, and backward with it. A row is one head of one token."""
    cos, sin, tokens, period, eps = common
    count = tokens.to(tl.int64) * HEADS
    w_a, w_b = _halves(weight + tl.zeros((ROWS, 1), tl.int32), tl.full((ROWS, 1), True, tl.int1), HALF, BLOCK)
    w_a, w_b = w_a + OFFSET, w_b + OFFSET
    sums_a, sums_b = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(tl.program_id(0), tl.cdiv(count, ROWS).to(tl.int32), tl.num_programs(0)):
        row = tile_rows(tile, ROWS)
        live, at = row < count, row * (2 * HALF)
        table = ((row // HEADS).to(tl.int32) % period).to(tl.int64) * (2 * HALF)
        a, b = _halves(x + at, live, HALF, BLOCK)
        cos_a, cos_b = _halves(cos + table, live, HALF, BLOCK)
        sin_a, sin_b = _halves(sin + table, live, HALF, BLOCK)
        if grad is not None:
            g_a, g_b = _halves(grad + at, live, HALF, BLOCK)
        scale = tl.where(live, tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) * (0.5 / HALF) + eps), 0.0)
        a, b = a * scale, b * scale
        if grad is None:
            a, b = a * w_a, b * w_b
            _store_halves(out + at, a * cos_a - b * sin_a, a * sin_b + b * cos_b, live, HALF)
        else:
            g_a, g_b = g_a * cos_a + g_b * sin_b, g_b * cos_b - g_a * sin_a
            if partials is not None:
                sums_a, sums_b = sums_a + g_a * a, sums_b + g_b * b
            g_a, g_b = g_a * w_a, g_b * w_b
            along = tl.sum(g_a * a + g_b * b, 1, keep_dims=True) * (0.5 / HALF)
            _store_halves(out + at, (g_a - a * along) * scale, (g_b - b * along) * scale, live, HALF)
    if partials is not None:
        start = partials + tl.program_id(0) * (2 * HALF) + tl.zeros((1, 1), tl.int32)
        _store_halves(start, tl.sum(sums_a, 0, keep_dims=True), tl.sum(sums_b, 0, keep_dims=True), True, HALF)


@triton.jit(do_not_specialize=["tokens", "period"])
def _both(
    q: tl.tensor,
    k: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_grad: tl.tensor,
    k_grad: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_partials: tl.tensor,
    k_partials: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    period: tl.tensor,
    eps: float,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    common = (cos, sin, tokens, period, eps)
    _heads(q, q_weight, q_grad, q_out, q_partials, common, Q_HEADS, HALF, OFFSET, ROWS, BLOCK)
    _heads(k, k_weight, k_grad, k_out, k_partials, common, K_HEADS, HALF, OFFSET, ROWS, BLOCK)


@by_sizes
def _launch(
    shape: torch.Size, k_heads: int, tables: int, eps: float, offset: float, backward: bool, device: torch.device
) -> Launch:
    batch, length, q_heads, size = shape
    block = next_power_of_2(size // 2)
    rows = max(1024 // block, 1)
    tiles = cdiv(batch * length * q_heads, rows)
    grid = (min(tiles, 6 * multiprocessors(device)) if backward else tiles,)
    constants = {"Q_HEADS": q_heads, "K_HEADS": k_heads, "HALF": size // 2, "OFFSET": offset}
    return Launch(_both, grid, batch * length, tables * length, eps, **constants, ROWS=rows, BLOCK=block)


def run(
    heads: tuple[Tensor, Tensor],
    weights: tuple[Tensor, Tensor],
    cos: Tensor,
    sin: Tensor,
    eps: float,
    offset: float,
    grads: tuple[Tensor, Tensor] | None = None,
    needs: tuple[bool, bool] = (False, False),
) -> tuple[Tensor | None, ...]:
    """Normed and rotated q and k; or, given the `grads` of those, the gradients of q and k. Then those of the weights.

    heads, grads: (batch, length, heads, size), contiguous. cos, sin: (batch or 1, length, size).
    """
    q, k = heads
    both = _launch(q.shape, k.shape[2], cos.shape[0], eps, offset, grads is not None, q.device)
    outs = torch.empty_like(q), torch.empty_like(k)
    partials = [new_partials(needed, q, both.grid[0], q.shape[3]) for needed in needs]
    inputs = q, k, weights[0].contiguous(), weights[1].contiguous(), *(grads or (None, None))
    both(*inputs, *outs, *partials, cos.contiguous(), sin.contiguous())
    return *outs, *sum_partials(partials[0], weights[0], partials[1], weights[1])
