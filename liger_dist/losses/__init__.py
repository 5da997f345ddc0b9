"""Preference and RL losses: plain PyTorch over the per-token log-probabilities of `liger_dist.logprobs`.

Each takes (sequences, length) tensors and a mask of the positions that count, and returns `(loss, metrics)`: a scalar,
and a dict of detached scalars for this batch. A batch of pairs holds all the chosen and then all the rejected.
"""

from liger_dist.losses._grpo import grpo
from liger_dist.losses._inputs import label_mask
from liger_dist.losses._kto import kto
from liger_dist.losses._pairs import cpo, dpo, orpo, simpo

__all__ = ["cpo", "dpo", "grpo", "kto", "label_mask", "orpo", "simpo"]
