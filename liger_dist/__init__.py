"""Fused kernels and an activation-memory dial for DeepSpeed and FSDP jobs. Importing this patches nothing."""

from importlib import import_module
from types import ModuleType

from liger_dist import _beside_apply, ops
from liger_dist._install import install
from liger_dist.config import Config
from liger_dist.fuse.apply import apply, remove
from liger_dist.fuse.apply import before_apply as _before_apply
from liger_dist.head.distill import distill
from liger_dist.head.logprobs import logprobs
from liger_dist.report import Report

__all__ = ["Config", "Report", "apply", "distill", "install", "logprobs", "ops", "remove"]

_before_apply.append(_beside_apply.prepare)


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "deepspeed", "fsdp", "losses", "nn", "optim"):
        return import_module(f"liger_dist.{name}")
    raise AttributeError(f"module 'liger_dist' has no attribute {name!r}")
