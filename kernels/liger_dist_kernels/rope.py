"""Rotary position embedding. A program rotates every head of one token, of q and of k, with one read of the tables."""

from collections.abc import Sequence
from itertools import accumulate
from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from liger_dist_kernels.float8 import cast_row, reserve
from liger_dist_kernels.numerics import store
from liger_dist_kernels.rows import Plan, load
from liger_dist_kernels.runtime import Launch, by_sizes, next_power_of_2

# Whether pairs are interleaved, the dimension of the heads, and the multimodal sections.
Settings = tuple[bool, int, tuple[int, ...] | None]

_NOWHERE: tuple[int, ...] = (0, 0, 0)


def _plan(rot: int, heads: int) -> Plan:
    """`rows` is heads at a time, and `block` is pairs. Won on an H100 with 16 or 32 heads of 64 or 128."""
    block = next_power_of_2(rot // 2)
    rows = min(next_power_of_2(heads), max(1024 // block, 1))
    return Plan(rows=rows, block=block, warps=max(rows * block // 256, 1))


@triton.jit
def _load_pairs(
    start: tl.tensor, mask: tl.tensor, ROT: tl.constexpr, ADJACENT: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second feature of each pair, for a column of pointers."""
    if ADJACENT:
        feature = tl.arange(0, 2 * BLOCK)[None, :]
        both = load(start + feature, mask & (feature < ROT))
        first, second = tl.split(tl.reshape(both, (start.shape[0], BLOCK, 2)))
    else:
        pair = tl.arange(0, BLOCK)[None, :]
        first = load(start + pair, mask & (pair < ROT // 2))
        second = load(start + ROT // 2 + pair, mask & (pair < ROT // 2))
    return first, second


@triton.jit
def _load_table(
    table: tl.tensor,
    section_stride: tl.tensor,
    ROT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One token's row. In each half of it, the features from SECOND and from THIRD on come from the later tables."""
    start = table + tl.zeros((1, 1), tl.int32)
    if SECOND < ROT // 2:
        feature = tl.arange(0, 2 * BLOCK if INTERLEAVED else BLOCK)[None, :] % (ROT // 2)
        start += tl.where(feature < SECOND, 0, section_stride) + tl.where(feature < THIRD, 0, section_stride)
    return _load_pairs(start, tl.full((1, 1), True, tl.int1), ROT, INTERLEAVED, BLOCK)


@triton.jit
def _rotate_heads(
    x: tl.tensor,
    out: tl.tensor,
    head_stride: tl.tensor,
    out_head_stride: tl.tensor,
    matrix: tl.tuple,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for first_head in range(0, HEADS, ROWS):
        head = (first_head + tl.arange(0, ROWS))[:, None]
        source, target, mask = x + head * head_stride, out + head * out_head_stride, head < HEADS
        a, b = _load_pairs(source, mask, ROT, INTERLEAVED, BLOCK)
        a, b = a * matrix[0] + b * matrix[1], a * matrix[2] + b * matrix[3]
        if INTERLEAVED:
            feature = tl.arange(0, 2 * BLOCK)[None, :]
            store(target + feature, tl.reshape(tl.join(a, b), (ROWS, 2 * BLOCK)), mask & (feature < ROT))
        else:
            pair = tl.arange(0, BLOCK)[None, :]
            store(target + pair, a, mask & (pair < ROT // 2))
            store(target + ROT // 2 + pair, b, mask & (pair < ROT // 2))
        for first_feature in range(ROT, DIM, 64):
            rest = first_feature + tl.arange(0, 64)[None, :]
            tl.store(target + rest, tl.load(source + rest, mask=mask & (rest < DIM)), mask=mask & (rest < DIM))


@triton.jit
def _aligned(stride: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """The same number in 64 bits, in a form from which the compiler sees that ALIGN divides it."""
    return (stride // ALIGN).to(tl.int64) * ALIGN


# Strides change with the length, so Triton must not specialise on them. ALIGN says what it needs to know of them.
@triton.jit(do_not_specialize=range(9, 25))
def _rotate(
    q: tl.tensor,
    k: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    v: tl.tensor,
    cast: tl.tensor,
    scales: tl.tensor,
    length: tl.tensor,
    q_batch: tl.tensor,
    q_head: tl.tensor,
    q_position: tl.tensor,
    k_batch: tl.tensor,
    k_head: tl.tensor,
    k_position: tl.tensor,
    q_out_batch: tl.tensor,
    q_out_head: tl.tensor,
    q_out_position: tl.tensor,
    k_out_batch: tl.tensor,
    k_out_head: tl.tensor,
    k_out_position: tl.tensor,
    table_section: tl.tensor,
    table_batch: tl.tensor,
    table_position: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROT: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    ALIGN: tl.constexpr,
    ENDS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    batch, position = tl.program_id(0) // length, tl.program_id(0) % length
    token = batch * _aligned(table_batch, ALIGN) + position * _aligned(table_position, ALIGN)
    section = _aligned(table_section, ALIGN)
    cos_a, cos_b = _load_table(cos + token, section, ROT, INTERLEAVED, SECOND, THIRD, BLOCK)
    if sin is None:
        # A complex table: its pairs are (cos, sin).
        sin_a, sin_b, cos_b = cos_b, cos_b, cos_a
    else:
        sin_a, sin_b = _load_table(sin + token, section, ROT, INTERLEAVED, SECOND, THIRD, BLOCK)
    matrix = (cos_a, sin_b, -sin_a, cos_b) if TRANSPOSE else (cos_a, -sin_a, sin_b, cos_b)

    q += batch * _aligned(q_batch, ALIGN) + position * _aligned(q_position, ALIGN)
    q_out += batch * _aligned(q_out_batch, ALIGN) + position * _aligned(q_out_position, ALIGN)
    q_step, q_out_step = _aligned(q_head, ALIGN), _aligned(q_out_head, ALIGN)
    _rotate_heads(q, q_out, q_step, q_out_step, matrix, Q_HEADS, DIM, ROT, INTERLEAVED, ROWS, BLOCK)
    if k is not None:
        k += batch * _aligned(k_batch, ALIGN) + position * _aligned(k_position, ALIGN)
        k_out += batch * _aligned(k_out_batch, ALIGN) + position * _aligned(k_out_position, ALIGN)
        k_step, k_out_step = _aligned(k_head, ALIGN), _aligned(k_out_head, ALIGN)
        _rotate_heads(k, k_out, k_step, k_out_step, matrix, K_HEADS, DIM, ROT, INTERLEAVED, ROWS, BLOCK)
    if cast is not None:
        tl.debug_barrier()  # other threads read what these have written
        sources = (q_out, 0, None), (k_out, 0, None), (v, ENDS[3] - ENDS[2], None)
        cast_row(cast, scales, sources, tl.program_id(0).to(tl.int64), ENDS, 2 * ROWS * BLOCK)


@by_sizes
def _launch(
    shape: torch.Size,
    k_shape: torch.Size | None,
    table: torch.Size,
    steps: tuple[tuple[int, ...], ...],
    settings: Settings,
    transpose: bool,
    ends: tuple[int, ...] | None,
) -> Launch:
    """`steps` are the strides of q, k, their two results and the table."""
    interleaved, heads_dim, sections = settings
    length, dim, rot = shape[3 - heads_dim], shape[3], table[-1]
    strides = [each[i] for each in steps[:4] for i in (0, heads_dim, 3 - heads_dim)]
    shared = len(table) == 2 or table[-3] == 1
    strides += steps[4][0] if sections else 0, 0 if shared else steps[4][-3], steps[4][-2]
    q_heads, k_heads = shape[heads_dim], 0 if k_shape is None else k_shape[heads_dim]
    plan = _plan(rot, max(q_heads, k_heads))
    return Launch(
        _rotate,
        (shape[0] * length,),
        *(length, *strides),
        num_warps=plan.warps,
        Q_HEADS=q_heads,
        K_HEADS=k_heads,
        DIM=dim,
        ROT=rot,
        INTERLEAVED=interleaved,
        SECOND=sections[0] if sections else rot,
        THIRD=sections[0] + sections[1] if sections else rot,
        TRANSPOSE=transpose,
        ALIGN=gcd(8, dim, rot, *strides),
        ENDS=ends,
        ROWS=plan.rows,
        BLOCK=plan.block,
    )


def _by_features(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """x with contiguous features, and its strides."""
    steps = x.stride()
    return (x, steps) if steps[3] == 1 else (x := x.contiguous(), x.stride())


def rotate(
    q: Tensor,
    k: Tensor | None,
    q_out: Tensor,
    k_out: Tensor | None,
    cos: Tensor,
    sin: Tensor | None,
    settings: Settings,
    transpose: bool,
    cast: Sequence[Tensor] = (),
) -> None:
    """Fill `q_out` and `k_out`, whose features are contiguous. `transpose` rotates gradients back.

    `cast` is empty, or those two as contiguous matrices and a third one, which are then cast to FP8 side by side.
    """
    if sin is None:
        cos = torch.view_as_real(cos.resolve_conj().contiguous()).flatten(-2)
    table_steps = cos.stride()
    if sin is not None and (table_steps[-1] != 1 or table_steps != sin.stride()):
        cos, sin = cos.contiguous(), sin.contiguous()
        table_steps = cos.stride()
    q, q_steps = _by_features(q)
    if k is None or k_out is None:
        k_shape, steps = None, (q_steps, _NOWHERE, q_out.stride(), _NOWHERE, table_steps)
    else:
        k, k_steps = _by_features(k)
        k_shape, steps = k.shape, (q_steps, k_steps, q_out.stride(), k_out.stride(), table_steps)
    more: Any = None, None, None
    if ends := (0, *accumulate(it.shape[1] for it in cast)) if cast else None:
        more = cast[2], *reserve(cast[0], ends[3])
    _launch(q.shape, k_shape, cos.shape, steps, settings, transpose, ends)(q, k, q_out, k_out, cos, sin, *more)
