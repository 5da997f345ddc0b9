"""LoRA over a dense or a 4-bit projection.

The adapters' product is written first, and the base GEMM adds to it. Only the small matrices are cast, for each use.
One GEMM serves all the A matrices that share the input, and its result is all that is kept.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients
from liger_dist.blocks.projection import Dense, Matrices, Projection, unfit
from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._dropout import Dropout
from liger_dist.ops._head import add_product


@dataclass
class Adapter:
    """Adds `scale * dropout(rows) @ a.T @ b.T` to one output."""

    output: int
    rank: int
    a: Any
    b: Any
    scale: float
    probability: float
    fetch: Callable[[], tuple[Tensor, Tensor]] | None = None  # gives `a` and `b`, if an engine gathers them apart
    dropout: Dropout | None = None


class Adapted(Projection):
    def __init__(self, base: Dense, adapters: Sequence[Adapter]) -> None:
        self.base, self.inputs, self.outputs, self.dtype = base, base.inputs, base.outputs, base.dtype
        ends = [0, *accumulate(adapter.rank for adapter in adapters)]
        self.adapters = [(it, slice(*span)) for it, span in zip(adapters, pairwise(ends), strict=True)]
        self.rank, self.kept = ends[-1], ends[-1] * self.dtype.itemsize
        self.random = any(adapter.probability for adapter in adapters)
        self._waiting: tuple[Tensor, Tensor] | None = None  # a gradient, and that of `low`, for the rest of a backward

    @property
    def temporary(self) -> int:  # type: ignore[override]
        return self.base.temporary

    def begin(self, device: torch.device) -> None:
        for adapter, _ in self.adapters:
            if adapter.probability:
                adapter.dropout = Dropout.draw(adapter.probability, device)
            if adapter.fetch is not None:
                (adapter.a, adapter.b), adapter.fetch = adapter.fetch(), None

    def parameters(self) -> Sequence[Tensor | None]:
        return (*self.base.parameters(), *(tensor for it, _ in self.adapters for tensor in (it.a, it.b)))

    def order_of(self, index: int) -> Iterator[Tensor | None]:
        yield from (tensor for it, _ in self.adapters[::-1] if it.output == index for tensor in (it.b, it.a))
        yield from self.base.order_of(index)

    def obstacle(self, x: Tensor, autocast: bool) -> str | None:
        # Small values of an fp32 adapter would vanish in fp16, where the user has not asked for that.
        dtype = self.dtype if self.dtype == torch.float16 and not autocast else None
        for it, _ in self.adapters:
            shapes = (it.a, (it.rank, self.inputs)), (it.b, (self.outputs[it.output], it.rank))
            for tensor, shape in shapes if it.fetch is None else ():
                if reason := unfit(tensor, shape, x, dtype):
                    return reason
        return self.base.obstacle(x, autocast)

    def _a(self) -> Tensor:
        parts = [adapter.a for adapter, _ in self.adapters]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(self.dtype)

    def _b(self, adapter: Adapter, out: Tensor | None = None) -> Tensor:
        out = adapter.b.new_empty(adapter.b.shape, dtype=self.dtype) if out is None else out
        return torch.mul(adapter.b, adapter.scale, out=out)

    def prepare(self, rows: Tensor, first: int = 0) -> Tensor:
        a = self._a()
        if not self.random:
            return torch.mm(rows, a.T)
        low = rows.new_empty(len(rows), self.rank)
        for adapter, span in self.adapters:
            if adapter.dropout is None:
                torch.mm(rows, a[span].T, out=low[:, span])
            else:
                adapter.dropout.after(first).project(rows, a[span], low[:, span])
        return low

    def forward(self, rows: Tensor, low: Any, outs: Sequence[Tensor] = ()) -> list[Tensor]:
        outs, written = outs or [rows.new_empty(len(rows), size) for size in self.outputs], set[int]()
        for adapter, span in self.adapters:
            add_product(outs[adapter.output], low[:, span], self._b(adapter).T, adapter.output not in written)
            written.add(adapter.output)
        return [self.base.product(index, rows, out, index in written) for index, out in enumerate(outs)]

    def backward(
        self, grads: Sequence[Tensor], rows: Any, low: Any, sums: Gradients, out: Tensor | None, first: int = 0
    ) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting is not None and waiting[0] is grads[0]:
            of_low = waiting[1]
        else:
            of_low = grads[0].new_empty(len(grads[0]), self.rank)
            for adapter, span in self.adapters:
                torch.mm(grads[adapter.output], self._b(adapter), out=of_low[:, span])
        if rows is not None:
            self._add_own(grads, rows, self.prepare(rows, first) if low is None else low, of_low, sums, first)
            self.base.backward(grads, rows, None, sums, None)
        elif sums.wants(*self.parameters()):
            self._waiting = grads[0], of_low
        if out is None:
            return
        a = self._a()
        if not self.random:
            torch.mm(of_low, a, out=out)
        for index, (adapter, span) in enumerate(self.adapters if self.random else ()):
            if adapter.dropout is None:
                add_product(out, of_low[:, span], a[span], index == 0)
            else:
                adapter.dropout.after(first).spread(out, a[span], of_low[:, span], index > 0)
        self.base.carry_back(grads, out, add=True)

    def _add_own(
        self, grads: Sequence[Tensor], rows: Tensor, low: Tensor, of_low: Tensor, sums: Gradients, first: int
    ) -> None:
        def product(a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
            add_product(total := a.new_empty(a.shape[1], b.shape[1], dtype=math_dtype(a)), a.T, b, True, scale)
            return total

        joint = None
        for adapter, span in self.adapters:
            if sums.wants(adapter.b):
                sums.add(adapter.b, product(grads[adapter.output], low[:, span], adapter.scale))
            if sums.wants(adapter.a) and adapter.dropout is not None:
                sums.add(adapter.a, adapter.dropout.after(first).collect(rows, of_low[:, span]))
            elif sums.wants(adapter.a):
                joint = product(of_low, rows) if joint is None else joint
                sums.add(adapter.a, joint[span])

    def matrices(self) -> Matrices | None:
        if self.rank % 8 or (found := self.base.matrices()) is None:
            return None
        whole = found.weights[0].new_zeros(sum(self.outputs), self.rank).split(list(self.outputs))
        for adapter, span in self.adapters:
            self._b(adapter, whole[adapter.output][:, span])
        return Matrices(found.weights, whole)

    def formula(self, alias: Alias, x: Tensor) -> list[Tensor]:
        results = self.base.formula(alias, x)
        for it, _ in self.adapters:
            given = x if it.dropout is None else it.dropout(x.flatten(0, -2)).view(x.shape) * it.dropout.gain
            low = given @ alias(it.a).to(self.dtype).T
            results[it.output] = results[it.output] + low @ (alias(it.b) * it.scale).to(self.dtype).T
        return results
