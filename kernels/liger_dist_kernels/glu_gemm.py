"""A gated MLP's GEMMs for Hopper, with the activation in their epilogues, so that it takes no pass of its own."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from liger_dist_kernels.glu import activate
from liger_dist_kernels.hopper import fits, halves, place, product
from liger_dist_kernels.numerics import narrow, store
from liger_dist_kernels.runtime import INTERPRETED, cdiv, launch, processors

# The tilings of the loss's GEMM, which won on an H100. Forward's tile is half gate and half up.
_FORWARD = {"BM": 128, "BN": 128, "BK": 64, "GROUP": 16, "num_warps": 8, "num_stages": 4}
_BACKWARD = _FORWARD | {"BN": 256}


@triton.jit(do_not_specialize=["rows"])
def _forward(
    anchor: tl.tensor,  # tells `launch` the device
    x: tl.tensor_descriptor,
    gate_weight: tl.tensor_descriptor,
    up_weight: tl.tensor_descriptor,
    gate_out: tl.tensor_descriptor,
    up_out: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ACTIVATION: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    down, across = tl.cdiv(rows, BM), tl.cdiv(width, BN)
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        m, n = place(tile, down, across, GROUP)
        gate, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
        for k in range(tl.cdiv(depth, BK)):
            a, g, u = x.load([m * BM, k * BK]), gate_weight.load([n * BN, k * BK]), up_weight.load([n * BN, k * BK])
            gate, up = product(a, g.T, gate), product(a, u.T, up)
        finished += PROGRAMS
        m, n = place(finished, down, across, GROUP)
        g16, u16 = narrow(gate, tl.bfloat16), narrow(up, tl.bfloat16)
        if gate_out is not None:
            gate_out.store([m * BM, n * BN], g16)
            up_out.store([m * BM, n * BN], u16)
        activated = activate(g16.to(tl.float32), ACTIVATION)[0]
        out.store([m * BM, n * BN], narrow(activated * u16.to(tl.float32), tl.bfloat16))


@triton.jit(do_not_specialize=["rows"])
def _backward(
    gate: tl.tensor,
    up: tl.tensor,
    grad_gate: tl.tensor,
    grad_up: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ACTIVATION: tl.constexpr,
    PROGRAMS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    down, across = tl.cdiv(rows, BM), tl.cdiv(width, BN)
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        m, n = place(tile, down, across, GROUP)
        inner = tl.zeros((BM, BN), tl.float32)
        for k in range(tl.cdiv(depth, BK)):
            inner = product(grad.load([m * BM, k * BK]), weight.load([k * BK, n * BN]), inner)
        finished += PROGRAMS
        m, n = place(finished, down, across, GROUP)
        left, right = halves(narrow(inner, tl.bfloat16))
        quarters = halves(left) + halves(right)  # what fits in the registers beside the gate and up
        for i in tl.static_range(4):
            row, column = (m * BM + tl.arange(0, BM))[:, None], (n * BN + i * (BN // 4) + tl.arange(0, BN // 4))[None, :]
            at, inside = row.to(tl.int64) * width + column, (row < rows) & (column < width)
            g, u = tl.load(gate + at, inside).to(tl.float32), tl.load(up + at, inside).to(tl.float32)
            activated, slope = activate(g, ACTIVATION)
            d = quarters[i].to(tl.float32)
            store(grad_gate + at, d * u * slope, inside)
            store(grad_up + at, d * activated, inside)
            if out is not None:
                store(out + at, activated * u, inside)


def pays(rows: Tensor, *weights: Tensor) -> bool:
    """Whether the kernels can read the MLP's input and its gate, up and down weights, and have tiles to fill the card."""
    tiles = cdiv(len(rows), _BACKWARD["BM"]) * cdiv(len(weights[0]), _BACKWARD["BN"])
    return len(weights) == 3 and (INTERPRETED or tiles >= 4 * processors(rows.device)) and fits(rows, *weights)


def forward(x: Tensor, gate_weight: Tensor, up_weight: Tensor, kept: Sequence[Tensor], activation: str) -> Tensor:
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`. The two projections go to `kept`, if it has any."""
    bm, bn, bk = _FORWARD["BM"], _FORWARD["BN"], _FORWARD["BK"]
    out, describe, programs = x.new_empty(len(x), len(gate_weight)), TensorDescriptor.from_tensor, processors(x.device)
    launch(
        _forward,
        (programs,),
        *(x, describe(x, [bm, bk]), describe(gate_weight, [bn, bk]), describe(up_weight, [bn, bk])),
        *([describe(tensor, [bm, bn]) for tensor in kept] or (None, None)),
        *(describe(out, [bm, bn]), *out.shape, x.shape[1]),
        ACTIVATION=activation,
        PROGRAMS=programs,
        **_FORWARD,
    )
    return out


def backward(
    grad: Tensor, weight: Tensor, projected: Sequence[Tensor], grads: Sequence[Tensor], out: Tensor | None, activation: str
) -> None:
    """From the gradient of `out @ weight.T`, those of the contiguous gate and up, which they may replace; and `out`."""
    bm, bn, bk = _BACKWARD["BM"], _BACKWARD["BN"], _BACKWARD["BK"]
    describe, programs = TensorDescriptor.from_tensor, processors(grad.device)
    launch(
        _backward,
        (programs,),
        *(*projected, *grads, out, describe(grad, [bm, bk]), describe(weight, [bk, bn])),
        *(*projected[0].shape, grad.shape[1]),
        ACTIVATION=activation,
        PROGRAMS=programs,
        **_BACKWARD,
    )
