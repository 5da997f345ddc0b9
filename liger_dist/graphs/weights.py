"""The tensors that a layer holds, and stand-ins for them while it is captured."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, compress

from torch import Tensor, nn

from liger_dist._internals.engines import is_fsdp_managed, known_to_zero3
from liger_dist._internals.modules import any_hook, buffers, descendants, parameters, table_with
from liger_dist.engines.zero3 import children_muted, is_sharding_unit
from liger_dist.layers.weights import WeightList, WeightSlots
from liger_dist.ops._packed import Packed
from liger_dist.report import Declined
from liger_dist.state.guard import Guard

StandIns = Mapping[int, Tensor]  # by the id of the tensor that each stands for


class HeldTensors:
    """Parameters, buffers and plain attributes. Raises `Declined` if a call runs code whose effects we don't know."""

    def __init__(self, layer: nn.Module, guard: Guard, planned: WeightSlots) -> None:
        if guard.foreign:
            raise Declined("some of its code is your own, and may do more than launch kernels")
        inside = descendants(layer)[1:]
        with children_muted(layer):
            if hooked := next(filter(any_hook, inside), None):
                raise Declined(
                    f"a {type(hooked).__name__} has a hook ({any_hook(hooked)})", "remove it while you train"
                )
        if any(map(is_sharding_unit, inside)):
            raise Declined("an engine gathers a part of it by itself", "shard it as one unit")
        if any(isinstance(it, Packed) for it in layer.parameters()):
            raise Declined("its experts are in 4 bits to save memory, and a graph would hold their buffer for good")
        self.move = known_to_zero3(layer) or is_fsdp_managed(layer)  # between one call and the next
        self.slots, self._others = WeightSlots(), WeightSlots()
        read_by_plan = {(id(table), name) for table, name in planned.places()}
        for module in guard.modules():
            attributes = (name for name, it in vars(module).items() if isinstance(it, Tensor))
            for name in chain(parameters(module), buffers(module), attributes):
                self.slots.add(module, name)
                if (id(table_with(module, name)(module)), name) not in read_by_plan:
                    self._others.add(module, name)
        self._in_plan, self._in_others = planned.is_tensor, self._others.is_tensor
        self.trained_bytes = sum(it.nbytes for it in self.read(planned.read() or []) or () if it.requires_grad)

    def read(self, of_plan: WeightList) -> list[Tensor] | None:
        """None if one has another class, shape, type or device than it had. The plan has seen to that for its own."""
        if (others := self._others.read()) is None:
            return None
        return [*compress(of_plan, self._in_plan), *compress(others, self._in_others)]

    @contextmanager
    def replaced(self, stand_ins: StandIns) -> Iterator[None]:
        places = [
            (table, name, it) for table, name in self.slots.places() if id(it := dict.get(table, name)) in stand_ins
        ]
        for table, name, tensor in places:
            table[name] = stand_ins[id(tensor)]
        try:
            yield
        finally:
            for table, name, tensor in places:
                table[name] = tensor


def leaf_like(real: Tensor, data: Tensor) -> Tensor:
    """Of the same class, which the guards watch. It has none of the hooks, and no accumulator on another stream."""
    if type(real) not in (Tensor, nn.Parameter):
        raise Declined(f"a weight that is trained or sharded is a {type(real).__name__}")
    return (
        nn.Parameter(data, real.requires_grad)
        if type(real) is nn.Parameter
        else data.requires_grad_(real.requires_grad)
    )
