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
from liger_dist.modules.attention import Shape, attention_cost, heads_of
from liger_dist.modules.experts import FusedExperts
from liger_dist.modules.guard import check_bypass, fused_swap
from liger_dist.modules.mlp import FusedMlp
from liger_dist.modules.norm import FusedNorm, norm_of
from liger_dist.modules.projection import projection_of
from liger_dist.modules.swap import swap_of
from liger_dist.recognition.layer import HalfForm
from liger_dist.recognition.trace import Declined
from liger_dist.recompute.cost import Part, Precision


class Blocks(NamedTuple):
    """Of one half. With `heads`, `half` is what follows attention."""

    heads: Heads | None
    half: Half

    def projections(self) -> tuple[Projection, Projection]:
        body: Any = self.half.body
        return body.inward if self.heads is None else self.heads.projection, body.outward

    def fetches(self) -> bool:
        inward, outward = self.projections()
        return inward.fetches or outward.fetches

    def unshared(self) -> "Blocks":
        """For one call. See `Projection.unshared`."""
        inward, outward = self.projections()
        if not (inward.random or outward.random):
            return self
        own = {"inward": inward.unshared()} if self.heads is None else {}
        half = replace(self.half, body=replace(self.half.body, outward=outward.unshared(), **own))  # type: ignore[type-var]
        return Blocks(self.heads and replace(self.heads, projection=inward.unshared()), half)


class Routed(Declined):
    """The body is a mixture of experts. Those are one node, and its router and any shared expert run as they are."""


def blocks_of(form: HalfForm, dtype: torch.dtype) -> Blocks | Declined:
    """The reason, unless calling each module would do just what the blocks do."""
    call, attention = form.calls[form.body], form.attention
    try:
        if isinstance(attention, str):
            raise Declined(attention)
        pre, post = _norm_among(form.calls[: form.body]), _norm_among(form.calls[form.body + 1 :])
        if attention is not None:
            heads = heads_of(attention, pre, dtype)
            return Blocks(heads, _half(None, Output(projection_of([attention.outward], dtype)), post, form.scale))
        if swap_of(call.module, FusedMlp) is None and any(map(_fused_experts, descendants(call.module))):
            raise Routed("")
        if call.kwargs or len(call.args) != 1 or call.part is not None:
            raise Declined("it is neither attention nor a gated MLP")
        return Blocks(None, _half(pre, fused_swap(call.module, FusedMlp).body(dtype), post, form.scale))
    except Declined as reason:
        return reason.with_traceback(None)


def _half(pre: Norm | None, body: Body, post: Norm | None, scale: float) -> Half:
    """The last GEMM applies the scale if it can, which saves a pass in each direction."""
    if post is None and type(outward := body.outward) is Dense and outward.biases[0] is None:
        outward.factor, scale = scale, 1
    return Half(pre, body, post, scale)


def _fused_experts(module: nn.Module) -> bool:
    swap = swap_of(module, FusedExperts)
    return swap is not None and swap.obstacle() is None and chosen_experts(module) is None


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


def check_tensors(form: HalfForm, blocks: Blocks, x: Tensor, autocast: bool) -> None:
    (heads, half), width = blocks, x.shape[-1]
    inward, outward = blocks.projections()
    reason = inward.obstacle(x, autocast) or outward.obstacle(x, autocast)
    if inward.inputs != width or outward.outputs[0] != width:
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
        swap = next(filter(None, (swap_of(call.module, FusedNorm) for call in form.calls[form.body + 1 :])))
        formula = swap.formula_for(x, [tensor for tensor in half.post[:2] if tensor is not None])
        reason = None if formula is not None and formula.dtype == x.dtype else "its last norm widens the stream's type"
    if reason is not None:
        raise Declined(reason)


def half_cost(form: HalfForm, blocks: Blocks, precision: Precision) -> list[Part]:
    """Of what comes before the body, the body, and the norm after it if there is one."""
    (heads, half), size = blocks, precision.compute
    outward = half.body.outward
    width, pre = outward.outputs[0], half.pre if heads is None else heads.pre
    before = (
        Part(width * precision.stream)
        if pre is None
        else norm_cost(width, precision.stream, width * size, precision, pre.settings[2])
    )
    if heads is None:
        body = half.body.cost(precision)
        body = replace(body, replayed=width * size * (half.post is not None))
    else:
        module, inward = form.calls[form.body].module, heads.projection
        shape = Shape(heads.widths[0], sum(heads.widths), heads.widths[0] // heads.size)
        body = attention_cost(module, getattr(module, "config", None), shape, precision, described=True)
        before = replace(before, working=before.working + shape.projected * size)  # autograd holds their gradients
        body = replace(
            body,
            kept=body.kept + inward.kept + outward.kept + sum(heads.widths[: len(heads.norms)]) * size,
            temporary=max(inward.temporary, outward.temporary),
            multiplied=width * shape.projected + outward.inputs * width,
        )
    after = [] if half.post is None else [norm_cost(width, size, 0, precision, half.post.settings[2])]
    return [replace(part, fused=True) for part in (before, body, *after)]
