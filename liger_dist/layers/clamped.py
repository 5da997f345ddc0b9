"""Gated MLPs that clamp their gate and up, on the kernel that does so for experts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product as combinations

import torch
from torch import Tensor, nn

from liger_dist.layers.body import FusedBody
from liger_dist.layers.linear.projection import Projection
from liger_dist.layers.mlp import ACTIVATIONS, Mlp, MlpForm, MlpProbe, clamps, probe_mlp
from liger_dist.layers.weights import Planning, Run
from liger_dist.memory.cost import Part, Precision
from liger_dist.ops._routing import Gate, Routing
from liger_dist.probe.samples import Case, matching
from liger_dist.report import Declined

_LARGEST_LIMIT = 100  # the samples must reach well beyond it


class ClampedMlp(Mlp):
    def __init__(self, in_proj: Projection, out_proj: Projection, gate: Gate, gate_first: bool) -> None:
        super().__init__(in_proj, out_proj, None, gate_first)
        self.gate = gate

    def _joint(self, projected: Sequence[Tensor]) -> Tensor:
        return (
            projected[0] if len(projected) == 1 and self.gate_first else torch.cat([*self._gate_and_up(projected)], -1)
        )

    def _product(self, run: Run, rows: Tensor, lora: Tensor | None, kept: Sequence[Tensor]) -> Tensor:
        return _one_expert(rows).gated(self.gate, self._joint(self.in_proj.forward(run, rows, lora, kept)), None)

    def _back_through_activation(
        self, grad: Tensor, projected: Sequence[Tensor], grads: Sequence[Tensor], product: Tensor | None
    ) -> None:
        joint, scores = self._joint(projected), grad.new_ones(len(grad), 1)
        of_joint = torch.empty_like(joint)
        _one_expert(grad).gated_backward(self.gate, joint, None, scores, grad, of_joint, product is not None)
        for target, found in zip(self._gate_and_up(grads), of_joint.chunk(2, -1), strict=True):
            target.copy_(found)

    def formula(self, run: Run, rows: Tensor) -> Tensor:
        return self.out_proj.formula(run, self.gate(self._joint(self.in_proj.formula(run, rows))))[0]

    def cost(self, precision: Precision) -> Part:
        inner = self.out_proj.inputs * precision.compute
        return replace(super().cost(precision), working=7 * inner)  # the gradients, and a joint copy of two of them


def _one_expert(rows: Tensor) -> Routing:
    order, ends = torch.arange(len(rows), device=rows.device), rows.new_full((1,), len(rows), dtype=torch.int32)
    return Routing(order[:, None], order, torch.zeros_like(order), ends)


class FusedClampedMlp(FusedBody):
    def __init__(self, module: nn.Module, form: MlpForm, gate: Gate) -> None:
        super().__init__(module, form.bypassed)
        self.form: MlpForm = form
        self.gate = gate

    @classmethod
    def of(cls, module: nn.Module) -> "FusedClampedMlp | None":
        found = probe_mlp(module, _Probe) if clamps(module) else None
        return None if found is None else cls(module, *found)

    def recognised(self) -> object:
        return self.form[:-1], self.gate

    def body(self, planning: Planning) -> ClampedMlp:
        return ClampedMlp(*self.form.projections(self.module, planning), self.gate, self.form.gate_first)


class _Probe(MlpProbe):
    clamps = True

    def decide(self) -> tuple[MlpForm, Gate]:  # type: ignore[override]
        constants = sorted(it for it in self.run(Case()).trace.constants | {1.0} if it > 0)
        if not self.gated or constants[-1] > _LARGEST_LIMIT:
            raise Declined("it clamps where no sample could show it")
        gates = [
            Gate(name, False, *rest) for name, *rest in combinations(ACTIVATIONS, constants, constants, (0.0, 1.0))
        ]
        forms = ((self.form(None, gate_first), gate) for gate in gates for gate_first in (True, False))
        if (found := matching(self.run, forms, _exact)) is None:
            raise Declined("it clamps in another way than gpt-oss does")
        self.check_types()
        return found


def _exact(found: tuple[MlpForm, Gate], x: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
    (form, gate), (*ins, y) = found, results
    parts = ins if len(ins) == 2 else ins[0].chunk(2, -1)
    return (*(x for _ in ins), gate(torch.cat([*parts[:: 1 if form.gate_first else -1]], -1)), y)
