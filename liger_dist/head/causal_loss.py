"""Which loss a model computes, and the targets of transformers' causal one."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._home import home


def stock_loss() -> Callable[..., Tensor]:
    """transformers' `ForCausalLMLoss`."""
    return _loss_utils().ForCausalLMLoss


def targets(labels: Tensor, shift_labels: Tensor | None = None, ignore_index: int = -100) -> Tensor:
    """That of each position: the next label, and none at the last; or `shift_labels`, which are those already."""
    if shift_labels is not None:
        return shift_labels
    return F.pad(labels[..., 1:], (0, min(labels.shape[-1], 1)), value=ignore_index)


def has_stock_loss(module: nn.Module) -> bool:
    """Whether `module.loss_function` is transformers' causal loss, as transformers wrote it."""
    return hasattr(type(module), "loss_function") and _chosen(module) is stock_loss() and not own_loss(module)


def own_loss(module: nn.Module) -> str | None:
    """How somebody has changed the loss of `module`, if they have."""
    if home(F.cross_entropy) != F.__name__:
        return "F.cross_entropy has been replaced"
    own = "the model has a loss_function of its own"
    if "_loss_function" in module.__dict__ or "_loss_function" in module._modules:
        if module._loss_function is not stock_loss():
            return own
    elif (chooser := getattr(type(module), "loss_function", None)) is None:
        return None
    elif home(getattr(chooser, "fget", None)) != "transformers.modeling_utils":
        return own
    if not all(home(part).startswith("transformers.") for part in (_chosen(module), _loss_utils().fixed_cross_entropy)):
        return "transformers' loss function has been replaced"
    return None


def _chosen(module: nn.Module) -> Any:
    """What `module.loss_function` gives. Asking for it would log a warning."""
    mapping = _loss_utils().LOSS_MAPPING
    return vars(module).get("_loss_function", mapping.get(getattr(module, "loss_type", None), mapping["ForCausalLM"]))


def _loss_utils() -> Any:
    from transformers.loss import loss_utils

    return loss_utils
