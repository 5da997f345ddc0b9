"""`liger_dist.logprobs`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist.head.through import next_tokens, through_head
from liger_dist.ops._chunks import Foresight, Loop
from liger_dist.ops._cross_entropy_rows import ENTROPY, LOSS, CrossEntropyRows, RowOptions
from liger_dist.ops._dispatch import plain_numbers
from liger_dist.ops._head import Head
from liger_dist.ops._logits_loss import logits_values
from liger_dist.ops._logprobs import tempered
from liger_dist.ops._tokens import Labels, Tokens
from liger_dist.ops._vocabulary_parallel import split_head_values


@plain_numbers
def logprobs(
    model_or_engine: nn.Module,
    input_ids: Tensor,
    labels: Tensor | None = None,
    *,
    shift_labels: Tensor | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    **model_kwargs: Any,
) -> Any:
    """Differentiable log-probabilities of each next label, through a model that may be sharded, with no logits.

    input_ids, labels: (batch, length), unshifted, as for the model's own loss. In the fp32 result of that shape,
    position t holds `log p(labels[t + 1])`: 0 where that label is -100, and at the last position. The model's own scale
    and softcap apply, and then `temperature`. With `entropy` the result is the pair `(logprobs, entropy)`.
    With `shift_labels` in place of `labels`, position t holds `log p(shift_labels[t])`.
    """
    inputs = {"use_cache": False, **model_kwargs, "input_ids": input_ids}
    values, _ = token_values(
        model_or_engine, inputs, next_tokens(input_ids, labels, shift_labels), temperature, RowOptions(entropy=entropy)
    )
    return (0 - values[LOSS], values[ENTROPY]) if entropy else 0 - values[LOSS]


def token_values(
    model: Any,
    inputs: dict[str, Any],
    shifted: Tensor,
    temperature: float,
    options: RowOptions,
    foresight: Foresight = None,
) -> tuple[Tensor, Any]:
    """What `options` ask for as (values, batch, length), with zeros where `shifted` is -100; and the model's output."""
    targets = Labels(shifted, -100, early=True)
    inverse, _ = tempered(1.0, None, temperature)

    def counted(positions: torch.Size, vocabulary: int, device: torch.device) -> Tokens:
        if positions != shifted.shape:
            raise ValueError(
                f"the model gives logits at {tuple(positions)} positions for {tuple(shifted.shape)} labels"
            )
        return targets.tokens(vocabulary, device)

    def fused(head: Head, transform: dict[str, Any], scratch_mib: float) -> Tensor:
        tokens = counted(head.hidden.shape[:-1], head.classes, head.hidden.device)
        scale, softcap = tempered(transform["scale"], transform["softcap"], temperature)
        rows = CrossEntropyRows(tokens.target, replace(options, scale=scale, softcap=softcap))
        if head.shard is not None:
            return tokens.spread(split_head_values(head, tokens, rows.options, scratch_mib))
        return tokens.spread(Loop(tokens, rows, scratch_mib).per_token(head, foresight))

    def unfused(logits: Tensor) -> Tensor:
        tokens = counted(logits.shape[:-1], logits.shape[-1], logits.device)
        return tokens.spread(logits_values(logits, tokens, replace(options, scale=inverse)))

    return through_head(model, inputs, shifted != -100, fused, unfused)
