"""Repeat the rows of shared tokens for each document that has them, and sum their gradients."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._node import Node


class Copies(NamedTuple):
    """Row `i` of the result is row `sources[i]`, of so many `rows`."""

    rows: int
    sources: Tensor
    by_source: Tensor  # the copies of each row in turn
    starts: Tensor  # of each row's, among those. Any further ones take up the spare copies of a CUDA graph.

    def repeated(self, x: Tensor) -> Tensor:
        return _Repeat.apply(x, self)

    def summed(self, grad: Tensor) -> Tensor:
        """The gradient of `repeated`. This op sums in fp32 and in a fixed order, and `index_add` does neither."""
        order, starts = self.by_source.to(grad.device), self.starts.to(grad.device)
        sums = F.embedding_bag(order, grad.reshape(len(grad), -1), starts, mode="sum")
        return sums[: self.rows].to(grad.dtype).view(-1, *grad.shape[1:])


class _Repeat(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor, copies: Copies) -> Tensor:
        ctx.copies = copies
        return x.index_select(0, copies.sources.to(x.device))

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.copies.summed(grad), None
