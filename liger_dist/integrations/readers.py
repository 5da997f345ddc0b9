"""Other libraries' functions from logits to log-probabilities, where they use a kernel of their own or a loop.

Those would build lazy logits. So for lazy ones, and only for those, each is replaced by its plain formula.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist._imports import rebind, when_imported
from liger_dist.head.lazy import Logits


def _flash_cross_entropy(logits: Tensor, labels: Tensor, *, inplace_backward: bool = False) -> tuple[Tensor, Tensor]:
    """The losses and the z-losses."""
    return F.cross_entropy(logits.float(), labels, reduction="none"), torch.zeros_like(labels, dtype=torch.float32)


def _verl_logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def _verl_flash_logprobs(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    return -_flash_cross_entropy(logits, labels)[0]


def _trl_logprobs(logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None) -> Tensor:
    logprobs = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)
    is_one = index.ndim < logits.ndim
    picked = logprobs.gather(-1, index[..., None])[..., 0] if is_one else logprobs.gather(-1, index)
    return picked if row_mask is None else picked.masked_fill(row_mask == 0, 0)


def _trl_entropy(logits: Tensor, chunk_size: int = 128) -> Tensor:
    logprobs = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)


_FORMULAS: dict[str, dict[str, Callable[..., Any]]] = {
    "flash_attn.ops.triton.cross_entropy": {"cross_entropy_loss": _flash_cross_entropy},
    "verl.utils.torch_functional": {
        "logprobs_from_logits_v2": _verl_logprobs,
        "logprobs_from_logits_flash_attn": _verl_flash_logprobs,
    },
    "trl.trainer.utils": {"selective_log_softmax": _trl_logprobs, "entropy_from_logits": _trl_entropy},
}


@functools.cache
def install() -> None:
    for name in _FORMULAS:
        when_imported(name, _hook)


def _hook(module: ModuleType) -> None:
    for name, formula in _FORMULAS[module.__name__].items():
        if (original := getattr(module, name, None)) is not None:
            rebind(module.__name__.partition(".")[0], original, _for_lazy_logits(original, formula))


def _for_lazy_logits(original: Callable[..., Any], formula: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(formula)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        logits = args[0] if args else kwargs.get("logits")
        if not isinstance(logits, Logits) or logits.memory.real is not None:
            return original(*args, **kwargs)
        try:
            signature.bind(*args, **kwargs)
        except TypeError:  # an option that the formula lacks
            return original(*args, **kwargs)
        return formula(*args, **kwargs)

    return function
