"""A weightless clone of a module: whole stand-in weights, and no engine's wrappers. The real ones are never read."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from liger_dist._internals.modules import buffers, children, clone_with, parameters, unwrapped
from liger_dist.engines.live import Weight, Weights


class Stub(nn.Module):
    """Takes the place of `module`. It has the same public attributes, and `function` as its forward."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update({k: v for k, v in vars(unwrapped(module)).items() if not k.startswith("_")}, forward=function)


def weightless_clone(
    module: nn.Module,
    weights: Weights,
    stand_in: Callable[[Weight], Tensor],
    device: str,
    stub: Callable[[nn.Module], nn.Module | None] = lambda _: None,
) -> nn.Module:
    """Clone `module`, with `stand_in(weight)` for each weight. `stub` may return a replacement for a submodule."""
    module = unwrapped(module)
    if (other := stub(module)) is not None:
        return other
    copy = clone_with(module, dict.fromkeys(children(module)), module.training)
    for name in (*children(module), *weights[module]):
        vars(copy).pop(name, None)
    for name, child in children(module).items():
        children(copy)[name] = None if child is None else weightless_clone(child, weights, stand_in, device, stub)
    for name, buffer in buffers(module).items():
        buffers(copy)[name] = None if buffer is None else buffer.to(device, copy=True)
    for name, tensor in list(vars(copy).items()):  # FSDP1 keeps weights so, and frees their memory
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim:
            vars(copy)[name] = stand_in(Weight(tuple(tensor.shape), tensor.dtype, tensor.dtype, False, 0))
        elif isinstance(tensor, Tensor):
            vars(copy)[name] = tensor.detach().to(device, copy=True)
    for name, weight in weights[module].items():
        parameters(copy)[name] = nn.Parameter(values := stand_in(weight), values.requires_grad)
    return copy


def overlapping(weight: Weight) -> Tensor:
    """Random fp32 values whose rows overlap in memory, so that a matrix of any size takes next to none."""
    count = sum(weight.shape) + 1
    values = np.random.default_rng(count).standard_normal(count, dtype=np.float32) / (1, *weight.shape)[-1] ** 0.5
    return torch.from_numpy(np.float32(values + (len(weight.shape) < 2))).as_strided(
        weight.shape, (1,) * len(weight.shape)
    )
