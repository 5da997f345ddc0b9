"""`liger_kernel.chunked_loss`."""

from liger_dist.compat._alias import add_paths
from liger_dist.compat._arguments import Function
from liger_dist.compat.chunked_loss import functional
from liger_dist.compat.chunked_loss._losses import (
    LigerFusedLinearCosineSimilarityLoss,
    LigerFusedLinearCPOLoss,
    LigerFusedLinearDPOLoss,
    LigerFusedLinearGRPOLoss,
    LigerFusedLinearJSDLoss,
    LigerFusedLinearKTOLoss,
    LigerFusedLinearORPOLoss,
    LigerFusedLinearSimPOLoss,
)

__all__ = [
    "LigerFusedLinearCPOLoss",
    "LigerFusedLinearCosineSimilarityLoss",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearGRPOLoss",
    "LigerFusedLinearJSDLoss",
    "LigerFusedLinearKTOLoss",
    "LigerFusedLinearORPOLoss",
    "LigerFusedLinearSimPOLoss",
]

LigerFusedLinearDPOFunction = Function(functional.liger_fused_linear_dpo)
LigerFusedLinearORPOFunction = Function(functional.liger_fused_linear_orpo)
LigerFusedLinearCPOFunction = Function(functional.liger_fused_linear_cpo)
LigerFusedLinearSimPOFunction = Function(functional.liger_fused_linear_simpo)
LigerFusedLinearKTOFunction = Function(functional.liger_fused_linear_kto)
LigerFusedLinearGRPOFunction = Function(functional.liger_fused_linear_grpo)
LigerFusedLinearJSDFunction = Function(functional.liger_fused_linear_jsd)
LigerFusedLinearCosineSimilarityFunction = Function(functional.liger_fused_linear_cosine)

add_paths(__name__)
