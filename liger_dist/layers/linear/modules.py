"""Turn modules that stand for a Linear into a projection, within a plan or inside code that we don't know."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from liger_dist._internals.float8 import is_quantised_forward
from liger_dist._internals.modes import selective_checkpoint
from liger_dist._internals.modules import children
from liger_dist._internals.parallel import is_tensor_parallel
from liger_dist._internals.peft import FOUR_BIT, LORA, kind_name
from liger_dist.layers.body import NodePatch
from liger_dist.layers.linear.eight_bit import EightBit, has_been_cast, storage_of
from liger_dist.layers.linear.float8 import in_float8
from liger_dist.layers.linear.four_bit import FourBit
from liger_dist.layers.linear.lora import Adapted, Adapter, adapters_of
from liger_dist.layers.linear.paired import DEQUANTISE
from liger_dist.layers.linear.projection import Dense, Projection
from liger_dist.layers.sublayers import Body
from liger_dist.layers.weights import Planning
from liger_dist.memory.pending import expect_recompute
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._linear import linear_is_plain
from liger_dist.patches.fused import check_bypass
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import patch_of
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
