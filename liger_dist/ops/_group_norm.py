"""GroupNorm."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels, math_dtype
from liger_dist.ops._layer import Node, affine, check_input, check_parameter, differentiate, evaluate, fusable


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """`F.group_norm`, computed in fp32 and rounded once to x's dtype, under autocast too.

    x: (batch, channels, ...), any strides. weight, bias: (channels,) or None. Keeps its inputs and three floats a
    group for backward.
    """
    check_input("x", x, dims=2)
    channels = x.shape[1]
    if groups < 1 or channels % groups:
        raise ValueError(f"groups must divide the {channels} channels of x (dimension 1), and {groups} does not")
    check_parameter("weight", weight, x, channels)
    check_parameter("bias", bias, x, channels)
    if fusable(x, weight, bias) and x.numel():
        return _GroupNorm.apply(x, weight, bias, int(groups), float(eps))
    return evaluate(partial(_formula, int(groups), float(eps)), x, weight, bias)


def _formula(groups: int, eps: float, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    rows = x.to(math_dtype(x)).unflatten(1, (groups, x.shape[1] // groups)).flatten(2)
    normed = F.layer_norm(rows - rows[..., :1].detach(), rows.shape[-1:], eps=eps).view(x.shape)
    return affine(normed.movedim(1, -1), weight, bias).movedim(-1, 1).to(x.dtype)


class _GroupNorm(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float) -> Tensor:
        out, moments = kernels("group_norm").forward(x, weight, bias, groups, eps)
        ctx.settings = groups, eps
        ctx.save_for_backward(x, weight, bias, moments)
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, moments = ctx.saved_tensors
        needs = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            return *differentiate(partial(_formula, *ctx.settings), inputs, needs, grad), None, None
        return *kernels("group_norm").backward(grad, *inputs, moments, needs), None, None
