"""One training call of a stack: replay each layer that has a graph for it, and say why another has none."""

import statistics
import time
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from liger_dist._internals.autograd import can_replay, may_install_hooks
from liger_dist._internals.modes import DISPATCH_MODES
from liger_dist.graphs.arguments import Results, Template, flattened, run_flat, without_sizes
from liger_dist.graphs.capture import OTHER_DRAWS, Job
from liger_dist.graphs.node import placement, replay
from liger_dist.graphs.pool import Pool
from liger_dist.graphs.stack import Graphs, Shelf, is_second_use
from liger_dist.graphs.weights import HeldTensors
from liger_dist.layers.call import LayerCall, Values
from liger_dist.layers.plan import Plan
from liger_dist.layers.trial import Untouchable, is_shared
from liger_dist.memory.checkpoint import Recompute
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.ops._documents import Documents
from liger_dist.ops._low_rank import other_draws
from liger_dist.patches.patch import Patch
from liger_dist.report import Declined, explain, looked_at, note, repeat_notes, starred
from liger_dist.tokens.cache import is_cache
from liger_dist.tokens.masks import Mask
from liger_dist.tokens.static import StaticMask

_IS_TRAINED = attrgetter("requires_grad")
RunPlan = Callable[[Plan, LayerCall, CheckpointPolicy, Tensor], Any]  # eagerly


class _Replayed(NamedTuple):
    output: Any


class GraphedCall:
    """`last` is the stack's last layer."""

    def __init__(self, graphs: Graphs, last: Patch) -> None:
        self.graphs, self._last = graphs, last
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
            self._has_caught_up = Pool.mark(x.device) if layer is self._last else None
            # A replay would spare only this, and none of the time that an engine takes round the layer.
            began, output = time.perf_counter(), eagerly(plan, call, policy, x)
            self._launching.append(time.perf_counter() - began)
            return output
        looked_at("graphs")
        try:
            if replayed := self._replayed(layer, eagerly, plan, call, policy, x):
                return replayed.output
        except Declined as reason:
            self.graphs.is_plain = False  # the next call may get round this by joining its rows
            what = f"The card waits for the host, and {starred(layer.name)} is not replayed as a CUDA graph"
            note(layer.fusion.report, explain(what, reason, reason.remedy), topic='"graphs"')
        return eagerly(plan, call, policy, x)

    def _replayed(
        self, layer: Patch, eagerly: RunPlan, plan: Plan, call: LayerCall, policy: CheckpointPolicy, x: Tensor
    ) -> _Replayed | None:
        shelf, recomputes = self.graphs.shelf(plan.slots), isinstance(policy, Recompute)
        self._check(shelf, call, policy, x)
        held = call.guard.remember("held", HeldTensors, layer.module, call.guard)
        if (own := held.read()) is None:
            del call.guard.verdicts["held"]
            shelf.graphs.clear()
            shelf.trials.clear()
            return None
        tensors = [x]
        templates = flattened(_without_unread(call), tensors, self._static)
        level = "lean" if recomputes else policy.level, policy.tile_tokens
        function = partial(_run, partial(eagerly, plan), _bare(call), templates, held, own)
        job = Job(function, (*tensors, *own), len(tensors) + held.move * len(own), len(tensors), level, recomputes)
        placed = placement(job)
        form = placed, level, recomputes, x.requires_grad, self._settings, *map(_IS_TRAINED, own)
        key = form, x.shape, templates
        if (graph := shelf.graphs.get(key)) is None or not graph.trial.holds():
            # Graphs of weights that have moved would never be asked for again.
            shelf.graphs = {old: it for old, it in shelf.graphs.items() if old[0][0] == placed and it.trial.holds()}  # type: ignore[index]
            if not is_second_use(shelf, key):
                return None
            # Code that has been shown to treat each token alone needs one trial for all lengths.
            form = (form, without_sizes(templates)) if call.mask else key
            may_reside = not (recomputes or held.move or layer.fusion.config.activations == "fit")
            if (graph := self.graphs.capture(shelf, key, form, job, may_reside)) is None:
                return None
        repeat_notes(shelf.notes)
        policy.reached = graph.trial.reached
        return _Replayed(graph.results.deliver(replay(graph, job, placed, call.guard, policy), call.values))

    def _check(self, shelf: Shelf, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> None:
        if obstacle := shelf.refusal or self.obstacle or self.graphs.obstacle:
            raise obstacle.within()
        if call.mask is not None and not call.mask.layout.is_filled:
            raise Declined("its rows have not been joined")
        if not may_install_hooks() or DISPATCH_MODES.value() or torch.is_anomaly_enabled() or not can_replay():
            raise Declined("a checkpoint, saved-tensor hooks or a mode of torch's is at work round it")
        if isinstance(policy, Recompute) and policy.offloads:
            raise Declined("it offloads its activations", 'set "activations": "layer"')
        self.graphs.check_surroundings(x.device)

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


def _without_unread(call: LayerCall) -> Values:
    """Where tokens are joined, a probe has shown that the layer only passes on what has no entry for each of them."""
    if call.mask is None:
        return call.values
    return tuple(
        Untouchable if isinstance(kind, type) and not is_shared(kind) and not is_cache(kind) else value
        for value, kind in zip(call.values, call.kinds, strict=True)
    )


def _bare(call: LayerCall) -> LayerCall:
    """With only its masks. Other arguments may come to hold the layer's results, and so the node that holds this."""
    bare = LayerCall(call.forward, tuple(it if type(it) is Mask else None for it in call.values), call.keywords)
    bare.weights, bare.modules = call.weights, call.modules
    return bare


def _run(
    eagerly: Callable[[LayerCall, CheckpointPolicy, Tensor], Any],
    bare: LayerCall,
    templates: Template,
    held: HeldTensors,
    own: Sequence[Tensor],
    tensors: Sequence[Tensor],
    policy: CheckpointPolicy,
    is_static: bool = True,
) -> tuple[Results, list[Tensor]]:
    """The layer on these inputs, and with the last of the `tensors` in place of its `own`.

    A second derivative cannot do with static masks.
    """

    def run(values: Values) -> Any:
        call = copy(bare)
        call.values = values if is_static else tuple(mask or it for mask, it in zip(bare.values, values, strict=True))
        call.weights = [stand_ins.get(id(it), it) for it in bare.weights]
        return eagerly(call, policy, tensors[0])

    count = len(tensors) - len(own)
    stand_ins = dict(zip(map(id, own), tensors[count:], strict=True))
    with held.replaced(stand_ins):
        return run_flat(run, templates, tensors[1:count])
