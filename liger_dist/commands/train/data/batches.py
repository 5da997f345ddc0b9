"""How ranks and forwards share the samples of a step, and the tensors of one forward."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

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
class MicroBatch:
    """One forward's sequences; of pairs, all the chosen and then all the rejected.

    With `position_ids` they are the documents of one row, or of one row for each pack. Without, each has a row. Rows
    are padded on the right.
    The shares are this batch's part of the whole step, over every rank and every accumulated forward. A mean over
    this batch, times its share, sums to the mean over the step.
    """

    input_ids: Tensor
    labels: Tensor
    position_ids: Tensor | None
    lengths: list[int]
    starts: list[int]  # of the sequences, in the flattened rows
    trained: int
    row_share: float
    token_share: float  # of the trained tokens; of pairs, the chosen ones

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The model's inputs other than the tokens. Causal attention needs no mask for padding on the right."""
        return {} if self.position_ids is None else {"position_ids": self.position_ids}

    def part(self, index: int, count: int) -> dict[str, Tensor]:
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
        """A mask in the shape of `input_ids`, which is False at the padding."""
        real = np.zeros(self.input_ids.numel(), bool)
        for start, length in zip(self.starts, self.lengths, strict=True):
            real[start : start + length] = True
        return torch.from_numpy(real).view_as(self.input_ids).to(self.input_ids.device)

    def by_sequence(self, values: Tensor) -> Tensor:
        """Values in the shape of `input_ids` as (sequences, longest). Documents are padded with zeros."""
        if self.position_ids is None:
            return values
        flat, longest = values.flatten(), max(self.lengths)
        spans = zip(self.starts, self.lengths, strict=True)
        return torch.stack([F.pad(flat[start : start + length], (0, longest - length)) for start, length in spans])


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


def collate(
    samples: list[Sample],
    spare: Sample,
    whole: Size,
    device: torch.device,
    as_documents: bool,
    joined: bool = True,
    one_row: bool = False,
) -> MicroBatch:
    """Sharded ranks must call the model in step, so with no samples the `spare` one runs, at no weight.

    Documents are `joined` into one row, or else into one for each sample. A full rectangle has no padding, and
    attention is faster on it. It is joined only for `one_row`.
    """
    packs = samples or [spare[:1]]
    rows = [row for pack in packs for row in pack]
    sequences = [sequence for side in zip(*rows, strict=True) for sequence in side]
    lengths, own = list(map(len, sequences)), Size.of(samples)
    # The row of the batch that each sequence goes to.
    homes = list(range(len(sequences)))
    if documents := one_row or (as_documents and min(lengths) < max(lengths)):
        homes = [0 if joined else at for at, pack in enumerate(packs) for _ in pack] * len(rows[0])
    width = int(np.bincount(homes, lengths).max())
    # No document's first token has a label, so none is predicted from the document before it.
    tokens: Tokens = np.full((max(homes) + 1, width), ~0, np.int32)
    positions, filled, starts = np.zeros_like(tokens), [0] * len(tokens), []
    for home, sequence in zip(homes, sequences, strict=True):
        first, filled[home] = filled[home], filled[home] + len(sequence)
        tokens[home, first : filled[home]], positions[home, first : filled[home]] = sequence, np.arange(len(sequence))
        starts.append(home * width + first)
    input_ids, labels = _tensor(ids(tokens), device), _tensor(np.where(tokens < 0, IGNORE, tokens), device)
    position_ids = _tensor(positions, device) if documents else None  # each token of padding is a document
    shares = own.rows / whole.rows, own.trained / whole.trained
    return MicroBatch(input_ids, labels, position_ids, lengths, starts, Size.of([rows]).trained, *shares)


def _tensor(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.int64)).to(device)
