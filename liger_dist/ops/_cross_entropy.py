"""`linear_cross_entropy` and `cross_entropy`."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_dist._internals.tracing import outside_compiler
from liger_dist._types import Kwargs
from liger_dist.config import nearest
from liger_dist.ops._chunks import Loop
from liger_dist.ops._cross_entropy_rows import CORRECT, LOSS, Z_LOSS, CrossEntropyRows, RowOptions
from liger_dist.ops._dispatch import math_dtype, plain_numbers
from liger_dist.ops._head import Head
from liger_dist.ops._head_gradients import Summing
from liger_dist.ops._layer import fusable
from liger_dist.ops._logits_loss import logits_loss, logits_values
from liger_dist.ops._tokens import Labels, Tokens
from liger_dist.ops._vocabulary_parallel import shard_in, split_head_values


class CrossEntropyOutput(NamedTuple):
    """What the two ops return with `return_z_loss` or `return_accuracy`. The one not asked for is None."""

    loss: Tensor  # includes the z-loss
    z_loss: Tensor | None  # detached; weighted and reduced as the loss is
    accuracy: Tensor | None  # the share of counted tokens whose argmax is the target; 0 or 1 a token with "none"


class PredictingOutput(NamedTuple):
    """What they return with `return_predicted`."""

    loss: Tensor
    z_loss: Tensor | None
    accuracy: Tensor | None
    predicted: Tensor  # each token's argmax, or -1 where it is ignored


@dataclass(frozen=True)
class Options:
    """The keywords of both ops."""

    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    class_weight: Tensor | None = None
    token_weight: Tensor | None = None
    z_loss: float = 0.0
    scale: float = 1.0
    softcap: float | None = None
    scale_by_probability: bool = False
    return_z_loss: bool = False
    return_accuracy: bool = False
    return_predicted: bool = False

    def rows(self, tokens: Tokens, vocabulary: int, dtype: torch.dtype) -> CrossEntropyRows:
        if self.token_weight is not None and self.token_weight.shape != tokens.shape:
            found = tuple(self.token_weight.shape)
            raise ValueError(f"token_weight must have the labels' shape {tuple(tokens.shape)}, not {found}")
        weight = self.class_weight
        if weight is not None:
            if weight.shape != (vocabulary,):
                raise ValueError(f"class_weight must be ({vocabulary},), one a class, not {tuple(weight.shape)}")
            if weight.requires_grad and torch.is_grad_enabled():
                raise ValueError("class_weight gets no gradient, as in PyTorch; detach it, or use token_weight")
            weight = weight.detach().to(tokens.target.device, dtype, copy=True).contiguous()
            if self.reduction == "mean":  # so that all terms, the z-loss too, are then divided by the count
                total = tokens.masked(weight[tokens.target]).sum()
                weight = torch.where(total == 0, 0, weight * (tokens.divisor() / total))
        return CrossEntropyRows(tokens.target, self.row_options(vocabulary, weight))

    def row_options(self, vocabulary: int, class_weight: Tensor | None) -> RowOptions:
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", not {self.reduction!r}')
        settings = self.label_smoothing, self.z_loss, self.scale, self.softcap, self.scale_by_probability
        if self.return_predicted and vocabulary > 2**24:  # the class travels as an fp32 value
            raise ValueError(f"return_predicted takes at most 2**24 classes, not {vocabulary}; use `argmax`")
        return RowOptions(class_weight, *settings, self.return_accuracy, predict=self.return_predicted)


@outside_compiler
@plain_numbers
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    loss_scratch_mib: float = 1024,
    accumulate_fp32: bool = False,
    group: Any = None,
    **options: Any,
) -> Any:
    """`cross_entropy(F.linear(hidden, weight, bias), target, **options)`, chunk by chunk.

    hidden: (..., width); weight: (vocabulary, width); target: (...). Any strides. The logits take at most
    `loss_scratch_mib`. Gradients are computed in forward, for those of hidden, weight and bias that need one;
    `reduction="none"` computes the logits again in backward instead. `accumulate_fp32` sums the weight's gradient in
    an fp32 buffer.

    With a process `group`, the weight and the bias are this rank's rows of the whole, in the order of the ranks. All
    pass the same hidden states and labels, and get the same loss and the same gradient of the hidden states.
    """
    summing: Summing = "fp32" if accumulate_fp32 else "fine"
    return _linear_loss(hidden, weight, target, bias, loss_scratch_mib, summing, group, **options)


def _linear_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    scratch_mib: float,
    summing: Summing,
    group: Any = None,
    /,
    **options: Any,
) -> Any:
    settings = _options(options)
    shard = None if group is None else shard_in(group, len(weight), target, hidden.device)
    head = Head.checked(hidden, weight, bias, target.shape)
    head = head if shard is None else replace(head, shard=shard)
    tokens = Labels(target, settings.ignore_index).tokens(head.classes, hidden.device)
    return head_cross_entropy(head, tokens, settings, scratch_mib, summing)


linear_loss = outside_compiler(plain_numbers(_linear_loss))


def head_cross_entropy(
    head: Head, tokens: Tokens, options: Options, scratch_mib: float, summing: Summing = "fine", divisor: Any = None
) -> Any:
    """Dividing the loss here, and not afterwards, spares backward a pass over the weight's gradient."""
    dtype = math_dtype(head.hidden)
    rows = options.rows(tokens, head.classes, dtype)
    loop = Loop(tokens, rows, scratch_mib, summing)
    weights = divided(_weights(tokens, options, dtype), divisor.reshape(()) if isinstance(divisor, Tensor) else divisor)
    if head.shard is not None:
        return _result(tokens, options, weights, split_head_values(head, tokens, rows.options, scratch_mib, summing))
    if options.reduction == "none":
        return _result(tokens, options, weights, loop.per_token(head))
    loss, values = loop.summed(head, weights)
    return _result(tokens, options, weights, values, loss)


@outside_compiler
@plain_numbers
def cross_entropy(logits: Tensor, target: Tensor, *, in_place: bool = False, group: Any = None, **options: Any) -> Any:
    """`F.cross_entropy(softcap * tanh(scale * logits / softcap), target, ...)`, computed and returned in fp32.

    logits: (..., classes), or PyTorch's (batch, classes, ...); target: class indices. Keeps the logits for backward,
    and no copy of them. With every label ignored the loss is 0. The options:

    ignore_index=-100, reduction="mean", label_smoothing=0.0, class_weight=None: PyTorch's (its `weight` is the last).
    token_weight=None: multiplies each token's loss. The mean still divides by the count, or by the class weights.
    z_loss=0.0: adds `z_loss * logsumexp(logits)²` to each token's loss. Its mean always divides by the count.
    scale=1.0, softcap=None: as above.
    scale_by_probability=False: multiplies each token's loss by the detached probability of its target.
    return_z_loss=False, return_accuracy=False: return the named tuple `(loss, z_loss, accuracy)`.
    return_predicted=False: adds `predicted` to that tuple: each token's argmax, or -1 where it is ignored.
    in_place=False: the last backward overwrites contiguous logits, even those that you still hold.
    group=None: a process group, of which each rank has consecutive classes, in the last dimension, and all the labels.
    """
    settings = _options(options)
    logits = _classes_last(logits, target.shape, may_move=group is None)
    dtype, classes = math_dtype(logits), logits.shape[-1]
    if (
        group is None
        and settings.class_weight is None
        and settings.token_weight is None
        and fusable(logits)
        and logits.numel()
    ):
        return _in_one_node(logits, target, settings, in_place)
    shard = None if group is None else shard_in(group, classes, target, logits.device)
    classes = classes if shard is None else shard.classes
    tokens = Labels(target, settings.ignore_index).tokens(classes, logits.device)
    values = logits_values(logits, tokens, settings.rows(tokens, classes, dtype).options, shard, in_place)
    return _result(tokens, settings, _weights(tokens, settings, dtype), values)


def divided(values: Tensor, divisor: Any) -> Tensor:
    """By transformers' `num_items_in_batch`: None, a number, or a tensor on any device."""
    if divisor is None:
        return values
    return values / (divisor.to(values.device) if isinstance(divisor, Tensor) else divisor)


def _in_one_node(logits: Tensor, target: Tensor, options: Options, in_place: bool) -> Any:
    rows, each = options.row_options(logits.shape[-1], None), options.reduction == "none"
    loss, values, count = logits_loss(logits, target, options.ignore_index, options.reduction, rows, in_place)
    if not options.return_z_loss and not options.return_accuracy and not options.return_predicted:
        return loss
    z_loss = accuracy = None
    best = values[CORRECT].view(target.shape)
    if options.return_z_loss:
        z_loss = values[Z_LOSS].view(target.shape).clone() if each else values[Z_LOSS].sum()
        z_loss = z_loss / max(count, 1) if options.reduction == "mean" else z_loss
    if options.return_accuracy:
        correct = ((best == target.to(best.device)) & (best >= 0)).float() if options.return_predicted else best.clone()
        accuracy = correct if each else correct.sum() / max(count, 1)
    if options.return_predicted:
        return PredictingOutput(loss, z_loss, accuracy, best.long())
    return CrossEntropyOutput(loss, z_loss, accuracy)


def _options(keywords: Kwargs) -> Options:
    for key in keywords:
        if key not in Options.__dataclass_fields__:
            known = list(Options.__dataclass_fields__)
            raise TypeError(f"unknown option {key!r}{nearest(key, known)}; the options are {', '.join(known)}")
    return Options(**keywords)


def _classes_last(logits: Tensor, labels: torch.Size, may_move: bool) -> Tensor:
    shape = tuple(logits.shape)
    if not logits.is_floating_point():
        raise TypeError(f"logits must be floating-point, not {logits.dtype}")
    last = bool(shape) and shape[:-1] == labels
    second = may_move and logits.ndim > 2 and shape[:1] + shape[2:] == labels
    if last and second:
        raise ValueError(f"the classes of logits {shape} could be second or last; flatten to (tokens, classes)")
    if not last and not second:
        raise ValueError(f"labels {tuple(labels)} don't match logits {shape}; give one class index for each row")
    return logits if last else logits.movedim(1, -1)


def _weights(tokens: Tokens, options: Options, dtype: torch.dtype) -> Tensor:
    """What each counted token's loss is multiplied by."""
    weights = tokens.weights(dtype, mean=options.reduction == "mean")
    if options.token_weight is not None:
        weights = weights * tokens.pick(options.token_weight.to(weights.device)).to(dtype)
    return weights


def _result(tokens: Tokens, options: Options, weights: Tensor, values: Tensor, loss: Tensor | None = None) -> Any:
    def reduce(terms: Tensor) -> Tensor:
        return tokens.spread(terms) if options.reduction == "none" else tokens.masked(terms).sum()

    loss = reduce(values[LOSS] * weights) if loss is None else loss
    if not options.return_z_loss and not options.return_accuracy and not options.return_predicted:
        return loss
    z_loss = accuracy = None
    best = values[CORRECT].detach() if options.return_accuracy or options.return_predicted else None
    if options.return_z_loss:
        z_loss = reduce(values[Z_LOSS] * weights).detach() if options.z_loss else torch.zeros_like(loss)
    if options.return_accuracy and best is not None:
        correct = reduce((best == tokens.target).to(best.dtype) if options.return_predicted else best)
        accuracy = correct if options.reduction == "none" else correct / tokens.divisor()
    if options.return_predicted and best is not None:
        return PredictingOutput(loss, z_loss, accuracy, tokens.spread(best.long() + 1) - 1)
    return CrossEntropyOutput(loss, z_loss, accuracy)
