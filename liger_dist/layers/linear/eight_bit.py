"""The frozen weights of a checkpoint in FP8 as a projection. `"fp8"` casts them from the bytes that are stored."""

from collections.abc import Sequence

from torch import Tensor, nn

from liger_dist._internals.float8 import scale_blocks
from liger_dist._internals.modules import own_tensor
from liger_dist.layers.linear.projection import Dense
from liger_dist.layers.weights import Planning, Run, Slot
from liger_dist.ops._float8 import Blocks
from liger_dist.ops._layer import ORDINARY
from liger_dist.report import Declined


class EightBit(Dense):
    """Some of its Linears may be plain ones."""

    is_float8 = True

    def __init__(self, linears: Sequence[nn.Linear], planning: Planning) -> None:
        self._blocks: dict[Slot, tuple[Slot, tuple[int, int]]] = {}  # by each weight, its scales and what each covers
        super().__init__(linears, planning)

    def _weight_of(self, linear: nn.Linear, planning: Planning) -> Slot:
        if (found := scale_blocks(linear)) is None:
            return super()._weight_of(linear, planning)
        (name, size), weight, x = found, own_tensor(linear, "weight"), planning.x
        whole = type(weight) in ORDINARY and weight.shape == (linear.out_features, linear.in_features)
        if x is not None and not (whole and weight.device == x.device):
            raise Declined("a weight in FP8 is sharded, or on another device, while the layer runs")
        slot = planning.slots.add(linear, "weight")
        self._blocks[slot] = scales, _ = planning.slots.add(linear, name), size
        if (
            planning.slots.watch(lambda weights: weights[slot].requires_grad or weights[scales].requires_grad)
            and x is not None
        ):
            raise Declined("a weight in FP8 requires a gradient", "freeze it, and train adapters")
        return slot

    def stored(self, run: Run, index: int) -> Tensor | Blocks:
        if (slot := self.weights[index]) not in self._blocks:
            return super().matrix(run, index)
        scales, size = self._blocks[slot]
        return Blocks.of(run.weights[slot], run.weights[scales], size)

    def matrix(self, run: Run, index: int) -> Tensor:
        found = self.stored(run, index)
        return found.dequantised(self.dtype) if isinstance(found, Blocks) else found
