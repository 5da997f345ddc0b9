"""LoRA over a dense or a 4-bit projection.

The adapters' product is written first, and the base GEMM adds to it. Only the small matrices are ever cast, and of all
that the adapters compute only `low`, the rank-sized product, is kept.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients
from liger_dist.blocks.projection import Dense, Matrices, Projection, Transposed, unfit
from liger_dist.ops._low_rank import Dropout, LowRankForm, LowRankJob, draw_seed, dropped, multiply


@dataclass(slots=True)
class Adapter:
    """Adds `scale * dropout(rows) @ a.T @ b.T` to one output."""

    output: int
    rank: int
    a: Any
    b: Any
    scale: float
    probability: float
    fetch: Callable[[bool], tuple[Tensor, Tensor]] | None = None  # gives `a` and `b`, if they are gathered apart
    seed: int = 0
    of_a: Any = None  # the forms of the jobs with each
    of_b: Any = None

    def with_a(self, wide: Tensor, low: Tensor, matrix: Tensor) -> LowRankJob:
        return LowRankJob(wide, low, matrix, self.seed, 1 / (1 - self.probability), self.of_a)

    def with_b(self, wides: Sequence[Tensor], low: Tensor, matrix: Tensor) -> LowRankJob:
        return LowRankJob(wides[self.output], low, matrix, 0, self.scale, self.of_b)


_FIELDS = attrgetter(*Adapter.__slots__)


class Adapted(Projection):
    def __init__(self, base: Dense, adapters: Sequence[Adapter]) -> None:
        self.base, self.inputs, self.outputs, self.dtype = base, base.inputs, base.outputs, base.dtype
        self.adapters, self.rank = adapters, 0
        for it in adapters:
            it.of_a = LowRankForm(self.inputs, it.rank, self.rank, False, int(it.probability * 2**31))
            it.of_b = LowRankForm(self.outputs[it.output], it.rank, self.rank, True)
            self.rank, self.random = self.rank + it.rank, self.random or it.probability > 0
        self.fetches = any(it.fetch is not None for it in adapters)
        self.lasting = base.lasting and not self.fetches
        self.kept = self.rank * self.dtype.itemsize
        self._waiting: tuple[Tensor, Tensor] | None = None  # a gradient, and that of `low`, for the rest of a backward

    @property
    def temporary(self) -> int:  # type: ignore[override]
        return self.base.temporary

    def unshared(self) -> Projection:
        if not self.random:
            return self
        own = object.__new__(Adapted)
        vars(own).update(vars(self), adapters=[Adapter(*_FIELDS(it)) for it in self.adapters])
        return own

    def begin(self, device: torch.device, needs_input_grad: bool) -> None:
        for adapter in self.adapters:
            if adapter.probability:
                adapter.seed = draw_seed(device)
            if adapter.fetch is not None:  # in a recompute too: another rank may be running PEFT's code
                fetched = adapter.fetch(needs_input_grad)
                adapter.a, adapter.b = fetched if adapter.a is None else (adapter.a, adapter.b)

    def parameters(self) -> Sequence[Tensor | None]:
        return [*self.base.parameters(), *[it.a for it in self.adapters], *[it.b for it in self.adapters]]

    def order_of(self, index: int) -> Iterator[Tensor | None]:
        yield from (tensor for it in self.adapters[::-1] if it.output == index for tensor in (it.b, it.a))
        yield from self.base.order_of(index)

    def obstacle(self, x: Tensor, autocast: bool) -> str | None:
        # Small values of an fp32 adapter would vanish in fp16, where the user has not asked for that.
        dtype = self.dtype if self.dtype == torch.float16 and not autocast else None
        for it in self.adapters:
            if it.fetch is None and (
                reason := unfit(it.a, (it.rank, self.inputs), x, dtype) or unfit(it.b, it.of_b[:2], x, dtype)
            ):
                return reason
        return self.base.obstacle(x, autocast)

    def prepare(self, rows: Tensor, first: int = 0) -> Tensor:
        low = rows.new_empty(rows.shape[0], self.rank)
        multiply("shrink", [it.with_a(rows, low, it.a) for it in self.adapters], first)
        return low

    def forward(self, rows: Tensor, low: Any, outs: Sequence[Tensor] = ()) -> list[Tensor]:
        outs = outs or [rows.new_empty(rows.shape[0], size) for size in self.outputs]
        jobs, written = [it.with_b(outs, low, it.b) for it in self.adapters], {it.output for it in self.adapters}
        if len(written) == len(jobs):
            multiply("expand", jobs)
        for index in written if len(written) < len(jobs) else ():
            multiply("sum", [job for job in jobs if job.wide is outs[index]])
        return [self.base.product(index, rows, out, index in written) for index, out in enumerate(outs)]

    def backward(
        self, grads: Sequence[Tensor], rows: Any, low: Any, sums: Gradients, out: Tensor | None, first: int = 0
    ) -> None:
        waiting, self._waiting = self._waiting, None
        of_low = waiting[1] if waiting is not None and waiting[0] is grads[0] else self._of_low(grads)
        if rows is not None:
            self._add_own(grads, rows, self.prepare(rows, first) if low is None else low, of_low, sums, first)
            self.base.backward(grads, rows, None, sums, None)
        elif sums.wants(*self.parameters()):
            self._waiting = grads[0], of_low
        if out is not None:
            multiply("sum", [it.with_a(out, of_low, it.a) for it in self.adapters], first)
            self.base.input_grad(grads, out, add=True)

    def _of_low(self, grads: Sequence[Tensor]) -> Tensor:
        of_low = grads[0].new_empty(grads[0].shape[0], self.rank)
        multiply("shrink", [it.with_b(grads, of_low, it.b) for it in self.adapters])
        return of_low

    def _add_own(
        self, grads: Sequence[Tensor], rows: Tensor, low: Tensor, of_low: Tensor, sums: Gradients, first: int
    ) -> None:
        of_a, of_b = [it for it in self.adapters if sums.wants(it.a)], [it for it in self.adapters if sums.wants(it.b)]
        jobs = [it.with_a(rows, of_low, torch.empty_like(it.a)) for it in of_a]
        jobs += [it.with_b(grads, low, torch.empty_like(it.b)) for it in of_b]
        multiply("collect", jobs, first)
        for parameter, job in zip([it.a for it in of_a] + [it.b for it in of_b], jobs, strict=True):
            sums.add(parameter, job.matrix)

    def matrices(self) -> Matrices | None:
        if self.rank % 8 or (found := self.base.matrices()) is None:
            return None
        whole = found.weights[0].new_zeros(len(self.outputs), max(self.outputs), self.rank).unbind()
        for it in self.adapters:
            torch.mul(it.b, it.scale, out=whole[it.output].narrow(1, it.of_b.offset, it.rank))
        return Matrices(found.weights, whole)

    def matrices_back(self, grad: Tensor, sums: Gradients, first: int) -> Transposed | None:
        if self.rank % 8 or len(self.adapters) > 1:
            return None
        of_low, it = self._of_low((grad,)), self.adapters[0]
        self._waiting = (grad, of_low) if sums.wants(*self.parameters()) else None
        a = torch.div(it.a, 1 - it.probability, out=grad.new_empty(it.a.shape))
        dropout = Dropout(first, it.seed, it.of_a.threshold) if it.of_a.threshold else None
        return Transposed(self.base.matrix(0), 1, (of_low, a), dropout)

    def formula(self, alias: Alias, x: Tensor) -> list[Tensor]:
        results = self.base.formula(alias, x)
        for it in self.adapters:
            given = dropped(x.flatten(0, -2), 0, it.seed, it.of_a.threshold).view(x.shape) / (1 - it.probability)
            low = given @ alias(it.a).to(self.dtype).T
            results[it.output] = results[it.output] + low @ alias(it.b).to(self.dtype).T * it.scale
        return results
