"""Gated activations with multipliers, and a whole SwiGLU MLP that keeps only its input."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import autocast_dtype, kernels, math_dtype, without_autocast
from liger_dist.ops._donation import aliases, donated, with_those_of_aliases
from liger_dist.ops._glu import Activation, check_gate, glu_formula, may_project, new_like, projected_glu
from liger_dist.ops._layer import Node, differentiate, evaluate, fusable

Scales = tuple[float, float]  # of the gate, and of the product


def scaled_glu(
    gate: Tensor,
    up: Tensor | None,
    scales: Scales = (1.0, 1.0),
    activation: Activation = "silu",
    owns_grad: bool = False,
) -> Tensor:
    """`activation(scales[0] * gate) * up * scales[1]`, in fp32 and rounded once. Without `up`, of the halves of `gate`.

    With `owns_grad` the caller vouches that nothing else sees the result's gradient, and backward may overwrite it.
    """
    check_gate(gate, up)
    if fusable(gate, up) and (up is None or gate.dtype == up.dtype):
        return _ScaledGlu.apply(activation, scales, owns_grad, *(it for it in (gate, up) if it is not None))[0]
    return evaluate(partial(_product, activation, scales), gate, up)


def _product(activation: Activation, scales: Scales, gate: Tensor, up: Tensor | None = None) -> Tensor:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    product = glu_formula(activation, gate.to(math_dtype(gate)) * scales[0], up) * scales[1]
    return product.to(torch.promote_types(gate.dtype, up.dtype))


def _gate_and_up(parts: Sequence[Any]) -> Sequence[Any]:
    return parts if len(parts) == 2 else parts[0].chunk(2, -1)


class _ScaledGlu(Node):
    @staticmethod
    def forward(ctx: Context, activation: Activation, scales: Scales, owns_grad: bool, *inputs: Tensor) -> Any:
        ctx.form, ctx.owns_grad = (activation, scales), owns_grad
        own = aliases(ctx, *inputs)
        gate, up = _gate_and_up(inputs)
        ctx.save_for_backward(*own)
        kernels("glu").forward(gate, up, out := new_like(gate), activation, scales)
        return out, *own

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, *of_aliases: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        if grad is None:
            return None, None, None, *of_aliases
        if torch.is_grad_enabled():
            grads = differentiate(partial(_product, *ctx.form), inputs, needs, grad)
        else:
            grads = [donated(ctx, it) if need else None for it, need in zip(inputs, needs, strict=True)]
            if grads[0] is None and needs[0] and ctx.owns_grad and len(inputs) == 2 and grad.is_contiguous():
                grads[0] = grad
            grads = [
                new_like(x) if need and it is None else it for x, need, it in zip(inputs, needs, grads, strict=True)
            ]
            kernels("glu").backward(grad, *_gate_and_up(inputs), *_gate_and_up(grads), None, *ctx.form)
        return None, None, None, *with_those_of_aliases(grads, of_aliases)


def swiglu_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, scales: Scales = (1.0, 1.0)) -> Tensor:
    """`scaled_glu(x @ gate.T, x @ up.T) @ down.T`. Backward computes the first two products again."""
    if gate.ndim != 2 or not gate.shape == up.shape == (down.shape[-1], x.shape[-1]):
        found = [tuple(it.shape) for it in (gate, up, down)]
        raise ValueError(f"for x {tuple(x.shape)} the weights must be two (inner, width) and one (any, inner): {found}")
    inputs = [x, gate, up, down]
    if (dtype := autocast_dtype(x)) is not None and x.dtype != torch.float64:
        inputs = [it.to(dtype) for it in inputs]
    with without_autocast(x):
        return (
            _Mlp.apply(*inputs, scales) if fusable(*inputs) and x.numel() else evaluate(partial(_mlp, scales), *inputs)
        )


def _mlp(scales: Scales, x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(_product("silu", scales, F.linear(x, gate), F.linear(x, up)), down)


class _Mlp(Node):
    @staticmethod
    def forward(ctx: Context, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, scales: Scales) -> Tensor:
        ctx.save_for_backward(x, gate, up, down)
        ctx.scales, rows, product = scales, x.reshape(-1, x.shape[-1]), None
        if scales == (1, 1) and may_project(rows, len(gate)):
            product = projected_glu(rows, (gate, up), (), "silu")
        if product is None:
            product = rows @ gate.T
            kernels("glu").forward(product, rows @ up.T, product, "silu", scales)
        out = x.new_empty(*x.shape[:-1], len(down))
        torch.mm(product, down.T, out=out.view(-1, len(down)))
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, down = inputs = ctx.saved_tensors
        needs = ctx.needs_input_grad[:4]
        with without_autocast(x):
            if torch.is_grad_enabled():
                return *differentiate(partial(_mlp, ctx.scales), inputs, needs, grad), None
            rows, grad = x.reshape(-1, x.shape[-1]), grad.reshape(-1, len(down))
            # The first two are then replaced by their gradients, and the third by the product.
            by_gate, by_up, inner = rows @ gate.T, rows @ up.T, grad @ down
            kernels("glu").backward(inner, by_gate, by_up, by_gate, by_up, inner, "silu", ctx.scales)
            grad_down = grad.T @ inner if needs[3] else None
            del inner
            grad_x = (by_gate @ gate).addmm_(by_up, up).view(x.shape) if needs[0] else None
            grad_gate = by_gate.T @ rows if needs[1] else None
            del by_gate
            return grad_x, grad_gate, by_up.T @ rows if needs[2] else None, grad_down, None
