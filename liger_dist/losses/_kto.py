"""KTO: answers that are good or bad, with no pairs."""

import torch
from torch import Tensor

from liger_dist.losses._inputs import Result, check_range, masked, mean, result, token_mean
from liger_dist.ops._dispatch import plain_numbers


@plain_numbers
def kto(
    logprobs: Tensor,
    reference: Tensor,
    mask: Tensor,
    desirable: Tensor,
    *,
    kl: Tensor | float = 0.0,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> Result:
    """The mean of `weight·σ(∓beta·(r - kl))`, with `r` an answer's log-ratio to the reference model.

    desirable: one bool a sequence; those take the minus. `kl` is the reference point: the mean log-ratio of answers
    paired with other rows' prompts, over all ranks. It gets no gradient, and counts as 0 where it is negative.
    """
    check_range("beta", beta, positive=True)
    logprobs = masked(logprobs, mask)
    ratios = (logprobs - masked(reference.detach(), mask, "reference")).sum(1)
    if desirable.shape != ratios.shape or desirable.dtype != torch.bool:
        found = f"{desirable.dtype} {tuple(desirable.shape)}"
        raise ValueError(f"desirable must be one bool for each of the {len(ratios)} sequences, not {found}")
    point = torch.as_tensor(kl, dtype=ratios.dtype, device=ratios.device).detach().mean().clamp(min=0)
    gain = beta * (ratios - point)
    losses = torch.where(desirable, desirable_weight * torch.sigmoid(-gain), undesirable_weight * torch.sigmoid(gain))
    metrics = {"kl": point}
    for name, side in (("chosen", desirable), ("rejected", ~desirable)):
        metrics[f"rewards/{name}"] = token_mean(beta * ratios, side)
        metrics[f"logps/{name}"] = token_mean(logprobs.sum(1), side)
    return result(mean(losses), metrics | {"rewards/margins": metrics["rewards/chosen"] - metrics["rewards/rejected"]})
