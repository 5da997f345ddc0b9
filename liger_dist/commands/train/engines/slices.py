"""A model as FSDP1 leaves it: with wrappers among its modules, and a flat slice in place of each weight."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from liger_dist._internals.modules import clone_with


class Slice(NamedTuple):
    """This rank's part of a weight. The ranks' parts follow each other, and any may be empty."""

    own: Tensor
    shape: torch.Size  # of the whole
    sizes: list[int]  # on each rank

    def gather(self, part: Tensor) -> Tensor:
        """The whole of a tensor that is sliced like the weight, on the weight's device. All ranks call it."""
        whole = torch.empty(self.shape, dtype=part.dtype, device=self.own.device)
        self.of(whole).copy_(part.detach())
        for rank, piece in enumerate(whole.view(-1).split(self.sizes)):
            if piece.numel():
                dist.broadcast(piece, rank)
        return whole

    def of(self, whole: Tensor) -> Tensor:
        return whole.view(-1).split(self.sizes)[dist.get_rank()].view(self.own.shape)


class Sliced:
    """Has `wrap` shard the weights of `model` that are not `replicated`, and keeps a view of the model as it was."""

    def __init__(self, model: nn.Module, replicated: set[nn.Parameter], wrap: Callable[[nn.Module], nn.Module]) -> None:
        self._clone = clone_with(model, {}, model.training)
        stand_ins = {it: like(it, "meta") for it in model.parameters() if it not in replicated}
        replace_parameters(self._clone, stand_ins)
        self._modules = [(it, self._clone.get_submodule(name)) for name, it in model.named_modules()]
        self.wrapped = wrap(model)
        sizes: list[list[int]] = [[]] * dist.get_world_size()
        dist.all_gather_object(sizes, [it.numel() for it in stand_ins])
        self.slices: dict[Tensor, Slice] = {  # by the weights of `unwrapped`
            meta: Slice(own, meta.shape, each) for (own, meta), *each in zip(stand_ins.items(), *sizes, strict=True)
        }

    @property
    def unwrapped(self) -> nn.Module:
        """Its sharded weights are on `meta`. The other weights and the buffers are those of the model itself."""
        for module, clone in self._modules:
            for name, buffer in module.named_buffers(recurse=False):  # a forward may have put a new one there
                setattr(clone, name, buffer)
        return self._clone

    @torch.no_grad()
    def assign(self, tensor: Tensor, whole: Tensor) -> None:
        """Give a tensor of `unwrapped` a new value."""
        if found := self.slices.get(tensor):
            found.own.copy_(found.of(whole))
        else:
            tensor.copy_(whole)


def like(weight: Tensor, device: torch.device | str) -> nn.Parameter:
    return nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device=device), weight.requires_grad)


def replace_parameters(model: nn.Module, new: dict[nn.Parameter, nn.Parameter]) -> None:
    """Put each new parameter in every place of the old one, so that tied weights stay tied."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in new:
                module.register_parameter(name, new[parameter])
