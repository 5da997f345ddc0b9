"""The memory that a linear map takes where it runs its own code, for the planner."""

from contextlib import suppress
from typing import NamedTuple

from torch import nn

from liger_dist._internals.modules import own_tensor, unwrapped
from liger_dist._internals.peft import LORA, kind_name
from liger_dist.config import Config
from liger_dist.layers.linear.modules import projection_of
from liger_dist.layers.weights import Planning
from liger_dist.memory.cost import Precision
from liger_dist.probe.code import features
from liger_dist.report import Declined


class LinearCost(NamedTuple):
    """The cost of a linear map that runs its own code, with its adapter. The last three are in bytes a token."""

    inputs: int
    outputs: int
    kept: float = 0  # the adapter's
    copy: float = 0  # of the input, in the adapter's type
    working: float = 0


def linear_costs(module: nn.Module, precision: Precision) -> list[LinearCost]:
    """The costs of the linear maps in `module`. PEFT copies an input to the adapter's type before its dropout."""
    module = unwrapped(module)
    if (sizes := features(module)) is None:
        return [cost for child in module.children() for cost in linear_costs(child, precision)]
    adapters = [it for it in list(module.modules())[1:] if (own := features(it)) and min(own) < min(sizes)]
    if not adapters:
        return [LinearCost(*sizes)]
    with suppress(Declined):
        if kind_name(module) in LORA:  # which `FusedLora` runs, on its input as that is
            return [LinearCost(*sizes, projection_of([module], Planning(Config(), precision.dtype), True).kept)]
    stored = getattr(own_tensor(unwrapped(adapters[0]), "weight"), "dtype", precision.dtype).itemsize
    size = precision.compute if precision.autocast else stored
    kept, working = min(features(adapters[0]) or ()) * size, 2 * max(sizes) * stored
    if any(isinstance(each, nn.Dropout) and each.p for each in module.modules()):
        return [LinearCost(*sizes, kept + sizes[0] * (size + (1 if precision.cuda else stored)), 0, working)]
    return [LinearCost(*sizes, kept, sizes[0] * size * (stored != precision.compute), working)]
