"""`liger_kernel.ops`: the `apply` of its autograd functions, and its int8 × int2 product."""

from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from liger_dist import ops as native
from liger_dist.compat._alias import add_paths
from liger_dist.compat._arguments import Function
from liger_dist.compat._losses import all_outputs
from liger_dist.compat._scaled_cross_entropy import scaled_cross_entropy
from liger_dist.compat.transformers import _losses, functional
from liger_dist.compat.transformers._mlps import apply_tiled_mlp
from liger_dist.compat.transformers._rotary import liger_llama4_text_rotary_pos_emb
from liger_dist.ops._rare.embedding import embedding
from liger_dist.ops._rare.mlp import scaled_glu, swiglu_mlp
from liger_dist.ops._rare.score_centering import ISCorrection as ISCorrection
from liger_dist.ops._rare.ternary import matmul as matmul
from liger_dist.ops._rare.ternary import pack_weights as pack_weights
from liger_dist.ops._rare.ternary import unpack_weights as unpack_weights


def _cross_entropy(logits: Tensor, target: Tensor, *settings: Any) -> tuple[Tensor | None, ...]:
    return all_outputs(_losses.LigerCrossEntropyLoss(*settings).forward(logits, target))


def _linear_cross_entropy(*arguments: Any) -> tuple[Tensor | None, ...]:
    """The two arguments that are dropped choose among Liger's implementations. So do those cut off below."""
    return all_outputs(functional.liger_fused_linear_cross_entropy(*arguments[:15], *arguments[17:]))


def _score_centering(*arguments: Any) -> tuple[Tensor, ...]:
    loss, metrics = functional.liger_fused_linear_score_centering(*arguments)
    return loss, *metrics.values()


def _kl(y_pred: Tensor, y_true: Tensor, reduction: str = "batchmean", *settings: Any) -> Tensor:
    return functional.liger_kl_div(y_pred, y_true, True, True, reduction, *settings)


def _coefficients(*arguments: Any) -> tuple[Tensor, ...]:
    return functional.liger_mhc_coeffs(*arguments[:6], **dict(zip(functional.MHC_SETTINGS, arguments[6:], strict=True)))


def _strided_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None = None, seq_dim: int = 0
) -> tuple[Tensor, Tensor]:
    """q, k: (length, batch, heads, size), or batch first with `seq_dim=1`. By default a table holds each angle once."""
    if seq_dim not in (0, 1):
        raise ValueError(f"seq_dim must be 0 or 1, not {seq_dim!r}")
    rotary_dim = rotary_dim or min(2 * cos.shape[-1], q.shape[-1])
    q, k = functional.liger_rope(q.movedim(seq_dim, 1), k.movedim(seq_dim, 1), cos, sin, None, 2, rotary_dim)
    return q.movedim(1, seq_dim), k.movedim(1, seq_dim)


def _scales(gate: float = 1.0, down: float = 1.0) -> tuple[float, float]:
    return float(gate), float(down)


def _vocabulary_parallel(
    logits: Tensor, target: Tensor, group: ProcessGroup | None, ignored: int, smoothing: float, *how: str
) -> Tensor:
    return _losses.LigerVocabParallelCrossEntropy(ignored, smoothing, "none", *how).forward(logits, target, group)


LigerAttnResFunction = Function(functional.liger_attn_res)
LigerCrossEntropyFunction = Function(_cross_entropy)
LigerDyTFunction = Function(functional.liger_dyt)
LigerEmbeddingFunction = Function(embedding)
LigerFusedAddRMSNormFunction = Function(functional.liger_fused_add_rms_norm)
LigerFusedCETVDFunction = Function(lambda s, t, y, *more: _losses.LigerFusedCETVDLoss(*more).forward(s, t, y))
LigerFusedGateUpSiLUMulFunction = Function(lambda joint, in_place=False: native.swiglu(joint))
LigerFusedLinearCrossEntropyFunction = Function(_linear_cross_entropy)
LigerFusedLinearJSDFunction = Function(lambda *arguments: functional.liger_fused_linear_jsd(*arguments[:9]))
LigerFusedLinearKLDivFunction = Function(functional.liger_fused_linear_kl_div)
LigerFusedLinearScaledCrossEntropyFunction = Function(scaled_cross_entropy)
LigerFusedLinearScaledCrossEntropyTPFunction = Function(functional.liger_fused_linear_scaled_cross_entropy_tp)
LigerFusedLinearScoreCenteringFunction = Function(_score_centering)
LigerFusedMoEFunction = Function(lambda x, gate_up, down, ids, scores: native.experts(x, ids, scores, gate_up, down))
LigerFusedNeighborhoodAttentionFunction = Function(functional.liger_fused_neighborhood_attention)
LigerGELUMulFunction = Function(functional.liger_geglu)
LigerGroupNormFunction = Function(functional.liger_group_norm)
LigerJSDFunction = Function(lambda *arguments: functional.liger_jsd(*arguments[:5]))
LigerKLDivLossFunction = Function(_kl)
LigerLayerNormFunction = Function(functional.liger_layer_norm)
LigerLlama4RopeFunction = Function(lambda q, k, table, block=None: liger_llama4_text_rotary_pos_emb(q, k, table))
LigerMHCCoeffsFunction = Function(_coefficients)
LigerMHCPostResFunction = Function(functional.liger_mhc_post_res)
LigerMHCPreFunction = Function(functional.liger_mhc_pre)
LigerMLPFunction = Function(lambda x, gate, up, down, *scales: swiglu_mlp(x, gate, up, down, _scales(*scales)))
LigerModulatedRMSNormFunction = Function(functional.liger_modulated_rms_norm)
LigerMultiTokenAttentionFunction = Function(functional.liger_multi_token_attention)
LigerPolyNormFunction = Function(functional.liger_poly_norm)
LigerQwen2VLMRopeFunction = Function(functional.liger_qwen2vl_mrope)
LigerRMSNormFunction = Function(lambda *arguments: functional.liger_rms_norm(*arguments[:6]))
LigerReLUSquaredFunction = Function(functional.liger_relu_squared)
LigerRopeFunction = Function(functional.liger_rope)
LigerSiLUMulFunction = Function(lambda gate, up, *scales: scaled_glu(gate, up, _scales(*scales)))
LigerSoftmaxFunction = Function(functional.liger_softmax)
LigerSparsemaxFunction = Function(functional.liger_sparsemax)
LigerStridedRopeFunction = Function(_strided_rope)
LigerTVDLossFunction = Function(lambda p, q, labels=None, *more: _losses.LigerTVDLoss(*more).forward(p, q, labels))
LigerTiledMLPFunction = Function(apply_tiled_mlp)
LigerVocabParallelCEFunction = Function(_vocabulary_parallel)

add_paths(__name__)
