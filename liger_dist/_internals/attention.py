"""The aten ops behind `torch.nn.attention.varlen`. That lets no backward take another log-sum-exp, as sinks need."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals import Private

# Where the documents start among the queries and among the keys, and the most of each that one has.
Bounds = tuple[Tensor, Tensor, int, int]

_SLOW = "attention within documents runs in plain PyTorch"
_FORWARD = Private("torch:ops.aten._flash_attention_forward.default", _SLOW)
_BACKWARD = Private("torch:ops.aten._flash_attention_backward.default", _SLOW)


def has_flash(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    fits = device.type == "cuda" and dtype.itemsize == 2 and size % 8 == 0 and size <= 256
    return fits and bool(_FORWARD and _BACKWARD) and _built_for(device, size)


@cache
def _built_for(device: torch.device, size: int) -> bool:
    """On ROCm the varlen form takes no window. On cards with 99 KiB of shared memory torch refuses sizes in (192, 224].

    There it also refuses larger ones with dropout, which no caller has.
    """
    capability = torch.cuda.get_device_capability(device)
    small = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    card = capability >= (8, 0) and not (small and 192 < size <= 224)
    return card and not torch.version.hip and torch.backends.cuda.is_flash_attention_available()


def _options(scale: float, causal: bool, reach: int | None) -> dict[str, Any]:
    window = {} if reach is None else {"window_size_left": reach, "window_size_right": 0 if causal else reach}
    return {"scale": scale, **window}


def _readable(*tensors: Tensor) -> list[Tensor]:
    """The kernel loads 16 bytes at a time."""
    aligned = [x.stride(2) == 1 and not (x.stride(0) % 8 or x.stride(1) % 8 or x.data_ptr() % 16) for x in tensors]
    return [
        x if fits else x.clone(memory_format=torch.contiguous_format) for x, fits in zip(tensors, aligned, strict=True)
    ]


def flash_forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Bounds, scale: float, causal: bool, reach: int | None
) -> tuple[Tensor, Tensor]:
    """`reach` is how many other tokens a window holds on each side. A document's last query stands at its last key."""
    settings = *bounds, 0.0, causal, False
    return _FORWARD.value(*_readable(q, k, v), *settings, **_options(scale, causal, reach))[:2]


def flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, bounds: Bounds, *pattern: Any
) -> tuple[Tensor, ...]:
    unused = q.new_empty(2, dtype=torch.uint64)  # the state of a dropout that is off
    settings = *bounds, 0.0, pattern[1], unused, unused
    return _BACKWARD.value(*_readable(grad, q, k, v, out), lse.contiguous(), *settings, **_options(*pattern))
