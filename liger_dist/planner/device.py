"""Plan the levels of a stack of layers each time that a batch enters it, within the budget of its device."""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from liger_dist._internals.modules import modules_on
from liger_dist._internals.parallel import ulysses
from liger_dist.config import parse_bytes
from liger_dist.engines.engine import Engine, Optimizer
from liger_dist.engines.live import LiveEngine, weights_of
from liger_dist.head.call import thread
from liger_dist.layers.call import LayerCall
from liger_dist.memory.cost import BatchShape, Precision
from liger_dist.memory.host import host_memory_available, local_ranks
from liger_dist.ops._dispatch import autocast_dtype, on_triton
from liger_dist.patches.patch import Fusion
from liger_dist.planner.agreement import Agreement
from liger_dist.planner.choice import CHOICES, fastest, least_budget, longest, size, summary, usable
from liger_dist.planner.estimate import Estimate, StackCall
from liger_dist.planner.foreign import ModuleReader
from liger_dist.planner.outline import outline_of
from liger_dist.probe.stacks import can_recompute, stacks_of
from liger_dist.report import note, say, withdraw

# On a GPU, and not there yet in the first forward: cuBLAS's workspaces for this thread and for backward's. Later it is
# room for blocks that the allocator hands out larger than they were asked for.
_WORKSPACES = 64 * 2**20
_NO_OPTIMIZER = (
    '"fit" has met no optimizer, and this batch leaves no room for Adam\'s state; '
    "build the optimizer after `apply`, so that it is counted at once."
)
_NO_ENGINE = (
    '"fit" has met no engine, and counts no buffers of one; '
    "if there is one, call `apply` before building it, or on the engine itself."
)


@dataclass
class _Run:
    """A call of a stack that has been planned."""

    call: StackCall
    levels: Sequence[str]
    kept: int
    spare: int  # what the budget leaves for the pool of CUDA graphs
    position: int = -1  # of the layer that ran last
    policy: Any = None  # a weak reference to that layer's checkpoint policy, which lives until its backward

    def waiting(self) -> bool:
        return self.policy is not None and self.policy() is not None


class DeviceFit:
    """For the part of a model that runs on one `device` of a `device_map`, or with None for the whole of it.

    The calls of all threads share the device, and so the budget.
    """

    def __init__(self, model: Callable[[], nn.Module | None], fusion: Fusion, device: torch.device | None) -> None:
        self.model, self.fusion, self._planning = model, fusion, threading.RLock()
        self._device, self._where = device, "" if device is None else f" on {device}"
        self._survey: _Survey | None = None
        self._runs: list[_Run] = []  # that wait for their backward
        self._thread = threading.local()  # its `running` calls by stack, and its `latest`
        self._expected: list[StackCall] | None = None  # the calls of the step before
        self._slowest: dict[int, tuple[int, ...]] = {}
        self._agreements: dict[int, Agreement] = {}  # by stack. They outlast a survey, which one rank may renew alone.

    def level(self, layer: nn.Module, hidden: Tensor, call: LayerCall, with_rows: bool, may_recompute: bool) -> str:
        """`with_rows` says whether attention has the padding put back."""
        with self._planning:
            if self._survey is None:
                self._renew_survey(hidden)
            if self._survey is None or layer not in self._survey.places:  # a wrapper passes for the layer, say
                return "mlp"
            stack, position = self._survey.places[layer]
            running = vars(self._thread).setdefault("running", {})
            if (run := running.get(stack)) is None or position <= run.position:
                run = running[stack] = self._plan(stack, hidden, call, with_rows, may_recompute)
                position = self._survey.places[layer][1]  # by a new survey, if layers have been taken out
        run.position, self._thread.latest = position, run
        if position in self._agreements[stack].unwatched:  # it may hold a collective, so all ranks do the same with it
            return max(
                run.levels[position], "layer" if may_recompute and can_recompute(layer) else "mlp", key=CHOICES.index
            )
        return run.levels[position]

    def spare(self) -> int:
        """Of the call whose level this thread asked for last."""
        return getattr(vars(self._thread).get("latest"), "spare", 0)

    def run(self, policy: Any, call: Callable[[], Any], device: torch.device) -> Any:
        """Run the layer whose level this thread asked for last. `policy` lives until that one's backward."""
        if (run := vars(self._thread).pop("latest", None)) is None:
            return call()
        run.policy, agreement = weakref.ref(policy), self._agreements[run.call.stack]
        if run.position not in agreement.unwatched:
            return call()
        known = len(agreement.groups)
        with agreement.watching(run.position):
            output = call()
        if len(agreement.groups) > known:
            run.levels = agreement.agreed(run.levels, device)
        return output

    def _renew_survey(self, hidden: Tensor) -> None:
        if (model := self.model()) is not None:
            self._survey = _Survey(model, self.fusion, hidden, self._device)

    def _plan(self, stack: int, hidden: Tensor, given: LayerCall, with_rows: bool, may_recompute: bool) -> _Run:
        held = [run for run in self._runs if run.waiting()]
        assert self._survey is not None
        if not held and any(run.call.stack == self._survey.outline.main for run in self._runs):
            self._expected = [run.call for run in self._runs]
        self._runs = held
        if not held and self._survey.outdated(hidden):
            self._renew_survey(hidden)
        survey = self._survey
        masked = any(isinstance(value, Tensor) and value.ndim == 4 and value.shape[-1] > 1 for value in given.values)
        rows = len(hidden) if hidden.ndim > 2 else 1
        mask = given.mask
        documents = survey.config.attention and not masked
        batch = BatchShape(
            rows, hidden.shape[:-1].numel() // max(rows, 1), masked or mask is not None, documents, survey.split
        )
        if mask is not None and with_rows:
            batch = BatchShape(*mask.shape, padded=True, share=batch.tokens / (mask.shape[0] * mask.shape[1]))
        repeated = any(run.call.stack == stack for run in held)
        call = StackCall(stack, batch, survey.live.accumulating(), repeated, constant=not hidden.requires_grad)
        allowed = CHOICES[: 2 if not may_recompute else 4 if hidden.is_cuda else 3]
        beside = sum(run.kept for run in held)
        if hidden.is_cuda:  # whatever else is there: another model, a cache, gradients that wait to be reduced
            allocated = torch.cuda.memory_stats_as_nested_dict(hidden.device)["allocated_bytes"]["all"]["current"]
            beside = max(beside, allocated - survey.start(call)) + _WORKSPACES
        if mask is not None and mask.layout.index is not None:  # the head is given padded states, and returns such
            copies = 2 + 4 * mask.layout.shares_prefixes  # whole documents' keys and values, and their gradients
            beside += copies * mask.shape[0] * mask.shape[1] * hidden.shape[-1] * hidden.element_size()
        levels = self._choose(call, allowed, beside)
        if levels is None and not survey.live.knows_optimizer and survey.forget_optimizer():
            if levels := self._choose(call, allowed, beside):
                note(self.fusion.report, _NO_OPTIMIZER)
            else:
                self._renew_survey(hidden)
                survey = self._survey
        if stack not in self._agreements:
            self._agreements[stack] = Agreement([layer for layer, place in survey.places.items() if place[0] == stack])
        levels = self._agreements[stack].agreed(levels, hidden.device)
        if levels is None:
            survey.refused = True
            raise MemoryError(self._shortfall(call, allowed, beside))
        kept, peak = survey.weigh(call, levels)
        self._announce(call, levels, peak + beside)
        # A replayed layer also keeps its input, and a capture runs one layer more.
        spare = survey.budget - peak - beside - kept // 4 - 4 * kept // len(levels)
        self._runs = [*held, _Run(call, levels, kept, spare if set(levels) == {CHOICES[0]} else 0)]
        return self._runs[-1]

    def _choose(self, call: StackCall, allowed: tuple[str, ...], beside: int) -> tuple[str, ...] | None:
        """Leave room for the calls that came after this one in the step before."""
        survey = self._survey
        assert survey is not None
        room = survey.budget - beside
        later = tuple((self._expected or [])[len(self._runs) + 1 :])
        if self._expected is None and call.stack != survey.outline.main:  # how much will follow is not known yet
            allowed = allowed[2:] or allowed[1:]
        # Rounded, so that batches of nearly one length share a plan.
        roomy = room - room % (1 << max(room.bit_length() - 10, 0))
        if levels := survey.plan(_rounded(call), tuple(map(_rounded, later)), allowed, roomy):
            return levels
        if later and survey.plan(call, (), allowed, room):
            return survey.thriftiest(call, allowed)
        if levels := survey.plan(call, (), allowed, room):
            return levels
        # An earlier call took the room, not knowing of this one. From the next step on it will know.
        earlier = [survey.estimate(run.call) for run in self._runs]
        room += sum(run.kept for run in self._runs)
        if earlier and least_budget([*earlier, survey.estimate(call)], allowed) <= room:
            return survey.thriftiest(call, allowed)
        return None

    def _announce(self, call: StackCall, levels: Sequence[str], peak: int) -> None:
        """The first plan of a stack, and then only those that go a good deal further than any before."""
        assert self._survey is not None
        steps = sum(map(CHOICES.index, levels))
        reach = -(-4 * steps // len(levels)), peak > self._survey.budget
        said = self._slowest.get(call.stack)
        if said is None or any(now > before for now, before in zip(reach, said, strict=True)):
            self._slowest[call.stack] = tuple(map(max, reach, said or reach))
            name, (rows, length, *_) = self._survey.names[call.stack], call.batch
            say(
                f"liger-dist: fit runs {name}{self._where} at {summary(levels)} for {rows} x {length} tokens, "
                f"and expects a peak of {size(peak)} with a budget of {size(self._survey.budget)}"
            )

    def _shortfall(self, call: StackCall, allowed: tuple[str, ...], beside: int) -> str:
        survey = self._survey
        assert survey is not None
        rows, length, *_ = call.batch

        def need(length: int) -> int:
            return (
                least_budget([survey.estimate(call._replace(batch=call.batch._replace(length=length)))], allowed)
                + beside
            )

        if (needed := need(length)) <= survey.budget:
            return 'activations="fit" found that the batch of another rank does not fit; see the error of that rank'
        worst = survey.estimate(call).peak(survey.thriftiest(call, allowed))
        most = longest(lambda length: need(length) <= survey.budget)
        remedy = (
            f"or at most {rows} x {most} tokens in a batch"
            if most
            else "but no shorter batch: shard over more ranks, offload the optimizer, or train adapters"
        )
        return (
            f'activations="fit" is {size(needed - survey.budget)} short{self._where} for {rows} x {length} tokens: '
            f"the least is {size(needed)}, in the {worst.name} phase (weights {size(worst.weights)}, "
            f"optimizer {size(worst.optimizer)}, gradients {size(worst.gradients)}, already held {size(beside)}), "
            f'and the budget is {size(survey.budget)}. A "memory_budget" of {needed} bytes would do, {remedy}'
        )


class _Survey:
    """The model and its engine as they are now, and the plans that have been made for them."""

    def __init__(self, model: nn.Module, fusion: Fusion, hidden: Tensor, device: torch.device | None) -> None:
        self.config, self._report, self.live = fusion.config, fusion.report, LiveEngine(model, hidden.device)
        self._device = device
        self._state = self._read_state(hidden)
        self.refused = False  # the remedy may be another optimizer or engine, which the next call must look for
        precision = Precision(hidden.dtype, autocast_dtype(hidden), hidden.is_cuda, on_triton(hidden))
        weights, stacks = weights_of(self.live.root() or model), stacks_of(model)
        if device is not None:
            here = set(modules_on(device, model))
            weights = defaultdict(dict, {module: own for module, own in weights.items() if module in here})
            stacks = {name: own for name, stack in stacks.items() if (own := [it for it in stack if it in here])}
        self.outline = outline_of(model, stacks.values(), ModuleReader(weights, precision))
        if self.outline.head is not None and _builds_logits():
            self.outline = replace(self.outline, head=replace(self.outline.head, fused=False))
        self.footprint = self.live.engine.footprint(self.outline.parameters)
        if type(self.live.engine) is Engine and dist.is_initialized() and dist.get_world_size() > 1:
            note(fusion.report, _NO_ENGINE)
        else:
            withdraw(fusion.report, _NO_ENGINE)
        if self.live.knows_optimizer:
            withdraw(fusion.report, _NO_OPTIMIZER)
        self.names = list(stacks)
        self.places = weakref.WeakKeyDictionary(
            {layer: (i, j) for i, stack in enumerate(stacks.values()) for j, layer in enumerate(stack)}
        )
        self.split = next((it.world_size for it in map(ulysses, model.modules()) if it is not None), 1)
        budget = self.config.memory_budget
        self.budget = parse_bytes(budget) if budget else _default_budget(hidden.device)
        self._cache()

    def _cache(self) -> None:
        self.plan, self.weigh = lru_cache(1024)(self._plan), lru_cache(1024)(self._weigh)
        self.start = lru_cache(1024)(self._start)

    def forget_optimizer(self) -> bool:
        """Assume one with no state, in place of Adam. False if that has been done already."""
        before = self.footprint
        self.footprint = replace(self.live.engine, optimizer=Optimizer(0)).footprint(self.outline.parameters)
        self._cache()
        return self.footprint != before

    def outdated(self, hidden: Tensor) -> bool:
        return self.refused or self._read_state(hidden) != self._state

    def estimate(self, call: StackCall) -> Estimate:
        return Estimate(self.outline, self.footprint, self.config, call)

    def thriftiest(self, call: StackCall, allowed: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self.estimate(call).uniform(allowed[-1]))

    def _read_state(self, hidden: Tensor) -> tuple[Any, ...]:
        losses = [name for name, part in self._report.fused.items() if part == "loss"], _builds_logits()
        root = self.live.root()
        here = None if self._device is None or root is None else [*map(id, modules_on(self._device, root))]
        return hidden.dtype, hidden.device, autocast_dtype(hidden), losses, here, self.live.fingerprint()

    def _plan(
        self, call: StackCall, later: tuple[StackCall, ...], allowed: tuple[str, ...], room: int
    ) -> tuple[str, ...] | None:
        calls = [call, *(each._replace(accumulating=call.accumulating) for each in later)]
        calls = [c._replace(followed=any(d.stack == c.stack for d in calls[i + 1 :])) for i, c in enumerate(calls)]
        levels = fastest([self.estimate(each) for each in calls], allowed, room)
        return None if levels is None else tuple(levels[: len(self.outline.stacks[call.stack])])

    def _weigh(self, call: StackCall, levels: tuple[str, ...]) -> tuple[int, int]:
        """What the call leaves for backward, and its peak."""
        estimate = self.estimate(call)
        kept = sum(estimate.cost(position, level).kept for position, level in enumerate(levels))
        return kept + estimate.left_for_backward(), estimate.peak(levels).total

    def _start(self, call: StackCall) -> int:
        return self.estimate(call).at_start().total


def _builds_logits() -> bool:
    return thread.call is None or thread.call.head is None or thread.call.may_build_logits


def _rounded(call: StackCall) -> StackCall:
    """With its length, and the share of it that runs, rounded up by less than a thirty-second of the whole."""
    step = 1 << max(call.batch.length.bit_length() - 6, 0)
    length, share = -(-call.batch.length // step) * step, math.ceil(64 * call.batch.share) / 64
    return call._replace(batch=call.batch._replace(length=length, share=share))


def _default_budget(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return usable(min(free + torch.cuda.memory_reserved(device), allowed))
    return host_memory_available() // local_ranks() + psutil.Process().memory_info().rss
