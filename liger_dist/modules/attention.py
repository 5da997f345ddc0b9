"""A described attention module as blocks, round the call of whatever attends."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist._internals.attention import has_flash
from liger_dist._internals.transformers import attention_implementation
from liger_dist.blocks.attention import Heads
from liger_dist.blocks.norm import Norm
from liger_dist.memory.cost import Part, Precision, Scores
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.modules.norm import norm_of
from liger_dist.modules.projection import projection_of
from liger_dist.modules.rope import FusedRope
from liger_dist.patches.fused import check_bypass, fused_patch
from liger_dist.patches.patch import patches
from liger_dist.probe.attend import is_plain_sdpa
from liger_dist.probe.attention import AttentionForm
from liger_dist.probe.dataflow import fill
from liger_dist.report import Declined


class Attend(NamedTuple):
    """From q, k and v as (batch, heads, length, size) to the result as (batch, length, heads, size)."""

    function: Callable[[CheckpointPolicy, Tensor, Tensor, Tensor], Tensor]
    light: bool  # whether it is known to keep no more than those four and a log-sum-exp, and to call no module


def heads_of(form: AttentionForm, pre: Norm | None, dtype: torch.dtype) -> Heads:
    """Raises `Declined` unless calling each part would do just what the blocks do."""
    if form.rope is not None or patches(form.module):
        fused_patch(form.module, FusedRope)
    else:
        check_bypass(form.module)
    projection, cuts = projection_of(form.in_proj, dtype), form.cuts
    widths = (cuts[0], cuts[1] - cuts[0], projection.outputs[0] - cuts[1]) if cuts else projection.outputs
    if cuts[2:] not in ((), (projection.outputs[0],)) or any(width <= 0 or width % form.size for width in widths):
        raise Declined("its projections are not cut into whole heads")
    norms = [norm_of(norm) for norm in form.norms]
    return Heads(pre, projection, widths, form.size, norms, form.norms_per_head, None)


def rope_tables(form: AttentionForm, heads: Heads, x: Tensor, tables: tuple[Any, ...], known: dict[Any, Any]) -> Any:
    """cos and sin as the kernels take them, and the settings that go with them, which `known` remembers."""
    if form.rope is None:
        return None, None
    cos, sin = tables
    if type(cos) is not Tensor or type(sin) is not Tensor or cos.requires_grad or sin.requires_grad:
        raise Declined("its RoPE tables are trained, or are no plain tensors")
    if cos.shape != sin.shape or cos.shape[:-1] not in ((1, x.shape[1]), x.shape[:2]) or cos.device != x.device:
        raise Declined("its RoPE tables have no row for each position")
    dtype = heads.projection.dtype
    if (key := (form.rope.target, form.size, dtype, cos.dtype, cos.shape[-1], x.device)) not in known:
        head = x.new_empty(1, 1, 1, form.size, dtype=dtype)
        known[key] = form.rope.target.plain_layout((head, head, cos, sin), form.rope.kwargs)
    layout, result = known[key]
    if result != dtype and not torch.is_autocast_enabled(x.device.type):
        raise Declined("its RoPE changes the type of q and k")
    heads.rope = layout.pairs == "interleaved", 2, None
    return layout.tables((cos, sin))


def its_function(form: AttentionForm, values: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> Attend:
    """Attend as the module itself would."""
    (registry, choice), args, kwargs = form.attend
    function, args, kwargs = registry.get_interface(*fill(choice, values)), fill(args, values), fill(kwargs, values)

    def attend(_: CheckpointPolicy, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return function(form.module, q, k, v, *args, **kwargs)[0]

    return Attend(attend, is_plain_sdpa(function, args, kwargs) and _has_kernel(device, dtype, form.size))


def _has_kernel(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """Without one SDPA keeps the scores, and transformers repeats the keys and values of larger heads."""
    exists = size <= 256 if device.type == "cpu" else has_flash(device, dtype, size)
    return exists and torch.backends.cuda.flash_sdp_enabled()


def check_returns_no_weights(form: AttentionForm, values: tuple[Any, ...]) -> None:
    """transformers collects them with a hook on the module, which `check_bypass` does not count."""
    asked = getattr(getattr(form.module, "config", None), "output_attentions", False)
    if fill(form.attend.kwargs.get("output_attentions", asked), values):
        raise Declined("the attention weights are returned", "pass output_attentions=False")


class Shape(NamedTuple):
    """Elements a token."""

    queries: int
    projected: int  # queries, keys and values
    heads: int


def attention_cost(module: nn.Module, config: Any, shape: Shape, precision: Precision, described: bool = False) -> Part:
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
    exact = described and not dropout and not getattr(config, "attn_logit_softcapping", None)
    within = exact and (implementation == "sdpa" or (implementation == "eager" and hasattr(module, "sinks")))
    blocks = (
        0 if precision.cuda and size < 4 else 8 * heads + 10
    )  # the weights and their gradient, and the mask's making
    exchanged = queries * size, (projected - queries) * size, max((projected - queries) * heads // (2 * queries), 1)
    scores = replace(scores, within=within, block_working=blocks)
    return Part(kept, 0, working, replayed, scores=scores, heads=exchanged)
