"""Liger's norms, MLPs and rotary function, with its parameter names, so that its checkpoints load."""

from typing import Any

import torch
from torch import Tensor, nn

from liger_dist import ops
from liger_dist.compat._arguments import only
from liger_dist.nn import GeGLU, SwiGLU


def _weight(size: int, init_fn: str) -> nn.Parameter:
    only("init_fn", init_fn, "ones", "zeros")
    return nn.Parameter(getattr(torch, init_fn)(size))


def _bias(size: int, random: bool) -> nn.Parameter:
    """In Liger's norms there is always a bias, and `bias` only chooses how it starts."""
    return nn.Parameter(torch.randn(size) if random else torch.zeros(size))


class LigerRMSNorm(nn.Module):
    """`in_place` allows backward to overwrite the incoming gradient, which ours never needs to."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        row_mode: None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        only("casting_mode", casting_mode, "llama", "gemma", remedy="the statistics are always in fp32")
        only("row_mode", row_mode, None)
        self.weight = _weight(hidden_size, init_fn) if elementwise_affine else None
        self.variance_epsilon, self.offset, self.casting_mode = eps, offset, casting_mode

    def _options(self) -> dict[str, Any]:
        cast = "before" if self.casting_mode == "llama" else "after"
        return {"eps": self.variance_epsilon, "offset": self.offset, "cast": cast}

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.rms_norm(hidden_states, self.weight, **self._options()).to(hidden_states.dtype)


class LigerFusedAddRMSNorm(LigerRMSNorm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
    ) -> None:
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn)

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        normed, total = ops.add_rms_norm(hidden_states, residual, self.weight, **self._options())
        return normed.to(hidden_states.dtype), total


class LigerLayerNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: None = None,
        mode: None = None,
        backend: None = None,
    ) -> None:
        super().__init__()
        for name, value in (("impl", impl), ("mode", mode), ("backend", backend)):
            only(name, value, None)
        self.weight, self.bias, self.variance_epsilon = _weight(hidden_size, init_fn), _bias(hidden_size, bias), eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)


class LigerGroupNorm(nn.Module):
    def __init__(
        self, num_channels: int, num_groups: int, eps: float = 1e-6, bias: bool = False, init_fn: str = "ones"
    ) -> None:
        super().__init__()
        self.weight, self.bias = _weight(num_channels, init_fn), _bias(num_channels, bias)
        self.num_groups, self.variance_epsilon = num_groups, eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.group_norm(hidden_states, self.num_groups, self.weight, self.bias, self.variance_epsilon)


class LigerDyT(nn.Module):
    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.full((1,), float(init_alpha)))
        self.gamma = _weight(hidden_size, "ones")
        self.beta = _weight(hidden_size, "zeros") if beta else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.dyt(x, self.alpha, self.gamma, self.beta)


def _check_silu(config: Any) -> None:
    only("config.hidden_act", config.hidden_act, "silu", "swish", remedy="for GELU use LigerGEGLUMLP")


class LigerSwiGLUMLP(SwiGLU):
    def __init__(self, config: Any, intermediate_size: int | None = None) -> None:
        _check_silu(config)
        inner = config.intermediate_size if intermediate_size is None else intermediate_size
        super().__init__(config.hidden_size, inner, getattr(config, "mlp_bias", False))


class LigerGEGLUMLP(GeGLU):
    def __init__(self, config: Any) -> None:
        super().__init__(config.hidden_size, config.intermediate_size, getattr(config, "mlp_bias", False))


class LigerPhi3SwiGLUMLP(nn.Module):
    """SwiGLU with the gate and the up projection in one matrix."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        _check_silu(config)
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.swiglu(*self.gate_up_proj(x).chunk(2, -1)))


def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """With `rotary_dim`, the first half of so many entries of each table holds the angles."""
    only("position_ids", position_ids, None, remedy="pass cos and sin at those positions")
    if rotary_dim is not None:
        if rotary_dim % 2 or not 0 < rotary_dim <= 2 * cos.shape[-1]:
            raise ValueError(f"rotary_dim must be even and at most twice the tables' {cos.shape[-1]}, not {rotary_dim}")
        cos, sin = (table[..., : rotary_dim // 2].tile(2) for table in (cos, sin))
    return ops.rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)
