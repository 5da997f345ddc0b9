"""What steps are made of: rows, or with `--pack` sequences of whole rows. Their order depends on the seed alone."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from pathlib import Path

import numpy as np

from liger_dist.commands.train.data.store import Store, Tokens

Sample = list[list[Tokens]]  # rows, each of one sequence or of chosen and rejected

_WINDOW = 4096  # rows that are packed together


def samples_of(step: int, size: int, count: int, seed: int) -> list[int]:
    """The `size` samples of a step, counted from 1. Each pass over the `count` samples has its own order."""
    places = (divmod(place, count) for place in range((step - 1) * size, step * size))
    return [_shuffled(index, count, f"{seed} {epoch}") for epoch, index in places]


def _shuffled(index: int, count: int, key: str) -> int:
    """A permutation of range(count) that needs no table: a Feistel network, repeated until it lands in range."""
    bits = max(4, (count.bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            noise = int.from_bytes(blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest())
            left, right = right, (left ^ noise) % (1 << bits)
        if (index := left << bits | right) < count:
            return index


class Samples:
    """The rows of a store, or those at the `places` of a shuffled order. `packs` is where `pack` has written."""

    def __init__(self, store: Store, seed: int, places: range | None = None, packs: Path | None = None) -> None:
        self._store, self._key, self._places = store, f"{seed} rows", places
        self._packs = packs and [np.memmap(packs / name, np.int64, "r") for name in ("rows", "ends")]

    def __len__(self) -> int:
        return len(self._packs[1]) - 1 if self._packs else len(self._store if self._places is None else self._places)

    def __getitem__(self, index: int) -> Sample:
        if self._packs:
            rows, ends = self._packs
            return [self._store[row] for row in rows[ends[index] : ends[index + 1]].tolist()]
        return [self._store[index if self._places is None else self._row(self._places[index])]]

    def pack(self, seq_len: int, folder: Path) -> int:
        """Write down which rows share a sequence of at most `seq_len` tokens. Returns the number of sequences."""
        folder.mkdir(parents=True, exist_ok=True)
        places, end, count = self._places or range(len(self._store)), 0, 0
        with open(folder / "rows", "wb") as members, open(folder / "ends", "wb") as ends:
            ends.write(np.int64(0).tobytes())
            for start in range(0, len(places), _WINDOW):
                rows = list(map(self._row, places[start : start + _WINDOW]))
                for chosen in best_fit(list(map(self._store.length, rows)), seq_len):
                    members.write(np.array([rows[at] for at in chosen], np.int64).tobytes())
                    ends.write(np.int64(end := end + len(chosen)).tobytes())
                    count += 1
        return count

    def _row(self, place: int) -> int:
        return _shuffled(place, len(self._store), self._key)


def best_fit(lengths: Sequence[int], size: int) -> Iterator[list[int]]:
    """Longest first, each into the fullest pack that has room. One that is longer than `size` stays alone."""
    packs: list[list[int]] = []
    rooms: list[tuple[int, int]] = []  # what is free in each pack, and its number; sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (at := bisect_left(rooms, (lengths[index], 0))) == len(rooms):
            rooms.append((size, len(packs)))
            packs.append([])
        room, number = rooms.pop(at)
        packs[number].append(index)
        insort(rooms, (room - lengths[index], number))
    return iter(packs)
