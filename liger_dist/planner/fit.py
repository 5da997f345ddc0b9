"""`activations="fit"`. Under a `device_map` each device has its own budget, for the modules that run there."""

import weakref
from collections.abc import Callable

import torch
from torch import nn

from liger_dist._internals.modules import execution_device
from liger_dist.engines.live import watch_engines
from liger_dist.patches.patch import Fusion
from liger_dist.planner.device import DeviceFit


class Fit:
    """A `DeviceFit` for each device that has layers. A model without a `device_map` has one, whose device is None.

    The pickles of d87a00b call this class by its name and module, with None and a stand-in for `fusion`.
    """

    def __init__(self, model: nn.Module | None, fusion: Fusion) -> None:
        watch_engines()
        self._model: Callable[[], nn.Module | None] = (lambda: None) if model is None else weakref.ref(model)
        self._fusion, self._fits = fusion, dict[torch.device | None, DeviceFit]()

    def __reduce__(self) -> tuple[object, ...]:
        return Fit, (None, self._fusion)  # a copy of the model has its own surroundings

    def enter(self, model: nn.Module) -> None:
        """`model` is called. It is the one to plan for if this is a copy, or if what was round it is gone."""
        if self._model() is None:
            self._model, self._fits = weakref.ref(model), {}

    def of(self, layer: nn.Module) -> DeviceFit:
        device = execution_device(layer)
        return self._fits.get(device) or self._fits.setdefault(device, DeviceFit(self._model, self._fusion, device))
