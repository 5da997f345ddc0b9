"""Softmax, sparsemax, and multi-token attention over either."""

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels, math_dtype
from liger_dist.ops._layer import Node, check_input, fusable

Pair = int | tuple[int, int]


def softmax(x: Tensor) -> Tensor:
    """Over the last dimension, computed in fp32 and rounded once to x's dtype. Keeps the result."""
    return _project(x, False, False)


def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    """The nearest point of the probability simplex: `relu(x - t)`, with the t that makes it sum to 1."""
    return _project(x.transpose(dim, -1), True, False).transpose(dim, -1)


def multi_token_attention(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    sparse: bool = False,
) -> Tensor:
    """`tril(conv2d(softmax(causal scores)))`. scores: (batch, channels, length, length).

    The convolution is padded so that it reads no later query: of the rows that `padding` adds, as many as the filter
    spans come first.
    """
    if scores.ndim != 4 or scores.shape[2] != scores.shape[3]:
        raise ValueError(f"scores must be (batch, channels, length, length), not {tuple(scores.shape)}")
    (rows, columns), span = pair(padding), pair(dilation)[0] * (weight.shape[-2] - 1)
    shares = _project(scores, sparse, True)
    if span or rows:
        shares = F.pad(shares, (0, 0, span, 2 * rows - span))
    return F.conv2d(shares, weight, bias, stride, (0, columns), dilation, groups).tril_()


def pair(value: Pair) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, tuple | list) else (value, value)


def _project(x: Tensor, sparse: bool, causal: bool) -> Tensor:
    check_input("x", x)
    if not x.numel():
        return x.clone()
    if fusable(x):
        return _Simplex.apply(x.contiguous(), sparse, causal)
    wide = x.to(math_dtype(x))
    if causal:
        wide = wide.masked_fill(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu_(1), -torch.inf)
    if not sparse:
        return wide.softmax(-1).to(x.dtype)
    wide = wide - wide.detach().amax(-1, keepdim=True)
    # The k largest give a lower bound on the threshold, and the support gives the threshold itself.
    sums = wide.detach().sort(descending=True).values.cumsum(-1)
    support = wide > ((sums - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)).amax(-1, keepdim=True)
    threshold = (wide.where(support, 0).sum(-1, keepdim=True) - 1) / support.sum(-1, keepdim=True)
    return (wide - threshold).relu().where(support | wide.isnan(), 0).to(x.dtype)


class _Simplex(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor, sparse: bool, causal: bool) -> Tensor:
        out, ctx.sparse = kernels("rare.simplex").forward(x, sparse, causal), sparse
        ctx.save_for_backward(out)
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None]:
        (out,) = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return kernels("rare.simplex").backward(grad.contiguous(), out, ctx.sparse), None, None
        slopes = (out > 0 if ctx.sparse else out).float()
        return slopes * (grad - (grad * slopes).sum(-1, keepdim=True) / slopes.sum(-1, keepdim=True)), None, None
