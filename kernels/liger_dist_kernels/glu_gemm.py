"""A gated MLP's two projections as one GEMM for Hopper, with the activation and the product in its epilogue."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from liger_dist_kernels import warp_gemm
from liger_dist_kernels.glu import activate
from liger_dist_kernels.hopper import COLUMNS, fits
from liger_dist_kernels.runtime import cdiv, launch, multiprocessors
from liger_dist_kernels.warp_gemm import ROWS, SIDE, described, put

# A tile holds so many columns of the gate, and the same ones of up.
_WIDTH = gl.constexpr(COLUMNS.value // 2)
# Both from an H100 at depths 576 to 8192, where this GEMM saves 5 to 15%. The pass that it spares costs at least what
# so much more depth would; and with fewer elements it saves the card less than its six descriptors cost the host.
_PASS_DEPTH, _LEAST_PRODUCT = 160, 2**25


@gluon.jit
def _nothing(data: gl.tuple, top: gl.tensor) -> gl.tensor:
    return top


@gluon.jit
def _rounded(x: gl.tensor) -> gl.tensor:
    """To bf16, in pairs. The compiler would take them singly, in the unit that the activation needs."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], gl.bfloat16, True, 2)


@gluon.jit
def _gate(data: gl.tuple, _: gl.tensor, squares: gl.tuple, top: gl.tensor, n: gl.tensor, buffers: gl.tuple) -> None:
    for i in gl.static_range(2):
        first = n * _WIDTH + i * SIDE
        # Rounded first, so that backward, which starts from these, finds the same product.
        gate, up = _rounded(squares[i]), _rounded(squares[2 + i])
        if data[1] is not None:
            put(data[1], top, first, gate, buffers[i])
            put(data[2], top, first, up, buffers[1 - i])
        activated, _ = activate(gate.to(gl.float32), data[3])
        put(data[0], top, first, _rounded(activated * up.to(gl.float32)), buffers[i])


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
        (low, gate_low, up_low, low_steps),
        walk,
        drawn,
        (product, gate, up, ACTIVATION),
        _nothing,
        _gate,
    )


def pays(tokens: Tensor, width: int) -> bool:
    """Whether the pass that `project` saves outweighs the multiprocessors that idle in its last round."""
    (count, depth), programs = tokens.shape, multiprocessors(tokens.device)
    if count * width < _LEAST_PRODUCT or width % 8:
        return False
    rounds = cdiv(cdiv(count, ROWS.value) * cdiv(width, _WIDTH.value), programs)
    idle = rounds * programs * ROWS.value * _WIDTH.value / (count * width) - 1
    return idle <= _PASS_DEPTH / depth and fits(tokens)


def project(
    tokens: Tensor,
    weights: Sequence[Tensor],
    kept: Sequence[Tensor],
    out: Tensor,
    activation: str,
    more: Sequence[Tensor] = (),
) -> None:
    """`out = activation(tokens @ weights[0].T) * (tokens @ weights[1].T)`. `kept`, unless empty, gets the factors.

    `more` is further columns of the three operands: an adapter's rank-sized product, and its matrices.
    """
    (count, depth), width = tokens.shape, out.shape[1]
    extra = cdiv(more[0].shape[1], SIDE.value) if more else 0
    walk = cdiv(count, ROWS.value), cdiv(width, _WIDTH.value), cdiv(depth, SIDE.value) + extra, extra
    heights = (SIDE.value, _WIDTH.value, _WIDTH.value) * 2
    operands = map(described, (tokens, *weights, *(more or (None,) * 3)), heights)
    results = map(described, (out, *(kept or (None, None))))
    launch(
        _project,
        (multiprocessors(out.device),),
        out.new_zeros(1, dtype=torch.int32),
        *operands,
        *results,
        *walk,
        ACTIVATION=activation,
        **warp_gemm.OPTIONS,
    )
