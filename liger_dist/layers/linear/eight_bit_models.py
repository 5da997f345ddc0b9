"""A model that is stored in FP8: patch its Linears, and put their weights into pairs when an engine wraps it."""

from collections.abc import Iterable
from functools import cache, wraps
from typing import Any, cast

import torch
from torch import nn

from liger_dist._imports import when_imported
from liger_dist._internals.float8 import decompress_unless, forget_compression, is_compressed
from liger_dist._internals.modules import own_tensor
from liger_dist.layers.linear.eight_bit import Storage, has_been_cast, storage_of
from liger_dist.layers.linear.modules import FusedEightBit, cast_error, is_eight_bit
from liger_dist.layers.linear.paired import DEQUANTISE, PairedLinear, hold_in_pairs
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._float8 import E4M3
from liger_dist.patches.patch import Fusion, patches_in
from liger_dist.report import explain, note


def cover_eight_bits(model: nn.Module, fusion: Fusion) -> None:
    """Patch the Linears of a checkpoint in FP8, if `"fp8"` allows that their inputs are rounded in our way."""
    modules = dict(model.named_modules())
    known = {it: name for name, it in modules.items() if storage_of(it) and _holds_float8(it)}
    if fusion.config.fp8 and all(it in known for it in filter(is_compressed, modules.values())):
        for linear, name in known.items():
            FusedEightBit(linear).install(fusion, name)
            pair_under_wrappers()
    elif any(getattr(own_tensor(it, "weight"), "dtype", None) == E4M3 for it in modules.values()):
        reason, remedy = "ours round otherwise", 'set "fp8": true'
        if fusion.config.fp8:
            reason, remedy = "some are of a form that we don't know", ""
        sentence = explain("The weights in FP8 are left to their library's GEMMs", reason, remedy)
        note(fusion.report, sentence, aloud=False)
    for module in modules.values():
        decompress_unless(module, _takes_all_compressed)


def _holds_float8(linear: nn.Module) -> bool:
    """A library's FP8 Linear may hold plain weights. Weights that were cast up from FP8 show by their values."""
    weight = own_tensor(linear, "weight")
    if weight is None or not has_been_cast(linear):
        return weight is not None
    values = weight.detach().to_local() if hasattr(weight, "to_local") else weight.detach()
    is_readable = values.dtype in KERNEL_DTYPES and values.numel() > 0 and not values.is_meta
    return is_readable and torch.equal(values.to(E4M3).to(values.dtype), values)


def _takes_all_compressed(model: nn.Module) -> bool:
    return all(map(is_eight_bit, filter(is_compressed, model.modules())))


def pair_eight_bits(model: nn.Module, may_cast: bool = True) -> bool:
    """Call this before an engine takes the weights, which it `may_cast`. Returns whether any are held in pairs."""
    found = {it.module: it for it in patches_in(model, FusedEightBit) if is_eight_bit(it.module)}
    if not (unpaired := {linear: it for linear, it in found.items() if type(linear) is not PairedLinear}):
        return bool(found)
    _check_can_pair(model, unpaired.values())
    own = {weight for linear in found for weight in linear.parameters()}
    others = {name: it for name, it in model.named_parameters() if it not in own}
    if may_cast and (unknown := [name for name, it in others.items() if it.dtype == E4M3]):
        raise RuntimeError(
            f"{unknown[0]} is in FP8 and is no Linear's weight, so an engine may cast it or round its scales; "
            f"use DDP, or {DEQUANTISE}"
        )
    frozen = (it.dtype for it in others.values() if it.dtype in KERNEL_DTYPES and not it.requires_grad)
    dtype = next(frozen, torch.bfloat16)
    for linear, patch in unpaired.items():
        hold_in_pairs(linear, cast(Storage, storage_of(linear)).blocks(linear), dtype)
        forget_compression(linear)
        patch.previous = None  # the library's forward could no longer read the weight
    return True


def _check_can_pair(model: nn.Module, patches: Iterable[FusedEightBit]) -> None:
    has_adapters = any(type(it).__module__.startswith("peft.") for it in model.modules())
    if not has_adapters and any(it.requires_grad for it in model.parameters()):
        raise RuntimeError(
            "an engine holds weights in FP8 in a form that cannot be trained or saved; "
            f"train adapters with PEFT, which saves those alone, or {DEQUANTISE}"
        )
    for patch in patches:
        if has_been_cast(patch.module):
            raise cast_error(patch.name)
        if own_tensor(patch.module, "weight").is_meta:  # no state dict could bring its scales later
            raise RuntimeError(f"{patch.name} is in FP8 and on the meta device; load the model on every rank")


@cache
def pair_under_wrappers() -> None:
    """From now on, DDP and FSDP1 get FP8 weights in pairs. gloo cannot send FP8, and FSDP1 flattens only one type.

    `fully_shard` has no public place for such a hook, but Accelerate and Trainer reach it through `prepare`.
    """

    def hook(wrapper: Any, may_cast: bool) -> None:
        build = wrapper.__init__

        @wraps(build)
        def pair_and_build(self: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            pair_eight_bits(module, may_cast)
            build(self, module, *args, **kwargs)

        wrapper.__init__ = pair_and_build

    def hook_accelerate(accelerate: Any) -> None:
        prepare = accelerate.Accelerator.prepare

        @wraps(prepare)
        def pair_and_prepare(self: Any, *given: object, **kwargs: object) -> object:
            for model in (it for it in given if isinstance(it, nn.Module) and getattr(self, "is_fsdp2", False)):
                before = set(model.parameters())
                pair_eight_bits(model)
                _forget(before - set(model.parameters()), given)
            return prepare(self, *given, **kwargs)

        accelerate.Accelerator.prepare = pair_and_prepare

    when_imported("accelerate.accelerator", hook_accelerate)
    hook(nn.parallel.DistributedDataParallel, may_cast=False)
    when_imported("torch.distributed.fsdp", lambda fsdp: hook(fsdp.FullyShardedDataParallel, may_cast=True))


def _forget(scales: set[nn.Parameter], given: Iterable[object]) -> None:
    """Accelerate looks up each parameter of an optimizer in the model, where the frozen scales no longer are."""
    for optimizer in (it for it in given if isinstance(it, torch.optim.Optimizer) and scales):
        for group in optimizer.param_groups:
            group["params"] = [it for it in group["params"] if it not in scales]
