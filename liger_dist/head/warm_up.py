"""Take the loss of a small stand-in for a head, only to learn which kernels that launches."""

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import own_tensor, unwrapped, whole_shape
from liger_dist.head.wrapped import route
from liger_dist.ops._cross_entropy import Options, head_cross_entropy
from liger_dist.ops._dispatch import KERNEL_DTYPES, autocast_dtype, compile_ahead
from liger_dist.ops._head import Head
from liger_dist.ops._tokens import Labels, Tokens

# Of the vocabulary, a kernel's form depends only on the remainder by a power of two up to this.
_ROWS = 256


def warm_up(head: nn.Module, labels: Tensor) -> None:
    device, linear = labels.device, unwrapped(route(head)[-1])
    weight, bias = (own_tensor(linear, name) for name in ("weight", "bias"))
    if weight is None or weight.dtype not in KERNEL_DTYPES or len(shape := whole_shape(weight)) != 2:
        return
    dtype = autocast_dtype(labels) or weight.dtype

    def zeros(*size: int, trained: bool) -> Tensor:
        return torch.zeros(size, dtype=weight.dtype, device=device, requires_grad=trained)

    def run() -> None:
        rows, index = _ROWS + shape[0] % _ROWS, torch.arange(16, device=device)
        hidden, matrix = zeros(17, shape[1], trained=True), zeros(rows, shape[1], trained=weight.requires_grad)
        small = Head(hidden, matrix, None if bias is None else zeros(rows, trained=bias.requires_grad), dtype)
        Labels(index, -100, early=True)  # for its kernel, which `Tokens` does not launch
        head_cross_entropy(small, Tokens(hidden.shape[:1], index, index), Options(), 1024).backward()

    compile_ahead(run, device)
