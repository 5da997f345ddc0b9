"""Turn modules that stand for a Linear into a projection, within a plan or inside code that we don't know."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from liger_dist._internals.float8 import decompress_unless, is_compressed, is_quantised_forward
from liger_dist._internals.modes import selective_checkpoint
from liger_dist._internals.modules import children, own_tensor, unwrapped
from liger_dist._internals.parallel import is_tensor_parallel
from liger_dist._internals.peft import FOUR_BIT, LORA, kind_name
from liger_dist.config import Config
from liger_dist.layers.body import NodePatch
from liger_dist.layers.linear.eight_bit import EightBit, has_been_cast, storage_of
from liger_dist.layers.linear.float8 import in_float8
from liger_dist.layers.linear.four_bit import FourBit
from liger_dist.layers.linear.lora import Adapted, Adapter, adapters_of
from liger_dist.layers.linear.paired import DEQUANTISE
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
from liger_dist.patches.patch import Fusion, patch_of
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
        if type(module) is not nn.Linear and kind_name(module) != FOUR_BIT and not is_eight_bit(module):
            raise Declined(f"a projection is a {kind_name(module)}, with code of its own")
        linears.append(module)
    kind = Dense if all(type(it) is nn.Linear for it in linears) else FourBit
    base = (EightBit if any(map(is_eight_bit, linears)) else kind)(linears, planning)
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
            raise cast_error(self.name)
        (x,) = *args, *kwargs.values()
        return F.linear(x, storage.blocks(linear).dequantised(x.dtype), linear.bias)


def cast_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} is stored in FP8, and has been cast to another type together with its scales, as `to(dtype)` and "
        f"FSDP2's mixed precision do; leave out the cast, shard with `liger_dist.fsdp.shard`, or {DEQUANTISE}"
    )


def is_eight_bit(module: nn.Module) -> bool:
    return patch_of(module, FusedEightBit) is not None and storage_of(module) is not None


def cover_eight_bits(model: nn.Module, fusion: Fusion) -> None:
    """Patch the Linears of a checkpoint in FP8, if `"fp8"` allows that their inputs are rounded in our way."""
    from liger_dist.layers.linear.eight_bit_models import pair_under_wrappers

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
