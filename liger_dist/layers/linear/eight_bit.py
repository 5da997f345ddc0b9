"""The frozen weights of a checkpoint in FP8 as a projection. `"fp8"` casts them from the bytes that are stored."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from torch import Tensor, nn

from liger_dist._internals.float8 import scale_blocks
from liger_dist._internals.modules import own_tensor
from liger_dist.layers.linear.paired import BlockSize, PairedLinear, blocks_of_pairs
from liger_dist.layers.linear.projection import Dense
from liger_dist.layers.weights import Planning, Run, Slot
from liger_dist.ops._float8 import E4M3, Blocks
from liger_dist.ops._layer import ORDINARY
from liger_dist.report import Declined


class Storage(NamedTuple):
    """How a Linear holds a weight in FP8."""

    scales: str  # the name of that tensor
    block_size: BlockSize
    read: Callable[[Tensor, Tensor, BlockSize], Blocks] = Blocks.of  # from the weight and the scales
    per_element: int = 1  # the values in an element of the weight

    def blocks(self, linear: nn.Module) -> Blocks:
        return self.read(cast(Tensor, linear.weight), getattr(linear, self.scales), self.block_size)


def storage_of(linear: nn.Module) -> Storage | None:
    """None for a module that does not hold its weight in one of the forms that we know."""
    if type(linear) is PairedLinear:
        return Storage("scale_bits", linear.block_size, blocks_of_pairs, 2)
    return None if (found := scale_blocks(linear)) is None else Storage(*found)


class EightBit(Dense):
    """A projection of which at least one Linear is stored in FP8."""

    is_float8 = True

    def __init__(self, linears: Sequence[nn.Linear], planning: Planning) -> None:
        self._storages: dict[Slot, tuple[Slot, Slot, Storage]] = {}  # for each of `weights`: values, scales, form
        super().__init__(linears, planning)

    def _weight_of(self, linear: nn.Linear, planning: Planning) -> Slot:
        if (storage := storage_of(linear)) is None:
            return super()._weight_of(linear, planning)
        weight, x = own_tensor(linear, "weight"), planning.x
        shape = linear.out_features, linear.in_features // storage.per_element
        if x is not None and not (type(weight) in ORDINARY and weight.shape == shape and weight.device == x.device):
            raise Declined("a weight in FP8 is sharded, or on another device, while the layer runs")
        if x is not None and has_been_cast(linear):
            raise Declined("a weight in FP8 has been cast to another type")
        values, scales = planning.slots.add(linear, "weight"), planning.slots.add(linear, storage.scales)
        if type(linear) is PairedLinear:
            # Pairs are always frozen. An empty slot says so even under FSDP1, whose views may all require a gradient.
            slot = planning.slots.add()
        elif planning.slots.watch(lambda it: it[values].requires_grad or it[scales].requires_grad) and x is not None:
            raise Declined("a weight in FP8 requires a gradient", "freeze it, and train adapters")
        else:
            slot = values
        self._storages[slot] = values, scales, storage
        return slot

    def stored(self, run: Run, index: int) -> Tensor | Blocks:
        if (slot := self.weights[index]) not in self._storages:
            return super().matrix(run, index)
        values, scales, storage = self._storages[slot]
        return storage.read(run.weights[values], run.weights[scales], storage.block_size)

    def matrix(self, run: Run, index: int) -> Tensor:
        found = self.stored(run, index)
        return found.dequantised(self.dtype) if isinstance(found, Blocks) else found


def has_been_cast(linear: nn.Module) -> bool:
    """Whether a weight that was loaded in FP8 now has another type. Such a cast has reached its scales too."""
    return type(linear) is not PairedLinear and own_tensor(linear, "weight").dtype != E4M3
