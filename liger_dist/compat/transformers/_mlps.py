"""The MLPs that are tiled or named for a model, and the experts, with Liger's parameter names."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_dist import ops
from liger_dist._internals.tracing import is_traced
from liger_dist.compat._arguments import one_of
from liger_dist.compat._layers import LigerGEGLUMLP, LigerSwiGLUMLP, check_silu, gated_down, is_bare
from liger_dist.ops._rare.mlp import swiglu_mlp

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _described(config: "PreTrainedConfig", activation: str | None, inner: int | None = None) -> SimpleNamespace:
    """Return what the base classes read of a config."""
    sizes = {"hidden_size": config.hidden_size, "intermediate_size": inner or config.intermediate_size}
    return SimpleNamespace(**sizes, hidden_act=activation, mlp_bias=getattr(config, "mlp_bias", False))


class LigerQwen3MoeSwiGLUMLP(LigerSwiGLUMLP):
    pass


class LigerHunyuanV1SwiGLUMLP(LigerSwiGLUMLP):
    def __init__(self, config: "PreTrainedConfig", layer_idx: int | None = None, is_shared_mlp: bool = False) -> None:
        super().__init__(config)
        self.layer_idx = layer_idx


class LigerSwiGLUMLPForMuseGlimmer(LigerSwiGLUMLP):
    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(
            _described(config, getattr(config, "hidden_activation", None) or getattr(config, "hidden_act", None))
        )
        self.config = config


class LigerGEGLUMLPForGemma4(LigerGEGLUMLP):
    """The last layers, which share their keys and values, may be twice as wide."""

    def __init__(self, config: "PreTrainedConfig", layer_idx: int | None = None) -> None:
        layers, shared = (getattr(config, name, 0) for name in ("num_hidden_layers", "num_kv_shared_layers"))
        wide = (
            getattr(config, "use_double_wide_mlp", False)
            and shared
            and layer_idx is not None
            and layer_idx >= layers - shared
        )
        super().__init__(_described(config, None, config.intermediate_size * (2 if wide else 1)))
        self.config = config


class LigerBlockSparseTop2MLP(nn.Module):
    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__()
        check_silu(config.hidden_act)
        self.hidden_dim, self.ffn_dim = in_shape = config.hidden_size, config.intermediate_size
        self.w1, self.w2, self.w3 = (nn.Linear(a, b, bias=False) for a, b in (in_shape, in_shape[::-1], in_shape))

    def forward(self, x: Tensor) -> Tensor:
        return gated_down(self.w2, self.w1(x), self.w3(x))


class LigerFalconH1SwiGLUMLP(LigerSwiGLUMLP):
    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)
        self.gate_multiplier, self.down_multiplier = map(float, config.mlp_multipliers)

    def forward(self, x: Tensor) -> Tensor:
        return _by_children(self, x, (self.gate_multiplier, self.down_multiplier))


def _by_children(mlp: LigerSwiGLUMLP, x: Tensor, scales: tuple[float, float]) -> Tensor:
    """Run the MLP by calling its projections."""
    if getattr(mlp.down_proj, "bias", None) is not None:  # which Falcon-H1 multiplies too
        return gated_down(mlp.down_proj, mlp.gate_proj(x), mlp.up_proj(x), "silu", (scales[0], 1.0)) * scales[1]
    return gated_down(mlp.down_proj, mlp.gate_proj(x), mlp.up_proj(x), "silu", scales)


def _by_weights(mlp: LigerSwiGLUMLP, x: Tensor, scales: tuple[float, float]) -> Tensor:
    """Run the MLP as one op on its weights, unless that would bypass an adapter, a bias or a hook."""
    children = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if not torch.compiler.is_compiling() and all(is_bare(it) and it.bias is None for it in children):
        return swiglu_mlp(x, mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight, scales)
    return _by_children(mlp, x, scales)


class LigerMLP(LigerSwiGLUMLP):
    """SwiGLU that keeps only its input for backward."""

    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__(config)

    def forward(self, x: Tensor) -> Tensor:
        return _by_weights(self, x, (1.0, 1.0))


class LigerFalconH1MLP(LigerFalconH1SwiGLUMLP):
    def forward(self, x: Tensor) -> Tensor:
        return _by_weights(self, x, (self.gate_multiplier, self.down_multiplier))


def apply_tiled_mlp(
    fn: Callable[[Any, Tensor], Tensor],
    mlp_module: Any,
    x: Tensor,
    num_shards: int | None = None,
    compute_params: Sequence[Tensor] | None = None,
) -> Tensor:
    """`fn(mlp_module, x)`, with a checkpoint for each part of the sequence: by default, as long as x is wide."""
    shards = -(-x.shape[-2] // x.shape[-1]) if num_shards is None else num_shards
    run = fn if is_traced() else partial(checkpoint, fn, use_reentrant=False)  # `torch.func` refuses a checkpoint
    parts = [run(mlp_module, part) for part in x.chunk(max(shards, 1), -2)]
    return torch.cat(parts, -2) if len(parts) > 1 else parts[0]


class LigerTiledSwiGLUMLP(LigerSwiGLUMLP):
    def __init__(self, config: "PreTrainedConfig", num_shards: int | None = None) -> None:
        super().__init__(_described(config, getattr(config, "hidden_act", "silu")))
        self.config, self.num_shards = config, num_shards

    def forward(self, x: Tensor) -> Tensor:
        return apply_tiled_mlp(LigerSwiGLUMLP.forward, self, x, self.num_shards)


class LigerTiledGEGLUMLP(LigerGEGLUMLP):
    def __init__(self, config: "PreTrainedConfig", num_shards: int | None = None) -> None:
        one_of("hidden_act", getattr(config, "hidden_act", "gelu"), "gelu", "gelu_new", "gelu_pytorch_tanh")
        super().__init__(config)
        self.num_shards = num_shards

    def forward(self, x: Tensor) -> Tensor:
        return apply_tiled_mlp(LigerGEGLUMLP.forward, self, x, self.num_shards)


class LigerExperts(nn.Module):
    """As in transformers, the model initialises the weights."""

    def __init__(self, config: "PreTrainedConfig") -> None:
        super().__init__()
        check_silu(config.hidden_act)
        self.num_experts = _first(config, "num_experts", "num_local_experts", "n_routed_experts")
        self.intermediate_dim = inner = _first(config, "moe_intermediate_size", "intermediate_size")
        self.hidden_dim = width = config.hidden_size
        self.gate_up_proj = nn.Parameter(torch.empty(self.num_experts, 2 * inner, width))
        self.down_proj = nn.Parameter(torch.empty(self.num_experts, width, inner))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, chosen, scores = (it.reshape(-1, it.shape[-1]) for it in (hidden_states, top_k_index, top_k_weights))
        return ops.experts(x, chosen, scores, self.gate_up_proj, self.down_proj).view(hidden_states.shape)


def _first(config: "PreTrainedConfig", *names: str) -> int:
    for name in names:
        if hasattr(config, name):
            return getattr(config, name)
    raise ValueError(f"the config of experts needs one of {', '.join(names)}")
