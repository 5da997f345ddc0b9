"""Liger's norms, MLPs and rotary function, with its parameter names, so that its checkpoints load."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from liger_dist import ops
from liger_dist._internals.modules import any_hook
from liger_dist.compat._arguments import one_of
from liger_dist.nn import GeGLU, SwiGLU
from liger_dist.ops._glu import Activation
from liger_dist.ops._norm import Cast, layer_settings, rms_settings
from liger_dist.ops._rare.mlp import Scales, scaled_glu
from liger_dist.ops._rare.norms import donating_norm

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _weight(size: int, init_fn: str) -> nn.Parameter:
    one_of("init_fn", init_fn, "ones", "zeros")
    return nn.Parameter(getattr(torch, init_fn)(size))


def _bias(size: int, random: bool) -> nn.Parameter:
    """In Liger's norms there is always a bias, and `bias` only chooses how it starts."""
    return nn.Parameter(torch.randn(size) if random else torch.zeros(size))


def cast_of(casting_mode: str | int) -> Cast:
    """Return our order of casts. Liger's "none" rounds at every step, and ours only before the weight."""
    one_of("casting_mode", casting_mode, "llama", "gemma", "none", 0, 1, -1)
    return "after" if casting_mode in ("gemma", 1) else "before"


def liger_rms_norm(
    X: Tensor, W: Tensor | None, eps: float, offset: float = 0.0, casting_mode: str = "llama", in_place: bool = True
) -> Tensor:
    """`in_place` allows backward to overwrite the incoming gradient, which ours never does."""
    if W is not None and hasattr(X, "full_tensor") and not hasattr(W, "full_tensor"):
        X = X.full_tensor()  # a DTensor beside a plain weight
    return donating_norm(X, W, None, rms_settings(X, W, eps, offset, cast_of(casting_mode))).to(X.dtype)


def liger_layer_norm(X: Tensor, W: Tensor, B: Tensor | None, eps: float) -> Tensor:
    return donating_norm(X, W, B, layer_settings(X, W, B, eps))


def liger_fused_add_rms_norm(
    X: Tensor,
    R: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = True,
) -> tuple[Tensor, Tensor]:
    normed, total = ops.add_rms_norm(X, R, W, eps, offset=offset, cast=cast_of(casting_mode))
    return normed.to(X.dtype), total


class LigerRMSNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = True,
        row_mode: bool | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        cast_of(casting_mode)
        self.weight: nn.Parameter | None
        self.register_parameter("weight", _weight(hidden_size, init_fn) if elementwise_affine else None)
        self.variance_epsilon, self.offset, self.casting_mode = eps, offset, casting_mode
        self.in_place, self.row_mode, self.elementwise_affine = in_place, row_mode, elementwise_affine

    def _options(self) -> tuple[float, float, str]:
        return self.variance_epsilon, self.offset, self.casting_mode

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_rms_norm(hidden_states, self.weight, *self._options())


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
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place)

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return liger_fused_add_rms_norm(hidden_states, residual, self.weight, *self._options())


class LigerLayerNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: str | None = None,
        mode: str | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.eps, self.mode = hidden_size, eps, mode
        self.impl = self.backend = impl or backend  # which of Liger's implementations; there is one here
        self.weight, self.bias, self.variance_epsilon = _weight(hidden_size, init_fn), _bias(hidden_size, bias), eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return liger_layer_norm(hidden_states, self.weight, self.bias, self.variance_epsilon)


class LigerGroupNorm(nn.Module):
    def __init__(
        self, num_channels: int, num_groups: int, eps: float = 1e-6, bias: bool = False, init_fn: str = "ones"
    ) -> None:
        super().__init__()
        self.weight, self.bias = _weight(num_channels, init_fn), _bias(num_channels, bias)
        self.num_channels, self.num_groups, self.eps, self.variance_epsilon = num_channels, num_groups, eps, eps

    def forward(self, hidden_states: Tensor) -> Tensor:
        return ops.group_norm(hidden_states, self.num_groups, self.weight, self.bias, self.variance_epsilon)


class LigerDyT(nn.Module):
    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__()
        self.hidden_size, self.init_alpha = hidden_size, init_alpha
        self.alpha = nn.Parameter(torch.full((1,), float(init_alpha)))
        self.gamma = _weight(hidden_size, "ones")
        self.beta = _weight(hidden_size, "zeros") if beta else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.dyt(x, self.alpha, self.gamma, self.beta)


def check_silu(activation: str | None) -> None:
    one_of("hidden_act", activation, "silu", "swish", remedy="for GELU use LigerGEGLUMLP")


def mlp_sizes(config: "PreTrainedConfig", inner: int | None = None) -> tuple[int, int, bool]:
    return config.hidden_size, config.intermediate_size if inner is None else inner, getattr(config, "mlp_bias", False)


def is_bare(projection: nn.Module) -> bool:
    """Whether it is an `nn.Linear` with no hook and no other forward."""
    return type(projection) is nn.Linear and not any_hook(projection) and "forward" not in vars(projection)


def gated_down(
    down: nn.Module, gate: Tensor, up: Tensor, activation: Activation = "silu", scales: Scales = (1.0, 1.0)
) -> Tensor:
    """Apply `down` to the gated product. A bare Linear makes a new gradient for that, whose memory backward reuses."""
    return down(scaled_glu(gate, up, scales, activation, not torch.compiler.is_compiling() and is_bare(down)))


class LigerSwiGLUMLP(SwiGLU):
    def __init__(self, config: "PreTrainedConfig", intermediate_size: int | None = None) -> None:
        check_silu(config.hidden_act)
        super().__init__(*mlp_sizes(config, intermediate_size))
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, self.up_proj.out_features

    def forward(self, x: Tensor) -> Tensor:
        return gated_down(self.down_proj, self.gate_proj(x), self.up_proj(x))


class LigerGEGLUMLP(GeGLU):
    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(*mlp_sizes(config))
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, config.intermediate_size

    def forward(self, x: Tensor) -> Tensor:
        activation: Activation = "gelu_tanh" if self.approximate == "tanh" else "gelu"
        return gated_down(self.down_proj, self.gate_proj(x), self.up_proj(x), activation)


class LigerPhi3SwiGLUMLP(nn.Module):
    """SwiGLU with the gate and the up projection in one matrix."""

    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__()
        check_silu(config.hidden_act)
        self.config, self.hidden_size, self.intermediate_size = config, config.hidden_size, config.intermediate_size
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(scaled_glu(self.gate_up_proj(x), None))


def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """With `rotary_dim`, the first half of so many entries of each table holds the angles.

    As in Liger and in transformers, `position_ids` is not read: the tables are already those of the positions.
    """
    if rotary_dim is not None:
        if rotary_dim % 2 or not 0 < rotary_dim <= 2 * cos.shape[-1]:
            raise ValueError(f"rotary_dim must be even and at most twice the tables' {cos.shape[-1]}, not {rotary_dim}")
        cos, sin = (table[..., : rotary_dim // 2].tile(2) for table in (cos, sin))
    return ops.rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)
