"""The `lean` level: where autograd would save a norm's output or a gated product, it gets a recipe for it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from liger_dist._internals.autograd import base, never_compiled, version
from liger_dist.memory.policy import CheckpointPolicy, LayerForward

# A tensor and its version; or else a `_Recipe`, and the dtype, shape, strides and offset of the view that was saved.
_Packed = tuple[Any, ...]


class Lean(CheckpointPolicy):
    """The policy of the levels up to `mlp`. It also serves `layer` where no module runs its own code.

    Attention then gets recipes for q, k and v. An `owner` lives for as long as the layer's saved tensors do, which is
    how `fit` knows that a backward is due.
    """

    def __init__(self, level: str, tile_tokens: int, owner: object = None, rebuilds_all: bool = False) -> None:
        super().__init__(level, tile_tokens)
        self.rebuilds, self.rebuilds_all, self._owner = level == "layer", rebuilds_all, owner
        # By address. Holding each output until the layer ends keeps its address from being given out again.
        self._recipes: dict[int, tuple[Tensor, int, _Recipe]] = {}

    def run(self, forward: LayerForward, hidden: Tensor, only_blocks: bool) -> Any:
        if only_blocks and self._owner is None:  # hooks would send each saved tensor through Python for nothing
            return forward(self, hidden)
        try:
            with saved_tensors_hooks(self, _unpack_hook):
                return forward(self, hidden)
        finally:
            self._recipes.clear()

    def rebuildable(self, output: Tensor, rebuild: Callable[..., Tensor], *inputs: Tensor | None) -> None:
        if (
            self.level != "keep"
            and self.trusts_versions
            and output.numel()
            and output.is_contiguous()
            and output.storage_offset() == 0
        ):
            pack = self if self.rebuilds_all else _kept  # attention's own inputs have recipes
            packed = [None if tensor is None else pack(tensor) for tensor in inputs]
            self._recipes[output.data_ptr()] = output, version(output), _Recipe(rebuild, packed)

    def __call__(self, tensor: Tensor) -> Any:
        if type(tensor) is Tensor and self._recipes and tensor.layout == torch.strided and not tensor.is_nested:
            found = self._recipes.get(tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size())
            if found is not None and found[0].dtype != tensor.dtype:
                found = None
            found = found or self._source_of_cast(tensor)
            if found is not None and version(found[0]) == found[1] and found[2].intact():
                found[2].users += 1
                self.reach("lean")
                return found[2], tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return _kept(tensor)

    def _source_of_cast(self, tensor: Tensor) -> "tuple[Tensor, int, _Recipe] | None":
        """Find the recipe for the source of a cast. A Linear saves a cast of its input under autocast and in LoRA."""
        copy = base(tensor)
        node = copy.grad_fn
        if node is None or type(node).__name__ != "ToCopyBackward0" or version(copy) or not copy.is_contiguous():
            return None
        source = node.next_functions[0][0]
        for found in self._recipes.values():
            output = found[0]
            if output.grad_fn is source and output.shape == copy.shape and output.device == copy.device:
                return found if copy.dtype == tensor.dtype else None
        return None


class _Recipe:
    """Rebuilds a tensor once for all who saved it, and lets it go after the last of them."""

    def __init__(self, rebuild: Callable[..., Tensor], packed: Sequence[_Packed | None]) -> None:
        self._rebuild, self._inputs = rebuild, packed
        self.users = self._served = 0
        self._built: Tensor | None = None

    def intact(self) -> bool:
        return all(kept is None or len(kept) > 2 or version(kept[0]) == kept[1] for kept in self._inputs)

    def get(self) -> Tensor:
        built = self._built
        if built is None:
            with torch.no_grad():
                built = self._rebuild(*(None if kept is None else _unpack(kept) for kept in self._inputs)).contiguous()
        self._served += 1
        self._built = built if self._served % self.users else None
        return built


def _kept(tensor: Tensor) -> tuple[Tensor, int]:
    # A Parameter is kept as itself, so that ZeRO-3 can empty and refill it. An output would keep its own node alive.
    return tensor if tensor.is_leaf else tensor.detach(), version(tensor)


def _unpack_hook(packed: _Packed) -> Tensor:
    """Keep compiled autograd from tracing `_unpack`. To do so always would cost microseconds for each tensor."""
    return (_unpack_uncompiled if torch.compiler.is_compiling() else _unpack)(packed)


def _unpack(packed: _Packed) -> Tensor:
    if len(packed) > 2:
        recipe, dtype, *geometry = packed
        return recipe.get().to(dtype).as_strided(*geometry)
    tensor, before = packed
    if version(tensor) != before:  # autograd makes this check only where no hooks are installed
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} that is needed for gradient computation has been modified by an "
            "inplace operation; clone it before changing it"
        )
    return tensor


_unpack_uncompiled = never_compiled(_unpack)
