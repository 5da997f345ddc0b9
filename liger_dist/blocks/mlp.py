"""A gated MLP that keeps less for backward: as one autograd node, or as checkpointed tiles of any form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._first_order import first_order
from liger_dist.ops._glu import Activation, glu_backward, glu_forward, projected_glu
from liger_dist.ops._head import MOST_16_BIT_SUMMANDS, add_product
from liger_dist.ops._layer import Node
from liger_dist.ops._linear import native_linear
from liger_dist.recompute.scope import Scope


@dataclass(frozen=True)
class Mlp:
    """`(activation(x @ gate.T) * (x @ up.T)) @ down.T` on rows of tokens, outside autograd.

    `weights` are gate, up and down, or one joint weight and down. Without `tile_tokens` the projections are kept for
    backward. With it they are computed a tile at a time, and again in backward.
    """

    activation: Activation
    gate_first: bool  # of a joint projection's halves
    dtype: torch.dtype
    tile_tokens: int | None

    @classmethod
    def at(cls, scope: Scope, activation: Activation, gate_first: bool, dtype: torch.dtype) -> "Mlp":
        return cls(activation, gate_first, dtype, None if scope.level == "lean" else scope.tile_tokens)

    def kept(self, rows: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
        """Buffers for the projections that are kept. `forward` fills them."""
        return [] if self.tile_tokens else [rows.new_empty(len(rows), len(w), dtype=self.dtype) for w in weights[:-1]]

    def forward(self, rows: Tensor, kept: Sequence[Tensor], weights: Sequence[Tensor], out: Tensor) -> Tensor:
        weights, kept = [self._cast(weight) for weight in weights], [tensor.data for tensor in kept]
        for tokens, part in zip(self._tiles(rows), self._tiles(out), strict=True):
            torch.mm(self._product(self._cast(tokens), kept, weights), weights[-1].T, out=part)
        return out

    def _product(self, tokens: Tensor, kept: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        halves = self._gate_and_up(weights[:-1], 0), kept and self._gate_and_up(kept)
        if (product := projected_glu(tokens, *halves, self.activation)) is not None:
            return product
        projected = self._project(tokens, weights, kept)
        gate, up = halves[1] or self._gate_and_up(projected)
        return glu_forward(gate, up, self.activation, None if kept else gate)

    def backward(
        self,
        rows: Tensor,
        grad: Tensor,
        kept: Sequence[Tensor],
        weights: Sequence[Tensor],
        needs: Sequence[bool],
        grad_rows: Tensor | None,
    ) -> list[Tensor | None]:
        """The gradients of the weights that `needs` names. The rows' goes to `grad_rows`, which may be `rows`."""
        tiles = [self._tiles(tensor) for tensor in (rows, grad, rows if grad_rows is None else grad_rows)]
        wide = len(tiles[0]) > MOST_16_BIT_SUMMANDS
        totals = [
            weight.new_empty(weight.shape, dtype=math_dtype(weight) if wide else weight.dtype) if needed else None
            for weight, needed in zip(weights, needs, strict=True)
        ]
        weights = [self._cast(weight) for weight in weights]
        for index, (tokens, incoming, outgoing) in enumerate(zip(*tiles, strict=True)):
            grads = self._tile_backward(self._cast(tokens), incoming, kept, weights, totals, index == 0)
            for position, weight in enumerate(weights[:-1] if grad_rows is not None else ()):
                add_product(outgoing, grads[position], weight, position == 0)
            del grads
        return totals

    def _tile_backward(
        self,
        tokens: Tensor,
        incoming: Tensor,
        kept: Sequence[Tensor],
        weights: Sequence[Tensor],
        totals: Sequence[Tensor | None],
        first: bool,
    ) -> Sequence[Tensor]:
        """Add a tile to `totals`, and return the gradients of its projections."""
        projected = kept or self._project(tokens, weights)
        # Projections that were computed again are ours to overwrite.
        grads = [torch.empty_like(tensor) for tensor in kept] or projected
        inner = torch.mm(incoming, weights[-1])  # which the product then replaces
        (gate, up), (grad_gate, grad_up) = self._gate_and_up(projected), self._gate_and_up(grads)
        product = None if totals[-1] is None else inner
        glu_backward(inner, gate, up, self.activation, grad_gate=grad_gate, grad_up=grad_up, product=product)
        factors = [*((grad, tokens) for grad in grads), (incoming, inner)]
        for total, (output_grad, source) in zip(totals, factors, strict=True):
            if total is not None:
                add_product(total, output_grad.T, source, first)
        return grads

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.dtype == self.dtype else tensor.to(self.dtype)

    def _tiles(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.split(self.tile_tokens) if self.tile_tokens and len(rows) > self.tile_tokens else (rows,)

    @staticmethod
    def _project(tokens: Tensor, weights: Sequence[Tensor], outs: Sequence[Tensor] = ()) -> list[Tensor]:
        return [torch.mm(tokens, weight.T, out=out) for weight, out in zip_longest(weights[:-1], outs)]

    def _gate_and_up(self, parts: Sequence[Tensor], dim: int = -1) -> Sequence[Tensor]:
        return parts if len(parts) == 2 else parts[0].chunk(2, dim)[:: 1 if self.gate_first else -1]


def whole_mlp(scope: Scope, x: Tensor, weights: Sequence[Tensor], activation: Activation, gate_first: bool) -> Tensor:
    """`Mlp` as one autograd node, at the scope's level."""
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    mlp = Mlp.at(scope, activation, gate_first, dtype)
    with torch.no_grad():
        rows = x.reshape(-1, x.shape[-1])
        kept = mlp.kept(rows, weights)
    return scope.node(
        lambda: _Mlp.apply(mlp, kept, x, *weights),
        lambda out: mlp.forward(rows, kept, weights, out.view(len(rows), out.shape[-1])),
    )


class _Mlp(Node):
    @staticmethod
    def forward(ctx: Any, mlp: Mlp, kept: list[Tensor], x: Tensor, *weights: Tensor) -> Tensor:
        ctx.mlp, ctx.weights = mlp, len(weights)
        ctx.save_for_backward(x, *weights, *kept)
        return x.new_empty(*x.shape[:-1], weights[-1].shape[0], dtype=mlp.dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        need_x, *needs = ctx.needs_input_grad[2:]
        rows, grad = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        grad_rows = rows.new_empty(rows.shape) if need_x else None
        with torch.autocast(x.device.type, enabled=False):
            totals = ctx.mlp.backward(rows, grad, saved[ctx.weights :], saved[: ctx.weights], needs, grad_rows)
        return None, None, None if grad_rows is None else grad_rows.view(x.shape), *totals


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor, tile_tokens: int | None) -> Tensor:
    """`function(x)` for one that treats each token alone, with one checkpoint a tile, or one in all without a size."""
    run = partial(checkpoint, native_linear()(function), use_reentrant=False)
    rows = x.reshape(-1, x.shape[-1])
    if tile_tokens is None or len(rows) <= tile_tokens:
        return run(x)
    return torch.cat([run(tile) for tile in rows.split(tile_tokens)]).unflatten(0, x.shape[:-1])
