"""Collectives under autograd, for a result that every rank of a group computes alike from the parts of all."""

from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist._internals.tracing import is_traced

# "share" is the identity, for a tensor that all ranks have and each uses for its own part; its gradient must be
# nobody else's. "sum" adds the ranks' parts, "gather" stacks them, and "pick" takes this rank's from such a stack.
Kind = Literal["share", "sum", "gather", "pick"]
_TRANSPOSE: dict[Kind, Kind] = {"share": "sum", "sum": "share", "gather": "pick", "pick": "gather"}


def exchange(kind: Kind, x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """With derivatives of any order, in both modes."""
    return _Exchange.apply(x, kind, group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, kind: Kind, group: dist.ProcessGroup) -> Tensor:
        if kind == "share":
            return x.detach()
        if kind == "pick":
            return x[group.rank()].clone()
        if kind == "sum":
            dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format), group=group)
            return total
        parts = x.new_empty(group.size(), *x.shape)
        dist.all_gather(list(parts), x.contiguous(), group=group)
        return parts

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, Kind, dist.ProcessGroup], output: Tensor) -> None:
        _, ctx.kind, ctx.group = inputs

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.kind == "share" and not torch.is_grad_enabled() and not is_traced():  # in place, which spares a copy
            dist.all_reduce(grad := grad.contiguous(), group=ctx.group)
            return grad, None, None
        return exchange(_TRANSPOSE[ctx.kind], grad, ctx.group), None, None

    @staticmethod
    def jvp(ctx: Context, tangent: Tensor, *_: None) -> Tensor:
        return exchange(ctx.kind, tangent, ctx.group)

    @staticmethod
    def vmap(_: object, dims: tuple[int, ...], x: Tensor, kind: Kind, group: dist.ProcessGroup) -> tuple[Tensor, int]:
        found = exchange(kind, x.movedim(dims[0], -1), group)
        return found, found.ndim - 1
