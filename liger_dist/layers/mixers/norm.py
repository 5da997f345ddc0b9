"""The gated RMSNorm at the end of a mixer, on the kernels of the norm and of the gated activations."""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from liger_dist._internals.modules import clone_with, own_tensor, parameters, whole_shape
from liger_dist.layers.norm import NormFormula, group_counts, may_be_norm, takes_gate
from liger_dist.memory.policy import current_policy
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._glu import FUNCTIONS, Pointwise, glu
from liger_dist.ops._layer import ORDINARY
from liger_dist.patches.fused import FusedModule
from liger_dist.probe.code import settings_key
from liger_dist.probe.samples import RANKS, Case, Comparison, call_traced, judge, matching, sample, steps_of
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard


class GatedNorm(NamedTuple):
    """`norm(x) * activation(gate)`, or with `gate_first`, `norm(x * activation(gate))`."""

    norm: NormFormula
    activation: Pointwise
    gate_first: bool
    width: int
    promotes: bool = False  # whether the result has the weight's type, where that is wider than that of x

    def __call__(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, weight.dtype) if self.promotes else x.dtype
        x, gate, policy = x.to(dtype), gate.to(dtype), current_policy()
        inner = self._first(x, gate, weight)
        if policy is not None:  # an engine may free the weight before the rebuild
            policy.rebuildable(
                inner, self._first, x, gate, own := weight.detach().clone() if dist.is_initialized() else weight
            )
        out = self.norm(inner, weight) if self.gate_first else glu(gate, inner, self.activation)
        if policy is not None:
            policy.rebuildable(out, self.__call__, x, gate, own)
        return out

    def _first(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        return glu(gate, x, self.activation) if self.gate_first else self.norm(x, weight)

    def exact(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        factor = FUNCTIONS[self.activation](gate)
        return self.norm.exact(x * factor, weight) if self.gate_first else self.norm.exact(x, weight) * factor


class FusedGatedNorm(FusedModule):
    part, label = "norm", "norms"

    def __init__(self, module: nn.Module, form: GatedNorm) -> None:
        super().__init__(module)
        self.form: GatedNorm = form

    @classmethod
    def of(cls, module: nn.Module) -> "FusedGatedNorm | None":
        if not (takes_gate(module) and may_be_norm(module)):
            return None
        if (weight := own_tensor(module, "weight")) is None or len(shape := whole_shape(weight)) != 1:
            raise Declined("its weights are not one value for each feature")
        key, decide = partial(_key, module, shape[0]), partial(_probe, module, shape[0])
        return cls(module, judge(Guard([module], calls=False), key, decide))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies():
            return self.stock(*args, **kwargs)
        given: list[Any] = [
            *args,
            *(kwargs[name] for name in kwargs if name == "gate"),
            getattr(self.module, "weight", None),
        ]
        if len(given) != 3 or len(args) + len(kwargs) != 2 or not _are_usual(self.form.width, *given):
            return self.unusual(*args, **kwargs)
        return self.form(*given)


def _are_usual(width: int, x: Tensor, gate: Tensor, weight: Tensor) -> bool:
    plain = all(
        type(it) in ORDINARY and it.dtype in KERNEL_DTYPES and it.device == x.device for it in (x, gate, weight)
    )
    shaped = plain and x.shape == gate.shape and x.ndim in RANKS and x.shape[-1:] == weight.shape == (width,)
    return shaped and (x.is_cuda or x.is_cpu) and x.numel() > 0


def _run(module: nn.Module, width: int, case: Case, weight_dtype: torch.dtype | None = None) -> Comparison:
    x, gate = sample(case.shape(width), 0, case.dtype, spread=True), sample(case.shape(width), 1, case.dtype)
    inputs = x, gate, sample((width,), 2, weight_dtype or case.dtype)
    with torch.set_grad_enabled(case.grad):
        clone = clone_with(module, dict.fromkeys(parameters(module)) | {"weight": inputs[2]}, case.training)
        sizes = (width // groups for groups in group_counts(module, width))
        trace = Trace(inputs, [size for size in sizes if size not in case.shape(0)])
        return Comparison(inputs, (call_traced(trace, clone, "forward", x, gate),), trace)


def _probe(module: nn.Module, width: int) -> GatedNorm:
    run = partial(_run, module, width)
    constants = sorted((it for it in run(Case()).trace.constants if 0 <= it < 1), reverse=True)
    norms = [NormFormula("rms", eps, groups=groups) for eps in constants for groups in group_counts(module, width)]
    formulas = (GatedNorm(norm, name, first, width) for name, norm, first in product(FUNCTIONS, norms, (False, True)))
    if (formula := matching(run, formulas, GatedNorm.exact)) is None:
        raise Declined("it is no RMSNorm with SiLU, GELU or a sigmoid as its gate")
    return formula._replace(promotes=run(Case(dtype=torch.bfloat16), torch.float32).outputs[0].dtype == torch.float32)


def _key(module: nn.Module, width: int) -> tuple[object, ...]:
    return "gated norm", settings_key(module), width, steps_of(partial(_run, module, width))
