"""The few of Liger's internals that verl, Axolotl and ms-swift import. Only the stand-in serves them."""

import os
from dataclasses import dataclass, replace
from importlib.util import find_spec
from inspect import signature
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from liger_dist.compat._losses import all_outputs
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


def fused_linear_cross_entropy_forward(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    ce_weight: Tensor | None = None,
    bias: Tensor | None = None,
    *settings: Any,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    """The four results of the fused loss, and then the gradients of its sum for the input, the weight and the bias.

    The other arguments are those of `liger_fused_linear_cross_entropy`, from `ignore_index` on. As in Liger, nothing
    gets a gradient if the input needs none, and zeros then stand for the input's.
    """
    needs_grad = _input.requires_grad
    x = _input.detach().requires_grad_(needs_grad)
    w = weight.detach().requires_grad_(needs_grad and weight.requires_grad)
    b = None if bias is None else bias.detach().requires_grad_(needs_grad)
    with torch.enable_grad():
        result = functional.liger_fused_linear_cross_entropy(x, w, target, b, ce_weight, *settings, **options)
        loss, *others = all_outputs(result)
        if needs_grad:
            loss.sum().backward()
    grad_input = x.grad if needs_grad else torch.zeros_like(_input)
    return loss.detach(), *others, grad_input, w.grad, None if b is None else b.grad


def fused_linear_cross_entropy_backward(
    grad_output: Tensor, grad_input: Tensor, grad_weight: Tensor | None, grad_bias: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Multiply the gradients that the forward has returned by the scalar `grad_output`, in place."""
    return tuple(it if it is None else it.mul_(grad_output) for it in (grad_input, grad_weight, grad_bias))


class LigerFusedLinearDistillationBase(torch.autograd.Function):
    """The base of Axolotl's distillation loss, which writes its own forward and backward and inherits nothing."""

    @staticmethod
    def forward(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "liger-dist stands in for Liger, and has no chunk loop in LigerFusedLinearDistillationBase; "
            "use `liger_dist.ops.linear_distillation`, or run `pip install liger-kernel`"
        )

    backward = forward


@dataclass(frozen=True)
class FusedLinearCrossEntropyConfig:
    max_tokens: int
    hidden_size: int
    local_vocab_size: int
    group: str | None = None
    tiles_per_reduce: int = 1


def configure(**resources: object) -> bool:
    """Liger reserves workspace for an optional package, and returns False without it. Our ops need none."""
    return False


def __getattr__(name: str) -> dict[str, SimpleNamespace]:
    """`IMPL_REGISTRY`, in which Axolotl checks that the chosen back end is loaded. Our ops serve whichever it is."""
    if name != "IMPL_REGISTRY":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    chosen = os.environ.get("LIGER_KERNEL_IMPL", "").strip().lower()
    return {chosen: SimpleNamespace(name=chosen, module_path="liger_kernel.ops")} if chosen else {}
