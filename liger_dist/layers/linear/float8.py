"""`"fp8"`: a projection whose three GEMMs take operands in e4m3, each scaled along the dimension that is not summed.

The weights are cast anew for each GEMM, so no copy of them is kept and none can be stale.
"""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from liger_dist.layers.linear.projection import Dense
from liger_dist.layers.weights import BackwardRun, Planning, Run
from liger_dist.ops._float8 import ALIGNMENT, by_columns, by_rows, has_float8, product
from liger_dist.patches.strict import Failure
from liger_dist.report import Report, explain, note

# Below these the casts move more bytes than the GEMM's gain pays for, by an H100's bandwidth and its two GEMM speeds.
LEAST_WIDTH, LEAST_TOKENS = 1024, 2048
_STAYS = "Some GEMMs stay in 16 bits"


def in_float8(base: Dense, planning: Planning) -> Dense:
    """`base` itself, with a note, where that cannot be or would gain nothing. A CPU rounds at any size."""
    fusion, x = planning.fusion, planning.x
    on_card, report = x is None or x.is_cuda, Report() if fusion is None else fusion.report
    if fusion and x is not None and not (has_float8(x.device) and (planning.dtype == torch.bfloat16 or not on_card)):
        reason = "it needs bf16, and an NVIDIA card of sm89 or later"
        fusion.fail(Failure("fp8", "The GEMMs stay in 16 bits", reason))
        note(report, explain('"fp8" has no effect', reason, 'set "fp8": false'))
    elif any(size % ALIGNMENT for size in (base.inputs, *base.outputs)):
        note(report, explain(_STAYS, f"a projection has a size that is no multiple of {ALIGNMENT}", ""))
    elif on_card and min(base.inputs, sum(base.outputs)) < LEAST_WIDTH:
        note(report, explain(_STAYS, f"FP8 gains nothing with fewer than {LEAST_WIDTH} features", ""))
    else:
        return Float8(base, report, LEAST_TOKENS if on_card else 1)
    return base


class Float8(Dense):
    """It has the weights of `base`, which may hold them in 4 bits."""

    can_add = False

    def __init__(self, base: Dense, report: Report, least_tokens: int) -> None:
        vars(self).update(vars(base))
        self._base, self._report, self._least_tokens = base, report, least_tokens
        self.restores_type, self.temporary = base.restores_type, base.temporary + self.inputs * sum(self.outputs)

    def matrix(self, run: Run, index: int) -> Tensor:
        return self._base.matrix(run, index)

    def _gains(self, rows: Tensor) -> bool:
        if len(rows) < self._least_tokens:
            reason = f"FP8 gains nothing on fewer than {self._least_tokens} tokens"
            note(self._report, explain(_STAYS, reason, "give a forward more of them"))
        return len(rows) >= self._least_tokens

    def forward(
        self, run: Run, rows: Tensor, lora: Tensor | None, outs: Sequence[Tensor] = (), adds_to: Container[int] = ()
    ) -> Sequence[Tensor]:
        if not self._gains(rows):
            return super().forward(run, rows, lora, outs)
        x, outs = by_rows(rows), outs or [rows.new_empty(len(rows), width) for width in self.outputs]
        for index, (out, slot) in enumerate(zip(outs, self.biases, strict=True)):
            product(x, by_rows(self.matrix(run, index)), out, is_forward=True)
            if (bias := run.weights[slot]) is not None:
                out.add_(bias)
        return outs

    def weight_grads(self, run: BackwardRun, grads: Sequence[Tensor], rows: Tensor) -> None:
        if not run.trains(self.weights) or not self._gains(rows):
            return super().weight_grads(run, grads, rows)
        x = by_columns(rows)
        for grad, slot in zip(grads, self.weights, strict=True):
            if run.trained[slot]:
                weight = run.weights[slot]
                run.sink.add(weight, product(by_columns(grad), x, rows.new_empty(weight.shape)))
        return None

    def input_grad(self, run: Run, grads: Sequence[Tensor], out: Tensor, add: bool = False) -> None:
        """One GEMM for all outputs, since none in FP8 adds to what is there."""
        if not self._gains(out):
            return super().input_grad(run, grads, out)
        weights = by_columns(*(self.matrix(run, index) for index in range(len(grads))))
        product(by_rows(*grads), weights, out)
        return None

    def matrices(self, run: Run) -> None:
        return None

    def matrices_back(self, run: BackwardRun, grad: Tensor, first: int) -> None:
        return None
