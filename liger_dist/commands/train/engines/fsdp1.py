"""FSDP1. Its checkpoints have each tensor in its own shape, as FSDP2's do, and so load on any number of ranks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import CustomPolicy
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from liger_dist._internals.peft import LORA_ON_PARAMETER, kind_name
from liger_dist.commands.quantised import is_packed
from liger_dist.commands.train.engines import broadcast
from liger_dist.commands.train.engines.plain import Checkpoint, Plain
from liger_dist.commands.train.engines.slices import Slice, Sliced, like, replace_parameters
from liger_dist.commands.train.job import Job
from liger_dist.fsdp import units_of
from liger_dist.layers.experts import FusedExperts
from liger_dist.patches.patch import patch_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Fsdp1(Plain):
    """FSDP1 flattens a unit's weights into one tensor of one type. So each rank keeps all of those that differ.

    Those are the adapters, 4-bit weights, and frozen weights that transformers keeps in fp32. Adapters could be units
    of their own, but PEFT reads those of experts and embeddings without the call that would gather them.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        self._mesh = init_device_mesh(device.type, (job.recipe.ranks,))
        self._models: list[Sliced] = []  # the trained one comes first
        super().__init__(job, device)

    @property
    def unwrapped(self) -> "PreTrainedModel":
        return self._models[0].unwrapped

    def _shard(self, model: nn.Module, whole: nn.Module | None, dtype: torch.dtype) -> nn.Module:
        def is_replicated(weight: Tensor) -> bool:
            return weight.dtype != dtype or is_packed(weight) or (weight.requires_grad and self._job.options.adapted)

        if empty := [it for it in model.parameters() if it.is_meta]:
            # The host gives these no memory, since nothing writes to them. FSDP moves them a unit at a time.
            replace_parameters(model, {it: like(it, "cpu") for it in empty})
        replicated, units = {*filter(is_replicated, model.parameters()), *_parametrized(model)}, set(units_of(model))
        for weight in replicated:
            weight.data = weight.data.to(self._device)
        wrap = partial(
            FullyShardedDataParallel,
            auto_wrap_policy=CustomPolicy(units.__contains__),
            mixed_precision=MixedPrecision(self._job.recipe.dtype, reduce_dtype=torch.float32),
            ignored_states=list(replicated) or None,
            device_id=self._device,
            use_orig_params=True,  # for the optimizer's groups
        )
        self._models.append(sliced := Sliced(model, replicated, wrap))
        for tensor, value in broadcast.values(sliced.unwrapped, whole, self._device) if empty else ():
            sliced.assign(tensor, value)
        return sliced.wrapped

    def _slice(self, tensor: Tensor) -> Slice | None:
        return self._models[0].slices.get(tensor)

    def _own(self, weight: Tensor) -> Tensor:
        return found.own if (found := self._slice(weight)) else weight

    def _autocasts(self) -> bool:
        return self._job.options.adapted and super()._autocasts()

    def step(self) -> float:
        if self._job.options.adapted:
            _average_gradients(list(self._trained.values()))
        elif self._scaler.is_enabled():
            # An overflow in any slice must reach each rank's scaler. ShardedGradScaler fails with fused AdamW.
            gradients = [it.grad for it in self._trained.values() if it.grad is not None]
            gradients[0].add_(0 * self._norm(gradients))
        return super().step()

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        if self._job.options.adapted:
            return super()._norm(gradients)
        square = super()._norm(gradients).to(self._device, torch.float64).square()
        dist.all_reduce(square)
        return square.sqrt().float()

    def gathered(self, tensor: Tensor) -> AbstractContextManager[Tensor]:
        return nullcontext(found.gather(found.own) if (found := self._slice(tensor)) else tensor.detach())

    def _state(self) -> Checkpoint:
        state = super()._state()
        for name, found in self._sliced_weights().items():
            state["model"][name] = self._by_rows(found, found.own)
            if moments := state["optimizer"].get(name):
                step = moments["step"].to(self._device, copy=True)
                dist.all_reduce(step, dist.ReduceOp.MAX)  # a rank with an empty slice has counted none
                state["optimizer"][name] = {
                    key: step.cpu() if key == "step" else self._by_rows(found, it) for key, it in moments.items()
                }
        return state

    @torch.no_grad()
    def _restore(self, state: Checkpoint) -> None:
        for name, found in self._sliced_weights().items():
            found.own.copy_(self._as_slice(found, state["model"].pop(name)))
            moments = state["optimizer"].get(name, {})
            moments.update({key: self._as_slice(found, it) for key, it in moments.items() if key != "step"})
        super()._restore(state)

    def _sliced_weights(self) -> dict[str, Slice]:
        """The slices of the trained weights. A tied weight stands under each of its names."""
        weights = self.unwrapped.named_parameters(remove_duplicate=False)
        return {name: found for name, it in weights if it.requires_grad and (found := self._slice(it))}

    def _by_rows(self, found: Slice, part: Tensor) -> Tensor:
        """The tensor of which `part` is a slice, sharded as FSDP2 would, on the host."""
        whole = torch.atleast_1d(found.gather(part))
        return distribute_tensor(whole, self._mesh, [Shard(0)], src_data_rank=None).to("cpu", copy=True)

    def _as_slice(self, found: Slice, rows: DTensor) -> Tensor:
        """The reverse of `_by_rows`."""
        whole = DTensor.from_local(
            rows.to_local().to(self._device), self._mesh, rows.placements, shape=rows.shape, stride=rows.stride()
        ).full_tensor()
        return found.of(whole.contiguous()).to("cpu", copy=True)


def _parametrized(model: nn.Module) -> Iterator[nn.Parameter]:
    """The weights, such as a router's, that PEFT replaces in each call. It cannot do that to a view of FSDP1's."""
    for wrapper in cast(list[Any], [it for it in model.modules() if kind_name(it) == LORA_ON_PARAMETER]):
        if (patch := patch_of(wrapper.get_base_layer(), FusedExperts)) is None or not patch.is_in_effect():
            yield wrapper.get_param()


def _average_gradients(weights: list[Tensor]) -> None:
    """Average the gradients over the ranks. A weight that no rank has used keeps no gradient."""
    used = weights[0].new_tensor([it.grad is not None for it in weights])
    flat = torch.cat([*((torch.zeros_like(it) if it.grad is None else it.grad).flatten() for it in weights), used])
    dist.all_reduce(flat)
    *gradients, used = flat.div_(dist.get_world_size()).split([*(it.numel() for it in weights), len(weights)])
    for weight, gradient, share in zip(weights, gradients, used.tolist(), strict=True):
        weight.grad = gradient.view_as(weight) if share else None
