"""Liger's `LigerFusedLinearScaledCrossEntropyFunction`, which verl calls for its log-probabilities."""

import torch
from torch import Tensor

from liger_dist._internals.tracing import outside_compiler
from liger_dist.compat._arguments import summing
from liger_dist.config import Config, plain
from liger_dist.ops._chunks import Loop
from liger_dist.ops._cross_entropy_rows import ENTROPY, LOSS, CrossEntropyRows, RowOptions
from liger_dist.ops._dispatch import math_dtype, without_autocast
from liger_dist.ops._head import Head
from liger_dist.ops._logprobs import tempered
from liger_dist.ops._tokens import Labels, Tokens


@outside_compiler
def scaled_cross_entropy(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    temperature: float = 1.0,
    ignore_index: int = -100,
    m_tiles_per_cluster: int = 1,
    return_entropy: bool = False,
    selected_token_ids: Tensor | None = None,
    accum_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Each token's negative log-probability; then its entropy; then the log-probabilities of the selected ids.

    selected_token_ids: (k,), or (tokens, k). All results are 0 for an ignored token.
    """
    head = Head.checked(_input, weight, None, target.shape)
    tokens = Labels(target, ignore_index).tokens(head.vocabulary, _input.device)
    scale, _ = tempered(1.0, None, plain(temperature))
    rows = CrossEntropyRows(tokens.target, RowOptions(scale=scale, entropy=return_entropy))
    values = Loop(tokens, rows, Config().loss_scratch_mib, summing(accum_dtype)).per_token(head)
    results = [tokens.spread(values[it]) for it in (LOSS, ENTROPY)[: 1 + bool(return_entropy)]]
    if selected_token_ids is not None:
        logprobs = scale * _above_target(head, tokens, selected_token_ids) - values[LOSS]
        results.append(tokens.spread(logprobs).movedim(0, -1))
    return tuple(results) if len(results) > 1 else results[0]


def _above_target(head: Head, tokens: Tokens, ids: Tensor) -> Tensor:
    """(k, counted tokens): by how much each selected logit exceeds the target's."""
    if ids.ndim == 0 or ids.shape[:-1] not in ((), tokens.shape) or ids.dtype != torch.int64:
        found = f"{ids.dtype} {tuple(ids.shape)}"
        raise ValueError(f"selected_token_ids must be int64, (k,) or a row for each of {tuple(tokens.shape)}: {found}")
    dtype = math_dtype(head.hidden)

    def rows(ids: Tensor) -> Tensor:
        return torch.nn.functional.embedding(ids, head.weight).to(dtype)

    with without_autocast(head.hidden):
        hidden = tokens.rows(head.hidden.flatten(0, -2)).to(dtype)
        if ids.ndim == 1:
            selected = rows(ids) @ hidden.T
        else:
            selected = torch.einsum("tkw,tw->kt", rows(tokens.rows(ids.flatten(0, -2))), hidden)
        return selected - (rows(tokens.target) * hidden).sum(1)
