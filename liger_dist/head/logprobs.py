"""`liger_dist.logprobs`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._types import Kwargs
from liger_dist.head.fused import FusedLoss
from liger_dist.head.through import next_tokens, through_head
from liger_dist.ops._chunks import Foresight, FormulaRows, Loop, transformed
from liger_dist.ops._cross_entropy_rows import ENTROPY, LOSS, CrossEntropyRows, RowOptions
from liger_dist.ops._dispatch import math_dtype, plain_numbers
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
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    **model_kwargs: Any,
) -> Any:
    """Differentiable log-probabilities of each next label, through a model that may be sharded, with no logits.

    input_ids, labels: (batch, length), unshifted, as for the model's own loss. In the fp32 result of that shape,
    position t holds `log p(labels[t + 1])`: 0 where that label is -100, and at the last position. The model's own scale
    and softcap apply, and then `temperature`. With `entropy` the result is the pair `(logprobs, entropy)`.
    A tensor gives a temperature for each position of the result, or for each row as (batch, 1).
    With `shift_labels` in place of `labels`, position t holds `log p(shift_labels[t])`.
    """
    inputs = {"use_cache": False, **model_kwargs, "input_ids": input_ids}
    values, _ = token_values(
        model_or_engine, inputs, next_tokens(input_ids, labels, shift_labels), temperature, RowOptions(entropy=entropy)
    )
    return (0 - values[LOSS], values[ENTROPY]) if entropy else 0 - values[LOSS]


def token_values(
    model: nn.Module | FusedLoss,
    inputs: Kwargs,
    shifted: Tensor,
    temperature: float | Tensor,
    options: RowOptions,
    foresight: Foresight = None,
) -> tuple[Tensor, Any]:
    """What `options` ask for as (values, batch, length), with zeros where `shifted` is -100; and the model's output."""
    targets = Labels(shifted, -100, early=True)
    factors = _inverses(temperature, shifted) if isinstance(temperature, Tensor) else None
    shared = 1.0 if isinstance(temperature, Tensor) else temperature
    inverse, _ = tempered(1.0, None, shared)

    def counted(positions: torch.Size, vocabulary: int, device: torch.device) -> Tokens:
        if positions != shifted.shape:
            raise ValueError(
                f"the model gives logits at {tuple(positions)} positions for {tuple(shifted.shape)} labels"
            )
        return targets.tokens(vocabulary, device)

    def fused(head: Head, transform: Kwargs, scratch_mib: float) -> Tensor:
        tokens = counted(head.hidden.shape[:-1], head.classes, head.hidden.device)
        scale, softcap = tempered(transform["scale"], transform["softcap"], shared)
        rows = CrossEntropyRows(tokens.target, replace(options, scale=scale, softcap=softcap))
        if factors is not None and softcap is None and head.bias is None:
            head = head.scaled(factors.to(head.hidden.device))
        elif factors is not None:
            return tokens.spread(_by_formula(head, tokens, rows.options, factors, scratch_mib))
        if head.shard is not None:
            return tokens.spread(split_head_values(head, tokens, rows.options, scratch_mib))
        return tokens.spread(Loop(tokens, rows, scratch_mib).per_token(head, foresight))

    def unfused(logits: Tensor) -> Tensor:
        tokens = counted(logits.shape[:-1], logits.shape[-1], logits.device)
        logits = logits if factors is None else logits * factors.to(logits.device)[..., None]
        return tokens.spread(logits_values(logits, tokens, replace(options, scale=inverse)))

    return through_head(model, inputs, shifted != -100, fused, unfused)


def _inverses(temperature: Tensor, shifted: Tensor) -> Tensor:
    """One for each position. That of a position which does not count may be anything."""
    if temperature.shape not in (shifted.shape, (*shifted.shape[:-1], 1), ()):
        raise ValueError(
            f"temperature must be a number, or have the shape {tuple(shifted.shape)} of input_ids or one value "
            f"for each row as (batch, 1), not {tuple(temperature.shape)}"
        )
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature gets no gradient; detach it")
    temperature = temperature.to(shifted.device, math_dtype(temperature)).where(shifted != -100, 1)
    if not (temperature.isfinite() & (temperature > 0)).all():
        raise ValueError("temperature must be a positive number wherever a label counts")
    return 1 / temperature


def _by_formula(head: Head, tokens: Tokens, options: RowOptions, factors: Tensor, scratch_mib: float) -> Tensor:
    """The kernels have no factor for each token, and behind a bias or a softcap the hidden states cannot take it."""
    if head.shard is not None:
        raise ValueError("a split head with a bias or a softcap takes only one temperature; pass a number")
    factors, bare = tokens.pick(factors.to(head.hidden.device)), replace(options, scale=1.0, softcap=None)

    def values(logits: Tensor, span: slice) -> Tensor:
        logits = transformed(logits, options.scale, options.softcap) * factors[span, None]
        return CrossEntropyRows(tokens.target[span], bare).plain_values(logits)

    return Loop(tokens, FormulaRows(values, CrossEntropyRows(tokens.target, bare).values), scratch_mib).per_token(head)
