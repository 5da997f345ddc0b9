"""Attention within documents: on torch's variable-length FlashAttention, or on our kernels where that falls short."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from liger_dist._internals.attention import Bounds, flash_backward, flash_forward, has_flash
from liger_dist._internals.autograd import Context
from liger_dist._internals.tracing import is_traced, outside_compiler
from liger_dist.ops._dispatch import autocast_dtype, kernels, math_dtype, on_triton, plain_numbers, without_autocast
from liger_dist.ops._documents import Documents, KeyRanges
from liger_dist.ops._layer import Node, check_device, check_input, differentiate
from liger_dist.ops._low_rank import Seed, is_dropped

# The PyTorch path's scores: so many queries at a time, or eight times that on a GPU, and at most so many elements.
BLOCK_QUERIES, _SCORES = 128, 2**24
LARGEST_FLASH_HEAD = 256
# With fewer tokens in all or in the longest document, attention is too little of a step to compile Hopper's kernels.
HOPPER_TOKENS, HOPPER_LENGTH = 4096, 1024


@dataclass(frozen=True)
class Pattern:
    documents: Documents
    scale: float
    causal: bool = True
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0  # of the weights, below 1
    seed: Seed = 0  # of that dropout
    own_ranges: KeyRanges | None = None  # in place of `causal` and `window`

    @property
    def ranges(self) -> KeyRanges:
        return self.own_ranges or self.documents.ranges(self.causal, self.window)

    @property
    def is_plain(self) -> bool:
        return self.softcap is None and not self.dropout and self.own_ranges is None

    @property
    def threshold(self) -> int:
        return int(self.dropout * 2**31)


@outside_compiler
@plain_numbers
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    causal: bool = True,
    window: int | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.T) @ v` for each head, within each document, with no tokens × tokens mask.

    q: (tokens, heads, size). k, v: (tokens, fewer or as many heads, size), each shared by consecutive heads of q.
    cu_seqlens: where each document starts, then `tokens`; by default all is one document. On a GPU it is read once,
    which waits for the device; a list or a CPU tensor does not.
    window: a token sees those fewer than `window` places away, itself included. sinks: (heads,), a logit that joins
    each softmax and has no value. scale: by default `size ** -0.5`. Keeps its inputs, its result, and one float for
    each token and head.
    """
    if (dtype := autocast_dtype(q)) is not None and q.dtype != torch.float64:
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    _check(q, k, v, sinks)
    if window is not None and (type(window) is not int or window < 1):
        raise ValueError(f"window must be a positive integer, which counts the token itself, or None, not {window!r}")
    if isinstance(scale, Tensor) or (scale is not None and not math.isfinite(scale)):
        raise ValueError(f"scale must be a finite number, not {scale!r}; multiply q by a learnt one")
    scale = q.shape[2] ** -0.5 if scale is None else float(scale)
    if is_traced(q):
        return _with_a_mask(q, k, v, sinks, cu_seqlens, scale, causal, window)
    return attend(q, k, v, sinks, Pattern(Documents.of(_bounds(cu_seqlens, len(q)), q.device), scale, causal, window))[
        0
    ]


def attend(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern, known: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp as (heads, tokens). A recompute passes the two as `known`."""
    return _Attention.apply(q, k, v, sinks, pattern, known)


def attention_forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern) -> tuple[Tensor, Tensor]:
    """The same two outside autograd, for a caller under `no_grad`."""
    k, v = whole_keys(pattern.documents, k, v)
    if _on_hopper(q, pattern):
        out, lse = kernels("warp_attention").forward(q, k, v, _for_our_kernel(pattern, q.device))
    elif _on_flash(q, pattern):
        out, lse = flash_forward(q, k, v, *_for_flash(pattern, q.device))
    elif _on_our_kernel(q, pattern):
        out, lse = kernels("attention").forward(q, k, v, _for_our_kernel(pattern, q.device))
    else:
        return _blockwise(q, k, v, sinks, pattern)
    if sinks is None:
        return out, lse
    total = torch.logaddexp(lse, sinks.float()[:, None])
    return out.mul_((lse - total).exp_().T[..., None]), total


def whole_keys(documents: Documents, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """With a shared prefix in each document that has it. Backward makes these again, so only the others are kept."""
    return (k, v) if documents.copies is None else (documents.copies.repeated(k), documents.copies.repeated(v))


def flash_bounds(documents: Documents, device: torch.device) -> Bounds:
    keys = documents.whole or documents
    return documents.cu_seqlens.to(device), keys.cu_seqlens.to(device), documents.longest, keys.longest


def _check(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
    check_input("q", q)
    shapes = f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
    if q.ndim != 3 or k.ndim != 3 or k.shape != v.shape or q.shape[::2] != k.shape[::2] or not q.shape[2]:
        raise ValueError(f"{shapes} must be (tokens, heads, size), and differ only in q's heads; flatten the batch")
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(f"{shapes}: the heads of q must be a multiple of those of k")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}; cast them to one type")
    if sinks is not None and sinks.shape != q.shape[1:2]:
        raise ValueError(f"sinks must be ({q.shape[1]},), one for each head of q, not {tuple(sinks.shape)}")
    for name, tensor in (("k", k), ("v", v), ("sinks", sinks)):
        if tensor is not None:
            check_device(name, tensor, q)


def _bounds(cu_seqlens: Any, tokens: int) -> list[int]:
    """Without the empty documents."""
    given = torch.as_tensor([0, tokens] if cu_seqlens is None else cu_seqlens)
    if given.ndim != 1 or given.is_floating_point() or given.dtype == torch.bool:
        raise TypeError(f"cu_seqlens must be one row of integers, not {given.dtype} of shape {tuple(given.shape)}")
    bounds = given.tolist()
    if bounds[:1] != [0] or bounds[-1] != tokens or bounds != sorted(bounds):
        raise ValueError(f"cu_seqlens must rise from 0 to the {tokens} tokens; it is the running sum of the lengths")
    return list(dict.fromkeys(bounds))


class _Attention(Node):
    """A sink is folded into the result and the log-sum-exp. From those two, backward is that of plain attention."""

    @staticmethod
    def forward(
        ctx: Context, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern, known: Any
    ) -> Any:
        out, lse = known or attention_forward(q, k, v, sinks, pattern)
        ctx.pattern = pattern
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        pattern = ctx.pattern
        if grad is None:
            return (None,) * 6
        if torch.is_grad_enabled():
            formula = partial(_formula, pattern)
            return *differentiate(formula, (q, k, v, sinks), ctx.needs_input_grad[:4], grad), None, None
        k, v = whole_keys(pattern.documents, k, v)
        if _on_hopper(q, pattern):
            grads = kernels("warp_attention").backward(grad, q, k, v, out, lse, _for_our_kernel(pattern, q.device))
        elif _on_flash(q, pattern):
            grads = flash_backward(grad.contiguous(), q, k, v, out, lse, *_for_flash(pattern, q.device))
        elif _on_our_kernel(q, pattern):
            grads = kernels("attention").backward(grad, q, k, v, out, lse, _for_our_kernel(pattern, q.device))
        else:
            grads = _blockwise_backward(grad, q, k, v, out, lse, pattern)
        if (copies := pattern.documents.copies) is not None:
            grads = grads[0], *map(copies.summed, grads[1:])
        of_sinks = None
        if ctx.needs_input_grad[3]:
            along = (grad * out).sum(-1, dtype=lse.dtype)
            of_sinks = -((sinks.to(lse.dtype)[:, None] - lse).exp_() * along.T).sum(1)
        return *grads, of_sinks, None, None


def _on_hopper(q: Tensor, pattern: Pattern) -> bool:
    """A later FlashAttention that the user has activated stays."""
    (tokens, heads, size), documents = q.shape, pattern.documents
    if tokens < HOPPER_TOKENS or not q.is_cuda or (documents.whole or documents).longest < HOPPER_LENGTH:
        return False
    fits = q.dtype == torch.bfloat16 and size in (64, 128) and heads > 0 and pattern.scale > 0
    is_ours = pattern.softcap is None and not pattern.dropout and current_flash_attention_impl() is None
    return fits and is_ours and kernels("hopper").WARPS_APART and kernels("card").generation(q.device) == 9


def _on_flash(q: Tensor, pattern: Pattern) -> bool:
    return q.numel() > 0 and has_flash(q.device, q.dtype, q.shape[2]) and pattern.is_plain


def _on_our_kernel(q: Tensor, pattern: Pattern) -> bool:
    """The PyTorch path needs the bounds on the host, where the documents of a CUDA graph have none."""
    if not (q.numel() and on_triton(q)):
        return False
    return not pattern.is_plain or q.shape[2] > LARGEST_FLASH_HEAD or type(pattern.documents) is not Documents


def _for_our_kernel(pattern: Pattern, device: torch.device) -> tuple[Tensor, float, float | None, int, Seed]:
    return pattern.ranges.table.to(device), pattern.scale, pattern.softcap, pattern.threshold, pattern.seed


def _for_flash(pattern: Pattern, device: torch.device) -> tuple[Any, ...]:
    bounds, window = flash_bounds(pattern.documents, device), pattern.window
    reach = None if window is None or window >= bounds[3] else window - 1
    return bounds, pattern.scale, pattern.causal, reach


class _Block(NamedTuple):
    """Some queries and the keys that they may see. The tensors are as `_grouped` shapes them."""

    rows: slice
    keys: slice
    queries: Tensor
    scores: Tensor
    dropped: Tensor | None  # as the scores with their first three dimensions flattened


def _blocks(q: Tensor, k: Tensor, pattern: Pattern) -> Iterator[_Block]:
    dtype, reach, ranges, heads = math_dtype(q), pattern.window or len(k), pattern.ranges, q.shape[1]
    table, index = ranges.table.to(q.device)[: 2 * len(q)].view(2, -1), partial(torch.arange, device=q.device)
    for start, end in pairwise(pattern.documents.bounds):
        widest = min(int(ranges.ends[end - 1] - ranges.firsts[start]), 2 * reach)
        step = max(min(BLOCK_QUERIES * (8 if q.is_cuda else 1), _SCORES // (heads * widest)), 1)
        for first in range(start, end, step):
            rows = slice(first, last := min(first + step, end))
            keys = slice(int(ranges.firsts[first]), int(ranges.ends[last - 1]))
            queries, places, dropped = _grouped(q[rows], k, dtype), index(keys.start, keys.stop), None
            scores = (queries @ _grouped(k[keys], k, dtype).mT).mul_(pattern.scale)
            if pattern.softcap is not None:
                scores = scores.div_(pattern.softcap).tanh_() * pattern.softcap
            if pattern.dropout:
                numbers = (index(first, last) * heads + index(heads)[:, None]).flatten()
                dropped = is_dropped(numbers, places, pattern.seed, pattern.threshold)
            hidden = (places < table[0, rows, None]) | (places >= table[1, rows, None])
            yield _Block(rows, keys, queries, scores.masked_fill_(hidden, -math.inf), dropped)


def _after_dropout(x: Tensor, dropped: Tensor | None, pattern: Pattern) -> Tensor:
    return x if dropped is None else x.flatten(0, 2).masked_fill(dropped, 0).div_(1 - pattern.dropout).view(x.shape)


def _grouped(x: Tensor, k: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).transpose(0, 1).unflatten(0, (k.shape[1], -1))


def _formula(pattern: Pattern, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    """The same under autograd, for second derivatives."""
    outs, (k, v) = [], whole_keys(pattern.documents, k, v)
    with without_autocast(q):
        for _, keys, _, scores, dropped in _blocks(q, k, pattern):
            weights = _after_dropout((scores - _log_sums(scores, sinks)).exp(), dropped, pattern)
            outs.append((weights @ _grouped(v[keys], k, scores.dtype)).flatten(0, 1).transpose(0, 1))
    return torch.cat(outs).to(q.dtype) if outs else q + 0


def _with_a_mask(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, bounds: Tensor | Sequence[int] | None, *pattern: Any
) -> Tensor:
    """The same for a tracer, under which the host cannot read the bounds."""
    (scale, causal, window), dtype, places = pattern, math_dtype(q), torch.arange(q.shape[0], device=q.device)
    behind = places[:, None] - places
    seen = behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool)
    if window is not None:
        seen = seen & (behind.abs() < window)
    if bounds is not None:
        documents = (places[:, None] >= torch.as_tensor(bounds, device=q.device)).sum(1)
        seen = seen & (documents[:, None] == documents)
    with without_autocast(q):
        scores = (_grouped(q, k, dtype) @ _grouped(k, k, dtype).mT * scale).where(seen, -math.inf)
        out = (scores - _log_sums(scores, sinks)).exp() @ _grouped(v, k, dtype)
    return out.flatten(0, 1).transpose(0, 1).to(q.dtype)


def _log_sums(scores: Tensor, sinks: Tensor | None) -> Tensor:
    total = scores.logsumexp(-1, keepdim=True)
    return total if sinks is None else torch.logaddexp(total, sinks.to(total.dtype).view(len(scores), -1, 1, 1))


def _blockwise(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern) -> tuple[Tensor, Tensor]:
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[1::-1], dtype=math_dtype(q))
    with without_autocast(q):
        for rows, keys, _, scores, dropped in _blocks(q, k, pattern):
            total = _log_sums(scores, sinks)
            scores = _after_dropout(scores.sub_(total).exp_(), dropped, pattern)
            out[rows] = (scores @ _grouped(v[keys], k, total.dtype)).flatten(0, 1).transpose(0, 1)
            lse[:, rows] = total.flatten(0, 1)[..., 0]
    return out, lse


def _blockwise_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, pattern: Pattern
) -> tuple[Tensor, ...]:
    dtype = lse.dtype
    of_q, of_k, of_v = q.new_empty(q.shape), k.new_zeros(k.shape, dtype=dtype), v.new_zeros(v.shape, dtype=dtype)
    with without_autocast(q):
        for rows, keys, queries, scores, dropped in _blocks(q, k, pattern):
            incoming, slope = _grouped(grad[rows], k, dtype), cast("Tensor | float", pattern.scale)
            if pattern.softcap is not None:
                slope = (1 - (scores / pattern.softcap).square_()).clamp_(min=0).mul_(pattern.scale)
            weights = scores.sub_(lse[:, rows].unflatten(0, (k.shape[1], -1))[..., None]).exp_()
            of_v[keys] += (_after_dropout(weights, dropped, pattern).mT @ incoming).sum(1).transpose(0, 1)
            along = (incoming * _grouped(out[rows], k, dtype)).sum(-1, keepdim=True)
            of_scores = _after_dropout(incoming @ _grouped(v[keys], k, dtype).mT, dropped, pattern)
            of_scores.sub_(along).mul_(weights).mul_(slope)
            of_q[rows] = (of_scores @ _grouped(k[keys], k, dtype)).flatten(0, 1).transpose(0, 1)
            of_k[keys] += (of_scores.mT @ queries).sum(1).transpose(0, 1)
    return of_q, of_k.to(k.dtype), of_v.to(v.dtype)
