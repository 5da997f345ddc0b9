"""Liger Kernel's interface, over our ops.

`transformers`, `chunked_loss` and `ops` here stand for Liger's packages of those names, down to dtypes and defaults.
The names at this level are shorter paths to the most common of their classes and functions.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType

from liger_dist.compat._models import install
from liger_dist.compat._models import install_with as install_with
from liger_dist.compat.chunked_loss import (
    LigerFusedLinearCPOLoss,
    LigerFusedLinearDPOLoss,
    LigerFusedLinearGRPOLoss,
    LigerFusedLinearJSDLoss,
    LigerFusedLinearKTOLoss,
    LigerFusedLinearORPOLoss,
    LigerFusedLinearSimPOLoss,
)
from liger_dist.compat.transformers import (
    AutoLigerKernelForCausalLM,
    LigerCrossEntropyLoss,
    LigerDyT,
    LigerFusedAddRMSNorm,
    LigerFusedLinearCrossEntropyLoss,
    LigerFusedLinearJSD,
    LigerGEGLUMLP,
    LigerGroupNorm,
    LigerJSD,
    LigerKLDIVLoss,
    LigerLayerNorm,
    LigerPhi3SwiGLUMLP,
    LigerRMSNorm,
    LigerSwiGLUMLP,
    liger_rotary_pos_emb,
)
from liger_dist.compat.transformers._patching import patch_function as _patch_function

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
    if name == "ops":
        return import_module(f"{__name__}.ops")
    if found := _patch_function(name):
        return found
    raise AttributeError(f"module 'liger_dist.compat' has no attribute {name!r}; docs/from-liger.md lists the names")
