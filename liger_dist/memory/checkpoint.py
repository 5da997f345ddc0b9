"""The `layer` and `offload` levels: one checkpoint round a layer, whose recompute replays the expensive results."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from liger_dist._internals import autograd
from liger_dist._internals.autograd import Operator
from liger_dist._types import Args, Kwargs
from liger_dist.memory.lean import Lean
from liger_dist.memory.offload import Offloader, Saved, SavedTensors
from liger_dist.memory.pending import expect_recompute
from liger_dist.memory.policy import CheckpointPolicy, LayerForward
from liger_dist.ops._linear import native_linear
from liger_dist.state.guard import Guard
from liger_dist.state.saved import as_in_first_run


class Recompute(CheckpointPolicy):
    """The policy that keeps the layer's input, and recomputes the rest.

    With `replay` it also keeps attention's outputs, and the MLP's if something after that saves a tensor.
    `within_documents` says that attention is our own op, which a layer of blocks can repeat with no checkpoint.
    """

    stops_early = True

    def __init__(
        self, tile_tokens: int, offloader: Offloader | None = None, replay: bool = True, within_documents: bool = False
    ) -> None:
        super().__init__("layer", tile_tokens)
        self._saved, self._replay = SavedTensors(offloader), replay
        self.offloads = offloader is not None
        self._blocks_suffice = offloader is None and (replay or within_documents)
        self._results: list[_Result | None] | None = None  # one for each expensive call of the first run, in order
        self._pending: deque[Any] = deque()  # the results that this run has made, or has yet to replay
        self._saves, self._saved_by_once = 0, list[Saved]()
        self._stops: list[Exception] | None = None  # the early stops since `before_save`, for `after_save`

    def run(self, forward: LayerForward, hidden: Tensor, only_blocks: bool) -> Any:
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
                self._saved.release(self._saved_by_once)

        kept = self._saved.put(self._protected(hidden))
        repeatable = once_or_again if self.guard is None else as_in_first_run(self.guard, once_or_again)
        # The input is saved above. The argument only tells the checkpoint whose random state to restore.
        output = checkpoint(repeatable, hidden.new_empty(0), use_reentrant=False)
        self._results = [self._kept(result) for result in self._pending]
        self._pending.clear()
        self._saved.close()
        return output

    def _protected(self, value: Any) -> Any:
        """Return a copy if the layer's code might change this tensor unseen, in its first run or in the recompute."""
        return value if self.trusts_versions or not isinstance(value, Tensor) else value.detach().clone()

    def _take(self, item: Saved) -> Tensor:
        return self._protected(self._saved.take(item))

    def _under_hooks(self, forward: LayerForward, hidden: Tensor) -> Any:
        hooks = autograd.saved_tensor_hooks()
        assert hooks is not None
        (self._pack, unpack), self._stops = hooks, None

        def prefetching(packed: tuple[object, bool]) -> Tensor:
            tensor = unpack(packed[0])
            if packed[1]:  # attention's backward, the layer's peak, is over
                self._saved.prefetch()
            return tensor

        watch: Any = _ReplayMode(self) if self._replay and autograd.DISPATCH_MODE else nullcontext()
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(self, partial(_uncompiled, prefetching)),
                watch,
                native_linear(),
            ):
                return forward(self, hidden)
        finally:
            del self._pack  # it holds the checkpoint, which holds this object

    def __call__(self, tensor: Tensor) -> tuple[object, bool]:
        """The pack hook. It marks the first tensor that is saved, which backward unpacks last."""
        self._saves += 1
        try:
            return self._pack(tensor), self._saves == 1
        except Exception as stop:
            # The checkpoint stops by raising. Inside an autograd function that becomes a SystemError while torch
            # records its memory history.
            if self._stops is None:
                raise
            self._stops.append(stop.with_traceback(None))
            return tensor.detach(), False

    def no_attention(self) -> AbstractContextManager[object]:
        return autograd.outside(_ReplayMode)  # watching sends every op through Python

    def before_save(self) -> None:
        self._stops = []

    def after_save(self) -> None:
        stops, self._stops = self._stops, None
        if stops:
            del stops[1:]
            raise stops.pop()

    def replayed(self) -> Sequence[Tensor] | None:
        kept = self._pending.popleft() if self._replay and self._results is not None else None
        return None if kept is None else [*map(self._take, kept.values)]

    def record(self, *results: Tensor) -> None:
        if self._replay and self._results is None:
            self._pending.append(_Result((*map(self._protected, results),), self._saves))

    def once(self, function: Callable[[], Tensor], device: torch.device) -> Tensor:
        if not self._replay:
            return function()
        saved, apart, generator = self._saved, self._saved_by_once, _generator(device)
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
            self._pending.append(_Result((self._protected(result), result.requires_grad), None, generator.get_state()))
        return result

    def attend(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Run an attention op, or replay its results."""
        generator = _generator(args[0].device)
        if self._results is None:
            result = operator(*args, **kwargs)
            self._pending.append(_Result((*map(self._protected, result),), None, generator.get_state()))
            return result
        if (kept := self._pending.popleft()) is None:
            return operator(*args, **kwargs)
        # Attention's dropout drew random numbers, and a dropout after it must draw the ones that it drew before.
        generator.set_state(kept.random_state)
        return tuple(self._take(value) if isinstance(value, Saved) else value for value in kept.values)

    def route(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Run a router's top-k. A recompute picks what the first run picked, even if a near tie has turned."""
        if (known := self.replayed()) is not None:
            return args[0].gather(args[2] if len(args) > 2 else kwargs.get("dim", -1), known[0]), known[0]
        result = operator(*args, **kwargs)
        self.record(result[1])
        return result

    def _kept(self, result: "_Result") -> "_Result | None":
        """Return the result to replay. None if the recompute stops before it is needed, or if it has been changed."""
        if result.saves == self._saves or result.changed():
            return None
        result.values = tuple(self._saved.put(value) if isinstance(value, Tensor) else value for value in result.values)
        return result


@autograd.never_compiled
def _uncompiled(unpack: Callable[[Any], Tensor], packed: object) -> Tensor:
    """Keep compiled autograd from tracing a hook. To decorate the hook itself would hold the layer in a cycle."""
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


class _ReplayMode(_Mode):
    """Hands attention and top-k to the policy.

    Torch's selective checkpointing cannot serve: it counts every op, and raises under ZeRO-3 with autocast.
    """

    supports_higher_order_operators = True

    def __init__(self, policy: Recompute) -> None:
        super().__init__()
        self._policy = policy

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if _is_attention(operator):
            return self._policy.attend(operator, args, kwargs or {})
        if operator is torch.ops.aten.topk.default:
            return self._policy.route(operator, args, kwargs or {})
        return operator(*args, **(kwargs or {}))


def compiled_recompute(forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Run a layer at the `layer` level, in a form that torch.compile traces."""
    return checkpoint(lambda *inner: forward(*inner, **kwargs), *args, use_reentrant=False, context_fn=_keep_attention)


def _keep_attention() -> tuple[AbstractContextManager[object], AbstractContextManager[object]]:
    return create_selective_checkpoint_contexts([operator.value for operator in autograd.SDPA_OPS if operator])


def recomputed_in_tiles(
    guard: Guard, function: Callable[[Tensor], Tensor], x: Tensor, tile_tokens: int | None
) -> Tensor:
    """Return `function(x)`, with a checkpoint for each tile of tokens.

    `function` must treat each token alone. Without `tile_tokens` there is one checkpoint for all.
    """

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
