"""`run --fuse` for a script with no engine: fuse a model at its first training step, or say that none was fused."""

import atexit
import os
from typing import Any

import torch
from torch import nn

from liger_dist.config import Config
from liger_dist.fuse.apply import apply_once
from liger_dist.head.call import is_task_model
from liger_dist.integrations.builds import when_built
from liger_dist.patches.patch import Fusion, Patch, uninstall
from liger_dist.report import announced, say


def install_with(config: Config) -> None:
    def wait_for_step(model: nn.Module) -> bool:
        if wanted := is_task_model(model):
            _FirstStep(model).install(Fusion(config))
        return wanted

    when_built(wait_for_step)
    atexit.register(_say_if_nothing_was_fused)


class _FirstStep(Patch):
    """An engine's hook, or the script's own `apply`, takes it off before it ever runs."""

    of_model = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if self.removed or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self.stock(*args, **kwargs)
        outermost = vars(model).get("forward") == self.entry
        uninstall(self)
        apply_once(model, self.fusion.config)
        return model.forward(*args, **kwargs) if outermost else self.stock(*args, **kwargs)


def _say_if_nothing_was_fused() -> None:
    if not announced and os.environ.get("RANK", "0") == "0":
        remedy = "call `liger_dist.apply(model)` in the script"
        say(f"liger-dist: --fuse met no engine and no model of transformers in training, and fused nothing; {remedy}")
