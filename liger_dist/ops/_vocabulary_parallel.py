"""Cross-entropy over a vocabulary that is split among ranks.

Each rank reduces its part of a token's logits to a few statistics. One all-gather exchanges those of all tokens, and
plain PyTorch puts the loss together from them. The weight's gradient needs the whole softmax's normaliser, so backward
computes the logits again: the other way would be a collective for each chunk.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from liger_dist._internals.tracing import has_no_values, is_traced
from liger_dist.ops._chunks import Chunk, Loop, RowLoss, by_formula, transformed
from liger_dist.ops._cross_entropy_rows import RowOptions
from liger_dist.ops._dispatch import kernels, on_triton
from liger_dist.ops._exchange import exchange
from liger_dist.ops._head import Head, Shard
from liger_dist.ops._head_gradients import Summing
from liger_dist.ops._tokens import Tokens

_MASKED = -1e38  # stands for the log-sum-exp of a part that is all -inf


def shard_in(group: Any, size: int, target: Tensor, device: torch.device) -> Shard:
    """Where this rank's `size` classes lie. The ranks compare their labels too, so that all raise or none."""
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that this rank is in, such as `mesh.get_group()`, not {group!r}")
    flat = target.to(device).flatten().long()
    if has_no_values(flat):
        raise TypeError("`group` asks the ranks for their sizes, which an export or fake tensors cannot; leave it out")
    if is_traced():  # there may be a batch of labels, and only single numbers can be read
        sizes, labels = [int(it) for it in exchange("gather", torch.tensor([size], device=device), group)], []
    else:
        checksum = (flat * torch.arange(1, len(flat) + 1, device=device)).sum()
        own = torch.cat((flat.new_tensor([size, len(flat)]), checksum[None]))
        sizes, *labels = exchange("gather", own, group).T.tolist()
    if any(len(set(each)) > 1 for each in labels):
        raise ValueError("the ranks of `group` have different labels; give each all of them, as global class indices")
    if not all(sizes):
        raise ValueError(f"the ranks of `group` hold {sizes} classes; give each at least one")
    return Shard(group, sum(sizes[: group.rank()]), sum(sizes))


class ShardRows(RowLoss):
    """Of this rank's part of the logits: the log-sum-exp, the target's logit or 0, the sum by class weights, and the
    entropy; then, with no gradient: the largest logit, the largest before the target, the sum, and the log of the sum
    of the squared probabilities. Only as many are exchanged as the options need."""

    def __init__(self, target: Tensor, options: RowOptions, shard: Shard, size: int) -> None:
        if options.predict:
            raise ValueError("return_predicted does not work with a vocabulary that is split; use return_accuracy")
        self.target, self.options, self.shard = target - shard.first, options, shard
        self.values = 8 if options.entropy or options.accuracy or options.moments else 2 + bool(options.label_smoothing)
        self.differentiable, self.weights, self._largest = min(self.values, 4), None, 1.0
        if options.class_weight is not None and options.label_smoothing:  # so that no gradient's row overflows fp16
            self._largest = options.class_weight.abs().amax().clamp(min=1e-30)  # type: ignore[assignment]
            self.weights = options.class_weight[shard.first : shard.first + size] / self._largest

    def __call__(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        logits = chunk.head.logits(chunk.hidden, chunk.scratch())
        return self.of_logits(logits, chunk.span, chunk.seeds, logits)

    def of_logits(
        self, logits: Tensor, span: slice, seeds: Tensor | None, grads: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        target, options = self.target[span], self.options
        if not on_triton(logits):
            return by_formula(lambda block, rows: self._formula(block, target[rows]), logits, seeds, grads)
        operands = logits, target, self.weights, seeds, grads, (options.scale, options.softcap)
        forms = {"smooth": options.label_smoothing > 0, "everything": self.values == 8}
        result = kernels("vocabulary_shard").statistics(*operands, **forms)
        return result[: self.values], result[8]

    def formula(self, logits: Tensor) -> Tensor:
        return self._formula(logits, self.target)

    def _formula(self, logits: Tensor, target: Tensor) -> Tensor:
        y, last = transformed(logits, self.options.scale, self.options.softcap), logits.shape[1] - 1
        picked = y.gather(1, target.clamp(0, last)[:, None])[:, 0].where((target >= 0) & (target <= last), 0)
        finite = y.clamp(min=_MASKED)
        weighted = (y if self.weights is None else y * self.weights).sum(1) if self.options.label_smoothing else None
        rows = [finite.logsumexp(1), picked, torch.zeros_like(picked) if weighted is None else weighted]
        if self.values == 8:
            logprobs, later = finite.log_softmax(1), torch.arange(last + 1, device=y.device) >= target[:, None]
            rows += -(logprobs.exp() * logprobs).sum(1), y.amax(1), y.masked_fill(later, -torch.inf).amax(1)
            rows += y.sum(1), (2 * logprobs).logsumexp(1)
        return torch.stack(rows[: self.values])

    def joined(self, own: Tensor, target: Tensor) -> Tensor:
        """From this rank's statistics to the values of `CrossEntropyRows`, which are the same on all ranks."""
        options, (group, _, classes) = self.options, self.shard
        parts = exchange("gather", own, group).unbind(1)
        shares, picked = parts[0].log_softmax(0), parts[1].sum(0)
        lse = parts[0].logsumexp(0)
        loss = nll = lse - picked
        if options.plain:
            return loss[None]
        weight, smoothing, zeros = options.class_weight, options.label_smoothing, torch.zeros_like(lse)
        loss = (1 - smoothing) * (loss if weight is None else loss * weight[target])
        if smoothing:
            total = classes if weight is None else weight.sum()
            loss = loss + smoothing / classes * (total * lse - self._largest * parts[2].sum(0))
        factor, penalty = (-nll).detach().exp() if options.by_probability else 1, options.z_loss * lse.square()
        entropy = (shares.exp() * (parts[3] - shares)).sum(0) if options.entropy else zeros
        # argmax takes the first of equal logits.
        correct = (picked >= parts[4].amax(0)) & (picked > parts[5].amax(0)) if options.accuracy else zeros
        moments = (parts[6].sum(0) / classes, (parts[7] + 2 * shares).logsumexp(0)) if options.moments else ()
        return torch.stack((factor * (loss + penalty), entropy, factor * penalty, correct, *moments))


def split_head_values(
    head: Head, tokens: Tokens, options: RowOptions, scratch_mib: float, summing: Summing = "fine"
) -> Tensor:
    """(values, counted tokens), for a head with a `shard`. Its hidden states are the same on all ranks."""
    assert head.shard is not None
    rows = ShardRows(tokens.target, options, head.shard, head.vocabulary)
    own = replace(head, hidden=exchange("share", head.hidden, head.shard.group), shard=None)
    return rows.joined(Loop(tokens, rows, scratch_mib, summing).per_token(own), tokens.target)
