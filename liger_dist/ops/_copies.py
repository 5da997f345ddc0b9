"""Repeat the rows of shared tokens for each document that has them, and sum their gradients."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._node import Node


class Copies:
    """Row `i` of the result is row `sources[i]`. Each row has one copy at least."""

    def __init__(self, sources: NDArray[np.intp], device: torch.device) -> None:
        counts = np.bincount(sources)
        tables = sources, np.argsort(sources, kind="stable"), counts.cumsum() - counts
        joined = torch.from_numpy(np.concatenate(tables)).to(device, non_blocking=True)
        self._sources, self._by_source, self._starts = joined.split([*map(len, tables)])

    def repeated(self, x: Tensor) -> Tensor:
        return _Repeat.apply(x, self)

    def summed(self, grad: Tensor) -> Tensor:
        """The gradient of `repeated`. This op sums in fp32 and in a fixed order, and `index_add` does neither."""
        order, starts = self._by_source.to(grad.device), self._starts.to(grad.device)
        sums = F.embedding_bag(order, grad.reshape(len(grad), -1), starts, mode="sum")
        return sums.to(grad.dtype).view(-1, *grad.shape[1:])


class _Repeat(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor, copies: Copies) -> Tensor:
        ctx.copies = copies
        return x.index_select(0, copies._sources.to(x.device))

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.copies.summed(grad), None
