"""Thin modules over `liger_dist.ops`, with the constructor arguments and parameter names of `torch.nn`."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from liger_dist import ops
from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._glu import Approximate

__all__ = [
    "CrossEntropyLoss",
    "DyT",
    "GeGLU",
    "GroupNorm",
    "LayerNorm",
    "LinearCrossEntropy",
    "RMSNorm",
    "SwiGLU",
]


def _rows(x: Tensor, shape: tuple[int, ...], *parameters: Tensor | None) -> tuple[Any, ...]:
    """Return x and the parameters, with the normalised dimensions merged into one."""
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"x must end in the dimensions {shape} (normalized_shape), but has shape {tuple(x.shape)}")
    if len(shape) == 1:
        return x, *parameters
    return x.flatten(-len(shape)), *(None if p is None else p.reshape(prod(shape)) for p in parameters)


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`. It rounds once, at the end; for Llama's order call `ops.rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        rows, weight = _rows(x, self.normalized_shape, self.weight)
        out = ops.rms_norm(rows, weight, torch.finfo(math_dtype(x)).eps if self.eps is None else self.eps, cast="after")
        return out if rows is x else out.view(x.shape)


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`. The result has the input's dtype, under autocast too."""

    def forward(self, input: Tensor) -> Tensor:
        rows, weight, bias = _rows(input, self.normalized_shape, self.weight, self.bias)
        out = ops.layer_norm(rows, weight, bias, self.eps)
        return out if rows is input else out.view(input.shape)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm`. The result has the input's dtype, under autocast too."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class DyT(nn.Module):
    """`weight * tanh(alpha * x) + bias` over a last dimension of `num_features`, in place of a norm."""

    def __init__(
        self,
        num_features: int,
        alpha_init: float = 0.5,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_features, self.alpha_init = num_features, alpha_init
        self.alpha = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.weight = nn.Parameter(torch.empty(num_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(num_features, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.alpha, self.alpha_init)
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.dyt(x, self.alpha, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.num_features}, bias={self.bias is not None}"


class SwiGLU(nn.Module):
    """`down_proj(silu(gate_proj(x)) * up_proj(x))`. The projections are called, so adapters on them run."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = _projections(hidden_size, intermediate_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.swiglu(self.gate_proj(x), self.up_proj(x)))


class GeGLU(nn.Module):
    """`SwiGLU` with `gelu(..., approximate)` as its activation."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        approximate: Approximate = "tanh",
    ) -> None:
        super().__init__()
        self.approximate = approximate
        self.gate_proj, self.up_proj, self.down_proj = _projections(hidden_size, intermediate_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.geglu(self.gate_proj(x), self.up_proj(x), approximate=self.approximate))


def _projections(hidden: int, inner: int, bias: bool, device: Device, dtype: torch.dtype | None) -> list[nn.Linear]:
    return [nn.Linear(a, b, bias, device, dtype) for a, b in ((hidden, inner), (hidden, inner), (inner, hidden))]


class CrossEntropyLoss(nn.Module):
    """`torch.nn.CrossEntropyLoss` on class indices. `options` are those of `ops.cross_entropy`."""

    weight: Tensor | None

    def __init__(self, weight: Tensor | None = None, **options: Any) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.options = options

    def forward(self, input: Tensor, target: Tensor, **options: Any) -> Any:
        return ops.cross_entropy(input, target, **{"class_weight": self.weight, **self.options, **options})


class LinearCrossEntropy(nn.Linear):
    """An output head that holds its loss. Given a target it returns the loss and builds no logits; else the logits.

    The weight is read only inside this call, which is where ZeRO-3 and FSDP gather it. `options` are those of
    `ops.linear_cross_entropy`, and shape the loss alone: the logits come back without `scale` or `softcap`.
    """

    class_weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.register_buffer("class_weight", options.pop("class_weight", None), persistent=False)
        self.options = options

    def forward(self, input: Tensor, target: Tensor | None = None, **options: Any) -> Any:
        if target is None:
            return super().forward(input)
        options = {"class_weight": self.class_weight, **self.options, **options}
        return ops.linear_cross_entropy(input, self.weight, target, bias=self.bias, **options)
