"""A pre-norm decoder layer as two autograd nodes, one on each side of its attention.

They keep what `lean` keeps. The residual's gradient passes through both, so each norm's backward adds it in its own
pass, and the three projections sum their gradients inside their GEMMs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.mlp import Mlp
from liger_dist.ops._first_order import first_order
from liger_dist.ops._heads import HeadSettings, turned_heads, turned_heads_backward
from liger_dist.ops._layer import Node
from liger_dist.ops._norm import NormSettings, norm_backward, norm_forward
from liger_dist.recompute.scope import Scope


@dataclass(frozen=True)
class Form:
    first_norm: NormSettings
    last_norm: NormSettings
    head_size: int
    heads: HeadSettings


def before_attention(
    form: Form, x: Tensor, cos: Tensor, sin: Tensor, norm: Tensor, linears: Sequence[Any], head_norms: Sequence[Any]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """x again, and q, k and v as (batch, heads, length, size). `linears` is their weights and biases in turn."""
    return _Before.apply(form, x, cos, sin, norm, *linears, *head_norms)


def after_attention(
    scope: Scope,
    form: Form,
    mlp: Mlp,
    x: Tensor,
    attended: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Tensor,
    mlp_weights: Sequence[Tensor],
) -> Tensor:
    """`h + mlp(norm(h))` for `h = x + linear(attended)`. attended: (batch, length, heads, size)."""
    with torch.no_grad():
        rows = x.reshape(-1, x.shape[-1])
        normed, h = norm_forward(_linear(attended.reshape(len(rows), -1), weight, bias), norm, rows, form.last_norm)
        kept = mlp.kept(normed, mlp_weights)
    return scope.node(
        lambda: _After.apply(form, mlp, [h, *kept], x, attended, weight, bias, norm, *mlp_weights),
        lambda out: mlp.forward(normed, kept, mlp_weights, out.view(h.shape)).add_(h),
    )


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(rows, weight.T) if bias is None else torch.addmm(bias, rows, weight.T)


def _linear_gradients(grad: Tensor, rows: Tensor | None, needs: Sequence[bool]) -> tuple[Tensor | None, Tensor | None]:
    return torch.mm(grad.T, rows) if needs[0] and rows is not None else None, grad.sum(0) if needs[1] else None


class _Before(Node):
    @staticmethod
    def forward(ctx: Any, form: Form, x: Tensor, cos: Tensor, sin: Tensor, norm: Tensor, *rest: Any) -> Any:
        batch, length, width = x.shape
        normed, _ = norm_forward(x.reshape(-1, width), norm, None, form.first_norm)
        q, k, v = (_linear(normed, *rest[i : i + 2]).view(batch, length, -1, form.head_size) for i in (0, 2, 4))
        ctx.form = form
        ctx.save_for_backward(x, cos, sin, norm, *rest[:6:2], *rest[6:], *((q, k) if rest[6:] else ()))
        turned = turned_heads(form.heads, (q, k), rest[6:], cos, sin)
        outputs = x.detach(), turned[0].transpose(1, 2), turned[1].transpose(1, 2), v.transpose(1, 2)
        if not ctx.needs_input_grad[1]:
            ctx.mark_non_differentiable(outputs[0])
        return outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_x: Tensor, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        form, (x, cos, sin, norm, *saved) = ctx.form, ctx.saved_tensors
        _, need_x, _, _, need_norm, *needs = ctx.needs_input_grad
        rows, (batch, length, _) = x.reshape(-1, x.shape[-1]), x.shape
        q, k, v = (grad.transpose(1, 2) for grad in incoming)
        of_heads = turned_heads_backward(form.heads, (q, k), saved[5:], saved[3:5], cos, sin, needs[6:])
        grads = [grad.reshape(batch * length, -1) for grad in (*of_heads[:2], v)]

        normed = norm_forward(rows, norm, None, form.first_norm)[0] if any(needs[:6:2]) else None
        of_linears = [g for i in range(3) for g in _linear_gradients(grads[i], normed, needs[2 * i : 2 * i + 2])]
        of_x = of_norm = None
        if need_x or need_norm:
            total = torch.mm(grads[0], saved[0], out=normed).addmm_(grads[1], saved[1]).addmm_(grads[2], saved[2])
            residual = grad_x.reshape(rows.shape) if need_x else None
            of_x, of_norm = norm_backward(total, residual, rows, norm, need_x, need_norm, form.first_norm)
        return None, None if of_x is None else of_x.view(x.shape), None, None, of_norm, *of_linears, *of_heads[2:]


class _After(Node):
    @staticmethod
    def forward(ctx: Any, form: Form, mlp: Mlp, computed: list[Tensor], x: Tensor, *rest: Any) -> Tensor:
        attended, weight, _, norm, *mlp_weights = rest
        ctx.form, ctx.mlp, ctx.weights = form, mlp, len(mlp_weights)
        ctx.save_for_backward(attended, weight, norm, *mlp_weights, *computed)
        return x.new_empty(x.shape)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        attended, weight, norm, *saved = ctx.saved_tensors
        mlp_weights, (h, *kept) = saved[: ctx.weights], saved[ctx.weights :]
        need_x, need_attended, need_weight, need_bias, need_norm, *needs = ctx.needs_input_grad[3:]
        need_h, settings = need_x or need_attended or need_weight or need_bias, ctx.form.last_norm
        rows = grad.reshape(h.shape)
        normed, _ = norm_forward(h, norm, None, settings)
        # `normed` is ours, so its gradient takes its place.
        of_mlp = ctx.mlp.backward(normed, rows, kept, mlp_weights, needs, normed if need_h or need_norm else None)
        of_h = of_norm = of_attended = of_weight = of_bias = None
        if need_h or need_norm:
            of_h, of_norm = norm_backward(normed, rows if need_h else None, h, norm, need_h, need_norm, settings)
        del normed
        if of_h is not None:
            of_weight, of_bias = _linear_gradients(of_h, attended.reshape(len(h), -1), (need_weight, need_bias))
            of_attended = torch.mm(of_h, weight).view(attended.shape) if need_attended else None
        of_x = of_h.view(grad.shape) if need_x and of_h is not None else None
        return None, None, None, of_x, of_attended, of_weight, of_bias, of_norm, *of_mlp
