"""Attention over ranges of keys for Hopper, in bf16, with heads of 64 or 128. `warp_ranges` has the walk.

Backward has one kernel for the queries and one for the keys and values. That takes seven products for each pair of
tokens where FlashAttention takes five, but it needs no atomics and no sums in fp32, and every run gives the same bits.
"""

from functools import cache

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from liger_dist_kernels import ahead
from liger_dist_kernels.attention import Settings
from liger_dist_kernels.numerics import LN2, LOG2E
from liger_dist_kernels.runtime import cdiv, multiprocessors
from liger_dist_kernels.warp_gemm import ROWS, SIDE, SWIZZLED, Descriptor, rounded, start
from liger_dist_kernels.warp_ranges import Shared, Tile, Walk, arrived, free, masked, put, run, sums

# By the size of a head: the STEP and the SLOTS of forward, of the queries' gradient and of the keys'.
_TILES = {64: ((128, 8), (128, 8), (128, 8)), 128: ((128, 5), (64, 6), (64, 7))}
_ROUNDS = 2  # of tiles that the keys' gradient should have
_NOTES = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=1)
# A loop that never runs, which the assembler cannot know.
_NEVER = gl.constexpr("{ .reg .pred p; again: setp.eq.s32 p, $1, -1; @p nanosleep.u32 1; @p bra.uni again; }")


@gluon.jit
def _products(own: gl.tensor, other: gl.tensor) -> gl.tensor:
    """Start to multiply each own token with each of the other side."""
    STEP: gl.constexpr = other.shape[0]
    unread = gl.zeros((SIDE, STEP), gl.float32, sums(STEP))
    return hopper.warpgroup_mma(own, other.permute((1, 0)), unread, use_acc=False, is_async=True)


@gluon.jit
def _as_left(x: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(rounded(x), gl.DotOperandLayout(0, sums(SIZE), 2), assert_trivial=True)


@gluon.jit
def _then_wait(used: gl.tensor, pending: gl.tensor) -> gl.tensor:
    """The assembler would move the wait above the exponentials that should run meanwhile. It moves none past a loop."""
    gl.inline_asm_elementwise(_NEVER, "=r,r", [used], gl.int32, False, 1)
    return hopper.warpgroup_mma_wait(0, deps=(pending,))


@gluon.jit
def _softmax(scores: gl.tensor, largest: gl.tensor, total: gl.tensor, factor: gl.tensor) -> tuple[gl.tensor, ...]:
    """The weights, the new `largest` and `total`, and by how much the earlier weights shrink."""
    new = gl.maximum(largest, gl.max(scores, 1) * factor)
    weights, shrink = gl.exp2(scores * factor - new[:, None]), gl.exp2(largest - new)
    return weights, new, total * shrink + gl.sum(weights, 1), shrink


@gluon.jit
def _attend(
    shared: Shared, walk: Walk, tile: Tile, seen: gl.tuple, data: gl.tuple, used: gl.tensor, half: gl.tensor
) -> None:
    """A step's softmax runs while the tensor cores add the values of the step before."""
    STEP: gl.constexpr = shared.slots.shape[1]
    SIZE: gl.constexpr = shared.slots.shape[2]
    ROW: gl.constexpr = gl.SliceLayout(1, sums(STEP))
    RESULT_ROW: gl.constexpr = gl.SliceLayout(1, sums(SIZE))
    out, lse, scale = data
    q, factor = shared.owns.index(half), scale * LOG2E
    scores = hopper.warpgroup_mma_wait(0, deps=(_products(q, arrived(shared, used)),))
    free(shared, (used,), tile.steps == 1)
    largest, total = gl.full([SIDE], -3e38, gl.float32, ROW), gl.zeros([SIDE], gl.float32, ROW)
    weights, largest, total, shrink = _softmax(masked(scores, tile.start, seen), largest, total, factor)
    left, result = _as_left(weights, SIZE), gl.zeros((SIDE, SIZE), gl.float32, sums(SIZE))
    for step in range(1, tile.steps):
        used += 2
        k, v = arrived(shared, used), arrived(shared, used - 1)
        scoring, adding = _products(q, k), hopper.warpgroup_mma(left, v, result, is_async=True)
        scores = masked(hopper.warpgroup_mma_wait(1, deps=(scoring,)), tile.start + step * STEP, seen)
        weights, largest, total, shrink = _softmax(scores, largest, total, factor)
        result = _then_wait(used, adding)
        free(shared, (used - 1, used), step == tile.steps - 1)
        left, result = _as_left(weights, SIZE), result * gl.convert_layout(shrink, RESULT_ROW)[:, None]
    adding = hopper.warpgroup_mma(left, arrived(shared, used + 1), result, is_async=True)
    row = tile.top + gl.arange(0, SIDE, ROW)
    gl.store(lse + tile.head.to(gl.int64) * walk.count + row, (largest + gl.log2(total)) * LN2, row < walk.count)
    result = hopper.warpgroup_mma_wait(0, deps=(adding,))
    free(shared, (used + 1,))
    put(out, shared, tile, half, result * gl.convert_layout(1 / total, RESULT_ROW)[:, None])


@gluon.jit
def _of_queries(
    shared: Shared, walk: Walk, tile: Tile, seen: gl.tuple, data: gl.tuple, used: gl.tensor, half: gl.tensor
) -> None:
    """It also writes the notes: each query's log-sum-exp in base 2, and the product of its result with its gradient."""
    STEP: gl.constexpr = shared.slots.shape[1]
    SIZE: gl.constexpr = shared.slots.shape[2]
    ROW: gl.constexpr = gl.SliceLayout(1, sums(STEP))
    of_q, lse, notes, scale = data
    row, factor = tile.top + gl.arange(0, SIDE, ROW), scale * LOG2E
    log_total = gl.load(lse + tile.head.to(gl.int64) * walk.count + row, row < walk.count, 0.0) * LOG2E
    q, grad, out = shared.owns.index(half), shared.owns.index(2 + half), shared.owns.index(4 + half)
    along = gl.sum(grad.load(sums(SIZE)).to(gl.float32) * out.load(sums(SIZE)).to(gl.float32), 1)
    along = gl.convert_layout(along, ROW)
    hopper.fence_async_shared()  # the copy engine writes there next
    result = gl.zeros((SIDE, SIZE), gl.float32, sums(SIZE))
    for step in range(tile.steps):
        k, v = arrived(shared, used), arrived(shared, used + 1)
        scoring, weighing = _products(q, k), _products(grad, v)
        scores = masked(hopper.warpgroup_mma_wait(1, deps=(scoring,)), tile.start + step * STEP, seen)
        weights = gl.exp2(scores * factor - log_total[:, None])
        of_scores = _as_left(weights * (_then_wait(used, weighing) - along[:, None]), SIZE)
        result = hopper.warpgroup_mma_wait(0, deps=(hopper.warpgroup_mma(of_scores, k, result, is_async=True),))
        free(shared, (used, used + 1), step == tile.steps - 1)
        used += 2
    length = gl.cdiv(walk.count, ROWS) * ROWS
    gl.store(notes + 2 * tile.head * length + row, log_total)
    gl.store(notes + (2 * tile.head + 1) * length + row, along)
    put(of_q, shared, tile, half, result * scale)


@gluon.jit
def _of_keys(
    shared: Shared, walk: Walk, tile: Tile, seen: gl.tuple, data: gl.tuple, used: gl.tensor, half: gl.tensor
) -> None:
    """Here the keys are the rows of the scores."""
    SLOTS: gl.constexpr = shared.slots.shape[0]
    STEP: gl.constexpr = shared.slots.shape[1]
    SIZE: gl.constexpr = shared.slots.shape[2]
    COLUMN: gl.constexpr = gl.SliceLayout(0, sums(STEP))
    of_k, of_v, scale = data
    k, v = shared.owns.index(half), shared.owns.index(2 + half)
    sum_k, sum_v = gl.zeros((SIDE, SIZE), gl.float32, sums(SIZE)), gl.zeros((SIDE, SIZE), gl.float32, sums(SIZE))
    first, head, factor = tile.start, 0, scale * LOG2E
    for _ in range(tile.steps * walk.each):
        q, grad = arrived(shared, used), arrived(shared, used + 1)
        scoring, weighing = _products(k, q), _products(v, grad)
        scores = masked(hopper.warpgroup_mma_wait(1, deps=(scoring,)), first, seen)
        weights = gl.exp2(scores * factor - shared.notes.index(used % SLOTS).load(COLUMN)[None, :])
        along = shared.notes.index((used + 1) % SLOTS).load(COLUMN)
        of_scores = _as_left(weights * (_then_wait(used, weighing) - along[None, :]), SIZE)
        adding_v = hopper.warpgroup_mma(_as_left(weights, SIZE), grad, sum_v, is_async=True)
        adding_k = hopper.warpgroup_mma(of_scores, q, sum_k, is_async=True)
        sum_v, sum_k = hopper.warpgroup_mma_wait(0, deps=(adding_v, adding_k))
        free(shared, (used, used + 1))
        used, head = used + 2, head + 1
        if head == walk.each:
            first, head = first + STEP, 0
    free(shared, (), True)
    put(of_k, shared, tile, half, sum_k * scale)
    put(of_v, shared, tile, half, sum_v)


@gluon.jit(do_not_specialize=["count", "heads", "group"])
def _forward(
    drawn: gl.tensor,
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    out: gl.tensor,
    lse: gl.tensor,
    ranges: gl.tensor,
    scale: gl.tensor,
    count: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    SLOTS: gl.constexpr,
) -> None:
    run((q,), (k, v), (None,), Walk(ranges, count, heads, 1, group, 1), drawn, (out, lse, scale), _attend, SLOTS)


@gluon.jit(do_not_specialize=["count", "heads", "group"])
def _backward_queries(
    drawn: gl.tensor,
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    grad: gl.tensor,
    out: gl.tensor,
    of_q: gl.tensor,
    lse: gl.tensor,
    notes: gl.tensor,
    ranges: gl.tensor,
    scale: gl.tensor,
    count: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    SLOTS: gl.constexpr,
) -> None:
    walk = Walk(ranges, count, heads, 1, group, 1)
    run((q, grad, out), (k, v), (None,), walk, drawn, (of_q, lse, notes, scale), _of_queries, SLOTS)


@gluon.jit(do_not_specialize=["queries", "count", "heads", "parts", "each"])
def _backward_keys(
    drawn: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    of_k: gl.tensor,
    of_v: gl.tensor,
    q: gl.tensor,
    grad: gl.tensor,
    notes: gl.tensor,
    ranges: gl.tensor,
    scale: gl.tensor,
    queries: gl.tensor,
    count: gl.tensor,
    heads: gl.tensor,
    parts: gl.tensor,
    each: gl.tensor,
    SLOTS: gl.constexpr,
) -> None:
    walk = Walk(ranges + 2 * queries, count, heads, parts, 1, each)
    run((k, v), (q, grad), (notes, gl.cdiv(queries, ROWS) * ROWS), walk, drawn, (of_k, of_v, scale), _of_keys, SLOTS)


def _described(*tensors: Tensor, rows: int = SIDE.value) -> list[Descriptor]:
    """For the copy engine, as matrices with the heads side by side. What it cannot read is copied first."""
    found = []
    for x in tensors:
        (count, heads, size), (stride, *inner) = x.shape, x.stride()
        if inner != [size, 1] or stride % 8 or stride < heads * size or x.data_ptr() % 16:
            x, stride = x.clone(memory_format=torch.contiguous_format), heads * size
        found.append(Descriptor(x, [count, heads * size], [stride, 1], [rows, size], SWIZZLED))
    return found


def _numbers(q: Tensor, k: Tensor, settings: Settings) -> tuple[Tensor, float, int, int, int]:
    return settings[0], float(settings[1]), q.shape[0], q.shape[1], q.shape[1] // k.shape[1]


def _parts(k: Tensor, group: int) -> int:
    """Among how many tiles of keys the heads of q that share them are split, so that all multiprocessors have work."""
    wanted = min(_ROUNDS * multiprocessors(k.device) / (cdiv(k.shape[0], ROWS.value) * k.shape[1]), group)
    return next(it for it in range(1, group + 1) if it >= wanted and group % it == 0)


@cache
def _compile_backward(size: int, device: torch.device) -> None:
    """Beside forward, since each of the three takes seconds."""
    x = torch.empty(1, 1, size, dtype=torch.bfloat16, device=device)
    lse, ranges = x.new_empty(1, dtype=torch.float32), x.new_empty(4, dtype=torch.int32)
    with ahead.collecting():
        backward(x, x, x, x, x, lse, (ranges, 1.0, None, 0, 0))


def forward(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """As in `attention`, but with a positive scale, and with no softcap and no dropout."""
    if q.is_cuda:
        _compile_backward(q.shape[2], q.device)
    (step, slots), out = _TILES[q.shape[2]][0], q.new_empty(q.shape)
    lse = q.new_empty(q.shape[1::-1], dtype=torch.float32)
    matrices = *_described(q), *_described(k, v, rows=step), *_described(out)
    start(_forward, q, *matrices, lse, *_numbers(q, k, settings), SLOTS=slots)
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    ranges, scale, count, heads, group = numbers = _numbers(q, k, settings)
    (step, slots), of_q = _TILES[q.shape[2]][1], q.new_empty(q.shape)
    notes = lse.new_empty(2 * heads * cdiv(count, ROWS.value) * ROWS.value)
    matrices = *_described(q), *_described(k, v, rows=step), *_described(grad, out, of_q)
    start(_backward_queries, q, *matrices, lse.contiguous(), notes, *numbers, SLOTS=slots)
    (step, slots), (keys, shared, size), parts = _TILES[q.shape[2]][2], k.shape, _parts(k, group)
    of_k, of_v = (k.new_empty(keys, shared * parts, size) for _ in range(2))
    others = *_described(q, grad, rows=step), Descriptor(notes, notes.shape, [1], [step], _NOTES)
    sizes = count, keys, shared * parts, parts, group // parts
    start(_backward_keys, q, *_described(k, v, of_k, of_v), *others, ranges, scale, *sizes, SLOTS=slots)
    if parts > 1:
        of_k, of_v = (it.unflatten(1, (shared, parts)).sum(2) for it in (of_k, of_v))
    return of_q, of_k, of_v
