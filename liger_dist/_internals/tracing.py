"""Torch's machinery that must see each operation: `torch.func`, export, fake tensors and forward-mode AD."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from liger_dist._internals import Private, modes
from liger_dist._internals.autograd import KEEPS_GRAPH, TRANSFORMED, never_compiled

_Function = TypeVar("_Function", bound=Callable[..., Any])

_transformed = TRANSFORMED.value
_is_batched = Private("torch:_C._functorch.is_legacy_batchedtensor", "`is_grads_batched` fails", lambda _: False).value


def is_traced(*tensors: Tensor | None) -> bool:
    """Whether an op must use plain PyTorch, and read no value on the host. `torch.compile` alone does not count."""
    if torch.compiler.is_dynamo_compiling():
        return modes.is_exporting() or _transformed()
    if _transformed() or modes.dual_level() >= 0 or modes.jit_tracing():
        return True
    return bool(tensors or modes.DISPATCH_MODES.value()) and has_no_values(*tensors)


def has_no_values(*tensors: Tensor | None) -> bool:
    """Whether one is on `meta` or fake, or a graph is being recorded that will later run on other values."""
    for tensor in tensors:
        if tensor is not None and modes.has_no_values(tensor):
            return True
    return modes.DISPATCH_MODES.value() > 0 and any(map(modes.traces, modes.dispatch_modes()))


def outside_compiler(function: _Function) -> _Function:
    """`never_compiled`, except where a graph cannot break: in strict export, and in a compiled `torch.func`."""
    eager = never_compiled(function)

    def either(*args: Any, **kwargs: Any) -> Any:
        return (function if torch.compiler.is_dynamo_compiling() and is_traced() else eager)(*args, **kwargs)

    either.__code__ = either.__code__.replace()  # the compiler limits the recompilations of each code object
    return cast(_Function, wraps(function)(either))


def is_traced_backward(grads: tuple[Tensor | None, ...]) -> bool:
    """The same for a backward. `is_grads_batched` and a vectorised Jacobian trace it after an ordinary forward."""
    for grad in grads:
        if grad is not None and _is_batched(grad):
            return True
    return is_traced()


def keeps_graph() -> bool:
    """In a backward: whether another may follow it."""
    return KEEPS_GRAPH.value()
