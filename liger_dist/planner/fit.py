"""`activations="fit"`: plan the levels of a stack of layers each time that a batch enters it."""

import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from liger_dist.config import Config, parse_bytes
from liger_dist.engines.live import Surroundings, shard_group
from liger_dist.head.call import modules_along
from liger_dist.head.fused import FusedLoss
from liger_dist.modules.swap import swaps, unwrapped
from liger_dist.ops._dispatch import on_triton
from liger_dist.planner.choice import CHOICES, fastest, least_budget, longest, size, summary, usable
from liger_dist.planner.estimate import Call, Estimate
from liger_dist.planner.foreign import BlockReader
from liger_dist.planner.outline import outline_of, stacks_of
from liger_dist.recognition.probe import isolated
from liger_dist.recompute.cost import Batch
from liger_dist.recompute.offload import host_memory_available
from liger_dist.recompute.scope import Scope
from liger_dist.report import say

# On a GPU, and not there yet in the first forward: cuBLAS's workspaces for this thread and for backward's. Later it is
# room for blocks that the allocator hands out larger than they were asked for.
_WORKSPACES = 64 * 2**20


@dataclass
class _Run:
    """A call of a stack that has been planned."""

    call: Call
    levels: Sequence[str]
    kept: int
    position: int = -1  # of the layer that ran last
    scope: Any = None  # a weak reference to that layer's scope, which lives until its backward

    def waiting(self) -> bool:
        return self.scope is not None and self.scope() is not None


class Fit:
    def __init__(self, model: nn.Module, config: Config) -> None:
        self.model, self.config = model, config
        self._survey: _Survey | None = None
        self._runs: list[_Run] = []  # that wait for their backward
        self._running: dict[int, _Run] = {}  # by stack
        self._latest: _Run | None = None
        self._expected: list[Call] | None = None  # the calls of the step before
        self._slowest: dict[int, tuple[int, ...]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(Fit(self.model, self.config))  # a copy of the model has its own surroundings

    def level(self, layer: nn.Module, hidden: Tensor, others: Iterable[Any], may_repeat: bool) -> str:
        """`others` are the layer's other arguments."""
        if self._survey is None:
            self._survey = _Survey(self.model, self.config, hidden)
        if layer not in self._survey.places:  # it has been put inside a wrapper that passes for the layer
            return "mlp"
        stack, position = self._survey.places[layer]
        run = self._running.get(stack)
        if run is None or position <= run.position:
            with isolated():
                run = self._running[stack] = self._plan(stack, hidden, others, may_repeat)
        run.position, self._latest = position, run
        return run.levels[position]

    def watch(self, scope: Scope) -> None:
        """`scope` runs the layer whose level was asked for last."""
        if self._latest is not None:
            self._latest.scope = weakref.ref(scope)

    def _plan(self, stack: int, hidden: Tensor, others: Iterable[Any], may_repeat: bool) -> _Run:
        held = [run for run in self._runs if run.waiting()]
        assert self._survey is not None
        if not held and any(run.call.stack == self._survey.outline.main for run in self._runs):
            self._expected = [run.call for run in self._runs]
        self._runs = held
        if not held and self._survey.outdated(hidden):
            self._survey = _Survey(self.model, self.config, hidden)
        survey = self._survey
        masked = any(isinstance(value, Tensor) and value.ndim == 4 and value.shape[-1] > 1 for value in others)
        rows = len(hidden) if hidden.ndim > 2 else 1
        batch = Batch(rows, hidden.shape[:-1].numel() // max(rows, 1), masked)
        repeated = any(run.call.stack == stack for run in held)
        call = Call(stack, batch, survey.surroundings.accumulating(), repeated, constant=not hidden.requires_grad)
        allowed = CHOICES[: 2 if not may_repeat else 4 if hidden.is_cuda else 3]
        beside = sum(run.kept for run in held)
        if hidden.is_cuda:  # whatever else is there: another model, a cache, gradients that wait to be reduced
            allocated = torch.cuda.memory_stats_as_nested_dict(hidden.device)["allocated_bytes"]["all"]["current"]
            beside = max(beside, allocated - survey.start(call)) + _WORKSPACES
        levels = self._choose(call, allowed, beside)
        if (group := survey.groups[stack]) is not None:
            levels = _agreed(levels, len(survey.outline.stacks[stack]), group, hidden.device)
        if levels is None:
            survey.refused = True
            raise MemoryError(self._shortfall(call, allowed, beside))
        kept, peak = survey.weigh(call, levels)
        self._announce(call, levels, peak + beside)
        self._runs = [*held, _Run(call, levels, kept)]
        return self._runs[-1]

    def _choose(self, call: Call, allowed: tuple[str, ...], beside: int) -> tuple[str, ...] | None:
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

    def _announce(self, call: Call, levels: Sequence[str], peak: int) -> None:
        """The first plan of a stack, and then only those that go a good deal further than any before."""
        assert self._survey is not None
        steps = sum(map(CHOICES.index, levels))
        reach = -(-4 * steps // len(levels)), peak > self._survey.budget
        said = self._slowest.get(call.stack)
        if said is None or any(now > before for now, before in zip(reach, said, strict=True)):
            self._slowest[call.stack] = tuple(map(max, reach, said or reach))
            name, (rows, length, _) = self._survey.names[call.stack], call.batch
            say(
                f"liger-dist: fit runs {name} at {summary(levels)} for {rows} x {length} tokens, "
                f"and expects a peak of {size(peak)} with a budget of {size(self._survey.budget)}"
            )

    def _shortfall(self, call: Call, allowed: tuple[str, ...], beside: int) -> str:
        survey = self._survey
        assert survey is not None
        rows, length, padded = call.batch

        def need(length: int) -> int:
            return least_budget([survey.estimate(call._replace(batch=Batch(rows, length, padded)))], allowed) + beside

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
            f'activations="fit" is {size(needed - survey.budget)} short for {rows} x {length} tokens: the least is '
            f"{size(needed)}, in the {worst.name} phase (weights {size(worst.weights)}, "
            f"optimizer {size(worst.optimizer)}, gradients {size(worst.gradients)}, already held {size(beside)}), "
            f'and the budget is {size(survey.budget)}. A "memory_budget" of {needed} bytes would do, {remedy}'
        )


class _Survey:
    """The model and its engine as they are now, and the plans that have been made for them."""

    def __init__(self, model: nn.Module, config: Config, hidden: Tensor) -> None:
        self.config, self.surroundings = config, Surroundings(model)
        self._losses = [swap for module in model.modules() for swap in swaps(module) if isinstance(swap, FusedLoss)]
        self._state = self._read_state(hidden)
        self.refused = False  # the remedy may be another optimizer or engine, which the next call must look for
        reader = BlockReader(
            self.surroundings.weights, hidden.dtype, _autocast(hidden), hidden.is_cuda, on_triton(hidden)
        )
        self.outline = outline_of(model, reader)
        if self.outline.head is not None and self._builds_logits():
            self.outline = replace(self.outline, head=replace(self.outline.head, fused=False))
        self.footprint = self.surroundings.footprint(self.outline.parameters, hidden.device)
        stacks = stacks_of(model)
        self.names = list(stacks)
        self.places = {layer: (i, j) for i, stack in enumerate(stacks.values()) for j, layer in enumerate(stack)}
        self.groups = [next(filter(None, map(shard_group, stack)), None) for stack in stacks.values()]
        self.budget = parse_bytes(config.memory_budget) if config.memory_budget else _default_budget(hidden.device)
        self.plan = lru_cache(1024)(self._plan)
        self.weigh = lru_cache(1024)(self._weigh)
        self.start = lru_cache(1024)(self._start)

    def outdated(self, hidden: Tensor) -> bool:
        return self.refused or self._read_state(hidden) != self._state

    def estimate(self, call: Call) -> Estimate:
        return Estimate(self.outline, self.footprint, self.config, call)

    def thriftiest(self, call: Call, allowed: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self.estimate(call).uniform(allowed[-1]))

    def _read_state(self, hidden: Tensor) -> tuple[Any, ...]:
        losses = [swap.name in swap.report.fused for swap in self._losses], self._builds_logits()
        return hidden.dtype, hidden.device, _autocast(hidden), losses, self.surroundings.fingerprint()

    def _builds_logits(self) -> bool:
        """A fused head stands aside in a call without labels. In any other, a stand-in shadows the head just now."""
        holders = ((swap.path[-1], modules_along(swap.module, swap.path[:-1])[-1]) for swap in self._losses)
        return not any(name in vars(unwrapped(holder)) for name, holder in holders)

    def _plan(self, call: Call, later: tuple[Call, ...], allowed: tuple[str, ...], room: int) -> tuple[str, ...] | None:
        calls = [call, *(each._replace(accumulating=call.accumulating) for each in later)]
        calls = [c._replace(followed=any(d.stack == c.stack for d in calls[i + 1 :])) for i, c in enumerate(calls)]
        levels = fastest([self.estimate(each) for each in calls], allowed, room)
        return None if levels is None else tuple(levels[: len(self.outline.stacks[call.stack])])

    def _weigh(self, call: Call, levels: tuple[str, ...]) -> tuple[int, int]:
        """What the call leaves for backward, and its peak."""
        estimate = self.estimate(call)
        kept = sum(estimate.cost(position, level).kept for position, level in enumerate(levels))
        return kept + estimate.left_for_backward(), estimate.peak(levels).total

    def _start(self, call: Call) -> int:
        return self.estimate(call).at_start().total


def _autocast(hidden: Tensor) -> torch.dtype | None:
    kind = hidden.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _rounded(call: Call) -> Call:
    """With its length rounded up by less than a thirty-second."""
    step = 1 << max(call.batch.length.bit_length() - 6, 0)
    return call._replace(batch=call.batch._replace(length=-(-call.batch.length // step) * step))


def _agreed(levels: Sequence[str] | None, count: int, group: Any, device: torch.device) -> tuple[str, ...] | None:
    """For each layer the dearest level that any rank needs. None on all ranks if one has found none."""
    ranks = torch.tensor([len(CHOICES)] * count if levels is None else list(map(CHOICES.index, levels)), device=device)
    dist.all_reduce(ranks, dist.ReduceOp.MAX, group)
    agreed = ranks.tolist()
    return None if len(CHOICES) in agreed else tuple(CHOICES[index] for index in agreed)


def _default_budget(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return usable(min(free + torch.cuda.memory_reserved(device), allowed))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return host_memory_available() // ranks + psutil.Process().memory_info().rss
