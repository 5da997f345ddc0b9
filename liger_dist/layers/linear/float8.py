"""`"fp8"`: a projection whose three GEMMs take operands in e4m3, each scaled along the dimension that is not summed.

The weights are cast anew for each GEMM, so no copy of them is kept and none can be stale.
"""

import math
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace

import torch
from torch import Tensor

from liger_dist._shadow import shadowed
from liger_dist.layers.linear.projection import Dense, Matrices, Transposed
from liger_dist.layers.weights import BackwardRun, Planning, Run
from liger_dist.ops._float8 import ALIGNMENT, Blocks, Scaled, by_columns, by_rows, each_by_rows, has_float8, product
from liger_dist.patches.patch import Fusion
from liger_dist.patches.strict import Failure
from liger_dist.report import explain, note

# A cast's time grows with two of a GEMM's sizes, and the gain with all three. On an H100, forward and the input's
# gradient gain if `_ROWS / rows + _FEATURES / inputs + _FEATURES / outputs < 1`, and the weight's gradient if
# `_COLUMNS / inputs + _COLUMNS / outputs < 1`.
_ROWS, _FEATURES, _COLUMNS = 1620, 610, 1580
_mode = SimpleNamespace(must_gain=True)


def at_any_size() -> AbstractContextManager[None]:
    """The plans that are made inside round even those GEMMs that gain nothing, as they do on a CPU."""
    return shadowed(_mode, "must_gain", False)


def in_float8(base: Dense, planning: Planning) -> Dense:
    """`base` with FP8 GEMMs. Where those cannot run or gain nothing, it is `base` itself, with a note."""
    fusion, x = planning.fusion, planning.x
    on_card = x is None or x.is_cuda
    must_gain = _mode.must_gain and on_card and not base.is_float8  # whose weights would otherwise be cast up
    narrowness = 1 / base.inputs + 1 / sum(base.outputs) if must_gain else 0
    if fusion and x is not None and not (has_float8(x.device) and (planning.dtype == torch.bfloat16 or not on_card)):
        reason = "it needs bf16, and an NVIDIA card of sm89 or later"
        fusion.fail(Failure("fp8", "The GEMMs stay in 16 bits", reason))
        note(fusion.report, explain('"fp8" has no effect', reason, 'set "fp8": false'))
    elif any(size % ALIGNMENT for size in (base.inputs, *base.outputs)):
        _note(fusion, f"a projection has a size that is no multiple of {ALIGNMENT}")
    elif (left := 1 - _FEATURES * narrowness) <= 0:
        _note(fusion, f"FP8 gains nothing on a projection from {base.inputs} to {sum(base.outputs)} features")
    else:
        least_rows = math.ceil(_ROWS / left) if must_gain else 1
        return Float8(base, fusion, least_rows, _COLUMNS * narrowness < 1)
    return base


def _note(fusion: Fusion | None, reason: str, remedy: str = "") -> None:
    if fusion is not None:
        note(fusion.report, explain("Some GEMMs stay in 16 bits", reason, remedy))


class Float8(Dense):
    """A projection with FP8 GEMMs. It has the weights of `base`, which may hold them in 4 or 8 bits."""

    def __init__(self, base: Dense, fusion: Fusion | None, least_tokens: int, with_weight_grads: bool) -> None:
        vars(self).update(vars(base))
        self._base, self._fusion, self.casts_from = base, fusion, least_tokens
        self._with_weight_grads = with_weight_grads
        self.restores_type, self.temporary = base.restores_type, base.temporary + self.inputs * sum(self.outputs)

    def matrix(self, run: Run, index: int) -> Tensor:
        return self._base.matrix(run, index)

    def _gains(self, rows: Tensor) -> bool:
        if not (gains := rows.shape[0] >= self.casts_from):
            _note(self._fusion, f"a projection gains only from {self.casts_from} tokens on", "give a forward more")
        return gains

    def _rounds_weight_grads(self, run: Run, rows: Tensor) -> bool:
        if (is_trained := run.trains(self.weights)) and not self._with_weight_grads:
            _note(self._fusion, "FP8 gains nothing on the gradients of its smaller weights")
        return is_trained and self._with_weight_grads and self._gains(rows)

    def _stored(self, run: Run) -> list[Tensor | Blocks]:
        return [self._base.stored(run, index) for index in range(len(self.weights))]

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
        x, outs = by_rows(rows), outs or [rows.new_empty(rows.shape[0], width) for width in self.outputs]
        for index, weight in enumerate(each_by_rows(*self._stored(run))):
            product(x, weight, outs[index], more=() if lora is None else (lora, low_rank[index]))
            if (bias := run.weights[self.biases[index]]) is not None:
                outs[index].add_(bias)
        return outs

    def for_backward(self, run: Run, rows: Tensor) -> Tensor:
        return by_columns(rows).packed() if self._rounds_weight_grads(run, rows) else rows

    def weight_grads(self, run: BackwardRun, grads: Sequence[Tensor], rows: Tensor) -> None:
        if not self._rounds_weight_grads(run, grads[0]):
            return super().weight_grads(run, grads, rows)
        x = Scaled.unpacked(rows) if rows.dtype == torch.uint8 else by_columns(rows)
        for grad, slot in zip(grads, self.weights, strict=True):
            if run.trained[slot]:
                weight = run.weights[slot]
                run.sink.add(weight, product(by_columns(grad), x, grad.new_empty(weight.shape)))
        return None

    def input_grad(
        self, run: Run, grads: Sequence[Tensor], out: Tensor, add: bool = False, low_rank: Sequence[Tensor] = ()
    ) -> None:
        """From `casts_from` rows on it takes `low_rank`, as in `Transposed`, in place of `add`."""
        if not self._gains(out):
            return super().input_grad(run, grads, out, add)
        product(by_rows(*grads), by_columns(*self._stored(run)), out, more=low_rank)
        return None

    def matrices(self, run: Run, rows: Tensor) -> Matrices | None:
        if self.has_bias or not self._gains(rows):
            return super().matrices(run, rows)
        x, weights = by_rows(rows), each_by_rows(*self._stored(run))
        return Matrices(x.as_pairs(), [it.as_pairs() for it in weights], (), [it.scales for it in (x, *weights)])

    def matrices_back(self, run: BackwardRun, grad: Tensor, first: int) -> Transposed | None:
        if not self._gains(grad):
            return super().matrices_back(run, grad, first)
        left, right = by_rows(grad), by_columns(*self._stored(run))
        return Transposed(left.as_pairs(), right.as_pairs(), 1, scales=(left.scales, right.scales))
