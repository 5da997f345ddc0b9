"""Decide for a stack of layers when a graph pays, and keep its graphs.

Nothing is known beforehand of the host or the card. So eager calls look whether the card has kept up with the host,
and a capture is kept only if its replay is then faster than the launches were.
"""

import math
import statistics
import threading
import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import call
from typing import NamedTuple

import torch

from liger_dist.graphs.capture import Job, LayerGraph, Trial
from liger_dist.graphs.pool import Pool
from liger_dist.graphs.weights import HeldTensors
from liger_dist.layers.weights import WeightSlots
from liger_dist.report import Declined, notes_made
from liger_dist.tokens.static import Capacity, bucket

MOST_GRAPHS = 48  # of one plan of one layer
_MOST_SEEN = 256  # forms of call that have no graph yet
# A replay may take at most the first share of the time of the launches. If the pool adds more than `_SMALL_POOL` to the
# job's memory, it must make do with the second.
_GAIN, _LARGE_GAIN, _SMALL_POOL = 0.9, 0.6, 0.15
_MARGIN = 0.9  # of the size at which a replay is expected just to pay, so that the next verdict is no near miss
_BACKWARD = 1.4  # the host's time for it, as a multiple of a forward's or a recompute's
# A capture takes the host as long as so many eager calls. It must pay for itself within the second number of calls, or
# within as many as there have been.
_COST, _HORIZON = 5, 200
_SAMPLE = 6  # spans, among which a hybrid model has each kind of layer
_STEADY = 100  # calls of one size, after which earlier sizes no longer count


class Key(NamedTuple):
    """All that tells one graph from another."""

    placed: Hashable  # see `placement`
    shelves: "tuple[weakref.ref[Shelf], ...]"  # of the span's layers
    settings: Hashable
    shape: Hashable  # of the hidden states
    templates: Hashable  # of the other arguments


@dataclass(eq=False)
class Shelf:
    """What belongs to one plan of one layer, and to the spans that start with it."""

    graphs: dict[Key, LayerGraph] = field(default_factory=dict)
    uses: Counter[Key] = field(default_factory=Counter)  # without a graph
    trials: dict[Hashable, Trial] = field(default_factory=dict)
    refusal: Declined | None = None
    notes: set[str] = field(default_factory=set)  # that the layer's own code makes, which a replay does not run
    held: HeldTensors | Declined | None = None
    alone: bool = False  # whether the layer joins no span

    def drop_stale(self, new: Key) -> None:
        """Graphs of plans that are gone, or of weights that have moved, would never be asked for again."""

        def is_live(key: Key, graph: LayerGraph) -> bool:
            has_moved = key.shelves == new.shelves and key.placed != new.placed
            return not has_moved and graph.trial.holds() and all(it() for it in key.shelves)

        self.graphs = {key: graph for key, graph in self.graphs.items() if is_live(key, graph)}


class Graphs:
    """Of the layers of one model."""

    def __init__(self) -> None:
        self.lock, self.capacity = threading.RLock(), Capacity()
        self.varies = False  # whether its calls differ in size
        self.is_plain = False  # whether the last had full rows, plain masks and no cache
        self._size: Hashable = None
        self._streak = 0  # of calls at that size
        self._kept_up = -1  # in how many eager calls in a row the card has. The first call compiles.
        self._host_bound, self._too_large = 0, math.inf  # in tokens
        self._launching = math.inf  # the least seconds that the host has taken for an eager forward of a layer
        # Whether the last call has drawn random numbers beside our seeds, by whether it has left a mask to SDPA.
        self.draws_otherwise: dict[bool, bool] = {}
        self._known_to_pay = self._largest = self._largest_captured = 0  # in tokens
        self._calls = 0  # at sizes that may pay
        self._measured = 1, 0.0  # the last verdict's tokens, and its ratio of the card's time to the host's
        self.obstacle: Declined | None = None  # to any graph from now on
        self._pools: dict[torch.device, Pool] = {}
        self._has_released = self._has_grown = False
        self._threads: set[int] = set()
        self.keeping_form = weakref.WeakSet[WeightSlots]()  # the plans that have returned a tensor like their input
        self.release()

    def __reduce__(self) -> tuple[object, ...]:
        return Graphs, ()

    def release(self) -> None:
        """A backward that is still due keeps the graph that it needs."""
        self._has_released, self._pools = self._has_released or bool(self._pools), {}
        self._shelves = weakref.WeakKeyDictionary[WeightSlots, Shelf]()
        self._resident: bool | None = None
        self._ratios: list[float] = []  # of the card's time to the host's, for the spans that this call has captured

    def bytes_on(self, device: torch.device) -> int:
        return self._pools[device].bytes if device in self._pools else 0

    def shelf(self, plan: WeightSlots) -> Shelf:
        """It goes with the plan, and so with any change that the layer's guard sees."""
        return self._shelves.get(plan) or self._shelves.setdefault(plan, Shelf())

    def forget(self, plan: WeightSlots) -> None:
        del self._shelves[plan]

    def pays(self, tokens: int) -> bool:
        return tokens <= self._host_bound and bucket(tokens) < self._too_large

    def begin(self, size: Hashable) -> None:
        """A training call of this size starts."""
        with self.lock:  # which a capture holds while the layer has stand-ins for its weights
            self._threads.add(threading.get_ident())
        self._free_released()
        self._streak = self._streak + 1 if size == self._size else 0
        varies = self._size is not None and (self._streak == 0 or (self.varies and self._streak < _STEADY))
        if varies != self.varies and (self._resident or not varies):
            self.release()
        self.varies, self._size, self._ratios = varies, size, []

    def make_room_for(self, tokens: int) -> None:
        """Nothing else can use a pool's memory, so the pools go before a batch that might need it."""
        if tokens > self._largest > 0:
            self._check_room(tokens / self._largest)
        self._largest, self._calls = max(self._largest, tokens), self._calls + self.pays(tokens)

    def _check_room(self, growth: float) -> None:
        if not all(pool.has_room(growth, bool(self._resident)) for pool in self._pools.values()):
            self.obstacle = Declined("the card has too little memory to spare") if growth == 1 else None
            self.release()
            if growth > 1:
                self._free_released()

    def _free_released(self) -> None:
        """The memory of a pool serves nobody else until then."""
        if self._has_released:
            self._has_released = False
            torch.cuda.empty_cache()

    def note_pace(self, tokens: int, kept_up: bool, seconds_a_layer: float) -> None:
        """Of an eager call. One that a pause of the host's has misled is not followed by a second."""
        self._kept_up = self._kept_up + 1 if kept_up else 0
        self._launching = min(self._launching, seconds_a_layer)
        if self._kept_up >= 2:
            self._host_bound = max(self._host_bound, bucket(tokens))

    def check_surroundings(self, device: torch.device) -> None:
        if len(self._threads) > 1:
            raise Declined("several threads train the model")
        if device in self._pools and self._pools[device].stream != Pool.current_stream(device):
            raise Declined("it runs on another stream than before")

    def is_due(self, shelf: Shelf, key: Key, tokens: int) -> bool:
        """Count a use without a graph. The first compiles and plans what a capture cannot, and may be the only one."""
        if len(shelf.uses) >= _MOST_SEEN:
            shelf.uses.clear()
        shelf.uses[key] += 1
        # The card's time grows with the tokens, but from a small batch far more slowly.
        ratio = self._measured[1] * min(tokens / self._measured[0], 1.5)
        to_come = (shelf.uses[key] - 1) * max(_HORIZON / max(self._calls, 1), 1)
        return to_come * (1 - ratio) >= _COST and ratio <= self._most_ratio()

    def _most_ratio(self) -> float:
        is_large = not self._resident and any(it.share() > _SMALL_POOL for it in self._pools.values())
        return _LARGE_GAIN if is_large else _GAIN

    def capture(self, shelf: Shelf, key: Key, form: Key, job: Job, may_reside: bool) -> LayerGraph | None:
        """None if graphs turn out not to pay at this size. All calls of one `form` share a trial."""
        if len(shelf.graphs) >= MOST_GRAPHS:
            raise Declined(f"its calls have more than {MOST_GRAPHS} sizes and forms")
        if self._resident and any(graph.resident for graph in shelf.graphs.values()):  # it would keep a second set
            self.varies, self._streak = True, 0
            self.release()
            return None
        try:
            with self.lock:
                graph = self._captured(shelf, form, job, may_reside)
                if (tokens := job.tensors[0].shape[:-1].numel()) > self._known_to_pay:
                    passes = 1 + any(graph.roots) * (_BACKWARD + job.recomputes)
                    launching = len(key.shelves) * self._launching * passes
                    self._ratios.append(graph.card_seconds(job.tensors) / launching)
        except Exception as error:  # the layer's code is anybody's, and the memory may run out
            reason = f"its capture has failed ({type(error).__name__}: {str(error).partition(chr(10))[0][:200]})"
            if isinstance(error, torch.OutOfMemoryError):  # the eager call needs what the pool has taken
                self.obstacle = Declined(reason)
                self.release()
            elif len(key.shelves) > 1:  # so that only the layer that is at fault goes without a graph
                for each in filter(None, map(call, key.shelves)):
                    each.alone = True
                return None
            shelf.refusal = error.within() if isinstance(error, Declined) else Declined(reason)
            raise shelf.refusal.within() from None
        shelf.graphs[key], self._has_grown = graph, True
        # A layer may be heavier than the rest, so the verdict waits for them all unless it is plain.
        is_hopeless = len(self._ratios) >= 2 and min(self._ratios) > _GAIN * (1.5 if len(self._ratios) < _SAMPLE else 1)
        return None if is_hopeless and not self.judge(tokens) else graph

    def _captured(self, shelf: Shelf, form: Hashable, job: Job, may_reside: bool) -> LayerGraph:
        device = job.tensors[0].device
        pool = self._pools.get(device) or self._pools.setdefault(device, Pool(device))
        if self._resident is None:
            self._resident = may_reside and not self.varies and pool.take_over_cache()
        if (tokens := job.tensors[0].shape[:-1].numel()) > self._largest_captured:
            self._largest_captured = tokens
            torch.cuda.empty_cache()  # the blocks that its eager call has left are too small for a replay's copies
        if (trial := shelf.trials.get(form)) is None or not trial.holds():
            with notes_made(shelf.notes):
                trial = shelf.trials[form] = Trial(job, pool)
        return LayerGraph(job, trial, pool, self._resident and may_reside)

    def judge(self, tokens: int) -> bool:
        """Whether the captures of this call pay. If not, none is made again at a size that would not pay either."""
        if self._has_grown:
            self._has_grown = False
            self._check_room(1)
        if not self._ratios:
            return True
        (ratio, most), self._ratios = (statistics.mean(self._ratios), self._most_ratio()), []
        self._measured = tokens, ratio
        if ratio > most:
            self._too_large = max(_MARGIN * tokens * most / ratio, self._known_to_pay + 1)
            if most == _LARGE_GAIN or not self._known_to_pay or self._resident:
                self.release()  # or the pool would stay as large as that size has made it
            return False
        self._known_to_pay = max(self._known_to_pay, tokens)
        return True
