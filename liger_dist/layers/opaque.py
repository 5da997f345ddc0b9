"""Opaque blocks: code that we don't know runs as itself, with the norms, MLPs, experts and LoRA inside it still ours.

If it treats each token alone, but for its attention and its mixers, it gets the real tokens. If not, it
alone gets its padded rows back.
"""

import weakref
from typing import Any, cast

from torch import Tensor, nn

from liger_dist._internals.peft import LORA, LORA_ON_PARAMETER, kind_name
from liger_dist.layers.call import LayerCall, Step, fill
from liger_dist.layers.description import SublayerForm
from liger_dist.layers.expert_parallel import SortedExperts
from liger_dist.layers.experts import AdaptedExperts, FusedExperts
from liger_dist.layers.linear.modules import FusedLora
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.patches.patch import Fusion, installing, patches, patches_in
from liger_dist.tokens.masks import Mask


class OwnLayer(Step):
    def run(self, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Any:
        return call.run_own_code(x)


class OwnSublayer(Step):
    def __init__(self, form: SublayerForm) -> None:
        self._calls = [(weakref.ref(it.module), (it.args, it.kwargs), it.part) for it in form.calls]
        self._scale = form.scale

    def run(self, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Tensor:
        made = x
        for module, arguments, part in self._calls:
            args, kwargs = fill(arguments, (*call.values, made))
            made = cast(nn.Module, module())(*args, **kwargs)
            del args, kwargs
            made = made if part is None else made[part]
        return x + (made if self._scale == 1 else made * self._scale)


class WithRows(Step):
    """A step on padded rows, with stock's arguments. What stands at the padding is not stock's, so it must not read
    that: see `check_causal`."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def run(self, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Tensor:
        layout = cast(Mask, call.mask).layout
        return layout.returned(self._step.run(call.with_rows, policy, layout.refilled(x)), layout.unpadded)

    def for_warm_up(self) -> Step | None:
        return (step := self._step.for_warm_up()) and WithRows(step)


def cover_adapters(layer: nn.Module, fusion: Fusion, name: str) -> None:
    """Patch the adapters in a layer, and AutoEP's experts. They may come at any time after `apply`."""
    with installing:
        for path, module in layer.named_modules(prefix=name):
            if kind_name(module) in LORA and not patches(module):
                FusedLora(module).install(fusion, path)
            if SortedExperts.takes(module) and not patches(module):
                SortedExperts.fuse(module, path, fusion)
            outermost = kind_name(module) == LORA_ON_PARAMETER and not path.endswith(".base_layer")
            if outermost and not patches(module) and any(patches_in(module, FusedExperts)):
                AdaptedExperts(module).install(fusion, path)
