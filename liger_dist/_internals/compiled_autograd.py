"""Put each backward of ours into the graph of compiled autograd as one opaque operator.

Ours launch kernels and read values on the host, so they cannot be traced. A graph break would work too, but each costs
the compiler time in proportion to the whole graph.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals import Private
from liger_dist._internals.autograd import Context, never_compiled

_BREAKS = "each fused op breaks the graph of compiled autograd"
_NEEDED = [
    Private("torch.autograd.function:FunctionMeta.__init__", _BREAKS, uses="_backward_cls"),
    Private("torch:autograd.Function._compiled_autograd_key", _BREAKS),
    Private("torch:_C._FunctionBase._input_metadata", _BREAKS),
    *(Private(f"torch:_C.{it}", _BREAKS) for it in ("_ForceDispatchKeyGuard", "_dispatch_tls_local_exclude_set")),
]
_announced: "weakref.WeakValueDictionary[int, Context]" = weakref.WeakValueDictionary()


class Replay:
    """What `backward` gets in place of its context under compiled autograd. It must overwrite none of its tensors."""

    __slots__ = "__dict__", "next_functions", "real", "saved_tensors"

    def __init__(self, real: Any, saved_tensors: Sequence[Tensor | None]) -> None:
        self.real, self.saved_tensors = real, tuple(saved_tensors)
        # The graph accumulates every gradient itself, so the node must not find a parameter's accumulator.
        self.next_functions = ((None, 0),) * len(real.next_functions)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def in_compiled_autograd() -> bool:
    """Whether the graph of compiled autograd is being traced or run."""
    loaded = sys.modules.get("torch._dynamo.compiled_autograd")
    return torch.compiler.is_compiling() or getattr(loaded, "in_compiled_autograd_region", False)


def install_backward(function: Any, backward: Callable[..., Any]) -> None:
    """Make autograd's engine call `backward` directly. Only compiled autograd goes through `function.backward`."""
    if all(_NEEDED):
        function._backward_cls.apply = backward
        function._compiled_autograd_key, function.backward = staticmethod(_announce), staticmethod(_in_graph)
        return

    @wraps(backward)
    def outside_graph(ctx: Context, *grads: Tensor | None) -> Any:
        eager = isinstance(ctx, torch.autograd.function.FunctionCtx)
        return backward(ctx if eager else Replay(ctx.real, ctx.saved_tensors), *grads)

    function.backward = staticmethod(never_compiled(outside_graph))


def _announce(ctx: Context) -> object:
    """Return the key for which compiled autograd asks each node before every backward.

    All that differs between two backwards goes into tensors, which are inputs of the graph.
    """
    _define_operator()
    _announced[id(ctx)], ctx.replay_ticket = ctx, torch.tensor(id(ctx), device="cpu")
    inputs = (node._input_metadata[place] for node, place in ctx.next_functions if node is not None)
    ctx.replay_likes = [torch.empty((), dtype=it.dtype, device="cpu").expand(it.shape) for it in inputs]
    ctx.replay_wanted = ctx.needs_input_grad
    ctx.replay_keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    ctx.__class__ = _hiding_saved_tensors(ctx._forward_cls._backward_cls)
    return torch.autograd.Function._compiled_autograd_key(ctx)


@cache
def _hiding_saved_tensors(kind: Any) -> type:
    """Return a subclass of a context that hides its saved tensors from Dynamo.

    Dynamo guards those of a retained graph, and mistakes outputs, which are new objects at each read, for one tensor.
    """

    def saved_tensors(ctx: object) -> tuple[Tensor, ...]:
        if torch._dynamo.compiled_autograd.in_compiled_autograd_region:
            raise RuntimeError("compiled autograd has taken the saved tensors")
        return kind.saved_tensors.__get__(ctx)

    return type(kind.__name__, (kind,), {"saved_tensors": property(saved_tensors)})


def _in_graph(ctx: Context, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    needs = ctx.replay_wanted  # before the operator frees the context
    if all(it is None for it in grads):
        return (None,) * len(needs)
    found = iter(torch.ops.liger_dist.backward(ctx.replay_ticket, ctx.saved_tensors, grads, ctx.replay_likes))
    return tuple(next(found) if wanted else None for wanted in needs)


@cache
def _define_operator() -> None:
    schema = "(Tensor ticket, Tensor?[] saved, Tensor?[] grads, Tensor[] likes) -> Tensor[]"
    operator = torch.library.custom_op("liger_dist::backward", _run, mutates_args=(), schema=schema)
    operator.register_fake(lambda ticket, saved, grads, likes: [_room(it, grads) for it in likes])


def _room(like: Tensor, grads: list[Tensor | None]) -> Tensor:
    return next(it for it in grads if it is not None).new_empty(like.shape, dtype=like.dtype)


def _run(ticket: Tensor, saved: list[Tensor | None], grads: list[Tensor | None], likes: list[Tensor]) -> list[Tensor]:
    """Run the backward of the node that `ticket` names. An operator's results must be dense, and alias nothing."""
    ctx = _announced[int(ticket)]
    wanted = ctx.replay_wanted
    # An operator runs with autograd switched off, and a backward may need it.
    with torch._C._ForceDispatchKeyGuard(*ctx.replay_keys), torch.no_grad():
        found = type(ctx).apply(Replay(ctx, saved), *grads)
    found = [it for it, want in zip(found if type(found) is tuple else (found,), wanted, strict=False) if want]
    taken, results = {it.untyped_storage().data_ptr() for it in (*saved, *grads) if it is not None}, []
    for grad, like in zip(found, likes, strict=True):
        if grad is None:
            grad = _room(like, grads).zero_()
        elif grad.untyped_storage().data_ptr() in taken or not _is_dense(grad, like):
            grad = _room(like, grads).copy_(grad)
        taken.add(grad.untyped_storage().data_ptr())
        results.append(grad)
    return results


def _is_dense(grad: Tensor, like: Tensor) -> bool:
    return grad.dtype == like.dtype and grad.is_contiguous() and not grad.storage_offset()
