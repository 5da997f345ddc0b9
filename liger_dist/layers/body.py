"""The patch of a module that is the body of a sublayer. Where its layer has no plan for it, it is a node of its own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_dist._internals.autograd import keeps_order, needs_order
from liger_dist._internals.engines import known_to_zero3
from liger_dist.engines.zero3 import under_zero3
from liger_dist.layers.sublayers import Body, Sublayer, Sublayers
from liger_dist.layers.weights import Planning, WeightList, WeightSlots, current_plan
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.ops._dispatch import KERNEL_DTYPES, autocast_dtype
from liger_dist.patches.fused import FusedModule
from liger_dist.patches.patch import Patch
from liger_dist.probe.samples import RANKS
from liger_dist.report import Declined
from liger_dist.state.guard import outcome_of, result_of


class _Alone(NamedTuple):
    slots: WeightSlots
    node: Sublayers | Declined


class NodePatch(Patch):
    wraps_anything = False

    def body(self, planning: Planning) -> Body:
        """Raises `Declined` unless calling the module's children does just what the blocks do."""
        raise NotImplementedError

    def planned(self, x: Tensor) -> tuple[Sublayers, WeightList]:
        """The node for this input, and its weights. Raises `Declined` if there is none."""
        if x.is_nested or not x.ndim or not x.numel():
            raise Declined("its input is nested or empty")
        hooked = known_to_zero3(self.module) and under_zero3(self.module)  # a guard cannot tell a muted hook
        key = x.dtype, x.device, x.shape[-1], autocast_dtype(x), needs_order(), hooked, self.fusion.named_kernels
        (_, node), weights = current_plan(self.guard(), key, self._plan, x)
        return result_of(node), weights

    def _plan(self, x: Tensor) -> _Alone:
        planning = Planning(self.fusion.config, autocast_dtype(x) or x.dtype, x, self.fusion)
        try:
            check_hidden_states(x)
            if (body := self.body(planning)).inputs != x.shape[-1]:
                raise Declined("its projections do not have the width of its input")
            return _Alone(planning.slots, Sublayers(Sublayer(None, body)))
        except Declined as reason:
            return _Alone(planning.slots, reason.within())


class FusedBody(FusedModule, NodePatch):
    """A kind of block derives from this, and writes `of`, `recognised` and `body`."""

    part, label = "mlp", "MLP"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies():
            return self.stock(*args, **kwargs)
        if kwargs or len(args) != 1 or type(x := args[0]) is not Tensor or x.dim() not in RANKS:
            return self.unusual(*args, **kwargs)
        config = self.fusion.config
        # A reference model, or an evaluation, must round as the trained model does.
        policy = current_policy() or (CheckpointPolicy("keep", config.mlp_tile_tokens) if config.fp8 else None)
        if policy is not None and not isinstance(found := outcome_of(self.planned, x), Declined):
            node, weights = found
            # Under no_grad the children run, and a reentrant checkpoint needs the same dropout in its recompute.
            if not node.weights.is_random:
                return node.apply(weights, policy, None, x)
        return self.by_children(x)

    def by_children(self, x: Tensor) -> Tensor:
        """With the children called as modules, so that any adapter, quantised layer or hook of an engine runs."""
        return self.stock(x)

    def cost(self, width: int, precision: Precision) -> Part | None:
        found = outcome_of(self.body, Planning(self.fusion.config, precision.dtype))
        return None if isinstance(found, Declined) else found.cost(precision)


def check_hidden_states(x: Tensor) -> None:
    """Raises `Declined` unless the blocks can take them."""
    if not keeps_order():
        raise Declined("its gradients cannot be kept in order")
    if not (x.is_cuda or x.is_cpu):
        raise Declined("its input is on neither a GPU nor a CPU")
    if x.dtype not in KERNEL_DTYPES:
        raise Declined("its input is not in bf16, fp16 or fp32", "train in one of those")
    if x.dtype not in (autocast_dtype(x) or x.dtype, torch.float32):
        raise Declined("its input has one 16-bit type, and autocast the other", "choose the same for both")
