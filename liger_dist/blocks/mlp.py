"""An MLP as the body of a half."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients, any_trained
from liger_dist.blocks.halves import Body
from liger_dist.blocks.projection import Projection
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import CheckpointPolicy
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

# Without kernels: the fp32 tensors that the PyTorch path's backward holds at once, and its copies of 16-bit inputs.
_TEMPORARIES, _WIDENED = 4, 3


@dataclass
class Mlp(Body):
    """`out_proj` of an element-wise function of the results of `in_proj`.

    Up to `lean` those are kept. From `mlp` on they are computed a tile at a time, and again in backward.
    """

    in_proj: Projection
    out_proj: Projection

    expensive = True

    def begin(self, device: torch.device, needs_input_grad: bool) -> None:
        self.in_proj.begin(device, needs_input_grad)
        self.out_proj.begin(device, needs_input_grad or any_trained(self.in_proj.parameters()))

    def parameters(self) -> Sequence[Tensor | None]:
        return (*self.in_proj.parameters(), *self.out_proj.parameters())

    def gradient_order(self) -> Iterator[Tensor | None]:
        yield from self.out_proj.gradient_order()
        yield from self.in_proj.gradient_order()

    def start(self, policy: CheckpointPolicy, rows: Tensor, through: bool) -> tuple[Sequence[Tensor | None], Any]:
        # Where no gradient passes the product, stock keeps that alone, which is less than its two factors.
        through = through or any_trained(self.in_proj.parameters())
        if policy.level not in ("keep", "lean") or not through:
            policy.reach("mlp")
            return (), None
        low, kept = self.in_proj.prepare(rows), [rows.new_empty(rows.shape[0], size) for size in self.in_proj.outputs]
        product = self._product(self.in_proj, rows, low, kept)
        last = self.out_proj.prepare(product)
        return (low, last, product if policy.level == "keep" else None, *kept), (product, last)

    def finish(self, policy: CheckpointPolicy, rows: Tensor, started: Any, out: Tensor) -> None:
        if started is not None:
            self.out_proj.forward(started[0], started[1], (out,))
            return
        for first, tokens, part in _tiles(policy, rows, out):
            product = self._product(self.in_proj, tokens, self.in_proj.prepare(tokens, first), ())
            self.out_proj.forward(product, self.out_proj.prepare(product, first), (part,))

    def _product(self, in_proj: Projection, rows: Tensor, low: Tensor | None, kept: Sequence[Tensor]) -> Tensor:
        """What goes into `out_proj`. `kept`, unless it is empty, receives the results of `in_proj`."""
        raise NotImplementedError

    def _activation_backward(
        self, grad: Tensor, projected: Sequence[Tensor], grads: Sequence[Tensor], product: Tensor | None
    ) -> None:
        """Fill `grads`, and `product` if it is given. Each may be one of the inputs."""
        raise NotImplementedError

    def needs_rows(self, saved: Sequence[Any], sums: Gradients) -> bool:
        return not saved or sums.wants(*self.in_proj.parameters())

    def backward(
        self,
        policy: CheckpointPolicy,
        rows: Any,
        grad: Tensor,
        saved: Sequence[Any],
        sums: Gradients,
        out: Tensor | None,
    ) -> None:
        if saved:
            low, last, product, *kept = saved
            grads = [torch.empty_like(tensor) for tensor in kept]
            self._through(grad, kept, grads, last, product, sums)
            self.in_proj.backward(grads, rows, low, sums, out)
            return
        tiles = _tiles(policy, rows, grad, rows if out is None else out)
        sums.wide = len(tiles) > MOST_16_BIT_SUMMANDS
        for first, tokens, incoming, outgoing in tiles:
            low = self.in_proj.prepare(tokens, first)
            projected = self.in_proj.forward(tokens, low)  # which their gradients then replace
            self._through(incoming, projected, projected, None, None, sums, first)
            self.in_proj.backward(projected, tokens, low, sums, None if out is None else outgoing, first)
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
        """Go back through `out_proj` and the activation, and leave the gradients of `projected` in `grads`."""
        out_proj = self.out_proj
        inner, wanted = grad.new_empty(grad.shape[0], out_proj.inputs), sums.wants(*out_proj.parameters())
        rebuilt = inner if product is None and wanted else None
        if self._through_in_one(grad, projected, grads, rebuilt, sums, first):
            rebuilt = product if rebuilt is None and wanted else rebuilt
        else:
            out_proj.backward((grad,), product, last, sums, inner, first)
            self._activation_backward(inner, projected, grads, rebuilt)
        if rebuilt is not None:
            out_proj.backward((grad,), rebuilt, last, sums, None, first)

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
        in_proj, out_proj = self.in_proj, self.out_proj
        inner, projected = out_proj.inputs * precision.compute, sum(in_proj.outputs) * precision.compute
        # The gradients of the product and of its factors.
        temporaries = 0 if precision.kernels else _TEMPORARIES + _WIDENED * (precision.compute < 4)
        working = inner + projected + 4 * temporaries * out_proj.inputs
        return Part(
            kept=projected + in_proj.kept + out_proj.kept,
            rebuilt=inner,
            working=working,
            temporary=max(in_proj.temporary, out_proj.temporary),
            multiplied=in_proj.inputs * sum(in_proj.outputs),
            tiles="node",
        )


@dataclass
class GatedMlp(Mlp):
    """`down(activation(gate) * up)`, where `in_proj` gives gate and up, or one result whose halves they are."""

    activation: Activation
    gate_first: bool

    def _product(self, in_proj: Projection, rows: Tensor, low: Tensor | None, kept: Sequence[Tensor]) -> Tensor:
        if may_project(rows, self.out_proj.inputs) and (matrices := in_proj.matrices()):
            halves = self._gate_and_up(matrices.weights, 0), kept and self._gate_and_up(kept)
            more: Any = matrices.low_rank and [low, *self._gate_and_up(matrices.low_rank, 0)]
            if (product := projected_glu(rows, *halves, self.activation, more)) is not None:
                return product
        gate, up = self._gate_and_up(in_proj.forward(rows, low, kept))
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
        out_proj = self.out_proj
        if out_proj.random and self.activation != "silu":  # GELU leaves dropout no room in the instruction cache
            return False
        if not may_project(grad, out_proj.inputs, True) or not (back := out_proj.matrices_back(grad, sums, first)):
            return False
        projected, results = self._gate_and_up(projected), (*self._gate_and_up(grads), product)
        return carried_through_glu(grad, *back[:3], projected, results, self.activation, back.dropout)

    def _gate_and_up(self, parts: Sequence[Tensor], dim: int = -1) -> Sequence[Tensor]:
        return (parts if len(parts) == 2 else parts[0].chunk(2, dim))[:: 1 if self.gate_first else -1]

    def formula(self, alias: Alias, rows: Tensor) -> Tensor:
        gate, up = self._gate_and_up(self.in_proj.formula(alias, rows))
        return self.out_proj.formula(alias, glu_formula(self.activation, gate, up))[0]


class SquaredReluMlp(Mlp):
    """`down(relu(up)²)`."""

    def _product(self, in_proj: Projection, rows: Tensor, low: Tensor | None, kept: Sequence[Tensor]) -> Tensor:
        (up,) = in_proj.forward(rows, low, kept)
        return relu_squared_forward(up, torch.empty_like(up) if kept else up)

    def _activation_backward(
        self, grad: Tensor, projected: Sequence[Tensor], grads: Sequence[Tensor], product: Tensor | None
    ) -> None:
        relu_squared_backward(grad, projected[0], grads[0], product)

    def formula(self, alias: Alias, rows: Tensor) -> Tensor:
        return self.out_proj.formula(alias, self.in_proj.formula(alias, rows)[0].relu().square())[0]


def _tiles(policy: CheckpointPolicy, *matrices: Tensor) -> list[tuple[Any, ...]]:
    """The number of each tile's first row, and its part of each matrix."""
    count, step = len(matrices[0]), policy.tile_tokens
    if count <= step:
        return [(0, *matrices)]
    return list(zip(range(0, count, step), *(matrix.split(step) for matrix in matrices), strict=True))
