"""The squared ReLU, on the kernels of the gated activations."""

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._glu import new_like
from liger_dist.ops._layer import Node, check_input, evaluate, fusable


def relu_squared(x: Tensor) -> Tensor:
    """`relu(x)²` in x's dtype, under autocast too. Keeps x for backward."""
    check_input("x", x, 0)
    return _ReluSquared.apply(x) if x.ndim and fusable(x) else evaluate(_formula, x)


def _formula(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive * positive


def relu_squared_forward(x: Tensor, out: Tensor) -> Tensor:
    """Outside autograd. `out` may be x."""
    if fusable(x, out):
        kernels("glu").forward(x, None, out, "relu_squared")
    else:
        out.detach().copy_(_formula(x.detach()))
    return out


def relu_squared_backward(grad: Tensor, x: Tensor, grad_x: Tensor, result: Tensor | None = None) -> Tensor:
    """Outside autograd: fills `grad_x`, and `result` if it is given. Each may be one of the inputs."""
    if fusable(grad, x, grad_x, result):
        kernels("glu").backward(grad, x, None, grad_x, None, result, "relu_squared")
        return grad_x
    positive = x.detach().relu()
    grad_x.detach().copy_(2 * positive * grad.detach())
    if result is not None:
        result.detach().copy_(positive.square_())
    return grad_x


class _ReluSquared(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return relu_squared_forward(x, new_like(x))

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return 2 * x.relu() * grad if torch.is_grad_enabled() else relu_squared_backward(grad, x, new_like(x))
