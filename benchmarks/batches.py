"""The rows of the benchmarks: full rectangles, and rows of log-normal length that are padded or packed."""

from collections.abc import Iterator
from itertools import count

import numpy as np
import torch
from torch import Tensor

Batch = dict[str, Tensor]
PADDED_ROWS, PACKED_TOKENS, PROMPT = 16, 16384, 0.4


def lengths(rows: int, seed: int) -> list[int]:
    """With a median of 400 and a sigma of 0.8, from 32 to 2048."""
    return np.random.default_rng(seed).lognormal(np.log(400), 0.8, rows).clip(32, 2048).astype(int).tolist()


def batches(words: list[str], rows: int, length: int, vocabulary: int) -> Iterator[tuple[Batch, int]]:
    """Each with its real tokens. Uneven rows are new in each step, and the same for all variants."""
    for seed in count():
        if "padded" in words:
            sizes = torch.tensor(lengths(PADDED_ROWS, seed))[:, None]
            places = torch.arange(int(sizes.max()))
            ids, real = torch.randint(vocabulary, (PADDED_ROWS, len(places))), places < sizes
            batch = {"attention_mask": real.long(), "labels": ids.masked_fill(~real | (places < PROMPT * sizes), -100)}
        elif "packed" in words:
            places = torch.cat([torch.arange(size) for size in lengths(PACKED_TOKENS // 32, seed)])[
                None, :PACKED_TOKENS
            ]
            ids = torch.randint(vocabulary, places.shape)
            batch = {"position_ids": places, "labels": ids.masked_fill(places == 0, -100)}
        else:
            ids = torch.randint(vocabulary, (rows, length))
            batch = {"labels": ids} | ({"attention_mask": torch.ones_like(ids)} if "mask of ones" in words else {})
        tokens = int(batch.get("attention_mask", ids >= 0).sum())
        yield {name: tensor.cuda() for name, tensor in (batch | {"input_ids": ids}).items()}, tokens
