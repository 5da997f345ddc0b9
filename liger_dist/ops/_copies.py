"""Repeat the rows of shared tokens for each document that has them, and sum their gradients."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels, on_triton
from liger_dist.ops._node import Node


class Copies(NamedTuple):
    """Row `i` of the result is row `sources[i]`."""

    sources: Tensor
    by_source: Tensor  # the copies of each row in turn
    starts: Tensor  # of each row's, among those, and where the last row's end. A CUDA graph has spare ones after that.

    def repeated(self, x: Tensor) -> Tensor:
        return _Repeat.apply(x, self) if torch.is_grad_enabled() else x.index_select(0, self.sources.to(x.device))

    def summed(self, grad: Tensor) -> Tensor:
        """The gradient of `repeated`. It is summed in fp32 and in a fixed order, and `index_add` does neither."""
        rows, order, starts = grad.flatten(1), self.by_source.to(grad.device), self.starts.to(grad.device)
        if on_triton(grad) and not torch.is_grad_enabled():
            sums = kernels("copies").summed(rows, order, starts)
        else:
            sums = F.embedding_bag(order, rows, starts, mode="sum")[:-1].to(grad.dtype)
        return sums.view(-1, *grad.shape[1:])


class _Repeat(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor, copies: Copies) -> Tensor:
        ctx.copies = copies
        return copies.repeated(x)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.copies.summed(grad), None
