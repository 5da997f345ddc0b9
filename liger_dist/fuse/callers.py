"""Who reads a trunk's hidden states, where no fused head does: a classifier, or anyone under `"unpad": "always"`."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from liger_dist._types import Kwargs
from liger_dist.head.call import is_task_model, path_to_head
from liger_dist.head.causal_loss import counted
from liger_dist.patches.patch import Patch
from liger_dist.state.guard import Guard


class Caller:
    """What a trunk needs to know of the call round it. `ModelCall` has the same for a fused head."""

    head = keeps_padding = None
    dropped = is_on_trial = may_build_logits = False

    def __init__(self, patch: Patch, arguments: Kwargs) -> None:
        self.patch, self._arguments = patch, arguments
        self.guard: Guard | None = patch.guard()

    def arguments(self) -> Kwargs:
        return self._arguments

    def needed(self) -> Tensor | None:
        """The positions that count, beside the real tokens."""
        raise NotImplementedError

    def wrap_router_logits(self, logits: Sequence[Tensor], wrap: Callable[[Sequence[Tensor]], object]) -> None:
        """They stay as they are."""


class Classifier(Caller):
    """It may read the first position of a row, and the last whose token is no pad, whatever the mask says of those."""

    @property
    def pad_token(self) -> int | None:
        return getattr(self.patch.module.config.get_text_config(), "pad_token_id", None)  # type: ignore[operator,union-attr]

    def needed(self) -> Tensor:
        return self.needed_in(self._arguments)

    def needed_in(self, arguments: Kwargs) -> Tensor:
        mask, ids = arguments["attention_mask"], cast(Any, arguments.get("input_ids"))
        places = torch.arange(mask.shape[1], device=mask.device)
        has_pads = ids is not None and self.pad_token is not None
        last = (places * (ids != self.pad_token).to(mask.device)).amax(1, keepdim=True) if has_pads else places[-1]
        return ((places == 0) | (places == last)).expand(mask.shape)


class Anyone(Caller):
    """The user has agreed to zeros at the padding. A position that predicts a label is still computed."""

    def __init__(self, patch: Patch, arguments: Kwargs, predicts: Tensor | None, shape: Sequence[int]) -> None:
        super().__init__(patch, arguments)
        self._predicts, self._shape = predicts, shape

    def needed(self) -> Tensor:
        return torch.zeros(*self._shape, dtype=torch.bool, device="cpu") if self._predicts is None else self._predicts


def predicting(model: nn.Module, arguments: Kwargs) -> Tensor | None:
    """The positions that predict a label in this call, if it is one of a language model with labels."""
    labels = arguments.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim != 2 or path_to_head(model) is None:
        return None
    return counted(model, labels, arguments.get("shift_labels"))


def is_classifier(model: nn.Module) -> bool:
    return is_task_model(model) and path_to_head(model) is None
