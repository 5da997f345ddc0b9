"""What comes before attention, as one autograd node: the norm, the projection, the norms of q and k, and RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients, Parameters
from liger_dist.blocks.halves import before_norm
from liger_dist.blocks.norm import Norm
from liger_dist.blocks.projection import Projection
from liger_dist.ops._dispatch import kernels, on_triton, without_autocast
from liger_dist.ops._first_order import refuse_second_order
from liger_dist.ops._layer import bare_apply
from liger_dist.ops._rope import RopeSettings, rope_formula, rotate_into
from liger_dist.recompute.scope import Scope


@dataclass
class Heads:
    """From the stream to q, k and v. Here they are (batch, length, heads, size)."""

    pre: Norm | None
    projection: Projection
    widths: Sequence[int]  # of q, k and v, which a joint projection gives side by side
    size: int
    norms: Sequence[Norm]  # of q and k, or none
    norms_per_head: bool  # or else over all heads at once
    rope: RopeSettings | None

    def parameters(self) -> Sequence[Tensor | None]:
        norms = (tensor for norm in (self.pre, *self.norms) if norm is not None for tensor in norm[:2])
        return (*norms, *self.projection.parameters())

    def split(self, results: Sequence[Tensor], shape: Sequence[int]) -> list[Tensor]:
        parts = results if len(results) == 3 else results[0].split(list(self.widths), -1)
        return [part.view(*shape, -1, self.size) for part in parts]

    def rotated(self, heads: Sequence[Tensor], cos: Any, sin: Any) -> Sequence[Tensor]:
        """q and k after their norms and RoPE."""
        if self._in_one_launch(heads[0], cos):
            weights, (eps, offset, _, _) = [norm.weight for norm in self.norms], self.norms[0].settings
            return kernels("norm_rope").run(heads, weights, cos, sin, eps, offset)[:2]
        if self.norms:
            heads = [
                norm.forward(self._rows(x), x.dtype)[0].view(x.shape) for x, norm in zip(heads, self.norms, strict=True)
            ]
        if self.rope is None:
            return [x.contiguous() for x in heads]
        return rotate_into(heads, [x.new_empty(x.shape) for x in heads], cos, sin, self.rope, False)

    def rotated_backward(
        self,
        grads: Sequence[Tensor],
        heads: Sequence[Tensor],
        cos: Any,
        sin: Any,
        sums: Gradients,
        outs: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """The gradients of q and k, perhaps in `outs`. `heads` are needed only with norms."""
        if self._in_one_launch(grads[0], cos):
            weights, (eps, offset, _, _) = [norm.weight for norm in self.norms], self.norms[0].settings
            grads, needs = [grad.contiguous() for grad in grads], [sums.wants(weight) for weight in weights]
            *grads, of_q, of_k = kernels("norm_rope").run(heads, weights, cos, sin, eps, offset, grads, needs)
            sums.add(weights[0], of_q)
            sums.add(weights[1], of_k)
            return grads
        if self.rope is not None:
            outs = outs if outs and not self.norms else [grad.new_empty(grad.shape) for grad in grads]
            grads = rotate_into(grads, outs, cos, sin, self.rope, True)
        if not self.norms:
            return grads
        triples = zip(self.norms, grads, heads, strict=True)
        return [norm.backward(self._rows(grad), self._rows(x), sums, True).view(x.shape) for norm, grad, x in triples]

    def _rows(self, x: Tensor) -> Tensor:
        return x if self.norms_per_head else x.flatten(2)

    def _in_one_launch(self, q: Tensor, cos: Any) -> bool:
        if not (self.norms and self.norms_per_head and self.rope and len(self.projection.outputs) == 3):
            return False
        (weight, _, settings, _), other = self.norms
        alike = settings == other.settings and not settings[2] and weight is not None and other.weight is not None
        return alike and not self.rope[0] and cos.shape[-1] == self.size <= 2048 and on_triton(q) and on_triton(cos)

    def formula(self, cos: Any, sin: Any, alias: Alias, x: Tensor) -> tuple[Tensor, ...]:
        rows = (x if self.pre is None else self.pre.formula(alias, x)).to(self.projection.dtype)
        *heads, v = self.split(self.projection.formula(alias, rows), x.shape[:2])
        if self.norms:
            heads = [
                norm.formula(alias, self._rows(y)).view(y.shape) for y, norm in zip(heads, self.norms, strict=True)
            ]
        if self.rope is not None:
            heads = list(rope_formula(heads[0], heads[1], cos, sin, self.rope, False))  # type: ignore[arg-type]
        return x, *(y.transpose(1, 2) for y in (*heads, v))


def before_attention(scope: Scope, heads: Heads, x: Tensor, cos: Tensor | None, sin: Tensor | None) -> Sequence[Tensor]:
    """x again, and q, k and v as (batch, heads, length, size). The residual's gradient comes back through that x."""
    heads.projection.begin(x.device)
    parameters = Parameters(heads.parameters())
    if heads.pre is not None:
        scope.reach("lean")
    return _apply(scope.level == "keep", heads, parameters, cos, sin, x, *parameters.trained)


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, keep: bool, heads: Heads, parameters: Parameters, cos: Any, sin: Any, x: Tensor, *_: Tensor
    ) -> Any:
        rows = _rows_of(heads, x)
        low = heads.projection.prepare(rows)
        q, k, v = heads.split(heads.projection.forward(rows, low), x.shape[:2])
        ctx.heads, ctx.parameters = heads, parameters
        ctx.save_for_backward(x, rows if keep else None, low, cos, sin, *((q, k) if heads.norms else ()))
        q, k = heads.rotated((q, k), cos, sin)
        # As a view of a joint result, v would keep q and k as they were.
        outputs = x.detach(), q.transpose(1, 2), k.transpose(1, 2), v.contiguous().transpose(1, 2)
        if not ctx.needs_input_grad[5]:
            ctx.mark_non_differentiable(outputs[0])
        return outputs

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        heads, need_x, (x, rows, low, cos, sin, *raw) = ctx.heads, ctx.needs_input_grad[5], ctx.saved_tensors
        if torch.is_grad_enabled():
            refuse_second_order(rows is None)
            return (None,) * 5 + (*ctx.parameters.by_formula(partial(heads.formula, cos, sin), (x,), incoming),)
        sums, projection, shape = ctx.parameters.gradients(), heads.projection, x.shape
        stream = x.reshape(-1, shape[-1])
        with without_autocast(x):
            q, k, v = (grad.transpose(1, 2) for grad in incoming[1:])
            joint = [v.new_empty(len(stream), sum(heads.widths))] if len(projection.outputs) == 1 else []
            outs = joint and heads.split(joint, shape[:2])
            grads = (*heads.rotated_backward((q, k), raw, cos, sin, sums, outs[:2]), v)
            for index in (index for index, part in enumerate(outs) if part is not grads[index]):
                outs[index].copy_(grads[index])
            rebuilt = rows is None and sums.wants(*projection.parameters())
            rows, out = _rows_of(heads, x) if rebuilt else rows, None
            if need_x or (heads.pre is not None and sums.wants(*heads.pre[:2])):
                out = (
                    rows
                    if rebuilt and heads.pre is not None
                    else stream.new_empty(stream.shape, dtype=projection.dtype)
                )
            projection.backward(joint or [grad.reshape(len(stream), -1) for grad in grads], rows, low, sums, out)
            del grads, joint, outs
            if out is not None:
                out = before_norm(heads.pre, out, stream, sums, need_x, incoming[0].reshape(stream.shape))
        return (None,) * 5 + (out.view(shape) if need_x and out is not None else None, *sums.all())


_apply = bare_apply(_Heads)


def _rows_of(heads: Heads, x: Tensor) -> Tensor:
    stream, dtype = x.reshape(-1, x.shape[-1]), heads.projection.dtype
    return stream.to(dtype) if heads.pre is None else heads.pre.forward(stream, dtype)[0]
