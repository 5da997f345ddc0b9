"""FSDP2, with checkpoints through `torch.distributed.checkpoint`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import liger_dist
from liger_dist.commands.train import models
from liger_dist.commands.train.job import Job
from liger_dist.fsdp import shard


class Fsdp2:
    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device = job, device
        # Trained weights are their own fp32 master copies. Frozen ones need none.
        model = models.load(job, job.recipe.dtype if job.options.lora else torch.float32)
        self.model = self.module = self._shard(models.with_adapters(job, model, in_fp32=True), job.recipe.fusion)
        self._trained = {name: it for name, it in self.model.named_parameters() if it.requires_grad}
        self._optimizer = torch.optim.AdamW(models.parameter_groups(job, self.model), job.recipe.lr, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, enabled=job.recipe.precision == "fp16")

    def _shard(self, model: Any, fusion: dict[str, Any]) -> Any:
        liger_dist.apply(model, fusion)
        return shard(model, mp_policy=MixedPrecisionPolicy(self._job.recipe.dtype, reduce_dtype=torch.float32))

    def frozen(self, teacher: bool) -> Any:
        model = models.load(self._job, self._job.recipe.dtype, teacher).requires_grad_(False).eval()
        return self._shard(model, self._job.recipe.fusion | {"activations": "keep", "memory_budget": None})

    def set_learning_rate(self, lr: float) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        return lr

    def backward(self, loss: Tensor, last: bool) -> None:
        # Reducing after every forward costs traffic, but holding off would keep whole gradients on each rank.
        self._scaler.scale(loss).backward()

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

    def _state(self) -> dict[str, Any]:
        for parameter in self._trained.values():
            # AdamW makes these at a weight's first gradient. Saver and loader must agree on them even without one.
            if not self._optimizer.state[parameter]:
                moments = {name: torch.zeros_like(parameter.detach()) for name in ("exp_avg", "exp_avg_sq")}
                self._optimizer.state[parameter] = {"step": torch.zeros((), device=self._device), **moments}
        frozen = {name for name, it in self.model.named_parameters(remove_duplicate=False) if not it.requires_grad}
        return {
            "model": {name: tensor for name, tensor in self.model.state_dict().items() if name not in frozen},
            "optimizer": {name: dict(self._optimizer.state[it]) for name, it in self._trained.items()},
            "scaler": self._scaler.state_dict(),
        }


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
