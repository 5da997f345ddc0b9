"""Run a mixer that we don't know on each document as a row of its own."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from liger_dist._types import Args, Kwargs
from liger_dist.layers.mixers.functions import BOUNDS
from liger_dist.ops._documents import Documents


def by_document(forward: Callable[..., Any], documents: Documents, at_once: bool, args: Args, kwargs: Kwargs) -> Any:
    """The mixer must be causal. A row goes on with copies of its last token, whose results are thrown away.

    Unless all must run `at_once`, documents of about the same length share a call, so that at most half is wasted.
    """

    x, starts, lengths = (
        next(iter((*args, *kwargs.values()))),
        np.array(documents.bounds[:-1]),
        np.diff(documents.bounds),
    )
    kwargs, outs, places = kwargs | dict.fromkeys(kwargs.keys() & BOUNDS), [], []
    sizes = np.zeros_like(lengths) if at_once else np.frexp(lengths)[1]
    for _, group in groupby(np.argsort(sizes, kind="stable"), sizes.__getitem__):
        own = np.array([*group])
        # A row of one token may be taken for a step of decoding.
        steps, own_lengths = np.arange(max(lengths[own].max(), 2)), lengths[own, None]
        index, inside = starts[own, None] + np.minimum(steps, own_lengths - 1), steps < own_lengths
        rows = torch.from_numpy(index).to(x.device, non_blocking=True)
        result = forward(
            *(_picked(it, x, rows) for it in args), **{key: _picked(it, x, rows) for key, it in kwargs.items()}
        )
        outs.append((result[0] if type(result) is tuple else result).flatten(0, 1))
        places.append(np.where(inside, index, len(x) * x.shape[1]).ravel())
    order = torch.from_numpy(np.argsort(np.concatenate(places), kind="stable")[: documents.bounds[-1]])
    out = torch.cat(outs).index_select(0, order.to(x.device, non_blocking=True)).unflatten(0, x.shape[:2])
    return (out, *[None] * len(result[1:])) if type(result) is tuple else out


def _picked(value: object, x: Tensor, index: Tensor) -> object:
    """If it has an entry for each token of `x`: those at the `index`."""
    if type(value) is tuple:
        return tuple(_picked(item, x, index) for item in value)
    if type(value) is Tensor and value.shape[:2] in (x.shape[:2], (1, x.shape[1])):
        return value.expand(len(x), *value.shape[1:]).flatten(0, 1)[index.to(value.device)]
    return value
