"""Liger's cross-entropy and divergence modules. Their settings are dataclass fields, in Liger's order."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist import ops
from liger_dist.compat._arguments import fp32_sum, only, scratch_mib


@dataclass
class CrossEntropyOutput:
    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: None = None


class Fields(nn.Module):
    """The base of a module that holds nothing but its dataclass fields."""

    def __post_init__(self) -> None:
        super().__init__()
        self._check()

    def _check(self) -> None:
        pass


def _cross_entropy(module: Any, op: Any, *tensors: Tensor, dtype: torch.dtype | None = None, **options: Any) -> Any:
    names = "ignore_index", "label_smoothing", "reduction", "softcap", "return_z_loss"
    options |= {name: getattr(module, name) for name in names}
    result = op(*tensors, z_loss=module.lse_square_scale, return_accuracy=module.return_token_accuracy, **options)
    if isinstance(result, Tensor):
        return result.to(dtype=dtype)
    z_loss = None if result.z_loss is None else result.z_loss.to(dtype=dtype)
    return CrossEntropyOutput(result.loss.to(dtype=dtype), z_loss, result.accuracy)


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
        only("return_predicted_tokens", self.return_predicted_tokens, False, remedy="take the logits' argmax")
        only("in_place", self.in_place, False, remedy="to save memory use LigerFusedLinearCrossEntropyLoss")

    def forward(self, _input: Tensor, target: Tensor) -> Any:
        return _cross_entropy(self, ops.cross_entropy, _input, target, dtype=self.loss_dtype, class_weight=self.weight)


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

    def _check(self) -> None:
        fp32_sum(self.accum_dtype)
        only("return_predicted_tokens", self.return_predicted_tokens, False, remedy="see return_token_accuracy")

    def forward(self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None) -> Any:
        return _cross_entropy(
            self,
            ops.linear_cross_entropy,
            *(_input, lin_weight, target),
            bias=bias,
            class_weight=self.ce_weight,
            scale_by_probability=self.use_token_scaling,
            accumulate_fp32=fp32_sum(self.accum_dtype),
        )


class LigerKLDIVLoss(nn.KLDivLoss):
    def __init__(self, eps: float = 1e-10, *args: Any, **kwargs: Any) -> None:
        only("eps", eps, 1e-10, remedy="drop it: a target of 0 gives exactly 0")
        super().__init__(*args, **kwargs)

    def forward(self, y_pred: Tensor, y_true: Tensor) -> Tensor:  # type: ignore[override]
        return ops.kl_div(y_pred, y_true.detach(), reduction=self.reduction, log_target=self.log_target)


@dataclass(eq=False)
class LigerJSD(Fields):
    beta: float = 0.5
    ignore_index: int = -100

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return ops.jsd(log_q, log_p.detach(), beta=self.beta, target=shift_labels, ignore_index=self.ignore_index)


@dataclass(eq=False)
class LigerFusedLinearJSD(Fields):
    jsd_beta: float = 0.5
    ignore_index: int = -100
    temperature: float = 1.0
    accum_dtype: torch.dtype | None = None

    def _check(self) -> None:
        fp32_sum(self.accum_dtype)

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None = None,
    ) -> Tensor:
        target = student_input.new_zeros(student_input.shape[:-1], dtype=torch.int64)
        if shift_labels is not None:  # they only say which tokens count
            target = torch.where(shift_labels == self.ignore_index, -100, 0)
        return ops.linear_distillation(
            *(student_input, student_weight, teacher_input, teacher_weight, target),
            beta=self.jsd_beta,
            temperature=self.temperature,
            accumulate_fp32=fp32_sum(self.accum_dtype),
        )


@dataclass(eq=False)
class LigerFusedLinearJSDLoss(Fields):
    weight_hard_loss: float = 0.5
    weight_soft_loss: float = 0.5
    beta: float = 0.5
    ignore_index: int = -100
    temperature: float = 1.0
    compiled: bool = True
    chunk_size: int | None = None
    return_soft_hard_loss: bool = False

    def _check(self) -> None:
        only("return_soft_hard_loss", self.return_soft_hard_loss, False)

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        true_labels: Tensor,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
    ) -> Tensor:
        total = self.weight_hard_loss + self.weight_soft_loss
        return total * ops.linear_distillation(
            *(student_input, student_weight, teacher_input, teacher_weight, true_labels),
            beta=self.beta,
            temperature=self.temperature,
            hard_weight=self.weight_hard_loss / (total or 1),
            bias=student_bias,
            teacher_bias=teacher_bias,
            pad_student=True,
            ignore_index=self.ignore_index,
            loss_scratch_mib=scratch_mib(self.chunk_size, len(student_weight) + len(teacher_weight), student_weight),
        )
