"""Which loss a model computes, and the targets of transformers' causal one."""

import inspect
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist import ops
from liger_dist._home import home
from liger_dist._internals.parallel import is_autotp_loss
from liger_dist._internals.transformers import LOSS_FUNCTION
from liger_dist.head.lazy_logits import LazyLogits
from liger_dist.patches.patch import Patch, patches

LabelArguments = tuple[Tensor, Tensor | None, int]  # those of `targets`
Divisor = Tensor | float | None  # transformers' `num_items_in_batch`


def stock_loss() -> Callable[..., Tensor]:
    """transformers' `ForCausalLMLoss`."""
    return _loss_utils().ForCausalLMLoss


def targets(labels: Tensor, shift_labels: Tensor | None = None, ignore_index: int = -100) -> Tensor:
    """The target of each position, which is the next label. The last has none. `shift_labels` are targets already."""
    if shift_labels is not None:
        return shift_labels
    return F.pad(labels[..., 1:], (0, min(labels.shape[-1], 1)), value=ignore_index)


def undivided_loss(logits: Tensor, vocabulary: int, labels: LabelArguments, divisor: Divisor, **options: Any) -> Any:
    """`cross_entropy` for the arguments of `LossFunction.loss`: the sum if there is a divisor, and else the mean."""
    options |= {"ignore_index": labels[2], "reduction": "mean" if divisor is None else "sum"}
    return ops.cross_entropy(logits.reshape(-1, vocabulary), targets(*labels).flatten(), **options)


class LossFunction(Patch):
    """Stands for transformers' `ForCausalLMLoss`, which it calls wherever `loss` gives None."""

    slot = LOSS_FUNCTION.uses

    def __call__(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Divisor = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        loss = (
            None
            if self.removed
            else self.loss(logits, vocab_size, (labels, shift_labels, ignore_index), num_items_in_batch)
        )
        if loss is not None:
            return loss
        logits = logits.real("loss_function") if isinstance(logits, LazyLogits) else logits
        options = {"num_items_in_batch": num_items_in_batch, "ignore_index": ignore_index, "shift_labels": shift_labels}
        return (self.previous or _by_type(self.module))(logits, labels, vocab_size, **options, **kwargs)

    def loss(self, logits: Any, vocab_size: int, labels: LabelArguments, divisor: Divisor) -> Tensor | None:
        raise NotImplementedError


def has_stock_loss(module: nn.Module) -> bool:
    """Whether `module.loss_function` is transformers' causal loss, as transformers or AutoTP wrote it."""
    return hasattr(type(module), "loss_function") and _is_causal(_chosen(module)) and not own_loss(module)


def own_loss(module: nn.Module) -> str | None:
    """How somebody has changed the loss of `module`, if they have."""
    if home(F.cross_entropy) != F.__name__:
        return "F.cross_entropy has been replaced"
    if (chooser := getattr(type(module), "loss_function", None)) is None:
        return None
    if (
        not _is_causal(_given(module) or stock_loss())
        or home(getattr(chooser, "fget", None)) != "transformers.modeling_utils"
    ):
        return "the model has a loss_function of its own"
    parts = () if is_autotp_loss(_chosen(module)) else (_chosen(module), _loss_utils().fixed_cross_entropy)
    if not all(home(part).startswith("transformers.") for part in parts):
        return "transformers' loss function has been replaced"
    return None


def _is_causal(function: object) -> bool:
    return function is stock_loss() or is_autotp_loss(function)


def _given(module: nn.Module) -> object:
    """What the user has set `module.loss_function` to."""
    found = getattr(module, LossFunction.slot, None)
    for patch in patches(module)[::-1]:
        found = patch.previous if found == patch.entry else found
    return found


def _chosen(module: nn.Module) -> object:
    """What `module.loss_function` gives without us. Asking for it would log a warning."""
    return _given(module) or _by_type(module)


def _by_type(module: nn.Module) -> Callable[..., Tensor]:
    mapping = _loss_utils().LOSS_MAPPING
    return mapping.get(getattr(module, "loss_type", None), mapping["ForCausalLM"])


def _loss_utils() -> ModuleType:
    from transformers.loss import loss_utils

    return loss_utils


def counted(model: nn.Module, labels: Tensor, shift_labels: Tensor | None = None) -> Tensor:
    """The positions whose logits may count. A model that computes its loss by itself may not shift the labels."""
    shifted = targets(labels, shift_labels) != -100
    if calls_loss_function(type(model).forward) or labels.shape != shifted.shape:
        return shifted
    return shifted | (labels != -100).to(shifted.device)


@cache
def calls_loss_function(forward: Callable[..., object]) -> bool:
    inner = inspect.unwrap(forward)
    return not home(inner).startswith("transformers.") or "loss_function" in inner.__code__.co_names
