"""Which samples a step takes, and how ranks share them. The first depends on the seed and the step alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from liger_dist.commands.train.data.store import Store, Tokens, ids

IGNORE = -100

Sample = list[Tokens]


@dataclass(frozen=True)
class Batch:
    """One forward's sequences, padded on the right; of pairs, all the chosen and then all the rejected.

    The shares are this batch's part of the whole step, over every rank and every accumulated forward. A mean over
    this batch, times its share, sums to the mean over the step.
    """

    input_ids: Tensor
    labels: Tensor
    attention_mask: Tensor
    sample_share: float
    token_share: float  # of the trained tokens; of pairs, the chosen ones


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


def split(
    store: Store, indices: Sequence[int], rank: int, ranks: int, forwards: int, device: torch.device
) -> Iterator[Batch]:
    """This rank's part of the samples, in exactly `forwards` batches: sharded ranks must call the model in step."""
    samples = [store[index] for index in indices]
    tokens, share = _trained(samples), samples[rank::ranks]
    for forward in range(forwards):
        mine = share[forward::forwards]
        # With nothing left, a rank runs a sample at no weight. Without any label, a stock model's loss is NaN.
        tensors = _collate(mine or [min(samples, key=lambda sample: len(sample[0]))])
        input_ids, labels, mask = (torch.from_numpy(tensor).to(device) for tensor in tensors)
        yield Batch(input_ids, labels, mask, len(mine) / len(samples), _trained(mine) / tokens)


def _trained(samples: list[Sample]) -> int:
    return sum(int((sample[0] >= 0).sum()) for sample in samples)


def _collate(samples: list[Sample]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sequences = [sequence for side in zip(*samples, strict=True) for sequence in side]
    lengths = np.array([len(sequence) for sequence in sequences])
    tokens = np.full((len(sequences), lengths.max()), ~0, np.int32)
    for row, sequence in zip(tokens, sequences, strict=True):
        row[: len(sequence)] = sequence
    mask = np.arange(tokens.shape[1]) < lengths[:, None]
    return ids(tokens).astype(np.int64), np.where(tokens < 0, IGNORE, tokens).astype(np.int64), mask.astype(np.int64)
