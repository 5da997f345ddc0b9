"""The losses of `liger_kernel.transformers`, in the dtypes that it returns."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from liger_dist import ops
from liger_dist._internals.tracing import outside_compiler
from liger_dist._types import Kwargs
from liger_dist.compat._arguments import Fields, one_of, summing
from liger_dist.compat._losses import (
    LigerCrossEntropyLoss,
    LigerFusedLinearCrossEntropyLoss,
    LigerFusedLinearJSD,
    LigerJSD,
    LigerKLDIVLoss,
    counted_labels,
    ligers_logits_mib,
)
from liger_dist.config import Config
from liger_dist.ops._chunks import Loop
from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._exchange import exchange
from liger_dist.ops._head import Head
from liger_dist.ops._rare.row_losses import KlRows
from liger_dist.ops._rare.variation import cross_entropy_and_variation, total_variation
from liger_dist.ops._tokens import Labels
from liger_dist.ops._vocabulary_parallel import shard_in

__all__ = [  # pickles may name any of them by this module
    "LigerCrossEntropyLoss",
    "LigerFusedCETVDLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "LigerFusedLinearKLDivLoss",
    "LigerJSD",
    "LigerKLDIVLoss",
    "LigerTVDLoss",
    "LigerVocabParallelCrossEntropy",
]


@dataclass(eq=False)
class LigerTVDLoss(Fields):
    reduction: str = "batchmean"
    ignore_index: int = -100

    def forward(self, p: Tensor, q: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return total_variation(
            p, q, None if shift_labels is None else shift_labels != self.ignore_index, self.reduction
        )


@dataclass(eq=False)
class LigerFusedCETVDLoss(Fields):
    ignore_index: int = -100

    def forward(self, student_logits: Tensor, teacher_logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return cross_entropy_and_variation(student_logits, teacher_logits, target, self.ignore_index)


@dataclass(eq=False)
class LigerFusedLinearKLDivLoss(Fields):
    reduction: str = "batchmean"
    ignore_index: int = -100
    temperature: float = 1.0
    eps: float = 1e-10
    accum_dtype: torch.dtype | None = None

    @outside_compiler
    def forward(
        self, student_input: Tensor, student_weight: Tensor, target: Tensor, shift_labels: Tensor | None = None
    ) -> Tensor:
        """target: (tokens, vocabulary) probabilities, a constant."""
        one_of("reduction", self.reduction, "batchmean", "mean", "sum")
        labels = counted_labels(student_input, shift_labels, self.ignore_index)
        head = Head.checked(student_input, student_weight, None, labels.shape)
        if target.shape != (shape := (*labels.shape, head.vocabulary)) or target.device != student_input.device:
            found = f"{tuple(target.shape)} on {target.device}"
            raise ValueError(f"target must be probabilities of shape {shape} on {student_input.device}, not {found}")
        tokens = Labels(labels, -100).tokens(head.vocabulary, target.device)
        factor = 1 / head.vocabulary if self.reduction == "mean" else 1.0
        weights = tokens.weights(math_dtype(student_input), factor, mean=self.reduction != "sum")
        rows = KlRows(target, tokens, self.temperature, self.eps)
        scratch = min(ligers_logits_mib(student_input, student_weight, 16), Config().loss_scratch_mib)
        return Loop(tokens, rows, scratch, summing(self.accum_dtype)).summed(head, weights)[0]


@dataclass(eq=False)
class LigerVocabParallelCrossEntropy(Fields):
    """Megatron's formula spreads the smoothing over the other classes alone; "partition", over this rank's."""

    ignore_index: int | None = -100
    label_smoothing: float = 0.0
    reduction: str = "none"
    label_smoothing_formula: str = "pytorch"
    label_smoothing_mode: str = "global"

    def _check(self) -> None:
        one_of("reduction", self.reduction, "none", remedy="reduce the result yourself")
        one_of("label_smoothing_formula", self.label_smoothing_formula, "pytorch", "megatron")
        one_of("label_smoothing_mode", self.label_smoothing_mode, "global", "partition")
        if not 0 <= self.label_smoothing < 1:
            raise ValueError(f"label_smoothing must be at least 0 and below 1, not {self.label_smoothing}")

    def forward(self, vocab_parallel_logits: Tensor, target: Tensor, tp_group: ProcessGroup | None = None) -> Tensor:
        logits, group = vocab_parallel_logits, tp_group if tp_group is not None and tp_group.size() > 1 else None
        if logits.ndim != 3 or logits.shape[:2].numel() != target.numel():
            found = f"{tuple(logits.shape)} and {tuple(target.shape)}"
            raise ValueError(f"logits must be 3-D, (length, batch, classes), with a label for each row, not {found}")
        ignored = -(2**31) if self.ignore_index is None else self.ignore_index
        rows, labels, smoothing = logits.flatten(0, 1), target.flatten(), self.label_smoothing
        own = classes = logits.shape[-1]
        if group is not None and smoothing:
            classes = shard_in(group, own, labels, logits.device).classes
        partition = self.label_smoothing_mode == "partition"
        if self.label_smoothing_formula == "megatron":
            smoothing *= (spread := own if partition else classes) / max(spread - 1, 1)
        options: Kwargs = {"ignore_index": ignored, "label_smoothing": smoothing, "reduction": "none"}
        loss = ops.cross_entropy(rows, labels, group=group, **options)
        if partition and group is not None and smoothing:  # the mean of this rank's logits replaces that of all
            part = rows.sum(1, dtype=loss.dtype).where(labels != ignored, 0)
            loss = loss + smoothing * (exchange("sum", part, group) / classes - part / own)
        return loss.view(logits.shape[:2])
