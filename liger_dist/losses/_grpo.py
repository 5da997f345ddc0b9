"""GRPO: the clipped policy gradient, with advantages that the caller takes from each group's rewards."""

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
) -> Result:
    """Each token costs `-min(r·A, clip(r, 1 - epsilon, 1 + epsilon_high)·A) + beta·kl`.

    advantages: one a sequence, or one a token. `r` is the ratio to `old`, the policy that sampled (by default this
    one): each token's own, or with ratio="sequence" their geometric mean. `kl` is `exp(d) - d - 1`, where
    `d = reference - logprobs`; `weighted_kl` multiplies it by the token's ratio.
    divide_by: "sequence" averages within each sequence and then over them; "token" averages over the batch's tokens;
    a number divides their sum.
    """
    check_choice("ratio", ratio, "token", "sequence")
    epsilon_high = epsilon if epsilon_high is None else epsilon_high
    for name, value in (("beta", beta), ("epsilon", epsilon), ("epsilon_high", epsilon_high)):
        check_range(name, value)
    if beta and reference is None:
        raise ValueError(f"beta={beta} weighs the KL to a reference model; pass its log-probabilities as `reference`")
    logprobs = masked(logprobs, mask)
    if advantages.shape not in (mask.shape[:1], (len(mask), 1), mask.shape):
        raise ValueError(f"advantages must be ({len(mask)},) or {tuple(mask.shape)}, not {tuple(advantages.shape)}")
    advantages = torch.where(mask.bool(), advantages[:, None] if advantages.ndim == 1 else advantages, 0).detach()

    log_ratio = logprobs - (logprobs if old is None else masked(old, mask, "old")).detach()
    r = (log_ratio if ratio == "token" else sequence_means(log_ratio, mask)[:, None]).exp()
    losses = -torch.minimum(r * advantages, r.clamp(1 - epsilon, 1 + epsilon_high) * advantages)
    low, high = (r < 1 - epsilon) & (advantages < 0), (r > 1 + epsilon_high) & (advantages > 0)
    metrics = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
    if reference is not None:
        gap = masked(reference.detach(), mask, "reference") - logprobs
        metrics["kl"] = (gap.expm1() - gap) * (log_ratio.exp() if weighted_kl else 1)
        losses = losses + beta * metrics["kl"] if beta else losses
    metrics = {name: token_mean(value.to(losses.dtype), mask) for name, value in metrics.items()}
    return result(_reduced(losses, mask, divide_by), metrics)


def _reduced(losses: Tensor, mask: Tensor, divide_by: str | float | Tensor) -> Tensor:
    if isinstance(divide_by, str):
        check_choice("divide_by, unless it is a number,", divide_by, "sequence", "token")
        return mean(sequence_means(losses, mask)) if divide_by == "sequence" else token_mean(losses, mask)
    if not isinstance(divide_by, Tensor):
        check_range("divide_by", divide_by)
    divisor = torch.as_tensor(divide_by, dtype=losses.dtype, device=losses.device).reshape(())
    return losses.sum() / torch.where(divisor == 0, 1, divisor)  # a step with no tokens
