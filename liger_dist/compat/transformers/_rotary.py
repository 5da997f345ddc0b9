"""The rotary functions that are named for a model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from liger_dist import ops
from liger_dist.compat._layers import liger_rotary_pos_emb

_Both = tuple[Tensor, Tensor]


def liger_rotary_pos_emb_gpt_oss(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> _Both:
    """The tables hold each angle once."""
    return liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=q.shape[-1])


def liger_rotary_pos_emb_vision(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> _Both:
    """q, k: (patches, heads, size)."""
    q, k = ops.rope(q[None], k[None], cos, sin, unsqueeze_dim=2)
    return q.squeeze(0), k.squeeze(0)


def liger_multimodal_rotary_pos_emb(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, mrope_section: Sequence[int], unsqueeze_dim: int = 1
) -> _Both:
    return ops.rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim, sections=mrope_section)


def liger_llama4_text_rotary_pos_emb(xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> _Both:
    """xq, xk: (batch, length, heads, size). The table is complex, or has its two parts in its last dimension."""
    if not freqs_cis.is_complex():
        parts = freqs_cis if freqs_cis.shape[-1] == 2 else freqs_cis.unflatten(-1, (-1, 2))
        freqs_cis = torch.view_as_complex(parts.float().contiguous())
    return ops.rope(xq, xk, freqs_cis[..., : xq.shape[1], :], None, unsqueeze_dim=2)


def liger_llama4_vision_rotary_pos_emb(query: Tensor, key: Tensor, freqs_ci: Tensor) -> _Both:
    """A real table, which is what casting the model leaves, has no imaginary part, as in transformers."""
    table = freqs_ci if freqs_ci.is_complex() else freqs_ci.to(torch.complex64)
    return ops.rope(
        query, key, table.to(query.device).reshape(-1, query.shape[1], table.shape[-1]), None, unsqueeze_dim=2
    )
