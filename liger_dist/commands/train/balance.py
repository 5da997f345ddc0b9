"""A router's balancing loss over a whole step, however ranks and forwards divide it.

The loss is `experts * sum(f * p)`, where f is how often each expert is chosen and p its mean probability, over all
tokens of all layers. A model computes it for one forward. Only p has a gradient, and p is a sum over tokens. So once f
of the whole step is known, each forward has its exact term.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import ModelOutput

from liger_dist.commands.train.data.batches import MicroBatch


def has_router_loss(config: PreTrainedConfig) -> bool:
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


class Balance:
    def __init__(self, weight: float, choices: int) -> None:
        self._weight, self._choices = weight, choices
        self._sums: Tensor | int = 0  # how often each expert is chosen, then the tokens times the layers, and the share
        self._reduced = False

    @classmethod
    def of(cls, config: PreTrainedConfig, output: ModelOutput) -> "Balance | None":
        """A `Balance`, or None unless its formula gives the model's own `output` for a batch with no mask."""
        text = config.get_text_config()
        weights = [it for key, it in vars(text).items() if key.endswith("aux_loss_coef")]
        choices, logits = getattr(text, "num_experts_per_tok", None), output.get("router_logits")
        if len(weights) != 1 or not choices or not logits or not isinstance(output.get("aux_loss"), Tensor):
            return None
        balance, real = cls(weights[0], choices), torch.ones(len(logits[0]), device=logits[0].device)
        if any(each.shape != logits[0].shape or each.ndim != 2 for each in logits):
            return None
        counts = balance._counts(logits, real, 1)
        ours = _term(logits, real, counts)
        return balance if torch.allclose(ours, output["aux_loss"].float(), rtol=1e-3, equal_nan=True) else None

    def begin(self, later: Sequence[MicroBatch], forward: Callable[[MicroBatch], ModelOutput]) -> None:
        """Call this before a step's first forward. It counts the router's choices in the `later` batches."""
        self._sums, self._reduced = 0, False
        with torch.no_grad():
            for batch in later:
                self._sums += self._counts(forward(batch)["router_logits"], _weights(batch), batch.token_share)

    def loss(self, batch: MicroBatch, output: ModelOutput) -> Tensor:
        """This forward's term of the step's loss, with the step's balancing loss in place of the model's own."""
        logits, real = output["router_logits"], _weights(batch)
        if not self._reduced:
            self._sums, self._reduced = self._sums + self._counts(logits, real, batch.token_share), True
            dist.all_reduce(self._sums)
        assert isinstance(self._sums, Tensor)
        entropy = output["loss"] - self._weight * output["aux_loss"]
        # Held-out data is evaluated a batch at a time, and each batch has its share of the mean.
        return entropy * batch.token_share + self._weight * self._sums[-1].float() * _term(logits, real, self._sums)

    @torch.no_grad()
    def _counts(self, logits: Sequence[Tensor], real: Tensor, share: float) -> Tensor:
        counts = torch.zeros(logits[0].shape[-1] + 2, dtype=torch.float64, device=real.device)
        each_choice = real.double().repeat_interleave(self._choices)
        for layer in logits:
            counts.index_add_(0, layer.softmax(-1).topk(self._choices).indices.flatten(), each_choice)
        counts[-2], counts[-1] = real.sum() * len(logits), share
        return counts


def _weights(batch: MicroBatch) -> Tensor:
    """1 for each token that counts. Padding does not, nor does a batch that only keeps a rank in step."""
    return batch.real().flatten().float() * bool(batch.row_share)


def _term(logits: Sequence[Tensor], real: Tensor, counts: Tensor) -> Tensor:
    chosen, rows = counts[:-2], counts[-2]
    probabilities = torch.stack([(layer.softmax(-1).float() * real[:, None]).sum(0) for layer in logits]).sum(0)
    return len(chosen) * ((chosen / rows**2).float() * probabilities).sum()
