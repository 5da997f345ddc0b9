"""DeepSpeed."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
from torch import Tensor
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

import liger_dist
from liger_dist._internals.engines import skip_cpu_all_reduce
from liger_dist.commands.train import models
from liger_dist.commands.train.job import Job
from liger_dist.deepspeed import initialize

_TAG = "deepspeed"


class Zero:
    def __init__(self, job: Job, device: torch.device) -> None:
        assert job.deepspeed is not None
        self._job, self._device, self._config = job, device, job.deepspeed
        # zero.Init joins the process group before `initialize` can keep DeepSpeed from compiling this on a CPU.
        skip_cpu_all_reduce(deepspeed)
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
        self.module = models.with_adapters(job, self._load(teacher=False), in_fp32=False)
        groups = models.parameter_groups(job, self.module)
        if "optimizer" in self._config:
            given: dict[str, Any] = {"model_parameters": groups}
        else:
            given = {"optimizer": torch.optim.AdamW(groups, job.recipe.lr, fused=True)}
        self.model = initialize(model=self.module, config=copy.deepcopy(self._config), **given)[0]

    def _load(self, teacher: bool) -> Any:
        # While this lives, transformers shards each weight as it loads it under ZeRO-3. New weights are drawn whole,
        # so that they don't depend on the engine or on the number of ranks.
        drawn = self._job.options.random_init and not teacher
        sharding = None if drawn else HfDeepSpeedConfig(copy.deepcopy(self._config))
        try:
            return models.load(self._job, self._job.recipe.dtype, teacher)
        finally:
            del sharding
            unset_hf_deepspeed_config()

    def frozen(self, teacher: bool) -> Any:
        model = self._load(teacher).requires_grad_(False).eval()
        fusion = self._job.recipe.fusion | {"activations": "keep", "memory_budget": None}
        if self._job.recipe.engine != "zero3":
            liger_dist.apply(model, fusion)
            return model.to(self._device)
        kept = ("train_micro_batch_size_per_gpu", "bf16", "fp16", "zero_optimization")
        config = {key: copy.deepcopy(self._config[key]) for key in kept} | {"liger_dist": fusion}
        config["zero_optimization"].pop("offload_optimizer", None)
        return initialize(model=model, config=config)[0]

    def set_learning_rate(self, lr: float) -> float:
        if self.model.lr_scheduler is None:
            for group in self.model.optimizer.param_groups:
                group["lr"] = lr
        return self.model.optimizer.param_groups[0]["lr"]

    def backward(self, loss: Tensor, last: bool) -> None:
        self.model.backward(loss, scale_wrt_gas=False)
        if not last:
            self.model.step()  # only counts the forward

    def step(self) -> float:
        self.model.step()
        if not self.model.was_step_applied():
            return math.inf
        return float(self.model.get_global_grad_norm())

    @contextmanager
    def gathered(self, tensor: Tensor) -> Iterator[Tensor]:
        with deepspeed.zero.GatheredParameters([tensor]):
            yield tensor

    def save(self, path: Path) -> None:
        try:
            self.model.save_checkpoint(str(path), _TAG, exclude_frozen_parameters=self._job.options.lora)
        except RuntimeError:
            # torch.save drops the system's reason for a failed write. Writing on in the ruined files brings it back.
            for ruined in path.rglob("*.pt"):
                with open(ruined, "ab") as file:
                    file.write(bytes(1 << 20))
            raise

    def load(self, path: Path) -> None:
        loaded, _ = self.model.load_checkpoint(str(path), _TAG, load_module_strict=not self._job.options.lora)
        if loaded is None:
            raise OSError(f"DeepSpeed found nothing to load in {path}")
