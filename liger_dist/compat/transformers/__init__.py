"""`liger_kernel.transformers`, with the names of its modules for single ops and of `experimental`."""

from importlib import import_module
from typing import Any

from liger_dist.compat._alias import add_paths
from liger_dist.compat._layers import (
    LigerDyT,
    LigerFusedAddRMSNorm,
    LigerGEGLUMLP,
    LigerGroupNorm,
    LigerLayerNorm,
    LigerPhi3SwiGLUMLP,
    LigerRMSNorm,
    LigerSwiGLUMLP,
    liger_rotary_pos_emb,
)
from liger_dist.compat._models import AutoLigerKernelForCausalLM
from liger_dist.compat.transformers import _patching
from liger_dist.compat.transformers._losses import (
    LigerCrossEntropyLoss,
    LigerFusedCETVDLoss,
    LigerFusedLinearCrossEntropyLoss,
    LigerFusedLinearJSD,
    LigerFusedLinearKLDivLoss,
    LigerJSD,
    LigerKLDIVLoss,
    LigerTVDLoss,
    LigerVocabParallelCrossEntropy,
)
from liger_dist.compat.transformers._mlps import (
    LigerBlockSparseTop2MLP,
    LigerExperts,
    LigerFalconH1MLP,
    LigerFalconH1SwiGLUMLP,
    LigerGEGLUMLPForGemma4,
    LigerHunyuanV1SwiGLUMLP,
    LigerMLP,
    LigerQwen3MoeSwiGLUMLP,
    LigerSwiGLUMLPForMuseGlimmer,
    LigerTiledGEGLUMLP,
    LigerTiledSwiGLUMLP,
)
from liger_dist.compat.transformers._modules import (
    LigerEmbedding,
    LigerFusedNeighborhoodAttention,
    LigerFusedNeighborhoodAttentionConfig,
    LigerFusedNeighborhoodAttentionLayer,
    LigerMHC,
    LigerMultiTokenAttention,
    LigerReLUSquared,
    LigerSoftmax,
    LigerSparsemax,
)
from liger_dist.compat.transformers._norms import (
    LigerModulatedRMSNorm,
    LigerPolyNorm,
    LigerRMSNormForGemma,
    LigerRMSNormForGemma2,
    LigerRMSNormForGemma3,
    LigerRMSNormForGemma4,
    LigerRMSNormForGlm4,
    LigerRMSNormForMuseGlimmer,
    LigerRMSNormForMuseGlimmerTextCentered,
    LigerRMSNormForOlmo2,
    LigerRMSNormForQwen3Next,
)
from liger_dist.compat.transformers._patching import _apply_liger_kernel, _apply_liger_kernel_to_instance
from liger_dist.compat.transformers._policy_losses import LigerFusedLinearScoreCenteringLoss, triton_grpo_loss
from liger_dist.compat.transformers._rotary import (
    liger_llama4_text_rotary_pos_emb,
    liger_llama4_vision_rotary_pos_emb,
    liger_multimodal_rotary_pos_emb,
    liger_rotary_pos_emb_gpt_oss,
    liger_rotary_pos_emb_vision,
)
from liger_dist.ops._rare.score_centering import ISCorrection

__all__ = [
    "AutoLigerKernelForCausalLM",
    "ISCorrection",
    "LigerBlockSparseTop2MLP",
    "LigerCrossEntropyLoss",
    "LigerDyT",
    "LigerEmbedding",
    "LigerExperts",
    "LigerFalconH1MLP",
    "LigerFalconH1SwiGLUMLP",
    "LigerFusedAddRMSNorm",
    "LigerFusedCETVDLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearJSD",
    "LigerFusedLinearKLDivLoss",
    "LigerFusedLinearScoreCenteringLoss",
    "LigerFusedNeighborhoodAttention",
    "LigerFusedNeighborhoodAttentionConfig",
    "LigerFusedNeighborhoodAttentionLayer",
    "LigerGEGLUMLP",
    "LigerGEGLUMLPForGemma4",
    "LigerGroupNorm",
    "LigerHunyuanV1SwiGLUMLP",
    "LigerJSD",
    "LigerKLDIVLoss",
    "LigerLayerNorm",
    "LigerMHC",
    "LigerMLP",
    "LigerModulatedRMSNorm",
    "LigerMultiTokenAttention",
    "LigerPhi3SwiGLUMLP",
    "LigerPolyNorm",
    "LigerQwen3MoeSwiGLUMLP",
    "LigerRMSNorm",
    "LigerRMSNormForGemma",
    "LigerRMSNormForGemma2",
    "LigerRMSNormForGemma3",
    "LigerRMSNormForGemma4",
    "LigerRMSNormForGlm4",
    "LigerRMSNormForMuseGlimmer",
    "LigerRMSNormForMuseGlimmerTextCentered",
    "LigerRMSNormForOlmo2",
    "LigerRMSNormForQwen3Next",
    "LigerReLUSquared",
    "LigerSoftmax",
    "LigerSparsemax",
    "LigerSwiGLUMLP",
    "LigerSwiGLUMLPForMuseGlimmer",
    "LigerTVDLoss",
    "LigerTiledGEGLUMLP",
    "LigerTiledSwiGLUMLP",
    "LigerVocabParallelCrossEntropy",
    "_apply_liger_kernel",
    "_apply_liger_kernel_to_instance",
    "is_transformers_available",
    "liger_llama4_text_rotary_pos_emb",
    "liger_llama4_vision_rotary_pos_emb",
    "liger_multimodal_rotary_pos_emb",
    "liger_rotary_pos_emb",
    "liger_rotary_pos_emb_gpt_oss",
    "liger_rotary_pos_emb_vision",
    "triton_grpo_loss",
]
__all__ += list(_patching.ORDERS)


def is_transformers_available() -> bool:
    """liger-dist depends on it."""
    return True


def __dir__() -> list[str]:
    patches = (_patching.PREFIX + kind.replace("-", "_") for kind in _patching.patch_functions())
    return sorted({*globals(), *__all__, *patches, "MODEL_TYPE_TO_APPLY_LIGER_FN"})


def __getattr__(name: str) -> Any:
    if name == "MODEL_TYPE_TO_APPLY_LIGER_FN":
        return _patching.patch_functions()
    if name.startswith("Liger") and name.endswith("Function"):  # which Liger's module for each op imports
        return getattr(import_module("liger_dist.compat.ops"), name)
    if (patch := _patching.patch_function(name)) is not None:
        return patch
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}; docs/from-liger.md lists the names")


add_paths(__name__)
