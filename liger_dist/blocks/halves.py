"""The residual halves of a layer, `x + scale * post(body(pre(x)))`, as one autograd node for several in a row.

Each residual add is done in the kernel of the next norm, and so is the sum of the two gradients in backward.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients, Parameters
from liger_dist.blocks.norm import Norm
from liger_dist.blocks.projection import Projection
from liger_dist.ops._dispatch import without_autocast
from liger_dist.ops._first_order import refuse_second_order
from liger_dist.ops._layer import bare_apply
from liger_dist.recompute.cost import Part, Precision
from liger_dist.recompute.scope import Scope


class Body:
    """Works on rows of `outward.dtype`. As it stands it is that one projection: the end of attention."""

    outward: Projection
    dear = False  # whether its output is worth keeping for a recompute that must go past it

    def begin(self, device: torch.device) -> None:
        self.outward.begin(device)

    def parameters(self) -> Sequence[Tensor | None]:
        return self.outward.parameters()

    def gradient_order(self) -> Iterator[Tensor | None]:
        return self.outward.gradient_order()

    def start(self, scope: Scope, rows: Tensor, through: bool) -> tuple[Sequence[Tensor | None], Any]:
        """Compute all that backward needs, and no more. Returns that, and what `finish` needs.

        `through` says whether the rows will need a gradient.
        """
        low = self.outward.prepare(rows)
        return (low,), low

    def finish(self, scope: Scope, rows: Tensor, started: Any, out: Tensor) -> None:
        self.outward.forward(rows, started, (out,))

    def needs_rows(self, saved: Sequence[Any], sums: Gradients) -> bool:
        return sums.wants(*self.parameters())

    def backward(
        self, scope: Scope, rows: Any, grad: Tensor, saved: Sequence[Any], sums: Gradients, out: Tensor | None
    ) -> None:
        """Add to `sums`, and write the rows' gradient to `out`, which may be `rows`, or None."""
        self.outward.backward((grad,), rows, saved[0], sums, out)

    def formula(self, alias: Alias, rows: Tensor) -> Tensor:
        """The same under autograd, for second derivatives."""
        return self.outward.formula(alias, rows)[0]

    def cost(self, precision: Precision) -> Part:
        raise NotImplementedError


@dataclass
class Output(Body):
    outward: Projection


@dataclass
class Half:
    pre: Norm | None
    body: Body
    post: Norm | None = None
    scale: float = 1

    def parameters(self) -> Sequence[Tensor | None]:
        return (*(self.pre or ())[:2], *self.body.parameters(), *(self.post or ())[:2])


def run_halves(scope: Scope, halves: Sequence[Half], stream: Tensor | None, source: Tensor | None = None) -> Tensor:
    """The stream after `halves`. With a `source`, the first body takes that; without a stream, nothing is added."""
    for half in halves:
        half.body.begin((source if stream is None else stream).device)  # type: ignore[union-attr]
    parameters, last = Parameters(tensor for half in halves for tensor in half.parameters()), list[Any]()
    scope.before_save()
    out = _apply(scope, halves, parameters, last, torch.is_grad_enabled(), stream, source, *parameters.trained)
    scope.after_save()
    if last and not scope.restore(out):
        with torch.no_grad():
            _finish(scope, halves[-1], out.data.view(-1, out.shape[-1]), *last)
        scope.record(out)
    return out


def _finish(scope: Scope, half: Half, out: Tensor, stream: Tensor | None, rows: Tensor, started: Any) -> None:
    branch = out if out.dtype == rows.dtype else torch.empty_like(out, dtype=rows.dtype)
    half.body.finish(scope, rows, started, branch)
    if stream is not None:
        torch.add(stream, branch, alpha=half.scale, out=out)


class _Halves(torch.autograd.Function):
    """The last GEMM is left to `run_halves`, unless a norm follows it: a recompute stops once all is saved."""

    @staticmethod
    def forward(
        ctx: Any, scope: Scope, halves: Sequence[Half], parameters: Parameters, last: list[Any], *rest: Any
    ) -> Tensor:
        recording, x, source = rest[:3]
        like = source if x is None else x
        stream: Any = None if x is None else x.reshape(-1, x.shape[-1])
        saved: list[Tensor | None] = [x, source] if scope.level == "keep" else [None, None]
        branch: Any = None
        ctx.layout = []  # for each half: where its saved tensors end, and whether its input needs a gradient
        through = recording and (x if source is None else source).requires_grad
        for half in halves:
            dtype = half.body.outward.dtype
            if source is not None:
                given = source.reshape(-1 if stream is None else len(stream), source.shape[-1] if x is None else -1)
                rows, source = given.to(dtype), None
            elif half.pre is None:
                given = stream = stream if branch is None else stream + branch
                rows = stream.to(dtype)
            else:
                rows, stream = (
                    half.pre.forward(stream, dtype) if branch is None else half.pre.forward(branch, dtype, stream)
                )
                given = stream
            own, started = half.body.start(scope, rows, through or (recording and _trained((half.pre or ())[:2])))
            output = None
            if half is halves[-1] and half.post is None:
                last += stream, rows, started
            else:
                output = rows.new_empty(len(rows), half.body.outward.outputs[0])
                if not (half.body.dear and scope.restore(output)):
                    half.body.finish(scope, rows, started, output)
                    scope.record(output) if half.body.dear else None
                branch = output if half.post is None else half.post.forward(output, stream.dtype)[0]
                branch = branch if half.scale == 1 else branch.mul_(half.scale)
            saved += given, rows if scope.level == "keep" else None, None if half.post is None else output, *own
            ctx.layout.append((len(saved), through))
            through = recording and (through or (x is not None and x.requires_grad) or _trained(half.parameters()))
            scope.reach("lean") if half.pre is not None or half.body.dear else None
        ctx.scope, ctx.halves, ctx.parameters = Scope(scope.level, scope.tile_tokens), halves, parameters
        ctx.source = None if rest[2] is None else rest[2].shape
        ctx.save_for_backward(*saved)
        if not last:
            out = x.new_empty(x.shape)
            torch.add(stream, branch, out=out.view(stream.shape))
            return out
        return rows.new_empty(*like.shape[:-1], half.body.outward.outputs[0]) if x is None else x.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, need_x = ctx.saved_tensors, ctx.needs_input_grad[5]
        if torch.is_grad_enabled():
            refuse_second_order(ctx.scope.level != "keep")
            return (None,) * 5 + (*ctx.parameters.by_formula(partial(_formula, ctx.halves), saved[:2], (grad,)),)
        sums, stream, of_source = ctx.parameters.gradients(), grad.reshape(-1, grad.shape[-1]), None
        with without_autocast(grad):
            for index in reversed(range(len(ctx.halves))):
                (end, through), half = ctx.layout[index], ctx.halves[index]
                own = saved[ctx.layout[index - 1][0] if index else 2 : end]
                if index == 0 and ctx.source is not None:
                    of_source = _backward(ctx.scope, half, stream, own, sums, through, None)
                elif (stream := _backward(ctx.scope, half, stream, own, sums, through, stream)) is None:
                    break
        of_x = stream.view(grad.shape) if need_x else None
        return (None,) * 5 + (of_x, None if of_source is None else of_source.view(ctx.source), *sums.all())


_apply = bare_apply(_Halves)


def _backward(
    scope: Scope, half: Half, grad: Tensor, saved: Sequence[Any], sums: Gradients, through: bool, beside: Tensor | None
) -> Any:
    """The gradient of what the half was given, with `beside` added. None unless it must go `through`."""
    (given, rows, output, *own), pre, body, dtype = saved, half.pre, half.body, half.body.outward.dtype
    grad = grad if half.scale == 1 else grad * half.scale
    grad = grad.to(dtype) if half.post is None else half.post.backward(grad, output, sums, True)
    rebuilt = rows is None and body.needs_rows(own, sums)
    if rebuilt:
        rows = given.to(dtype) if pre is None else pre.forward(given, dtype)[0]
    out = None
    if through or (pre is not None and sums.wants(*pre[:2])):
        out = rows if rebuilt and rows is not given else given.new_empty(given.shape, dtype=dtype)
    body.backward(scope, rows, grad, own, sums, out)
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
        branch, source = half.body.formula(alias, source.to(half.body.outward.dtype)), None
        branch = half.scale * (branch if half.post is None else half.post.formula(alias, branch))
        stream = branch if stream is None else stream + branch
    return (stream,)


def _trained(tensors: Sequence[Any]) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)
