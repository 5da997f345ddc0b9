"""Policy gradients of `liger_kernel.transformers`: score centring, and GRPO on logits that exist."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist import ops
from liger_dist._internals.tracing import is_traced, outside_compiler
from liger_dist.compat._arguments import Fields, scratch_mib
from liger_dist.compat._policy import Policy, all_tokens, ranks
from liger_dist.config import plain
from liger_dist.losses._grpo import by_token
from liger_dist.losses._inputs import token_mean
from liger_dist.ops._chunks import Loop
from liger_dist.ops._cross_entropy_rows import RowOptions
from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._head import Head
from liger_dist.ops._layer import fusable
from liger_dist.ops._logits_loss import logits_loss
from liger_dist.ops._logprobs import tempered
from liger_dist.ops._rare.clipped_policy import ClippedCosts
from liger_dist.ops._rare.score_centering import ISCorrection, ScoreCenteringRows
from liger_dist.ops._tokens import Labels


@dataclass(eq=False)
class LigerFusedLinearScoreCenteringLoss(Fields):
    score_center: bool = True
    correction: ISCorrection | None = None
    temperature: float = 1.0
    eps: float = 1e-6
    chunk_size: int | None = None

    def _check(self) -> None:
        if self.correction is not None:
            self.correction.check()

    @outside_compiler
    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        sampler_token_logps: Tensor,
        sampler_topk_ids: Tensor,
        sampler_topk_logps: Tensor,
        bias: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        mask, dtype = attention_mask.bool(), math_dtype(_input)
        shapes = [
            tuple(it.shape) for it in (selected_token_ids, sampler_token_logps, sampler_topk_ids, sampler_topk_logps)
        ]
        if not mask.shape == shapes[0] == shapes[1] == shapes[2][:-1] or shapes[2] != shapes[3]:
            raise ValueError(
                f"the ids and log-probabilities must be {tuple(mask.shape)}, and the top-k (..., k): {shapes}"
            )
        head = Head.checked(_input, _whole(lin_weight), _whole(bias), mask.shape)
        tokens = Labels(selected_token_ids.masked_fill(~mask, -100), -100).tokens(head.vocabulary, _input.device)

        def joined(token: Tensor, top: Tensor) -> Tensor:
            return tokens.rows(torch.cat((token[..., None], top), -1).detach().flatten(0, -2))

        ids, advantages = joined(selected_token_ids, sampler_topk_ids).long(), by_token("advantages", advantages, mask)

        vocabulary = head.vocabulary  # `sampled` lives until backward, and must not hold the head

        def sampled() -> tuple[Tensor, ...]:
            logprobs, own = joined(sampler_token_logps, sampler_topk_logps), tokens.pick(advantages.expand(mask.shape))
            if not is_traced(ids) and ((ids < 0) | (ids >= vocabulary)).any():
                remedy = "pad with a valid id and -inf"
                raise ValueError(f"sampler_topk_ids lie outside the vocabulary of {vocabulary}; {remedy}")
            return ids, logprobs.to(dtype), own.to(dtype, copy=True)

        options = self.score_center, self.correction, tempered(1.0, None, self.temperature)[0], self.eps
        rows = ScoreCenteringRows(cache(sampled), *options)
        weights = (
            (ranks() / all_tokens(mask, num_items_in_batch).to(dtype).clamp(min=1)).reshape(()).expand(len(tokens))
        )
        # Liger's own chunks are about as large as the hidden states, and have at least 1024 tokens.
        chunk = self.chunk_size or max(len(tokens) * head.weight.shape[1] // head.vocabulary, 1024)
        loop = Loop(tokens, rows, scratch_mib(chunk, head.bytes_a_row() // head.weight.itemsize, head.weight))
        loss, values = loop.summed(head, weights)
        return loss, dict(zip(("entropy", "kl_head", "frac_masked"), values[1:].sum(1) / tokens.divisor(), strict=True))


def _whole(parameter: Any) -> Any:
    """A parameter that FSDP2 has sharded is gathered, and its gradient averaged over the ranks."""
    if not hasattr(parameter, "placements"):
        return parameter
    from torch.distributed.tensor import Partial

    return parameter.full_tensor(grad_placements=[Partial("avg")] * parameter.device_mesh.ndim)


def negative_logprobs(logits: Tensor, ids: Tensor, temperature: float) -> Tensor:
    """The logits have one position more than the ids, and so has the result, since dropping it would need a copy."""
    target, scale = F.pad(ids, (0, 1), value=-100), tempered(1.0, None, temperature)[0]
    if logits.numel() and fusable(logits):
        return logits_loss(logits, target, -100, "none", RowOptions(scale=plain(scale)), in_place=False)[0]
    return ops.cross_entropy(logits.flatten(0, 1), target.flatten(), reduction="none", scale=scale).view(target.shape)


def triton_grpo_loss(
    logits: Tensor,
    old_logp: Tensor | None,
    ref_logp: Tensor | None,
    completion_ids: Tensor,
    advantages: Tensor,
    completion_mask: Tensor | None = None,
    temperature: float = 0.9,
    beta: float = 0.04,
    eps_low: float = 0.2,
    eps_high: float = 0.4,
    inplace: bool = True,
    loss_type: str = "dapo",
    max_completion_length: int | None = None,
    importance_sampling_level: str = "token",
    reduce: bool = False,
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    vllm_is_ratio: Tensor | None = None,
    delta: float | None = None,
    use_bias_correction_kl: bool = False,
    num_items_in_batch: Tensor | float | None = None,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
) -> tuple[Any, ...]:
    """Each token's loss, KL and clipping, or with `reduce` the loss and a list of the other two's means.

    logits: (batch, length + 1, vocabulary); the last position predicts nothing. Whatever `inplace` says, backward
    reuses their memory only if nobody else holds it.
    """
    settings = {name: value for name, value in locals().items() if name in Policy.__annotations__}
    policy = Policy()
    vars(policy).update(settings, epsilon_low=eps_low, epsilon_high=eps_high)
    policy.check_policy()
    objective = policy.objective()
    if beta and ref_logp is None:
        raise ValueError(f"beta={beta} weighs the KL to a reference model; pass ref_logp, or beta=0")
    ids = completion_ids if completion_mask is None else completion_ids.masked_fill(completion_mask == 0, -100)
    if logits.ndim != 3 or logits.shape[:2] != (len(ids), ids.shape[1] + 1):
        raise ValueError(f"logits {tuple(logits.shape)} must have one position more than the ids {tuple(ids.shape)}")
    nll = negative_logprobs(logits, ids, temperature)
    others = (old_logp, ref_logp if beta else None, completion_mask)

    def by_formula(nll: Tensor, advantages: Tensor, *others: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor]:
        old, reference, mask = others
        return policy.costs(objective, -nll[:, :-1], advantages, _counted(mask, nll), old, reference, vllm_is_ratio)

    usual = objective.kind == "clip" and objective.ratio == "token" and vllm_is_ratio is None and fusable(nll)
    if usual and all(it is None or (it.shape, it.device) == (ids.shape, nll.device) for it in others):
        bounds = 1 - eps_low, 1 + eps_high, delta or math.inf, beta
        advantages = by_token("advantages", advantages, ids).to(nll.device).expand(ids.shape)
        costs, values = ClippedCosts.apply(
            nll, advantages, others, lambda *it: by_formula(*it)[0], bounds, bool(use_bias_correction_kl)
        )
        if not reduce:
            return costs, values[1] if beta else None, values[2]
        totals = values.sum((1, 2))
        metrics = list((totals[1 if beta else 2 : 3] / totals[3].clamp(min=1)).unbind())
        return policy.reduced(costs, values[3], num_items_in_batch), metrics
    mask, (costs, kl, clipped) = _counted(completion_mask, nll), by_formula(nll, advantages, *others)
    kl = None if kl is None else kl.detach()
    if not reduce:
        return costs, kl, clipped
    metrics = [token_mean(it, mask) for it in (kl, clipped) if it is not None]
    return policy.reduced(costs, mask, num_items_in_batch), metrics


def _counted(mask: Tensor | None, nll: Tensor) -> Tensor:
    return torch.ones_like(nll[:, :-1], dtype=torch.bool) if mask is None else mask.bool()
