"""bitsandbytes' 4-bit weights as a projection. Each is dequantised just before its GEMM, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.projection import Dense


class FourBit(Dense):
    """`states` has the `QuantState` of each packed weight, and None for one that is not quantised."""

    lasting = False

    def __init__(self, states: Sequence[Any], *dense: Any) -> None:
        super().__init__(*dense)
        self.states = states

    @property
    def temporary(self) -> int:  # type: ignore[override]
        return 2 * max(self.outputs) * self.inputs * self.dtype.itemsize  # gate and up are there at once

    def matrix(self, index: int) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        if self.states[index] is None:
            return super().matrix(index)
        return dequantize_4bit(self.weights[index].data.view(-1, 1), self.states[index]).to(self.dtype)

    def unfit_weight(self, index: int, x: Tensor, dtype: torch.dtype | None) -> str | None:
        weight, state, shape = self.weights[index], self.states[index], (self.outputs[index], self.inputs)
        if state is None:
            return super().unfit_weight(index, x, dtype)
        whole = tuple(state.shape) == shape and weight.nbytes == (shape[0] * shape[1] + 1) // 2
        if not whole or weight.device != x.device or state.absmax.device != x.device or weight.requires_grad:
            return "a 4-bit weight is sharded, or on another device, while the layer runs"
        return "a 4-bit weight is packed for inference" if getattr(state, "packing_format_for_cpu", False) else None
