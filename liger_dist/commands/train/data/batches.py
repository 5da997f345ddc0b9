"""How ranks and forwards share the samples of a step, and the tensors of one forward."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist.commands.train.data.samples import Sample
from liger_dist.commands.train.data.store import Tokens, ids

IGNORE = -100


class Size(NamedTuple):
    rows: int
    tokens: int
    trained: int  # of pairs, in the chosen sequences

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> "Size":
        rows = tokens = trained = 0
        for row in (row for sample in samples for row in sample):
            rows, tokens, trained = rows + 1, tokens + sum(map(len, row)), trained + int((row[0] >= 0).sum())
        return cls(rows, tokens, trained)


@dataclass(frozen=True)
class Batch:
    """One forward's sequences; of pairs, all the chosen and then all the rejected.

    With `position_ids` they are the documents of one row. Without, each has a row, and is padded on the right.
    The shares are this batch's part of the whole step, over every rank and every accumulated forward. A mean over
    this batch, times its share, sums to the mean over the step.
    """

    input_ids: Tensor
    labels: Tensor
    position_ids: Tensor | None
    lengths: list[int]
    trained: int
    row_share: float
    token_share: float  # of the trained tokens; of pairs, the chosen ones

    @property
    def inputs(self) -> dict[str, Any]:
        """What a model needs beside the tokens. Padding on the right needs no mask: causal attention never sees it."""
        return {} if self.position_ids is None else {"position_ids": self.position_ids}

    def part(self, index: int, count: int) -> dict[str, Any]:
        """One of `count` equal parts of the row of documents, with the labels shifted before it is cut."""
        assert self.position_ids is not None
        extra = -self.input_ids.shape[1] % count  # these form a document of their own, with no labels
        whole = {
            "input_ids": F.pad(self.input_ids, (0, extra)),
            "position_ids": torch.cat([self.position_ids, torch.arange(extra, device=self.labels.device)[None]], 1),
            "shift_labels": F.pad(self.labels[:, 1:], (0, extra + 1), value=IGNORE),
        }
        return {name: tensor.chunk(count, 1)[index].contiguous() for name, tensor in whole.items()}

    def real(self) -> Tensor:
        """(sequences, longest): what is not padding."""
        device = self.input_ids.device
        return torch.arange(max(self.lengths), device=device) < torch.tensor(self.lengths, device=device)[:, None]

    def by_sequence(self, values: Tensor) -> Tensor:
        """Values in the shape of `input_ids` as (sequences, longest). Documents are padded with zeros."""
        if self.position_ids is None:
            return values
        return torch.stack([F.pad(it, (0, max(self.lengths) - len(it))) for it in values[0].split(self.lengths)])


def spread(samples: Sequence[Sample], ranks: int, forwards: int, most: int | None) -> list[list[list[Sample]]]:
    """The samples of each forward of each rank: the longest first, each to the forward that has the fewest tokens.

    A forward takes at most `most` samples, if that is given.
    """
    sizes = [sum(len(sequence) for row in sample for sequence in row) for sample in samples]
    parts: list[list[Sample]] = [[] for _ in range(ranks * forwards)]
    loads, open_parts = [0] * len(parts), [(0, at) for at in range(len(parts))]
    for index in sorted(range(len(samples)), key=lambda index: -sizes[index]):
        _, at = heappop(open_parts)
        parts[at].append(samples[index])
        loads[at] += sizes[index]
        if len(parts[at]) != most:
            heappush(open_parts, (loads[at], at))
    # Ranks wait for each other in every forward, so like goes with like. The heavier ones go to each end in turn.
    order = sorted(range(len(parts)), key=lambda at: -loads[at])
    rounds = [order[turn * ranks : (turn + 1) * ranks][:: -1 if turn % 2 else 1] for turn in range(forwards)]
    return [[parts[each[rank]] for each in rounds] for rank in range(ranks)]


def dealt(samples: list[Sample], ranks: int, forwards: int) -> list[list[list[Sample]]]:
    """As `spread`, but in turn, as runs of format 1 do. Dropout depends on where a sample stands."""
    return [[samples[rank::ranks][forward::forwards] for forward in range(forwards)] for rank in range(ranks)]


def collate(
    samples: list[Sample], spare: Sample, whole: Size, device: torch.device, as_documents: bool, one_row: bool = False
) -> Batch:
    """Sharded ranks must call the model in step, so with no samples the `spare` one runs, at no weight.

    A full rectangle has no padding, and attention is faster on it. It is joined only for `one_row`.
    """
    rows = [row for sample in samples for row in sample] or spare[:1]
    sequences = [sequence for side in zip(*rows, strict=True) for sequence in side]
    lengths, own = list(map(len, sequences)), Size.of(samples)
    positions = None
    if one_row or (as_documents and min(lengths) < max(lengths)):
        # No document's first token has a label, so none is predicted from the document before it.
        tokens: Tokens = np.concatenate(sequences)[None]
        positions = _tensor(np.concatenate([np.arange(length) for length in lengths])[None], device)
    else:
        tokens = np.full((len(sequences), max(lengths)), ~0, np.int32)
        for row, sequence in zip(tokens, sequences, strict=True):
            row[: len(sequence)] = sequence
    input_ids, labels = _tensor(ids(tokens), device), _tensor(np.where(tokens < 0, IGNORE, tokens), device)
    shares = own.rows / whole.rows, own.trained / whole.trained
    return Batch(input_ids, labels, positions, lengths, Size.of([rows]).trained, *shares)


def _tensor(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.int64)).to(device)
