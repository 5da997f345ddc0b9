"""The `layer` and `offload` levels: one checkpoint round a layer, whose recompute is given what is expensive."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from liger_dist._internals import autograd
from liger_dist._types import Args, Kwargs
from liger_dist.memory.lean import Lean
from liger_dist.memory.offload import Offloader, Saved, SavedTensors
from liger_dist.memory.pending import expect_recompute
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.ops._linear import native_linear
from liger_dist.state.guard import Guard
from liger_dist.state.saved import as_in_first_run


class Recompute(CheckpointPolicy):
    """Keeps the layer's input. With `replay`, also attention's outputs, and the MLP's if something after it saves.

    `within_documents`: a layer of blocks alone would run our own attention, which can be repeated with no checkpoint.
    """

    stops_early = True

    def __init__(
        self, tile_tokens: int, offloader: Offloader | None = None, replay: bool = True, within_documents: bool = False
    ) -> None:
        super().__init__("layer", tile_tokens)
        self._saved, self._replay = SavedTensors(offloader), replay
        self.offloads = offloader is not None
        self._blocks_suffice = offloader is None and (replay or within_documents)
        self._results: list[Any] | None = None  # one for each expensive call of the first run, in order
        self._pending: deque[Any] = deque()
        self._saves, self._apart = 0, list[Saved]()  # the latter are what `once` has saved
        self._held: list[Exception] | None = None  # between `before_save` and `after_save`

    def run(self, forward: Callable[[CheckpointPolicy, Tensor], Any], hidden: Tensor, only_blocks: bool) -> Any:
        if only_blocks and self._blocks_suffice:  # a checkpoint would double the host's time
            lean = Lean("layer", self.tile_tokens, owner=self, rebuilds_all=not self._replay)
            return lean.run(forward, hidden, only_blocks)
        first, needs_grad = [hidden], hidden.requires_grad

        def once_or_again(_: Tensor) -> Any:
            if first:
                expect_recompute()
                return self._under_hooks(forward, first.pop())
            self._saved.fetch()
            try:
                self._pending = deque(self._results or ())
                return self._under_hooks(forward, self._take(kept).requires_grad_(needs_grad))
            finally:
                self._saved.release(self._apart)

        kept = self._saved.put(self._private(hidden))
        repeatable = once_or_again if self.guard is None else as_in_first_run(self.guard, once_or_again)
        # The input is saved above. The argument only tells the checkpoint whose random state to restore.
        output = checkpoint(repeatable, hidden.new_empty(0), use_reentrant=False)
        self._results = [self._kept(result) for result in self._pending]
        self._pending.clear()
        self._saved.close()
        return output

    def _private(self, value: Any) -> Any:
        """A copy, if the layer's code might change a tensor that is kept for its recompute, and again in that."""
        return value if self.trusts_versions or not isinstance(value, Tensor) else value.detach().clone()

    def _take(self, item: Saved) -> Tensor:
        return self._private(self._saved.take(item))

    def _under_hooks(self, forward: Callable[[CheckpointPolicy, Tensor], Any], hidden: Tensor) -> Any:
        hooks = autograd.saved_tensor_hooks()
        assert hooks is not None
        (self._pack, unpack), self._held = hooks, None

        def prefetching(packed: tuple[Any, bool]) -> Tensor:
            tensor = unpack(packed[0])
            if packed[1]:  # attention's backward, the layer's peak, is over
                self._saved.prefetch()
            return tensor

        watch: Any = _Attention(self) if self._replay and autograd.DISPATCH_MODE else nullcontext()
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(self, partial(_uncompiled, prefetching)),
                watch,
                native_linear(),
            ):
                return forward(self, hidden)
        finally:
            del self._pack  # it holds the checkpoint, which holds this object

    def __call__(self, tensor: Tensor) -> Any:
        self._saves += 1
        try:
            return self._pack(tensor), self._saves == 1
        except Exception as stop:
            # The checkpoint stops by raising. Inside an autograd function that becomes a SystemError while torch
            # records its memory history.
            if self._held is None:
                raise
            self._held.append(stop.with_traceback(None))
            return tensor.detach(), False

    def no_attention(self) -> AbstractContextManager[Any]:
        return autograd.outside(_Attention)  # watching sends every op through Python

    def before_save(self) -> None:
        self._held = []

    def after_save(self) -> None:
        held, self._held = self._held, None
        if held:
            del held[1:]
            raise held.pop()

    def replayed(self) -> Sequence[Tensor] | None:
        kept = self._pending.popleft() if self._replay and self._results is not None else None
        return None if kept is None else [*map(self._take, kept.values)]

    def record(self, *results: Tensor) -> None:
        if self._replay and self._results is None:
            self._pending.append(_Result((*map(self._private, results),), self._saves))

    def once(self, function: Callable[[], Tensor], device: torch.device) -> Tensor:
        if not self._replay:
            return function()
        saved, apart, generator = self._saved, self._apart, _generator(device)
        if self._results is not None and (kept := self._pending.popleft()) is not None:
            generator.set_state(kept.random_state)
            return self._take(kept.values[0]).requires_grad_(kept.values[1])

        def pack(tensor: Tensor) -> Saved:
            apart.append(saved.put(tensor))
            return apart[-1]

        def unpack(item: Saved) -> Tensor:
            saved.fetch(apart)
            return saved.take(item)

        with torch.autograd.graph.saved_tensors_hooks(pack, partial(_uncompiled, unpack)), self.no_attention():
            result = function()
        if self._results is None:
            self._pending.append(_Result((self._private(result), result.requires_grad), None, generator.get_state()))
        return result

    def attend(self, operator: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        generator = _generator(args[0].device)
        if self._results is None:
            result = operator(*args, **kwargs)
            self._pending.append(_Result((*map(self._private, result),), None, generator.get_state()))
            return result
        if (kept := self._pending.popleft()) is None:
            return operator(*args, **kwargs)
        # Attention's dropout drew random numbers, and a dropout after it must draw the ones that it drew before.
        generator.set_state(kept.random_state)
        return tuple(self._take(value) if isinstance(value, Saved) else value for value in kept.values)

    def route(self, operator: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """A router's top-k. A recompute picks what the first run picked, even if a near tie has turned."""
        if (known := self.replayed()) is not None:
            return args[0].gather(args[2] if len(args) > 2 else kwargs.get("dim", -1), known[0]), known[0]
        result = operator(*args, **kwargs)
        self.record(result[1])
        return result

    def _kept(self, result: "_Result") -> "_Result | None":
        if result.saves == self._saves or result.changed():
            return None
        result.values = tuple(self._saved.put(value) if isinstance(value, Tensor) else value for value in result.values)
        return result


@autograd.never_compiled
def _uncompiled(unpack: Callable[[Any], Tensor], packed: object) -> Tensor:
    """Compiled autograd would trace a hook. To decorate the hook itself would make a cycle, which holds the layer."""
    return unpack(packed)


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class _Result:
    def __init__(self, values: tuple[Any, ...], saves: int | None, random_state: Tensor | None = None) -> None:
        self.values, self.saves, self.random_state = values, saves, random_state
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [autograd.version(value) for value in self.values if isinstance(value, Tensor)]

    def changed(self) -> bool:
        return self._current_versions() != self._versions


_Mode: Any = autograd.DISPATCH_MODE.value
_is_attention = cache(autograd.is_attention)


class _Attention(_Mode):
    """Torch's selective checkpointing counts every op, and raises under ZeRO-3 with autocast. This counts two."""

    supports_higher_order_operators = True

    def __init__(self, policy: Recompute) -> None:
        super().__init__()
        self._scope = policy

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_attention(operator):
            return self._scope.attend(operator, args, kwargs or {})
        if operator is torch.ops.aten.topk.default:
            return self._scope.route(operator, args, kwargs or {})
        return operator(*args, **(kwargs or {}))


def compiled_recompute(forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """The same level in the form that torch.compile traces."""
    return checkpoint(lambda *inner: forward(*inner, **kwargs), *args, use_reentrant=False, context_fn=_keep_attention)


def _keep_attention() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    return create_selective_checkpoint_contexts([operator.value for operator in autograd.SDPA_OPS if operator])


def recomputed_in_tiles(
    guard: Guard, function: Callable[[Tensor], Tensor], x: Tensor, tile_tokens: int | None
) -> Tensor:
    """`function(x)` for one that treats each token alone, with one checkpoint a tile, or one in all without a size."""

    def tile(rows: Tensor) -> Tensor:
        expect_recompute()
        with native_linear():
            return function(rows.clone() if guard.raw else rows)  # or a change to its memory would be made twice

    def checkpointed(rows: Tensor) -> Tensor:
        return checkpoint(as_in_first_run(guard, tile), rows, use_reentrant=False)

    rows = x.reshape(-1, x.shape[-1])
    if tile_tokens is None:
        return checkpointed(x)
    tiles = [*map(checkpointed, rows.split(tile_tokens))]
    return torch.cat(tiles).unflatten(0, x.shape[:-1])
