"""The forward of a mixer: its own code, with our convolution and recurrence in it, and within documents."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from liger_dist._internals.modules import descendants
from liger_dist._internals.transformers import kernel_functions, mixers_heed_masks
from liger_dist.engines.live import Weights, weights_of
from liger_dist.engines.zero3 import is_sharding_unit
from liger_dist.layers.mixers.form import MixerForm, describe_mixer, forward_of, may_be_mixer, on_documents
from liger_dist.layers.mixers.functions import MixerCode, thread
from liger_dist.memory.pending import expect_recompute
from liger_dist.ops._documents import Documents
from liger_dist.patches.fused import check_own_code
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Fusion, Patch, own_forward, patch_of
from liger_dist.probe.stacks import layers
from liger_dist.report import Declined, note
from liger_dist.tokens.masks import Mask
from liger_dist.tokens.recurrent import deferring_forward

_TOO_OLD = (
    "The documents of a packed row are not kept apart in the recurrent layers: this release of transformers has no "
    "mask for that, so they run their own code, on padded rows; update it to 5.15."
)


class MixerPatch(Patch):
    label, wraps_anything = "convolution or recurrence", False

    def is_in_effect(self) -> bool:
        return super().is_in_effect() and MixerCode.of(type(self.module).forward).forward is not None

    def form(self, width: int, weights: Callable[[], Weights]) -> MixerForm:
        return self.guard().remember(width, describe_mixer, self.module, width, weights)

    def has_chosen_kernel(self) -> bool:
        return any(own_forward(function, self.fusion) for function in kernel_functions(self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(*args, **kwargs)
        mask = next((it for it in (*args, *kwargs.values()) if isinstance(it, Mask)), None)
        if mask is None and (self.removed or mode_obstacle() or self.has_chosen_kernel()):
            return self.stock(*args, **kwargs)
        expect_recompute()
        module, thread.refusal = self.module, None
        if mask is None:
            result = forward_of(module)(*args, **kwargs)
        else:
            hidden = next(iter((*args, *kwargs.values())))
            form = self.form(hidden.shape[-1], partial(weights_of, module))
            # Ranks differ in their documents, and must not differ in their calls of a module that is gathered apart.
            at_once = not form.joins and any(map(is_sharding_unit, descendants(module)[1:]))
            real = None if mask.real is None else mask.real.to(hidden.device)  # a `device_map` does not move the mask
            args = tuple(real if it is mask else it for it in args)
            kwargs = {name: real if it is mask else it for name, it in kwargs.items()}
            result = on_documents(
                forward_of(module), form.joins, cast(Documents, mask.documents), args, kwargs, at_once
            )
        if thread.refusal is not None and torch.is_grad_enabled():
            self.note("is fused in part", thread.refusal, "")
        return result


def cover_mixers(model: nn.Module, fusion: Fusion) -> None:
    """Those that call one of our functions, and all of a model that makes a mask for recurrent layers."""
    is_recurrent = any(hasattr(type(it), "config_class") and deferring_forward(it) for it in model.modules())
    for place, layer in layers(model):
        for name, module in list(layer.named_modules(prefix=place))[1:]:
            if may_be_mixer(module) and (is_recurrent or MixerCode.of(type(module).forward).forward):
                MixerPatch(module).install(fusion, name)
            elif isinstance(module, nn.Conv1d) and not mixers_heed_masks():
                note(fusion.report, _TOO_OLD, aloud=False)


def mixer_form(module: nn.Module, width: int, fusion: Fusion, weights: Callable[[], Weights]) -> MixerForm:
    """Raises `Declined` unless a call of this module can be given a recurrent mask with documents."""
    check_own_code([module], fusion)
    if (patch := patch_of(module, MixerPatch)) is None or not patch.ensure_installed():
        raise Declined(f"its {type(module).__name__} has come since `apply`", "call `apply` again")
    if patch.has_chosen_kernel():
        raise Declined(f"its {type(module).__name__} runs a hub kernel that was asked for")
    return patch.form(width, weights)
