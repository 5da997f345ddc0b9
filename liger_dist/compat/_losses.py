"""Liger's cross-entropy and divergence modules. Their settings are dataclass fields, in Liger's order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist import ops
from liger_dist._internals.tracing import outside_compiler
from liger_dist.compat._arguments import Fields, Refusal, one_of, scratch_mib, summing
from liger_dist.config import Config, plain
from liger_dist.ops._chunks import Loop, RowLoss
from liger_dist.ops._cross_entropy import linear_loss
from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._distillation import checked_teacher
from liger_dist.ops._distillation_rows import DistillationRows, Settings
from liger_dist.ops._divergence import floored_kl_div
from liger_dist.ops._head import Head
from liger_dist.ops._tokens import LabelOutOfRange, Labels, Tokens

_LEAST_MIB = 32  # a smaller scratch would save too little to matter


def ligers_logits_mib(hidden: Tensor, weight: Tensor, multiple: int) -> float:
    """Return the size of one of Liger's chunks: about `multiple` times the hidden states, in 2ⁿ tokens."""
    if weight.ndim != 2 or not weight.numel():  # which the op refuses
        return _LEAST_MIB
    (vocabulary, width), tokens = weight.shape, hidden.shape[:-1].numel()
    rows = -(-tokens // -(-vocabulary // (multiple * width)))
    row = Head(hidden, weight, None, hidden.dtype).bytes_a_row()
    return max(2 ** max(rows - 1, 0).bit_length() * row / 2**20, _LEAST_MIB)


@dataclass
class CrossEntropyOutput:
    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def all_outputs(result: Tensor | CrossEntropyOutput) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The result of a cross-entropy as Liger's autograd functions return it."""
    whole = CrossEntropyOutput(result) if isinstance(result, Tensor) else result
    return whole.loss, whole.z_loss, whole.token_accuracy, whole.predicted_tokens


def _cross_entropy(
    module: "LigerCrossEntropyLoss | LigerFusedLinearCrossEntropyLoss",
    op: Callable[..., Any],
    *args: object,
    dtype: torch.dtype | None = None,
    **options: object,
) -> Tensor | CrossEntropyOutput:
    names = "ignore_index", "label_smoothing", "reduction", "softcap", "return_z_loss"
    options |= {name: getattr(module, name) for name in names}
    options |= {"return_accuracy": module.return_token_accuracy, "return_predicted": module.return_predicted_tokens}
    try:
        result = op(*args, z_loss=module.lse_square_scale, **options)
    except LabelOutOfRange as error:
        raise Refusal(f"a target is out of bounds: {error}") from None
    if isinstance(result, Tensor):
        return result.to(dtype=dtype)
    loss, z_loss, *more = result
    return CrossEntropyOutput(loss.to(dtype=dtype), None if z_loss is None else z_loss.to(dtype=dtype), *more)


@dataclass(eq=False)
class LigerCrossEntropyLoss(Fields):
    weight: Tensor | None = None
    ignore_index: int = -100
    lse_square_scale: float = 0.0
    label_smoothing: float = 0.0
    reduction: str = "mean"
    softcap: float | None = None
    return_z_loss: bool = False
    return_token_accuracy: bool = False
    return_predicted_tokens: bool = False
    loss_dtype: torch.dtype | None = None
    in_place: bool = False

    def _check(self) -> None:
        one_of("loss_dtype", self.loss_dtype, None, torch.float32)

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        options = {"class_weight": self.weight, "in_place": self.in_place}
        return _cross_entropy(self, ops.cross_entropy, _input, target, dtype=self.loss_dtype or _input.dtype, **options)


@dataclass(eq=False)
class LigerFusedLinearCrossEntropyLoss(Fields):
    ce_weight: Tensor | None = None
    ignore_index: int = -100
    lse_square_scale: float = 0.0
    label_smoothing: float = 0.0
    reduction: str = "mean"
    softcap: float | None = None
    return_z_loss: bool = False
    accum_dtype: torch.dtype | None = None
    use_token_scaling: bool = False
    return_token_accuracy: bool = False
    return_predicted_tokens: bool = False

    chunk_mem_const = 1  # Liger's scratch, in multiples of the hidden states

    def _check(self) -> None:
        summing(self.accum_dtype)

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        result = _cross_entropy(
            self,
            linear_loss,
            *(_input, lin_weight, target, bias),
            ligers_logits_mib(_input, lin_weight, self.chunk_mem_const),
            # Over so many chunks, our finer sum would need a buffer beside the gradient, and many more passes.
            summing(self.accum_dtype, "narrow"),
            class_weight=self.ce_weight,
            scale_by_probability=self.use_token_scaling,
        )
        if isinstance(result, CrossEntropyOutput) and result.z_loss is not None:
            result.z_loss = result.z_loss.to(_input.dtype)
        return result


class LigerKLDIVLoss(nn.KLDivLoss):
    eps = 1e-10

    def __init__(self, eps: float = 1e-10, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.eps = eps

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:  # type: ignore[override]
        return floored_kl_div(y_pred, y_true.detach(), self.reduction, self.log_target, float(self.eps), torch.float32)


@dataclass(eq=False)
class LigerJSD(Fields):
    beta: float = 0.5
    ignore_index: int = -100

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        loss = ops.jsd(log_q, log_p.detach(), beta=self.beta, target=shift_labels, ignore_index=self.ignore_index)
        return loss.to(log_q.dtype)


@dataclass(eq=False)
class LigerFusedLinearJSD(Fields):
    jsd_beta: float = 0.5
    ignore_index: int = -100
    temperature: float = 1.0
    accum_dtype: torch.dtype | None = None

    def _check(self) -> None:
        summing(self.accum_dtype)

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        target = counted_labels(student_input, shift_labels, self.ignore_index)
        scratch = 4 * ligers_logits_mib(student_input, student_weight, 1)  # Liger has three chunks in fp32
        return ops.linear_distillation(
            *(student_input, student_weight, teacher_input, teacher_weight, target),
            beta=self.jsd_beta,
            temperature=self.temperature,
            loss_scratch_mib=min(scratch, Config().loss_scratch_mib),
            accumulate_fp32=summing(self.accum_dtype) == "fp32",
        )


def counted_labels(hidden: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    """Return 0 for each token that counts, and -100 for the others."""
    if shift_labels is None:
        return hidden.new_zeros(hidden.shape[:-1], dtype=torch.int64)
    return torch.where(shift_labels == ignore_index, -100, 0)


@dataclass(eq=False)
class LigerFusedLinearJSDLoss(Fields):
    weight_hard_loss: float = 0.5
    weight_soft_loss: float = 0.5
    beta: float = 0.5
    ignore_index: int = -100
    temperature: float = 1.0
    compiled: bool = True
    chunk_size: int | None = 1024
    return_soft_hard_loss: bool = False

    @outside_compiler
    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """The loss or, with `return_soft_hard_loss`, that and its two terms, detached and without their weights."""
        student = Head.checked(student_input, student_weight, student_bias, true_labels.shape)
        teacher = checked_teacher(teacher_input, teacher_weight, teacher_bias, student)
        tokens = Labels(true_labels, self.ignore_index).tokens(student.vocabulary, student_input.device)
        rows, factor = self._rows(student, teacher, tokens)
        scratch = scratch_mib(self.chunk_size, student.vocabulary + teacher.vocabulary, student_weight, roomy=True)
        weights = tokens.weights(math_dtype(student_input), factor)
        loss, values = Loop(tokens, rows, scratch).summed(student, weights)
        return (loss, *(values[1:].sum(1) / tokens.divisor())) if self.return_soft_hard_loss else loss

    def _rows(self, student: Head, teacher: Head, tokens: Tokens) -> tuple[RowLoss, float]:
        """Return the row loss, and the factor by which it is multiplied."""
        total = self.weight_hard_loss + self.weight_soft_loss
        settings = Settings(*map(plain, (self.beta, self.temperature, self.weight_hard_loss / (total or 1))))
        return DistillationRows(teacher, None, tokens, settings, self.return_soft_hard_loss), total
