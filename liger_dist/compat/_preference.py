"""Liger's chunked preference and RL losses, with the tuples that it returns.

`compiled` allows torch.compile, which our kernels never need. `chunk_size` sets the size of the scratch.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from liger_dist import losses, ops
from liger_dist._internals.tracing import is_traced
from liger_dist._types import Kwargs
from liger_dist.compat._arguments import Fields, one_of, scratch_mib
from liger_dist.compat._policy import Policy
from liger_dist.losses._inputs import token_mean
from liger_dist.losses._pairs import DPO_KINDS, check_dpo

LossAndMetrics = tuple[Tensor, tuple[Tensor, ...]]
_Head = tuple[Any, Any, Tensor | None]  # hidden states, weight, bias


def _warn_if_given(name: str, value: Tensor | float | None, reason: str) -> None:
    """Warn of an argument that other settings leave without effect. Liger ignores it in silence."""
    if value is not None:
        shown = "a tensor" if isinstance(value, Tensor) else value
        warnings.warn(f"{name}={shown} has no effect: {reason}", stacklevel=2)


class _Chunked(Fields):
    chunk_size: int | None
    ignore_index: int
    use_ref_model: bool
    _sequences_a_unit = 2  # of `chunk_size`

    def _logprobs(self, head: _Head, target: Tensor, **options: Any) -> Tensor:
        hidden, weight, bias = head
        logits_each = self._sequences_a_unit * target.shape[-1] * len(weight)
        scratch = scratch_mib(self.chunk_size, logits_each, weight, roomy=True)
        options |= {"bias": bias, "ignore_index": self.ignore_index, "loss_scratch_mib": scratch}
        return ops.linear_logprobs(hidden, weight, target, **options)

    @torch.no_grad()
    def _reference(self, head: _Head, target: Tensor, **options: Any) -> Tensor:
        if not self.use_ref_model:
            for name, value in zip(("ref_input", "ref_weight", "ref_bias"), head, strict=True):
                _warn_if_given(name, value, "set use_ref_model=True")
            return torch.zeros_like(target, dtype=torch.float32)
        if head[0] is None or head[1] is None:
            raise ValueError("use_ref_model=True needs ref_input and ref_weight; pass them, or turn it off")
        return self._logprobs(head, target, **options)

    def _scores(self, logprobs: Tensor, target: Tensor, average: bool) -> Tensor:
        """Return each sequence's log-probability as (sequences, 1), so that the losses see it as one token."""
        lengths = (target != self.ignore_index).sum(1, keepdim=True).clamp(min=1)
        return logprobs.sum(1, keepdim=True) / (lengths if average else 1)


@torch.no_grad()
def _logit_sums(head: _Head) -> Tensor:
    """Return the sum of each sequence's logits. That is linear, so no logit is computed."""
    hidden, weight, bias = head
    sums = (hidden.sum(1, dtype=torch.float32) * weight.sum(0, dtype=torch.float32)).sum(1)
    return sums if bias is None else sums + hidden.shape[1] * bias.sum(dtype=torch.float32)


def _all(scores: Tensor) -> Tensor:
    return torch.ones_like(scores, dtype=torch.bool)


class _Paired(_Chunked):
    beta: float
    compute_nll_loss: bool

    def _policy(
        self, head: _Head, target: Tensor, average: bool, nll_target: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each sequence's score, and the chosen ones' negative log-likelihood."""
        pairs, counted = len(target) // 2, target != self.ignore_index
        both, nll_mask = target, counted[:pairs]
        if nll_target is not None and self.compute_nll_loss:
            nll_mask = nll_target[:pairs] != self.ignore_index
            if is_traced(target) or (nll_mask & counted[:pairs] & (nll_target[:pairs] != target[:pairs])).any():
                # Two tokens at one position take a pass each.
                own = self._logprobs((head[0][:pairs], *head[1:]), nll_target[:pairs])
                return self._scores(self._logprobs(head, target), target, average), -token_mean(own, nll_mask)
            both = torch.cat((torch.where(nll_mask, nll_target[:pairs], target[:pairs]), target[pairs:]))
        logprobs = self._logprobs(head, both)
        nll = -token_mean(logprobs[:pairs], nll_mask) if self.compute_nll_loss else logprobs.new_zeros(())
        return self._scores(logprobs * counted, target, average), nll

    def _outputs(self, head: _Head, scores: Tensor, nll: Tensor, ratios: Tensor) -> tuple[Tensor, ...]:
        means = _logit_sums(head).view(2, -1).mean(1) / (head[0].shape[1] * len(head[1]))
        return *scores.detach().view(2, -1), *means, nll.detach(), *(self.beta * ratios.detach()).view(2, -1)


@dataclass(eq=False)
class LigerFusedLinearDPOLoss(_Paired):
    ignore_index: int = -100
    beta: float = 0.1
    alpha: float = 1.0
    compute_nll_loss: bool = False
    compiled: bool = True
    use_ref_model: bool = True
    average_log_prob: bool = False
    chunk_size: int | None = 1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    discopop_tau: float = 0.05

    def _check(self) -> None:
        kinds = (kind for kind in DPO_KINDS if kind != "ipo")
        one_of("loss_type", self.loss_type, *kinds, remedy='`liger_dist.losses.dpo` also has "ipo"')
        if self.label_smoothing != self._smoothing():
            reason = f"Liger's {self.loss_type!r} loss ignores it, and `liger_dist.losses.dpo` has a smoothed sigmoid"
            _warn_if_given("label_smoothing", self.label_smoothing, reason)
        if self.loss_type == "exo_pair" and not self.label_smoothing > 0:
            raise ValueError("label_smoothing must be > 0 for loss_type='exo_pair', which takes its logarithm")
        if self.loss_type == "robust" and not 0 <= self.label_smoothing < 0.5:
            raise ValueError(
                f"label_smoothing must lie in [0.0, 0.5) for loss_type='robust', not {self.label_smoothing}"
            )
        check_dpo(self.loss_type, self._smoothing(), self.discopop_tau)

    def _smoothing(self) -> float:
        return self.label_smoothing if self.loss_type in ("robust", "exo_pair") else 0.0

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
    ) -> LossAndMetrics:
        head, average = (_input, lin_weight, bias), self.average_log_prob
        reference = self._scores(self._reference((ref_input, ref_weight, ref_bias), target), target, average)
        scores, nll = self._policy(head, target, average)
        options: Kwargs = {"beta": self.beta, "kind": self.loss_type, "discopop_tau": self.discopop_tau}
        loss, _ = losses.dpo(scores, reference, _all(scores), label_smoothing=self._smoothing(), **options)
        return loss + self.alpha * nll, self._outputs(head, scores, nll, scores - reference)


@dataclass(eq=False)
class LigerFusedLinearORPOLoss(_Paired):
    ignore_index: int = -100
    beta: float = 0.1
    compute_nll_loss: bool = True
    compiled: bool = True
    chunk_size: int | None = 1

    def forward(
        self,
        lin_weight: Tensor,
        _input: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        nll_target: Tensor | None = None,
    ) -> LossAndMetrics:
        head = _input, lin_weight, bias
        scores, nll = self._policy(head, target, True, nll_target)
        loss, metrics = losses.orpo(scores, _all(scores), beta=self.beta, nll_weight=0)
        return loss + nll, (
            *self._outputs(head, scores, nll, scores),
            metrics["log_odds_ratio"],
            metrics["log_odds_chosen"],
        )


class _ReferenceFree(_Paired):
    alpha: float
    label_smoothing: float
    average_log_prob: bool
    gamma: float

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> LossAndMetrics:
        head = _input, lin_weight, bias
        scores, nll = self._policy(head, target, self.average_log_prob)
        loss, _ = losses.simpo(scores, _all(scores), beta=self.beta, gamma=self.gamma)
        if self.label_smoothing:  # of any size: -log σ(-m) is -log σ(m) + m
            loss = loss + self.label_smoothing * (self.beta * torch.sub(*scores.view(2, -1)) - self.gamma).mean()
        return loss + self.alpha * nll, self._outputs(head, scores, nll, scores)


@dataclass(eq=False)
class LigerFusedLinearCPOLoss(_ReferenceFree):
    ignore_index: int = -100
    beta: float = 0.1
    alpha: float = 1.0
    label_smoothing: float = 0.0
    compute_nll_loss: bool = True
    compiled: bool = True
    average_log_prob: bool = False
    chunk_size: int | None = 1

    gamma = 0.0


@dataclass(eq=False)
class LigerFusedLinearSimPOLoss(_ReferenceFree):
    ignore_index: int = -100
    beta: float = 0.1
    alpha: float = 1.0
    label_smoothing: float = 0.0
    compute_nll_loss: bool = True
    compiled: bool = True
    gamma: float = 0.5
    chunk_size: int | None = 1

    average_log_prob = True


@dataclass(eq=False)
class LigerFusedLinearKTOLoss(_Chunked):
    ignore_index: int = -100
    beta: float = 0.1
    compiled: bool = True
    use_ref_model: bool = False
    average_log_prob: bool = False
    chunk_size: int | None = 1

    _sequences_a_unit = 1

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        preference_labels: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | None = None,
    ) -> LossAndMetrics:
        if preference_labels is None:
            raise ValueError("KTO needs preference_labels: one bool a sequence, true where it is desirable")
        head, average = (_input, lin_weight, bias), self.average_log_prob
        reference = self._scores(self._reference((ref_input, ref_weight, ref_bias), target), target, average)
        scores = self._scores(self._logprobs(head, target), target, average)
        # Added to the reference, since Liger takes a negative `kl` as it is and `losses.kto` would not.
        point = 0 if kl is None else torch.as_tensor(kl, device=scores.device).reshape(-1, 1)
        loss, _ = losses.kto(scores, reference + point, _all(scores), preference_labels, beta=self.beta)
        each = scores.detach()[:, 0], _logit_sums(head), self.beta * (scores.detach() - reference)[:, 0]
        return loss, tuple((values * side).sum() for values in each for side in (preference_labels, ~preference_labels))


@dataclass(eq=False)
class LigerFusedLinearGRPOLoss(_Chunked, Policy):
    beta: float = 0.04
    compiled: bool = True
    use_ref_model: bool = True
    chunk_size: int | None = 1
    epsilon_low: float = 0.2
    epsilon_high: float = 0.2
    loss_type: str = "dapo"
    max_completion_length: int | None = None
    importance_sampling_level: str = "token"
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    temperature: float = 1.0
    delta: float | None = None
    use_bias_correction_kl: bool = False
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0

    ignore_index = -100
    _sequences_a_unit = 1

    def _check(self) -> None:
        self.check_policy()

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        selected_token_ids: Tensor,
        attention_mask: Tensor,
        advantages: Tensor,
        bias: Tensor | None = None,
        ref_per_token_logps: Tensor | None = None,
        old_per_token_logps: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        vllm_is_ratio: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
    ) -> LossAndMetrics:
        objective, mask, reference = self.objective(), attention_mask.bool(), ref_per_token_logps
        if self.loss_type == "dr_grpo" and not self.max_completion_length:
            raise ValueError('loss_type="dr_grpo" divides by max_completion_length; pass it')
        target = selected_token_ids.masked_fill(~mask, self.ignore_index)
        if reference is None:
            head = ref_input, ref_weight, ref_bias
            reference = self._reference(head, target, temperature=self.temperature) if self.beta else None
        elif not self.use_ref_model:
            _warn_if_given("ref_per_token_logps", reference, "set use_ref_model=True")
        elif ref_input is not None:
            _warn_if_given("ref_input", ref_input, "there are two references. Using ref_per_token_logps; drop one")
        logprobs = self._logprobs((_input, lin_weight, bias), target, temperature=self.temperature)
        others = old_per_token_logps, reference if self.use_ref_model else None, vllm_is_ratio
        costs, *per_token = self.costs(objective, logprobs, advantages, mask, *others)
        metrics = tuple(token_mean(it.detach(), mask) for it in per_token if it is not None)
        return self.reduced(costs, mask, num_items_in_batch), metrics
