"""Experts that each get a copy of every token, which is zeros where the router did not choose them, as Llama 4's do.

A gated MLP with no bias has the value 0 and the gradient 0 there, so `ops.experts` runs on the other rows alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import clone_with, own_tensor
from liger_dist._types import Args, Kwargs
from liger_dist.layers.experts import FusedExperts, Ready, may_be_dense, weight_names
from liger_dist.layers.linear.lora import LoraLayer
from liger_dist.layers.mlp import ACTIVATIONS
from liger_dist.memory.cost import Part, Precision
from liger_dist.ops._experts import Form, compute_dtype, formula
from liger_dist.ops._routing import Gate
from liger_dist.probe.code import settings_key
from liger_dist.probe.samples import Comparison, call_traced, judge, sample
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard

_EXPERTS, _INNER = 3, 8  # of the sample


class DenseExperts(FusedExperts):
    @classmethod
    def takes(cls, module: nn.Module) -> bool:
        return may_be_dense(module)

    @classmethod
    def of(cls, module: nn.Module) -> "DenseExperts | None":
        return cls(module, _recognise(module)) if may_be_dense(module) else None

    def prepare(self, args: Args, kwargs: Kwargs, wrappers: Sequence[LoraLayer] = ()) -> Ready:
        (x, *more), stack = (*args, *kwargs.values()), own_tensor(self.module, "down_proj")
        if more or type(x) is not Tensor or x.ndim != 2 or stack is None or not stack.numel() or len(x) % len(stack):
            raise Declined("they have other inputs than usual, or their weights are sharded")
        live = x.any(1).nonzero()  # a wait for the device, which saves a row of each tensor for each other expert
        chosen, places = live // max(len(x) // len(stack), 1), live[:, 0]
        ready = super().prepare((x.index_select(0, places), chosen, x.new_ones(live.shape)), {}, wrappers)
        dtype = compute_dtype(x, stack)
        return lambda: x.new_zeros(x.shape, dtype=dtype).index_put_((places,), ready().to(dtype))

    def cost_of(self, width: int, inner: int, choices: int, precision: Precision) -> Part:
        """The code round them keeps the copies, and has their gradients."""
        part = super().cost_of(width, inner, choices, precision)
        copies = getattr(self.module, "num_experts", choices) * width * precision.stream
        return replace(part, kept=part.kept + copies + choices * width * precision.stream, working=3 * copies)


def _recognise(module: nn.Module) -> Form:
    """Its own forward runs on three small experts."""
    if not isinstance(width := getattr(module, "hidden_size", None), int):
        raise Declined("they do not say how wide they are")

    def run(training: bool = True) -> Comparison:
        shapes = (_EXPERTS, width, 2 * _INNER), (_EXPERTS, _INNER, width)
        stacks = [sample(shape, seed) for seed, shape in enumerate(shapes)]
        x = (sample((_EXPERTS * 6, width), 2, spread=True) / width**0.5).detach().requires_grad_()
        copy = clone_with(module, dict(zip(weight_names(module), stacks, strict=False)), training)
        trace = Trace((x, *stacks), visible=(_EXPERTS, width), products=True)
        return Comparison((x, *stacks), (call_traced(trace, copy, "forward", x),), trace)

    def ours(form: Form, x: Tensor, *stacks: Tensor) -> Tensor:
        chosen = torch.arange(_EXPERTS).repeat_interleave(len(x) // _EXPERTS)[:, None]
        return formula(form, chosen, x, x.new_ones(chosen.shape), *stacks, None, None)

    def decide() -> Form:
        runs = run(), run(False)
        for form in (Form(Gate(activation), torch.float64, transposed=True) for activation in ACTIVATIONS):
            if all(each.equals(partial(ours, form)) for each in runs):
                return replace(form, dtype=torch.float32)
        raise Declined("they do more than project, gate and project")

    def key() -> tuple[object, ...]:
        return "dense experts", settings_key(module, *module.children()), *run().trace.steps, *run(False).trace.steps

    return judge(Guard(module.modules(), calls=False), key, decide)
