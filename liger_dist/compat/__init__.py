"""Liger Kernel's names and argument orders, over our ops. An argument that we don't honour is an error."""

from collections.abc import Callable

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
from liger_dist.compat._losses import (
    LigerCrossEntropyLoss,
    LigerFusedLinearCrossEntropyLoss,
    LigerFusedLinearJSD,
    LigerFusedLinearJSDLoss,
    LigerJSD,
    LigerKLDIVLoss,
)
from liger_dist.compat._models import AutoLigerKernelForCausalLM, install, patcher
from liger_dist.compat._models import install_with as install_with
from liger_dist.compat._preference import (
    LigerFusedLinearCPOLoss,
    LigerFusedLinearDPOLoss,
    LigerFusedLinearGRPOLoss,
    LigerFusedLinearKTOLoss,
    LigerFusedLinearORPOLoss,
    LigerFusedLinearSimPOLoss,
)

__all__ = [
    "AutoLigerKernelForCausalLM",
    "LigerCrossEntropyLoss",
    "LigerDyT",
    "LigerFusedAddRMSNorm",
    "LigerFusedLinearCPOLoss",
    "LigerFusedLinearCrossEntropyLoss",
    "LigerFusedLinearDPOLoss",
    "LigerFusedLinearGRPOLoss",
    "LigerFusedLinearJSD",
    "LigerFusedLinearJSDLoss",
    "LigerFusedLinearKTOLoss",
    "LigerFusedLinearORPOLoss",
    "LigerFusedLinearSimPOLoss",
    "LigerGEGLUMLP",
    "LigerGroupNorm",
    "LigerJSD",
    "LigerKLDIVLoss",
    "LigerLayerNorm",
    "LigerPhi3SwiGLUMLP",
    "LigerRMSNorm",
    "LigerSwiGLUMLP",
    "install",
    "liger_rotary_pos_emb",
]


def __getattr__(name: str) -> Callable[..., None]:
    if found := patcher(name):
        return found
    raise AttributeError(f"module 'liger_dist.compat' has no attribute {name!r}; docs/from-liger.md lists the names")
