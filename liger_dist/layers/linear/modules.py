"""Turn modules that stand for a Linear into a projection, within a plan or inside code that we don't know."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, wraps
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from liger_dist._imports import when_imported
from liger_dist._internals.float8 import decompress_unless, forget_compression, is_compressed, is_quantised_forward
from liger_dist._internals.modes import selective_checkpoint
from liger_dist._internals.modules import children, own_tensor, unwrapped
from liger_dist._internals.parallel import is_tensor_parallel
from liger_dist._internals.peft import FOUR_BIT, LORA, kind_name
from liger_dist.config import Config
from liger_dist.layers.body import NodePatch
from liger_dist.layers.linear.eight_bit import EightBit, Storage, has_been_cast, storage_of
from liger_dist.layers.linear.float8 import in_float8
from liger_dist.layers.linear.four_bit import FourBit
from liger_dist.layers.linear.lora import Adapted, Adapter, adapters_of
from liger_dist.layers.linear.paired import DEQUANTISE, PairedLinear, hold_in_pairs
from liger_dist.layers.linear.projection import Dense, Projection
from liger_dist.layers.sublayers import Body
from liger_dist.layers.weights import Planning
from liger_dist.memory.cost import Precision
from liger_dist.memory.pending import expect_recompute
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._float8 import E4M3
from liger_dist.ops._linear import linear_is_plain
from liger_dist.patches.fused import check_bypass
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Fusion, patch_of, patches_in
from liger_dist.probe.code import features
from liger_dist.report import Declined, explain, note
from liger_dist.state.guard import outcome_of


def projection_of(modules: Sequence[nn.Module], planning: Planning, is_called: bool = False) -> Projection:
    """Raises `Declined` unless calling each module does just what the projection does. One that `is_called` has had
    its hooks run."""
    if not linear_is_plain():
        raise Declined("nn.Linear.forward or F.linear has been replaced", "undo that, if it should be fused")
    linears, adapters = list[Any](), list[list[Adapter]]()
    for module in modules:
        if is_tensor_parallel(module):
            raise Declined("its weights are split among ranks")
        if not is_called:
            check_bypass(module)
        adapters.append(adapters_of(module) if kind_name(module) in LORA else [])
        if kind_name(module) in LORA:
            check_bypass(module := children(module)["base_layer"])
        if type(module) is not nn.Linear and kind_name(module) != FOUR_BIT and not _is_eight_bit(module):
            raise Declined(f"a projection is a {kind_name(module)}, with code of its own")
        linears.append(module)
    kind = Dense if all(type(it) is nn.Linear for it in linears) else FourBit
    base = (EightBit if any(map(_is_eight_bit, linears)) else kind)(linears, planning)
    base = in_float8(base, planning) if planning.config.fp8 else base
    return Adapted(base, adapters, planning) if any(adapters) else base


class FusedProjection(NodePatch):
    """The forward of a Linear or its stand-in, for the code that calls it where no plan has taken its place."""

    unfused: str  # the note on a call that cannot be fused

    def body(self, planning: Planning) -> Body:
        return Body(projection_of([self.module], planning, is_called=True))

    def is_in_effect(self) -> bool:
        bodies = (outcome_of(self.body, Planning(self.fusion.config, dtype)) for dtype in KERNEL_DTYPES)
        return super().is_in_effect() and not all(isinstance(it, Declined) for it in bodies)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        usual = not kwargs and len(args) == 1 and type(args[0]) is Tensor
        if torch.compiler.is_compiling() or self.removed or not usual or mode_obstacle() or selective_checkpoint():
            return self.stock(*args, **kwargs)
        expect_recompute()
        try:
            node, weights = self.planned(x := args[0])
        except Declined as reason:
            if torch.is_grad_enabled():
                sentence = explain(self.unfused, reason, reason.remedy)
                note(self.fusion.report, sentence, topic=self.name)
            return self.stock(*args, **kwargs)
        out = node.apply(weights, current_policy() or CheckpointPolicy("keep", 0), None, x)
        return out.to(x.dtype) if node.sublayers[0].body.out_proj.restores_type else out


class FusedLora(FusedProjection):
    label, unfused = "LoRA", "Some LoRA layers run PEFT's own code"


class FusedEightBit(FusedProjection):
    """The forward of a Linear that is stored in FP8. Its own would need a hub kernel, or all weights in 16 bits."""

    label, unfused = "FP8 weights", "Some weights in FP8 are cast up for each call"

    def covers_stock(self) -> bool:
        return self._replaces(self.previous)

    def _replaces(self, found: Any) -> bool:
        return super()._replaces(found) or is_quantised_forward(found)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        linear: Any = self.module
        if self.removed or (storage := storage_of(linear)) is None:
            return super().stock(*args, **kwargs)
        if has_been_cast(linear):
            raise _cast_error(self.name)
        (x,) = *args, *kwargs.values()
        return F.linear(x, storage.blocks(linear).dequantised(x.dtype), linear.bias)


def _cast_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} is stored in FP8, and has been cast to another type together with its scales, as `to(dtype)` and "
        f"FSDP2's mixed precision do; leave out the cast, shard with `liger_dist.fsdp.shard`, or {DEQUANTISE}"
    )


def _is_eight_bit(module: nn.Module) -> bool:
    return patch_of(module, FusedEightBit) is not None and storage_of(module) is not None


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
        note(
            fusion.report, explain("The weights in FP8 are left to their library's GEMMs", reason, remedy), aloud=False
        )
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


def pair_eight_bits(model: nn.Module) -> bool:
    """Call this before an engine takes the model's weights. Returns whether any are in FP8."""
    found = {it.module: it for it in patches_in(model, FusedEightBit) if _is_eight_bit(it.module)}
    if not (unpaired := {linear: it for linear, it in found.items() if type(linear) is not PairedLinear}):
        return bool(found)
    if any(it.requires_grad for it in model.parameters()) and not any(map(_is_of_peft, model.modules())):
        raise RuntimeError(
            "an engine holds weights in FP8 in a form that cannot be trained or saved; "
            f"train adapters with PEFT, which saves those alone, or {DEQUANTISE}"
        )
    for linear, patch in unpaired.items():
        if has_been_cast(linear):
            raise _cast_error(patch.name)
        if own_tensor(linear, "weight").is_meta:  # no state dict could bring its scales later
            raise RuntimeError(f"{patch.name} is in FP8 and on the meta device; load the model on every rank")
    others = (it for module in model.modules() if module not in found for it in module.parameters(recurse=False))
    dtype = next((it.dtype for it in others if it.dtype in KERNEL_DTYPES and not it.requires_grad), torch.bfloat16)
    for linear, patch in unpaired.items():
        hold_in_pairs(linear, cast(Storage, storage_of(linear)).blocks(linear), dtype)
        forget_compression(linear)
        patch.previous = None  # the library's forward could no longer read the weight
    return True


def _is_of_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


@cache
def pair_under_wrappers() -> None:
    """From now on, DDP and FSDP1 get FP8 weights in pairs. gloo cannot send FP8, and FSDP1 flattens only one type."""

    def hook(wrapper: Any) -> None:
        build = wrapper.__init__

        @wraps(build)
        def pair_and_build(self: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            pair_eight_bits(module)
            build(self, module, *args, **kwargs)

        wrapper.__init__ = pair_and_build

    hook(nn.parallel.DistributedDataParallel)
    when_imported("torch.distributed.fsdp", lambda fsdp: hook(fsdp.FullyShardedDataParallel))


def _takes_all_compressed(model: nn.Module) -> bool:
    return all(map(_is_eight_bit, filter(is_compressed, model.modules())))


class LinearCost(NamedTuple):
    """The cost of a linear map that runs its own code, with its adapter. The last three are in bytes a token."""

    inputs: int
    outputs: int
    kept: float = 0  # the adapter's
    copy: float = 0  # of the input, in the adapter's type
    working: float = 0


def linear_costs(module: nn.Module, precision: Precision) -> list[LinearCost]:
    """The costs of the linear maps in `module`. PEFT copies an input to the adapter's type before its dropout."""
    module = unwrapped(module)
    if (sizes := features(module)) is None:
        return [cost for child in module.children() for cost in linear_costs(child, precision)]
    adapters = [it for it in list(module.modules())[1:] if (own := features(it)) and min(own) < min(sizes)]
    if not adapters:
        return [LinearCost(*sizes)]
    with suppress(Declined):
        if kind_name(module) in LORA:  # which `FusedLora` runs, on its input as that is
            return [LinearCost(*sizes, projection_of([module], Planning(Config(), precision.dtype), True).kept)]
    stored = getattr(own_tensor(unwrapped(adapters[0]), "weight"), "dtype", precision.dtype).itemsize
    size = precision.compute if precision.autocast else stored
    kept, working = min(features(adapters[0]) or ()) * size, 2 * max(sizes) * stored
    if any(isinstance(each, nn.Dropout) and each.p for each in module.modules()):
        return [LinearCost(*sizes, kept + sizes[0] * (size + (1 if precision.cuda else stored)), 0, working)]
    return [LinearCost(*sizes, kept, sizes[0] * size * (stored != precision.compute), working)]
