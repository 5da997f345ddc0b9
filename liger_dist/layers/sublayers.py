"""A layer's residual sublayers, `x + scale * post(body(pre(x)))`, as one autograd node for several in a row.

Each residual add is done in the kernel of the next norm, and so is the sum of the two gradients in backward.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.layers.call import LayerCall, Step
from liger_dist.layers.linear.projection import Dense, Projection
from liger_dist.layers.norm import Norm
from liger_dist.layers.weights import BackwardRun, Block, NodeWeights, Run, WeightList
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.ops._dispatch import without_autocast
from liger_dist.ops._layer import bare_apply
from liger_dist.ops._node import Node
from liger_dist.ops._sink import set_gradient_order

ForBackward = Sequence[Any]  # tensors, and None for those that are not kept
Started: TypeAlias = Any  # what a body's `start` hands to its `finish`


class Body:
    """Works on rows of `out_proj.dtype`. As it stands it is that one projection: the end of attention."""

    is_expensive = False  # whether its output is worth keeping for a recompute that must go past it

    def __init__(self, out_proj: Projection, *before: Block) -> None:
        """`before` are the blocks that it runs ahead of that one."""
        self.out_proj, self.blocks = out_proj, (*before, out_proj)
        first = next(it for it in self.blocks if isinstance(it, Projection))
        self.inputs, self.casts_from = first.inputs, first.casts_from

    def start(
        self, run: Run, policy: CheckpointPolicy, rows: Tensor, needs_input_grad: bool
    ) -> tuple[ForBackward, Started]:
        """Compute all that backward needs, and no more. Returns that, and what `finish` needs."""
        lora = self.out_proj.prepare(run, rows)
        return (lora,), lora

    def finish(self, run: Run, policy: CheckpointPolicy, rows: Tensor, started: Started, out: Tensor) -> None:
        self.out_proj.forward(run, rows, started, (out,))

    def for_backward(self, run: Run, rows: Tensor, saved: ForBackward) -> Tensor:
        """What to keep of the rows, and give to `backward` in their place."""
        return rows

    def needs_rows(self, run: Run, saved: ForBackward) -> bool:
        """Whether `backward` must be given them."""
        return run.trains(self.out_proj.slots)

    def backward(
        self,
        run: BackwardRun,
        policy: CheckpointPolicy,
        rows: Any,
        grad: Tensor,
        saved: ForBackward,
        out: Tensor | None,
    ) -> None:
        """Add to the weights' gradients, and write the rows' to `out`, which may be `rows`, or None."""
        self.out_proj.backward(run, (grad,), rows, saved[0], out)

    def formula(self, run: Run, rows: Tensor) -> Tensor:
        """The same under autograd, for second derivatives."""
        return self.out_proj.formula(run, rows)[0]

    def cost(self, precision: Precision) -> Part:
        raise NotImplementedError


class Sublayer:
    def __init__(self, pre: Norm | None, body: Body, post: Norm | None = None, scale: float = 1) -> None:
        # The last GEMM applies the scale if it can, which saves a pass in each direction.
        if post is None and type(body.out_proj) is Dense and not body.out_proj.has_bias:
            body.out_proj.factor, scale = scale, 1
        self.pre, self.body, self.post, self.scale = pre, body, post, scale
        # The rows from which on the stream's gradient is cast to FP8 as it is.
        self.casts_from = body.out_proj.casts_from if post is None and scale == 1 else Projection.casts_from
        self.blocks = [block for block in (pre, *body.blocks, post) if block is not None]
        self.slots = [slot for block in self.blocks for slot in block.slots]


class Sublayers(Step):
    def __init__(self, *sublayers: Sublayer) -> None:
        self.sublayers, self.weights = sublayers, NodeWeights([block for it in sublayers for block in it.blocks])
        self.needs_no_checkpoint = not self.weights.gathers

    def followed_by(self, step: Step) -> "Sublayers | None":
        return Sublayers(*self.sublayers, *step.sublayers) if type(step) is Sublayers else None

    def for_warm_up(self) -> Step | None:
        return None if self.weights.gathers else self

    def run(self, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Tensor:
        return self.apply(call.weights, policy, x)

    def apply(
        self, weights: WeightList, policy: CheckpointPolicy, stream: Tensor | None, source: Tensor | None = None
    ) -> Tensor:
        """The stream afterwards. With a `source`, the first body takes that; without a stream, nothing is added."""
        first: Any = stream if source is None else source
        run = Run(self.weights, weights, first)
        arguments = torch.is_grad_enabled(), stream, source, *run.inputs
        if not policy.stops_early:
            out = _apply(policy, self.sublayers, run, None, *arguments)
        else:
            last, ending = self.sublayers[-1], list[Any]()
            replays = stream is not None or last.body.is_expensive  # else each projection's output would be kept
            with policy.no_attention():
                policy.before_save()
                out = _apply(policy, self.sublayers, run, ending, *arguments)
                policy.after_save()
                if ending and not (replays and policy.restore(out)):
                    with torch.no_grad():
                        _finish(run, policy, last, out.data, *ending)
                    policy.record(out) if replays else None
        if self.weights.keeps_order:
            set_gradient_order(run.in_order, out)
        return out


def _finish(
    run: Run,
    policy: CheckpointPolicy,
    last: Sublayer,
    out: Tensor,
    stream: Tensor | None,
    rows: Tensor,
    started: Started,
) -> None:
    out = out.view(-1, out.shape[-1])
    branch = out if out.dtype == rows.dtype else torch.empty_like(out, dtype=rows.dtype)
    last.body.finish(run, policy, rows, started, branch)
    if stream is not None:
        torch.add(stream, branch, alpha=last.scale, out=out)


def _forward(
    run: Run, policy: CheckpointPolicy, sublayers: Sequence[Sublayer], x: Any, source: Any, needs: Sequence[bool]
) -> tuple[list[ForBackward], tuple[Any, ...]]:
    """What each sublayer's backward needs; and the end of `_finish`'s arguments, or after a norm, stream and branch.

    `needs` says for each whether its body's input will need a gradient.
    """
    stream: Any = None if x is None else x.reshape(-1, x.shape[-1])
    branch: Any = None
    saved, keep = list[ForBackward](), policy.level == "keep"
    for sublayer, needs_input_grad in zip(sublayers, needs, strict=True):
        pre, body, post = sublayer.pre, sublayer.body, sublayer.post
        dtype = body.out_proj.dtype
        if source is not None:
            given = source.reshape(-1, source.shape[-1]) if x is None else source.reshape(stream.shape[0], -1)
            rows, source = given if given.dtype == dtype else given.to(dtype), None
        elif pre is None:
            given = stream = stream if branch is None else stream + branch
            rows = stream.to(dtype)
        else:
            first, residual = (stream, None) if branch is None else (branch, stream)
            rows, stream = pre.forward(run, first, dtype, residual, first.shape[0] >= body.casts_from)
            given = stream
        own, started = body.start(run, policy, rows, needs_input_grad)
        kept = None if not keep else rows if pre is None else body.for_backward(run, rows, own)
        if pre is not None or body.is_expensive:
            policy.reach("lean")
        if sublayer is sublayers[-1] and post is None:
            saved.append((given, kept, None, *own))
            return saved, (stream, rows, started)
        output = rows.new_empty(rows.shape[0], body.out_proj.outputs[0])
        if not (body.is_expensive and policy.restore(output)):
            body.finish(run, policy, rows, started, output)
            policy.record(output) if body.is_expensive else None
        branch = output if post is None else post.forward(run, output, stream.dtype)[0]
        branch = branch if sublayer.scale == 1 else branch.mul_(sublayer.scale)
        saved.append((given, kept, None if post is None else output, *own))
    return saved, (stream, branch)


class _Given(CheckpointPolicy):
    """The second run of a node that `rebuilds`. It is given the expensive outputs that a norm follows."""

    def __init__(self, tile_tokens: int, outputs: Sequence[Tensor | None]) -> None:
        super().__init__("layer", tile_tokens)
        self._outputs = iter(outputs)

    def replayed(self) -> Sequence[Tensor] | None:
        return None if (output := next(self._outputs)) is None else (output,)


class _Sublayers(Node):
    """Given a list as `ending`, it leaves its last GEMM to its caller, unless a norm follows that."""

    @staticmethod
    def forward(
        ctx: Context,
        policy: CheckpointPolicy,
        sublayers: Sequence[Sublayer],
        run: Run,
        ending: list[Any] | None,
        *rest: Any,
    ) -> Tensor:
        (recording, x, source), is_trained = rest[:3], run.trained.__getitem__
        # For each sublayer, whether its input needs a gradient; and whether that of its body does.
        inputs, bodies, needs = list[bool](), list[bool](), (x if source is None else source).requires_grad
        for last in sublayers:
            inputs.append(needs := recording and needs)
            bodies.append(needs or (last.pre is not None and any(map(is_trained, last.pre.slots))))
            needs = needs or (x is not None and x.requires_grad) or any(map(is_trained, last.slots))
        saved, end = _forward(run, policy, sublayers, x, source, bodies)
        if policy.rebuilds:
            outputs = [own[2] for own, it in zip(saved, sublayers, strict=True) if it.body.is_expensive]
            ctx.save_for_backward(x, source, *([None] * len(outputs) if policy.rebuilds_all else outputs))
        else:
            ctx.save_for_backward(x, source, *chain(*saved))  # for a second derivative: both are kept anyway
        sizes = None if policy.rebuilds else [*map(len, saved)]
        ctx.sublayers, ctx.state = sublayers, (policy.level, policy.tile_tokens, run, inputs, bodies, sizes)
        if len(end) == 2:
            torch.add(*end, out=(out := x.new_empty(x.shape)).view(end[0].shape))
            return out
        out = end[1].new_empty(*source.shape[:-1], last.body.out_proj.outputs[0]) if x is None else x.new_empty(x.shape)
        _finish(run, policy, last, out, *end) if ending is None else ending.extend(end)
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, source, *flat = ctx.saved_tensors
        sublayers, (level, tile_tokens, forward, inputs, bodies, sizes) = ctx.sublayers, ctx.state
        if torch.is_grad_enabled():
            return (None,) * 5 + (*forward.by_formula(partial(_formula, sublayers), (x, source), (grad,)),)
        run, policy = BackwardRun(forward, ctx), CheckpointPolicy(level, tile_tokens)
        stream, of_source = grad.reshape(-1, grad.shape[-1]), None
        with without_autocast(grad):
            if sizes is None:
                saved = _forward(run, _Given(tile_tokens, flat), sublayers, x, source, bodies)[0]
            else:
                saved = [flat[start:end] for start, end in pairwise((0, *accumulate(sizes)))]
            for index in reversed(range(len(sublayers))):
                if index == 0 and source is not None:
                    of_source = _backward(run, policy, sublayers[0], stream, saved.pop(), inputs[0], None)
                    break
                casts = index > 0 and stream.shape[0] >= sublayers[index - 1].casts_from
                stream = _backward(run, policy, sublayers[index], stream, saved.pop(), inputs[index], stream, casts)
                if stream is None:
                    break
        of_x = stream.view(grad.shape) if ctx.needs_input_grad[5] else None
        return (None,) * 5 + (of_x, None if of_source is None else of_source.view(source.shape), *run.sink.results())


_apply = bare_apply(_Sublayers)


def _backward(
    run: BackwardRun,
    policy: CheckpointPolicy,
    sublayer: Sublayer,
    grad: Tensor,
    saved: ForBackward,
    needs_input_grad: bool,
    residual_grad: Tensor | None,
    casts: bool = False,
) -> Any:
    """The gradient of what the sublayer was given, with `residual_grad` added, if that is needed."""
    (given, rows, output, *own), pre, body, dtype = saved, sublayer.pre, sublayer.body, sublayer.body.out_proj.dtype
    grad = grad if sublayer.scale == 1 else grad * sublayer.scale
    if sublayer.post is None:
        grad = grad.to(dtype)
    else:
        grad = sublayer.post.backward(run, grad, output, True, casts=grad.shape[0] >= body.out_proj.casts_from)
    rebuilt = rows is None and body.needs_rows(run, own)
    if rebuilt:
        rows = given.to(dtype) if pre is None else pre.forward(run, given, dtype)[0]
    out = None
    if needs_input_grad or (pre is not None and run.trains(pre.slots)):
        out = rows if rebuilt and rows is not given else given.new_empty(given.shape, dtype=dtype)
    body.backward(run, policy, rows, grad, own, out)
    return None if out is None else before_norm(run, pre, out, given, needs_input_grad, residual_grad, casts)


def before_norm(
    run: BackwardRun,
    norm: Norm | None,
    grad: Tensor,
    x: Tensor,
    needs_input_grad: bool,
    residual_grad: Tensor | None,
    casts: bool = False,
) -> Any:
    """The gradient of `x`, from that of its norm, if it has one, and the residual's. This overwrites `grad`."""
    if norm is not None:
        return norm.backward(run, grad, x, needs_input_grad, residual_grad, casts)
    if residual_grad is None:
        return grad
    return grad.add_(residual_grad) if grad.dtype == residual_grad.dtype else residual_grad + grad


def _formula(sublayers: Sequence[Sublayer], run: Run, stream: Any, source: Tensor | None) -> tuple[Tensor]:
    for it in sublayers:
        if source is None:
            source = stream if it.pre is None else it.pre.formula(run, stream)
        elif stream is not None:
            source = source.reshape(*stream.shape[:-1], -1)
        branch, source = it.body.formula(run, source.to(it.body.out_proj.dtype)), None
        branch = it.scale * (branch if it.post is None else it.post.formula(run, branch))
        stream = branch if stream is None else stream + branch
    return (stream,)
