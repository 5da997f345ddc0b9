"""bitsandbytes' 4-bit weights as a projection. Each is dequantised just before its GEMM, forward and backward."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist.layers.linear.projection import Dense
from liger_dist.layers.weights import Planning, Run, Slot, WeightList
from liger_dist.report import Declined


class FourBit(Dense):
    """A projection of which at least one Linear is in 4 bits."""

    restores_type = True

    def __init__(self, linears: Sequence[nn.Linear], planning: Planning) -> None:
        self._states: dict[Slot, Slot] = {}  # by the slot of each packed weight, that of its module's `QuantState`
        super().__init__(linears, planning)
        self.temporary = 2 * max(self.outputs) * self.inputs * self.dtype.itemsize  # gate and up are there at once

    def _weight_of(self, linear: nn.Linear, planning: Planning) -> Slot:
        if type(linear) is nn.Linear:
            return super()._weight_of(linear, planning)
        slot, x = planning.slots.add(linear, "weight"), planning.x
        self._states[slot] = planning.slots.add(linear, "quant_state")
        shape = linear.out_features, linear.in_features
        obstacle = partial(_obstacle, slot, self._states[slot], shape, None if x is None else x.device)
        if reason := planning.slots.watch(obstacle):  # bitsandbytes changes a state in place
            raise Declined(*reason)
        if linear.compute_dtype not in (None, self.dtype):
            remedy = "set bnb_4bit_compute_dtype to the type that you train in"
            raise Declined(f"a 4-bit projection computes in {linear.compute_dtype}", remedy)
        return slot

    def matrix(self, run: Run, index: int) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        if (slot := self.weights[index]) not in self._states:
            return super().matrix(run, index)
        state = _state(slot, self._states[slot], run.weights)
        return dequantize_4bit(run.weights[slot].data.view(-1, 1), state).to(self.dtype)


def _state(weight: Slot, of_module: Slot, weights: WeightList) -> Any:
    """The weight's `QuantState`. FSDP takes it off the weight, so bitsandbytes keeps it on the module too."""
    return getattr(weights[weight], "quant_state", None) or weights[of_module]


def _obstacle(
    slot: Slot, of_module: Slot, shape: tuple[int, int], device: torch.device | None, weights: WeightList
) -> tuple[str, ...]:
    weight, state = weights[slot], _state(slot, of_module, weights)
    if state is None:
        return "a 4-bit projection has not been quantised yet", "move the model to its device"
    whole = tuple(state.shape) == shape and weight.nbytes == (shape[0] * shape[1] + 1) // 2
    if device is not None and not (
        whole and weight.device == device == state.absmax.device and not weight.requires_grad
    ):
        return ("a 4-bit weight is sharded, or on another device, while the layer runs",)
    return ("a 4-bit weight is packed for inference",) if getattr(state, "packing_format_for_cpu", False) else ()
