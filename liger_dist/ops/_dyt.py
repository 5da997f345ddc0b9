"""Dynamic tanh, an element-wise stand-in for a norm."""

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels, math_dtype
from liger_dist.ops._layer import (
    Node,
    affine,
    check_device,
    check_input,
    check_parameter,
    differentiate,
    evaluate,
    fusable,
)
from liger_dist.ops._sink import set_gradient_order


def dyt(x: Tensor, alpha: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """`weight * tanh(alpha * x) + bias`, computed in fp32 and rounded once to x's dtype.

    x: (..., width), any strides. alpha: one element. weight, bias: (width,) or None. Keeps its inputs for backward.
    """
    check_input("x", x)
    if not isinstance(alpha, Tensor) or alpha.numel() != 1:
        found = f"shape {tuple(alpha.shape)}" if isinstance(alpha, Tensor) else type(alpha).__name__
        raise ValueError(f"alpha must be a tensor of one element, not {found}")
    check_device("alpha", alpha, x)
    check_parameter("weight", weight, x, x.shape[-1])
    check_parameter("bias", bias, x, x.shape[-1])
    inputs = x, alpha, weight, bias
    out = _DyT.apply(*inputs) if fusable(*inputs) else evaluate(_formula, *inputs)
    set_gradient_order((bias, weight, alpha), out)
    return out


def _formula(x: Tensor, alpha: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    dtype = math_dtype(x)
    return affine(torch.tanh(x.to(dtype) * alpha.reshape(()).to(dtype)), weight, bias).to(x.dtype)


class _DyT(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor, alpha: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, alpha, weight, bias)
        return kernels("dyt").forward(x, alpha, weight, bias)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return tuple(differentiate(_formula, ctx.saved_tensors, ctx.needs_input_grad, grad))
        return kernels("dyt").backward(grad, *ctx.saved_tensors, ctx.needs_input_grad)
