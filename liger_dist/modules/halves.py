"""The blocks that one described half of a layer runs as, and what they cost."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import descendants
from liger_dist._internals.transformers import chosen_experts
from liger_dist.blocks.attention import Heads
from liger_dist.blocks.halves import Body, Half, Output
from liger_dist.blocks.norm import Norm, norm_cost
from liger_dist.blocks.projection import Dense, Projection, unfit
from liger_dist.memory.cost import Part, Precision
from liger_dist.modules.attention import Shape, attention_cost, heads_of
from liger_dist.modules.experts import FusedExperts
from liger_dist.modules.mlp import FusedMlp
from liger_dist.modules.norm import FusedNorm, norm_of
from liger_dist.modules.projection import projection_of
from liger_dist.patches.fused import check_bypass, fused_patch
from liger_dist.patches.patch import patch_of
from liger_dist.probe.layer import SublayerForm
from liger_dist.report import Declined


class Blocks(NamedTuple):
    """Of one half. With `heads`, `half` is what follows attention."""

    heads: Heads | None
    half: Half

    def projections(self) -> tuple[Projection, Projection]:
        body: Any = self.half.body
        return body.in_proj if self.heads is None else self.heads.projection, body.out_proj

    def fetches(self) -> bool:
        in_proj, out_proj = self.projections()
        return in_proj.fetches or out_proj.fetches

    def unshared(self) -> "Blocks":
        """For one call. See `Projection.unshared`."""
        in_proj, out_proj = self.projections()
        if not (in_proj.random or out_proj.random):
            return self
        own = {"inward": in_proj.unshared()} if self.heads is None else {}
        half = replace(self.half, body=replace(self.half.body, out_proj=out_proj.unshared(), **own))  # type: ignore[type-var]
        return Blocks(self.heads and replace(self.heads, projection=in_proj.unshared()), half)


class Routed(Declined):
    """The body is a mixture of experts. Those are one node, and its router and any shared expert run as they are."""


def blocks_of(form: SublayerForm, dtype: torch.dtype) -> Blocks | Declined:
    """The reason, unless calling each module would do just what the blocks do."""
    call, attention = form.calls[form.body], form.attention
    try:
        if isinstance(attention, str):
            raise Declined(attention)
        pre, post = _norm_among(form.calls[: form.body]), _norm_among(form.calls[form.body + 1 :])
        if attention is not None:
            heads = heads_of(attention, pre, dtype)
            return Blocks(heads, _half(None, Output(projection_of([attention.out_proj], dtype)), post, form.scale))
        if patch_of(call.module, FusedMlp) is None and any(map(_fused_experts, descendants(call.module))):
            raise Routed("")
        if call.kwargs or len(call.args) != 1 or call.part is not None:
            raise Declined("it is neither attention nor a gated MLP")
        return Blocks(None, _half(pre, fused_patch(call.module, FusedMlp).body(dtype), post, form.scale))
    except Declined as reason:
        return reason.with_traceback(None)


def _half(pre: Norm | None, body: Body, post: Norm | None, scale: float) -> Half:
    """The last GEMM applies the scale if it can, which saves a pass in each direction."""
    if post is None and type(out_proj := body.out_proj) is Dense and out_proj.biases[0] is None:
        out_proj.factor, scale = scale, 1
    return Half(pre, body, post, scale)


def _fused_experts(module: nn.Module) -> bool:
    patch = patch_of(module, FusedExperts)
    return patch is not None and patch.obstacle() is None and chosen_experts(module) is None


def _norm_among(calls: Sequence[Any]) -> Norm | None:
    norms = []
    for module, args, kwargs, part in calls:
        if kwargs or len(args) != 1 or part is not None:
            raise Declined("a norm takes or gives more than the hidden states")
        if type(module) is nn.Identity or (type(module) is nn.Dropout and not (module.p and module.training)):
            check_bypass(module)
        elif type(module) is nn.Dropout:
            raise Declined("it has dropout", "set that to 0")
        else:
            norms.append(norm_of(module))
    if len(norms) > 1:
        raise Declined("it has two norms in a row")
    return norms[0] if norms else None


def check_tensors(form: SublayerForm, blocks: Blocks, x: Tensor, autocast: bool) -> None:
    (heads, half), width = blocks, x.shape[-1]
    in_proj, out_proj = blocks.projections()
    reason = in_proj.obstacle(x, autocast) or out_proj.obstacle(x, autocast)
    if in_proj.inputs != width or out_proj.outputs[0] != width:
        reason = "its projections do not have the width of its input"
    sized = [(half.pre if heads is None else heads.pre, width), (half.post, width)]
    if heads is not None:
        sized += zip(heads.norms, [heads.size] * 2 if heads.norms_per_head else heads.widths, strict=False)
    for norm, size in sized:
        for tensor in norm[:2] if norm is not None else ():
            reason = reason or (None if tensor is None else unfit(tensor, (size,), x, None))
        if norm is not None and norm.width not in (None, size):
            reason = "a norm is made for another width"
    if reason is None and half.post is not None and x.dtype != torch.float32:
        patch = next(filter(None, (patch_of(call.module, FusedNorm) for call in form.calls[form.body + 1 :])))
        formula = patch.formula_for(x, [tensor for tensor in half.post[:2] if tensor is not None])
        reason = None if formula is not None and formula.dtype == x.dtype else "its last norm widens the stream's type"
    if reason is not None:
        raise Declined(reason)


def half_cost(form: SublayerForm, blocks: Blocks, precision: Precision) -> list[Part]:
    """Of what comes before the body, the body, and the norm after it if there is one."""
    (heads, half), size = blocks, precision.compute
    out_proj = half.body.out_proj
    width, pre = out_proj.outputs[0], half.pre if heads is None else heads.pre
    before = (
        Part(width * precision.stream)
        if pre is None
        else norm_cost(width, precision.stream, width * size, precision, pre.settings[2])
    )
    if heads is None:
        body = half.body.cost(precision)
        body = replace(body, replayed=width * size * (half.post is not None))
    else:
        module, in_proj = form.calls[form.body].module, heads.projection
        shape = Shape(heads.widths[0], sum(heads.widths), heads.widths[0] // heads.size)
        body = attention_cost(module, getattr(module, "config", None), shape, precision, described=True)
        before = replace(before, working=before.working + shape.projected * size)  # autograd holds their gradients
        body = replace(
            body,
            kept=body.kept + in_proj.kept + out_proj.kept + sum(heads.widths[: len(heads.norms)]) * size,
            temporary=max(in_proj.temporary, out_proj.temporary),
            multiplied=width * shape.projected + out_proj.inputs * width,
        )
    after = [] if half.post is None else [norm_cost(width, size, 0, precision, half.post.settings[2])]
    return [replace(part, fused=True) for part in (before, body, *after)]
