"""FSDP2: each rank holds its rows of each weight, as a DTensor."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from liger_dist.commands.train.engines import broadcast, experts
from liger_dist.commands.train.engines.plain import Plain, by_mesh
from liger_dist.commands.train.job import Job
from liger_dist.fsdp import shard


class Fsdp2(Plain):
    def __init__(self, job: Job, device: torch.device) -> None:
        parts = job.options.expert_parallel
        self._experts = experts.mesh_of(device.type, job.recipe.ranks, parts) if parts > 1 else None
        super().__init__(job, device)

    def _split_experts(self, model: nn.Module) -> None:
        if self._experts is not None:
            experts.split(model, self._experts)

    @torch.no_grad()
    def _shard(self, model: nn.Module, whole: nn.Module | None, dtype: torch.dtype) -> nn.Module:
        packed = {it for it in model.parameters() if not it.is_floating_point()}  # each rank keeps all of these
        policy = MixedPrecisionPolicy(self._job.recipe.dtype, reduce_dtype=torch.float32)
        if self._experts is not None:
            experts.shard(model, self._experts, policy)
        shard(model, mp_policy=policy, ignored_params=packed or None)
        if any(parameter.is_meta for parameter in model.parameters()):
            for tensor, value in broadcast.values(model.to_empty(device=self._device), whole, self._device):
                tensor.copy_(value)
        return model

    def _autocasts(self) -> bool:
        return False  # every weight is gathered in the recipe's dtype

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        norms = [_whole(Plain._norm(self, each)) for each in by_mesh(gradients)]
        return norms[0] if len(norms) == 1 else super()._norm(norms)

    def gathered(self, tensor: Tensor) -> AbstractContextManager[Tensor]:
        return nullcontext(_whole(tensor.detach()))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
