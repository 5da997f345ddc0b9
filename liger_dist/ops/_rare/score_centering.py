"""A policy gradient with score centring, as a loss for the chunk loop.

Tokens that another policy q has sampled have a score, `∇ log p`, whose mean is not zero. That mean is subtracted. It
is exact over the sampler's most likely tokens, the head, and takes q's tail to be a multiple of p's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from liger_dist.ops._chunks import Chunk, RowLoss, by_formula
from liger_dist.ops._dispatch import kernels, on_triton

_DUAL_CLIP = 3.0  # PPO's bound on the ratio where the advantage is negative
_MOST_IDS = 4096  # of a token, for the kernel, which compares all pairs


class ISCorrection(NamedTuple):
    """The weight of a token whose ratio is `r = p / q`: r between `low` and `high`.

    outside: beyond them it is 0 ("drop") or the nearer bound ("clamp").
    sign: with "ppo", `high` binds only for advantages of 0 or more; for the others `low` does, and a ratio of 3.
    """

    low: float = 0.0
    high: float = math.inf
    outside: str = "drop"
    sign: str = "both"

    def check(self) -> "ISCorrection":
        if self.outside not in ("clamp", "drop") or self.sign not in ("both", "ppo"):
            raise ValueError(f'outside must be "clamp" or "drop", and sign "both" or "ppo", not as in {self}')
        if not 0 <= self.low <= self.high or not self.high:
            raise ValueError(f"the bounds must have 0 <= low <= high and a positive high, not as in {self}")
        return self


def _log_weighted(correction: ISCorrection | None, log_p: Tensor, log_q: Tensor, positive: Tensor) -> Tensor:
    """`log(q · weight(p / q))`, with no division: q may be 0."""
    if correction is None:
        return log_q
    low = log_q + (math.log(correction.low) if correction.low else -math.inf)
    high = log_q + math.log(correction.high) if correction.high < math.inf else torch.full_like(log_q, math.inf)
    within = (log_p >= low) & (log_p <= high)
    if correction.sign == "ppo":
        within = torch.where(positive, log_p <= high, (log_p >= low) & (log_p <= log_q + math.log(_DUAL_CLIP)))
    return log_p.where(within, log_p.clamp(low, high) if correction.outside == "clamp" else -math.inf)


@dataclass
class ScoreCenteringRows(RowLoss):
    """The loss; then the entropy, KL(q ‖ p) over the head and the tail as a whole, and 1 for a dropped token."""

    # Gives (tokens, 1 + k) ids, of the sampled token and then the head; the sampler's log-probabilities of those; and
    # the advantages. It is first called when a GEMM is under way, which hides the host's time for it.
    sampled: Callable[[], tuple[Tensor, ...]]
    centre: bool
    correction: ISCorrection | None
    scale: float
    eps: float

    values = 4

    def __call__(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        logits = chunk.head.logits(chunk.hidden, chunk.scratch())
        ids, sampler, advantages = (it[chunk.span] for it in self.sampled())

        def formula(block: Tensor, rows: slice) -> Tensor:
            return self._formula(block, ids[rows], sampler[rows], advantages[rows])

        if not on_triton(logits) or ids.shape[1] > _MOST_IDS:
            return by_formula(formula, logits, chunk.seeds, logits)
        lse, entropy = kernels("rare.row_losses").softmax_statistics(logits, self.scale)
        low, high, outside, sign = self.correction or ISCorrection()
        bounds = math.log(low) if low else -math.inf, math.log(high), math.log(_DUAL_CLIP)
        rows, form = (ids, sampler, advantages, lse, entropy, chunk.seeds), f"{sign} {outside}" * bool(self.correction)
        values, at_ids = kernels("rare.score_centering").centre(
            logits, rows, self.scale, self.eps, *bounds, centred=bool(self.centre), form=form
        )
        if chunk.seeds is not None:  # the gradient is `sum(slopes * (one_hot(ids) - p))`
            kernels("rare.row_losses").scaled_softmax(logits, lse, values[5], self.scale)
            logits.scatter_(1, ids, at_ids)
        return values[:4], values[4]

    def formula(self, logits: Tensor) -> Tensor:
        return self._formula(logits, *self.sampled())

    def _formula(self, logits: Tensor, ids: Tensor, sampler: Tensor, advantages: Tensor) -> Tensor:
        logprobs, advantages = (logits * self.scale).log_softmax(1), advantages[:, None]
        logprobs, entropy = logprobs.gather(1, ids), torch.special.entr(logprobs.detach().exp()).sum(1)
        own, positive, zeros = logprobs.detach(), advantages >= 0, torch.zeros_like(advantages)
        log_ratio = (own[:, :1] - sampler[:, :1]).clamp(-20, 20)
        weight = _log_weighted(self.correction, log_ratio, zeros, positive).exp()
        log_p, log_q = own[:, 1:], sampler[:, 1:]
        p, q = log_p.exp(), log_q.exp()
        tail = 1 - q.sum(1, keepdim=True)
        tails = tail.clamp(min=0) / (1 - p.sum(1, keepdim=True)).clamp(min=self.eps)
        kl = (q * (log_q - log_p).where(q != 0, 0)).sum(1) + (tail * tails.clamp(min=1e-9).log())[:, 0]
        share, excess = zeros, torch.zeros_like(p)
        if self.centre:  # `share * p` has a mean score of zero, so only the head's excess over it counts
            share = _log_weighted(self.correction, zeros, tails.log(), positive).exp()
            excess = _log_weighted(self.correction, log_p, log_q, positive).exp() - share * p
        slopes = advantages * torch.cat((-weight, excess), 1)
        loss = (slopes * logprobs.where(slopes != 0, 0)).sum(1) - (advantages * share)[:, 0] * entropy
        return torch.stack((loss, entropy, kl, weight[:, 0] == 0))
