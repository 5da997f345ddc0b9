"""What the adapters do with Liger's arguments."""

from typing import Any

import torch
from torch import Tensor

from liger_dist.config import Config


def only(name: str, value: Any, *honoured: Any, remedy: str = "drop it") -> None:
    """Refuse any value but those that we honour."""
    if isinstance(value, Tensor) or value not in honoured:
        shown = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise ValueError(
            f"liger_dist.compat does not honour {name}={shown}, only {' or '.join(map(repr, honoured))}; {remedy}"
        )


def fp32_sum(accum_dtype: torch.dtype | None) -> bool:
    only("accum_dtype", accum_dtype, None, torch.float32)
    return accum_dtype is not None


def scratch_mib(chunk_size: int | None, logits_each: int, weight: Tensor) -> float:
    """The scratch in which `chunk_size` units of so many logits fit."""
    if chunk_size is None:
        return Config().loss_scratch_mib
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    return chunk_size * max(logits_each, 1) * weight.itemsize / 2**20
