"""Refuse a second derivative that an op doesn't have."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's `once_differentiable` drops second-order terms in silence when the incoming gradient is a constant."""

    @wraps(backward)
    def checked(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "liger-dist's losses and activation levels have no second derivative; for create_graph=True set "
                '"loss": false and "activations": "keep", or use the PyTorch function'
            )
        return backward(*args)

    return checked
