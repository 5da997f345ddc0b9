"""Which of torch's transforms and modes are active."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from liger_dist._internals import Private
from liger_dist._internals.autograd import outside

_UNSEEN = "the fused forms do not notice a mode of torch's"
FUNCTION_MODES = Private("torch:_C._len_torch_function_stack", _UNSEEN, int)
DISPATCH_MODES = Private("torch:_C._len_torch_dispatch_stack", _UNSEEN, int)
_FUNCTION_STACK = Private("torch.overrides:_get_current_function_mode_stack", _UNSEEN, list)
_DISPATCH_STACK = Private("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", _UNSEEN, list)
_DUAL_LEVEL = Private("torch.autograd.forward_ad:_current_level", "forward-mode AD refuses the fused ops")
_IS_BATCHED = Private("torch:_C._functorch.is_batchedtensor", "`vmap` refuses packed rows", lambda _: False)
Private("torch.compiler:_is_exporting_flag", "`torch.export` refuses the fused forms")
# It is -1 outside forward-mode AD.
dual_level: Callable[[], Any] = partial(vars(torch.autograd.forward_ad).get, "_current_level", -1)
jit_tracing = Private("torch:_C._is_tracing", "each op takes more of the host's time", torch.jit.is_tracing).value
SOFTMAX_OPS = "_softmax", "_log_softmax"  # as a dispatch mode is given them
_NOTHING = nullcontext()


def function_modes() -> Sequence[object]:
    """Return the active function modes, except for the one that only sets the default device."""
    return [mode for mode in _FUNCTION_STACK.value() if type(mode).__module__ != "torch.utils._device"]


def dispatch_modes() -> Sequence[object]:
    return _DISPATCH_STACK.value()


def traces(mode: object) -> bool:
    """Whether a dispatch mode records a graph, or computes with tensors that have no values."""
    return getattr(mode, "is_infra_mode", bool)()


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11 the public call is true under `torch.compile` too."""
    return getattr(torch.compiler, "_is_exporting_flag", False)


def has_no_values(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or hasattr(tensor, "fake_mode")


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it stands for several under `torch.func.vmap`, so that Python cannot branch on it."""
    return _IS_BATCHED.value(tensor)


def selective_checkpoint() -> type | None:
    """Return the class of the dispatch mode of a selective checkpoint, inside either of its runs. Else None."""
    kind = type(dispatch_modes()[-1]) if DISPATCH_MODES.value() else object
    return kind if kind.__module__ == "torch.utils.checkpoint" else None


def unseen_by_selective_checkpoint() -> AbstractContextManager[object]:
    """Hide ops from a selective checkpoint. It keeps single ops' results, and our ops change some in place."""
    return outside(kind) if DISPATCH_MODES.value() and (kind := selective_checkpoint()) else _NOTHING
