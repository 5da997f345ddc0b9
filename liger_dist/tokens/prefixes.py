"""Find the beginnings that documents share, on the host, and judge whether it pays to run them once."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from liger_dist.ops._documents import Documents, Indices

_SHORTEST = 2  # of a shared prefix. So a position that sees nothing, which is a document of one token, shares none.
# By their operations at a width of 2048: a token's GEMMs cost as much as so many pairs of a query and a key.
_PAIRS_A_TOKEN = 4096
_SDPA = 0.6  # the cost of a pair on full rectangles, against one within documents
_MOST_COST = 0.94  # of a call that shares. What it saves must also pay for the copies of keys and values.


class Prefixes(NamedTuple):
    bounds: Sequence[int]  # of the whole documents
    sources: NDArray[np.intp]  # for each of their tokens, the one that runs in its place, or itself
    shared: Indices  # for each document, how many tokens at its start run in another. Its last never does.

    @property
    def runs(self) -> NDArray[np.bool_]:
        return self.sources == np.arange(len(self.sources))

    def pays(self, against_sdpa: bool) -> bool:
        lengths = np.diff(self.bounds)
        tokens, attention = lengths.sum(), (lengths**2).sum() / (2 * _PAIRS_A_TOKEN)
        saved = self.shared.sum() + (self.shared**2).sum() / (2 * _PAIRS_A_TOKEN)
        return tokens + attention - saved <= _MOST_COST * (tokens + attention * (_SDPA if against_sdpa else 1))

    def documents(self, device: torch.device) -> Documents:
        sources = (self.runs.cumsum() - 1)[self.sources]
        bounds = [0, *(np.diff(self.bounds) - self.shared).cumsum().tolist()]
        return Documents.of(bounds, device, Documents.of(self.bounds, device), sources)


def hashes(states: Tensor) -> Tensor:
    """64 bits for each token. Two whose bits differ anywhere get the same with a chance below 2⁻³²."""
    words = states.detach().contiguous().view(torch.int32)
    return (words * _factors(words.shape[-1], words.device)).sum(-1)


@cache
def _factors(count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, count)).to(device)


class TokenKeys:
    """All that tells one token of a batch from another. Its copy to the host is queued here, with no wait.

    Each tensor is (..., rows or 1, length). Without `position_ids`, a token's column takes their place.
    """

    def __init__(self, tensors: dict[str, Tensor], shape: tuple[int, int]) -> None:
        self._shape = shape
        self._tensors = {name: it.to("cpu", non_blocking=True) for name, it in tensors.items()}
        devices = {it.device for it in tensors.values() if it.is_cuda}
        self._arrivals = [torch.cuda.current_stream(device).record_event() for device in devices]

    @property
    def need_a_wait(self) -> bool:
        return bool(self._arrivals)

    @cached_property
    def _table(self) -> Indices:
        """(rows * length, parts), with the positions first."""
        for arrival in self._arrivals:
            arrival.synchronize()
        arrays = {"position_ids": np.arange(self._shape[1])[None]} | {k: it.numpy() for k, it in self._tensors.items()}
        parts = [part for it in arrays.values() for part in it.reshape(-1, *it.shape[-2:])]
        table = np.empty((*self._shape, len(parts)), np.int64)
        for number, part in enumerate(parts):
            table[..., number] = part
        return table.reshape(-1, len(parts))

    @property
    def positions(self) -> Indices:
        return self._table[:, 0]

    def prefixes(self, kept: Indices, bounds: Sequence[int]) -> Prefixes | None:
        """Of the `kept` positions, as those documents. In sorted order, each has its longest in the one before."""
        keys, found = self._table.take(kept, 0), None
        texts, least = [keys[start:end].tobytes() for start, end in pairwise(bounds)], _SHORTEST * keys[0].nbytes
        for before, document in pairwise(sorted(range(len(texts)), key=texts.__getitem__)):
            if texts[before][:least] != texts[document][:least]:
                continue
            source, start = bounds[before], bounds[document]
            most = min(bounds[before + 1] - source, bounds[document + 1] - start - 1)
            differing = np.flatnonzero(keys[source : source + most] != keys[start : start + most])
            if (count := differing[0] // keys.shape[1] if len(differing) else most) >= _SHORTEST:
                found = found or Prefixes(bounds, np.arange(len(keys)), np.zeros(len(texts), np.int64))
                found.sources[start : start + count] = found.sources[source : source + count]
                found.shared[document] = count
        return found

    @cached_property
    def rows_share(self) -> bool:
        """Whether that pays, if each row is one full document."""
        rows, length = self._shape
        found = self.prefixes(np.arange(rows * length), range(0, rows * length + 1, length))
        return found is not None and found.pays(against_sdpa=True)
