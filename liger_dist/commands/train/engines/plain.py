"""No engine: one process with torch's optimizer, and checkpoints through `torch.distributed.checkpoint`.

FSDP1 and FSDP2 derive from it, and add their sharding.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

import liger_dist
from liger_dist.commands.train import models
from liger_dist.commands.train.engines import broadcast
from liger_dist.commands.train.job import Job
from liger_dist.config import JsonObject
from liger_dist.ops._adamw import FORMAT_KEY
from liger_dist.optim import CompactAdamW, empty_state
from liger_dist.report import announce

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Checkpoint = dict[str, Any]


class Plain:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device = job, device
        # Trained weights are their own fp32 master copies. Frozen ones need none, nor does the compact optimizer.
        dtype = job.recipe.dtype if job.options.adapted or job.recipe.compact else torch.float32
        adapt = partial(models.with_adapters, job.options, job.origin, in_fp32=True, stored=job.model)
        finish = (lambda model: _trained_in(dtype, adapt(model))) if job.recipe.compact else adapt
        self.module, self.model = self._build(dtype, False, job.recipe.fusion, finish)
        self._trained = {name: self._own(it) for name, it in self.unwrapped.named_parameters() if it.requires_grad}
        groups = models.parameter_groups(job, self.unwrapped)
        kind = CompactAdamW if job.recipe.compact else partial(torch.optim.AdamW, fused=True)
        groups = [it | {"params": each} for it in groups for each in by_mesh(map(self._own, it["params"]))]
        self._optimizer = kind(groups, job.recipe.lr)
        self._scaler = torch.amp.GradScaler(device.type, enabled=job.recipe.precision == "fp16")

    @property
    def unwrapped(self) -> "PreTrainedModel":
        return self.module

    def frozen(self, teacher: bool) -> nn.Module:
        job, fusion = self._job, self._job.recipe.frozen_fusion
        freeze = partial(models.frozen, job.stored(teacher), in_fp32=True)
        if teacher or job.options.adapted:
            return self._build(job.recipe.dtype, teacher, fusion, freeze)[1]
        # A reference must round as the trained model does, or the loss would take the difference for a preference.
        dtype = torch.float32 if self._autocasts() else job.recipe.dtype
        return self._build(dtype, teacher, fusion, lambda model: freeze(_trained_in(dtype, model)))[1]

    def _build(
        self, dtype: torch.dtype, teacher: bool, fusion: JsonObject, finish: Callable[["PreTrainedModel"], nn.Module]
    ) -> tuple["PreTrainedModel", nn.Module]:
        """The fused model, and what to call for it."""
        model, whole = broadcast.load(self._job, dtype, teacher, finish, self._device)
        if not teacher:
            self._split_experts(model)
        announce(liger_dist.apply(model, fusion | {"compact_optimizer": False}))  # that is built here, not replaced
        return model, self._shard(model, whole, dtype)

    def _split_experts(self, model: nn.Module) -> None:
        """Give each rank its own experts, under `--expert-parallel`."""

    def _shard(self, model: nn.Module, whole: nn.Module | None, dtype: torch.dtype) -> nn.Module:
        """Shard a model that was loaded in `dtype`. If its weights are on `meta`, fill it from rank 0's `whole`."""
        return model

    def _own(self, weight: Tensor) -> Tensor:
        """What this rank holds of a weight of `unwrapped`."""
        return weight

    def _autocasts(self) -> bool:
        """Whether trained weights reach the model in fp32 in a 16-bit run."""
        return self._job.recipe.dtype != torch.float32 and not self._job.recipe.compact

    def computing(self) -> AbstractContextManager[object]:
        return torch.autocast(self._device.type, self._job.recipe.dtype) if self._autocasts() else nullcontext()

    def set_learning_rate(self, lr: float) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        return lr

    def backward(self, loss: Tensor, last: bool) -> None:
        # FSDP reduces after every forward. That costs traffic, but holding off would keep whole gradients on each rank.
        self._scaler.scale(loss * self._job.recipe.ranks).backward()  # it averages over the ranks

    def step(self) -> float:
        self._scaler.unscale_(self._optimizer)
        parameters = list(self._trained.values())
        norm = self._norm([it.grad for it in parameters if it.grad is not None])
        for each in by_mesh(parameters) if self._job.recipe.max_grad_norm else ():
            torch.nn.utils.clip_grads_with_norm_(each, self._job.recipe.max_grad_norm, norm)
        if self._scaler.is_enabled() or norm.isfinite():
            self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return norm.item()

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        """The norm of the whole gradient, from this rank's parts of it."""
        return torch.nn.utils.get_total_norm(gradients)

    def gathered(self, tensor: Tensor) -> AbstractContextManager[Tensor]:
        return nullcontext(tensor.detach())

    def save(self, path: Path) -> None:
        dcp.save(self._state(), checkpoint_id=path)

    def load(self, path: Path) -> None:
        state = self._state()
        dcp.load(state, checkpoint_id=path)  # in place, from any number of ranks
        self._restore(state)

    def _state(self) -> Checkpoint:
        module, saved = self.unwrapped, self._optimizer.state_dict()["state"]
        frozen = {name for name, it in module.named_parameters(remove_duplicate=False) if not it.requires_grad}
        # A 4-bit weight has its scales under names that start with its own.
        entries = module.state_dict().items()
        return {
            "model": {name: it for name, it in entries if not {name, "".join(name.partition(".weight")[:2])} & frozen},
            # State is made at a weight's first gradient. Saver and loader must agree on it even without one.
            "optimizer": {
                name: saved.get(place) or empty_state(self._optimizer, self._trained[name])
                for place, name in enumerate(self._stepped())
            },
            "optimizer_format": {key: it for key, it in self._optimizer.defaults.items() if key == FORMAT_KEY},
            "scaler": self._scaler.state_dict(),
        }

    def _restore(self, state: Checkpoint) -> None:
        """Take over what loading into `_state()` has not already put in its place."""
        self._scaler.load_state_dict(state["scaler"])
        groups = [group | state["optimizer_format"] for group in self._optimizer.state_dict()["param_groups"]]
        by_place = {place: state["optimizer"][name] for place, name in enumerate(self._stepped())}
        self._optimizer.load_state_dict({"state": by_place, "param_groups": groups})

    def _stepped(self) -> list[str]:
        """The weights' names, in the optimizer's order."""
        names = {it: name for name, it in self._trained.items()}
        return [names[it] for group in self._optimizer.param_groups for it in group["params"]]


def by_mesh(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Experts that are split among ranks lie on a mesh of their own, and no op takes tensors of two."""
    found: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        found.setdefault(getattr(tensor, "device_mesh", None), []).append(tensor)
    return list(found.values())


def _trained_in(dtype: torch.dtype, model: nn.Module) -> nn.Module:
    """FSDP wants one type in a unit, and transformers loads some weights, such as a router's, in fp32 always."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    return model
