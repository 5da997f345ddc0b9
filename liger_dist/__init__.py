"""Fused kernels and an activation-memory dial for DeepSpeed and FSDP jobs. Importing this patches nothing."""

from liger_dist import ops
from liger_dist.config import Config
from liger_dist.patch.apply import apply, remove
from liger_dist.patch.report import Report

__all__ = ["Config", "Report", "apply", "ops", "remove"]
