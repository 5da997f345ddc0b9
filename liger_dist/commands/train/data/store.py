"""Token sequences on disk, so that the corpus need not fit in memory.

`tokens` holds 32-bit ids, with the bits flipped where a token is not trained on. `ends` holds where each sequence
starts and stops.
"""

import os
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


def ids(tokens: Tokens) -> Tokens:
    return np.where(tokens < 0, ~tokens, tokens)


def write(folder: Path | None, sequences: Iterable[Tokens]) -> str:
    """Store the sequences, if there is a folder, and return a digest of them."""
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / name if folder else os.devnull for name in ("tokens", "ends")]
    digest, end = sha256(), 0
    with open(paths[0], "wb") as tokens, open(paths[1], "wb") as ends:
        ends.write(np.int64(0).tobytes())
        for sequence in sequences:
            end += len(sequence)
            for file, data in ((tokens, sequence.tobytes()), (ends, np.int64(end).tobytes())):
                file.write(data)
                digest.update(data)
    return digest.hexdigest()[:16]


class Store:
    """A row is one sequence, or with `pairs` two: chosen and rejected."""

    def __init__(self, folder: Path, pairs: bool) -> None:
        self._tokens = np.memmap(folder / "tokens", np.int32, "r")
        self._ends = np.memmap(folder / "ends", np.int64, "r")
        self.width = 2 if pairs else 1

    def __len__(self) -> int:
        return (len(self._ends) - 1) // self.width

    def __getitem__(self, index: int) -> list[Tokens]:
        sequences = range(index * self.width, (index + 1) * self.width)
        return [np.array(self._tokens[self._ends[at] : self._ends[at + 1]]) for at in sequences]

    def length(self, index: int) -> int:
        return int(self._ends[(index + 1) * self.width] - self._ends[index * self.width])
