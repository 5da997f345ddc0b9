"""Activations with no gate, on the kernels of the gated ones."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._glu import Pointwise, glu_formula, new_like
from liger_dist.ops._layer import Node, check_input, differentiate, evaluate, fusable

Ungated = Pointwise | Literal["relu_squared"]


def relu_squared(x: Tensor) -> Tensor:
    """`relu(x)²` in x's dtype, under autocast too. Keeps x for backward."""
    return activated("relu_squared", x)


def activated(activation: Ungated, x: Tensor) -> Tensor:
    check_input("x", x, 0)
    return _Activated.apply(x, activation) if x.ndim and fusable(x) else evaluate(partial(formula, activation), x)


def formula(activation: Ungated, x: Tensor) -> Tensor:
    if activation != "relu_squared":
        return glu_formula(activation, x, x.new_ones(()))
    positive = x.relu()
    return positive * positive


def activated_forward(activation: Ungated, x: Tensor, out: Tensor) -> Tensor:
    """Outside autograd. `out` may be x."""
    if fusable(x, out):
        kernels("glu").forward(x, None, out, activation)
    else:
        out.detach().copy_(formula(activation, x.detach()))
    return out


def activated_backward(activation: Ungated, grad: Tensor, x: Tensor, grad_x: Tensor, result: Tensor | None) -> Tensor:
    """Outside autograd: fills `grad_x`, and `result` if it is given. Each may be one of the inputs."""
    if fusable(grad, x, grad_x, result):
        kernels("glu").backward(grad, x, None, grad_x, None, result, activation)
        return grad_x
    found = differentiate(partial(formula, activation), (x,), (True,), grad)[0]
    if result is not None:
        activated_forward(activation, x, result)
    return grad_x.detach().copy_(found)  # type: ignore[arg-type]


class _Activated(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor, activation: Ungated) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return activated_forward(activation, x, new_like(x))

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, None]:
        (x,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            return differentiate(partial(formula, ctx.activation), (x,), (True,), grad)[0], None
        return activated_backward(ctx.activation, grad, x, new_like(x), None), None
