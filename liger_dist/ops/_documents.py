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

from liger_dist.ops._copies import Copies

CHUNK = 64  # tokens of a recurrence that are computed together
Indices = NDArray[np.integer[Any]]


def on_device(values: Sequence[int] | Indices, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # it may be kept for a later call, with gradients
        return torch.from_numpy(np.array(values, np.int32)).to(device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class KeyRanges:
    """Query `i` sees the keys from `firsts[i]` up to `ends[i]`, one at least. Neither of the two ever falls."""

    firsts: Indices
    ends: Indices
    device: torch.device

    def stacked(self, count: int) -> Indices:
        """In one row: those two, and the same for the queries that see each of so many keys."""
        keys = np.arange(count)
        queries = np.searchsorted(self.ends, keys, "right"), np.searchsorted(self.firsts, keys, "right")
        return np.concatenate((self.firsts, self.ends, *queries))

    @cached_property
    def table(self) -> Tensor:
        return on_device(self.stacked(self.ends.max(initial=len(self.ends))), self.device)

    def extended(self, tokens: int) -> "KeyRanges":
        """With more tokens, each of which sees only itself."""
        own = np.arange(len(self.firsts), tokens)
        return KeyRanges(np.append(self.firsts, own), np.append(self.ends, own + 1), self.device)


@dataclass(frozen=True, eq=False)
class Documents:
    """Where each starts, and where the last ends: on the host, and as int32 on the device. None is empty.

    Where they share prefixes, each is only the end of one of the `whole` documents. Its queries see the keys of that
    one, each of which is a copy of the token here that `sources` names.
    """

    bounds: Sequence[int]
    cu_seqlens: Tensor
    longest: int
    whole: "Documents | None" = None
    sources: Indices | None = None
    _ranges: dict[tuple[bool, int | None], KeyRanges] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        bounds: Sequence[int],
        device: torch.device,
        whole: "Documents | None" = None,
        sources: Indices | None = None,
    ) -> "Documents":
        longest = max((end - start for start, end in pairwise(bounds)), default=0)
        return cls(bounds, on_device(bounds, device), longest, whole, sources)

    def extended(self, tokens: int) -> "Documents":
        """With one more, up to so many tokens."""
        device, added = self.cu_seqlens.device, np.arange(self.bounds[-1], tokens)
        if self.whole is None or self.sources is None:
            return Documents.of([*self.bounds, tokens], device)
        whole = self.whole.extended(len(self.sources) + len(added))
        return Documents.of([*self.bounds, tokens], device, whole, np.append(self.sources, added))

    @property
    def copy_tables(self) -> tuple[Indices, Indices, Indices]:
        """Those of `Copies`, on the host."""
        assert self.sources is not None
        return self.sources, np.argsort(self.sources, kind="stable"), np.append(0, np.bincount(self.sources).cumsum())

    @cached_property
    def copies(self) -> Copies | None:
        if self.sources is None:
            return None
        return Copies(*(on_device(it, self.cu_seqlens.device) for it in self.copy_tables))

    def _of_each_token(self, values: Sequence[int]) -> Indices:
        return np.repeat(np.array(values, np.int64), np.diff(self.bounds))

    def ranges(self, causal: bool, window: int | None) -> KeyRanges:
        if (causal, window) not in self._ranges:
            keys = self.whole or self
            starts, ends = self._of_each_token(keys.bounds[:-1]), self._of_each_token(keys.bounds[1:])
            own = np.arange(self.bounds[-1]) + ends - self._of_each_token(self.bounds[1:])  # the key of each query
            reach = window or keys.longest
            firsts, ends = np.maximum(starts, own - reach + 1), np.minimum(ends, own + (1 if causal else reach))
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
