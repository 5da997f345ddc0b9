"""The residual halves of a layer, `x + scale * post(body(pre(x)))`, as one autograd node for several in a row.

Each residual add is done in the kernel of the next norm, and so is the sum of the two gradients in backward.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients, Parameters, any_trained, distinct
from liger_dist.blocks.norm import Norm
from liger_dist.blocks.projection import Projection
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.ops._dispatch import without_autocast
from liger_dist.ops._layer import Node, bare_apply


class Body:
    """Works on rows of `out_proj.dtype`. As it stands it is that one projection: the end of attention."""

    out_proj: Projection
    expensive = False  # whether its output is worth keeping for a recompute that must go past it

    def begin(self, device: torch.device, needs_input_grad: bool) -> None:
        self.out_proj.begin(device, needs_input_grad)

    def parameters(self) -> Sequence[Tensor | None]:
        return self.out_proj.parameters()

    def gradient_order(self) -> Iterator[Tensor | None]:
        return self.out_proj.gradient_order()

    def start(self, policy: CheckpointPolicy, rows: Tensor, through: bool) -> tuple[Sequence[Tensor | None], Any]:
        """Compute all that backward needs, and no more. Returns that, and what `finish` needs.

        `through` says whether the rows will need a gradient.
        """
        low = self.out_proj.prepare(rows)
        return (low,), low

    def finish(self, policy: CheckpointPolicy, rows: Tensor, started: Any, out: Tensor) -> None:
        self.out_proj.forward(rows, started, (out,))

    def needs_rows(self, saved: Sequence[Any], sums: Gradients) -> bool:
        return sums.wants(*self.parameters())

    def backward(
        self,
        policy: CheckpointPolicy,
        rows: Any,
        grad: Tensor,
        saved: Sequence[Any],
        sums: Gradients,
        out: Tensor | None,
    ) -> None:
        """Add to `sums`, and write the rows' gradient to `out`, which may be `rows`, or None."""
        self.out_proj.backward((grad,), rows, saved[0], sums, out)

    def formula(self, alias: Alias, rows: Tensor) -> Tensor:
        """The same under autograd, for second derivatives."""
        return self.out_proj.formula(alias, rows)[0]

    def cost(self, precision: Precision) -> Part:
        raise NotImplementedError


@dataclass
class Output(Body):
    out_proj: Projection


@dataclass
class Half:
    pre: Norm | None
    body: Body
    post: Norm | None = None
    scale: float = 1

    def parameters(self) -> Sequence[Tensor | None]:
        return (*(self.pre or ())[:2], *self.body.parameters(), *(self.post or ())[:2])

    @cached_property
    def tensors(self) -> Sequence[Tensor]:
        """After its body has begun."""
        return distinct(self.parameters())


def run_halves(
    policy: CheckpointPolicy, halves: Sequence[Half], stream: Tensor | None, source: Tensor | None = None
) -> Tensor:
    """The stream after `halves`. With a `source`, the first body takes that; without a stream, nothing is added."""
    first: Any = stream if source is None else source
    tensors, last = list[Tensor](), list[Any]()
    for half in halves:
        half.body.begin(first.device, first.requires_grad or any_trained((*tensors, *(half.pre or ())[:2])))
        tensors += half.tensors
    parameters = Parameters(distinct(tensors) if len(halves) > 1 else tensors)
    if not policy.stops_early:
        return _apply(policy, halves, parameters, None, torch.is_grad_enabled(), stream, source, *parameters.trained)
    policy.before_save()
    out = _apply(policy, halves, parameters, last, torch.is_grad_enabled(), stream, source, *parameters.trained)
    policy.after_save()
    if last and not policy.restore(out):
        with torch.no_grad():
            _finish(policy, halves[-1], out.data, *last)
        policy.record(out)
    return out


def _finish(
    policy: CheckpointPolicy, half: Half, out: Tensor, stream: Tensor | None, rows: Tensor, started: Any
) -> None:
    out = out.view(-1, out.shape[-1])
    branch = out if out.dtype == rows.dtype else torch.empty_like(out, dtype=rows.dtype)
    half.body.finish(policy, rows, started, branch)
    if stream is not None:
        torch.add(stream, branch, alpha=half.scale, out=out)


def _forward(
    policy: CheckpointPolicy, halves: Sequence[Half], x: Any, source: Any, throughs: Sequence[bool]
) -> tuple[list[Sequence[Any]], tuple[Any, ...]]:
    """What each half's backward needs; and the arguments of `_finish`, or if a norm comes last, stream and branch.

    `throughs` says for each half whether its body's input will need a gradient.
    """
    stream: Any = None if x is None else x.reshape(-1, x.shape[-1])
    branch: Any = None
    saved, keep = list[Sequence[Any]](), policy.level == "keep"
    for half, through in zip(halves, throughs, strict=True):
        pre, body, post = half.pre, half.body, half.post
        dtype = body.out_proj.dtype
        if source is not None:
            given = source.reshape(-1, source.shape[-1]) if x is None else source.reshape(stream.shape[0], -1)
            rows, source = given if given.dtype == dtype else given.to(dtype), None
        elif pre is None:
            given = stream = stream if branch is None else stream + branch
            rows = stream.to(dtype)
        else:
            rows, stream = pre.forward(stream, dtype) if branch is None else pre.forward(branch, dtype, stream)
            given = stream
        own, started = body.start(policy, rows, through)
        if pre is not None or body.expensive:
            policy.reach("lean")
        if half is halves[-1] and post is None:
            saved.append((given, rows if keep else None, None, *own))
            return saved, (stream, rows, started)
        output = rows.new_empty(rows.shape[0], body.out_proj.outputs[0])
        if not (body.expensive and policy.restore(output)):
            body.finish(policy, rows, started, output)
            policy.record(output) if body.expensive else None
        branch = output if post is None else post.forward(output, stream.dtype)[0]
        branch = branch if half.scale == 1 else branch.mul_(half.scale)
        saved.append((given, rows if keep else None, None if post is None else output, *own))
    return saved, (stream, branch)


class _Given(CheckpointPolicy):
    """The second run of a node that `rebuilds`. It is given the outputs that are expensive and have a norm after them."""

    def __init__(self, tile_tokens: int, outputs: Sequence[Tensor | None]) -> None:
        super().__init__("layer", tile_tokens)
        self._outputs = iter(outputs)

    def replayed(self) -> Sequence[Tensor] | None:
        return None if (output := next(self._outputs)) is None else (output,)


class _Halves(Node):
    """Given `last`, it leaves its last GEMM to `run_halves`, unless a norm follows that."""

    @staticmethod
    def forward(
        ctx: Any, policy: CheckpointPolicy, halves: Sequence[Half], parameters: Parameters, last: Any, *rest: Any
    ) -> Tensor:
        recording, x, source = rest[:3]
        # For each half, whether its input needs a gradient; and whether that of its body does.
        inputs, bodies, through = list[bool](), list[bool](), (x if source is None else source).requires_grad
        for half in halves:
            inputs.append(through := recording and through)
            bodies.append(through or (recording and any_trained((half.pre or ())[:2])))
            through = through or (x is not None and x.requires_grad) or any_trained(half.tensors)
        saved, ending = _forward(policy, halves, x, source, bodies)
        if policy.rebuilds:
            expensive = [own[2] for own, it in zip(saved, halves, strict=True) if it.body.expensive]
            ctx.save_for_backward(x, source, *([None] * len(expensive) if policy.rebuilds_all else expensive))
        else:
            ctx.save_for_backward(x, source, *chain(*saved))  # for a second derivative: both are kept anyway
        sizes = None if policy.rebuilds else [*map(len, saved)]
        ctx.halves, ctx.state = halves, (policy.level, policy.tile_tokens, parameters, inputs, bodies, sizes)
        if len(ending) == 2:
            torch.add(*ending, out=(out := x.new_empty(x.shape)).view(ending[0].shape))
            return out
        width = half.body.out_proj.outputs[0]
        out = ending[1].new_empty(*source.shape[:-1], width) if x is None else x.new_empty(x.shape)
        _finish(policy, half, out, *ending) if last is None else last.extend(ending)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, source, *flat = ctx.saved_tensors
        halves, (level, tile_tokens, parameters, inputs, bodies, sizes) = ctx.halves, ctx.state
        if torch.is_grad_enabled():
            return (None,) * 5 + (*parameters.by_formula(partial(_formula, halves), (x, source), (grad,)),)
        sums, stream, of_source = parameters.gradients(ctx), grad.reshape(-1, grad.shape[-1]), None
        policy = CheckpointPolicy(level, tile_tokens)
        with without_autocast(grad):
            if sizes is None:
                saved = _forward(_Given(tile_tokens, flat), halves, x, source, bodies)[0]
            else:
                saved = [flat[start:end] for start, end in pairwise((0, *accumulate(sizes)))]
            for index in reversed(range(len(halves))):
                if index == 0 and source is not None:
                    of_source = _backward(policy, halves[0], stream, saved.pop(), sums, inputs[0], None)
                elif (
                    stream := _backward(policy, halves[index], stream, saved.pop(), sums, inputs[index], stream)
                ) is None:
                    break
        of_x = stream.view(grad.shape) if ctx.needs_input_grad[5] else None
        return (None,) * 5 + (of_x, None if of_source is None else of_source.view(source.shape), *sums.all())


_apply = bare_apply(_Halves)


def _backward(
    policy: CheckpointPolicy,
    half: Half,
    grad: Tensor,
    saved: Sequence[Any],
    sums: Gradients,
    through: bool,
    beside: Tensor | None,
) -> Any:
    """The gradient of what the half was given, with `beside` added. None unless it must go `through`."""
    (given, rows, output, *own), pre, body, dtype = saved, half.pre, half.body, half.body.out_proj.dtype
    grad = grad if half.scale == 1 else grad * half.scale
    grad = grad.to(dtype) if half.post is None else half.post.backward(grad, output, sums, True)
    rebuilt = rows is None and body.needs_rows(own, sums)
    if rebuilt:
        rows = given.to(dtype) if pre is None else pre.forward(given, dtype)[0]
    out = None
    if through or (pre is not None and sums.wants(*pre[:2])):
        out = rows if rebuilt and rows is not given else given.new_empty(given.shape, dtype=dtype)
    body.backward(policy, rows, grad, own, sums, out)
    return None if out is None else before_norm(pre, out, given, sums, through, beside)


def before_norm(
    norm: Norm | None, grad: Tensor, x: Tensor, sums: Gradients, need_x: bool, beside: Tensor | None
) -> Any:
    """The gradient of `x`, from that of its norm, if it has one, and the residual's `beside` it. This spends `grad`."""
    if norm is not None:
        return norm.backward(grad, x, sums, need_x, beside)
    return grad if beside is None else grad.add_(beside) if grad.dtype == beside.dtype else beside + grad


def _formula(halves: Sequence[Half], alias: Alias, stream: Any, source: Tensor | None) -> tuple[Tensor]:
    for half in halves:
        if source is None:
            source = stream if half.pre is None else half.pre.formula(alias, stream)
        elif stream is not None:
            source = source.reshape(*stream.shape[:-1], -1)
        branch, source = half.body.formula(alias, source.to(half.body.out_proj.dtype)), None
        branch = half.scale * (branch if half.post is None else half.post.formula(alias, branch))
        stream = branch if stream is None else stream + branch
    return (stream,)
