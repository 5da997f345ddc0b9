"""Turn modules that take one input into a projection, or give the reason why not."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from liger_dist._internals.modules import own_tensor, unwrapped
from liger_dist.blocks.projection import Dense, Projection
from liger_dist.modules.guard import check_bypass
from liger_dist.ops._linear import linear_is_plain
from liger_dist.recognition.mlp import features
from liger_dist.recognition.trace import Declined
from liger_dist.recompute.cost import Precision


def projection_of(modules: Sequence[nn.Module], dtype: torch.dtype) -> Projection:
    """Raises `Declined` unless calling each module would do just what the projection does."""
    if not linear_is_plain():
        raise Declined("nn.Linear.forward or F.linear has been replaced", "undo that, if it should be fused")
    for module in modules:
        check_bypass(module)
        if type(module) is not nn.Linear:
            raise Declined(f"a projection is a {type(module).__module__}.{type(module).__name__}, with code of its own")
    linears: Sequence[nn.Linear] = modules  # type: ignore[assignment]
    weights, biases = ([own_tensor(linear, name) for linear in linears] for name in ("weight", "bias"))
    return Dense(weights, biases, int(linears[0].in_features), [int(it.out_features) for it in linears], dtype)


class LinearCost(NamedTuple):
    """Of a linear map that runs its own code, with its adapter if it has one. The last three are bytes a token."""

    inputs: int
    outputs: int
    kept: float = 0  # the adapter's
    copy: float = 0  # of the input, in the adapter's type
    working: float = 0


def linear_costs(module: nn.Module, precision: Precision) -> list[LinearCost]:
    """Of all the linear maps in `module`. LoRA casts its input to the adapter's type, and drops out of that copy."""
    module = unwrapped(module)
    if (sizes := features(module)) is None:
        return [cost for child in module.children() for cost in linear_costs(child, precision)]
    adapters = [it for it in list(module.modules())[1:] if (own := features(it)) and min(own) < min(sizes)]
    if not adapters:
        return [LinearCost(*sizes)]
    stored = getattr(own_tensor(unwrapped(adapters[0]), "weight"), "dtype", precision.dtype).itemsize
    size = precision.compute if precision.autocast else stored
    kept, working = min(features(adapters[0]) or ()) * size, 2 * max(sizes) * stored
    if any(isinstance(each, nn.Dropout) and each.p for each in module.modules()):
        return [LinearCost(*sizes, kept + sizes[0] * (size + (1 if precision.cuda else stored)), 0, working)]
    return [LinearCost(*sizes, kept, sizes[0] * size * (stored != precision.compute), working)]
