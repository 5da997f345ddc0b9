"""How blocks get at their weights. A plan names them by slot, and reads the tensors anew in each call.

So a plan keeps no weight alive, and serves the views that FSDP1 makes for each forward.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, call, is_not
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from liger_dist._internals.autograd import Context, needs_order, version
from liger_dist._internals.modules import own_tensor, table_with
from liger_dist.config import Config
from liger_dist.ops._dispatch import KERNEL_DTYPES, autocast_dtype
from liger_dist.ops._layer import ORDINARY, differentiate
from liger_dist.ops._low_rank import Seed, draw_seed
from liger_dist.ops._sink import GradientSink
from liger_dist.patches.patch import Fusion
from liger_dist.report import Declined
from liger_dist.state.guard import Guard

Slot = int
WeightList = list[Any]  # by slot: a tensor, None for an absent one, or what describes a quantised one
_LAYOUT, _IS_TRAINED = attrgetter("shape", "dtype", "device"), attrgetter("requires_grad")
_NOWHERE = nn.Module()
_MOST_PLANS = 64
WEIGHT_HAS_CHANGED = (
    "a weight that is needed for gradient computation has been modified by an inplace operation; "
    "change it after backward, or clone it first"
)
_T = TypeVar("_T")


class WeightSlots:
    def __init__(self) -> None:
        self._modules, self._names = list[Callable[[], Any]](), list[str]()
        self._tables, self.is_tensor = list[Callable[[nn.Module], dict[str, object]]](), list[bool]()
        self._types, self._layouts = list[type](), list[object]()
        self._watched: list[tuple[Callable[[WeightList], object], object]] = []

    def add(self, module: nn.Module = _NOWHERE, name: str = "") -> Slot:
        """With no arguments, a slot that holds None."""
        self._modules.append(weakref.ref(module))
        self._tables.append(table_with(module, name))
        self._names.append(name)
        self._types.append(type(found := own_tensor(module, name)))
        self.is_tensor.append(isinstance(found, Tensor))
        self._layouts += [_LAYOUT(found)] if isinstance(found, Tensor) else []
        return len(self._names) - 1

    def places(self) -> Iterable[tuple[dict[str, Any], str]]:
        """Of each slot: the table, and the name there."""
        return zip(map(call, self._tables, map(call, self._modules)), self._names, strict=True)

    def watch(self, function: Callable[[WeightList], _T]) -> _T:
        """What `function` now says of the weights. The plan rests on that too."""
        self._watched.append((function, verdict := function(self.read() or [])))
        return verdict

    def read(self) -> WeightList | None:
        """None if a weight has another class, shape, type or device than it had."""
        weights = [*map(dict.get, map(call, self._tables, map(call, self._modules)), self._names)]
        if [*map(type, weights)] != self._types or [*map(_LAYOUT, compress(weights, self.is_tensor))] != self._layouts:
            return None
        for function, first in self._watched:
            if function(weights) != first:
                return None
        return weights


class Planning:
    """What the making of one plan knows. With no input `x` it is for a report or an estimate, and checks no weight."""

    def __init__(
        self, config: Config, dtype: torch.dtype, x: Tensor | None = None, fusion: Fusion | None = None
    ) -> None:
        self.config, self.x, self.slots = config, x, WeightSlots()
        self.fusion = fusion  # whose report gets the notes on a plan that will run
        self.autocast = x is not None and autocast_dtype(x) is not None
        self.dtype = dtype  # of the GEMMs

    def weight(self, module: nn.Module, name: str, shape: tuple[int, ...], casts: bool = False) -> Slot:
        """Raises `Declined` unless the blocks can read it. If they `casts` it, any type of the kernels' will do."""
        slot, tensor = self.slots.add(module, name), own_tensor(module, name)
        if self.x is None or tensor is None:
            return slot
        if type(tensor) not in ORDINARY:
            raise Declined(f"a weight is a {type(tensor).__name__}, with operations of its own")
        if tensor.shape != shape or tensor.device != self.x.device:
            raise Declined("a weight is sharded, or on another device, while the layer runs")
        if tensor.dtype not in KERNEL_DTYPES or not (casts or self.autocast or tensor.dtype == self.dtype):
            raise Declined("its weights and its input differ in type, with no autocast")
        return slot


class Planned(Protocol):
    @property
    def slots(self) -> WeightSlots: ...


_Plan = TypeVar("_Plan", bound=Planned)


def current_plan(guard: Guard, key: Hashable, make: Callable[..., _Plan], *args: object) -> tuple[_Plan, WeightList]:
    """`make(*args)`, for as long as the guard holds and the weights are laid out as they were; and those weights."""
    if (plan := guard.verdicts.get(key)) is None or (weights := plan.slots.read()) is None:
        if len(guard.verdicts) > _MOST_PLANS:  # an argument of the call changes at each step
            guard.verdicts.clear()
        plan = guard.verdicts[key] = make(*args)
        weights = plan.slots.read()
    return plan, weights


class Block:
    """What an autograd node needs to know of each norm and projection in it."""

    slots: tuple[Slot, ...] = ()  # in the order in which stock's gradients arrive
    is_random = False  # whether it has dropout
    gathers = False  # whether an engine has some of its weights whole only inside a call of their own modules

    def gather(self, weights: WeightList, needs_input_grad: bool) -> None:
        """Fill the slots of those weights."""


class NodeWeights:
    """Those of one autograd node, whose `blocks` come in the order of the model's calls."""

    def __init__(self, blocks: Sequence[Block], order: Sequence[Slot] = ()) -> None:
        self.blocks, self.order = blocks, order or [slot for block in reversed(blocks) for slot in block.slots]
        self.is_random, self.gathers = any(it.is_random for it in blocks), any(it.gathers for it in blocks)
        self.keeps_order = needs_order()


class Run:
    """One forward of one node: its weights, which of them are trained, and the seed of its dropout.

    Only the trained weights are inputs of the node. None is saved through autograd: a pack hook costs the host time,
    and somebody's offload would copy the weights.
    """

    def __init__(self, node: NodeWeights, weights: WeightList, x: Tensor) -> None:
        self.seed: Seed = draw_seed(x.device) if node.is_random else 0
        if node.gathers:  # in a recompute too: another rank may be running PEFT's code
            weights, needs_input_grad = weights[:], x.requires_grad
            for block in node.blocks:
                block.gather(weights, needs_input_grad)
                needs_input_grad |= any(getattr(weights[slot], "requires_grad", False) for slot in block.slots)
        recording, self.weights = torch.is_grad_enabled(), weights
        self.trained = (
            [*map(getattr, weights, repeat("requires_grad"), repeat(False))] if recording else [False] * len(weights)
        )
        own = [*filter(partial(is_not, None), map(weights.__getitem__, node.order))] if recording else []
        self.in_order, self._versions = own, [*map(version, own)]
        self.inputs = [*filter(_IS_TRAINED, dict(zip(map(id, own), own, strict=True)).values())]

    def trains(self, slots: Iterable[Slot]) -> bool:
        return any(map(self.trained.__getitem__, slots))

    def check_unchanged(self) -> None:
        if [*map(version, self.in_order)] != self._versions:
            raise RuntimeError(WEIGHT_HAS_CHANGED)

    def by_formula(
        self, formula: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The gradients of the inputs and the trained weights, with a graph, from `formula(run, *inputs)`."""
        self.check_unchanged()

        def total(*tensors: Tensor) -> Tensor:
            run, aliases = copy(self), dict(zip(map(id, self.inputs), tensors[len(inputs) :], strict=True))
            run.weights = [aliases.get(id(weight), weight) for weight in self.weights]
            outputs = formula(run, *tensors[: len(inputs)])
            return torch.stack([(out * grad).sum().double() for out, grad in zip(outputs, grads, strict=True)]).sum()

        tensors = (*inputs, *self.inputs)
        needs = [tensor is not None and tensor.requires_grad for tensor in tensors]
        return differentiate(total, tensors, needs, grads[0].new_ones((), dtype=torch.float64))


class BackwardRun(Run):
    """One backward of that node. A weight that is not trained gets no buffer, and no GEMM."""

    def __init__(self, run: Run, node: Context = None) -> None:
        run.check_unchanged()
        vars(self).update(vars(run))
        self.sink = GradientSink(run.inputs, node)
        self.kept: dict[Block, tuple[Tensor, ...]] = {}  # what a block has computed for a later call of this backward
