"""LoRA: the adapters of PEFT's layers, which experts and the head use too, and a projection with adapters.

The adapters' product is written first, and the base GEMM adds to it. Only the small matrices are ever cast, and of all
that the adapters compute only the LoRA activation, which is of the size of the rank, is kept.
"""

import weakref
from collections.abc import Sequence
from itertools import chain, compress, repeat
from numbers import Real
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn

from liger_dist._internals.engines import is_fsdp
from liger_dist._internals.modules import children, own_tensor, unwrapped
from liger_dist._shadow import shadowed
from liger_dist.layers.linear.float8 import Float8
from liger_dist.layers.linear.projection import Dense, Matrices, Projection, Transposed
from liger_dist.layers.weights import BackwardRun, Planning, Run, Slot, WeightList
from liger_dist.ops._low_rank import Dropout, LowRankForm, LowRankJob, Placed, dropped, multiply, side_by_side
from liger_dist.patches.fused import check_bypass, check_own_code
from liger_dist.patches.patch import Fusion
from liger_dist.report import Declined

LoraLayer: TypeAlias = Any  # one of PEFT's, which is no dependency of ours


class Adapter(NamedTuple):
    """Adds `scale * b(a(dropout(x)))`. It holds its modules weakly, as a plan does."""

    a: "weakref.ref[nn.Module]"
    b: "weakref.ref[nn.Module]"
    dropout: "weakref.ref[nn.Module]"
    scale: float

    def modules(self) -> list[nn.Module]:
        return cast("list[nn.Module]", [self.a(), self.b(), self.dropout()])

    def is_gathered_apart(self) -> bool:
        """Whether an engine has each matrix whole only inside the call of its module."""
        return any(type(linear) is not nn.Linear for linear in self.modules()[:2])

    def matrices(self, needs_input_grad: bool) -> tuple[Tensor, Tensor]:
        a, b, _ = self.modules()
        if not self.is_gathered_apart():
            return own_tensor(a, "weight"), own_tensor(b, "weight")
        first = weight_by_call(a, needs_input_grad)
        return first, weight_by_call(b, first.requires_grad)

    def check_bypass(self) -> float:
        """Raises `Declined` unless its modules need not be called. Returns the probability of its dropout."""
        a, b, dropout = self.modules()
        check_bypass(dropout)
        probability = dropout.p * dropout.training if type(dropout) is nn.Dropout else 0
        if type(dropout) not in (nn.Dropout, nn.Identity) or probability >= 1:
            raise Declined("its adapter's dropout is of another kind, or drops everything")
        for linear in map(unwrapped, (a, b)):
            sharded = is_fsdp(linear, "FSDPModule") and type(linear).__bases__[-1] is nn.Linear
            if not (sharded or type(linear) is nn.Linear):
                raise Declined("its adapter is no pair of matrices", "plain LoRA is fused")
            check_own_code([linear], Fusion()) if sharded else check_bypass(linear)  # FSDP2's hooks will run
        return probability


def adapters_of(layer: LoraLayer) -> list[Adapter]:
    """The adapters that a call of the layer adds. Raises `Declined` unless they are plain LoRA."""
    if layer.disable_adapters and layer.merged:
        raise Declined("its adapters are both merged and disabled, which PEFT undoes in its forward", "unmerge them")
    tables, found = [children(children(layer)[name]) for name in ("lora_A", "lora_B", "lora_dropout")], []
    for name in () if layer.disable_adapters or layer.merged else filter(tables[0].__contains__, layer.active_adapters):
        if name in layer.lora_variant:
            raise Declined(f"its adapter is a {type(layer.lora_variant[name]).__name__}", "plain LoRA is fused")
        if not isinstance(scale := layer.scaling[name], Real):
            raise Declined("its adapter's scale is no plain number")
        if any(own_tensor(unwrapped(table[name]), "bias") is not None for table in tables[:2]):
            raise Declined("its adapter has a bias", "plain LoRA is fused")
        a, b, dropout = (weakref.ref(table[name]) for table in tables)
        found.append(Adapter(a, b, dropout, float(scale)))
    return found


def weight_by_call(module: nn.Module, needs_input_grad: bool = True) -> Tensor:
    """A differentiable copy of a Linear's weight, which an engine may have whole only inside that module's call.

    FSDP2 reduces a unit's gradients when that of its input is ready, or else last of all. Another rank may run the
    module's own code, so the call gets an input that needs a gradient whenever the real one would.
    """
    linear: Any = unwrapped(module)
    inputs = []
    if needs_input_grad and is_fsdp(module, "FSDPModule"):
        inputs.append(torch.zeros((), device=own_tensor(linear, "weight").device, requires_grad=True))
    with shadowed(linear, "forward", lambda *zero: linear.weight + zero[0] if zero else linear.weight.clone()):
        return module(*inputs)


class _Term(NamedTuple):
    """An adapter in a projection."""

    adapter: Adapter
    output: int
    a: Slot
    b: Slot
    with_a: LowRankForm
    with_b: LowRankForm
    kept_share: float  # of the inputs, by its dropout
    salt: int  # which makes a seed of its own from the node's
    is_gathered_apart: bool


class Adapted(Projection):
    """A projection with adapters. `adapters` lists them for each output."""

    def __init__(self, base: Dense, adapters: Sequence[Sequence[Adapter]], planning: Planning) -> None:
        self.base, self.inputs, self.outputs, self.dtype = base, base.inputs, base.outputs, base.dtype
        self.terms, self.rank = list[_Term](), 0
        for output, own in enumerate(adapters):
            for adapter in own:
                self.terms.append(self._term(adapter, output, planning))
                self.rank += self.terms[-1].with_a.rank
        self.orders = [
            [*(slot for it in self.terms[::-1] if it.output == output for slot in (it.b, it.a)), *order]
            for output, order in enumerate(base.orders)
        ]
        self.slots = tuple(chain(*reversed(self.orders)))
        self.is_random = any(it.with_a.threshold for it in self.terms)
        self.gathers = any(it.is_gathered_apart for it in self.terms)
        self.kept = self.rank * self.dtype.itemsize
        self.temporary, self.restores_type = base.temporary, base.restores_type
        self._adapted, self.casts_from = {it.output for it in self.terms}, base.casts_from

    def _term(self, adapter: Adapter, output: int, planning: Planning) -> _Term:
        probability, (a, b, _), apart = adapter.check_bypass(), adapter.modules(), adapter.is_gathered_apart()
        rank, width = cast(nn.Linear, unwrapped(a)).out_features, self.outputs[output]
        # Small values of an fp32 adapter would vanish in fp16, where the user has not asked for that.
        casts, shapes = self.dtype != torch.float16, ((a, (rank, self.inputs)), (b, (width, rank)))
        of_a, of_b = (
            planning.slots.add() if apart else planning.weight(it, "weight", shape, casts) for it, shape in shapes
        )
        with_a = LowRankForm(self.inputs, rank, self.rank, False, int(probability * 2**31))
        with_b, salt = LowRankForm(width, rank, self.rank, True), of_a * 0x9E3779B97F4A7C15 % 2**62
        return _Term(adapter, output, of_a, of_b, with_a, with_b, 1 - probability, salt, apart)

    def gather(self, weights: WeightList, needs_input_grad: bool) -> None:
        for it in self.terms:
            if it.is_gathered_apart:
                weights[it.a], weights[it.b] = it.adapter.matrices(needs_input_grad)

    def _with_a(self, run: Run, wide: Tensor, lora: Tensor) -> list[LowRankJob]:
        jobs, seed = [], run.seed
        for it in self.terms:
            jobs.append(
                LowRankJob(wide, lora, run.weights[it.a], seed and seed ^ it.salt, 1 / it.kept_share, it.with_a)
            )
        return jobs

    def _with_b(self, run: Run, wides: Sequence[Tensor], lora: Tensor) -> list[LowRankJob]:
        jobs = []
        for it in self.terms:
            jobs.append(LowRankJob(wides[it.output], lora, run.weights[it.b], 0, it.adapter.scale, it.with_b))
        return jobs

    def prepare(self, run: Run, rows: Tensor, first: int = 0) -> Tensor:
        lora = rows.new_empty(rows.shape[0], self.rank)
        multiply("shrink", self._with_a(run, rows, lora), first)
        return lora

    def forward(self, run: Run, rows: Tensor, lora: Tensor | None, outs: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """A GEMM can add a bias for nothing, or what the adapters have written, but not both."""
        if rows.shape[0] >= self.casts_from:
            return cast(Float8, self.base).forward(run, rows, lora, outs, low_rank=self._all_b(run, rows))
        if comes_last := self.base.has_bias:
            outs = self.base.forward(run, rows, None, outs)
        outs = outs or [*map(rows.new_empty, repeat(rows.shape[0]), self.outputs)]
        jobs = self._with_b(run, outs, cast(Tensor, lora))
        if len(self._adapted) == len(jobs):
            multiply("expand", jobs, adds=comes_last)
        else:
            for index in self._adapted:
                multiply("sum", [job for job in jobs if job.wide is outs[index]], adds=comes_last)
        return outs if comes_last else self.base.forward(run, rows, None, outs, self._adapted)

    def backward(
        self,
        run: BackwardRun,
        grads: Sequence[Tensor],
        rows: Tensor | None,
        lora: Tensor | None,
        out: Tensor | None,
        first: int = 0,
    ) -> None:
        kept = run.kept.pop(self, None)
        lora_grad = kept[1] if kept is not None and kept[0] is grads[0] else self._lora_grad(run, grads)
        if rows is not None:
            self._adapter_grads(
                run, grads, rows, self.prepare(run, rows, first) if lora is None else lora, lora_grad, first
            )
            self.base.backward(run, grads, rows, None, None)
        elif run.trains(self.slots):
            run.kept[self] = grads[0], lora_grad
        if out is None:
            return
        if out.shape[0] < self.casts_from:
            multiply("sum", self._with_a(run, out, lora_grad), first)
            self.base.input_grad(run, grads, out, add=True)
        elif self.is_random:  # a GEMM in FP8 takes no dropout
            self.base.input_grad(run, grads, out)
            multiply("sum", self._with_a(run, out, lora_grad), first, adds=True)
        else:
            cast(Float8, self.base).input_grad(run, grads, out, low_rank=(lora_grad, self._all_a(run, out)))

    def _lora_grad(self, run: Run, grads: Sequence[Tensor]) -> Tensor:
        lora_grad = grads[0].new_empty(grads[0].shape[0], self.rank)
        multiply("shrink", self._with_b(run, grads, lora_grad))
        return lora_grad

    def _adapter_grads(
        self, run: BackwardRun, grads: Sequence[Tensor], rows: Tensor, lora: Tensor, lora_grad: Tensor, first: int
    ) -> None:
        trained = [run.trained[it.a] for it in self.terms] + [run.trained[it.b] for it in self.terms]
        given = [*compress(self._with_a(run, rows, lora_grad) + self._with_b(run, grads, lora), trained)]
        jobs = [LowRankJob(it.wide, it.low, torch.empty_like(it.matrix), it.seed, it.factor, it.form) for it in given]
        multiply("collect", jobs, first)
        for of_weight, of_gradient in zip(given, jobs, strict=True):
            run.sink.add(of_weight.matrix, of_gradient.matrix)

    def _all_a(self, run: Run, like: Tensor) -> Tensor:
        """The transposes of the adapters' first matrices, side by side."""
        parts = [Placed(run.weights[it.a], 1, 0, it.with_a) for it in self.terms]
        return side_by_side(parts, like.new_empty(self.inputs, self.rank))

    def _all_b(self, run: Run, like: Tensor) -> Sequence[Tensor]:
        """For each output, its adapters' second matrices side by side, with zeros for those of the other outputs."""
        parts = [
            Placed(run.weights[it.b], it.adapter.scale, sum(self.outputs[: it.output]), it.with_b) for it in self.terms
        ]
        return side_by_side(parts, like.new_empty(sum(self.outputs), self.rank)).split_with_sizes(self.outputs)

    def matrices(self, run: Run, rows: Tensor) -> Matrices | None:
        if self.rank % 8 or (found := self.base.matrices(run, rows)) is None:
            return None
        return Matrices(found.rows, found.weights, self._all_b(run, rows), found.scales)

    def matrices_back(self, run: BackwardRun, grad: Tensor, first: int) -> Transposed | None:
        if self.rank % 8 or len(self.terms) > 1 or (self.is_random and grad.shape[0] >= self.casts_from):
            return None
        if (of_base := self.base.matrices_back(run, grad, first)) is None:
            return None
        lora_grad, it = self._lora_grad(run, (grad,)), self.terms[0]
        if run.trains(self.slots):
            run.kept[self] = grad, lora_grad
        if of_base.scales:
            a = self._all_a(run, grad)
        else:
            a = torch.div(run.weights[it.a], it.kept_share, out=grad.new_empty(self.rank, self.inputs))
        dropout = Dropout(first, run.seed ^ it.salt, it.with_a.threshold) if it.with_a.threshold else None
        return Transposed(of_base.grad, of_base.weight, 1, (lora_grad, a), dropout, of_base.scales)

    def formula(self, run: Run, x: Tensor) -> list[Tensor]:
        results = self.base.formula(run, x)
        for it in self.terms:
            given = dropped(x.flatten(0, -2), 0, run.seed ^ it.salt, it.with_a.threshold).view(x.shape) / it.kept_share
            a, b = (run.weights[slot].to(self.dtype) for slot in (it.a, it.b))
            results[it.output] = results[it.output] + given @ a.T @ b.T * it.adapter.scale
        return results
