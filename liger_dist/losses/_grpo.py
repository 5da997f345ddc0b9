"""GRPO and its variants: policy gradients, with advantages that the caller takes from each group's rewards."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from liger_dist.losses._inputs import (
    Result,
    check_choice,
    check_range,
    masked,
    mean,
    result,
    sequence_means,
    token_mean,
)
from liger_dist.ops._dispatch import plain_numbers

Signed = tuple[float, float]  # for positive advantages, and for negative ones
_LOG_WEIGHTS = math.log(1e-8), 20.0  # the range in which VESPO takes the logarithm of a sequence's weight


@plain_numbers
def grpo(
    logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    old: Tensor | None = None,
    reference: Tensor | None = None,
    beta: float = 0.0,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    ratio: str = "token",
    weighted_kl: bool = False,
    divide_by: str | float | Tensor = "sequence",
    kind: str = "clip",
    delta: float | None = None,
    sampler_ratio: Tensor | None = None,
    sapo_temperature: Signed = (1.0, 1.05),
    vespo_k: Signed = (2.0, 3.0),
    vespo_lambda: Signed = (3.0, 2.0),
) -> Result:
    """Each token costs `-min(min(r, delta)·A, clip(r, 1 - epsilon, 1 + epsilon_high)·A) + beta·kl`.

    advantages: one a sequence, or one a token. `r` is the ratio to `old`, the policy that sampled (by default this
    one): each token's own, or with ratio="sequence" their geometric mean. `kl` is `exp(d) - d - 1`, where
    `d = reference - logprobs`; `weighted_kl` multiplies it by the token's ratio.
    divide_by: "sequence" averages within each sequence and then over them; "token" averages over the batch's tokens;
    a number divides their sum.
    kind: "cispo", "sapo" or "vespo" put another term in place of the clipped one: see docs/losses.md.
    sampler_ratio: the ratio of `old` to the inference engine's probabilities, one a sequence or one a token.
    """
    high = epsilon if epsilon_high is None else epsilon_high
    objective = Objective(kind, ratio, epsilon, high, delta, sapo_temperature, vespo_k, vespo_lambda)
    check_range("beta", beta)
    if beta and reference is None:
        raise ValueError(f"beta={beta} weighs the KL to a reference model; pass its log-probabilities as `reference`")
    logprobs = masked(logprobs, mask)
    advantages = masked_by_token("advantages", advantages, mask, 0)
    if sampler_ratio is not None:
        sampler_ratio = masked_by_token("sampler_ratio", sampler_ratio, mask, 1)

    log_ratio = logprobs - (logprobs if old is None else masked(old, mask, "old")).detach()
    losses, _, low, above = objective.costs(logprobs, log_ratio, advantages, mask, sampler_ratio)
    losses = losses.where(mask.bool(), 0)
    metrics = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": above, "clip_ratio/region_mean": low | above}
    if reference is not None:
        kl = kl_estimate(masked(reference.detach(), mask, "reference"), logprobs)
        metrics["kl"] = kl * log_ratio.exp() if weighted_kl else kl
        losses = losses + beta * metrics["kl"] if beta else losses
    metrics = {name: token_mean(value.to(losses.dtype), mask) for name, value in metrics.items()}
    return result(reduced(losses, mask, divide_by), metrics)


@dataclass(frozen=True)
class Objective:
    """The policy's term of a token's cost."""

    kind: str
    ratio: str
    epsilon: float
    epsilon_high: float
    delta: float | None
    sapo_temperature: Signed
    vespo_k: Signed
    vespo_lambda: Signed

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, "clip", "cispo", "sapo", "vespo")
        check_choice("ratio", self.ratio, "token", "sequence")
        check_range("epsilon", self.epsilon)
        check_range("epsilon_high", self.epsilon_high)
        for name in ("sapo_temperature", "vespo_k", "vespo_lambda"):
            if not isinstance(pair := getattr(self, name), tuple | list) or len(pair) != 2:
                raise TypeError(f"{name} must be two numbers, for positive and for negative advantages, not {pair!r}")
            for value in pair:
                check_range(name, value, positive=name == "sapo_temperature" and self.kind == "sapo")
        if self.delta is not None:
            check_range("delta", self.delta, positive=True)
            if self.kind != "clip":
                raise ValueError(f"delta bounds the clipped objective, and has no meaning with {self.kind!r}; drop it")
        if self.kind == "vespo" and self.ratio == "sequence":
            raise ValueError('"vespo" weighs whole sequences by itself; leave the ratio at "token"')

    def costs(
        self, logprobs: Tensor, log_ratio: Tensor, advantages: Tensor, mask: Tensor, sampler_ratio: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the costs, `r`, and where the lower and the upper bound clip it. All broadcast to the mask's shape."""
        counted = torch.where(mask.bool(), log_ratio, 0)
        r = (log_ratio if self.ratio == "token" else sequence_means(counted, mask)[:, None]).exp()
        low = high = torch.zeros_like(r, dtype=torch.bool)
        if self.kind == "clip":
            low, high = r < 1 - self.epsilon, r > 1 + self.epsilon_high
            bounded = r if self.delta is None else r.clamp(max=self.delta)
            gains = torch.minimum(bounded * advantages, r.clamp(1 - self.epsilon, 1 + self.epsilon_high) * advantages)
        elif self.kind == "cispo":
            high, gains = r > self.epsilon_high, r.detach().clamp(max=self.epsilon_high) * advantages * logprobs
        elif self.kind == "sapo":
            temperature = _by_sign(advantages > 0, self.sapo_temperature, r)
            gains = torch.sigmoid(temperature * (r - 1)) * (4 / temperature) * advantages
        else:
            gains = self._vespo_weights(counted.detach(), advantages, sampler_ratio) * advantages * logprobs
        if sampler_ratio is not None and self.kind != "vespo":
            gains = gains * sampler_ratio
        return -gains, r, low & (advantages < 0), high & (advantages > 0)

    def _vespo_weights(self, log_ratio: Tensor, advantages: Tensor, sampler_ratio: Tensor | None) -> Tensor:
        """`w^k · exp(lambda·(1 - w))`, with `w` the product of a sequence's ratios."""
        log_w = log_ratio.clamp(-20, 20).sum(1, keepdim=True)
        if sampler_ratio is not None:
            log_w = log_w + sampler_ratio.log().clamp(*_LOG_WEIGHTS).sum(1, keepdim=True)
        log_w = log_w.clamp(*_LOG_WEIGHTS)
        k, rate = (_by_sign(advantages >= 0, pair, log_w) for pair in (self.vespo_k, self.vespo_lambda))
        return torch.exp(k * log_w - rate.clamp(min=1e-4) * log_w.expm1())


def _by_sign(positive: Tensor, pair: Signed, like: Tensor) -> Tensor:
    return torch.where(positive, like.new_full((), pair[0]), pair[1])


def by_token(name: str, values: Tensor, mask: Tensor) -> Tensor:
    """Check the shape of `values`, and return them detached. One value for each sequence becomes a column."""
    if values.shape not in (mask.shape[:1], (len(mask), 1), mask.shape):
        raise ValueError(f"{name} must be ({len(mask)},) or {tuple(mask.shape)}, not {tuple(values.shape)}")
    return (values[:, None] if values.ndim == 1 else values).detach()


def masked_by_token(name: str, values: Tensor, mask: Tensor, neutral: int) -> Tensor:
    """`by_token`, with `neutral` for the positions outside the mask, and for a sequence with no token."""
    values, mask = by_token(name, values, mask), mask.bool()
    return values.where(mask if values.shape == mask.shape else mask.any(1, keepdim=True), neutral)


def kl_estimate(reference: Tensor, logprobs: Tensor) -> Tensor:
    """Return `exp(d) - d - 1`, computed in float64: near the reference the difference cancels all of fp32's digits."""
    gap = (reference - logprobs).double()
    return (gap.expm1() - gap).to(logprobs.dtype)


def reduced(losses: Tensor, mask: Tensor, divide_by: str | float | Tensor) -> Tensor:
    """Sum the losses, and divide as `grpo` describes for `divide_by`."""
    if isinstance(divide_by, str):
        check_choice("divide_by, unless it is a number,", divide_by, "sequence", "token")
        return mean(sequence_means(losses, mask)) if divide_by == "sequence" else token_mean(losses, mask)
    if not isinstance(divide_by, Tensor):
        check_range("divide_by", divide_by)
    divisor = torch.as_tensor(divide_by, dtype=losses.dtype, device=losses.device).reshape(())
    return losses.sum() / torch.where(divisor == 0, 1, divisor)  # a step with no tokens
