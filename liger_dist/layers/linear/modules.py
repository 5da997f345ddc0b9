"""Turn modules that stand for a Linear into a projection, within a plan or inside code that we don't know."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist._internals.modes import selective_checkpoint
from liger_dist._internals.modules import children, own_tensor, unwrapped
from liger_dist._internals.parallel import is_tensor_parallel
from liger_dist._internals.peft import FOUR_BIT, LORA, kind_name
from liger_dist.config import Config
from liger_dist.layers.body import NodePatch
from liger_dist.layers.linear.float8 import in_float8
from liger_dist.layers.linear.four_bit import FourBit
from liger_dist.layers.linear.lora import Adapted, Adapter, adapters_of
from liger_dist.layers.linear.projection import Dense, Projection
from liger_dist.layers.sublayers import Body
from liger_dist.layers.weights import Planning
from liger_dist.memory.cost import Precision
from liger_dist.memory.pending import expect_recompute
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._linear import linear_is_plain
from liger_dist.patches.fused import check_bypass
from liger_dist.patches.modes import mode_obstacle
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
        if type(module) is not nn.Linear and kind_name(module) != FOUR_BIT:
            raise Declined(f"a projection is a {kind_name(module)}, with code of its own")
        linears.append(module)
    base = (Dense if all(type(it) is nn.Linear for it in linears) else FourBit)(linears, planning)
    base = in_float8(base, planning) if planning.config.fp8 else base
    return Adapted(base, adapters, planning) if any(adapters) else base


class FusedLora(NodePatch):
    """The forward of one of PEFT's LoRA layers, for the code that calls it where no plan has taken its place."""

    label = "LoRA"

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
                sentence = explain("Some LoRA layers run PEFT's own code", reason, reason.remedy)
                note(self.fusion.report, sentence, topic=self.name)
            return self.stock(*args, **kwargs)
        out = node.apply(weights, current_policy() or CheckpointPolicy("keep", 0), None, x)
        return out.to(x.dtype) if node.sublayers[0].body.out_proj.restores_type else out


class LinearCost(NamedTuple):
    """Of a linear map that runs its own code, with its adapter if it has one. The last three are bytes a token."""

    inputs: int
    outputs: int
    kept: float = 0  # the adapter's
    copy: float = 0  # of the input, in the adapter's type
    working: float = 0


def linear_costs(module: nn.Module, precision: Precision) -> list[LinearCost]:
    """Of all the linear maps in `module`. PEFT casts their input to the adapter's type, and drops out of that copy."""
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
