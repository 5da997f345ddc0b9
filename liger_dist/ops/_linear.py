"""`nn.Linear` as it is just now, for the fused forms that stand in for it. ZeRO-3 and other libraries replace it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._home import home
from liger_dist._internals.autograd import sequence_number
from liger_dist._internals.engines import ZERO3_LINEAR
from liger_dist._shadow import shadowed
from liger_dist.ops._unseen import unseen_saves


def _is_torchs() -> bool:
    return type(F.linear) is BuiltinFunctionType and F.linear.__name__ == "linear"


def linear_is_plain() -> bool:
    """Whether it still computes `x @ weight.T + bias` and nothing more."""
    known = _is_torchs() or F.linear is _native or _is_zero3s()
    return known and home(nn.Linear.forward) == "torch.nn.modules.linear"


def weight_comes_first(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> bool:
    """Whether its gradient arrives before the bias's, from a product in `dtype`.

    PyTorch's reaches the weight through a transpose, which holds it up. A cast by autocast holds up the bias too.
    """
    cast = bias is not None and bias.dtype != dtype
    return not _is_torchs() or (cast and (weight.dtype == dtype or _weight_is_cast_last()))


def linear_order(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Iterator[Tensor | None]:
    """The two in the order in which their gradients arrive."""
    yield from (weight, bias) if weight_comes_first(weight, bias, dtype) else (bias, weight)


@contextmanager
def native_linear() -> Iterator[None]:
    """ZeRO-3's own `F.linear` saves after its GEMM, so a recompute could not stop before the last one."""
    with shadowed(F, "linear", _native) if _is_zero3s() else nullcontext():
        yield


def _native(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # The view is older than the weight's transpose, so the bias's gradient comes second, as it does with ZeRO-3's.
    return torch.ops.aten.linear.default(input, weight, None if bias is None else bias.view_as(bias))


def _is_zero3s() -> bool:
    return home(F.linear) == ZERO3_LINEAR


@cache
def _weight_is_cast_last() -> bool:
    """The casts are the arguments of one C++ call, so their order is the choice of the compiler that built torch."""
    weight, bias = (torch.ones(size, dtype=torch.float32, device="cpu", requires_grad=True) for size in ((1, 1), 1))
    with unseen_saves(), torch.autocast("cpu", torch.bfloat16):
        product: Any = torch.ops.aten.linear.default(weight.detach(), weight, bias).grad_fn
    (bias_cast, _), _, (transpose, _) = product.next_functions
    return sequence_number(transpose.next_functions[0][0]) > sequence_number(bias_cast)
