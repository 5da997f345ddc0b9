"""An embedding whose backward needs no memory beside the table's gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._layer import Node, fusable


def embedding(weight: Tensor, ids: Tensor, padding_idx: int | None = None) -> Tensor:
    """`weight[ids]`, and zeros for `padding_idx`. The gradient is summed in fp32, in a fixed order."""
    if padding_idx is not None:
        if not -len(weight) <= padding_idx < len(weight):
            raise ValueError(f"padding_idx {padding_idx} is outside the table of {len(weight)} rows")
        padding_idx %= len(weight)
    return (_Embedding.apply if fusable(weight) else _formula)(weight, ids, padding_idx)


def _formula(weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
    out = F.embedding(ids, weight)
    return out if padding is None else out.masked_fill_((ids == padding)[..., None], 0)


class _Embedding(Node):
    @staticmethod
    def forward(ctx: Context, weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.rows, ctx.padding = len(weight), padding
        return _formula(weight, ids, padding).detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None]:
        (ids,) = ctx.saved_tensors
        if torch.is_grad_enabled():
            padding = -1 if ctx.padding is None else ctx.padding
            return torch.ops.aten.embedding_dense_backward(grad, ids, ctx.rows, padding, False), None, None
        return kernels("rare.embedding").backward(grad.contiguous(), ids, ctx.rows, ctx.padding), None, None
