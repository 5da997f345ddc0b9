"""FSDP2: each rank holds its rows of each weight, as a DTensor."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from liger_dist.commands.train.engines import broadcast
from liger_dist.commands.train.engines.plain import Plain
from liger_dist.fsdp import shard


class Fsdp2(Plain):
    @torch.no_grad()
    def _shard(self, model: nn.Module, whole: nn.Module | None, dtype: torch.dtype) -> nn.Module:
        packed = {it for it in model.parameters() if not it.is_floating_point()}  # each rank keeps all of these
        policy = MixedPrecisionPolicy(self._job.recipe.dtype, reduce_dtype=torch.float32)
        shard(model, mp_policy=policy, ignored_params=packed or None)
        if any(parameter.is_meta for parameter in model.parameters()):
            for tensor, value in broadcast.values(model.to_empty(device=self._device), whole, self._device):
                tensor.copy_(value)
        return model

    def _autocasts(self) -> bool:
        return False  # every weight is gathered in the recipe's dtype

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return _whole(super()._norm(gradients))

    def gathered(self, tensor: Tensor) -> AbstractContextManager[Tensor]:
        return nullcontext(_whole(tensor.detach()))


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
