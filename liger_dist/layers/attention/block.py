"""Attention of the usual form as a block: one autograd node on each side of the function that attends."""

import weakref
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from liger_dist._internals.attention import has_flash
from liger_dist.layers.attention.cost import HeadsShape, attention_cost
from liger_dist.layers.attention.documents import (
    SINKS,
    attend_by_token,
    check_within_documents,
    is_plain_sdpa,
    within_documents,
)
from liger_dist.layers.attention.form import AttentionForm, CallTemplate
from liger_dist.layers.attention.patch import FusedRope
from liger_dist.layers.attention.qkv import QkvProjection, RopeTable
from liger_dist.layers.call import CallForm, LayerCall, PerToken, Step, Template, as_arguments, fill
from liger_dist.layers.linear.projection import Projection
from liger_dist.layers.norm import Norm
from liger_dist.layers.sublayers import Sublayers
from liger_dist.layers.weights import Planning
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.patches.fused import check_bypass, fused_patch
from liger_dist.probe.dataflow import Attribute
from liger_dist.report import Declined
from liger_dist.tokens.cache import is_cache


class AttentionBlock(Step):
    """`rest` has the output projection, and the sublayers that follow in the same node."""

    _given: Template  # RoPE's two tables and then the function's arguments, in one flat tuple
    _keywords: tuple[str, ...]  # of the last of those
    _widen: Callable[[Sequence[Tensor]], tuple[RopeTable, RopeTable]] | None = None

    def __init__(
        self, form: AttentionForm, pre: Norm | None, in_proj: Projection, rest: Sublayers, planning: Planning
    ) -> None:
        """Raises `Declined` unless a call of the module runs its own code and no more."""
        if form.rope is not None:
            fused_patch(form.module, FusedRope, planning.config)
        check_bypass(form.module)
        self.qkv, self.rest = QkvProjection(form, pre, in_proj, planning), rest
        self._module, self._update = weakref.ref(form.module), tuple(form.update or ())
        (registry, choice), args, kwargs = form.attend
        self._function, self._keywords = registry.get_interface(*choice), tuple(kwargs)
        self._given = *(form.rope.args if form.rope else (None, None)), *args, *kwargs.values()

    def fit_to(self, form: AttentionForm, call: CallForm, has_documents: bool) -> None:
        """Finish it for one form of call. Raises `Declined` if it cannot take that."""
        args, options = fill(form.attend[1:], call.kinds)
        # transformers collects them with a hook on the module, which `check_bypass` does not count.
        if options.get("output_attentions", getattr(getattr(form.module, "config", None), "output_attentions", False)):
            raise Declined("the attention weights are returned", "pass output_attentions=False")
        if form.rope is not None:
            self._fit_rope(form.rope, call)
        dtype, mask, self._has_documents = self.qkv.projection.dtype, call.mask, has_documents
        if has_documents and mask is not None:
            keeps_little = mask.backend != "flash" and not mask.has_blind_tokens
            # A cache that is not deferred may return other keys and values than it is given.
            cache = fill(self._update, call.kinds)[0] if self._update else None
            is_deferred = not self._update or (call.drops_padding and isinstance(cache, type) and is_cache(cache))
            self.qkv.by_token = keeps_little and is_deferred
        else:
            keeps_little = is_plain_sdpa(self._function, args, options) and _has_kernel(call.device, dtype, form.size)
        self.needs_no_checkpoint = keeps_little and not self.qkv.weights.gathers and self.rest.needs_no_checkpoint

    def _fit_rope(self, rope: CallTemplate, call: CallForm) -> None:
        cos, sin = fill(rope.args, call.kinds)
        if type(cos) is not PerToken or cos != sin or len(cos.shape) != 1 or cos.device != call.device:
            raise Declined("its RoPE tables are no plain tensors with a row for each position")
        if cos.requires_grad:
            raise Declined("its RoPE tables are trained")
        head = torch.empty(1, 1, 1, self.qkv.size, dtype=self.qkv.projection.dtype, device=call.device)
        table = head.new_empty(1, 1, *cos.shape, dtype=cos.dtype)
        layout, result = rope.target.plain_layout((head, head, table, table), rope.kwargs)
        if result != head.dtype and call.autocast is None:
            raise Declined("its RoPE changes the type of q and k")
        self.qkv.rope = layout.pairs == "interleaved", 2, None
        self._widen = layout.tables if layout.widen != "whole" or layout.backwards else None

    def followed_by(self, step: Step) -> Step | None:
        if (rest := self.rest.followed_by(step)) is None:
            return None
        both = copy(self)
        both.rest, both.needs_no_checkpoint = rest, self.needs_no_checkpoint and rest.needs_no_checkpoint
        return both

    def for_warm_up(self) -> Step | None:
        if self.qkv.weights.gathers or self.rest.weights.gathers:
            return None
        step = copy(self)
        step._update, step._has_documents, step._given, step._keywords = (), False, self._given[:2], ()
        step._function = lambda module, q, k, v: (q if self.qkv.by_token else q.transpose(1, 2), None)
        return step

    def run(self, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Tensor:
        given = fill(self._given, call.values)
        tables, (args, options) = given[:2], as_arguments(given[2:], self._keywords)
        x, q, k, v = self.qkv.apply(call.weights, policy, x, *(self._widen(tables) if self._widen else tables))
        if self._update:
            cache, place, named = fill(self._update, call.values)
            if self.qkv.by_token:  # the tokens are one row
                cache.update(k.transpose(0, 1).unsqueeze(0), v.transpose(0, 1).unsqueeze(0), *place, **named)
            else:
                k, v = cache.update(k, v, *place, **named)
        if not self._has_documents:
            attended = self._function(self._module(), q, k, v, *args, **options)[0]
        elif self.qkv.by_token:
            attended = attend_by_token(policy, q, k, v, *args, **options)
        else:
            module: Any = self._module()
            attended = within_documents(policy, self._function, module, q, k, v, *args, **options)[0]
        del q, k, v
        return self.rest.apply(call.weights, policy, x, attended)

    def cost(self, precision: Precision) -> Part:
        """From the rows to the output projection's result."""
        qkv, in_proj, out_proj = self.qkv, self.qkv.projection, self.rest.sublayers[0].body.out_proj
        module = cast(nn.Module, self._module())
        shape = HeadsShape(qkv.widths[0], sum(qkv.widths), qkv.widths[0] // qkv.size)
        part = attention_cost(module, getattr(module, "config", None), shape, precision)
        return replace(
            part,
            kept=part.kept + in_proj.kept + out_proj.kept + sum(qkv.widths[: len(qkv.norms)]) * precision.compute,
            working=part.working - 8 * shape.queries * (not precision.kernels),  # RoPE has two temporaries less here
            temporary=max(in_proj.temporary, out_proj.temporary),
            multiplied=in_proj.inputs * (shape.projected + out_proj.inputs),
        )


def _has_kernel(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """Without one SDPA keeps the scores, and transformers repeats the keys and values of larger heads."""
    exists = size <= 256 if device.type == "cpu" else has_flash(device, dtype, size)
    return exists and torch.backends.cuda.flash_sdp_enabled()


def check_described_call(form: AttentionForm, call: CallForm) -> None:
    """Raises `Declined` unless the module's call of its attention function can be made within documents."""
    (registry, choice), args, kwargs = form.attend
    args, options = fill((args, kwargs), call.kinds)
    if [*args, *([options.pop("attention_mask")] if "attention_mask" in options else [])] != [call.mask]:
        raise Declined("attention is given more than the model's mask")
    sinks = kwargs[SINKS].name if type(kwargs.get(SINKS)) is Attribute else None
    check_within_documents(registry.get_interface(*choice), form.module, options, form.size, sinks, call)
