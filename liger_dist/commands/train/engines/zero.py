"""DeepSpeed."""

import copy
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType

import deepspeed
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

import liger_dist
from liger_dist.commands.train import models, pretrained, saved_adapter, schedule
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.peers import join_deepspeed
from liger_dist.deepspeed import initialize

_TAG = "deepspeed"


class Zero:
    def __init__(self, job: Job, device: torch.device, sequence_groups: ModuleType | None) -> None:
        assert job.deepspeed is not None
        self._job, self._device, self._config = job, device, dict(job.deepspeed)
        if sequence_groups:
            self._config["sequence_parallel_size"] = job.options.sequence_parallel
        join_deepspeed()  # before zero.Init would, which compiles an all-reduce on a CPU
        self.module = models.with_adapters(job.options, job.origin, self._load(teacher=False), False, job.model)
        groups = models.parameter_groups(job, self.module)
        if "optimizer" in self._config:
            given: dict[str, object] = {"model_parameters": groups}
        else:
            given = {"optimizer": torch.optim.AdamW(groups, job.recipe.lr, fused=True)}
        self.model = initialize(model=self.module, config=copy.deepcopy(self._config), mpu=sequence_groups, **given)[0]
        if job.recipe.engine == "zero0" and job.recipe.precision != "fp32":
            # DeepSpeed has made a step with no gradient, which decays the weights and shifts Adam's bias correction.
            self.model.basic_optimizer.state.clear()
            self.model.optimizer.refresh_fp32_params()
        self._advance(job.skipped_steps)

    @property
    def unwrapped(self) -> PreTrainedModel:
        return self.module

    def _advance(self, steps: int) -> None:
        if self.model.lr_scheduler is not None:
            schedule.advance(self.model.lr_scheduler, steps)

    def _load(self, teacher: bool) -> PreTrainedModel:
        # While this lives, transformers shards each weight as it loads it under ZeRO-3. New weights are drawn whole,
        # so that they don't depend on the engine or on the number of ranks. Weights that are dequantised, or that an
        # adapter replaces or measures, must be whole for that.
        stored = self._job.stored(teacher)
        whole = (
            (self._job.options.random_init and not teacher)
            or stored.absent
            or pretrained.quantisation_of(stored)
            or (stored.adapter and saved_adapter.needs_whole_weights(stored.adapter))
        )
        sharding = None if whole else HfDeepSpeedConfig(copy.deepcopy(self._config))
        try:
            device = None if self._job.recipe.engine == "zero3" else self._device
            return models.load(self._job, self._job.recipe.dtype, teacher, device)
        finally:
            del sharding
            unset_hf_deepspeed_config()

    def frozen(self, teacher: bool) -> nn.Module:
        model = models.frozen(self._job.stored(teacher), self._load(teacher), in_fp32=False)
        fusion = self._job.recipe.frozen_fusion
        if self._job.recipe.engine != "zero3":
            liger_dist.apply(model, fusion)
            return model.to(self._device)
        kept = ("train_micro_batch_size_per_gpu", "bf16", "fp16", "zero_optimization")
        config = {key: copy.deepcopy(self._config[key]) for key in kept} | {"liger_dist": fusion}
        config["zero_optimization"].pop("offload_optimizer", None)
        return initialize(model=model, config=config)[0]

    def computing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def set_learning_rate(self, lr: float) -> float:
        if self.model.lr_scheduler is None:
            for group in self.model.optimizer.param_groups:
                group["lr"] = lr
        return self.model.optimizer.param_groups[0]["lr"]

    def backward(self, loss: Tensor, last: bool) -> None:
        # DeepSpeed sums over the ranks that share a sequence, and averages over the groups of them.
        self.model.backward(loss * self._job.recipe.groups, scale_wrt_gas=False)
        if not last:
            self.model.step()  # only counts the forward

    def step(self) -> float:
        with torch.no_grad():  # or gloo refuses the all-gather of DeepSpeed 0.18's ZeRO-2
            self.model.step()
        if not self.model.was_step_applied():
            return math.inf
        return float(self.model.get_global_grad_norm())

    @contextmanager
    def gathered(self, tensor: Tensor) -> Iterator[Tensor]:
        with deepspeed.zero.GatheredParameters([tensor]):
            yield tensor

    def save(self, path: Path) -> None:
        self.model.save_checkpoint(str(path), _TAG, exclude_frozen_parameters=self._job.options.adapted)

    def load(self, path: Path) -> None:
        # The checkpoint brings the rate, the betas, the clipping and the like of the launch that wrote it.
        settings = [
            {key: value for key, value in group.items() if key not in ("params", "step")}
            for group in self.model.optimizer.param_groups
        ]
        strict = not self._job.options.adapted
        loaded, _ = self.model.load_checkpoint(
            str(path), _TAG, load_module_strict=strict, load_lr_scheduler_states=False
        )
        if loaded is None:
            raise OSError(f"DeepSpeed found nothing to load in {path}")
        for group, own in zip(self.model.optimizer.param_groups, settings, strict=True):
            group.update(own)
        self.model.optimizer.clip_grad = self._job.recipe.max_grad_norm
        self._advance(self.model.global_steps - self.model.skipped_steps)
