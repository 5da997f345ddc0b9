"""FSDP2, with checkpoints through `torch.distributed.checkpoint`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import liger_dist
from liger_dist.commands import quantised
from liger_dist.commands.train import models, pretrained
from liger_dist.commands.train.engines import broadcast
from liger_dist.commands.train.job import Job
from liger_dist.config import JsonObject
from liger_dist.fsdp import shard
from liger_dist.optim import FORMAT_KEY, SAVED, CompactAdamW
from liger_dist.report import say

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Fsdp2:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device = job, device
        # On one rank there is nothing to shard, and gathering hundreds of small adapters would only keep the host busy.
        self._plain = job.options.adapted and job.recipe.ranks == 1
        # Trained weights are their own fp32 master copies. Frozen ones need none, nor does the compact optimizer.
        dtype = job.recipe.dtype if job.options.adapted or job.recipe.compact else torch.float32
        adapt = partial(models.with_adapters, job.options, job.origin, in_fp32=True, stored=job.model)
        finish = (lambda model: _all_in(dtype, adapt(model))) if job.recipe.compact else adapt
        self.model = self.module = self._build(dtype, False, job.recipe.fusion, finish)
        self._trained = {name: it for name, it in self.model.named_parameters() if it.requires_grad}
        kind = CompactAdamW if job.recipe.compact else partial(torch.optim.AdamW, fused=True)
        self._optimizer = kind(models.parameter_groups(job, self.model), job.recipe.lr)
        self._scaler = torch.amp.GradScaler(device.type, enabled=job.recipe.precision == "fp16")

    def frozen(self, teacher: bool) -> nn.Module:
        fusion = self._job.recipe.fusion | {"activations": "keep", "memory_budget": None}
        freeze = partial(models.frozen, self._job.stored(teacher), in_fp32=True)
        return self._build(self._job.recipe.dtype, teacher, fusion, freeze)

    def _build(
        self, dtype: torch.dtype, teacher: bool, fusion: JsonObject, finish: Callable[["PreTrainedModel"], nn.Module]
    ) -> nn.Module:
        job, whole = self._job, None
        stored = job.stored(teacher)
        settings = quantised.settings_of(pretrained.stored_config(stored))
        if job.recipe.ranks == 1 or models.in_four_bits(job, teacher):
            model = finish(models.load(job, dtype, teacher, self._device)).to(self._device)
        elif teacher and settings and quantised.obstacle(settings):  # its modules are not those that its config builds
            model = finish(models.load(job, dtype, teacher))
        else:
            whole = finish(models.load(job, dtype, teacher)) if dist.get_rank() == 0 else None
            model = broadcast.conform(finish(models.outline(job.origin, pretrained.config_of(stored), dtype)), whole)
        report = liger_dist.apply(model, fusion)
        if self._plain:
            say(report)  # as `shard` does
        else:
            packed = {it for it in model.parameters() if not it.is_floating_point()}  # each rank keeps all of these
            policy = MixedPrecisionPolicy(job.recipe.dtype, reduce_dtype=torch.float32)
            shard(model, mp_policy=policy, ignored_params=packed or None)
        if any(parameter.is_meta for parameter in model.parameters()):
            broadcast.fill(model, whole, self._device)
        return model

    def computing(self) -> AbstractContextManager[object]:
        dtype = self._job.recipe.dtype
        return torch.autocast(self._device.type, dtype) if self._plain and dtype != torch.float32 else nullcontext()

    def set_learning_rate(self, lr: float) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        return lr

    def backward(self, loss: Tensor, last: bool) -> None:
        # Reducing after every forward costs traffic, but holding off would keep whole gradients on each rank.
        self._scaler.scale(loss * self._job.recipe.ranks).backward()  # FSDP averages over the ranks

    def step(self) -> float:
        self._scaler.unscale_(self._optimizer)
        parameters = list(self._trained.values())
        norm = torch.nn.utils.get_total_norm([it.grad for it in parameters if it.grad is not None])
        norm = _whole(norm)
        if self._job.recipe.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, self._job.recipe.max_grad_norm, norm)
        if self._scaler.is_enabled() or norm.isfinite():
            self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return norm.item()

    def gathered(self, tensor: Tensor) -> AbstractContextManager[Tensor]:
        return nullcontext(_whole(tensor.detach()))

    def save(self, path: Path) -> None:
        dcp.save(self._state(), checkpoint_id=path)

    def load(self, path: Path) -> None:
        state = self._state()
        dcp.load(state, checkpoint_id=path)  # in place, from any number of ranks
        self._scaler.load_state_dict(state["scaler"])
        groups = [group | state["optimizer_format"] for group in self._optimizer.state_dict()["param_groups"]]
        by_place = {place: state["optimizer"][name] for place, name in enumerate(self._stepped())}
        self._optimizer.load_state_dict({"state": by_place, "param_groups": groups})

    def _stepped(self) -> list[str]:
        """The weights' names, in the optimizer's order."""
        names = {it: name for name, it in self._trained.items()}
        return [names[it] for group in self._optimizer.param_groups for it in group["params"]]

    def _optimizer_state(self) -> dict[str, dict[str, Tensor]]:
        """State is made at a weight's first gradient. Saver and loader must agree on it even without one."""
        found, saved, compact = {}, self._optimizer.state_dict()["state"], self._job.recipe.compact
        for place, name in enumerate(self._stepped()):
            weight = self._trained[name].detach()
            found[name] = saved.get(place) or {"step": torch.zeros((), device=self._device)} | {
                key: torch.zeros_like(weight).to("cpu" if compact else weight.device)
                for key in (SAVED if compact else ("exp_avg", "exp_avg_sq"))
            }
        return found

    def _state(self) -> dict[str, Any]:
        frozen = {name for name, it in self.model.named_parameters(remove_duplicate=False) if not it.requires_grad}
        # A 4-bit weight has its scales under names that start with its own.
        entries = self.model.state_dict().items()
        return {
            "model": {name: it for name, it in entries if not {name, "".join(name.partition(".weight")[:2])} & frozen},
            "optimizer": self._optimizer_state(),
            "optimizer_format": {key: it for key, it in self._optimizer.defaults.items() if key == FORMAT_KEY},
            "scaler": self._scaler.state_dict(),
        }


def _all_in(dtype: torch.dtype, model: nn.Module) -> nn.Module:
    """FSDP wants one type in a unit, and transformers loads some weights, such as a router's, in fp32 always."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
    return model


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
