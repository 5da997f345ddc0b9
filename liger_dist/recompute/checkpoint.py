"""The `layer` and `offload` levels: one checkpoint round a layer, whose repeat is given what is dear to compute."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import _StopRecomputationError, checkpoint, create_selective_checkpoint_contexts

from liger_dist.ops._linear import native_linear
from liger_dist.recompute.offload import Offloader, Shelf
from liger_dist.recompute.scope import Scope, top_hooks

_SDPA = (
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


class Repeat(Scope):
    """Keeps the layer's input and attention's outputs; and the MLP's output, if something after it saves a tensor."""

    def __init__(self, tile_tokens: int, offloader: Offloader | None) -> None:
        super().__init__("layer", tile_tokens)
        self._shelf = Shelf(offloader)
        self._notes: list[Any] | None = None  # one for each dear call of the first run, in order
        self._pending: deque[Any] = deque()
        self._saves = 0
        self._stop: bool | None = None  # inside `node`: whether the repeat has all that it needs

    def run(self, forward: Callable[[Tensor], Any], hidden: Tensor) -> Any:
        first, needs_grad = [hidden], hidden.requires_grad

        def once_or_again(_: Tensor) -> Any:
            if first:
                return self._scoped(forward, first.pop())
            self._shelf.fetch()
            try:
                self._pending = deque(self._notes or ())
                return self._scoped(forward, self._shelf.take(kept).requires_grad_(needs_grad))
            finally:
                self._shelf.release()

        kept = self._shelf.put(hidden)
        # The input goes by the shelf. The argument only tells the checkpoint whose random state to restore.
        output = checkpoint(once_or_again, hidden.new_empty(0), use_reentrant=False)
        self._notes = [self._shelved(note) for note in self._pending]
        self._pending.clear()
        self._shelf.close()
        return output

    def _scoped(self, forward: Callable[[Tensor], Any], hidden: Tensor) -> Any:
        hooks = top_hooks()
        assert hooks is not None
        self._pack, unpack = hooks

        def unpack_and_prefetch(packed: tuple[Any, bool]) -> Tensor:
            tensor = unpack(packed[0])
            if packed[1]:  # attention's backward, the layer's peak, is over
                self._shelf.prefetch()
            return tensor

        try:
            with torch.autograd.graph.saved_tensors_hooks(self, unpack_and_prefetch), _Attention(self), native_linear():
                return forward(hidden)
        finally:
            del self._pack  # it holds the checkpoint, which holds this object

    def __call__(self, tensor: Tensor) -> Any:
        self._saves += 1
        try:
            return self._pack(tensor), self._saves == 1
        except _StopRecomputationError:
            # Raised inside an autograd function, it becomes a SystemError while torch records its memory history.
            if self._stop is None:
                raise
            self._stop = True
            return tensor.detach(), False

    def no_attention(self) -> AbstractContextManager[Any]:
        # Watching sends every op through Python.
        return _pop_mode_temporarily() if type(_get_current_dispatch_mode()) is _Attention else super().no_attention()

    def node(self, save: Callable[[], Tensor], compute: Callable[[Tensor], object]) -> Tensor:
        self._stop = False
        try:
            out = save()
            if self._stop:
                raise _StopRecomputationError
        finally:
            self._stop = None
        kept = None if self._notes is None else self._pending.popleft()
        super().node(lambda: out, compute if kept is None else lambda data: data.copy_(self._shelf.take(kept.value)))
        if self._notes is None:
            self._pending.append(_Result(out, self._saves))
        return out

    def attend(self, operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device = args[0].device
        generator = torch.cuda.default_generators[device.index] if args[0].is_cuda else torch.default_generator
        if self._notes is None:
            result = operator(*args, **kwargs)
            self._pending.append(_Result(result, None, generator.get_state()))
            return result
        if (kept := self._pending.popleft()) is None:
            return operator(*args, **kwargs)
        # Attention's dropout drew random numbers, and a dropout after it must draw the ones that it drew before.
        generator.set_state(kept.random_state)
        return tree_map_only(Shelf.Item, self._shelf.take, kept.value)

    def _shelved(self, result: "_Result") -> "_Result | None":
        if result.saves == self._saves or result.changed():
            return None
        result.value = tree_map_only(Tensor, self._shelf.put, result.value)
        return result


class _Result:
    def __init__(self, value: Any, saves: int | None, random_state: Tensor | None = None) -> None:
        self.value, self.saves, self.random_state = value, saves, random_state
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [leaf._version for leaf in tree_leaves(self.value) if isinstance(leaf, Tensor)]

    def changed(self) -> bool:
        return self._current_versions() != self._versions


class _Attention(TorchDispatchMode):
    """Torch's selective checkpointing counts every op, and raises under ZeRO-3 with autocast. This counts attention."""

    supports_higher_order_operators = True

    def __init__(self, scope: Repeat) -> None:
        super().__init__()
        self._scope = scope

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_attention(operator):
            return self._scope.attend(operator, args, kwargs or {})
        return operator(*args, **(kwargs or {}))


@cache
def _is_attention(operator: Any) -> bool:
    """One of PyTorch's fused kernels, or the forward of the flash-attn package."""
    if not isinstance(operator, torch._ops.OpOverload) or operator._schema.is_mutable:
        return False
    name = operator._opname
    return name in _SDPA or name in ("_flash_attn_forward", "_flash_attn_varlen_forward")


def compiled_repeat(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same level in the form that torch.compile traces."""
    return checkpoint(lambda *inner: forward(*inner, **kwargs), *args, use_reentrant=False, context_fn=_keep_attention)


def _keep_attention() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    return create_selective_checkpoint_contexts([getattr(torch.ops.aten, name).default for name in _SDPA])
