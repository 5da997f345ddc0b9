"""Lay out the documents of a batch as rows of their own, for code that mixes tokens in a way that we don't know."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from liger_dist._types import Args, Kwargs
from liger_dist.layers.mixers.functions import BOUNDS
from liger_dist.ops._documents import Documents


class DocumentRows:
    """`bounds` count through a batch of this `shape`. A row goes on with copies of its last token.

    Unless all must run `at_once`, documents of about the same length share a batch, so that at most half is wasted.
    The length of each batch is a `multiple` of so many.
    """

    def __init__(self, bounds: Sequence[int], shape: Sequence[int], at_once: bool, multiple: int = 1) -> None:
        self.shape = tuple(shape)
        self.batches: list[tuple[Tensor, Tensor]] = []  # the number of each position's token, and whether it is no copy
        starts, lengths = np.array(bounds[:-1]), np.diff(bounds)
        padded = -(-lengths // multiple) * multiple
        sizes, places = np.zeros_like(lengths) if at_once else np.frexp(padded)[1], []
        for _, group in groupby(np.argsort(sizes, kind="stable"), sizes.__getitem__):
            own = np.array([*group])
            # A row of one token may be taken for a step of decoding.
            steps, own_lengths = np.arange(max(padded[own].max(), 2)), lengths[own, None]
            index, inside = starts[own, None] + np.minimum(steps, own_lengths - 1), steps < own_lengths
            self.batches.append((torch.from_numpy(index), torch.from_numpy(inside)))
            places.append(np.where(inside, index, bounds[-1]).ravel())
        self._order = torch.from_numpy(np.argsort(np.concatenate(places), kind="stable")[: bounds[-1]])

    def picked(self, value: Any, index: Tensor) -> Any:
        """If it has an entry for each token: those at the `index`."""
        if type(value) is tuple:
            return tuple(self.picked(item, index) for item in value)
        if type(value) is Tensor and value.shape[:2] in (self.shape, (1, self.shape[1])):
            tokens = value.expand(*self.shape, *value.shape[2:]).flatten(0, 1)
            return tokens[index.to(value.device, non_blocking=True)]
        return value

    def joined(self, results: Sequence[Tensor]) -> Tensor:
        """(tokens, ...) in their first order and without the copies, from the (positions, ...) of each batch."""
        return torch.cat([*results]).index_select(0, self._order.to(results[0].device, non_blocking=True))


def by_document(forward: Callable[..., Any], documents: Documents, at_once: bool, args: Args, kwargs: Kwargs) -> Any:
    """Run a mixer on each document as a row. It must be causal."""
    rows = DocumentRows(documents.bounds, next(iter((*args, *kwargs.values()))).shape[:2], at_once)
    kwargs, outs = kwargs | dict.fromkeys(kwargs.keys() & BOUNDS), []
    for index, _ in rows.batches:
        result = forward(*rows.picked(args, index), **{key: rows.picked(it, index) for key, it in kwargs.items()})
        outs.append((result[0] if type(result) is tuple else result).flatten(0, 1))
    out = rows.joined(outs).unflatten(0, rows.shape)
    return (out, *[None] * len(result[1:])) if type(result) is tuple else out
