"""A described attention module on a mask that has been settled as documents, and perhaps with no padding."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.attention import has_flash
from liger_dist._internals.modes import unseen_by_selective_checkpoint
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.modules.attention import Attend
from liger_dist.modules.rope import FusedRope
from liger_dist.ops._attention import Pattern, attend, attention_forward
from liger_dist.patches.fused import check_bypass
from liger_dist.patches.patch import patch_of
from liger_dist.probe.attend import SINKS, backend_of, check_eager, check_options
from liger_dist.probe.attention import AttentionForm
from liger_dist.probe.dataflow import Attribute, fill
from liger_dist.probe.layer import SublayerForm
from liger_dist.report import Declined
from liger_dist.tokens.masks import Mask


def check_unobserved(half: SublayerForm) -> None:
    """Raises `Declined` unless a call of its attention module, if it has one, runs that module's forward alone."""
    if isinstance(form := half.attention, AttentionForm):
        patch = patch_of(form.module, FusedRope)
        check_bypass(form.module, patch.entry if patch is not None and patch.ensure_installed() else None)


def within_documents(
    form: AttentionForm, values: tuple[Any, ...], mask: Mask, dtype: torch.dtype, known: dict[Any, Any]
) -> Attend:
    """What takes the place of the module's attention function. `known` remembers the functions that were probed."""
    (registry, choice), args, kwargs = form.attend
    function, options = registry.get_interface(*fill(choice, values)), fill(kwargs, values)
    given = [*fill(args, values), *([options.pop("attention_mask")] if "attention_mask" in options else [])]
    if len(given) != 1 or given[0] is not mask:
        raise Declined("attention is given more than the model's mask")
    backend = backend_of(function, mask.backend, mask.has_choice)
    if backend == "flash":
        return Attend(partial(_their_flash, partial(function, form.module), options, mask), False)
    check_options(options)
    sinks = options.get(SINKS) if backend == "eager" else None  # transformers' SDPA ignores them
    if backend == "eager" and (key := (function, options.get("scaling"))) not in known:
        source = kwargs.get(SINKS)
        check_eager(function, form.module, options, source.name if type(source) is Attribute else None)
        known[key] = True
    x = values[0]
    if backend == "sdpa" and x.is_cuda and dtype.itemsize == 2 and not has_flash(x.device, dtype, form.size):
        raise Declined("torch has no FlashAttention for this card and this size of head")
    if backend == "eager" and sinks is None and mask.silent is not None:
        raise Declined("a label counts that is predicted from padding", "set each row's first label to -100")
    scale = options.get("scaling")
    return Attend(partial(_ours, sinks, form.size**-0.5 if scale is None else float(scale), mask), mask.silent is None)


def _ours(
    sinks: Tensor | None, scale: float, mask: Mask, policy: CheckpointPolicy, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    rows, dtype = len(q), v.dtype  # under autocast, RoPE may have widened q and k
    q, k, v = (x.to(dtype).transpose(1, 2).flatten(0, 1) for x in (q, k, _silenced(v, mask)))
    pattern = Pattern(mask.documents, scale, window=mask.window)
    with policy.no_attention(), unseen_by_selective_checkpoint():
        known = _rebuildable(policy, pattern, q, k, v, sinks) if policy.rebuilds_all else policy.replayed()
        out, lse = attend(q, k, v, sinks, pattern, known)
        policy.record(out, lse)
    return out.unflatten(0, (rows, -1))


def _rebuildable(policy: CheckpointPolicy, pattern: Pattern, *inputs: Any) -> tuple[Tensor, Tensor]:
    """Attention's two results, with recipes that share one more run."""
    made: dict[int, Tensor] = {}

    def result(index: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if index not in made:
            made.update(enumerate(attention_forward(q, k, v, sinks, pattern)))
        return made.pop(index)

    with torch.no_grad():
        results = result(0, *inputs), result(1, *inputs)
    for index, output in enumerate(results):
        policy.rebuildable(output, partial(result, index), *inputs)
    return results


def _their_flash(
    function: Any, options: dict[str, Any], mask: Mask, _: CheckpointPolicy, q: Tensor, k: Tensor, v: Tensor
) -> Any:
    starts, longest = mask.documents.cu_seqlens.to(q.device), mask.documents.longest
    bounds = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": longest, "max_length_k": longest}
    return function(q, k, _silenced(v, mask), None, **options | bounds | {"position_ids": None})[0]


def _silenced(v: Tensor, mask: Mask) -> Tensor:
    return v if mask.silent is None else v.index_fill(2, mask.silent.to(v.device), 0)


def tables_for(form: AttentionForm, values: tuple[Any, ...], mask: Mask | None) -> tuple[Any, ...]:
    """RoPE's, as its function takes them, with a row for each token that runs."""
    tables = () if form.rope is None else fill(form.rope.args, values)
    if mask is None or mask.batch.index is None:
        return tables
    check_tables(tables, mask)
    return tuple(map(mask.batch.table, tables))


def check_tables(tables: tuple[Any, ...], mask: Mask) -> None:
    shapes = (1, mask.shape[1]), mask.shape
    if not all(type(table) is Tensor and table.shape[:-1] in shapes and not table.requires_grad for table in tables):
        raise Declined("its RoPE tables are trained, or have no row for each position")


def update_cache(form: AttentionForm, values: tuple[Any, ...], mask: Mask | None, k: Tensor, v: Tensor) -> Any:
    if (update := form.update) is None:
        return k, v
    cache, args, kwargs = fill(tuple(update), values)
    if mask is None or mask.batch.index is None:
        return cache.update(k, v, *args, **kwargs)
    mask.batch.updates.append((cache, k, v, args, kwargs))
    return k, v


def run_parts(
    policy: CheckpointPolicy, form: AttentionForm, values: tuple[Any, ...], mask: Mask, within: Attend, x: Tensor
) -> Tensor:
    """What the module does, by calls of its children in its own order, for a half that has no blocks."""
    heads: list[Any] = [None] * 3
    for module in form.order:
        if module in form.norms:
            index = form.norms.index(module)
            heads[index] = module(heads[index].unflatten(-1, (-1, form.size) if form.norms_per_head else (-1,)))
        elif form.cuts:
            heads = list(module(x).tensor_split(form.cuts, -1)[:3])
        else:
            heads[form.in_proj.index(module)] = module(x)
    q, k, v = (y.reshape(*x.shape[:2], -1, form.size).transpose(1, 2) for y in heads)
    if form.rope is not None:
        patch, rope = patch_of(form.module, FusedRope), form.rope.target
        rope = rope if patch is not None and patch.applies() else rope.function
        q, k = rope(q, k, *tables_for(form, values, mask), **fill(form.rope.kwargs, values))
    return form.out_proj(within.function(policy, q, *update_cache(form, values, mask, k, v)).flatten(2))
