"""Gated activations: `activation(gate) * up`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels, math_dtype, on_triton
from liger_dist.ops._layer import Node, check_device, check_input, differentiate, evaluate, fusable
from liger_dist.ops._low_rank import Dropout

Activation = Literal["silu", "gelu_tanh", "gelu"]
Pointwise = Activation | Literal["sigmoid", "quick_gelu"]  # only the first are in the GEMMs' epilogues too
Approximate = Literal["tanh", "none"]

_APPROXIMATE: dict[str, Approximate] = {"gelu_tanh": "tanh", "gelu": "none"}
# As the kernels compute them, whatever somebody puts in their place later.
FUNCTIONS: dict[Pointwise, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, computed in fp32 and rounded once. Keeps only its inputs for backward.

    gate, up: one shape, any strides. Without `up`, the halves of gate's last dimension are the gate and up, in that
    order, and their gradients are written into one buffer.
    """
    return glu(gate, up, "silu")


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: Approximate = "tanh") -> Tensor:
    """`gelu(gate, approximate) * up`; otherwise as `swiglu`."""
    if approximate not in ("tanh", "none"):
        raise ValueError(f'approximate must be "tanh" or "none", not {approximate!r}')
    return glu(gate, up, "gelu_tanh" if approximate == "tanh" else "gelu")


def glu_forward(
    gate: Tensor, up: Tensor, activation: Activation, out: Tensor | None = None, casts: bool = False
) -> Tensor:
    """`activation(gate) * up`, outside autograd. `out` may be one of the inputs. With `casts`, `by_rows` follows."""
    _check_buffers(activation, gate, up, out)
    out = new_like(gate) if out is None else out
    if on_triton(gate):
        kernels("glu").forward(gate, up, out, activation, cast_for=out if casts else None)
    else:
        out.detach().copy_(glu_formula(activation, gate.detach(), up.detach()))
    return out


def may_project(tokens: Tensor, width: int, backward: bool = False) -> bool:
    """Whether `projected_glu`, or `glu_input_gradient`, is worth trying for a product of this width."""
    usable = tokens.is_cuda and fusable(tokens) and kernels("hopper").WARPS_APART
    return usable and kernels("glu_gemm").pays(tokens, width, backward)


def projected_glu(
    tokens: Tensor,
    weights: Sequence[Tensor],
    kept: Sequence[Tensor],
    activation: Activation,
    more: Any = (),
    scales: Sequence[Tensor] = (),
) -> Tensor | None:
    """`glu_forward` of the gate's and up's projections, in their GEMM. None where it cannot read them.

    Outside autograd. `kept`, unless it is empty, receives the two projections. `more`, unless it is empty, is further
    columns of `tokens` and of the two weights. With `scales`, those three hold pairs of e4m3.
    """
    if not kernels("hopper").fits(tokens, *weights, *kept, *more):
        return None
    out = tokens.new_empty(tokens.shape[0], weights[0].shape[0])
    kernels("glu_gemm").project(tokens, weights, kept, out, activation, more, scales)
    return out


def glu_input_gradient(
    grad: Tensor,
    weight: Tensor,
    factor: float,
    more: Sequence[Tensor],
    projected: Sequence[Tensor],
    results: Sequence[Tensor | None],
    activation: Activation,
    dropout: Dropout | None = None,
    scales: Sequence[Tensor] = (),
) -> bool:
    """`glu_backward` of `factor * (grad @ weight + more[0] @ more[1])`, in that GEMM. False if it cannot read them.

    `projected` are gate and up. `results` are their gradients, which may replace them, and the product or None.
    `dropout` is that of `more[0] @ more[1]`. With `scales`, the first two hold pairs of e4m3, and `weight` and
    `more[1]` are transposed.
    """
    fits = kernels("hopper").fits(grad, weight, *more, *projected, *(it for it in results if it is not None))
    if fits:
        kernels("glu_gemm").input_gradient(grad, weight, factor, more, projected, results, activation, dropout, scales)
    return fits


def glu_backward(
    grad: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: Activation,
    *,
    grad_gate: Tensor | None = None,
    grad_up: Tensor | None = None,
    product: Tensor | None = None,
    cast_for: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(grad_gate, grad_up)`, outside autograd. `product`, if given, receives what `glu_forward` gives.

    Each output may be any one of the inputs. `by_rows` of both gradients will follow, if it starts with `cast_for`.
    """
    _check_buffers(activation, gate, grad, up, grad_gate, grad_up, product)
    grad_gate = new_like(gate) if grad_gate is None else grad_gate
    grad_up = new_like(up) if grad_up is None else grad_up
    if fusable(grad, gate, up, grad_gate, grad_up, product):
        kernels("glu").backward(grad, gate, up, grad_gate, grad_up, product, activation, cast_for=cast_for)
        return grad_gate, grad_up
    wide_grad, wide_gate, wide_up = (tensor.detach().to(math_dtype(gate)) for tensor in (grad, gate, up))
    activated = FUNCTIONS[activation](wide_gate)
    if activation == "silu":
        through = torch.ops.aten.silu_backward(wide_grad * wide_up, wide_gate)
    else:
        through = torch.ops.aten.gelu_backward(wide_grad * wide_up, wide_gate, approximate=_APPROXIMATE[activation])
    # All are computed before the first is written, which may overwrite an input.
    for target, value in ((grad_gate, through), (grad_up, wide_grad * activated), (product, activated * wide_up)):
        if target is not None:
            target.detach().copy_(value)
    return grad_gate, grad_up


def _check_buffers(activation: str, gate: Tensor, *others: Tensor | None) -> None:
    if activation != "silu" and activation not in _APPROXIMATE:
        raise ValueError(f'activation must be "silu", "gelu_tanh" or "gelu", not {activation!r}')
    shape = gate.shape
    for other in others:
        if other is not None and other.shape != shape:
            raise ValueError(f"every tensor must have gate's shape {tuple(shape)}, but one has {tuple(other.shape)}")


def check_gate(gate: Tensor, up: Tensor | None) -> None:
    check_input("gate", gate)
    if up is None:
        if gate.shape[-1] % 2:
            raise ValueError(f"a last dimension of {gate.shape[-1]} has no two halves; pass gate and up apart")
    elif up.shape != gate.shape:
        raise ValueError(f"up must have gate's shape {tuple(gate.shape)}, not {tuple(up.shape)}")
    else:
        check_device("up", up, gate)


def glu(gate: Tensor, up: Tensor | None, activation: Pointwise) -> Tensor:
    check_gate(gate, up)
    if fusable(gate, up):
        return _Glu.apply(gate, up, activation)
    return evaluate(partial(glu_formula, activation), gate, up)


def glu_formula(activation: Pointwise, gate: Tensor, up: Tensor | None) -> Tensor:
    if up is None:
        gate, up = gate.chunk(2, -1)
    product = FUNCTIONS[activation](gate.to(math_dtype(gate))) * up
    return product.to(torch.promote_types(gate.dtype, up.dtype))


def new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x) if x.is_contiguous() else x.new_empty(x.shape)


class _Glu(Node):
    @staticmethod
    def forward(ctx: Context, gate: Tensor, up: Tensor | None, activation: Pointwise) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        if up is None:
            gate, up = gate.chunk(2, -1)
        alike = gate.dtype == up.dtype
        out = new_like(gate) if alike else gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))
        kernels("glu").forward(gate, up, out, activation)
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        need_gate, need_up, _ = ctx.needs_input_grad
        if torch.is_grad_enabled():
            return *differentiate(partial(glu_formula, ctx.activation), (gate, up), (need_gate, need_up), grad), None
        if up is None:
            joint = new_like(gate)
            kernels("glu").backward(grad, *gate.chunk(2, -1), *joint.chunk(2, -1), None, ctx.activation)
            return joint, None, None
        grad_gate = new_like(gate) if need_gate else None
        grad_up = new_like(up) if need_up else None
        kernels("glu").backward(grad, gate, up, grad_gate, grad_up, None, ctx.activation)
        return grad_gate, grad_up, None
