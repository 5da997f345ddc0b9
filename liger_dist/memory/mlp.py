"""A gated MLP that keeps less for backward: as one autograd node, or as checkpointed tiles of any form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from liger_dist.memory.repeat import native_linear
from liger_dist.memory.scope import Scope
from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._glu import Activation, glu_backward, glu_forward
from liger_dist.ops._head import MOST_16_BIT_SUMMANDS, add_product


@dataclass(frozen=True)
class _Form:
    activation: Activation
    gate_first: bool  # of a joint projection's halves
    dtype: torch.dtype
    tile_tokens: int

    def gate_and_up(self, projected: Sequence[Tensor]) -> Sequence[Tensor]:
        return projected if len(projected) == 2 else projected[0].chunk(2, -1)[:: 1 if self.gate_first else -1]

    def tiles(self, tokens: int) -> list[slice]:
        return [slice(start, start + self.tile_tokens) for start in range(0, max(tokens, 1), self.tile_tokens)]


def whole_mlp(
    scope: Scope, x: Tensor, inward: Sequence[Tensor], down: Tensor, activation: Activation, gate_first: bool
) -> Tensor:
    """`(activation(x @ gate.T) * (x @ up.T)) @ down.T`, where `inward` is `(gate, up)` or one joint weight.

    At `lean` it keeps x and the projections. Above, it keeps x alone and works in tiles.
    """
    kind, keep = x.device.type, scope.level == "lean"
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x.dtype
    rows = x.detach().reshape(-1, x.shape[-1])
    form = _Form(activation, gate_first, dtype, max(len(rows), 1) if keep else scope.tile_tokens)

    def project(tile: slice) -> list[Tensor]:
        tokens = rows[tile].to(dtype)
        return [torch.mm(tokens, weight.detach().to(dtype).T) for weight in inward]

    def compute(out: Tensor) -> None:
        out, weight = out.view(-1, out.shape[-1]), down.detach().to(dtype).T
        for tile in form.tiles(len(rows)):
            gate, up = form.gate_and_up(kept or project(tile))
            torch.mm(glu_forward(gate, up, activation, None if keep else gate), weight, out=out[tile])

    kept = project(slice(None)) if keep else []
    # The node saves before its output is computed. A checkpoint's repeat stops at the last save, and so skips the GEMMs.
    out = _Mlp.apply(form, kept, x, down, *inward)
    scope.fill(out, lambda out: compute(out.data))
    return out


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _Form, kept: list[Tensor], x: Tensor, down: Tensor, *inward: Tensor) -> Tensor:
        ctx.form, ctx.weights = form, len(inward)
        ctx.save_for_backward(x, down, *inward, *kept)
        return x.new_empty(*x.shape[:-1], down.shape[0], dtype=form.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        form, (x, *rest) = ctx.form, ctx.saved_tensors
        weights, kept = rest[: 1 + ctx.weights], rest[1 + ctx.weights :]
        down, *inward = (weight.to(form.dtype) for weight in weights)
        rows, grad = x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1])
        tiles, (need_x, *need_weights) = form.tiles(len(rows)), ctx.needs_input_grad[2:]
        grad_x = rows.new_empty(rows.shape) if need_x else None
        grad_down, *grad_inward = (
            weight.new_empty(
                weight.shape, dtype=math_dtype(weight) if len(tiles) > MOST_16_BIT_SUMMANDS else weight.dtype
            )
            if needed
            else None
            for weight, needed in zip(weights, need_weights, strict=True)
        )
        with torch.autocast(x.device.type, enabled=False):
            for tile in tiles:
                tokens, incoming, first = rows[tile].to(form.dtype), grad[tile], tile.start == 0
                projected = kept or [torch.mm(tokens, weight.T) for weight in inward]
                # Projections that were computed again are ours to overwrite. So is `inner`, which becomes the product.
                grads = [torch.empty_like(tensor) for tensor in kept] or projected
                inner, (grad_gate, grad_up) = torch.mm(incoming, down), form.gate_and_up(grads)
                outputs = {"grad_gate": grad_gate, "grad_up": grad_up, "product": None if grad_down is None else inner}
                glu_backward(inner, *form.gate_and_up(projected), form.activation, **outputs)  # type: ignore[call-arg]
                if grad_down is not None:
                    add_product(grad_down, incoming.T, inner, first)
                for position, (weight, total, each) in enumerate(zip(inward, grad_inward, grads, strict=True)):
                    if total is not None:
                        add_product(total, each.T, tokens, first)
                    if grad_x is not None:
                        add_product(grad_x[tile], each, weight, position == 0)
                del projected, grads, inner, outputs, grad_gate, grad_up, each  # before the next tile's are made
        return None, None, None if grad_x is None else grad_x.view(x.shape), grad_down, *grad_inward


def in_tiles(function: Callable[[Tensor], Tensor], x: Tensor, tile_tokens: int | None) -> Tensor:
    """`function(x)` for one that treats each token alone, with one checkpoint a tile, or one in all without a size."""
    run = partial(checkpoint, native_linear()(function), use_reentrant=False)
    rows = x.reshape(-1, x.shape[-1])
    if tile_tokens is None or len(rows) <= tile_tokens:
        return run(x)
    return torch.cat([run(tile) for tile in rows.split(tile_tokens)]).unflatten(0, x.shape[:-1])
