"""A gated MLP's GEMMs for Hopper with the activation in their epilogues: into the gate, and back out of the product."""

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from liger_dist_kernels import warp_gemm
from liger_dist_kernels.dropout import Seed, by_keys, column_keys, parts, row_keys
from liger_dist_kernels.glu import activate
from liger_dist_kernels.hopper import COLUMNS, fits
from liger_dist_kernels.warp_gemm import SIDE, WHOLE, described, idle_share, nothing, put, rounded, start, walk_of

# A tile holds so many columns of the gate, and the same ones of up.
_WIDTH = gl.constexpr(COLUMNS.value // 2)
# Both from an H100 at depths 576 to 8192, where this GEMM saves 5 to 15%. The pass that it spares costs at least what
# so much more depth would; and with fewer elements it saves the card less than its six descriptors cost the host.
# In backward it saves twice as much.
_PASS_DEPTH, _LEAST_PRODUCT = 160, 2**25


@gluon.jit
def _gate(data: gl.tuple, _: gl.tensor, squares: gl.tuple, top: gl.tensor, n: gl.tensor, buffers: gl.tuple) -> None:
    for i in gl.static_range(2):
        first = n * _WIDTH + i * SIDE
        # Rounded first, so that backward, which starts from these, finds the same product.
        gate, up = rounded(squares[i]), rounded(squares[2 + i])
        if data[1] is not None:
            put(data[1], top, first, gate, buffers[i])
            put(data[2], top, first, up, buffers[1 - i])
        activated, _ = activate(gate.to(gl.float32), data[3])
        put(data[0], top, first, rounded(activated * up.to(gl.float32)), buffers[i])


@gluon.jit(do_not_specialize=["down", "across", "steps", "low_steps"])
def _project(
    drawn: gl.tensor,
    tokens: gl.tensor,
    gate_weight: gl.tensor,
    up_weight: gl.tensor,
    low: gl.tensor,
    gate_low: gl.tensor,
    up_low: gl.tensor,
    product: gl.tensor,
    gate: gl.tensor,
    up: gl.tensor,
    scales: gl.tensor,
    gate_scales: gl.tensor,
    up_scales: gl.tensor,
    down: gl.tensor,
    across: gl.tensor,
    steps: gl.tensor,
    low_steps: gl.tensor,
    ACTIVATION: gl.constexpr,
) -> None:
    walk = down * across, down, across, steps
    weights = gate_weight, up_weight
    warp_gemm.run(
        tokens,
        weights,
        (low, (gate_low, up_low), low_steps),
        (None,),
        (scales, (gate_scales, up_scales)),
        walk,
        drawn,
        (product, gate, up, ACTIVATION),
        nothing,
        _gate,
    )


@gluon.jit
def _gate_back(
    data: gl.tuple, squares: gl.tuple, top: gl.tensor, first: gl.tensor, buffers: gl.tuple, NUMBER: gl.constexpr
) -> None:
    grad, up = squares[0] * data[3], squares[2].to(gl.float32)
    activated, slope = activate(squares[1].to(gl.float32), data[4])
    TURN: gl.constexpr = 0 if data[2] is None else NUMBER % 2
    put(data[0], top, first, rounded(grad * up * slope), buffers[TURN])
    put(data[1], top, first, rounded(grad * activated), buffers[1 - TURN])
    if data[2] is not None:
        put(data[2], top, first, rounded(activated * up), buffers[TURN])


@gluon.jit
def _drop(data: gl.tuple, product: gl.tensor, top: gl.tensor, n: gl.tensor) -> gl.tensor:
    first, seed = data[5]
    rows = row_keys(first + top + gl.arange(0, SIDE, gl.SliceLayout(1, WHOLE)), seed)
    # A thread needs 64 of these. It computes two, or the kernel would outgrow the instruction cache.
    columns = column_keys(n * COLUMNS + gl.arange(0, COLUMNS, gl.BlockedLayout([2], [32], [4], [0])), seed)
    return by_keys(product, rows, gl.convert_layout(columns, gl.SliceLayout(0, WHOLE)), data[6])


@gluon.jit(do_not_specialize=["down", "across", "steps", "low_steps", "first", "seed"])
def _input_gradient(
    drawn: gl.tensor,
    grad: gl.tensor,
    weight: gl.tensor,
    low: gl.tensor,
    low_weight: gl.tensor,
    gate: gl.tensor,
    up: gl.tensor,
    of_gate: gl.tensor,
    of_up: gl.tensor,
    product: gl.tensor,
    scales: gl.tensor,
    weight_scales: gl.tensor,
    down: gl.tensor,
    across: gl.tensor,
    steps: gl.tensor,
    low_steps: gl.tensor,
    factor: float,
    first: gl.tensor,
    seed: gl.tensor,
    device_seed: gl.tensor,
    ACTIVATION: gl.constexpr,
    THRESHOLD: gl.constexpr,
) -> None:
    if device_seed is not None:
        seed ^= gl.load(device_seed)
    warp_gemm.run(
        grad,
        (weight,),
        (low, (low_weight,), low_steps),
        (gate, up),
        (scales, (weight_scales,)),
        (down * across, down, across, steps),
        drawn,
        (of_gate, of_up, product, factor, ACTIVATION, (first, seed), THRESHOLD),
        nothing,
        _gate_back,
        _drop if THRESHOLD else None,
    )


def pays(tokens: Tensor, width: int, backward: bool) -> bool:
    """Whether the passes that the GEMM saves outweigh the multiprocessors that idle in its last round."""
    (count, depth), across = tokens.shape, COLUMNS.value if backward else _WIDTH.value
    if count * width * (1 + backward) < _LEAST_PRODUCT or width % 8:
        return False
    return idle_share(tokens, width, across) <= _PASS_DEPTH * (1 + backward) / depth and fits(tokens)


def project(
    tokens: Tensor,
    weights: Sequence[Tensor],
    kept: Sequence[Tensor],
    out: Tensor,
    activation: str,
    more: Sequence[Tensor] = (),
    scales: Sequence[Tensor] = (),
) -> None:
    """`out = activation(tokens @ weights[0].T) * (tokens @ weights[1].T)`. `kept`, unless empty, gets the factors.

    `more` is further columns of the three operands: an adapter's rank-sized product, and its matrices. With
    `scales`, which are those of their rows, the three are in e4m3.
    """
    heights = (SIDE.value, _WIDTH.value, _WIDTH.value) * 2
    operands = map(described, (tokens, *weights, *(more or (None,) * 3)), heights)
    results, walk = map(described, (out, *(kept or (None, None)))), walk_of(tokens, more, out.shape[1], _WIDTH.value)
    start(_project, tokens, *operands, *results, *(scales or (None,) * 3), *walk, ACTIVATION=activation)


def input_gradient(
    grad: Tensor,
    weight: Tensor,
    factor: float,
    more: Sequence[Tensor],
    projected: Sequence[Tensor],
    results: Sequence[Tensor | None],
    activation: str,
    dropout: tuple[int, Seed, int] | None = None,
    scales: Sequence[Tensor] = (),
) -> None:
    """The gradients of gate and up from `factor * grad @ weight`, which is never written; and their product, if asked.

    `more` is further columns of `grad` and rows of `weight`, and `dropout` is that of their product. A tile is read
    before it is written, so the gradients may replace gate and up. With `scales`, which are those of their rows, `grad`
    and `weight` are in e4m3, both right operands are transposed, and there is no dropout.
    """
    blocks = (SIDE.value, COLUMNS.value) * 2, (SIDE.value,) * 4
    operands = map(described, (grad, weight, *(more or (None, None))), *blocks[:: 1 if scales else -1])
    squares, walk = map(described, (*projected, *results)), walk_of(grad, more, projected[0].shape[1])
    first, seed, threshold = dropout or (0, 0, 0)
    arguments = *operands, *squares, *(scales or (None, None)), *walk, float(factor), first, *parts(seed)
    start(_input_gradient, grad, *arguments, ACTIVATION=activation, THRESHOLD=threshold)
