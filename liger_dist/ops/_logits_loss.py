"""Cross-entropy of logits that exist."""

from typing import Any

import torch
from torch import Tensor

from liger_dist.ops._cross_entropy_rows import CrossEntropyRows, RowOptions
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._first_order import first_order
from liger_dist.ops._head import Shard
from liger_dist.ops._layer import Node
from liger_dist.ops._spending import aliases, spent
from liger_dist.ops._tokens import Labels, Tokens
from liger_dist.ops._vocabulary_parallel import ShardRows


def logits_loss(
    logits: Tensor, target: Tensor, ignored: int, reduction: str, options: RowOptions, in_place: bool
) -> tuple[Tensor, Tensor, int]:
    """The reduced loss; the kernel's values, with a column for every token; and how many tokens count.

    It is one node on the row kernel, since the host's time is half of such a loss. `logits_values` does any other.
    """
    labels = Labels(target, ignored, early=True)
    loss, values = _Loss.apply(
        logits, target.to(logits.device, torch.int64, copy=True), labels, reduction, options, in_place
    )
    return loss, values, labels.count()


def _saved_logits(ctx: Any) -> Tensor:
    """With `ctx.in_place` they are given up: another node that has saved them then raises."""
    if ctx.spent:
        raise RuntimeError("in_place=True overwrites the logits, so a second backward (retain_graph=True) has none")
    (logits,), ctx.spent = ctx.saved_tensors, ctx.in_place
    if ctx.in_place:
        torch.autograd.graph.increment_version(logits)
    return logits


class _Loss(Node):
    """The kernel passes over a label that is out of range, so it can start before the labels have been checked."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, labels: Labels, *rest: Any) -> tuple[Tensor, Tensor]:
        reduction, options, in_place = rest
        ctx.keywords, classes = options.keywords() | {"ignored": labels.ignore_index}, logits.shape[-1]
        ctx.target = target.reshape(-1)
        values = kernels("cross_entropy").rows(logits.reshape(-1, classes), ctx.target, None, None, **ctx.keywords)
        loss = values[0].view(target.shape).clone() if reduction == "none" else values[0].sum()
        count = labels.checked(classes)
        ctx.factor, ctx.values = 1 / max(count, 1) if reduction == "mean" else 1.0, values.detach()
        ctx.in_place, ctx.spent = in_place and logits.is_contiguous(), False
        ctx.save_for_backward(*aliases(ctx, logits))
        ctx.mark_non_differentiable(values)
        return loss if ctx.factor == 1 else loss.mul_(ctx.factor), values

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        logits = _saved_logits(ctx)
        over = ctx.in_place or spent(ctx, logits, returned=False) is not None
        flat = logits.reshape(-1, logits.shape[-1])
        grads, seeds = flat if over else flat.new_empty(flat.shape), grad.reshape(-1) if grad.ndim > 1 else grad
        kernels("cross_entropy").rows(
            flat, ctx.target, seeds, grads, known=ctx.values, factor=ctx.factor, **ctx.keywords
        )
        return grads.view(logits.shape), None, None, None, None, None


def logits_values(
    logits: Tensor, tokens: Tokens, options: RowOptions, shard: Shard | None = None, in_place: bool = False
) -> Tensor:
    """(values, counted tokens), from logits that exist."""
    target = tokens.spread(tokens.target).view(-1)
    if shard is None:
        return _OfLogits.apply(logits, tokens, CrossEntropyRows(target, options), in_place)
    rows = ShardRows(target, options, shard, logits.shape[-1])
    return rows.joined(_OfLogits.apply(logits, tokens, rows, in_place), tokens.target)


class _OfLogits(Node):
    """Ignored rows run with class 0, since packing would copy the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tokens, rows: CrossEntropyRows | ShardRows, in_place: bool) -> Tensor:
        ctx.tokens, ctx.rows, ctx.in_place, ctx.spent = tokens, rows, in_place and logits.is_contiguous(), False
        ctx.save_for_backward(logits)
        values, _ = ctx.rows.of_logits(logits.reshape(-1, logits.shape[-1]), slice(None), None, None)
        return values.clone() if tokens.index is None else values[:, tokens.index]

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        logits, tokens = _saved_logits(ctx), ctx.tokens
        flat = logits.detach().reshape(-1, logits.shape[-1])
        grads = flat.detach() if ctx.in_place else flat.new_empty(flat.shape)
        seeds = torch.stack([tokens.spread(seed).view(-1) for seed in grad[: ctx.rows.differentiable]])
        ctx.rows.of_logits(flat, slice(None), seeds, grads)
        if tokens.index is not None:  # an ignored row may hold anything, NaN too
            ignored = ~tokens.spread(torch.ones_like(tokens.target, dtype=torch.bool)).view(-1)
            grads.index_fill_(0, torch.nonzero_static(ignored, size=len(flat) - len(tokens))[:, 0], 0)
        return grads.view(logits.shape), None, None, None
