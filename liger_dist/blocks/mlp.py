"""An MLP as the body of a half."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients, any_trained
from liger_dist.blocks.halves import Body
from liger_dist.blocks.projection import Projection
from liger_dist.ops._glu import (
    Activation,
    carried_through_glu,
    glu_backward,
    glu_formula,
    glu_forward,
    may_project,
    projected_glu,
)
from liger_dist.ops._head import MOST_16_BIT_SUMMANDS
from liger_dist.ops._relu_squared import relu_squared_backward, relu_squared_forward
from liger_dist.recompute.cost import Part, Precision
from liger_dist.recompute.scope import Scope

# Without kernels: the fp32 tensors that the PyTorch path's backward holds at once, and its copies of 16-bit inputs.
_TEMPORARIES, _WIDENED = 4, 3


@dataclass
class Mlp(Body):
    """`outward` of an element-wise function of the results of `inward`.

    Up to `lean` those are kept. From `mlp` on they are computed a tile at a time, and again in backward.
    """

    inward: Projection
    outward: Projection

    dear = True

    def begin(self, device: torch.device, needs_input_grad: bool) -> None:
        self.inward.begin(device, needs_input_grad)
        self.outward.begin(device, needs_input_grad or any_trained(self.inward.parameters()))

    def parameters(self) -> Sequence[Tensor | None]:
        return (*self.inward.parameters(), *self.outward.parameters())

    def gradient_order(self) -> Iterator[Tensor | None]:
        yield from self.outward.gradient_order()
        yield from self.inward.gradient_order()

    def start(self, scope: Scope, rows: Tensor, through: bool) -> tuple[Sequence[Tensor | None], Any]:
        # Where no gradient passes the product, stock keeps that alone, which is less than its two factors.
        through = through or any_trained(self.inward.parameters())
        if scope.level not in ("keep", "lean") or not through:
            scope.reach("mlp")
            return (), None
        low, kept = self.inward.prepare(rows), [rows.new_empty(rows.shape[0], size) for size in self.inward.outputs]
        product = self._product(self.inward, rows, low, kept)
        last = self.outward.prepare(product)
        return (low, last, product if scope.level == "keep" else None, *kept), (product, last)

    def finish(self, scope: Scope, rows: Tensor, started: Any, out: Tensor) -> None:
        if started is not None:
            self.outward.forward(started[0], started[1], (out,))
            return
        for first, tokens, part in _tiles(scope, rows, out):
            product = self._product(self.inward, tokens, self.inward.prepare(tokens, first), ())
            self.outward.forward(product, self.outward.prepare(product, first), (part,))

    def _product(self, inward: Projection, rows: Tensor, low: Tensor | None, kept: Sequence[Tensor]) -> Tensor:
        """What goes into `outward`. `kept`, unless it is empty, receives the results of `inward`."""
        raise NotImplementedError

    def _activation_backward(
        self, grad: Tensor, projected: Sequence[Tensor], grads: Sequence[Tensor], product: Tensor | None
    ) -> None:
        """Fill `grads`, and `product` if it is given. Each may be one of the inputs."""
        raise NotImplementedError

    def needs_rows(self, saved: Sequence[Any], sums: Gradients) -> bool:
        return not saved or sums.wants(*self.inward.parameters())

    def backward(
        self, scope: Scope, rows: Any, grad: Tensor, saved: Sequence[Any], sums: Gradients, out: Tensor | None
    ) -> None:
        if saved:
            low, last, product, *kept = saved
            grads = [torch.empty_like(tensor) for tensor in kept]
            self._through(grad, kept, grads, last, product, sums)
            self.inward.backward(grads, rows, low, sums, out)
            return
        tiles = _tiles(scope, rows, grad, rows if out is None else out)
        sums.wide = len(tiles) > MOST_16_BIT_SUMMANDS
        for first, tokens, incoming, outgoing in tiles:
            low = self.inward.prepare(tokens, first)
            projected = self.inward.forward(tokens, low)  # which their gradients then replace
            self._through(incoming, projected, projected, None, None, sums, first)
            self.inward.backward(projected, tokens, low, sums, None if out is None else outgoing, first)
            del projected
        sums.wide = False

    def _through(
        self,
        grad: Tensor,
        projected: Sequence[Tensor],
        grads: Sequence[Tensor],
        last: Tensor | None,
        product: Tensor | None,
        sums: Gradients,
        first: int = 0,
    ) -> None:
        """Go back through `outward` and the activation, and leave the gradients of `projected` in `grads`."""
        outward = self.outward
        inner, wanted = grad.new_empty(grad.shape[0], outward.inputs), sums.wants(*outward.parameters())
        rebuilt = inner if product is None and wanted else None
        if self._through_in_one(grad, projected, grads, rebuilt, sums, first):
            rebuilt = product if rebuilt is None and wanted else rebuilt
        else:
            outward.backward((grad,), product, last, sums, inner, first)
            self._activation_backward(inner, projected, grads, rebuilt)
        if rebuilt is not None:
            outward.backward((grad,), rebuilt, last, sums, None, first)

    def _through_in_one(
        self,
        grad: Tensor,
        projected: Sequence[Tensor],
        grads: Sequence[Tensor],
        product: Tensor | None,
        sums: Gradients,
        first: int,
    ) -> bool:
        """`_activation_backward` in the epilogue of the GEMM that carries `grad` back, if there is such a GEMM."""
        return False

    def cost(self, precision: Precision) -> Part:
        inward, outward = self.inward, self.outward
        inner, projected = outward.inputs * precision.compute, sum(inward.outputs) * precision.compute
        # The gradients of the product and of its factors.
        temporaries = 0 if precision.kernels else _TEMPORARIES + _WIDENED * (precision.compute < 4)
        working = inner + projected + 4 * temporaries * outward.inputs
        return Part(
            kept=projected + inward.kept + outward.kept,
            rebuilt=inner,
            working=working,
            temporary=max(inward.temporary, outward.temporary),
            multiplied=inward.inputs * sum(inward.outputs),
            tiles="node",
        )


@dataclass
class GatedMlp(Mlp):
    """`down(activation(gate) * up)`, where `inward` gives gate and up, or one result whose halves they are."""

    activation: Activation
    gate_first: bool

    def _product(self, inward: Projection, rows: Tensor, low: Tensor | None, kept: Sequence[Tensor]) -> Tensor:
        if may_project(rows, self.outward.inputs) and (matrices := inward.matrices()):
            halves = self._gate_and_up(matrices.weights, 0), kept and self._gate_and_up(kept)
            more: Any = matrices.low_rank and [low, *self._gate_and_up(matrices.low_rank, 0)]
            if (product := projected_glu(rows, *halves, self.activation, more)) is not None:
                return product
        gate, up = self._gate_and_up(inward.forward(rows, low, kept))
        return glu_forward(gate, up, self.activation, None if kept else gate)

    def _activation_backward(
        self, grad: Tensor, projected: Sequence[Tensor], grads: Sequence[Tensor], product: Tensor | None
    ) -> None:
        (gate, up), (grad_gate, grad_up) = self._gate_and_up(projected), self._gate_and_up(grads)
        glu_backward(grad, gate, up, self.activation, grad_gate=grad_gate, grad_up=grad_up, product=product)

    def _through_in_one(
        self,
        grad: Tensor,
        projected: Sequence[Tensor],
        grads: Sequence[Tensor],
        product: Tensor | None,
        sums: Gradients,
        first: int,
    ) -> bool:
        outward = self.outward
        if outward.random and self.activation != "silu":  # GELU leaves dropout no room in the instruction cache
            return False
        if not may_project(grad, outward.inputs, True) or not (back := outward.matrices_back(grad, sums, first)):
            return False
        projected, results = self._gate_and_up(projected), (*self._gate_and_up(grads), product)
        return carried_through_glu(grad, *back[:3], projected, results, self.activation, back.dropout)

    def _gate_and_up(self, parts: Sequence[Tensor], dim: int = -1) -> Sequence[Tensor]:
        return (parts if len(parts) == 2 else parts[0].chunk(2, dim))[:: 1 if self.gate_first else -1]

    def formula(self, alias: Alias, rows: Tensor) -> Tensor:
        gate, up = self._gate_and_up(self.inward.formula(alias, rows))
        return self.outward.formula(alias, glu_formula(self.activation, gate, up))[0]


class SquaredReluMlp(Mlp):
    """`down(relu(up)²)`."""

    def _product(self, inward: Projection, rows: Tensor, low: Tensor | None, kept: Sequence[Tensor]) -> Tensor:
        (up,) = inward.forward(rows, low, kept)
        return relu_squared_forward(up, torch.empty_like(up) if kept else up)

    def _activation_backward(
        self, grad: Tensor, projected: Sequence[Tensor], grads: Sequence[Tensor], product: Tensor | None
    ) -> None:
        relu_squared_backward(grad, projected[0], grads[0], product)

    def formula(self, alias: Alias, rows: Tensor) -> Tensor:
        return self.outward.formula(alias, self.inward.formula(alias, rows)[0].relu().square())[0]


def _tiles(scope: Scope, *matrices: Tensor) -> list[tuple[Any, ...]]:
    """The number of each tile's first row, and its part of each matrix."""
    count, step = len(matrices[0]), scope.tile_tokens
    if count <= step:
        return [(0, *matrices)]
    return list(zip(range(0, count, step), *(matrix.split(step) for matrix in matrices), strict=True))
