"""A span's forward and backward as two graphs, for one form of call.

A replay copies the inputs into the pool and the results out of it, so no tensor of anybody's ever lies there. What
forward saves for backward is copied out too, unless the graph is `resident`: then that memory is kept for good, and is
copied only when a replay is about to overwrite it. A graph that `recomputes` replays its forward again instead,
up to the last tensor that is saved.
"""

import random
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import GradientEdge, get_gradient_edge

from liger_dist._internals.autograd import copies_of, outside, version
from liger_dist.graphs.arguments import Results
from liger_dist.graphs.pool import Action, Pool
from liger_dist.graphs.watch import Watch
from liger_dist.graphs.weights import leaf_like
from liger_dist.memory.lean import Lean
from liger_dist.ops._low_rank import DeviceSeed, Seed, given_seeds
from liger_dist.report import Declined
from liger_dist.state.saved import RandomState

# Of the inputs and then the layer's own tensors, or stand-ins for any of them; and of a policy.
LayerFunction = Callable[..., tuple[Results, list[Tensor]]]

# When graphs begin depends on the clock. The masks that a seed gives must not.
OTHER_DRAWS = "it draws random numbers beside the adapters' dropout, and those would differ from an eager call's"


class _Policy(Lean):
    """If it `stops_early` it counts the nodes that compute their output after saving, and calls `cut` at one."""

    def __init__(self, level: str, tile_tokens: int, stops_early: bool, at: int, cut: Action | None) -> None:
        super().__init__(level, tile_tokens, owner=stops_early or None)  # with which it sees all that is saved
        self.stops_early, self._at, self._cut = stops_early, at, cut
        self._count = self.last = 0  # `last` is 0 if anything has been saved since

    def __call__(self, tensor: Tensor) -> object:
        self.last = 0
        return super().__call__(tensor)

    def after_save(self) -> None:
        self._count = self.last = self._count + 1
        if self._cut is not None and self._count == self._at:
            self._cut()


class Job(NamedTuple):
    function: LayerFunction
    tensors: Sequence[Tensor]
    copied: int  # how many of them, from the first, may lie elsewhere in each call
    inputs: int  # how many of them are arguments
    level: tuple[str, int]  # and the tokens of a tile
    recomputes: bool

    def policy(self, at: int = 0, cut: Action | None = None) -> _Policy:
        return _Policy(*self.level, self.recomputes, at, cut)

    def stand_ins(self, copy: Callable[[Tensor], Tensor]) -> list[Tensor]:
        made = [leaf_like(it, copy(it.detach())) for it in self.tensors[: self.copied]]
        return made + [leaf_like(it, it.detach()) if it.requires_grad else it for it in self.tensors[self.copied :]]


@contextmanager
def as_captured(seeds: Iterable[Seed]) -> Iterator[None]:
    """A cast that autocast has cached would be stale in a replay."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with given_seeds(iter(seeds)), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def differentiable(results: Results, outputs: Sequence[Tensor]) -> list[bool]:
    """A backward graph leaves out the cache, from which hardly any gradient ever comes."""
    return [it.requires_grad and index < len(outputs) - results.for_cache for index, it in enumerate(outputs)]


class Trial:
    """An eager run on stand-ins, which leaves no trace. Raises `Declined` for what a replay would not repeat."""

    def __init__(self, job: Job, pool: Pool) -> None:
        self.order: list[int] = []  # of the tensors that get a gradient, as those arrive
        self.seeds = 0  # how many its dropout draws
        state, in_python = RandomState(pool.device), random.getstate()
        try:
            with (
                pool.refusing_waits(),
                as_captured(self._counted_seeds(pool.device)),
                Watch(pool.device, True) as watch,
            ):
                self._run(job, pool.device, policy := job.policy(), watch)
            self.last_save, self.reached = policy.last, policy.reached
            if not state.is_current() or random.getstate() != in_python:
                raise Declined(OTHER_DRAWS)
        finally:
            state.restore()
        own = {it.untyped_storage() for it in job.tensors}
        self._others = [it for it in watch.found if it() not in own]
        if not self.holds():
            raise Declined("it makes a tensor from data on the host")

    def _counted_seeds(self, device: torch.device) -> Iterator[Seed]:
        while True:
            self.seeds += 1
            yield DeviceSeed(0, torch.zeros((), dtype=torch.int64, device=device))

    def _run(self, job: Job, device: torch.device, policy: _Policy, watch: Watch) -> None:
        tensors = job.stand_ins(Tensor.clone)
        watch.used.clear()
        versions = [*map(version, tensors)]
        for index, tensor in enumerate(tensors):
            if tensor.requires_grad:
                tensor.register_post_accumulate_grad_hook(lambda _, index=index, order=self.order: order.append(index))  # type: ignore[misc]
        results, outputs = job.function(tensors, policy)
        if [*map(version, tensors)] != versions:
            raise Declined("it changes one of its arguments in place")
        if roots := [*compress(outputs, differentiable(results, outputs))]:
            with torch.autocast(device.type, enabled=False):
                torch.autograd.backward(roots, [*map(torch.zeros_like, roots)])
        watch.used.update(map(Tensor.untyped_storage, outputs))
        self.reads = [it.untyped_storage() in watch.used for it in tensors[: job.inputs]]  # the rest is not copied

    def holds(self) -> bool:
        """Whether all lives that it has read beside the layer's tensors: a 4-bit weight's scales, or a cached table."""
        return all(it() is not None for it in self._others)


class LayerGraph:
    def __init__(self, job: Job, trial: Trial, pool: Pool, resident: bool) -> None:
        self.trial, self.pool, self.recomputes, self.resident = trial, pool, job.recomputes, resident
        self.inputs, self.with_grad = job.inputs, sorted(trial.order)
        self.rank, pool.graphs = pool.graphs, pool.graphs + 1
        watch, early = Watch(pool.device, False), weakref.WeakSet[UntypedStorage]()
        self._forward, (tensors, seeds, outputs) = pool.capture(partial(self._run_forward, job, watch, early))
        self._inputs, self._outputs = [*map(pool.unowned, tensors[: job.copied])], [*map(pool.unowned, outputs)]
        self._seeds = pool.unowned(seeds) if trial.seeds else None
        reads = [was or it.untyped_storage() in watch.used for was, it in zip(trial.reads, tensors, strict=False)]
        self._taken: dict[torch.dtype, list[int]] = {}  # the tensors to copy in, with a launch for each type
        for index in (*compress(range(job.inputs), reads), *range(job.inputs, job.copied)):
            self._taken.setdefault(tensors[index].dtype, []).append(index)
        self.roots, self.are_constant = differentiable(self.results, outputs), [not it.requires_grad for it in outputs]
        edges = [*map(get_gradient_edge, compress(outputs, self.roots))]
        del outputs  # so that only what backward needs is left
        held, given = [*filter(len, watch.made)], {it.untyped_storage() for it in (*tensors[: job.copied], seeds)}
        self._saved = [pool.words(it) for it in held if it not in given]
        self._again = self._forward[: 1 if all(it in early for it in held) else None]
        self._held: list[UntypedStorage] = held if resident else []
        del held
        if edges:
            (self._backward,), (incoming, grads) = pool.capture(partial(self._run_backward, edges, tensors))
            self._incoming, self._grads = [*map(pool.unowned, incoming)], [*map(pool.unowned, grads)]

    def _run_forward(
        self, job: Job, watch: Watch, early: weakref.WeakSet[UntypedStorage], cut: Action
    ) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """`early` gets what has been made before the cut."""

        def cut_here() -> None:
            early.update(watch.made)
            with outside(Watch):
                cut()

        with watch:
            tensors = job.stand_ins(torch.empty_like)
            # Each seed starts at a multiple of 16 bytes, as in the trial, or Triton would compile again.
            seeds = tensors[0].new_empty(self.trial.seeds, 2, dtype=torch.int64)
            watch.used.clear()
            with as_captured(DeviceSeed(0, it[0]) for it in seeds):
                self.results, outputs = job.function(tensors, job.policy(self.trial.last_save, cut_here))
        return tensors, seeds, outputs

    def _run_backward(
        self, edges: list[GradientEdge], tensors: list[Tensor], _: Action
    ) -> tuple[list[Tensor], Sequence[Tensor]]:
        incoming = [*map(torch.empty_like, compress(self._outputs, self.roots))]
        wanted = [tensors[index] for index in self.with_grad]
        with as_captured(()), torch.autocast(self.pool.device.type, enabled=False):
            return incoming, torch.autograd.grad(edges, wanted, incoming, retain_graph=self.resident)

    def _take(self, tensors: Sequence[Tensor], seeds: Sequence[Seed]) -> None:
        if self._seeds is not None:
            self._seeds.copy_(torch.tensor([(it, 0) for it in seeds], device="cpu"), non_blocking=True)
        for indices in self._taken.values():
            copies_of([*map(tensors.__getitem__, indices)], [*map(self._inputs.__getitem__, indices)])

    def forward(self, tensors: Sequence[Tensor], seeds: Sequence[Seed]) -> "tuple[list[Tensor], Activations | None]":
        """Outside autograd."""
        with self.pool.lock:
            self.pool.vacate(self.rank)
            self._take(tensors, seeds)
            for part in self._forward:
                part()
            keeps = not self.recomputes and bool(self.with_grad)
            return [*map(Tensor.clone, self._outputs)], Activations(self, self._saved) if keeps else None

    def backward(
        self,
        tensors: Sequence[Tensor],
        seeds: Sequence[Seed],
        activations: "Activations | None",
        grads: Sequence[Tensor | None],
    ) -> list[Tensor]:
        """The gradients of the tensors `with_grad`, from those of the `roots`."""
        with self.pool.lock:
            in_place = activations is not None and activations.copy is None
            self.pool.vacate(self.rank + in_place)
            if not in_place:
                self._take(tensors, seeds)
                for part in self._again if activations is None else [activations.put_back]:
                    part()
            for static, grad in zip(self._incoming, grads, strict=True):
                static.zero_() if grad is None else static.copy_(grad)
            self._backward()
            of_inputs = sum(index < self.inputs for index in self.with_grad)
            return [*map(Tensor.clone, self._grads[:of_inputs]), *copies_of(self._grads[of_inputs:])]

    def card_seconds(self, tensors: Sequence[Tensor]) -> float:
        """Of a forward and a backward, with their copies."""

        def replay() -> None:
            activations = self.forward(tensors, seeds)[1]
            if self.with_grad:
                self.backward(tensors, seeds, activations, [None] * sum(self.roots))

        seeds = [0] * self.trial.seeds
        with torch.no_grad():
            return self.pool.seconds(replay)


class Activations:
    """What one replay of a forward has saved: in the pool, or else in `copy`."""

    def __init__(self, graph: LayerGraph, places: list[Tensor]) -> None:
        self.rank, self._places = graph.rank, places
        self.copy: Tensor | None = None
        graph.pool.admit(self) if graph.resident else self.move_out()

    def move_out(self) -> None:
        self.copy = torch.cat(self._places) if self._places else torch.empty(0)

    def put_back(self) -> None:
        if self.copy is not None and self._places:
            torch.split_with_sizes_copy(self.copy, [*map(len, self._places)], out=self._places)
