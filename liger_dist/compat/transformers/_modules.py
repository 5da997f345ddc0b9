"""Activations, the embedding, the two kinds of attention, and hyper-connections."""

from dataclasses import asdict, dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from liger_dist.compat._arguments import Fields
from liger_dist.compat.transformers import functional
from liger_dist.ops._rare.attention import check_window
from liger_dist.ops._rare.embedding import embedding
from liger_dist.ops._rare.simplex import Pair, pair


@dataclass(eq=False)
class LigerReLUSquared(Fields):
    def forward(self, x: Tensor) -> Tensor:
        return functional.liger_relu_squared(x)


@dataclass(eq=False)
class LigerSoftmax(Fields):
    def forward(self, x: Tensor) -> Tensor:
        return functional.liger_softmax(x)


@dataclass(eq=False)
class LigerSparsemax(Fields):
    dim: int = -1

    def forward(self, x: Tensor) -> Tensor:
        return functional.liger_sparsemax(x, self.dim)


class LigerEmbedding(nn.Embedding):
    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__(num_embeddings, embedding_dim, padding_idx)

    def forward(self, indices: Tensor) -> Tensor:  # type: ignore[override]
        return embedding(self.weight, indices, self.padding_idx)


class LigerMultiTokenAttention(nn.Conv2d):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        sparse: bool = False,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, pair(padding), dilation, groups, bias)
        self.sparse = sparse

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, 5**0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, scores: Tensor) -> Tensor:  # type: ignore[override]
        options: Any = self.stride, self.padding, self.dilation, self.groups, self.sparse
        return functional.liger_multi_token_attention(scores, self.weight, self.bias, *options)


class LigerFusedNeighborhoodAttention(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        kernel_size: int = 7,
        dilation: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        check_window(kernel_size, dilation)
        if hidden_size % num_heads:
            raise ValueError(f"hidden_size {hidden_size} must be divisible by num_heads, {num_heads}")
        if kernel_size % 2 == 0:
            raise ValueError(f"kernel_size {kernel_size} must be odd: a position and as many on each side")
        self.hidden_size, self.num_heads, self.head_dim = hidden_size, num_heads, hidden_size // num_heads
        self.kernel_size, self.dilation, self.dropout_p = kernel_size, dilation, dropout
        self.scale = self.head_dim**-0.5 if scale is None else scale
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(hidden_size, hidden_size, bias) for _ in range(4)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if attention_mask is not None:
            raise NotImplementedError("Attention mask is not yet supported, here or in Liger; pass unpadded rows")
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (it(hidden_states).unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for it in projections)
        heads = functional.liger_fused_neighborhood_attention(q, k, v, self.kernel_size, self.dilation, self.scale)
        return self.out_proj(self.dropout(heads.transpose(1, 2).flatten(2)))


class LigerFusedNeighborhoodAttentionLayer(nn.Module):
    """`x + dropout(attention(layer_norm(x)))`."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        kernel_size: int = 7,
        dilation: int = 1,
        bias: bool = True,
        dropout: float = 0.0,
        layer_norm_eps: float = 1e-5,
        scale: float | None = None,
    ) -> None:
        super().__init__()
        self.attention = LigerFusedNeighborhoodAttention(
            hidden_size, num_heads, kernel_size, dilation, bias, dropout, scale
        )
        self.layer_norm, self.dropout = nn.LayerNorm(hidden_size, layer_norm_eps), nn.Dropout(dropout)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return hidden_states + self.dropout(self.attention(self.layer_norm(hidden_states), attention_mask))


@dataclass
class LigerFusedNeighborhoodAttentionConfig:
    hidden_size: int = 768
    num_heads: int = 12
    kernel_size: int = 7
    dilation: int = 1
    bias: bool = True
    dropout: float = 0.0
    layer_norm_eps: float = 1e-5
    scale: float | None = None

    def to_dict(self) -> dict[str, object]:
        return asdict(self)


class LigerMHC(nn.Module):
    """`layer` between `hc` residual streams of width `c`: it reads a mixture of them, and adds to each."""

    def __init__(
        self,
        layer: nn.Module,
        *,
        hc: int,
        c: int,
        tmax: int = 20,
        rms_eps: float = 1e-6,
        pre_eps: float = 0.0,
        sinkhorn_eps: float = 1e-6,
        post_mult: float = 2.0,
        phi_dtype: torch.dtype = torch.float16,
        allow_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.layer, self.hc, self.c, self.tmax, self.allow_fp32 = layer, hc, c, tmax, allow_fp32
        self.rms_eps, self.pre_eps, self.sinkhorn_eps, self.post_mult = rms_eps, pre_eps, sinkhorn_eps, post_mult
        device, outputs = next((it.device for it in layer.parameters()), None), hc * (hc + 2)
        self.phi = nn.Parameter(0.02 * torch.randn(hc * c, outputs, dtype=phi_dtype, device=device))
        self.b = nn.Parameter(torch.zeros(outputs, dtype=torch.float32, device=device))
        self.alpha_pre, self.alpha_post, self.alpha_res = (nn.Parameter(self.b.new_ones(())) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-2:] != (self.hc, self.c):
            raise ValueError(f"x must be (..., {self.hc}, {self.c}), streams by width, not {tuple(x.shape)}")
        parameters = self.phi, self.b, self.alpha_pre, self.alpha_post, self.alpha_res
        settings = {name: getattr(self, name) for name in functional.MHC_SETTINGS}
        return cast(Tensor, functional.liger_mhc_forward(x, self.layer, *parameters, **settings))
