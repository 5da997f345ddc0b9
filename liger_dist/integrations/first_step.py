"""`run --fuse` for a script with no engine: fuse a model at its first training step."""

from typing import Any

import torch
from torch import nn

from liger_dist.config import Config
from liger_dist.fuse.apply import apply_once
from liger_dist.head.call import is_task_model
from liger_dist.integrations.builds import when_built
from liger_dist.patches.patch import Fusion, Patch, uninstall


def install_with(config: Config) -> None:
    def wait_for_step(model: nn.Module) -> bool:
        if wanted := is_task_model(model):
            _FirstStep(model).install(Fusion(config))
        return wanted

    when_built(wait_for_step)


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
