"""A few values for each row of a formula, computed chunk by chunk: on our kernels where they have one for it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context, may_install_hooks
from liger_dist._internals.subclass import as_usual
from liger_dist.head.lazy.formula import (
    Applied,
    Formula,
    Projected,
    evaluated,
    heads_of,
    padding_of,
    parts,
    port_gradients,
    ports_of,
    projections,
    read_at_padding,
    selected,
    with_projections,
)
from liger_dist.head.lazy.partial import Gap, Partial
from liger_dist.ops._chunks import FormulaRows, Loop, transformed
from liger_dist.ops._cross_entropy import Options, head_cross_entropy
from liger_dist.ops._cross_entropy_rows import CORRECT, ENTROPY, LOSS, CrossEntropyRows, RowOptions
from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._distillation_rows import DistillationRows, Settings, divergence
from liger_dist.ops._head import Head
from liger_dist.ops._node import Node
from liger_dist.ops._tokens import Labels, Tokens

_NO_LABEL = -(2**30)  # so that a negative index is an error, as it is for `gather`


def cross_entropy(logits: Projected, target: Tensor, options: Options) -> Tensor:
    def loss(logits: Projected, target: Tensor) -> Tensor:
        head = logits.head()
        tokens = Labels(target, options.ignore_index).tokens(head.vocabulary, logits.origin.device)
        return head_cross_entropy(head, tokens, options, logits.origin.scratch_mib)

    counted = target.to(logits.origin.device) != options.ignore_index
    if options.reduction == "none":
        return _per_token(logits, loss, target, counted=counted)
    return _computed(loss, logits if padding_of(logits, counted) is None else read_at_padding(logits), target)


def logprobs(logits: Projected, target: Tensor) -> Tensor:
    return _per_token(logits, lambda logits, target: 0 - _on_kernel(logits, logits.head(), target)[LOSS], target)


def picked_and_logsumexp(logits: Projected, target: Tensor) -> Tensor:
    """(rows, 2). Their difference is the kernel's log-probability, in its value and in its gradient."""

    def both(logits: Projected, target: Tensor) -> Tensor:
        loss = _on_kernel(logits, head := logits.head(), target)[LOSS]
        return torch.stack((picked := _picked(logits, head, target), picked + loss), 1)

    return _per_token(logits, both, target)


def logsumexp(formula: Formula) -> Tensor:
    if isinstance(formula, Projected):
        return _logsumexp_and_entropy(formula)[:, 0]
    return _by_rows(formula, lambda block: block.logsumexp(1, keepdim=True), 1)[:, 0]


def argmax(formula: Formula) -> Tensor:
    with torch.no_grad():
        if not isinstance(formula, Projected):
            return _by_rows(formula, lambda block: block.argmax(1, keepdim=True), 1)[:, 0]
        return _per_token(formula, lambda logits: _on_kernel(logits, logits.head(), predict=True)[CORRECT])


def gathered(formula: Formula, index: Tensor) -> Tensor:
    return _by_rows(formula, lambda block, index: block.gather(1, index.to(block.device)), index.shape[1], index)


def top(formula: Formula, count: int) -> Tensor:
    """(rows, 2 * count): the largest values, and then their places."""
    return _by_rows(formula, lambda block: torch.cat(block.topk(count), 1), 2 * count)


def summed(formula: Formula) -> Tensor:
    """Over the vocabulary. Entropy and the divergences are known by their values, however a script spells them."""
    if isinstance(formula, Projected) and formula.softcap is None:
        return _per_token(formula, _sum_of_linear)
    sides = list({(it.product, it.scale, it.softcap): it for it in projections(formula)}.values())
    is_smooth = all(isinstance(it, Projected) or (isinstance(it, Applied) and it.is_smooth) for it in parts(formula))
    if is_smooth and len(sides) == len({it.product for it in sides}) <= 2:
        sides.sort(key=lambda it: it.port is None)
        found = _as_entropy(formula, *sides) if len(sides) == 1 else _as_divergence(formula, *sides)
        if found is not None:
            return found
    return _by_rows(formula, lambda block: block.sum(1, keepdim=True), 1)[:, 0]


def _computed(compute: Callable[..., Tensor], formula: Formula, *operands: Tensor) -> Tensor:
    for part in projections(formula):
        part.origin.begin_use()
        part.origin.is_differentiated |= part.port is not None and torch.is_grad_enabled()
    with torch.autocast(part.origin.device.type, enabled=False):
        return compute(formula, *operands)


def _per_token(formula: Formula, compute: Callable[..., Tensor], *operands: Tensor, counted: Any = None) -> Tensor:
    """`compute(formula, *operands)`, all with one row a token. What lies at dropped padding waits for a reader."""
    if (missing := padding_of(formula, counted)) is None:
        return _computed(compute, formula, *operands)

    origins = [it.origin for it in projections(formula) if it.origin.padding is not None]
    if is_real := any(it.padding is not None and it.padding.again is not None for it in origins):

        def of_rows(rows: Tensor, formula: Formula) -> Tensor:
            return compute(selected(formula, rows), *(it[rows.to(it.device)] for it in operands))

        kept, dropped = (~missing).nonzero()[:, 0], missing.nonzero()[:, 0]
        at_padding = partial(_at_padding, partial(of_rows, dropped))
        found = _computed(partial(of_rows, kept), formula)
        values = _Spread.apply(found, kept, dropped, formula, at_padding, *ports_of(formula))
        gap = Gap(partial(_fill, values.data, dropped, at_padding, formula), is_real)
    else:
        values, gap = _computed(compute, formula, *operands), Gap(partial(read_at_padding, formula), is_real)
        for origin in origins:
            origin.uses.watch(gap)
    flags = missing.to(values.device).view(-1, *[1] * (values.ndim - 1)).expand(values.shape).contiguous()
    return Partial.of(values, flags, [gap])


def _at_padding(compute: Callable[[Formula], Tensor], formula: Formula) -> Tensor:
    return _computed(compute, read_at_padding(formula))


def _fill(memory: Tensor, dropped: Tensor, at_padding: Callable[[Formula], Tensor], formula: Formula) -> None:
    with as_usual(), torch.no_grad():
        values = at_padding(formula)
    with torch.inference_mode():
        memory[dropped.to(memory.device)] = values


class _Spread(Node):
    """The values of the kept rows among all. Those of the others are computed in backward, if they get a gradient."""

    @staticmethod
    def forward(ctx: Context, found: Tensor, kept: Tensor, dropped: Tensor, *rest: Any) -> Tensor:
        ctx.kept, ctx.dropped, (ctx.formula, ctx.at_padding, *_) = kept.to(found.device), dropped.to(found.device), rest
        return found.new_ones(len(kept) + len(dropped), *found.shape[1:]).index_copy_(0, ctx.kept, found)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        there, ports = grad[ctx.dropped], ports_of(ctx.formula)
        found = port_gradients(ctx.formula, ctx.at_padding, there) if there.any() else [None] * len(ports)
        return grad[ctx.kept], None, None, None, None, *found


def _by_rows(formula: Formula, function: Callable[..., Tensor], values: int, *operands: Tensor) -> Tensor:
    """(rows, values), which `function` gives for a block of rows, in PyTorch. At most one product has a gradient."""

    def compute(formula: Formula, *operands: Tensor) -> Tensor:
        first, others = max(projections(formula), key=lambda part: part.port is not None), heads_of(formula)
        head = others.pop(first.product)

        def of_block(logits: Tensor, span: slice) -> Tensor:
            products = {key: other.formula(other.hidden[span]) for key, other in others.items()}
            block = evaluated(formula, {first.product: logits} | products, span)
            return function(block, *(it[span] for it in operands)).to(logits.dtype).T

        return Loop(_all_rows(head), FormulaRows(of_block, values), first.origin.scratch_mib).per_token(head).T

    return _per_token(formula, compute, *operands)


def _on_kernel(logits: Projected, head: Head, target: Tensor | None = None, **options: Any) -> Tensor:
    """The values of `CrossEntropyRows`."""
    device = logits.origin.device
    tokens = _all_rows(head) if target is None else Labels(target, _NO_LABEL).tokens(head.vocabulary, device)
    rows = CrossEntropyRows(tokens.target, RowOptions(**logits.transform, **options))
    return tokens.spread(Loop(tokens, rows, logits.origin.scratch_mib).per_token(head, "sparse"))


def _logsumexp_and_entropy(logits: Projected) -> Tensor:
    """(rows, 2). Whoever asks for one often asks for the other."""

    def both(logits: Projected) -> Tensor:
        values = _on_kernel(logits, head := logits.head(), entropy=True)
        return torch.stack((_picked(logits, head, _all_rows(head).target) + values[LOSS], values[ENTROPY]), 1)

    known = logits.known if may_install_hooks() else {}  # a checkpoint must compute the same in both of its runs
    if "entropy" not in known:
        known["entropy"] = _per_token(replace(logits), both)
    return known["entropy"]


def _sum_of_linear(logits: Projected) -> Tensor:
    head = logits.head().joined()
    dtype = math_dtype(head.hidden)
    total = head.hidden.to(dtype) @ head.weight.sum(0, dtype=dtype)
    return logits.scale * (total if head.bias is None else total + head.bias.sum(dtype=dtype))


def _as_entropy(formula: Formula, logits: Projected) -> Tensor | None:
    """Scripts write it as the sum of `p * log(p)`, or with the sum of `p * logits`."""
    found, (sample,) = _on_samples(formula, logits)
    entropy = -(sample.softmax(1) * sample.log_softmax(1)).sum(1)
    if (factor := _ratio(found, entropy)) is not None:
        return factor * _logsumexp_and_entropy(logits)[:, 1]
    if (factor := _ratio(found, sample.logsumexp(1) - entropy)) is not None:
        both = _logsumexp_and_entropy(logits)
        return factor * (both[:, 0] - both[:, 1])
    return None


def _as_divergence(formula: Formula, student: Projected, teacher: Projected) -> Tensor | None:
    """Either KL, or a Jensen-Shannon divergence whose `beta` is one of the formula's numbers."""
    found, (ours, theirs) = _on_samples(formula, student, teacher)
    numbers = {it for part in parts(formula) if isinstance(part, Applied) for it in part.operands if type(it) is float}
    for beta in (0.0, 1.0, *sorted(number for number in numbers if 1e-3 <= number <= 1 - 1e-3)):
        factor = _ratio(found, divergence(ours.log_softmax(1), theirs.log_softmax(1), beta))
        if factor is not None and student.origin.device == teacher.origin.device:
            return factor * _jensen_shannon(student, teacher, beta)
    return None


def _jensen_shannon(student: Projected, teacher: Projected, beta: float) -> Tensor:
    """As `ops.jsd`. The teacher is a constant."""

    def compute(both: Applied) -> Tensor:
        ours, theirs, _ = both.operands
        settings = Settings(beta, **ours.transform, teacher_scale=theirs.scale, teacher_softcap=theirs.softcap)
        tokens = _all_rows(head := ours.head())
        rows = DistillationRows(theirs.head(), None, tokens, settings)
        return Loop(tokens, rows, ours.origin.scratch_mib).per_token(head, "uniform")[0]

    return _per_token(Applied(divergence, (student, teacher, beta)), compute)


def _on_samples(formula: Formula, *sides: Projected) -> tuple[Tensor, list[Tensor]]:
    """Its sums, and each side's logits. These run from flat to so peaked that an epsilon in a logarithm shows."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(len(sides), 5, 13, dtype=torch.float64, device="cpu", generator=generator)
    samples = [*noise * noise.new_tensor([0.3, 1, 3, 10, 30])[:, None]]
    bare = with_projections(formula, lambda part: replace(part, scale=1.0, softcap=None))
    return evaluated(bare, {side.product: it for side, it in zip(sides, samples, strict=True)}).sum(1), samples


def _ratio(found: Tensor, known: Tensor) -> float | None:
    """The number by which they differ, if there is one. A script's constants may have been rounded to fp32."""
    factor = float(found @ known / (known @ known))
    is_multiple = math.isfinite(factor) and torch.allclose(found, factor * known, rtol=1e-5, atol=1e-9 * abs(factor))
    return factor if is_multiple and factor else None


def _all_rows(head: Head) -> Tokens:
    return Tokens(head.hidden.shape[:1], None, head.hidden.new_zeros(len(head.hidden), dtype=torch.int64))


def _picked(logits: Projected, head: Head, target: Tensor) -> Tensor:
    """One logit of each row, with no GEMM."""
    target = target.to(head.hidden.device)
    frozen = None if head.frozen is None else head.frozen[target]
    weight = replace(head, weight=head.weight[target], frozen=frozen).joined().weight
    picked = (head.hidden.to(head.dtype)[:, None] @ weight.to(head.dtype)[..., None]).flatten()
    picked = picked.to(math_dtype(picked))
    return _UnlessZero.apply(
        transformed(picked if head.bias is None else picked + head.bias[target], **logits.transform)
    )


class _UnlessZero(torch.autograd.Function):
    """A picked logit's gradient cancels in a log-probability, and would cost a buffer of the weight's size."""

    @staticmethod
    def forward(ctx: Context, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensor | None:
        return grad if torch.is_grad_enabled() or grad.any() else None
