"""Liger Kernel's interface, over our ops.

`transformers`, `chunked_loss` and `ops` here stand for Liger's packages of those names, down to dtypes and defaults.
The names at this level are the common ones, with losses in fp32 and a scratch that is sized for speed.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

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


def __getattr__(name: str) -> Callable[..., None] | ModuleType:
    if name in ("chunked_loss", "ops", "transformers"):
        return import_module(f"{__name__}.{name}")
    if found := patcher(name):
        return found
    raise AttributeError(f"module 'liger_dist.compat' has no attribute {name!r}; docs/from-liger.md lists the names")
