"""Masks of fixed sizes, for a CUDA graph. All that differs from batch to batch is one buffer on the device."""

from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from liger_dist.ops._copies import Copies
from liger_dist.ops._documents import CHUNK, Documents, Indices, on_device
from liger_dist.report import Declined
from liger_dist.tokens.masks import RECURRENT, Mask


def bucket(tokens: int) -> int:
    """The count rounded up: to 128, to a multiple of 256, and from 4096 on of 512 or a sixteenth of it."""
    step = 128 if tokens <= 128 else 256 if tokens <= 4096 else 1 << max((tokens - 1).bit_length() - 5, 9)
    return -(-tokens // step) * step


class Capacity(NamedTuple):
    """Attention starts a block of threads for each of so many documents, at that length."""

    documents: int = 0
    longest: int = 0

    def with_room_for(self, documents: Documents) -> "Capacity":
        """Both grow in powers of two, and there is one more document for the filler."""
        sizes = len(documents.bounds) - 2, (documents.whole or documents).longest
        count, longest = (1 << max(it - 1, 0).bit_length() for it in sizes)
        return Capacity(max(self.documents, count + 1), max(self.longest, longest))


class StaticMask(NamedTuple):
    """All of a mask that a graph holds for good."""

    backend: str
    causal: bool
    window: int | None
    has_own_ranges: bool
    has_silent: bool
    shares_prefixes: bool
    tokens: int
    documents: int
    longest: int
    keys: int  # of the whole documents, in halves of the tokens

    @classmethod
    def of(cls, mask: Mask, capacity: Capacity) -> tuple["StaticMask", Tensor]:
        """And the buffer. Spare documents and chunks are empty, and spare silent positions repeat the last."""
        documents, flags = cast(Documents, mask.documents), (mask.ranges is not None, mask.silent is not None)
        tokens, whole = documents.bounds[-1], documents.whole
        keys = tokens if whole is None else whole.bounds[-1] + -whole.bounds[-1] % (tokens // 2)
        # Room for five times the mean costs little, and spares most of the captures that a longer document would bring.
        sizes = tokens, capacity.documents, min(max(capacity.longest, 5 * tokens // capacity.documents), tokens)
        static = cls(mask.backend, mask.causal, mask.window, *flags, whole is not None, *sizes, keys)
        tables: list[Any] = [documents.bounds, mask.layout.silent if static.has_silent else [0]]
        if mask.backend == RECURRENT:
            tables += documents.offsets, documents.chunk_bounds, documents.first_chunks
        else:
            tables.append((mask.ranges or documents.ranges(mask.causal, mask.window)).stacked(keys))
        if whole is not None:
            tables += whole.bounds, *documents.copy_tables
        return static, on_device(np.concatenate([*map(_filled, tables, static._spans())]), mask.device)

    def _sizes(self) -> tuple[int, ...]:
        starts, chunks = self.documents + 1, self.tokens // CHUNK + self.documents + 1
        own = (self.tokens, chunks, starts) if self.backend == RECURRENT else (2 * (self.tokens + self.keys),)
        copies = starts, self.keys, self.keys, self.tokens + 1
        return starts, self.documents, *own, *copies * self.shares_prefixes

    def _spans(self) -> list[int]:
        """Each table starts at a multiple of 16 bytes, as one of its own would."""
        return [size + -size % 4 for size in self._sizes()]

    def on(self, buffer: Tensor) -> Mask:
        """It has only what attention and the mixers need of a resolved mask."""
        starts = accumulate(self._spans(), initial=0)
        cu_seqlens, silent, *own = (buffer[at : at + size] for at, size in zip(starts, self._sizes(), strict=False))
        mask, documents = object.__new__(Mask), _StaticDocuments(cu_seqlens, self.longest, own)
        mask.backend, mask.causal, mask.window, mask.documents = self.backend, self.causal, self.window, documents  # type: ignore[assignment]
        if self.shares_prefixes:
            documents.whole, documents.copies = (
                _StaticDocuments(own[1], self.longest, own),
                Copies(*own[2:]),
            )
        mask.ranges = documents.ranges() if self.has_own_ranges else None
        mask.silent = mask.real = None
        if self.has_silent:
            mask.silent = silent.long()
            mask.real = buffer.new_ones(1, self.tokens, dtype=torch.bool).index_fill_(1, mask.silent, False)
        return mask


def _filled(table: Indices, size: int) -> Indices:
    return np.concatenate((table, np.full(size - len(table), table[-1])))


class _StaticDocuments:
    """The tables of `Documents`. What that has on the host would be the first batch's in every replay."""

    whole: "_StaticDocuments | None" = None
    copies: Copies | None = None

    def __init__(self, cu_seqlens: Tensor, longest: int, own: list[Tensor]) -> None:
        self.cu_seqlens, self.longest, self.places, self.chunks, self._own = cu_seqlens, longest, own[0], own[1:], own

    def ranges(self, *pattern: object) -> Any:
        return SimpleNamespace(table=self._own[0])

    def __getattr__(self, name: str) -> Any:
        raise Declined("it reads the bounds of the documents on the host")
