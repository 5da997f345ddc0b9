"""Where a recomputed layer keeps its few tensors: on the device, or in pinned host memory."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import version
from liger_dist.memory.host import host_memory_available, local_ranks

# Pages of one size serve any length with little waste, where torch's pinned allocator rounds up to powers of two.
_PAGE = 16 * 2**20
_SMALLEST = 256  # smaller tensors, such as a random seed, stay where they are


class Offloader:
    """One device's side stream and pinned pages. All copies run on that stream, so a freed page is safe to reuse."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.free: list[Tensor] = []
        self.pinned_bytes = 0
        self.newest: Callable[[], SavedTensors | None] = lambda: None  # a weak reference to those that closed last

    def pages(self, size: int) -> list[Tensor]:
        count = -(-size // _PAGE)
        while len(self.free) < count:
            self.free.append(torch.empty(_PAGE, dtype=torch.uint8, pin_memory=True))
            self.pinned_bytes += _PAGE
        return [self.free.pop() for _ in range(count)]

    def copy(self, pairs: list[tuple[Tensor, Tensor]]) -> torch.cuda.Event:
        """Queue `target.copy_(source)` behind the work that the device has been given so far."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self.stream.record_event()


def check_host_memory(needed: int, pinned: int) -> None:
    """Raise unless the host has room. Pinned memory cannot be swapped out, so too much gets the job killed."""
    if needed <= pinned:
        return
    ranks = local_ranks()
    share = host_memory_available() // ranks
    if needed - pinned > share:
        raise MemoryError(
            f'activations="offload" needs {needed / 2**30:.1f} GiB of host memory on each of this node\'s {ranks} '
            f'ranks, and each has {(pinned + share) / 2**30:.1f} GiB; use "layer", or fewer tokens in a batch'
        )


class Saved:
    """One saved tensor. While it is offloaded, `tensor` is None and `pages` hold its bytes."""

    def __init__(self, tensor: Tensor) -> None:
        self.wrap: Callable[[Tensor], Tensor] = Tensor.detach
        if hasattr(tensor, "to_local"):  # a DTensor, as under context parallelism
            layout: Any = tensor
            place = {"device_mesh": layout.device_mesh, "placements": layout.placements}
            self.wrap = partial(layout.from_local, **place, shape=tensor.shape, stride=tensor.stride())
            tensor = layout.detach().to_local()
        self.tensor: Tensor | None = tensor.detach()
        self.version, self.was_changed = version(tensor), False
        self.geometry = tensor.shape, tensor.stride()
        self.dtype, self.pages = tensor.dtype, list[Tensor]()


class SavedTensors:
    """The tensors of one run of one layer. Without an offloader they simply stay.

    With one, they are copied out while the next layer runs, and copied back while that layer's backward runs. Device
    memory is let go only after the compute stream has been told to wait for the copy, so the allocator can hand it out
    again at once, however far the host has run ahead.
    """

    def __init__(self, offloader: Offloader | None) -> None:
        self._offloader, self._items = offloader, list[Saved]()
        self._moved: list[Saved] = []
        self._copying: torch.cuda.Event | None = None

    def put(self, tensor: Tensor) -> Saved:
        self._items.append(Saved(tensor))
        return self._items[-1]

    def close(self) -> None:
        """Start to copy the tensors out. Call this when the layer's forward has ended."""
        for item in self._items:
            _check_unchanged(item)
        if (offloader := self._offloader) is None:
            return
        self._earlier, offloader.newest = offloader.newest, weakref.ref(self)
        if (earlier := self._earlier()) is not None:
            earlier.release()
        for item in self._items:
            if item.tensor is not None and _movable(item.tensor, offloader.device):
                item.pages = offloader.pages(item.tensor.nbytes)
                self._moved.append(item)
        self._copying = offloader.copy([(page, part) for item in self._moved for page, part in _paged(item)])

    def fetch(self, only: Sequence[Saved] | None = None) -> None:
        """Bring the tensors back for the layer's recompute, or `only` those that backward needs."""
        if self._offloader is None:
            return
        self._bring_back(self._moved if only is None else [item for item in only if item.pages])
        self._wait()
        self.prefetch(1)

    def prefetch(self, count: int | None = None) -> None:
        """Start to bring back the first `count` tensors of the layer before."""
        if self._offloader is not None and (earlier := self._earlier()) is not None:
            earlier._bring_back(earlier._moved[:count])

    def take(self, item: Saved) -> Tensor:
        _check_unchanged(item)
        assert item.tensor is not None
        return item.wrap(item.tensor)

    def release(self, but: Sequence[Saved] = ()) -> None:
        """Free the device's copies, `but` for these. The host's copies stay."""
        self._wait()
        for item in (item for item in self._moved if item not in but):
            item.was_changed, item.tensor = _changed(item), None  # a change may have overtaken the copy

    def _bring_back(self, items: list[Saved]) -> None:
        assert self._offloader is not None
        absent = [item for item in items if item.tensor is None]
        for item in absent:
            item.tensor = torch.empty_strided(*item.geometry, dtype=item.dtype, device=self._offloader.device)
            item.version = -1
        if absent:
            self._copying = self._offloader.copy([(part, page) for item in absent for page, part in _paged(item)])

    def _wait(self) -> None:
        if self._offloader is not None and self._copying is not None:
            torch.cuda.current_stream(self._offloader.device).wait_event(self._copying)
            self._copying = None

    def __del__(self) -> None:
        if self._offloader is not None and torch is not None:
            self._wait()
            self._offloader.free += [page for item in self._moved for page in item.pages]


def _changed(item: Saved) -> bool:
    return item.was_changed or (item.tensor is not None and item.version not in (-1, version(item.tensor)))


def _check_unchanged(item: Saved) -> None:
    if _changed(item):
        raise RuntimeError(
            'the model changes a layer\'s input in place, so it cannot be recomputed; use activations="mlp"'
        )


def _movable(tensor: Tensor, device: torch.device) -> bool:
    if type(tensor) is not Tensor or tensor.device != device or tensor.nbytes < _SMALLEST:
        return False
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _paged(item: Saved) -> list[tuple[Tensor, Tensor]]:
    """Pair each page with the bytes of the tensor that it holds."""
    assert item.tensor is not None
    parts = item.tensor.as_strided((item.tensor.numel(),), (1,)).view(torch.uint8).split(_PAGE)
    return [(page[: len(part)], part) for page, part in zip(item.pages, parts, strict=True)]
