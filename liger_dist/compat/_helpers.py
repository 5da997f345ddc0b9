"""The few of Liger's internals that verl, Axolotl and ms-swift import. Only the stand-in serves them."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from liger_dist.compat.transformers import functional
from liger_dist.compat.transformers._policy_losses import negative_logprobs
from liger_dist.head.causal_loss import targets
from liger_dist.ops._cross_entropy import divided

PEFT_AVAILABLE = find_spec("peft") is not None
_LOSS_OPTIONS = frozenset(signature(functional.liger_fused_linear_cross_entropy).parameters)


def is_npu_available() -> bool:
    return hasattr(torch, "npu") and torch.npu.is_available()


def LigerForCausalLMLoss(
    hidden_states: Tensor,
    lm_head_weight: Tensor,
    labels: Tensor,
    hidden_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    final_logit_softcapping: float | None = None,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    **kwargs: Any,
) -> Tensor | functional.CrossEntropyOutput:
    """transformers' causal loss, from the head's input. `kwargs` are the model's, of which few concern the loss."""
    result = functional.liger_fused_linear_cross_entropy(
        hidden_states.reshape(-1, hidden_size),
        lm_head_weight,
        targets(labels, shift_labels, ignore_index).flatten().to(hidden_states.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        softcap=final_logit_softcapping,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        **{name: value for name, value in kwargs.items() if name in _LOSS_OPTIONS},
    )
    loss = divided(result if isinstance(result, Tensor) else result.loss, num_items_in_batch)
    has_more = return_token_accuracy or return_predicted_tokens
    return replace(result, loss=loss, z_loss=None) if has_more else loss  # type: ignore[type-var]


@torch.no_grad()
def fused_selective_log_softmax(
    logits: Tensor, input_ids: Tensor, temperature: float = 0.9, mask: Tensor | None = None
) -> Tensor:
    """Of the last `length` ids, from logits of (batch, length + 1, vocabulary). It is 0 where they are masked."""
    length = logits.shape[1] - 1
    ids = input_ids[:, -length:] if mask is None else input_ids[:, -length:].masked_fill(mask[:, -length:] == 0, -100)
    return -negative_logprobs(logits, ids, temperature)[:, :-1].float()


@dataclass(frozen=True)
class FusedLinearCrossEntropyConfig:
    max_tokens: int
    hidden_size: int
    local_vocab_size: int
    group: str | None = None
    tiles_per_reduce: int = 1


def configure(**resources: object) -> bool:
    """Liger reserves workspace for a package apart, and gives False without that. Our ops need none."""
    return False
