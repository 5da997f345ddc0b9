"""Fused kernels and an activation-memory dial for DeepSpeed and FSDP jobs. Importing this patches nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from liger_dist import _beside_apply, ops
from liger_dist._install import install
from liger_dist.config import Config
from liger_dist.fuse.apply import apply, remove
from liger_dist.fuse.apply import before_apply as _before_apply
from liger_dist.head.distill import distill
from liger_dist.head.logprobs import logprobs
from liger_dist.report import Report

if TYPE_CHECKING:
    from liger_dist.loading import load_in_4bit

__all__ = ["Config", "Report", "apply", "distill", "install", "load_in_4bit", "logprobs", "ops", "remove"]

_before_apply.append(_beside_apply.prepare)


def __getattr__(name: str) -> Any:
    if name == "load_in_4bit":  # it needs transformers
        return import_module("liger_dist.loading").load_in_4bit
    if name in ("compat", "deepspeed", "fsdp", "losses", "nn", "optim"):
        return import_module(f"liger_dist.{name}")
    raise AttributeError(f"module 'liger_dist' has no attribute {name!r}")
