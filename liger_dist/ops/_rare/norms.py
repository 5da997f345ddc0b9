"""PolyNorm, the modulated RMSNorm, and the usual norms with a backward that reuses their input's memory."""

from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels, math_dtype
from liger_dist.ops._donation import aliases, donated
from liger_dist.ops._layer import Node, check_input, check_parameter, fusable
from liger_dist.ops._norm import NormSettings, norm, norm_backward
from liger_dist.ops._rare.fused import WIDEST_ROW, fused


def donating_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: NormSettings) -> Tensor:
    """Backward writes over x if nobody else holds it. That costs the host more than the norms of `ops`."""
    if not fusable(x, weight, bias) or x.grad_fn is None:
        return norm(x, weight, bias, settings)
    return _DonatingNorm.apply(x, weight, bias, settings)[0]


class _DonatingNorm(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Any, bias: Any, settings: NormSettings) -> tuple[Tensor, Tensor]:
        (alias,), ctx.settings = aliases(ctx, x), settings
        ctx.save_for_backward(alias, weight, bias)
        return kernels("norm").forward(x, weight, bias, None, settings)[0], alias

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, of_alias: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return of_alias, None, None, None
        arguments: Any = grad, of_alias, *ctx.saved_tensors, ctx.needs_input_grad[:3], ctx.settings
        if torch.is_grad_enabled():
            return *norm_backward(*arguments), None
        return *kernels("norm").backward(*arguments, over_x=donated(ctx, arguments[2]) is not None), None


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """`weight[0]·n(x³) + weight[1]·n(x²) + weight[2]·n(x) + bias` in fp32, where n is RMSNorm with no weight."""
    check_input("x", x)
    check_parameter("weight", weight, x, 3)
    if bias.numel() != 1:
        raise ValueError(f"bias must be a tensor of one element, not of shape {tuple(bias.shape)}")
    return fused("poly_norm", _poly_norm, (x, weight, bias), (float(eps),), x.shape[-1] <= WIDEST_ROW)


def normed(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _poly_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    wide = x.to(math_dtype(x))
    return sum((weight[i] * normed(wide ** (3 - i), eps) for i in range(3)), bias.reshape(())).to(x.dtype)


def modulated_rms_norm(
    x: Tensor, weight: Tensor | None, scale: Tensor, shift: Tensor | None, eps: float, offset: float, rounds: bool
) -> Tensor:
    """`rms_norm(x, offset + weight) * (1 + scale) + shift` in x's dtype, to which `rounds` rounds the norm too.

    scale, shift: (..., width). Each of their rows serves an equal share of x's consecutive rows.
    """
    check_input("x", x)
    width = x.shape[-1]
    check_parameter("weight", weight, x, width)
    if scale.shape[-1:] != (width,) or not scale.numel() or x.numel() % scale.numel():
        raise ValueError(f"the rows of scale {tuple(scale.shape)} must divide those of x {tuple(x.shape)} evenly")
    pairs = list(zip(scale.shape[:-1], x.shape, strict=False))
    if scale.ndim == x.ndim and any(
        own == 1 < size and scale.shape[i + 1 : -1].numel() > 1 for i, (own, size) in enumerate(pairs)
    ):
        # Such as (1, length, width): its rows come round again, and are not shared by consecutive ones.
        scale, shift = scale.expand(x.shape), None if shift is None else shift.reshape(scale.shape).expand(x.shape)
    if shift is not None and shift.numel() != scale.numel():
        raise ValueError(f"shift {tuple(shift.shape)} must have as many rows as scale {tuple(scale.shape)}")
    options = float(eps), float(offset), rounds
    return fused("modulated_norm", _modulated, (x, scale, weight, shift), options, width <= WIDEST_ROW, donates=2)


def _modulated(
    x: Tensor, scale: Tensor, weight: Tensor | None, shift: Tensor | None, eps: float, offset: float, rounds: bool
) -> Tensor:
    dtype, groups = math_dtype(x), (scale.shape[:-1].numel(), -1, x.shape[-1])
    y = normed(x.to(dtype), eps)
    if rounds:
        y = y + (y.to(x.dtype) - y).detach()
    if weight is not None:
        y = y * (offset + weight.to(dtype))
    y = y.reshape(groups) * (1 + scale.to(dtype).reshape(groups))
    return (y if shift is None else y + shift.to(dtype).reshape(groups)).reshape(x.shape).to(x.dtype)
