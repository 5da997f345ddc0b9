"""Fill a sharded model from rank 0's whole one, a tensor at a time, so that no other rank holds a copy on the host."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from liger_dist.commands import quantised
from liger_dist.commands.train import models, pretrained
from liger_dist.commands.train.job import Job
from liger_dist.layers.linear.paired import empty_blocks, hold_in_pairs, paired_weights


def load(
    job: Job, dtype: torch.dtype, teacher: bool, finish: Callable[..., nn.Module], device: torch.device
) -> tuple[nn.Module, nn.Module | None]:
    """The model to shard. If its weights are on `meta`, rank 0 also gets the whole one, to fill it from."""
    stored = job.stored(teacher)
    settings = pretrained.quantisation_of(stored)
    if job.recipe.ranks == 1 or models.in_four_bits(job, teacher):
        return finish(models.load(job, dtype, teacher, device)).to(device), None
    if teacher and settings and quantised.obstacle(settings):  # its modules are not those that its config builds
        return finish(models.load(job, dtype, teacher)), None
    whole = models.load(job, dtype, teacher) if dist.get_rank() == 0 else None
    outline = models.outline(job.origin, pretrained.config_of(stored), dtype)
    _pair_alike(outline, whole, dtype)
    whole = None if whole is None else finish(whole)
    return _match_loaded(finish(outline), whole), whole


def _pair_alike(outline: nn.Module, whole: nn.Module | None, dtype: torch.dtype) -> None:
    """Give the outline the Linears that the loaded model keeps in FP8."""
    sizes = [{} if whole is None else {name: it.block_size for name, it in paired_weights(whole).items()}]
    dist.broadcast_object_list(sizes)
    for name, size in sizes[0].items():
        linear = outline.get_submodule(name.removesuffix(".weight"))
        hold_in_pairs(linear, empty_blocks(linear, size), dtype)


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _match_loaded(outline: nn.Module, whole: nn.Module | None) -> nn.Module:
    """Give the outline the types and the ties of the loaded model: `from_pretrained` sets those by what is stored."""
    layout: list[Any] = [None]
    if whole is not None:
        layout = [[(name, id(it), it.shape, it.dtype, it.requires_grad) for name, it in _tensors(whole)]]
    dist.broadcast_object_list(layout)
    own, made = dict(_tensors(outline)), dict[int, Tensor]()
    if differing := own.keys() ^ {name for name, *_ in layout[0]}:
        raise RuntimeError(
            f"the model's config and its stored weights disagree on {min(differing)}; use --engine zero3"
        )
    for name, key, shape, dtype, trained in layout[0]:
        if isinstance(own[name], nn.Parameter):
            tensor = made.setdefault(key, nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), trained))
        else:
            tensor = own[name].to(dtype)
        path, _, last = name.rpartition(".")
        setattr(outline.get_submodule(path), last, tensor)
    return outline


def values(model: nn.Module, whole: nn.Module | None, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor of `model` with its value in rank 0's `whole`. That of a DTensor is sharded like it."""
    sources = {} if whole is None else dict(_tensors(whole))
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if whole is None:
            value = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        else:
            value = sources[name].detach().to(device).contiguous()
        if isinstance(tensor, DTensor):
            value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
        else:
            dist.broadcast(value, 0)
        yield tensor, value
