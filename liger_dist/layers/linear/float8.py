"""`"fp8"`: a projection whose three GEMMs take operands in e4m3, each scaled along the dimension that is not summed.

The weights are cast anew for each GEMM, so no copy of them is kept and none can be stale.
"""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from liger_dist.layers.linear.projection import Dense, Matrices, Transposed
from liger_dist.layers.weights import BackwardRun, Planning, Run
from liger_dist.ops._float8 import ALIGNMENT, Scaled, by_columns, by_rows, has_float8, product
from liger_dist.patches.patch import Fusion
from liger_dist.patches.strict import Failure
from liger_dist.report import explain, note

# Below these the casts move more bytes than the GEMM's gain pays for, by an H100's bandwidth and its two GEMM speeds.
LEAST_WIDTH, LEAST_TOKENS = 1024, 2048


def in_float8(base: Dense, planning: Planning) -> Dense:
    """`base` itself, with a note, where that cannot be or would gain nothing. A CPU rounds at any size."""
    fusion, x = planning.fusion, planning.x
    on_card = x is None or x.is_cuda
    must_gain = on_card and not base.is_float8  # whose weights would otherwise be cast up
    if fusion and x is not None and not (has_float8(x.device) and (planning.dtype == torch.bfloat16 or not on_card)):
        reason = "it needs bf16, and an NVIDIA card of sm89 or later"
        fusion.fail(Failure("fp8", "The GEMMs stay in 16 bits", reason))
        note(fusion.report, explain('"fp8" has no effect', reason, 'set "fp8": false'))
    elif any(size % ALIGNMENT for size in (base.inputs, *base.outputs)):
        _note(fusion, f"a projection has a size that is no multiple of {ALIGNMENT}")
    elif must_gain and min(base.inputs, sum(base.outputs)) < LEAST_WIDTH:
        _note(fusion, f"FP8 gains nothing with fewer than {LEAST_WIDTH} features")
    else:
        return Float8(base, fusion, LEAST_TOKENS if must_gain else 1)
    return base


def _note(fusion: Fusion | None, reason: str, remedy: str = "") -> None:
    if fusion is not None:
        note(fusion.report, explain("Some GEMMs stay in 16 bits", reason, remedy))


class Float8(Dense):
    """It has the weights of `base`, which may hold them in 4 or 8 bits."""

    def __init__(self, base: Dense, fusion: Fusion | None, least_tokens: int) -> None:
        vars(self).update(vars(base))
        self._base, self._fusion, self.casts_from = base, fusion, least_tokens
        self.restores_type, self.temporary = base.restores_type, base.temporary + self.inputs * sum(self.outputs)

    def matrix(self, run: Run, index: int) -> Tensor:
        return self._base.matrix(run, index)

    def _gains(self, rows: Tensor) -> bool:
        if len(rows) < self.casts_from:
            _note(self._fusion, f"FP8 gains nothing on fewer than {self.casts_from} tokens", "give a forward more")
        return len(rows) >= self.casts_from

    def _forward_weight(self, run: Run, index: int) -> Scaled:
        return by_rows(self._base.stored(run, index))

    def _backward_weight(self, run: Run) -> Scaled:
        """One for all outputs, since no GEMM in FP8 adds to what is there."""
        return by_columns(*(self._base.stored(run, index) for index in range(len(self.weights))))

    def forward(
        self,
        run: Run,
        rows: Tensor,
        lora: Tensor | None,
        outs: Sequence[Tensor] = (),
        adds_to: Container[int] = (),
        low_rank: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """From `casts_from` rows on it takes `low_rank`, as in `Matrices`, in place of `adds_to`."""
        if not self._gains(rows):
            return super().forward(run, rows, lora, outs, adds_to)
        x, outs = by_rows(rows), outs or [rows.new_empty(len(rows), width) for width in self.outputs]
        for index, (out, slot) in enumerate(zip(outs, self.biases, strict=True)):
            more = () if lora is None else (lora, low_rank[index])
            product(x, self._forward_weight(run, index), out, more=more)
            if (bias := run.weights[slot]) is not None:
                out.add_(bias)
        return outs

    def for_backward(self, run: Run, rows: Tensor) -> Tensor:
        return by_columns(rows).packed() if run.trains(self.weights) and self._gains(rows) else rows

    def weight_grads(self, run: BackwardRun, grads: Sequence[Tensor], rows: Tensor) -> None:
        if not run.trains(self.weights) or not self._gains(grads[0]):
            return super().weight_grads(run, grads, rows)
        x = Scaled.unpacked(rows) if rows.dtype == torch.uint8 else by_columns(rows)
        for grad, slot in zip(grads, self.weights, strict=True):
            if run.trained[slot]:
                weight = run.weights[slot]
                run.sink.add(weight, product(by_columns(grad), x, grad.new_empty(weight.shape), is_quick=False))
        return None

    def input_grad(
        self, run: Run, grads: Sequence[Tensor], out: Tensor, add: bool = False, low_rank: Sequence[Tensor] = ()
    ) -> None:
        """From `casts_from` rows on it takes `low_rank`, as in `Transposed`, in place of `add`."""
        if not self._gains(out):
            return super().input_grad(run, grads, out, add)
        product(by_rows(*grads), self._backward_weight(run), out, more=low_rank)
        return None

    def matrices(self, run: Run, rows: Tensor) -> Matrices | None:
        if self.has_bias or not self._gains(rows):
            return super().matrices(run, rows)
        x, weights = by_rows(rows), [self._forward_weight(run, index) for index in range(len(self.weights))]
        return Matrices(x.as_pairs(), [it.as_pairs() for it in weights], (), [it.scales for it in (x, *weights)])

    def matrices_back(self, run: BackwardRun, grad: Tensor, first: int) -> Transposed | None:
        if not self._gains(grad):
            return super().matrices_back(run, grad, first)
        left, right = by_rows(grad), self._backward_weight(run)
        return Transposed(left.as_pairs(), right.as_pairs(), 1, scales=(left.scales, right.scales))
