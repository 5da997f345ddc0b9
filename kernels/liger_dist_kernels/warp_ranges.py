"""The walk that attention's three kernels for Hopper share. It is in Gluon, which has no interpreter.

A tile is ROWS tokens of one head on the own side: queries in forward, for example. Each of them sees a range of tokens
on the other side. As in `warp_gemm`, programs draw their tiles from a counter, one warp copies, and two warpgroups
each take half the rows. The tile's own matrices stay in the shared memory. Two matrices of the other side pass through
a ring of slots, STEP tokens at a time.

With the own matrices in registers the kernels would be up to 8% faster. But the assembler that comes with Triton 3.6
can overwrite an operand in registers that the next round of a loop still needs, and the keys' gradient was then wrong.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from liger_dist_kernels.warp_gemm import ROWS, SIDE, barrier, load, rounded, store


class Walk(NamedTuple):
    ranges: gl.tensor  # where each own token's range starts, and then where each ends
    count: gl.tensor  # of own tokens
    heads: gl.tensor  # of tiles
    own_sharing: gl.tensor  # so many of those have one head of the own matrices
    other_sharing: gl.tensor  # and so many have the same heads of the others
    each: gl.tensor  # how many such heads a tile goes through


class Tile(NamedTuple):
    top: gl.tensor  # the first own token
    head: gl.tensor
    start: gl.tensor  # the first other token
    steps: gl.tensor  # for each head of the others


class Shared(NamedTuple):
    """`full` and `empty` have a barrier for each slot, and then one for `owns` and `ticket`."""

    slots: gl.shared_memory_descriptor
    notes: gl.shared_memory_descriptor  # for each slot, a number for each of its tokens
    owns: gl.shared_memory_descriptor
    results: gl.shared_memory_descriptor
    ticket: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.constexpr_function
def sums(columns: int) -> gl.NVMMADistributedLayout:
    """The layout of a product."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _tile(ticket: gl.tensor, walk: Walk, STEP: gl.constexpr, BACKWARDS: gl.constexpr) -> Tile:
    """In causal attention the longest tiles come first. Neighbours read the same tokens, and share them in L2."""
    blocks, near = gl.cdiv(walk.count, ROWS), walk.other_sharing if BACKWARDS else walk.heads
    block = ticket // near % blocks
    top = (blocks - 1 - block if BACKWARDS else block) * ROWS
    start = gl.load(walk.ranges + top) // 4 * 4  # the copy engine reads notes from multiples of 16 bytes
    end = gl.load(walk.ranges + walk.count + gl.minimum(top + ROWS, walk.count) - 1)
    head = ticket // (near * blocks) * near + ticket % near
    return Tile(top, head, start, gl.maximum(gl.cdiv(end - start, STEP), 1))


@gluon.jit
def _copy(owns: gl.tuple, others: gl.tuple, notes: gl.tuple, shared: Shared, walk: Walk, drawn: gl.tensor) -> None:
    SLOTS: gl.constexpr = shared.slots.shape[0]
    STEP: gl.constexpr = shared.slots.shape[1]
    SIZE: gl.constexpr = shared.slots.shape[2]
    used, lap = 0, 0
    ticket = gl.atomic_add(drawn, 1, sem="relaxed")
    while ticket < gl.cdiv(walk.count, ROWS) * walk.heads:
        tile = _tile(ticket, walk, STEP, notes[0] is None)
        for step in range(tile.steps * walk.each):
            first = tile.start + step // walk.each * STEP
            head = tile.head // walk.other_sharing * walk.each + step % walk.each
            for i in gl.static_range(2):
                slot, filled = used % SLOTS, shared.full.index(used % SLOTS)
                mbarrier.wait(shared.empty.index(slot), used // SLOTS & 1 ^ 1)  # passes at once on the first lap
                mbarrier.expect(filled, STEP * (2 * SIZE + (0 if notes[0] is None else 4)))
                load(others[i], [first, head * SIZE], filled, shared.slots.index(slot))
                if notes[0] is not None:
                    load(notes[0], [(2 * head + i) * notes[1] + first], filled, shared.notes.index(slot))
                used += 1
            if step == 0:  # no sooner, since the last tile may still need its own matrices
                _announce(shared, ticket, lap)
                mbarrier.expect(shared.full.index(SLOTS), len(owns) * ROWS * SIZE * 2)
                for i in gl.static_range(2 * len(owns)):
                    at = [tile.top + i % 2 * SIDE, tile.head // walk.own_sharing * SIZE]
                    load(owns[i // 2], at, shared.full.index(SLOTS), shared.owns.index(i))
        lap ^= 1
        ticket = gl.atomic_add(drawn, 1, sem="relaxed")
    _announce(shared, ticket, lap)
    mbarrier.arrive(shared.full.index(SLOTS))


@gluon.jit
def _announce(shared: Shared, ticket: gl.tensor, lap: gl.tensor) -> None:
    mbarrier.wait(shared.empty.index(shared.slots.shape[0]), lap ^ 1)
    shared.ticket.store(gl.full([1], ticket, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    barrier()


@gluon.jit
def _announced(shared: Shared, lap: gl.tensor) -> gl.tensor:
    mbarrier.wait(shared.full.index(shared.slots.shape[0]), lap)
    return gl.max(shared.ticket.load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _multiply(
    shared: Shared, walk: Walk, data: gl.tuple, half: gl.tensor, BODY: gl.constexpr, BACKWARDS: gl.constexpr
) -> None:
    STEP: gl.constexpr = shared.slots.shape[1]
    starts, ends, last = walk.ranges, walk.ranges + walk.count, walk.count - 1
    used, lap = 0, 0
    ticket = _announced(shared, lap)
    while ticket < gl.cdiv(walk.count, ROWS) * walk.heads:
        tile = _tile(ticket, walk, STEP, BACKWARDS)
        top = tile.top + half * SIDE
        row = gl.minimum(top + gl.arange(0, SIDE, gl.SliceLayout(1, sums(STEP))), last)
        common = gl.load(starts + gl.minimum(top + SIDE - 1, last)), gl.load(ends + gl.minimum(top, last))
        seen = gl.load(starts + row), gl.load(ends + row), common[0], common[1]
        BODY(shared, walk, Tile(top, tile.head, tile.start, tile.steps), seen, data, used, half)
        used, lap = used + 2 * tile.steps * walk.each, lap ^ 1
        ticket = _announced(shared, lap)
    tma.store_wait(0)


@gluon.jit
def run(
    owns: gl.tuple,
    others: gl.tuple,
    notes: gl.tuple,
    walk: Walk,
    drawn: gl.tensor,
    data: gl.tuple,
    BODY: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    """For its half of each tile, a warpgroup calls `BODY(shared, walk, tile, seen, data, used, half)`.

    `seen` is for `masked`. The tile's slots are numbered from `used` on, with the two `others` in turn. The body must
    free each of them once, and the own matrices too.
    `notes` is `(None,)` if the queries are the own side. Else it has rows of fp32, two for each head of the others,
    and the length of such a row.
    """
    STEP: gl.constexpr = others[0].block_type.shape[0]
    SIZE: gl.constexpr = others[0].block_type.shape[1]
    BACKWARDS: gl.constexpr = notes[0] is None
    ticket = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    shared = Shared(
        gl.allocate_shared_memory(gl.bfloat16, [SLOTS, STEP, SIZE], others[0].layout),
        ticket if BACKWARDS else gl.allocate_shared_memory(gl.float32, [SLOTS, STEP], notes[0].layout),
        gl.allocate_shared_memory(gl.bfloat16, [2 * len(owns), SIDE, SIZE], others[0].layout),
        gl.allocate_shared_memory(gl.bfloat16, [2, SIDE, SIZE], others[0].layout),
        ticket,
        gl.allocate_shared_memory(gl.int64, [SLOTS + 1, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [SLOTS + 1, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(SLOTS + 1):
        mbarrier.init(shared.full.index(slot), count=1)
        mbarrier.init(shared.empty.index(slot), count=2)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (shared, walk, data, gl.to_tensor(0), BODY, BACKWARDS)),
            (_multiply, (shared, walk, data, gl.to_tensor(1), BODY, BACKWARDS)),
            (_copy, (owns, others, notes, shared, walk, drawn)),
        ],
        [4, 1],  # the warps of the last two, and then their registers
        [240, 24],
    )


@gluon.jit
def arrived(shared: Shared, used: gl.tensor) -> gl.tensor:
    """The matrix in this slot, once it is there."""
    SLOTS: gl.constexpr = shared.slots.shape[0]
    mbarrier.wait(shared.full.index(used % SLOTS), used // SLOTS & 1)
    return shared.slots.index(used % SLOTS)


@gluon.jit
def free(shared: Shared, slots: gl.tuple, with_owns: gl.tensor = None) -> None:
    barrier()  # one thread speaks for all four warps
    for i in gl.static_range(len(slots)):
        mbarrier.arrive(shared.empty.index(slots[i] % shared.slots.shape[0]))
    if with_owns is not None:
        mbarrier.arrive(shared.empty.index(shared.slots.shape[0]), pred=with_owns)


@gluon.jit
def masked(scores: gl.tensor, first: gl.tensor, seen: gl.tuple) -> gl.tensor:
    """With -inf outside each row's range. Most steps lie within the range that all rows have in common."""
    starts, ends, common_start, common_end = seen
    if (first < common_start) | (first + scores.shape[1] > common_end):
        place = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        # Only these two bits differ between threads. Apart from them the places are constants, and need no registers.
        inside = (first + (place & 6) - starts[:, None] + (place & ~6)).to(gl.uint32)
        scores = gl.where(inside < (ends - starts).to(gl.uint32)[:, None], scores, -float("inf"))
    return scores


@gluon.jit
def put(out: gl.tensor, shared: Shared, tile: Tile, half: gl.tensor, result: gl.tensor) -> None:
    tma.store_wait(0)
    barrier()  # only the thread that started the last store has waited for it
    shared.results.index(half).store(rounded(result))
    hopper.fence_async_shared()
    barrier()
    store(out, [tile.top, tile.head * result.shape[1]], shared.results.index(half))
