"""What the loop asks of an engine."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor, nn

from liger_dist.commands.engines import is_zero, runs_plain
from liger_dist.commands.train import pretrained, sequence
from liger_dist.commands.train.job import Job

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Engine(Protocol):
    model: nn.Module  # what to call
    module: "PreTrainedModel"  # the transformers or PEFT model inside it

    @property
    def unwrapped(self) -> "PreTrainedModel":
        """`module` with the names and shapes that it has under no engine. Read its weights through `gathered`."""

    def frozen(self, teacher: bool) -> nn.Module:
        """The teacher, or else the model as it was before training, sharded as the trained one is."""

    def computing(self) -> AbstractContextManager[object]:
        """The context in which to call the models, such as autocast."""

    def set_learning_rate(self, lr: float) -> float:
        """Set the next step's rate, unless the engine has a schedule of its own. Returns the rate in force."""

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add the gradient of `loss`, summed over the ranks. `last` marks the step's last call."""

    def step(self) -> float:
        """Clip and update. Returns the gradient's norm; if that is not finite, no weight has changed."""

    def gathered(self, tensor: Tensor) -> AbstractContextManager[Tensor]:
        """The whole of an entry of the state dict of `unwrapped`. All ranks call it."""

    def save(self, path: Path) -> None: ...

    def load(self, path: Path) -> None:
        """The weights and the optimizer's state. Its settings and the schedule stay the job's."""


def build_engine(job: Job, device: torch.device) -> Engine:
    groups = None
    if (parts := job.options.sequence_parallel) > 1:
        groups = sequence.register(pretrained.config_of(job.model), parts)
    if is_zero(job.recipe.engine):
        from liger_dist.commands.train.engines.zero import Zero

        return Zero(job, device, groups)
    from liger_dist.commands.train.engines.fsdp1 import Fsdp1
    from liger_dist.commands.train.engines.fsdp2 import Fsdp2
    from liger_dist.commands.train.engines.plain import Plain

    if runs_plain(job.recipe.engine, job.recipe.ranks, job.options.adapted):
        return Plain(job, device)
    return (Fsdp1 if job.recipe.engine == "fsdp1" else Fsdp2)(job, device)
