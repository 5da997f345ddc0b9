"""`liger_dist.logprobs`."""

from typing import Any

import torch
from torch import Tensor, nn

from liger_dist.head.through import next_tokens, through_head
from liger_dist.ops._cross_entropy import logits_values
from liger_dist.ops._cross_entropy_rows import RowOptions
from liger_dist.ops._dispatch import plain_numbers
from liger_dist.ops._head import Head
from liger_dist.ops._logprobs import head_logprobs, spread_logprobs, tempered
from liger_dist.ops._tokens import Labels


@plain_numbers
def logprobs(
    model_or_engine: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    entropy: bool = False,
    **model_kwargs: Any,
) -> Any:
    """Differentiable log-probabilities of each next label, through a model that may be sharded, with no logits.

    input_ids, labels: (batch, length), unshifted, as for the model's own loss. In the fp32 result of that shape,
    position t holds `log p(labels[t + 1])`: 0 where that label is -100, and at the last position. The model's own scale
    and softcap apply, and then `temperature`. With `entropy` the result is the pair `(logprobs, entropy)`.
    """
    shifted = next_tokens(input_ids, labels)
    targets = Labels(shifted, -100, early=True)
    inverse, _ = tempered(1.0, None, temperature)

    def check(positions: torch.Size) -> None:
        if positions != labels.shape:
            raise ValueError(f"the model gives logits at {tuple(positions)} positions for {tuple(labels.shape)} labels")

    def fused(head: Head, transform: dict[str, Any], scratch_mib: float) -> Tensor:
        check(head.hidden.shape[:-1])
        scale, softcap = tempered(transform["scale"], transform["softcap"], temperature)
        options = RowOptions(scale=scale, softcap=softcap, entropy=entropy)
        return torch.stack(
            head_logprobs(head, targets.tokens(head.vocabulary, head.hidden.device), options, scratch_mib)
        )

    def unfused(logits: Tensor) -> Tensor:
        check(logits.shape[:-1])
        tokens, options = targets.tokens(logits.shape[-1], logits.device), RowOptions(scale=inverse, entropy=entropy)
        return torch.stack(spread_logprobs(logits_values(logits, tokens, options), tokens, options))

    inputs = {"use_cache": False, **model_kwargs, "input_ids": input_ids}
    result = through_head(model_or_engine, inputs, shifted != -100, fused, unfused)
    return (result[0], result[1]) if entropy else result[0]
