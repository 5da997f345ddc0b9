"""Refuse a second derivative that an op doesn't have."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def refuse_second_order(refused: bool) -> None:
    if refused:
        raise RuntimeError(
            "liger-dist's activation levels, and distillation through a head that is not fused, have no second "
            'derivative; for create_graph=True set "activations": "keep", or use `ops.jsd` on the logits'
        )


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Torch's `once_differentiable` drops second-order terms in silence when the incoming gradient is a constant."""

    @wraps(backward)
    def checked(*args: Any) -> Any:
        refuse_second_order(torch.is_grad_enabled())
        return backward(*args)

    return checked
