"""Make every run send each token to the same experts.

A rounding can tip a router's choice, and then changes the gradients by far more than any rounding does.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

_topk = torch.topk


class Routing:
    def __init__(self) -> None:
        self._choices: list[tuple[Tensor, Tensor]] = []  # scores, and the indices that were chosen from them

    def recorded(self) -> AbstractContextManager[None]:
        def topk(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            result = _topk(input, *args, **kwargs)
            self._choices.append((_finite(input), result.indices))
            return result

        return _as_topk(topk)

    def replayed(self) -> AbstractContextManager[None]:
        """A call is known by its scores and not by its turn, because backward may repeat layers."""

        def topk(input: Tensor, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            alike = [each for each in self._choices if each[0].shape == input.shape and each[1].shape[dim] == k]
            if not alike:
                return _topk(input, k, dim, *args, **kwargs)
            scores = _finite(input)
            _, indices = min(alike, key=lambda each: (each[0] - scores).norm().item())
            return torch.return_types.topk((input.gather(dim, indices), indices.clone()))

        return _as_topk(topk)


def _finite(scores: Tensor) -> Tensor:
    return scores.detach().float().nan_to_num(0, 0, 0)


@contextmanager
def _as_topk(function: Callable[..., tuple[Tensor, Tensor]]) -> Iterator[None]:
    with mock.patch.object(torch, "topk", function), mock.patch.object(Tensor, "topk", function):
        yield
