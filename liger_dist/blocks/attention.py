"""What comes before attention, as one autograd node: the norm, the projection, the norms of q and k, and RoPE."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients, Parameters, any_trained, distinct
from liger_dist.blocks.halves import before_norm
from liger_dist.blocks.norm import Norm
from liger_dist.blocks.projection import Projection
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.ops._dispatch import kernels, on_triton, without_autocast
from liger_dist.ops._layer import Node, bare_apply
from liger_dist.ops._rope import RopeSettings, rope_formula, rotate_into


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

    @cached_property
    def tensors(self) -> Sequence[Tensor]:
        """After the projection has begun."""
        return distinct(self.parameters())

    def rows(self, stream: Tensor) -> Tensor:
        dtype = self.projection.dtype
        return stream.to(dtype) if self.pre is None else self.pre.forward(stream, dtype)[0]

    def forward(self, x: Tensor, cos: Any, sin: Any) -> tuple[Any, ...]:
        """What backward needs: the rows, `low`, and q and k if they have norms. Then q, k and v, each contiguous."""
        shape, projection = x.shape, self.projection
        rows = self.rows(x.reshape(-1, shape[-1]))
        low = projection.prepare(rows)
        q, k, v = self.split(projection.forward(rows, low), shape)
        # As a view of a joint result, v would keep q and k as they were.
        return (rows, low, q, k) if self.norms else (rows, low), *self.rotated((q, k), cos, sin), v.contiguous()

    def split(self, results: Sequence[Tensor], shape: Sequence[int]) -> tuple[Tensor, ...]:
        q, k, v = results if len(results) == 3 else results[0].split(list(self.widths), -1)
        sizes = shape[0], shape[1], -1, self.size
        return q.view(sizes), k.view(sizes), v.view(sizes)

    def rotated(self, heads: Sequence[Tensor], cos: Any, sin: Any) -> Sequence[Tensor]:
        """q and k after their norms and RoPE."""
        if self._in_one_launch(heads[0], cos):
            weights, eps, offset = self._alike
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
            weights, eps, offset = self._alike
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

    @cached_property
    def _alike(self) -> Any:
        """The weights, eps and offset of two RMSNorms, of each head, that differ in nothing but their weights."""
        if not (self.norms and self.norms_per_head and len(self.projection.outputs) == 3 and self.size <= 2048):
            return None
        (weight, _, settings, _), other = self.norms
        alike = settings == other.settings and not settings[2] and weight is not None and other.weight is not None
        return ((weight, other.weight), *settings[:2]) if alike else None

    def _in_one_launch(self, q: Tensor, cos: Any) -> bool:
        halves = self._alike is not None and self.rope is not None and not self.rope[0]
        return halves and cos.shape[-1] == self.size and on_triton(q) and on_triton(cos)

    def formula(self, cos: Any, sin: Any, alias: Alias, x: Tensor) -> tuple[Tensor, ...]:
        rows = (x if self.pre is None else self.pre.formula(alias, x)).to(self.projection.dtype)
        *heads, v = self.split(self.projection.formula(alias, rows), x.shape)
        if self.norms:
            heads = [
                norm.formula(alias, self._rows(y)).view(y.shape) for y, norm in zip(heads, self.norms, strict=True)
            ]
        if self.rope is not None:
            heads = list(rope_formula(heads[0], heads[1], cos, sin, self.rope, False))  # type: ignore[arg-type]
        return x, *(y.transpose(1, 2) for y in (*heads, v))


def before_attention(
    policy: CheckpointPolicy, heads: Heads, x: Tensor, cos: Tensor | None, sin: Tensor | None
) -> Sequence[Tensor]:
    """x again, and q, k and v as (batch, heads, length, size). The residual's gradient comes back through that x."""
    heads.projection.begin(x.device, x.requires_grad or any_trained((heads.pre or ())[:2]))
    parameters = Parameters(heads.tensors)
    if heads.pre is not None:
        policy.reach("lean")
    again = _Again(heads, cos, sin) if policy.rebuilds else None
    keep = again is None and policy.level == "keep"
    outputs = _apply(keep, again, heads, parameters, cos, sin, x, *parameters.trained)
    for index, output in enumerate(outputs[1:] if again else ()):
        policy.rebuildable(output.transpose(1, 2), partial(again.result, index), x)  # type: ignore[union-attr]
    return outputs


class _Again:
    """One more run of the heads serves attention's backward, which takes q, k and v, and then the node's own."""

    def __init__(self, heads: Heads, cos: Any, sin: Any) -> None:
        self._heads, self._tables, self._made = heads, (cos, sin), dict[int, Any]()

    def result(self, index: int, x: Tensor) -> Any:
        """q, k, v, or at 3 what the node would have saved. It is let go of at once."""
        if index not in self._made:
            with without_autocast(x):
                (_, *saved), *results = self._heads.forward(x, *self._tables)
            self._made = dict(enumerate((*results, (None, *saved))))
        found = self._made.pop(index)
        if index == 3:
            self._made.clear()
        return found


class _Heads(Node):
    """`keep` says whether it keeps the norm's result. With `again` it keeps its inputs alone."""

    @staticmethod
    def forward(
        ctx: Any,
        keep: bool,
        again: Any,
        heads: Heads,
        parameters: Parameters,
        cos: Any,
        sin: Any,
        x: Tensor,
        *_: Tensor,
    ) -> Any:
        saved, q, k, v = heads.forward(x, cos, sin)
        ctx.state = again, heads, parameters
        kept = saved if keep else (None, *saved[1:])
        ctx.save_for_backward(x, cos, sin, *(() if again else kept))
        same = x.detach()
        if not ctx.needs_input_grad[6]:
            ctx.mark_non_differentiable(same)
        return same, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        need_x, (x, cos, sin, *saved) = ctx.needs_input_grad[6], ctx.saved_tensors
        again, heads, parameters = ctx.state
        if torch.is_grad_enabled():
            return (None,) * 6 + (*parameters.by_formula(partial(heads.formula, cos, sin), (x,), incoming),)
        sums, projection, shape = parameters.gradients(ctx), heads.projection, x.shape
        rows, low, *raw = saved or again.result(3, x)
        stream, count = x.reshape(-1, shape[-1]), shape[0] * shape[1]
        with without_autocast(x):
            q, k, v = (grad.transpose(1, 2) for grad in incoming[1:])
            joint = [v.new_empty(count, sum(heads.widths))] if len(projection.outputs) == 1 else []
            outs = joint and heads.split(joint, shape)
            grads = (*heads.rotated_backward((q, k), raw, cos, sin, sums, outs[:2]), v)
            for index, part in enumerate(outs):
                if part is not grads[index]:
                    part.copy_(grads[index])
            rebuilt = rows is None and sums.wants(*projection.parameters())
            rows, out = heads.rows(stream) if rebuilt else rows, None
            if need_x or (heads.pre is not None and sums.wants(*heads.pre[:2])):
                spare = rebuilt and heads.pre is not None
                out = rows if spare else stream.new_empty(stream.shape, dtype=projection.dtype)
            projection.backward(joint or [grad.reshape(count, -1) for grad in grads], rows, low, sums, out)
            del grads, joint, outs, raw
            if out is not None:
                out = before_norm(heads.pre, out, stream, sums, need_x, incoming[0].reshape(count, -1))
        return (None,) * 6 + (out.view(shape) if need_x and out is not None else None, *sums.all())


_apply = bare_apply(_Heads)
