"""What comes before attention, as one autograd node: the norm, the projection, the norms of q and k, and RoPE."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.layers.attention.form import AttentionForm
from liger_dist.layers.linear.projection import Projection
from liger_dist.layers.norm import Norm, norm_of
from liger_dist.layers.sublayers import before_norm
from liger_dist.layers.weights import BackwardRun, NodeWeights, Planning, Run, WeightList
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.ops._dispatch import kernels, on_triton, without_autocast
from liger_dist.ops._layer import bare_apply
from liger_dist.ops._node import Node
from liger_dist.ops._rope import RopeSettings, rope_formula, rotate_into
from liger_dist.ops._sink import set_gradient_order
from liger_dist.report import Declined

RopeTable = Any  # RoPE's cos or sin, or None without RoPE


class QkvProjection:
    """From the stream to q, k and v. Here they are (batch, length, heads, size)."""

    rope: RopeSettings | None = None
    # Whether its results are (tokens, heads, size), as our own attention takes them. That spares autograd seven views.
    by_token = False

    def __init__(self, form: AttentionForm, pre: Norm | None, projection: Projection, planning: Planning) -> None:
        """Raises `Declined` unless calling each part does just what the node does."""
        cuts, total, self.size = form.cuts, projection.outputs[0], form.size
        # Of q, k and v, which a joint projection gives side by side.
        self.widths = [cuts[0], cuts[1] - cuts[0], total - cuts[1]] if cuts else list(projection.outputs)
        if cuts[2:] not in ((), (total,)) or any(width <= 0 or width % form.size for width in self.widths):
            raise Declined("its projections are not cut into whole heads")
        self.pre, self.projection, self.norms_per_head = pre, projection, form.norms_per_head
        sizes = [form.size] * 2 if form.norms_per_head else self.widths
        self.norms = norms = [norm_of(it, planning, size) for it, size in zip(form.norms, sizes, strict=False)]
        slots = dict(zip((*form.in_proj, *form.norms), (*projection.orders, *(it.slots for it in norms)), strict=True))
        order = [*(slot for module in reversed(form.order) for slot in slots[module]), *(pre.slots if pre else ())]
        self.weights = NodeWeights([*filter(None, [pre]), projection, *norms], order)
        # Two RMSNorms, of each head, that differ in nothing but their weights can run in RoPE's kernel.
        self._norms_are_alike = (
            bool(norms and form.norms_per_head and not cuts and form.size <= 2048)
            and norms[0].settings == norms[1].settings
            and not norms[0].settings[2]
            and all(planning.slots.is_tensor[norm.weight] for norm in norms)
        )

    def apply(
        self, weights: WeightList, policy: CheckpointPolicy, x: Tensor, cos: RopeTable, sin: RopeTable
    ) -> Sequence[Tensor]:
        """x again, through which the residual's gradient returns, and q, k and v as `for_attention` gives them."""
        run = Run(self.weights, weights, x)
        if self.pre is not None:
            policy.reach("lean")
        again = _Again(self, run, cos, sin) if policy.rebuilds else None
        arguments = again is None and policy.level == "keep", again, self, run, cos, sin, x, *run.inputs
        if policy.stops_early:
            with policy.no_attention():
                outputs = _apply(*arguments)
        else:
            outputs = _apply(*arguments)
        for index, output in enumerate(outputs[1:] if again else ()):
            dense = output if self.by_token else output.transpose(1, 2)
            policy.rebuildable(dense, partial(again.result, index), x)  # type: ignore[union-attr]
        if self.weights.keeps_order:
            set_gradient_order(run.in_order, outputs[1])
        return outputs

    def for_attention(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As (batch, heads, length, size), unless they go `by_token`."""
        if self.by_token:
            return q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def from_attention(self, shape: Sequence[int], q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The reverse, for a stream of this shape."""
        if self.by_token:
            sizes = shape[0], shape[1], -1, self.size
            return q.view(sizes), k.view(sizes), v.view(sizes)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def rows(self, run: Run, stream: Tensor, casts: bool = False) -> Tensor:
        dtype = self.projection.dtype
        return stream.to(dtype) if self.pre is None else self.pre.forward(run, stream, dtype, None, casts)[0]

    def forward(self, run: Run, x: Tensor, cos: RopeTable, sin: RopeTable) -> tuple[Any, ...]:
        """What backward needs: the rows, `lora`, and q and k if they have norms. Then q, k and v, each contiguous."""
        shape, projection = x.shape, self.projection
        rows = self.rows(run, x.reshape(-1, shape[-1]), shape[0] * shape[1] >= projection.casts_from)
        lora = projection.prepare(run, rows)
        q, k, v = self.split(projection.forward(run, rows, lora), shape)
        # As a view of a joint result, v would keep q and k as they were.
        return (rows, lora, q, k) if self.norms else (rows, lora), *self.rotated(run, (q, k), cos, sin), v.contiguous()

    def split(self, results: Sequence[Tensor], shape: Sequence[int]) -> tuple[Tensor, ...]:
        q, k, v = results if len(results) == 3 else results[0].split(self.widths, -1)
        sizes = shape[0], shape[1], -1, self.size
        return q.view(sizes), k.view(sizes), v.view(sizes)

    def rotated(self, run: Run, heads: Sequence[Tensor], cos: RopeTable, sin: RopeTable) -> Sequence[Tensor]:
        """q and k after their norms and RoPE."""
        if self._norms_are_alike and self._in_one_launch(heads[0], cos):
            weights = run.weights[self.norms[0].weight], run.weights[self.norms[1].weight]
            return kernels("norm_rope").run(heads, weights, cos, sin, *self.norms[0].settings[:2])[:2]
        if self.norms:
            pairs = zip(heads, self.norms, strict=True)
            heads = [norm.forward(run, self._rows(x), x.dtype)[0].view(x.shape) for x, norm in pairs]
        if self.rope is None:
            return [*map(Tensor.contiguous, heads)]
        q, k = heads
        outs = q.new_empty(q.shape), k.new_empty(k.shape)
        return rotate_into(heads, outs, cos, sin, self.rope, False, are_plain=True)

    def rotated_backward(
        self,
        run: BackwardRun,
        grads: Sequence[Tensor],
        heads: Sequence[Tensor],
        cos: RopeTable,
        sin: RopeTable,
        outs: Sequence[Tensor] = (),
        cast: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        """The gradients of q and k, perhaps in `outs`. `heads` are needed only with norms."""
        if self._norms_are_alike and self._in_one_launch(grads[0], cos):
            weights = [run.weights[it.weight] for it in self.norms]
            needs = [run.trained[it.weight] for it in self.norms]
            grads, settings = [grad.contiguous() for grad in grads], self.norms[0].settings[:2]
            *grads, of_q, of_k = kernels("norm_rope").run(heads, weights, cos, sin, *settings, grads, needs)
            run.sink.add(weights[0], of_q)
            run.sink.add(weights[1], of_k)
            return grads
        if self.rope is not None:
            outs = outs if outs and not self.norms else [grad.new_empty(grad.shape) for grad in grads]
            grads = rotate_into(grads, outs, cos, sin, self.rope, True, cast)
        if not self.norms:
            return grads
        triples = zip(self.norms, grads, heads, strict=True)
        return [norm.backward(run, self._rows(grad), self._rows(x), True).view(x.shape) for norm, grad, x in triples]

    def _rows(self, x: Tensor) -> Tensor:
        return x if self.norms_per_head else x.flatten(2)

    def _in_one_launch(self, q: Tensor, cos: RopeTable) -> bool:
        halves = self.rope is not None and not self.rope[0]
        return halves and cos.shape[-1] == self.size and on_triton(q) and on_triton(cos)

    def formula(self, cos: RopeTable, sin: RopeTable, run: Run, x: Tensor) -> tuple[Tensor, ...]:
        rows = (x if self.pre is None else self.pre.formula(run, x)).to(self.projection.dtype)
        *heads, v = self.split(self.projection.formula(run, rows), x.shape)
        if self.norms:
            heads = [norm.formula(run, self._rows(y)).view(y.shape) for y, norm in zip(heads, self.norms, strict=True)]
        if self.rope is not None:
            heads = list(rope_formula(heads[0], heads[1], cos, sin, self.rope, False))  # type: ignore[arg-type]
        return x, *self.for_attention(heads[0], heads[1], v)


class _Again:
    """One more run of the projection serves attention's backward, which takes q, k and v, and then the node's own."""

    def __init__(self, qkv: QkvProjection, run: Run, cos: RopeTable, sin: RopeTable) -> None:
        self._forward, self._made = partial(qkv.forward, run, cos=cos, sin=sin), dict[int, Any]()

    def result(self, index: int, x: Tensor) -> Any:
        """q, k, v, or at 3 what the node would have saved. It is let go of at once."""
        if index not in self._made:
            with without_autocast(x):
                (_, *saved), *results = self._forward(x)
            self._made = dict(enumerate((*results, (None, *saved))))
        found = self._made.pop(index)
        if index == 3:
            self._made.clear()
        return found


class _Qkv(Node):
    """`keep` says whether it keeps the norm's result. With `again` it keeps its inputs alone."""

    @staticmethod
    def forward(
        ctx: Context,
        keep: bool,
        again: _Again | None,
        qkv: QkvProjection,
        run: Run,
        cos: RopeTable,
        sin: RopeTable,
        *rest: Tensor,
    ) -> tuple[Tensor, ...]:
        saved, q, k, v = qkv.forward(run, x := rest[0], cos, sin)
        ctx.state = again, qkv, run
        rows = None if not keep else saved[0] if qkv.pre is None else qkv.projection.for_backward(run, saved[0])
        kept = rows, *saved[1:]
        ctx.save_for_backward(x, cos, sin, *(() if again else kept))
        same = x.detach()
        if not ctx.needs_input_grad[6]:
            ctx.mark_non_differentiable(same)
        return same, *qkv.for_attention(q, k, v)

    @staticmethod
    def backward(ctx: Context, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        needs_input_grad, (x, cos, sin, *saved) = ctx.needs_input_grad[6], ctx.saved_tensors
        again, qkv, forward = ctx.state
        if torch.is_grad_enabled():
            return (None,) * 6 + (*forward.by_formula(partial(qkv.formula, cos, sin), (x,), incoming),)
        run, projection, shape = BackwardRun(forward, ctx), qkv.projection, x.shape
        rows, lora, *raw = saved or again.result(3, x)
        stream, count = x.reshape(-1, shape[-1]), shape[0] * shape[1]
        with without_autocast(x):
            q, k, v = qkv.from_attention(shape, *incoming[1:])
            joint = [v.new_empty(count, sum(qkv.widths))] if len(projection.outputs) == 1 else []
            outs, cast = joint and qkv.split(joint, shape), []
            if count >= projection.casts_from and qkv.rope is not None and not (joint or qkv.norms):
                cast = [*(v.new_empty(count, width) for width in qkv.widths[:2]), v.reshape(count, -1).contiguous()]
                *_, v = outs = qkv.split(cast, shape)
            grads = (*qkv.rotated_backward(run, (q, k), raw, cos, sin, outs[:2], cast), v)
            for index, part in enumerate(outs):
                if part is not grads[index]:
                    part.copy_(grads[index])
            rebuilt = rows is None and run.trains(projection.slots)
            rows, out = qkv.rows(run, stream) if rebuilt else rows, None
            if needs_input_grad or (qkv.pre is not None and run.trains(qkv.pre.slots)):
                spare = rebuilt and qkv.pre is not None
                out = rows if spare else stream.new_empty(stream.shape, dtype=projection.dtype)
            projection.backward(run, joint or cast or [grad.reshape(count, -1) for grad in grads], rows, lora, out)
            del grads, joint, cast, outs, raw
            if out is not None:
                out = before_norm(run, qkv.pre, out, stream, needs_input_grad, incoming[0].reshape(count, -1))
        return (None,) * 6 + (out.view(shape) if needs_input_grad and out is not None else None, *run.sink.results())


_apply = bare_apply(_Qkv)
