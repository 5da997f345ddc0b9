"""A layer's blocks from its last call. To check every module anew is a sixth of the host's time for a layer."""

from contextlib import nullcontext
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import MOVE, Snapshot, descendants
from liger_dist._internals.transformers import kernel_functions
from liger_dist.engines.zero3 import children_muted
from liger_dist.modules.halves import Blocks, blocks_of, check_tensors
from liger_dist.ops._linear import linear_is_plain
from liger_dist.patches.fused import FusedModule
from liger_dist.patches.patch import Patch, patches
from liger_dist.probe.layer import SublayerForm
from liger_dist.report import Declined

# Once a layer has changed twice running, so many checks go by before the next snapshot, which costs several of them.
_REST = 32
_IS_AS_PROBED = methodcaller("is_as_probed")


class _Entry(NamedTuple):
    form: SublayerForm  # whose identity is in the key
    blocks: Blocks
    snapshot: Snapshot
    guards: list[FusedModule]  # they also watch what is not in the modules: the config, and the classes' code


class KnownBlocks(Patch):
    """It stands in for what `.to()` calls, to let go of weights that this replaces."""

    slot = MOVE.uses

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.entries: dict[tuple[Any, ...], _Entry] = {}
        self._changed, self._rest = False, 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"entries": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.entries.clear()
        return getattr(type(self.module), self.slot)(self.module, *args, **kwargs)

    def checked(self, form: SublayerForm, x: Tensor, autocast: torch.dtype | None, is_unit: bool) -> Blocks | Declined:
        """The blocks for one call with this input, or the reason why there are none."""
        key = id(form), x.dtype, x.device, x.shape[-1], autocast, self.fusion.named_kernels
        if (entry := self.entries.get(key)) is not None:
            if entry.snapshot.holds() and all(map(_IS_AS_PROBED, entry.guards)) and linear_is_plain():
                self._changed = False
                return entry.blocks.unshared()
            self.entries.clear()
            self._changed, self._rest = True, _REST * self._changed
        with children_muted(self.module) if is_unit else nullcontext():
            blocks = blocks_of(form, autocast or x.dtype)
        if isinstance(blocks, Declined):
            return blocks
        try:
            check_tensors(form, blocks, x, autocast is not None)
        except Declined as reason:
            return reason.with_traceback(None)
        self._rest -= 1
        if MOVE and not self.removed and self._rest < 0 and _lasting(blocks):
            roots = [call.module for call in form.calls]
            roots += [it for root in roots for module in descendants(root) for it in kernel_functions(module)]
            snapshot = Snapshot(roots)
            guards = [
                patch for module in snapshot.modules for patch in patches(module) if isinstance(patch, FusedModule)
            ]
            self.entries[key] = _Entry(form, blocks, snapshot, guards)
        return blocks.unshared()


def _lasting(blocks: Blocks) -> bool:
    """Not with the views that FSDP1 makes in each call, or with 4-bit weights, whose state no snapshot sees."""
    tensors = *blocks.half.parameters(), *(blocks.heads.parameters() if blocks.heads else ())
    plain = all(tensor is None or type(tensor) is nn.Parameter for tensor in tensors)
    return plain and all(it.lasting for it in blocks.projections())
