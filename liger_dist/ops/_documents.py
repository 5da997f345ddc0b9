"""Where the documents of some joined tokens lie, in the forms that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHUNK = 64  # tokens of a recurrence that are computed together
Indices = NDArray[np.integer[Any]]


def on_device(values: Sequence[int] | Indices, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it may be kept for a later call, with gradients
        return torch.from_numpy(np.array(values, np.int32)).to(device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class KeyRanges:
    """Token `i` sees the keys from `firsts[i]` up to `ends[i]`, itself among them. Neither of the two ever falls."""

    firsts: Indices
    ends: Indices
    device: torch.device

    @property
    def stacked(self) -> Indices:
        """(4, tokens): those two, and the same for the queries that see each key."""
        keys = np.arange(len(self.firsts))
        queries = np.searchsorted(self.ends, keys, "right"), np.searchsorted(self.firsts, keys, "right")
        return np.stack((self.firsts, self.ends, *queries))

    @cached_property
    def table(self) -> Tensor:
        return on_device(self.stacked, self.device)

    def extended(self, tokens: int) -> "KeyRanges":
        """With more tokens, each of which sees only itself."""
        own = np.arange(len(self.firsts), tokens)
        return KeyRanges(np.append(self.firsts, own), np.append(self.ends, own + 1), self.device)


@dataclass(frozen=True, eq=False)
class Documents:
    """Where each starts, and where the last ends: on the host, and as int32 on the device. None is empty."""

    bounds: Sequence[int]
    cu_seqlens: Tensor
    longest: int
    _ranges: dict[tuple[bool, int | None], KeyRanges] = field(default_factory=dict)

    @classmethod
    def of(cls, bounds: Sequence[int], device: torch.device) -> "Documents":
        return cls(bounds, on_device(bounds, device), max((end - start for start, end in pairwise(bounds)), default=0))

    def _of_each_token(self, values: Sequence[int]) -> Indices:
        return np.repeat(np.array(values, np.int64), np.diff(self.bounds))

    def ranges(self, causal: bool, window: int | None) -> KeyRanges:
        if (causal, window) not in self._ranges:
            tokens, reach = np.arange(self.bounds[-1]), window or self.longest
            firsts = np.maximum(self._of_each_token(self.bounds[:-1]), tokens - reach + 1)
            ends = np.minimum(self._of_each_token(self.bounds[1:]), tokens + (1 if causal else reach))
            self._ranges[causal, window] = KeyRanges(firsts, ends, self.cu_seqlens.device)
        return self._ranges[causal, window]

    @property
    def offsets(self) -> Indices:
        """(tokens,): how far each is from the start of its document."""
        return np.arange(self.bounds[-1]) - self._of_each_token(self.bounds[:-1])

    @cached_property
    def places(self) -> Tensor:
        return on_device(self.offsets, self.cu_seqlens.device)

    @cached_property
    def chunk_bounds(self) -> list[int]:
        """As `bounds`, with each document cut into chunks. Only its last may be shorter than `CHUNK`."""
        return [*(first for start, end in pairwise(self.bounds) for first in range(start, end, CHUNK)), self.bounds[-1]]

    @property
    def first_chunks(self) -> Indices:
        """The number of each document's first chunk, and then that of all chunks."""
        return np.searchsorted(self.chunk_bounds, self.bounds)

    @cached_property
    def chunks(self) -> tuple[Tensor, Tensor]:
        device = self.cu_seqlens.device
        return on_device(self.chunk_bounds, device), on_device(self.first_chunks, device)


@lru_cache(maxsize=16)
def whole_rows(rows: int, length: int, device: torch.device) -> Documents:
    return Documents.of(range(0, rows * length + 1, length), device)
