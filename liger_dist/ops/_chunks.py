"""The chunk loop: a head and a per-token loss as one op, so that the logits never exist whole."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from liger_dist.ops._accumulation import delivered
from liger_dist.ops._dispatch import math_dtype, without_autocast
from liger_dist.ops._first_order import first_order
from liger_dist.ops._head import Head
from liger_dist.ops._head_gradients import HeadGradients, Summing, pack_rows
from liger_dist.ops._layer import Node
from liger_dist.ops._linear import linear_order
from liger_dist.ops._order import set_gradient_order
from liger_dist.ops._tokens import Tokens
from liger_dist.ops._unseen import unseen_saves

_TILE_ROWS = 128
Foresight = Literal["rows", "uniform"] | None


@dataclass
class Chunk:
    head: Head
    tokens: Tokens
    span: slice  # of the counted tokens
    seeds: Tensor | None  # (differentiable, rows): the gradients of the values; None if no gradient is wanted
    scratch: Callable[[], Tensor]  # (rows, vocabulary), allocated when first asked for
    hurried: bool  # whether it is one of many that are so small that the host's time for a launch counts most

    @cached_property
    def hidden(self) -> Tensor:
        """(rows, width)."""
        return self.tokens.rows(self.head.hidden, self.span).to(self.head.dtype)

    def left_to_gather(self) -> tuple[Tensor, Tensor] | None:
        """If `hidden` would be gathered, it is now only allocated, and the caller fills it with `matrix[index]`."""
        if self.tokens.index is None:
            return None
        self.hidden = self.head.weight.new_empty(self.span.stop - self.span.start, self.head.weight.shape[1])
        return self.head.hidden, self.tokens.index[self.span]


class RowLoss:
    """What the loop computes for each token."""

    values = 1  # how many a token
    differentiable = 1  # the first so many of them
    bytes_a_row = 0  # of logits that it holds beside the loop's scratch

    def __call__(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        """The values, (values, rows), and one unit a row.

        With seeds, the logits' gradient is left in the scratch, in those units. Without, the units mean nothing.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Loop:
    tokens: Tokens
    loss: RowLoss
    scratch_mib: float
    summing: Summing = "fine"

    def __post_init__(self) -> None:
        if not 0 < self.scratch_mib < float("inf"):
            raise ValueError(f"loss_scratch_mib must be a positive number, not {self.scratch_mib!r}")

    def summed(self, head: Head, weights: Tensor) -> tuple[Tensor, Tensor]:
        """`(values[0] * weights).sum()`, whose gradients are computed at once, and the detached values."""
        tensors = head.hidden, head.weight, head.bias
        # `ctx.needs_input_grad` stays true under no_grad.
        needs = tuple(torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors)
        loss, values = _Summed.apply(*tensors, head.dtype, head.frozen, self, weights, needs)
        set_gradient_order(linear_order(head.weight, head.bias, head.dtype), loss)
        return loss, values

    def per_token(self, head: Head, foresight: Foresight = None) -> Tensor:
        """(values, counted tokens). Backward computes the logits again, since only then are the seeds known.

        With `foresight`, forward computes the gradients of the first value, and backward scales them if it can: a
        frozen head's for any seeds, and a trained one's for "uniform" seeds. To learn which, it waits for the device.
        """
        tensors = head.hidden, head.weight, head.bias
        needs = tuple(torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors)
        early = foresight == "uniform" or (foresight == "rows" and not any(needs[1:]))
        values = _PerToken.apply(*tensors, head.dtype, head.frozen, self, needs if early else (False,) * 3)
        set_gradient_order(linear_order(head.weight, head.bias, head.dtype), values)
        return values

    def run(self, head: Head, seeds: Tensor | None, needs: tuple[bool, ...]) -> tuple[Tensor, HeadGradients]:
        width, logit_bytes = head.hidden.shape[-1], head.bytes_a_row() + self.loss.bytes_a_row
        most = largest_chunk(len(self.tokens), logit_bytes, width * head.dtype.itemsize, width, self.scratch_mib)
        spans, dtype = _spans(len(self.tokens), most), math_dtype(head.hidden)
        # Its buffers are allocated once the first GEMM is under way: a card that is idle waits for all before that.
        gradients = cache(partial(HeadGradients, head, self.tokens, needs, len(spans), self.summing))
        head, buffers, values = head.ready(), list[Tensor](), list[Tensor]()
        hurried = len(spans) > 8 and most * head.vocabulary <= 2**25

        def scratch() -> Tensor:
            if not buffers:
                buffers.append(head.scratch(max(span.stop - span.start for span in spans)))
            return buffers[0] if len(spans) == 1 else buffers[0][: span.stop - span.start]

        with without_autocast(head.hidden):
            for span in spans:
                own_seeds = None if seeds is None else seeds[:, span].contiguous()
                own, units = self.loss(chunk := Chunk(head, self.tokens, span, own_seeds, scratch, hurried))
                values.append(own)
                if seeds is not None:
                    gradients().add_parameters(chunk.hidden, scratch(), units)
                    del chunk  # makes room for the next product
                    gradients().add_hidden(span, head.weight, scratch(), units)
        return torch.cat(values or [head.hidden.new_empty(self.loss.values, 0)], 1).to(dtype), gradients()


def largest_chunk(count: int, logit_bytes: int, hidden_bytes: int, width: int, scratch_mib: float) -> int:
    """The most tokens in a chunk, for `count` tokens or any fewer. The sizes are one token's."""
    budget = scratch_mib * 2**20
    # Two copies of a chunk's hidden states come on top of the logits, and may take a tenth as much.
    fitting = max(int(min(budget / logit_bytes, 1.09 * budget / (logit_bytes + 2 * hidden_bytes))), 1)
    # A scratch that is larger than both the weight and 512 MiB gains about 1% on an H100, so that memory is saved,
    # as long as the chunks stay few enough to be summed in 16 bits.
    enough = max(width + _TILE_ROWS, 2**29 // logit_bytes, -(-count // (4 * _TILE_ROWS)) * _TILE_ROWS)
    return max(min(fitting, enough, count), 1)


def _spans(count: int, most: int) -> list[slice]:
    """As few chunks as there can be, since each reads and writes the whole weight gradient, and of equal size."""
    chunks, tiles = -(-count // most), -(-count // _TILE_ROWS)
    if not chunks:
        return []
    step, steps = (_TILE_ROWS, tiles) if -(-tiles // chunks) * _TILE_ROWS <= most else (1, count)
    return [slice(*ends) for ends in pairwise(min(-(-steps * i // chunks) * step, count) for i in range(chunks + 1))]


class _Summed(Node):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        dtype, frozen, loop, weights, needs = rest
        seeds = weights[None] if any(needs) else None
        values, ctx.gradients = loop.run(Head(hidden, weight, bias, dtype, frozen), seeds, needs)
        ctx.mark_non_differentiable(values)
        ctx.set_materialize_grads(False)
        return (values[0] * weights).sum(), values

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 8
        if ctx.gradients is None:
            raise RuntimeError(
                "the fused loss hands over its gradients once, and this is a second backward through it; "
                'add the losses and call backward once, or use reduction="none"'
            )
        gradients, ctx.gradients = ctx.gradients, None
        of_hidden, of_weight, of_bias = gradients.finish(grad)
        return of_hidden, delivered(ctx.next_functions[1][0], of_weight), of_bias, None, None, None, None, None


class _PerToken(Node):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        ctx.dtype, frozen, ctx.loop, needs = rest
        ctx.save_for_backward(hidden, weight, bias, frozen)
        seeds = None
        if any(needs):
            seeds = hidden.new_zeros(ctx.loop.loss.differentiable, len(ctx.loop.tokens), dtype=math_dtype(hidden))
            seeds[0] = 1
        values, gradients = ctx.loop.run(Head(hidden, weight, bias, ctx.dtype, frozen), seeds, needs)
        ctx.early = gradients if any(needs) and len(ctx.loop.tokens) else None
        return values

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*tensors, frozen), needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
        seeds, early, ctx.early = grad[: ctx.loop.loss.differentiable], ctx.early, None
        if early is not None and not (seeds[1:].any() | (any(needs[1:]) and (seeds[0] != seeds[0, 0]).any())):
            if not any(needs[1:]):
                early.scale_tokens(seeds[0])
            return *early.finish(seeds[0, 0] if any(needs[1:]) else None), None, None, None, None
        del early
        _, gradients = ctx.loop.run(Head(*tensors, ctx.dtype, frozen), seeds, needs)  # type: ignore[call-arg]
        return *gradients.finish(None), None, None, None, None


def by_formula(
    formula: Callable[[Tensor, slice], Tensor], logits: Tensor, seeds: Tensor | None, grads: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The PyTorch path of a row kernel. `formula(logits[rows], rows)` gives (values, rows) in plain PyTorch.

    With `seeds`, the gradient goes to `grads`: in the returned units if that is `logits` itself, and else as it is.
    """
    count, dtype = logits.shape[0], math_dtype(logits)
    units, values = logits.new_ones(count, dtype=dtype), []
    step = formula_rows(*logits.shape)
    with torch.set_grad_enabled(seeds is not None), unseen_saves():
        for start in range(0, max(count, 1), step):
            rows = slice(start, start + step)
            block = logits[rows].detach().to(dtype).requires_grad_(seeds is not None)
            value = formula(block, rows)
            values.append(value.detach())
            if seeds is not None and grads is not None:
                (grad,) = torch.autograd.grad(value[: seeds.shape[0]], block, seeds[:, rows])
                if grads is logits:
                    units[rows] = pack_rows(grad, grads[rows])
                else:
                    grads[rows] = grad
    return torch.cat(values, dim=1), units


def formula_rows(count: int, vocabulary: int) -> int:
    """How many rows `by_formula` takes at a time: so few that its fp32 temporaries stay small beside the logits."""
    return max(min(2**20 // vocabulary, -(-count // 8)), 2**10 // vocabulary, 1)


def transformed(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    """The scale, then the softcap."""
    logits = logits if scale == 1 else logits * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)
