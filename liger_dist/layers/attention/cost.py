"""What attention keeps, in each of transformers' implementations."""

from dataclasses import replace
from typing import NamedTuple

from torch import nn

from liger_dist._internals.transformers import attention_implementation
from liger_dist._types import ModelConfig
from liger_dist.layers.attention.form import calls_attention
from liger_dist.memory.cost import Part, Precision, Scores


class HeadsShape(NamedTuple):
    """Elements a token."""

    queries: int
    projected: int  # queries, keys and values
    heads: int


def attention_cost(module: nn.Module, config: ModelConfig, shape: HeadsShape, precision: Precision) -> Part:
    """Of what attends, from q, k and v to the output, in whichever implementation `config` names."""
    (queries, projected, heads), size = shape, precision.compute
    repeated = max(3 * queries - projected, 0)
    kept = replayed = queries * size + 4 * heads
    kept += projected * size
    # Gradients of the output and the three inputs, with a GPU kernel's fp32 sum and its ungrouped heads.
    working = (queries + projected) * size + (4 * queries + repeated * size if precision.cuda else 0)
    if not precision.kernels:
        working += 4 * 6 * queries  # RoPE's fp32 temporaries
    dropout = any(getattr(owner, name, 0) for owner in (module, config) for name in ("attention_dropout", "attn_pdrop"))
    window = getattr(module, "sliding_window", getattr(config, "sliding_window", None))
    if (implementation := attention_implementation(config)) == "eager":
        # The fp32 softmax, its cast, and what a soft cap and dropout keep.
        copies = (size < 4) + bool(getattr(config, "attn_logit_softcapping", None)) + 2 * dropout
        scores = Scores(heads * (4 + copies * size), heads * (8 - size * (size < 4)), 0, 0, 0, repeated * size)
    elif implementation != "sdpa":
        scores = Scores(0, 0, 0, 0, None)
    elif (size == 4 and repeated) if precision.cuda else dropout:  # no fused kernel: PyTorch builds fp32 scores
        scores = Scores(heads * 4 * (1 + 2 * dropout), heads * 8, 0, 0, window, 12 * queries - projected * size)
    else:
        scores = Scores(0, 0, size, repeated * size, window)
    has_no_choice = hasattr(module, "sinks") or bool(getattr(config, "attn_logit_softcapping", None))
    within = calls_attention(module) and (implementation == "sdpa" or (implementation == "eager" and has_no_choice))
    # The weights and their gradient, the softcap's slope, the dropout's hash, and the mask's making.
    pair = 8 + 8 * bool(getattr(config, "attn_logit_softcapping", None)) + 12 * dropout
    blocks = 0 if precision.cuda and size < 4 else pair * heads + 3
    exchanged = queries * size, (projected - queries) * size, max((projected - queries) * heads // (2 * queries), 1)
    scores = replace(scores, within=within, block_working=blocks)
    return Part(kept, 0, working, replayed, scores=scores, heads=exchanged)
