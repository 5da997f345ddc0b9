"""The checks and masked sums that the losses share."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.tracing import is_traced

Result = tuple[Tensor, dict[str, Tensor]]


def label_mask(labels: Tensor) -> Tensor:
    """Where `liger_dist.logprobs(model, input_ids, labels)` holds a log-probability: one position before each label."""
    return F.pad(labels[..., 1:] != -100, (0, 1))


def masked(values: Tensor, mask: Tensor, name: str = "logprobs") -> Tensor:
    """`values` in at least fp32, and 0 outside the mask, whatever was there."""
    if values.ndim != 2 or values.shape != mask.shape:
        raise ValueError(
            f"{name} {tuple(values.shape)} and the mask {tuple(mask.shape)} must both be (sequences, length); "
            "pass the result of `liger_dist.logprobs` unsummed, and `losses.label_mask(labels)`"
        )
    if not values.is_floating_point():
        raise TypeError(f"{name} must be floating-point, not {values.dtype}; check the order of the arguments")
    # A bool mask is taken unread, which spares the host a wait for the device.
    if mask.dtype != torch.bool and not is_traced(mask) and ((mask != 0) & (mask != 1)).any():
        raise ValueError("the mask must hold only 0 and 1; make it from labels with `losses.label_mask(labels)`")
    return torch.where(mask.bool(), values.to(torch.promote_types(values.dtype, torch.float32)), 0)


def sequence_means(values: Tensor, mask: Tensor) -> Tensor:
    """Return each sequence's mean. The values must be 0 outside the mask. A sequence with no token gets 0."""
    return values.sum(1) / mask.bool().sum(1).clamp(min=1)


def token_mean(values: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask.bool(), values, 0).sum() / mask.bool().sum().clamp(min=1)


def mean(values: Tensor) -> Tensor:
    """Return the mean, which is 0 and not NaN on a rank with no sequences."""
    return values.sum() / max(values.numel(), 1)


def result(loss: Tensor, metrics: dict[str, Tensor]) -> Result:
    return loss, {name: mean(value.detach().to(loss.dtype)) for name, value in metrics.items()}


def check_range(name: str, value: float, most: float = math.inf, *, positive: bool = False) -> None:
    if not (0 <= value <= most and math.isfinite(value)) or (positive and value == 0):
        allowed = "positive" if positive else "0 or positive" if most == math.inf else f"between 0 and {most}"
        raise ValueError(f"{name} must be {allowed}, not {value}")


def check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
