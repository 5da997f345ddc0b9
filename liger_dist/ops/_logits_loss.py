"""Cross-entropy of logits that exist."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist._internals.compiled_autograd import Replay
from liger_dist._internals.tracing import is_traced, keeps_graph
from liger_dist.ops._cross_entropy_rows import CrossEntropyRows, RowOptions
from liger_dist.ops._dispatch import kernels, math_dtype, without_autocast
from liger_dist.ops._donation import aliases, donated, with_those_of_aliases
from liger_dist.ops._head import Shard
from liger_dist.ops._layer import Node, differentiate
from liger_dist.ops._tokens import Labels, Tokens
from liger_dist.ops._vocabulary_parallel import ShardRows


def logits_loss(
    logits: Tensor, target: Tensor, ignored: int, reduction: str, options: RowOptions, in_place: bool
) -> tuple[Tensor, Tensor, int]:
    """The reduced loss; the kernel's values, with a column for every token; and how many tokens count.

    It is one node on the row kernel, since the host's time is half of such a loss. `logits_values` does any other.
    """
    labels = Labels(target, ignored, early=True)
    loss, values, _ = _Loss.apply(
        logits, target.to(logits.device, torch.int64, copy=True), labels, reduction, options, in_place
    )
    return loss, values, labels.count()


def _given_up(ctx: Context, logits: Tensor) -> bool:
    """Whether `ctx.in_place` lets this backward overwrite them. Another node that has saved them then raises."""
    if not ctx.in_place or keeps_graph() or type(ctx) is Replay:
        return False
    torch.autograd.graph.increment_version(logits)
    return True


def _formula(tokens: Tokens, rows: CrossEntropyRows | ShardRows, logits: Tensor) -> Tensor:
    """(values, counted tokens). `rows` has a target for every token, and an ignored one's logits may be anything."""
    flat = logits.reshape(-1, logits.shape[-1]).to(math_dtype(logits))
    counted = tokens.spread(torch.ones_like(tokens.target, dtype=torch.bool)).bool().reshape(-1, 1)
    with without_autocast(logits):
        values = rows.plain_values(flat.where(counted, 0))
    return tokens.masked(values) if tokens.index is None else values[:, tokens.index]


class _Loss(Node):
    """The kernel passes over a label that is out of range, so it can start before the labels have been checked."""

    @staticmethod
    def forward(ctx: Context, logits: Tensor, target: Tensor, labels: Labels, *rest: Any) -> tuple[Tensor, ...]:
        reduction, options, in_place = rest
        ctx.keywords, classes = options.keywords() | {"ignored": labels.ignore_index}, logits.shape[-1]
        ctx.target = target.reshape(-1)
        values = kernels("cross_entropy").rows(logits.reshape(-1, classes), ctx.target, None, None, **ctx.keywords)
        loss = values[0].view(target.shape).clone() if reduction == "none" else values[0].sum()
        count = labels.checked(classes)
        ctx.factor, ctx.values = 1 / max(count, 1) if reduction == "mean" else 1.0, values.detach()
        ctx.in_place, ctx.options, (alias,) = in_place and logits.is_contiguous(), options, aliases(ctx, logits)
        ctx.save_for_backward(alias)
        ctx.mark_non_differentiable(values)
        return loss if ctx.factor == 1 else loss.mul_(ctx.factor), values, alias

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, _: None, of_alias: Tensor | None) -> tuple[Tensor | None, ...]:
        compute = _Loss._by_formula if torch.is_grad_enabled() else _Loss._by_kernel
        found = None if grad is None else compute(ctx, grad)
        return *with_those_of_aliases([found], [of_alias]), None, None, None, None, None

    @staticmethod
    def _by_formula(ctx: Context, grad: Tensor) -> Tensor | None:
        counted = ctx.target != ctx.keywords["ignored"]
        tokens = Tokens(counted.shape, None, ctx.target.where(counted, 0), counted)
        formula = partial(_formula, tokens, CrossEntropyRows(tokens.target, ctx.options))
        seeds = (grad.reshape(-1) * ctx.factor).expand(counted.shape)
        return differentiate(lambda logits: formula(logits)[0], ctx.saved_tensors, (True,), seeds)[0]

    @staticmethod
    def _by_kernel(ctx: Context, grad: Tensor) -> Tensor:
        (logits,) = ctx.saved_tensors
        over = _given_up(ctx, logits) or donated(ctx, logits) is not None
        flat = logits.reshape(-1, logits.shape[-1])
        grads, seeds = flat if over else flat.new_empty(flat.shape), grad.reshape(-1) if grad.ndim > 1 else grad
        kernels("cross_entropy").rows(
            flat, ctx.target, seeds, grads, known=ctx.values, factor=ctx.factor, **ctx.keywords
        )
        return grads.view(logits.shape)


def logits_values(
    logits: Tensor, tokens: Tokens, options: RowOptions, shard: Shard | None = None, in_place: bool = False
) -> Tensor:
    """(values, counted tokens), from logits that exist."""
    target = tokens.spread(tokens.target).reshape(-1)
    rows = CrossEntropyRows(target, options) if shard is None else ShardRows(target, options, shard, logits.shape[-1])
    if tokens.counted is not None or is_traced(logits):
        values = _formula(tokens, rows, logits)
    else:
        values = _OfLogits.apply(logits, tokens, rows, in_place)
    return rows.joined(values, tokens.target) if isinstance(rows, ShardRows) else values


class _OfLogits(Node):
    """Ignored rows run with class 0, since packing would copy the logits."""

    @staticmethod
    def forward(
        ctx: Context, logits: Tensor, tokens: Tokens, rows: CrossEntropyRows | ShardRows, in_place: bool
    ) -> Tensor:
        ctx.tokens, ctx.rows, ctx.in_place = tokens, rows, in_place and logits.is_contiguous()
        ctx.save_for_backward(logits)
        values, _ = ctx.rows.of_logits(logits.reshape(-1, logits.shape[-1]), slice(None), None, None)
        return values.clone() if tokens.index is None else values[:, tokens.index]

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (logits,), tokens = ctx.saved_tensors, ctx.tokens
        if torch.is_grad_enabled():
            return *differentiate(partial(_formula, tokens, ctx.rows), (logits,), (True,), grad), None, None, None
        flat = logits.detach().reshape(-1, logits.shape[-1])
        grads = flat.detach() if _given_up(ctx, logits) else flat.new_empty(flat.shape)
        seeds = torch.stack([tokens.spread(seed).view(-1) for seed in grad[: ctx.rows.differentiable]])
        ctx.rows.of_logits(flat, slice(None), seeds, grads)
        if tokens.index is not None:  # an ignored row may hold anything, NaN too
            ignored = ~tokens.spread(torch.ones_like(tokens.target, dtype=torch.bool)).view(-1)
            grads.index_fill_(0, torch.nonzero_static(ignored, size=len(flat) - len(tokens))[:, 0], 0)
        return grads.view(logits.shape), None, None, None
