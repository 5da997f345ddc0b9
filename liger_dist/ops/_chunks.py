"""The chunk loop: a head and a per-token loss as one op, so that the logits never exist whole."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context, saved_tensor_hooks
from liger_dist._internals.engines import is_flat_view
from liger_dist._internals.tracing import is_traced, keeps_graph
from liger_dist.ops._dispatch import math_dtype, without_autocast
from liger_dist.ops._head import Head
from liger_dist.ops._head_gradients import HeadGradients, Summing, pack_rows
from liger_dist.ops._layer import Node, differentiate
from liger_dist.ops._linear import linear_order
from liger_dist.ops._sink import delivered, set_gradient_order
from liger_dist.ops._tokens import Tokens
from liger_dist.ops._unseen import unseen_saves

_TILE_ROWS = 128
_BLOCK = 2**20  # logits that a formula takes at a time
Foresight = Literal["rows", "uniform", "sparse"] | None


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

    def formula(self, logits: Tensor) -> Tensor:
        """The values of all counted tokens in plain PyTorch, from their logits in at least fp32."""
        raise NotImplementedError

    def narrowed(self, rows: Tensor) -> "RowLoss":
        """The same for some of the counted tokens. Only a loss that is run with the foresight "sparse" needs it."""
        raise NotImplementedError

    def let_go(self) -> None:
        """From now on only `formula` is called, for a second derivative. Hold nothing large for that."""

    def plain_values(self, logits: Tensor) -> Tensor:
        """`formula`, with a gradient for only those values that have one on the kernels."""
        values = self.formula(logits)
        return torch.cat((values[: self.differentiable], values[self.differentiable :].detach()))


class FormulaRows(RowLoss):
    """One that has no kernel. `function(logits, span)` gives the values of a span of the tokens in plain PyTorch."""

    def __init__(self, function: Callable[[Tensor, slice], Tensor], values: int) -> None:
        self.function, self.values, self.differentiable = function, values, values

    def __call__(self, chunk: Chunk) -> tuple[Tensor, Tensor]:
        logits, first = chunk.head.logits(chunk.hidden, chunk.scratch()), chunk.span.start

        def of_block(block: Tensor, rows: slice) -> Tensor:
            return self.function(block, slice(first + rows.start, first + rows.start + len(block)))

        # On a GPU small blocks would leave the card waiting for the host.
        return by_formula(of_block, logits, chunk.seeds, logits, 2**24 if logits.is_cuda else _BLOCK)

    def formula(self, logits: Tensor) -> Tensor:
        return self.function(logits, slice(None))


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
        if self.tokens.counted is not None or is_traced(*tensors):
            values = self.formula(head)
            return (values[0] * weights).sum(), values.detach()
        # `ctx.needs_input_grad` stays true under no_grad.
        needs = tuple(torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors)
        loss, values = _Summed.apply(*tensors, weights, head.dtype, head.frozen, self, needs)
        set_gradient_order(linear_order(head.weight, head.bias, head.dtype), loss)
        return loss, values

    def per_token(self, head: Head, foresight: Foresight = None) -> Tensor:
        """(values, counted tokens). Backward computes the logits again, since only then are the seeds known.

        With `foresight`, forward computes the gradients of the first value, and backward scales them if it can: a
        frozen head's for any seeds, and a trained one's for "uniform" seeds. To learn which, it waits for the device.
        With "sparse" it expects many seeds to be 0, and waits to leave those tokens out.
        """
        tensors = head.hidden, head.weight, head.bias
        if self.tokens.counted is not None or is_traced(*tensors):
            return self.formula(head)
        needs = tuple(torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors)
        early = foresight == "uniform" or (foresight == "rows" and not any(needs[1:]))
        ahead = needs if early else (False,) * 3
        values = _PerToken.apply(*tensors, head.dtype, head.frozen, self, ahead, foresight == "sparse")
        set_gradient_order(linear_order(head.weight, head.bias, head.dtype), values)
        return values

    def narrowed(self, rows: Tensor) -> "Loop":
        tokens = self.tokens
        index = rows if tokens.index is None else tokens.index[rows]
        return replace(self, tokens=Tokens(tokens.shape, index, tokens.target[rows]), loss=self.loss.narrowed(rows))

    def formula(self, head: Head) -> Tensor:
        """The values in plain PyTorch, which builds the logits: for tracers, and for second derivatives."""
        with without_autocast(head.hidden):
            logits = head.formula(self.tokens.rows(head.hidden.reshape(-1, head.hidden.shape[-1])))
            return self.tokens.masked(self.loss.plain_values(logits))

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
    """Backward only scales what forward has computed, and so reads no weight."""

    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        weights, ctx.dtype, frozen, loop, needs = rest
        seeds = weights[None] if any(needs) else None
        values, ctx.gradients = loop.run(Head(hidden, weight, bias, ctx.dtype, frozen), seeds, needs)
        ctx.of_weights, ctx.loop = values[0].clone() if weights.requires_grad else None, None
        # Only a second derivative reads these. A hook would move them, or compute them again, for every backward.
        inputs = hidden, weight, bias, weights, frozen
        savable = saved_tensor_hooks() is None and not any(it is not None and it.is_inference() for it in inputs)
        if savable and any(ctx.needs_input_grad):
            ctx.save_for_backward(*inputs)
            ctx.loop = loop
            loop.loss.let_go()
        ctx.flat_weight = weight if is_flat_view(weight) else None
        ctx.mark_non_differentiable(values)
        ctx.set_materialize_grads(False)
        return (values[0] * weights).sum(), values

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 8
        if ctx.flat_weight is not None and not ctx.flat_weight.untyped_storage().nbytes():  # the next node would crash
            raise RuntimeError("FSDP1 has freed the weights in an earlier backward; add the losses, or use FSDP2")
        if torch.is_grad_enabled():
            return *_Summed._by_formula(ctx, grad), None, None, None, None
        of_hidden, of_weight, of_bias = (ctx.gradients.clone() if keeps_graph() else ctx.gradients).finish(grad)
        of_weights = None if ctx.of_weights is None else ctx.of_weights * grad
        return of_hidden, delivered(ctx.next_functions[1][0], of_weight), of_bias, of_weights, None, None, None, None

    @staticmethod
    def _by_formula(ctx: Context, grad: Tensor) -> list[Tensor | None]:
        if ctx.loop is None:
            raise RuntimeError(
                "a fused loss keeps no inputs for a second derivative inside a checkpoint or other saved-tensor "
                'hooks; compute it outside them, sum the result of reduction="none", or set "loss": false'
            )
        *inputs, frozen = ctx.saved_tensors

        def formula(hidden: Tensor, weight: Tensor, bias: Tensor | None, weights: Tensor) -> Tensor:
            return (ctx.loop.formula(Head(hidden, weight, bias, ctx.dtype, frozen))[0] * weights).sum()

        return differentiate(formula, inputs, ctx.needs_input_grad[:4], grad)


class _PerToken(Node):
    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        ctx.dtype, frozen, ctx.loop, needs, ctx.is_sparse = rest
        ctx.save_for_backward(hidden, weight, bias, frozen)
        seeds = None
        if any(needs):
            seeds = hidden.new_zeros(ctx.loop.loss.differentiable, len(ctx.loop.tokens), dtype=math_dtype(hidden))
            seeds[0] = 1
        values, gradients = ctx.loop.run(Head(hidden, weight, bias, ctx.dtype, frozen), seeds, needs)
        ctx.early = [gradients] if any(needs) and len(ctx.loop.tokens) else []  # the first backward takes them
        return values

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*tensors, frozen), needs = ctx.saved_tensors, ctx.needs_input_grad[:3]

        def head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Head:
            return Head(hidden, weight, bias, ctx.dtype, frozen)

        if torch.is_grad_enabled():
            return *differentiate(lambda *it: ctx.loop.formula(head(*it)), tensors, needs, grad), *[None] * 5
        seeds, early = grad[: ctx.loop.loss.differentiable], ctx.early.pop() if ctx.early else None
        if early is not None and not (seeds[1:].any() | (any(needs[1:]) and (seeds[0] != seeds[0, 0]).any())):
            if not any(needs[1:]):
                early.scale_tokens(seeds[0])
            return *early.finish(seeds[0, 0] if any(needs[1:]) else None), *[None] * 5
        del early
        loop = ctx.loop
        if ctx.is_sparse and len(rows := seeds.any(0).nonzero()[:, 0]) < seeds.shape[1]:
            loop, seeds = loop.narrowed(rows), seeds[:, rows]
        _, gradients = loop.run(head(*tensors), seeds, needs)
        return *gradients.finish(None), *[None] * 5


def by_formula(
    formula: Callable[[Tensor, slice], Tensor],
    logits: Tensor,
    seeds: Tensor | None,
    grads: Tensor | None,
    block_size: int = _BLOCK,
) -> tuple[Tensor, Tensor]:
    """The PyTorch path of a row kernel. `formula(logits[rows], rows)` gives (values, rows) in plain PyTorch.

    With `seeds`, the gradient goes to `grads`: in the returned units if that is `logits` itself, and else as it is.
    """
    count, dtype = logits.shape[0], math_dtype(logits)
    units, values = logits.new_ones(count, dtype=dtype), []
    step = formula_rows(len(logits), logits.shape[1], block_size)
    with torch.set_grad_enabled(seeds is not None), unseen_saves():
        for start in range(0, max(count, 1), step):
            rows = slice(start, start + step)
            block = logits[rows].detach().to(dtype).requires_grad_(seeds is not None)
            value = formula(block, rows)
            values.append(value.detach())
            if seeds is not None and grads is not None:
                (grad,) = torch.autograd.grad(value[: seeds.shape[0]], block, seeds[:, rows])
                if grads is logits:
                    units[rows] = pack_rows(grad.contiguous(), grads[rows])
                else:
                    grads[rows] = grad
    return torch.cat(values, dim=1), units


def formula_rows(count: int, vocabulary: int, block_size: int = _BLOCK) -> int:
    """How many rows `by_formula` takes at a time: so few that its fp32 temporaries stay small beside the logits."""
    return max(min(block_size // vocabulary, -(-count // 8)), 2**10 // vocabulary, 1)


def transformed(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    """The scale, then the softcap."""
    logits = logits if scale == 1 else logits * scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)
