"""What the launcher's hooks give a model, for one on which a script calls `apply`. Other models are left alone."""

import functools
from collections.abc import Mapping
from types import ModuleType

from torch import nn

from liger_dist._imports import when_imported
from liger_dist.fuse.apply import report_of
from liger_dist.integrations import readers, trl


def prepare(model: nn.Module) -> None:
    trl.attach(model)
    _install()


@functools.cache
def _install() -> None:
    from liger_dist import deepspeed

    readers.install()
    deepspeed.install_for_fused_models()
    when_imported("transformers.trainer", _serve_ligers_flag)


def _serve_ligers_flag(trainer: ModuleType) -> None:
    """`use_liger_kernel=True` would put Liger's forwards over ours."""
    theirs = trainer.apply_liger_kernel

    def apply_liger_kernel(model: nn.Module, kernel_config: Mapping[str, object] | None) -> None:
        from liger_dist.compat._models import serve_flag

        report = report_of(model)
        (serve_flag if report is not None and report.fused else theirs)(model, kernel_config)

    vars(trainer)["apply_liger_kernel"] = apply_liger_kernel
