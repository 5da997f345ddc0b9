"""A persistent GEMM for Hopper whose epilogue runs beside its products. It is in Gluon, which has no interpreter.

One warp copies operands into a ring of stages. Two warpgroups each multiply half the rows of a tile of 128 × 256, and
wait for nothing but the ring. So they drift apart, and one uses the tensor cores while the other is in its epilogue.
On an H100 exp then costs 1% over cuBLAS at depth 1024, where it costs 18% in a kernel whose warps move in step.

Programs draw their tiles from a counter. With fixed shares, one that had to wait for a multiprocessor that NCCL holds
would double the time.

Operands in e4m3 come as matrices of bf16 with half the columns, so only the products know of their type.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from liger_dist_kernels.hopper import COLUMNS, halves, place
from liger_dist_kernels.runtime import cdiv, launch, multiprocessors

# A tile is ROWS × COLUMNS. Its depth, a warpgroup's share of its rows and an epilogue's of its columns are all SIDE.
ROWS, SIDE = gl.constexpr(128), gl.constexpr(64)
# Four stages and the epilogues' buffers fill the shared memory, and three warpgroups of 168 the registers.
_STAGES = gl.constexpr(4)
OPTIONS = {"num_warps": 4, "maxnreg": 168}

SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
WHOLE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_E4M3_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2))
_E4M3_WHOLE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 32]))
SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))

# Releases of Triton differ in these names.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_as_e4m3 = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`hopper.fits` has made Triton's checks, which cost the host more than a launch."""


def described(matrix: Tensor | None, rows: int = SIDE.value, columns: int = SIDE.value) -> Any:
    """`matrix` for the copy engine, in blocks of this size. Only those of a right operand are larger than a square."""
    if matrix is None:
        return None
    return Descriptor(matrix, matrix.shape, matrix.stride(), [rows, columns], SWIZZLED)


def idle_share(left: Tensor, width: int, across: int = COLUMNS.value) -> float:
    """How much longer a product takes for the multiprocessors that idle in its last round."""
    count, programs = len(left), multiprocessors(left.device)
    rounds = cdiv(cdiv(count, ROWS.value) * cdiv(width, across), programs)
    return rounds * programs * ROWS.value * across / (count * width) - 1


def walk_of(left: Tensor, more: Sequence[Tensor], width: int, across: int = COLUMNS.value) -> tuple[int, ...]:
    """The tiles down, across and deep, and how many of the last are those of `more`."""
    (count, depth), extra = left.shape, cdiv(more[0].shape[1], SIDE.value) if more else 0
    return cdiv(count, ROWS.value), cdiv(width, across), cdiv(depth, SIDE.value) + extra, extra


def start(kernel: Any, left: Tensor, *args: Any, **constants: Any) -> None:
    """The kernel's first argument is `run`'s `drawn`."""
    launch(kernel, (multiprocessors(left.device),), left.new_zeros(1, dtype=torch.int32), *args, **constants, **OPTIONS)


@gluon.jit
def _copy(
    left: gl.tensor,
    rights: gl.tuple,
    more: gl.tuple,
    sides: gl.tuple,
    ring: gl.tuple,
    walk: gl.tuple,
    drawn: gl.tensor,
    E4M3: gl.constexpr,
) -> None:
    _, _, full, _, _ = ring
    tiles, down, across, steps = walk
    stage, lap = 0, 0
    tile = _draw(drawn, ring, stage, lap)
    while tile < tiles:
        m, n = place(tile, down, across, 16)
        if more[0] is None:
            stage, lap = _fill(left, rights, ring, m, n, steps, stage, lap)
        elif E4M3:
            stage, lap = _fill(left, rights, ring, m, n, steps - more[2], stage, lap)
            stage, lap = _fill(more[0], more[1], ring, m, n, more[2], stage, lap)
        else:
            stage, lap = _fill(more[0], more[1], ring, m, n, more[2], stage, lap)
            stage, lap = _fill(left, rights, ring, m, n, steps - more[2], stage, lap)
        if sides[0] is not None:
            for square in range(COLUMNS // SIDE):
                for i in gl.static_range(len(sides)):
                    _fill_left(sides[i], ring, m, n * COLUMNS + square * SIDE, stage, lap, ROWS)
                    stage, lap = _next(stage, lap)
        tile = _draw(drawn, ring, stage, lap)
    mbarrier.arrive(full.index(stage))  # a stage with no operands, whose ticket ends the work


@gluon.jit
def _fill(
    left: gl.tensor,
    rights: gl.tuple,
    ring: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    steps: gl.tensor,
    stage: gl.tensor,
    lap: gl.tensor,
) -> tuple[gl.tensor, gl.tensor]:
    _, stacked, full, _, _ = ring
    SHARE: gl.constexpr = COLUMNS // len(rights)
    for step in range(steps):
        _fill_left(left, ring, m, step * SIDE, stage, lap, ROWS + COLUMNS)
        filled = full.index(stage)
        if stacked.shape[1] == SIDE:
            load(rights[0], [step * SIDE, n * COLUMNS], filled, stacked.index(stage))
        else:
            for i in gl.static_range(len(rights)):
                load(rights[i], [n * SHARE, step * SIDE], filled, stacked.index(stage).slice(i * SHARE, SHARE))
        stage, lap = _next(stage, lap)
    return stage, lap


@gluon.jit
def _fill_left(
    matrix: gl.tensor,
    ring: gl.tuple,
    m: gl.tensor,
    first: gl.tensor,
    stage: gl.tensor,
    lap: gl.tensor,
    ALL: gl.constexpr,
) -> None:
    """Begin a stage that will have ALL × SIDE elements, with one square for each warpgroup."""
    lefts, _, full, empty, _ = ring
    mbarrier.wait(empty.index(stage), lap ^ 1)  # passes at once on the first lap
    mbarrier.expect(full.index(stage), ALL * SIDE * 2)
    for i in gl.static_range(2):
        load(matrix, [m * ROWS + i * SIDE, first], full.index(stage), lefts.index(2 * stage + i))


@gluon.jit
def _draw(drawn: gl.tensor, ring: gl.tuple, stage: gl.tensor, lap: gl.tensor) -> gl.tensor:
    """Take the next tile that no program has, and write its number on the ticket of its first stage."""
    _, _, _, empty, tickets = ring
    tile = gl.atomic_add(drawn, 1, sem="relaxed")
    mbarrier.wait(empty.index(stage), lap ^ 1)
    tickets.index(stage).store(gl.full([1], tile, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    barrier()
    return tile


@gluon.jit
def _ticket(ring: gl.tuple, stage: gl.tensor, lap: gl.tensor) -> gl.tensor:
    _, _, full, _, tickets = ring
    mbarrier.wait(full.index(stage), lap)
    return gl.max(tickets.index(stage).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _next(stage: gl.tensor, lap: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return (stage + 1) % _STAGES, lap ^ (stage + 1) // _STAGES


@gluon.jit
def _multiply(
    ring: gl.tuple,
    walk: gl.tuple,
    extra: gl.tensor,
    scales: gl.tuple,
    buffers: gl.tensor,
    data: gl.tuple,
    BEFORE: gl.constexpr,
    BETWEEN: gl.constexpr,
    AFTER: gl.constexpr,
    SIDED: gl.constexpr,
    MORE: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    tiles, down, across, steps = walk
    own = buffers.index(2 * HALF), buffers.index(2 * HALF + 1)
    stage, lap = 0, 0
    product = gl.zeros((SIDE, COLUMNS), gl.float32, WHOLE)
    tile = _ticket(ring, stage, lap)
    while tile < tiles:
        m, n = place(tile, down, across, 16)
        top = m * ROWS + HALF * SIDE
        early = BEFORE(data, top)
        if scales[0] is not None:
            of_rows, of_columns = _scales(scales, top, n)
            raw, own_steps = gl.convert_layout(product, _E4M3_WHOLE), steps - extra if MORE else steps
            raw, stage, lap = _accumulate(ring, raw, own_steps, stage, lap, HALF, False, True)
            product = gl.convert_layout(raw, WHOLE) * of_rows[:, None] * of_columns[None, :]
            if MORE:
                product, stage, lap = _accumulate(ring, product, extra, stage, lap, HALF, True)
        elif BETWEEN is None:
            product, stage, lap = _accumulate(ring, product, steps, stage, lap, HALF, False)
        else:
            product, stage, lap = _accumulate(ring, product, extra, stage, lap, HALF, False)
            product = BETWEEN(data, product, top, n)
            product, stage, lap = _accumulate(ring, product, steps - extra, stage, lap, HALF, True)
        left, right = halves(product)
        squares = _squares(left) + _squares(right)
        if SIDED:
            for i in gl.static_range(len(squares)):
                one, stage, lap = _take(ring, stage, lap, HALF)
                other, stage, lap = _take(ring, stage, lap, HALF)
                AFTER(data, (squares[i], one, other), top, n * COLUMNS + i * SIDE, own, i)
        else:
            AFTER(data, early, squares, top, n, own)
        tile = _ticket(ring, stage, lap)
    tma.store_wait(0)


@gluon.jit
def _scales(scales: gl.tuple, top: gl.tensor, n: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Those of a warpgroup's rows and columns. They arrive while it multiplies."""
    of_left, of_rights, count, width = scales
    SHARE: gl.constexpr = COLUMNS // len(of_rights)
    row, lane = top + gl.arange(0, SIDE, gl.SliceLayout(1, WHOLE)), gl.arange(0, COLUMNS, gl.SliceLayout(0, WHOLE))
    column = n * SHARE + lane % SHARE
    at = gl.where(lane < SHARE, of_rights[0] + column, of_rights[len(of_rights) - 1] + column)
    return gl.load(of_left + row, row < count), gl.load(at, column < width)


@gluon.jit
def _accumulate(
    ring: gl.tuple,
    product: gl.tensor,
    steps: gl.tensor,
    stage: gl.tensor,
    lap: gl.tensor,
    HALF: gl.constexpr,
    ADD: gl.constexpr,
    E4M3: gl.constexpr = False,
) -> tuple[gl.tensor, ...]:
    """The product of one or more stages, with `product` if it is to ADD to that; and the next stage."""
    lefts, stacked, full, empty, _ = ring
    last = 0
    pending = hopper.warpgroup_mma_init(product)
    for step in range(steps):
        mbarrier.wait(full.index(stage), lap)
        a, b = lefts.index(2 * stage + HALF), stacked.index(stage)
        if E4M3:
            a = _as_e4m3(a, gl.float8e4nv, [SIDE, 2 * SIDE], _E4M3_SHARED)
            b = _as_e4m3(b, gl.float8e4nv, [COLUMNS, 2 * SIDE], _E4M3_SHARED)
        if stacked.shape[1] != SIDE:
            b = b.permute((1, 0))
        pending = hopper.warpgroup_mma(a, b, pending, use_acc=True if ADD else step > 0, is_async=True)
        # One product stays in flight, so it is the stage before that is free.
        pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(pending,)))
        _release(empty.index(last), step > 0)
        last = stage
        stage, lap = _next(stage, lap)
    product = hopper.warpgroup_mma_wait(0, deps=(pending,))
    _release(empty.index(last), True)
    return product, stage, lap


@gluon.jit
def _take(ring: gl.tuple, stage: gl.tensor, lap: gl.tensor, HALF: gl.constexpr) -> tuple[gl.tensor, ...]:
    """This warpgroup's square of a side, and the next stage."""
    lefts, _, full, empty, _ = ring
    mbarrier.wait(full.index(stage), lap)
    square = lefts.index(2 * stage + HALF).load(SQUARE)
    hopper.fence_async_shared()  # the copy engine writes there next
    _release(empty.index(stage), True)
    stage, lap = _next(stage, lap)
    return square, stage, lap


@gluon.jit
def _release(empty: gl.tensor, condition: gl.tensor) -> None:
    barrier()  # one thread speaks for all four warps
    mbarrier.arrive(empty, pred=condition)


@gluon.jit
def _squares(half: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    left, right = halves(half)
    return gl.convert_layout(left, SQUARE), gl.convert_layout(right, SQUARE)


@gluon.jit
def nothing(data: gl.tuple, top: gl.tensor) -> gl.tensor:
    return top


@gluon.jit
def rounded(x: gl.tensor) -> gl.tensor:
    """To bf16, in pairs. The compiler would take them singly, in the unit that an activation needs."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], gl.bfloat16, True, 2)


@gluon.jit
def put(out: gl.tensor, top: gl.tensor, first: gl.tensor, square: gl.tensor, buffer: gl.tensor) -> None:
    """Store a square of bf16. An epilogue must use its two buffers in turn, and each as often as the other."""
    tma.store_wait(1)
    barrier()  # only the thread that started that store has waited for it
    buffer.store(square)
    hopper.fence_async_shared()
    store(out, [top, first], buffer)


@gluon.jit
def run(
    left: gl.tensor,
    rights: gl.tuple,
    more: gl.tuple,
    sides: gl.tuple,
    scales: gl.tuple,
    walk: gl.tuple,
    drawn: gl.tensor,
    data: gl.tuple,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    BETWEEN: gl.constexpr = None,
) -> None:
    """`left @ right.T`. Several `rights` share a tile's columns. `walk` is the tiles in all, down, across and deep.

    `more` is `(None,)`, or a further left operand, its right ones, and how many of the steps in depth are theirs. They
    come first, and `BETWEEN(data, product, top, n)`, if it is given, replaces their product.
    `drawn` points to a zero, from which the programs count the tiles that they take.
    For the SIDE rows from `top` on, in column `n` of tiles, a warpgroup calls `early = BEFORE(data, top)`, multiplies,
    and calls `AFTER(data, early, squares, top, n, buffers)` with the product as four fp32 squares.

    `sides` is `(None,)`, or two matrices of the product's shape, which pass through the ring after a tile's operands.
    With them it is `left @ right`, and `AFTER(data, (square, one, other), top, first, buffers, i)` gets each square.

    `scales` is `(None, None)`, or for operands in e4m3 the scales of the rows of `left` and of each of `rights`. Then
    it is `left @ right.T` with `sides` too, and `more`, which stays in bf16, comes last.
    """
    lefts = gl.allocate_shared_memory(gl.bfloat16, [2 * _STAGES, SIDE, SIDE], left.layout)
    SIDED: gl.constexpr = sides[0] is not None
    E4M3: gl.constexpr = scales[0] is not None
    if SIDED and not E4M3:
        stacked = gl.allocate_shared_memory(gl.bfloat16, [_STAGES, SIDE, COLUMNS], left.layout)
    else:
        stacked = gl.allocate_shared_memory(gl.bfloat16, [_STAGES, COLUMNS, SIDE], left.layout)
    buffers = gl.allocate_shared_memory(gl.bfloat16, [4, SIDE, SIDE], left.layout)
    full = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [_STAGES, 1], mbarrier.MBarrierLayout())
    tickets = gl.allocate_shared_memory(gl.int32, [_STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for stage in gl.static_range(_STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=2)
    hopper.fence_async_shared()
    ring = lefts, stacked, full, empty, tickets
    MORE: gl.constexpr = more[0] is not None
    extra = more[2] if MORE else walk[3]
    bounded = scales[0], scales[1], left.shape[0], rights[0].shape[0]
    gl.warp_specialize(
        [
            (_multiply, (ring, walk, extra, bounded, buffers, data, BEFORE, BETWEEN, AFTER, SIDED, MORE, 0)),
            (_multiply, (ring, walk, extra, bounded, buffers, data, BEFORE, BETWEEN, AFTER, SIDED, MORE, 1)),
            (_copy, (left, rights, more, sides, ring, walk, drawn, E4M3)),
        ],
        [4, 1],  # the warps of the last two, and then their registers
        [240, 24],
    )
