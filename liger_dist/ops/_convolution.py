"""The short causal convolution of linear attention and state-space layers, within documents."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels, math_dtype
from liger_dist.ops._documents import Documents
from liger_dist.ops._layer import Node, differentiate, evaluate, fusable

_MOST_TAPS = 8  # the kernels unroll them


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents, silu: bool) -> Tensor:
    """`y[t] = bias + sum(weight[:, -1 - i] * x[t - i])` over the tokens of t's document, and perhaps SiLU of that.

    x: (tokens, width). weight: (width, taps). It computes in fp32, rounds once to x's type, and keeps only its inputs.
    """
    places = documents.places.to(x.device)
    if fusable(x, weight, bias) and x.numel() and weight.shape[1] <= _MOST_TAPS:
        return _Convolution.apply(x, weight, bias, places, silu)
    return evaluate(partial(_formula, places, silu), x, weight, bias)


def _formula(places: Tensor, silu: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide, taps = x.to(math_dtype(x)), weight.to(math_dtype(x)).T.flip(0)
    total = wide * taps[0] if bias is None else wide * taps[0] + bias.to(wide.dtype)
    for back in range(1, len(taps)):
        total = total + wide.roll(back, 0).masked_fill(places[:, None] < back, 0) * taps[back]
    return (F.silu(total) if silu else total).to(x.dtype)


class _Convolution(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None, places: Tensor, silu: bool) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.settings = places, silu
        return kernels("convolution").forward(x, weight, bias, places, silu)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled():
            return *differentiate(partial(_formula, *ctx.settings), inputs, needs, grad), None, None
        return *kernels("convolution").backward(grad, *inputs, *ctx.settings, needs), None, None
