"""Liger's eight GRPO loss types, each an objective of `liger_dist.losses` and a way to average it."""

import warnings
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from liger_dist.compat._arguments import one_of
from liger_dist.losses._grpo import Objective, kl_estimate, masked_by_token, reduced
from liger_dist.losses._inputs import check_range, masked, mean
from liger_dist.ops._exchange import exchange

_OWN_OBJECTIVE = "cispo", "sapo", "vespo"


class Policy:
    """A mixin for a class that has the settings of `LigerFusedLinearGRPOLoss`."""

    beta: float
    epsilon_low: float
    epsilon_high: float
    loss_type: str
    max_completion_length: int | None
    importance_sampling_level: str
    sapo_temperature_pos: float
    sapo_temperature_neg: float
    delta: float | None
    use_bias_correction_kl: bool
    vespo_k_pos: float
    vespo_lambda_pos: float
    vespo_k_neg: float
    vespo_lambda_neg: float

    def check_policy(self) -> None:
        one_of("loss_type", self.loss_type, "grpo", "bnpo", "dr_grpo", "dapo", "luspo", *_OWN_OBJECTIVE)
        check_range("beta", self.beta)
        if self.delta is not None:
            check_range("delta", self.delta, positive=True)

    def objective(self) -> Objective:
        own, level = self.loss_type in _OWN_OBJECTIVE, self.importance_sampling_level
        if own and level == "sequence":
            raise ValueError(
                f'Sequence-level importance sampling is not supported with {self.loss_type!r}; use "token"'
            )
        if own and self.delta is not None:
            warnings.warn(f"delta has no effect with loss_type={self.loss_type!r}; drop it", stacklevel=2)
        return Objective(
            kind=self.loss_type if own else "clip",
            ratio=level,
            epsilon=self.epsilon_low,
            epsilon_high=self.epsilon_high,
            delta=None if own else self.delta,
            sapo_temperature=(self.sapo_temperature_pos, self.sapo_temperature_neg),
            vespo_k=(self.vespo_k_pos, self.vespo_k_neg),
            vespo_lambda=(self.vespo_lambda_pos, self.vespo_lambda_neg),
        )

    def costs(
        self, objective: Objective, logprobs: Tensor, advantages: Tensor, mask: Tensor, *others: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """For each token: its cost, its KL, and 1 where a bound holds its ratio. All are 0 outside the mask.

        others: the old policy's log-probabilities, the reference's, and the sampler's ratio. Each may be None.
        """
        old, reference, sampler_ratio = others
        logprobs, advantages = masked(logprobs, mask), masked_by_token("advantages", advantages, mask, 0)
        old, reference = (masked(logprobs if it is None else it, mask).detach() for it in (old, reference))
        if sampler_ratio is not None:
            sampler_ratio = masked_by_token("vllm_is_ratio", sampler_ratio, mask, 1)
        costs, ratio, low, high = objective.costs(logprobs, logprobs - old, advantages, mask, sampler_ratio)
        kl = None
        if self.beta:
            kl = kl_estimate(reference, logprobs) * (ratio if self.use_bias_correction_kl else 1)
            costs = costs + self.beta * kl
        return costs.where(mask, 0), kl, ((low | high) & mask).to(costs.dtype)

    def reduced(self, costs: Tensor, mask: Tensor, num_items_in_batch: Tensor | float | None) -> Tensor:
        if self.loss_type == "luspo":
            return mean(costs.sum(1))
        if self.loss_type in ("dapo", "cispo", "vespo"):
            count, share = all_tokens(mask, num_items_in_batch).to(costs.dtype).clamp(min=1).reshape(()), ranks()
            return costs.sum() / (count if share == 1 else count / share)
        divisors = {"grpo": "sequence", "sapo": "sequence", "bnpo": "token"}
        fixed = len(mask) * (self.max_completion_length or mask.shape[1])
        return reduced(costs, mask, divisors.get(self.loss_type, fixed))


def all_tokens(mask: Tensor, num_items_in_batch: Tensor | float | None) -> Tensor:
    """Count the tokens of all ranks. A loss is divided by one rank's share, since gradients are averaged over ranks."""
    if num_items_in_batch is not None:
        return torch.as_tensor(num_items_in_batch, device=mask.device)
    return mask.sum() if ranks() == 1 else exchange("sum", mask.sum(), cast(dist.ProcessGroup, dist.group.WORLD))


def ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1
