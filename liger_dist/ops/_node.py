"""The base of our autograd functions."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionMeta

from liger_dist._internals.autograd import KEEPS_GRAPH, TRANSFORMED, Context
from liger_dist._internals.compiled_autograd import Replay, install_backward
from liger_dist._internals.tracing import is_traced_backward


class _Managed(FunctionMeta):
    def __init__(cls: Any, name: str, bases: tuple[type, ...], attributes: dict[str, Any]) -> None:
        super().__init__(name, bases, attributes)
        if "backward" in attributes:
            install_backward(cls, _managed(cls.backward))


class Node(torch.autograd.Function, metaclass=_Managed):
    """An autograd function on kernels. In a subclass:

    - What `forward` puts on the context is freed with the saved tensors, by the last backward. `backward` must put
      nothing there itself, since compiled autograd would lose it.
    - `backward` must use plain PyTorch where gradients are enabled. They are under `create_graph`, and also where the
      incoming gradients are batched or traced.
    - Compiled autograd runs `backward` as it is, on a `Replay` of the context.
    """

    @classmethod
    def apply(cls, *args: Any) -> Any:  # type: ignore[override]
        """Skips the microseconds that PyTorch spends on `torch.func`, unless that is at work."""
        if TRANSFORMED.value():
            return super().apply(*args)
        return super(torch.autograd.Function, cls).apply(*args)  # type: ignore[misc]


def _managed(backward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(backward)
    def managed(ctx: Context, *grads: Tensor | None) -> Any:
        state = vars(ctx.real if type(ctx) is Replay else ctx)
        if "freed" in state:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after the first backward has freed what it "
                "needs; pass retain_graph=True to every backward but the last"
            )
        if is_traced_backward(grads) and not torch.is_grad_enabled():
            with torch.enable_grad():
                found = backward(ctx, *grads)
            # A clone drops the graph. Batched gradients have no `detach`.
            found = tuple(it if it is None else it.clone() for it in (found if type(found) is tuple else (found,)))
        else:
            found = backward(ctx, *grads)
        if not KEEPS_GRAPH.value():
            state.clear()
            state["freed"] = True
        return found

    return managed
