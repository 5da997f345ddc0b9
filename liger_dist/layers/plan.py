"""The plan of a layer: the steps that one form of call runs as. All is recognised and checked here, and once.

A small model is bound by the host's time for each call and node. A plan of blocks has one node on each side of
attention, and asks no questions as it runs.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from liger_dist.config import Config
from liger_dist.engines.zero3 import children_muted
from liger_dist.layers.attention.block import AttentionBlock
from liger_dist.layers.attention.form import AttentionForm
from liger_dist.layers.body import FusedBody, check_hidden_states
from liger_dist.layers.call import ArgumentKind, CallForm, LayerCall, Step
from liger_dist.layers.description import ChildCall, SublayerForm, describe
from liger_dist.layers.experts import FusedExperts
from liger_dist.layers.linear.modules import projection_of
from liger_dist.layers.mixers.patch import MixerPatch
from liger_dist.layers.norm import Norm, norm_of
from liger_dist.layers.opaque import OwnLayer, OwnSublayer, WithRows
from liger_dist.layers.sublayers import Body, Sublayer, Sublayers
from liger_dist.layers.weights import BackwardRun, NodeWeights, Planning, Run, WeightSlots
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.ops._dispatch import KERNEL_DTYPES, compile_ahead
from liger_dist.patches.fused import check_bypass, fused_patch
from liger_dist.patches.patch import Patch, patches, patches_in
from liger_dist.report import Declined, LayerSummary, explain, starred
from liger_dist.state.guard import outcome_of, result_of

Blocks = AttentionBlock | Sublayers  # of one sublayer
RunSteps = Callable[[LayerCall, CheckpointPolicy, Tensor], Any]


class Plan(NamedTuple):
    steps: tuple[Step, ...]
    run: RunSteps  # which is `in_turn(steps)`
    slots: WeightSlots
    summary: LayerSummary
    needs_no_checkpoint: bool = False  # see `Step`
    needs_rows: bool = False  # whether a step has its padding put back
    calls_forward: bool = False  # whether its one step is the layer's own forward


def in_turn(steps: Sequence[Step]) -> RunSteps:
    def run(call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Any:
        for step in steps:
            x = step.run(call, policy, x)
        return x

    return steps[0].run if len(steps) == 1 else run


def plan_layer(patch: Patch, form: CallForm, x: Tensor, with_rows: Sequence[bool], fused: bool) -> Plan:
    """`with_rows` says which sublayers get their padding back. Unless it is `fused`, no module is bypassed."""
    planning = Planning(patch.fusion.config, form.autocast or form.dtype, x, patch.fusion)
    described = outcome_of(sublayers_of, patch, form.keywords, form.kinds)
    obstacle: Declined | None = outcome_of(_check_input, form, x) if fused else Declined("it runs as stock")
    if isinstance(described, Declined) or len(with_rows) not in (0, len(described)):
        reason = described if isinstance(described, Declined) else Declined("it has changed since its first run")
        whole = WithRows(OwnLayer()) if any(with_rows) else OwnLayer()
        summary = summarise(patch, reason)
        return Plan((whole,), whole.run, planning.slots, summary, needs_rows=any(with_rows), calls_forward=True)
    steps, outcomes = list[Step](), []
    for sublayer, gets_rows in zip_longest(described, with_rows):
        has_documents = form.mask is not None and not gets_rows
        found: Blocks | Declined = obstacle or outcome_of(_fitted, sublayer, planning, form, has_documents)
        outcomes.append((sublayer, found))
        step: Step = OwnSublayer(sublayer) if isinstance(found, Declined) else found
        step = WithRows(step) if gets_rows else step
        both = steps[-1].followed_by(step) if steps else None
        steps[len(steps) - bool(both) :] = [both or step]
    if form.mask is None and all(type(step) is OwnSublayer for step in steps):
        steps = [OwnLayer()]
    summary, needs_no_checkpoint = summarise(patch, obstacle or outcomes), all(it.needs_no_checkpoint for it in steps)
    is_own = type(steps[0]) is OwnLayer
    return Plan(tuple(steps), in_turn(steps), planning.slots, summary, needs_no_checkpoint, any(with_rows), is_own)


def sublayers_of(patch: Patch, keywords: tuple[str, ...], kinds: Sequence[ArgumentKind]) -> tuple[SublayerForm, ...]:
    if patch.previous is not None:
        raise Declined("something had replaced its forward before `apply`", "undo that")
    return describe(patch.module, keywords, kinds)


def _check_input(form: CallForm, x: Tensor) -> None:
    if form.width is None:
        raise Declined("its input is not (batch, length, width)")
    check_hidden_states(x)


def _fitted(sublayer: SublayerForm, planning: Planning, form: CallForm, has_documents: bool) -> Blocks:
    blocks = blocks_of(sublayer, planning, form.width)
    if isinstance(blocks, AttentionBlock):
        blocks.fit_to(cast(AttentionForm, sublayer.attention), form, has_documents)
    return blocks


def blocks_of(form: SublayerForm, planning: Planning, width: int | None = None) -> Blocks:
    """Raises `Declined` unless calling each module does just what the blocks do."""
    child, attention = form.calls[form.body], result_of(form.attention)
    if attention is not None:
        in_proj, body = projection_of(attention.in_proj, planning), Body(projection_of([attention.out_proj], planning))
    elif child.kwargs or len(child.args) != 1 or child.part is not None:
        raise Declined("it is neither attention nor an MLP")
    else:
        body = fused_patch(child.module, FusedBody, planning.config).body(planning)
    inputs = body.inputs if attention is None else in_proj.inputs
    if not (width or inputs) == inputs == body.out_proj.outputs[0]:
        raise Declined("its projections do not have the width of its input")
    pre = _norm_among(form.calls[: form.body], planning, inputs, False)
    post = _norm_among(form.calls[form.body + 1 :], planning, inputs, True)
    if attention is None:
        return Sublayers(Sublayer(pre, body, post, form.scale))
    return AttentionBlock(attention, pre, in_proj, Sublayers(Sublayer(None, body, post, form.scale)), planning)


def _norm_among(calls: Sequence[ChildCall], planning: Planning, width: int, keeps_type: bool) -> Norm | None:
    norms = []
    for module, args, kwargs, part in calls:
        if kwargs or len(args) != 1 or part is not None:
            raise Declined("a norm takes or gives more than the hidden states")
        if type(module) is nn.Identity or (type(module) is nn.Dropout and not (module.p and module.training)):
            check_bypass(module)
        elif type(module) is nn.Dropout:
            raise Declined("it has dropout", "set that to 0")
        else:
            norms.append(norm_of(module, planning, width, keeps_type))
    if len(norms) > 1:
        raise Declined("it has two norms in a row")
    return norms[0] if norms else None


def blocks_in_any(
    form: SublayerForm, config: Config, dtypes: Sequence[torch.dtype] = KERNEL_DTYPES
) -> Blocks | Declined:
    """With no call and no weights to go by: the blocks in the first of the types that suits them."""
    found = (outcome_of(blocks_of, form, Planning(config, dtype)) for dtype in dtypes)
    first = next(found)
    return next((it for it in chain([first], found) if not isinstance(it, Declined)), first)


def expected_blocks(patch: Patch, *dtypes: torch.dtype) -> list[tuple[SublayerForm, Blocks | Declined]] | Declined:
    """What each sublayer would run as in a call with nothing but the hidden states and RoPE's tables."""
    named = list(inspect.signature(type(patch.module).forward).parameters.values())[2:]
    given: dict[str, ArgumentKind] = {
        it.name: None for it in named if it.default is it.empty and it.kind < it.VAR_POSITIONAL
    }
    given |= {it.name: (Tensor, Tensor) for it in named if it.name == "position_embeddings"}
    described = outcome_of(sublayers_of, patch, tuple(given), (None, *given.values()))
    if isinstance(described, Declined):
        return described
    with children_muted(patch.module):
        return [(it, blocks_in_any(it, patch.fusion.config, dtypes or KERNEL_DTYPES)) for it in described]


def summarise(patch: Patch, outcomes: Sequence[tuple[SublayerForm, Blocks | Declined]] | Declined) -> LayerSummary:
    """What the report says of a layer, from what each sublayer runs as, or the reason why it has none."""
    layer, name = patch.module, starred(patch.name)
    if isinstance(outcomes, Declined):
        note = explain(f"{name} runs its own code", outcomes, outcomes.remedy)
        return LayerSummary(f"{type(layer).__name__} runs its own code{_fused_in([layer])}", notes=(note,))
    fused, own, notes = list[str](), list[nn.Module](), []
    for sublayer, outcome in outcomes:
        body = sublayer.calls[sublayer.body].module
        if not isinstance(outcome, Declined):
            fused.append(type(body).__name__)
            continue
        own.append(body)
        # Neither a router nor a mixer has a fused form to lose.
        if not any(it.is_in_effect() for kind in (FusedExperts, MixerPatch) for it in patches_in(body, kind)):
            notes.append(explain(f"In {name}, {type(body).__name__} runs its own code", outcome, outcome.remedy))
    inside = [call.module for it, outcome in outcomes if isinstance(outcome, Declined) for call in it.calls]
    parts = [f"{_listed(fused)} fused"] * bool(fused)
    parts += [f"{_listed(type(it).__name__ for it in own)} as its own code{_fused_in(inside)}"] * bool(own)
    return LayerSummary(f"{type(layer).__name__} runs {', and '.join(parts)}", not own, tuple(notes))


def _fused_in(modules: Iterable[nn.Module]) -> str:
    outermost = (patches(module)[-1] for root in modules for module in root.modules() if patches(module))
    labels = [patch.label for patch in outermost if patch.label and patch.is_in_effect()]
    return f", with fused {_listed(labels)}" if labels else ""


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return " and ".join(filter(None, (", ".join(distinct[:-1]), *distinct[-1:])))


def warm_up_blocks(plan: Plan, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> None:
    """Go through the blocks once, forward and backward, only to learn which kernels they launch. No weight gets a
    gradient."""

    def run() -> None:
        start = x.detach().contiguous().requires_grad_()
        out = in_turn(steps)(call, CheckpointPolicy(policy.level, policy.tile_tokens), start)
        torch.autograd.grad(out, start, out.detach())
        # The model's last norm, which has no residual, is most likely like the layer's last.
        last = getattr(steps[-1], "rest", steps[-1])
        if isinstance(last, Sublayers) and (norm := last.sublayers[-1].pre or last.sublayers[-1].post) is not None:
            backward = BackwardRun(Run(NodeWeights([norm]), call.weights, start))
            with torch.no_grad():
                norm.backward(backward, start, start, True)

    if steps := tuple(filter(None, (step.for_warm_up() for step in plan.steps))):
        compile_ahead(run, x.device)
