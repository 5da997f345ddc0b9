"""Give a recurrent model each document of a packed row as a row, where its layers cannot be given the bounds.

The trunk's own code then makes its masks for an ordinary padded batch, so it does not matter what mixes tokens in it.
That is decided before the trunk runs: ranks may differ in their documents, and must call each module equally often.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from liger_dist._internals.expert_parallel import exchanges_tokens
from liger_dist._internals.modules import descendants, unwrapped
from liger_dist._internals.parallel import is_tensor_parallel
from liger_dist._internals.transformers import has_foreign_experts
from liger_dist._shadow import shadowed
from liger_dist._types import Kwargs
from liger_dist.fuse.callers import Anyone
from liger_dist.fuse.dry_run import packed_forms
from liger_dist.fuse.layer import LayerPatch, has_cache
from liger_dist.fuse.sample_batch import form_of
from liger_dist.fuse.second_run import is_sharded
from liger_dist.fuse.trunk import Trunk
from liger_dist.head.call import thread
from liger_dist.layers.mixers.functions import BOUNDS
from liger_dist.layers.mixers.rows import DocumentRows
from liger_dist.patches.fused import check_own_code
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Patch, patch_of
from liger_dist.report import Declined, explain, looked_at, note
from liger_dist.state.guard import Guard, outcome_of
from liger_dist.tokens.positions import starts
from liger_dist.tokens.recurrent import deferring_forward, takes_no_mask

AS_ROWS = "Each document of a packed row runs as a row of its own"
_OF_THE_PACKED_ROW = {*BOUNDS, "max_length_q", "max_length_k"}


class _OfRows(Anyone):
    """The call on one batch of rows. Nobody reads its padding, so that may be dropped."""


def run_as_rows(patch: Patch, layers: Sequence[Patch], arguments: Kwargs, call: Trunk) -> Any:
    """The output of the patched trunk. None if it is to run on the batch as it is."""
    no_mask_reaches = cast(Any, patch).recurs_without_mask
    if not layers or not (no_mask_reaches or deferring_forward(patch.module)) or isinstance(thread.call, _OfRows):
        return None
    if (positions := _packed_positions(patch, layers[0], call.as_called if no_mask_reaches else arguments)) is None:
        return None
    why = Declined("its recurrent layers take no mask") if no_mask_reaches else _why_no_bounds(patch, layers, arguments)
    if not why:
        return None
    given = {name: it for name, it in arguments.items() if name not in _OF_THE_PACKED_ROW}
    tokens = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
    firsts = starts(positions).expand(tokens.shape[:2]).cpu()
    if not firsts[:, 1:].any():
        return None
    if obstacle := outcome_of(_check_may_rearrange, patch, given, firsts.shape):
        return call.lets_documents_mix(obstacle)
    looked_at("attention")
    note(patch.fusion.report, explain(AS_ROWS, why, ""), topic='"attention"')
    bounds = [*firsts.flatten().nonzero()[:, 0].tolist(), firsts.numel()]
    # Layers with no mask may need whole chunks, as the packed row has them.
    takes_mask, chunk = not takes_no_mask(layers[0].module), getattr(patch.module.config, "chunk_size", 1)
    multiple = 1 if takes_mask else math.gcd(chunk, firsts.shape[1])
    rows, outputs = DocumentRows(bounds, firsts.shape, _needs_other_ranks(patch.module), multiple), []
    for index, inside in rows.batches:
        batch = {name: _picked(rows, index, name, it) for name, it in given.items()}
        if takes_mask:
            batch["attention_mask"] = inside.to(tokens.device, torch.long, non_blocking=True)
        with shadowed(thread, "call", _OfRows(patch, batch, None, index.shape)):
            outputs.append(patch(**batch))
    return _packed_again(rows, outputs)


def _packed_positions(patch: Patch, layer: Patch, arguments: Kwargs) -> Tensor | None:
    """Those of a recurrent model's call in which transformers would look for documents: with no mask and no cache."""
    trunk, positions = patch.module, arguments.get("position_ids")
    if not isinstance(positions, Tensor) or arguments.get("attention_mask") is not None:
        return None
    if not patch.fusion.config.attention or mode_obstacle() or positions.is_meta:
        return None
    checkpointed = trunk.training and getattr(layer.module, "gradient_checkpointing", False)
    by_default = getattr(trunk.config, "use_cache", False) and not checkpointed
    if has_cache(*arguments.values()) or (by_default if arguments.get("use_cache") is None else arguments["use_cache"]):
        return None
    # Where there are four, those of the text come before those of time, height and width.
    positions = positions[0] if positions.ndim == 3 and len(positions) == 4 else positions
    has_tokens = any(arguments.get(name) is not None for name in ("input_ids", "inputs_embeds"))
    return positions if positions.ndim == 2 and positions.numel() and has_tokens else None


def _why_no_bounds(patch: Patch, layers: Sequence[Patch], arguments: Kwargs) -> Declined | None:
    guard = patch.guard()
    check = partial(_check_takes_bounds, guard, [layer.module for layer in layers], arguments)
    # A refusal may rest on something in a layer, which this guard does not watch.
    return outcome_of(guard.remember, ("takes bounds", *form_of(arguments)), check) and outcome_of(check)


def _check_takes_bounds(guard: Guard, layers: Sequence[nn.Module], arguments: Kwargs) -> None:
    """Raises `Declined` unless the masks have the documents, and each layer that gets a recurrent one can take it."""
    trunk = guard.modules()[0]
    for path, form in guard.remember(("packed", *form_of(arguments)), packed_forms, guard, layers, arguments):
        if form.has_recurrent_mask:
            if (layer := patch_of(unwrapped(trunk.get_submodule(path)), LayerPatch)) is None:
                raise Declined("something has replaced a layer", "call `apply` again")
            for need in filter(None, layer.rows_needed(layer.guard(), form, trunk)):
                raise need.reason.within()


def _check_may_rearrange(patch: Patch, arguments: Kwargs, shape: Sequence[int]) -> None:
    """Raises `Declined` if somebody would see the other rows, or if an argument cannot follow its tokens."""
    trunk = patch.module
    check_own_code((it for it in descendants(trunk)[1:] if not isinstance(it, nn.Embedding)), patch.fusion)
    if arguments.get("output_attentions") or getattr(trunk.config, "output_attentions", False):
        raise Declined("the call has output_attentions, which shows every position", "leave that out")
    for name, value in arguments.items():
        is_tensor = isinstance(value, Tensor) and value.numel() > 1 and name != "position_ids"
        if isinstance(value, list | tuple | Mapping) or (is_tensor and value.shape[:2] not in (shape, (1, shape[1]))):
            raise Declined(f"the call has `{name}`, whose meaning for each token is not known")


def _needs_other_ranks(trunk: nn.Module) -> bool:
    """For its weights, or to send tokens to their experts. Then every rank calls it once."""
    is_split = any(is_sharded(it) or is_tensor_parallel(it) for it in descendants(trunk))
    return is_split or exchanges_tokens(trunk) or has_foreign_experts(trunk.config)


def _picked(rows: DocumentRows, index: Tensor, name: str, value: object) -> object:
    if name == "position_ids" and cast(Tensor, value).ndim == 3:
        return torch.stack(rows.picked(cast(Tensor, value).unbind(), index))
    return rows.picked(value, index)


def _packed_again(rows: DocumentRows, outputs: Sequence[Any]) -> Any:
    """One output in the shape of the packed batch, from that of each batch of rows."""
    first, shape = outputs[0], rows.batches[0][0].shape
    if isinstance(first, Mapping):
        return type(first)(**{name: _packed_again(rows, [it[name] for it in outputs]) for name in first})
    if type(first) is tuple:
        return tuple(_packed_again(rows, parts) for parts in zip(*outputs, strict=True))
    if isinstance(first, Tensor) and first.shape[:2] == shape and first.ndim > 2:
        return rows.joined([it.flatten(0, 1) for it in outputs]).unflatten(0, rows.shape)
    if isinstance(first, Tensor) and first.shape[:1] == (shape.numel(),):  # as router logits are
        return rows.joined(outputs)
    if first is not None:
        raise RuntimeError(f"{AS_ROWS}, and the model returns more than a result for each token; pad the rows instead")
    return None
