"""Check Liger's arguments, and turn them into ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist.config import Config
from liger_dist.ops._head_gradients import Summing


class Refusal(ValueError, AssertionError):
    """An error for input that Liger refuses with an `assert`, which a caller may be catching."""


class Fields(nn.Module):
    """The base of a module that holds nothing but its dataclass fields."""

    def __post_init__(self) -> None:
        super().__init__()
        self._check()

    def _check(self) -> None:
        pass


def one_of(name: str, value: object, *choices: object, remedy: str = "") -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise Refusal(f"Unsupported {name}: {value!r}; {name} must be one of {listed}{remedy and '; '}{remedy}")


def call(module: Any, arguments: dict[str, object], **renamed: str) -> Any:
    """Build a module of `Fields` from those `arguments` that are its fields, and call it on the others."""
    arguments = {renamed.get(name, name): value for name, value in arguments.items()}
    settings = {name: arguments.pop(name) for name in module.__dataclass_fields__ if name in arguments}
    return module(**settings).forward(**arguments)


class Function:
    """Takes the place of one of Liger's autograd functions, of which callers use only `apply`."""

    def __init__(self, apply: Callable[..., Any]) -> None:
        self.apply = apply


def summing(accum_dtype: torch.dtype | None, otherwise: Summing = "fine") -> Summing:
    if accum_dtype is not None and not (isinstance(accum_dtype, torch.dtype) and accum_dtype.is_floating_point):
        raise TypeError(f"accum_dtype must be a floating-point dtype or None, not {accum_dtype!r}")
    return "fp32" if accum_dtype is not None and accum_dtype.itemsize > 2 else otherwise


def scratch_mib(chunk_size: int | None, logits_each: int, weight: Tensor, roomy: bool = False) -> float:
    """Return the scratch in which `chunk_size` units fit, each with `logits_each` logits.

    With `roomy` it may be as large as a trained weight, since Liger's chunked losses hold a second gradient of that.
    """
    usual = Config().loss_scratch_mib
    if chunk_size is None:
        return usual
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    spare = min(weight.numel() * weight.itemsize / 2**20, usual) if roomy and weight.requires_grad else 0
    return max(chunk_size * max(logits_each, 1) * weight.itemsize / 2**20, spare)
