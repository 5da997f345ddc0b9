"""One training call of a stack: replay the layers that have a graph for it, and say why another has none."""

import statistics
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from liger_dist._internals.autograd import can_replay, may_install_hooks
from liger_dist._internals.modes import DISPATCH_MODES
from liger_dist.graphs.arguments import without_sizes
from liger_dist.graphs.capture import OTHER_DRAWS
from liger_dist.graphs.node import placement, replay
from liger_dist.graphs.pool import Pool
from liger_dist.graphs.span import Member, RunPlan, Span
from liger_dist.graphs.stack import Graphs, Key
from liger_dist.graphs.weights import HeldTensors
from liger_dist.layers.call import LayerCall
from liger_dist.layers.plan import Plan
from liger_dist.memory.checkpoint import Recompute
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.ops._documents import Documents
from liger_dist.ops._low_rank import other_draws
from liger_dist.patches.patch import Patch
from liger_dist.report import Declined, explain, looked_at, note, repeat_notes, starred
from liger_dist.state.guard import outcome_of
from liger_dist.tokens.masks import Mask
from liger_dist.tokens.static import StaticMask

_IS_TRAINED = attrgetter("requires_grad")
_NOT_PASSED_ON = (
    "the model has done more with a layer's result than pass it to the next layer, which it did not in a dry run; "
    'set "graphs": false'
)


class _Replayed(NamedTuple):
    output: Any


class GraphedCall:
    """`passed_on` gives the layers whose results go to the next and nowhere else."""

    last: Patch  # of the stack's layers

    def __init__(self, graphs: Graphs, passed_on: Callable[[], Collection[Patch]]) -> None:
        self.graphs, self._passed_on = graphs, cache(passed_on)
        self._span: Span | None = None  # of the layers that have been put off
        self.obstacle = graphs.obstacle  # why no layer of this call can be replayed
        if any(graphs.draws_otherwise.values()):
            self.obstacle = Declined(OTHER_DRAWS)
        if torch.are_deterministic_algorithms_enabled():
            self.obstacle = Declined("deterministic algorithms are on, and when graphs begin depends on the clock")
        self._tokens = 0  # the most that a layer has had
        self._launching: list[float] = []  # the host's seconds for each eager layer
        self._start: tuple[torch.device, int] | None = None  # that of the first layer, and `other_draws` then
        self.has_plain_masks = False  # whether any has been left to SDPA
        self._has_begun, self._masks = False, dict[int, tuple[StaticMask, Tensor]]()
        self._has_caught_up: Callable[[], bool] | None = None

    def begin(self, size: Hashable) -> None:
        """The first to know the call's size tells it."""
        if not self._has_begun:
            self._has_begun = True
            self.graphs.begin(size)

    def make_room(self, masks: Sequence[Mask]) -> None:
        for mask in masks:
            self.graphs.capacity = self.graphs.capacity.with_room_for(cast(Documents, mask.documents))

    def keep_within(self, spare: int, device: torch.device) -> None:
        """`fit` has so many bytes to spare on that device."""
        if self.graphs.bytes_on(device) >= spare:
            self.obstacle = Declined('"fit" has no memory to spare for it')
            self.graphs.release()

    def finish(self) -> None:
        """The card has kept up if it has done all that it was given before the last layer."""
        if self._span is not None:
            raise RuntimeError(_NOT_PASSED_ON)
        if self._start is None:
            return
        device, draws = self._start
        self.graphs.draws_otherwise[self.has_plain_masks] = other_draws(device) != draws
        self.graphs.judge(self._tokens)
        if self._has_caught_up is not None:
            self.graphs.note_pace(self._tokens, self._has_caught_up(), statistics.fmean(self._launching))

    def run(
        self, layer: Patch, eagerly: RunPlan, plan: Plan, call: LayerCall, policy: CheckpointPolicy, x: Tensor
    ) -> Any:
        """What the layer returns, from a replay or else from `eagerly`."""
        if x.device.type != Pool.device_type or (self._start is None and Pool.current_stream(x.device) is None):
            return eagerly(plan, call, policy, x)
        tokens = x.shape[:-1].numel()
        if self._start is None:
            self.begin(x.shape[:-1])
            self.graphs.make_room_for(tokens)
            self._start = x.device, other_draws(x.device)
        self._tokens, self.has_plain_masks = max(self._tokens, tokens), self.has_plain_masks or call.mask is None
        if not self.graphs.pays(tokens):
            self._has_caught_up = Pool.mark(x.device) if layer is self.last else None
            # A replay would spare only this, and none of the time that an engine takes round the layer.
            x = self.caught_up(x)
            began, output = time.perf_counter(), self._eagerly(eagerly, plan, call, policy, x)
            self._launching.append(time.perf_counter() - began)
            return output
        looked_at("graphs")
        try:
            member = self._member(layer, eagerly, plan, call, policy, x)
        except Declined as reason:
            self._decline(layer, reason)
            member = None
        if member is None:
            return self._eagerly(eagerly, plan, call, policy, self.caught_up(x))
        if (
            (span := self._span) is not None
            and span.x is x
            and span.setting == member.setting
            and not member.shelf.alone
        ):
            span.members.append(member)
        else:
            span = self._span = Span(self.caught_up(x), member)
        goes_on = plan.slots in self.graphs.keeping_form and not member.shelf.alone and span.has_room()
        if goes_on and layer in self._passed_on():
            policy.reached = policy.level  # any note on that has been made by an eager call
            return span.x
        return self.caught_up(span.x)

    def caught_up(self, x: Any) -> Any:
        """Run the layers that have been put off, which have returned `x`. Gives what the last really returns."""
        span, self._span = self._span, None
        if span is None:
            return x
        if span.x is not x:
            raise RuntimeError(_NOT_PASSED_ON)
        try:
            if replayed := self._replayed(span):
                return replayed.output
        except Declined as reason:
            self._decline(span.first.layer, reason)
        for member in span.members:
            x = self._eagerly(member.eagerly, member.plan, member.call, member.policy, x)
        return x

    def _eagerly(self, eagerly: RunPlan, plan: Plan, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Any:
        output = eagerly(plan, call, policy, x)
        if type(output) is Tensor and (output.shape, output.dtype, output.device) == (x.shape, x.dtype, x.device):
            self.graphs.keeping_form.add(plan.slots)
        return output

    def _decline(self, layer: Patch, reason: Declined) -> None:
        self.graphs.is_plain = False  # the next call may get round this by joining its rows
        what = f"The card waits for the host, and {starred(layer.name)} is not replayed as a CUDA graph"
        note(layer.fusion.report, explain(what, reason, reason.remedy), topic='"graphs"')

    def _member(
        self, layer: Patch, eagerly: RunPlan, plan: Plan, call: LayerCall, policy: CheckpointPolicy, x: Tensor
    ) -> Member | None:
        """None if a tensor of the layer's has another layout than its graphs know."""
        shelf = self.graphs.shelf(plan.slots)
        if obstacle := shelf.refusal or self.obstacle or self.graphs.obstacle:
            raise obstacle.within()
        if call.mask is not None and not call.mask.layout.is_filled:
            raise Declined("its rows have not been joined")
        if isinstance(policy, Recompute) and policy.offloads:
            raise Declined("it offloads its activations", 'set "activations": "layer"')
        if self._span is None:  # else no code has run since the last look
            if not may_install_hooks() or DISPATCH_MODES.value() or torch.is_anomaly_enabled() or not can_replay():
                raise Declined("a checkpoint, saved-tensor hooks or a mode of torch's is at work round it")
            self.graphs.check_surroundings(x.device)
        held = shelf.held = shelf.held or outcome_of(HeldTensors, layer.module, call.guard, plan.slots)
        if isinstance(held, Declined):
            raise held.within()
        if (own := held.read(call.weights)) is None:
            self.graphs.forget(plan.slots)
            return None
        return Member(layer, eagerly, plan, call, policy, shelf, held, own)

    def _replayed(self, span: Span) -> _Replayed | None:
        first, (job, values, pattern, templates) = span.first, span.job(self._static)
        shelf, placed, trained = first.shelf, placement(job), (*map(_IS_TRAINED, job.tensors[job.inputs :]),)
        shelves = (*(weakref.ref(it.shelf) for it in span.members),)
        key = Key(
            placed,
            shelves,
            (pattern, span.setting, span.x.requires_grad, self._settings, trained),
            span.x.shape,
            templates,
        )
        if (graph := shelf.graphs.get(key)) is None or not graph.trial.holds():
            shelf.drop_stale(key)
            if not self.graphs.is_due(shelf, key, span.x.shape[:-1].numel()):
                return None
            # Code that has been shown to treat each token alone needs one trial for all lengths.
            is_joined = all(it.call.mask for it in span.members)
            form = key._replace(shape=None, templates=without_sizes(templates)) if is_joined else key
            may_reside = not (job.recomputes or first.held.move or first.layer.fusion.config.activations == "fit")
            if (graph := self.graphs.capture(shelf, key, form, job, may_reside)) is None:
                return None
        repeat_notes(shelf.notes)
        span.members[-1].policy.reached = graph.trial.reached
        guards, policies = [it.call.guard for it in span.members], [it.policy for it in span.members]
        return _Replayed(graph.results.deliver(replay(graph, job, placed, guards, policies), values))

    def _static(self, mask: Mask) -> tuple[StaticMask, Tensor]:
        return self._masks.get(id(mask)) or self._masks.setdefault(id(mask), StaticMask.of(mask, self.graphs.capacity))

    @cached_property
    def _settings(self) -> Hashable:
        """Those by which torch chooses its kernels."""
        cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
        return (
            *(cuda.math_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
            *(matmul.allow_bf16_reduced_precision_reduction, matmul.allow_fp16_reduced_precision_reduction),
            matmul.fp32_precision,
        )
