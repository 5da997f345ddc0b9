"""The memory that the graphs of one stack share on one device. All that is particular to CUDA is here."""

import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import SimpleNamespace
from typing import Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage

from liger_dist.report import Declined

_T = TypeVar("_T")
Action = Callable[[], None]
BLOCK = 512  # the allocator hands out multiples of so many bytes


class Tenant(Protocol):
    """The activations of a forward, which lie in the pool until a replay needs their place."""

    rank: int

    def move_out(self) -> None: ...


class Pool:
    """Any graph may overwrite all of it, except what an earlier one has kept for good. See `LayerGraph`."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.lock = device, self.current_stream(device), threading.RLock()
        self.bytes = self.graphs = 0
        self._tenants: list[weakref.ref[Tenant]] = []  # by rank
        self._open()

    def _open(self) -> None:
        """torch forgets a pool with its last graph, so one is kept. cuBLAS takes a workspace for each stream."""
        x = torch.ones(16, 16, device=self.device)
        with _aside(self.device):
            F.linear(x, x, x[0]) @ x
        self._id = torch.cuda.graph_pool_handle()
        self._first = self.capture(lambda _: x.neg())[0]

    @staticmethod
    def current_stream(device: torch.device) -> object:
        """None inside somebody else's capture."""
        return None if torch.cuda.is_current_stream_capturing() else torch.cuda.current_stream(device).cuda_stream

    @staticmethod
    def mark(device: torch.device) -> Callable[[], bool]:
        """What tells whether the card has done all that it has been given until now."""
        return torch.cuda.current_stream(device).record_event().query

    def capture(self, function: Callable[[Action], _T]) -> tuple[list[Action], _T]:
        """What replays the kernels of `function`, and its result, which has no values yet.

        The function is given what ends one graph and begins the next.
        """

        def begin() -> None:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(self._id, "relaxed")  # other threads go on, and Triton may have to load a kernel

        def end() -> None:
            with warnings.catch_warnings(action="ignore"):  # that it is empty
                graphs[-1].capture_end()

        def cut() -> None:
            end()
            begin()

        graphs, collects, before = list[torch.cuda.CUDAGraph](), gc.isenabled(), self._reserved()
        gc.disable()  # which might destroy an old graph in the middle of this one
        try:
            with _aside(self.device):
                begin()
                try:
                    result = function(cut)
                except BaseException:
                    with suppress(RuntimeError):
                        end()
                    raise
                end()
        finally:
            gc.enable() if collects else None
            self.bytes += max(self._reserved() - before, 0)
        return [graph.replay for graph in graphs], result

    @contextmanager
    def refusing_waits(self) -> Iterator[None]:
        """For an eager run. A wait for the device would spoil a capture, and leave torch's generator unusable."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(before)
        if any("called a synchronizing" in str(it.message) for it in caught):
            raise Declined("it waits for the device")

    def seconds(self, function: Callable[[], object]) -> float:
        """That the card takes for it."""
        stream, (start, end) = torch.cuda.current_stream(self.device), (torch.cuda.Event(True) for _ in range(2))
        start.record(stream)
        function()
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def _reserved(self) -> int:
        """Several times faster than `memory_reserved`."""
        return torch.cuda.memory_stats_as_nested_dict(self.device)["reserved_bytes"]["all"]["current"]

    def _free(self) -> float:
        """The bytes that this process can still reserve."""
        (free, total), share = (
            torch.cuda.mem_get_info(self.device),
            torch.cuda.get_per_process_memory_fraction(self.device),
        )
        return min(free, total * share - self._reserved())

    def take_over_cache(self) -> bool:
        """Free what eager steps have left cached. Returns whether twice as much is then still to be had."""
        before = self._reserved()
        torch.cuda.empty_cache()
        return self._free() >= 2 * (before - self._reserved())

    def has_room(self, growth: float, is_resident: bool) -> bool:
        """For a job that grows by this factor. `take_over_cache` has left room for an eager call beside residents."""
        return self._free() >= self._reserved() * (growth - 1) + self.bytes * (growth > 1 if is_resident else 2)

    def share(self) -> float:
        """Of all else that is reserved."""
        return self.bytes / max(self._reserved() - self.bytes, 1)

    def words(self, storage: UntypedStorage) -> Tensor:
        """Its whole block as 64-bit words, in a tensor that does not keep the block allocated."""
        layout = {"shape": (-(-storage.nbytes() // BLOCK) * BLOCK // 8,), "typestr": "<i8", "version": 2}
        foreign = SimpleNamespace(__cuda_array_interface__=layout | {"data": (storage.data_ptr(), False)})
        return torch.as_tensor(foreign, device=self.device)

    def unowned(self, tensor: Tensor) -> Tensor:
        """A view of a tensor in the pool, which does not keep it allocated."""
        view = torch.empty(0, dtype=tensor.dtype, device=self.device)
        storage = self.words(tensor.untyped_storage()).untyped_storage()
        return view.set_(storage, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def admit(self, tenant: Tenant) -> None:
        self._tenants.append(weakref.ref(tenant))

    def vacate(self, rank: int) -> None:
        """Move out the tenants of this rank and beyond."""
        while self._tenants and ((tenant := self._tenants[-1]()) is None or tenant.rank >= rank):
            self._tenants.pop()
            if tenant is not None:
                tenant.move_out()


@cache
def _stream_for_captures(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """On the stream for captures, in order with the current one."""
    own, side = torch.cuda.current_stream(device), _stream_for_captures(device)
    side.wait_stream(own)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        own.wait_stream(side)
