"""RMSNorm or LayerNorm on rows, outside autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients
from liger_dist.memory.cost import Part, Precision
from liger_dist.ops._norm import NormSettings, norm_backward, norm_formula, norm_forward

# Without kernels: the fp32 tensors that the PyTorch path's backward holds at once, for RMSNorm and for LayerNorm.
_TEMPORARIES = 7, 5


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    settings: NormSettings
    width: int | None = None  # the only one that it takes

    def forward(self, x: Tensor, dtype: torch.dtype, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual` in `dtype`, and that sum."""
        out, total = norm_forward(x, self.weight, self.bias, residual, self.settings, dtype)
        return out, x if total is None else total

    def backward(self, grad: Tensor, x: Tensor, sums: Gradients, need_x: bool, beside: Tensor | None = None) -> Any:
        """The gradient of `x`, with `beside` added, if that is needed."""
        needs = need_x, sums.wants(self.weight), sums.wants(self.bias)
        if not any(needs):
            return None
        grad_x, *own = norm_backward(grad, beside if need_x else None, x, self.weight, self.bias, needs, self.settings)
        sums.add(self.weight, own[0])
        sums.add(self.bias, own[1])
        return grad_x

    def formula(self, alias: Alias, x: Tensor) -> Tensor:
        return norm_formula(self.settings, x, *(None if it is None else alias(it) for it in self[:2]))


def norm_cost(width: int, size: int, output: int, precision: Precision, centred: bool) -> Part:
    """It keeps its input, of `size` bytes an element. `output` bytes a token are rebuilt for whoever saves them."""
    return Part(width * size, output, 0 if precision.kernels else 4 * _TEMPORARIES[centred] * width)
