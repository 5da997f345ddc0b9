"""Make a model deterministic while it trains. A preference loss would take noise for a preference.

Eval mode turns off every kind of noise, but the activation levels need the layers in training mode. So only a few
modules stay in training mode, and two trial forwards show which ones can.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from liger_dist.probe.stacks import stacks_of

_ROUNDING = 2e-2  # by which two runs may differ on a GPU, where sums have no fixed order


def disable_noise(model: nn.Module, forward: Callable[[], Tensor]) -> list[nn.Module] | None:
    """Set the modes, and return the modules that stay in training mode. Returns None if even eval mode has noise."""
    layers = {layer for stack in stacks_of(model).values() for layer in stack}
    around = [module for module in model.modules() if not layers.isdisjoint(module.modules())]
    for module in around:  # a rate that is missed here costs the levels at worst
        vars(module).update({key: 0.0 for key, it in vars(module).items() if type(it) is float and "drop" in key})
    for training in (around, list(layers), []):
        set_modes(model, training)
        before = _random_states()
        first, second = forward().double(), forward().double()
        # The same results can be luck, as when a layer is dropped one time in ten. In eval mode nothing else is left.
        drew = not all(map(torch.equal, before, _random_states()))
        distance = (first - second).nan_to_num(0).norm() / first.nan_to_num(0).norm().clamp_min(1e-30)
        if distance <= _ROUNDING * (first.is_cuda and not drew) and not (drew and training):
            return training
    return None


def set_modes(model: nn.Module, training: list[nn.Module]) -> None:
    """`train` does more than set the flags: transformers chooses kernels that have a backward."""
    wanted = set(training)
    model.train()
    for module in model.modules():
        module.training = module in wanted


def _random_states() -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
