"""Attention over a neighbourhood of positions, and over depth."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._layer import check_input, check_parameter
from liger_dist.ops._rare.fused import WIDEST_ROW, fused
from liger_dist.ops._rare.norms import normed


def neighbourhood_attention(q: Tensor, k: Tensor, v: Tensor, window: int, dilation: int, scale: float | None) -> Tensor:
    """Each position attends to itself and to `window // 2` on each side, `dilation` apart, as far as those exist.

    q, k, v: (..., length, size). Keeps them and one float a row. The time grows with `window`, not with length².
    """
    check_input("query", q, 2)
    if not q.shape == k.shape == v.shape:
        raise ValueError(f"query, key and value must have one shape, not {[tuple(it.shape) for it in (q, k, v)]}")
    check_window(window, dilation)
    options = int(window), int(dilation), float(q.shape[-1] ** -0.5 if scale is None else scale)
    return fused("neighbourhood", _neighbourhood, (q, k, v), options)


def check_window(window: int, dilation: int) -> None:
    for name, value in (("kernel_size", window), ("dilation", dilation)):
        if value < 1:
            raise ValueError(f"{name} ({value}) must be positive")


def _neighbourhood(q: Tensor, k: Tensor, v: Tensor, window: int, dilation: int, scale: float) -> Tensor:
    length, dtype = q.shape[-2], math_dtype(q)
    reach = min(window // 2, max(length - 1, 0) // dilation) * dilation
    keys, values = (F.pad(it.to(dtype), (0, 0, reach, reach)) for it in (k, v))
    exists, queries = F.pad(q.new_ones(length, dtype=torch.bool), (reach, reach)), q.to(dtype) * scale
    spans = [slice(start, start + length) for start in range(0, 2 * reach + 1, dilation)]
    scores = torch.stack([(queries * keys[..., span, :]).sum(-1).where(exists[span], -torch.inf) for span in spans])
    terms = (share[..., None] * values[..., span, :] for share, span in zip(scores.softmax(0), spans, strict=True))
    return sum(terms, queries.new_zeros(())).to(q.dtype)


def attention_residual(blocks: Tensor | Sequence[Tensor], query: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The sum of `blocks`, (depth, ..., width), by the softmax over depth of `query · rms_norm(block, weight)`."""
    blocks = blocks if isinstance(blocks, Tensor) else torch.stack(list(blocks))
    check_input("the blocks", blocks, 2)
    check_parameter("w_query", query, blocks, blocks.shape[-1])
    check_parameter("w_norm", weight, blocks, blocks.shape[-1])
    inputs = blocks, query.to(math_dtype(blocks)) * weight
    return fused("attention_residual", _attention_residual, inputs, (float(eps),), len(query) <= WIDEST_ROW)


def _attention_residual(blocks: Tensor, query: Tensor, eps: float) -> Tensor:
    wide = blocks.to(math_dtype(blocks))
    return ((normed(wide, eps) * query).sum(-1, keepdim=True).softmax(0) * wide).sum(0).to(blocks.dtype)
