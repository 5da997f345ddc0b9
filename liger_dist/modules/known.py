"""A layer's blocks from its last call. To check every module anew is a sixth of the host's time for a layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import MOVE, Snapshot
from liger_dist.blocks.projection import Dense
from liger_dist.modules.guard import Guarded
from liger_dist.modules.halves import Blocks, blocks_of, check_tensors
from liger_dist.modules.swap import Swap, swaps
from liger_dist.ops._linear import linear_is_plain
from liger_dist.recognition.layer import HalfForm
from liger_dist.recognition.trace import Declined


class _Entry(NamedTuple):
    form: HalfForm
    blocks: Blocks
    snapshot: Snapshot
    guards: list[Guarded]  # they also watch what is not in the modules: the config, and the classes' code

    def holds(self) -> bool:
        return self.snapshot.holds() and linear_is_plain() and not any(guard.obstacle() for guard in self.guards)


class KnownBlocks(Swap):
    """It stands in for what `.to()` calls, to let go of weights that this replaces."""

    slot = MOVE.uses

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.entries: dict[tuple[Any, ...], _Entry] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"entries": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.entries.clear()
        return getattr(type(self.module), self.slot)(self.module, *args, **kwargs)

    def checked(self, form: HalfForm, x: Tensor, autocast: torch.dtype | None) -> Blocks | Declined:
        """The blocks that take this input, or the reason why there are none."""
        key = id(form), x.dtype, x.device, x.shape[-1], autocast
        if (entry := self.entries.get(key)) is not None:
            if entry.holds():
                return entry.blocks
            self.entries.clear()
        if isinstance(blocks := blocks_of(form, autocast or x.dtype), Declined):
            return blocks
        try:
            check_tensors(form, blocks, x, autocast is not None)
        except Declined as reason:
            return reason.with_traceback(None)
        if MOVE and not self.removed and _lasting(blocks):
            snapshot = Snapshot([call.module for call in form.calls])
            guards = [swap for module in snapshot.modules for swap in swaps(module) if isinstance(swap, Guarded)]
            self.entries[key] = _Entry(form, blocks, snapshot, guards)
        return blocks


def _lasting(blocks: Blocks) -> bool:
    """Not with the views that FSDP1 makes in each call, or with adapters, whose snapshot costs what the checks do."""
    tensors = *blocks.half.parameters(), *(blocks.heads.parameters() if blocks.heads else ())
    dense = all(type(it) is Dense for it in blocks.projections())
    return dense and all(tensor is None or type(tensor) is nn.Parameter for tensor in tensors)
