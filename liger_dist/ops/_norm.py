"""RMSNorm and LayerNorm: one pair of kernels, since they differ only in centring and in where they round."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels, math_dtype, on_triton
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

Cast = Literal["before", "after"]

# eps, the weight's offset, whether rows are centred, and whether they are rounded before the weight multiplies them.
NormSettings = tuple[float, float, bool, bool]


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, *, offset: float = 0.0, cast: Cast = "before") -> Tensor:
    """`x * rsqrt(mean(x², -1) + eps) * (offset + weight)`, with statistics in fp32.

    x: (..., width), any strides. weight: (width,), or None for no multiplier. Keeps x and weight for backward.
    `cast="before"` rounds the normalised row to x's dtype and then multiplies, so the result's dtype is the promotion
    of x's and weight's (Llama). `cast="after"` multiplies in fp32 and rounds once, to x's dtype (Gemma, `torch.nn`).
    """
    return norm(x, weight, None, rms_settings(x, weight, eps, offset, cast))


def grouped_rms_norm(x: Tensor, groups: int, weight: Tensor | None, eps: float, offset: float, cast: Cast) -> Tensor:
    """`rms_norm` with a mean for each of so many equal parts of a row."""
    settings, parts = rms_settings(x, weight, eps, offset, cast), x.unflatten(-1, (groups, -1))
    # The kernels take rows in the order of their memory, in which a row's groups must follow each other.
    return norm(parts.contiguous(), weight, None, settings).flatten(-2)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, *, offset: float = 0.0, cast: Cast = "before"
) -> tuple[Tensor, Tensor]:
    """`total = x + residual`, then `(rms_norm(total, ...), total)`, in one pass. Backward needs total and weight."""
    settings = rms_settings(x, weight, eps, offset, cast)
    if residual.shape != x.shape:
        raise ValueError(f"residual must have x's shape {tuple(x.shape)}, not {tuple(residual.shape)}")
    check_device("residual", residual, x)
    if fusable(x, residual, weight):
        return _Norm.apply(x, weight, None, residual, settings)
    total = x + residual
    return evaluate(partial(norm_formula, settings), total, weight, None), total


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """`F.layer_norm` over the last dimension, computed in fp32 and rounded once to x's dtype, under autocast too.

    x: (..., width), any strides. weight, bias: (width,) or None. Keeps only its inputs for backward.
    """
    return norm(x, weight, bias, layer_settings(x, weight, bias, eps))


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: NormSettings) -> Tensor:
    if fusable(x, weight, bias):
        return _Norm.apply(x, weight, bias, None, settings)
    return evaluate(partial(norm_formula, settings), x, weight, bias)


def norm_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    settings: NormSettings,
    dtype: torch.dtype,
    casts: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Outside autograd, for plain tensors: the norm of `x + residual` in `dtype`, and that sum if there is one.

    With `casts`, `by_rows` of the result will follow.
    """
    if on_triton(x):
        return kernels("norm").forward(x, weight, bias, residual, settings, dtype, casts)
    total = None if residual is None else x + residual
    return norm_formula(settings, x if total is None else total, weight, bias).to(dtype), total


def norm_backward(
    grad: Tensor,
    grad_total: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    needs: tuple[bool, bool, bool],
    settings: NormSettings,
    casts: bool = False,
) -> Sequence[Tensor | None]:
    """The gradients of `norm_forward`'s sum, with `grad_total` added, and of its weight and bias."""
    if on_triton(x) and not torch.is_grad_enabled():
        return kernels("norm").backward(grad, grad_total, x, weight, bias, needs, settings, casts=casts)
    grad_x, *own = differentiate(partial(norm_formula, settings), (x, weight, bias), needs, grad)
    return grad_x if grad_x is None or grad_total is None else grad_x + grad_total, *own


def rms_settings(x: Tensor, weight: Tensor | None, eps: float, offset: float, cast: Cast) -> NormSettings:
    check_input("x", x)
    check_parameter("weight", weight, x, x.shape[-1])
    if cast not in ("before", "after"):
        raise ValueError(f'cast must be "before" or "after", not {cast!r}')
    return float(eps), float(offset), False, cast == "before" and weight is not None


def layer_settings(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> NormSettings:
    check_input("x", x)
    check_parameter("weight", weight, x, x.shape[-1])
    check_parameter("bias", bias, x, x.shape[-1])
    return float(eps), 0.0, True, False


def norm_formula(settings: NormSettings, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    eps, offset, centre, round_first = settings
    wide = x.to(math_dtype(x))
    if centre:
        # A shift changes nothing, except that the mean of a row far from zero is no longer rounded coarsely.
        normed = F.layer_norm(wide - wide[..., :1].detach(), x.shape[-1:], eps=eps)
    else:
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return affine(normed, None, bias).to(x.dtype)
    if weight.shape[0] != x.shape[-1]:  # it has a part for each group
        weight = weight.view(x.shape[-2:])
    dtype = torch.promote_types(x.dtype, weight.dtype) if round_first else x.dtype
    if round_first:
        normed = normed.to(x.dtype).to(torch.promote_types(dtype, wide.dtype))
    return affine(normed, offset + weight.to(normed.dtype) if offset else weight, bias).to(dtype)


class _Norm(Node):
    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        settings: NormSettings,
    ) -> Tensor | tuple[Tensor, Tensor]:
        out, total = kernels("norm").forward(x, weight, bias, residual, settings)
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if total is None else total, weight, bias)
        if total is None:
            return out
        if not (x.requires_grad or residual is None or residual.requires_grad):
            ctx.mark_non_differentiable(total)
        return out, total

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, grad_total: Tensor | None = None) -> tuple[Tensor | None, ...]:
        need_x, need_weight, need_bias, need_residual, _ = ctx.needs_input_grad
        needs = (need_x or need_residual, need_weight, need_bias)
        if grad is None:
            grad_x, grad_weight, grad_bias = grad_total, None, None
        else:
            x, weight, bias = ctx.saved_tensors
            grad_x, grad_weight, grad_bias = norm_backward(grad, grad_total, x, weight, bias, needs, ctx.settings)
        return grad_x if need_x else None, grad_weight, grad_bias, grad_x if need_residual else None, None
