"""Ranks must agree on what they recompute wherever a layer holds a collective, since a recompute repeats it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from liger_dist._internals.autograd import DISPATCH_MODE, needs_order
from liger_dist._internals.parallel import groups_of
from liger_dist.engines.live import group_inside
from liger_dist.planner.choice import CHOICES

_Mode: Any = DISPATCH_MODE.value


class Agreement:
    """For one stack of layers. Its groups are learnt by watching the first call of each kind of layer."""

    def __init__(self, stack: Sequence[nn.Module]) -> None:
        self.groups = list(dict.fromkeys(filter(None, map(group_inside, stack))))
        kinds = {tuple(map(type, layer.modules())): place for place, layer in reversed(list(enumerate(stack)))}
        self.unwatched = set(kinds.values()) if needs_order() and DISPATCH_MODE else set()
        self._count = len(stack)

    def agreed(self, levels: Sequence[str] | None, device: torch.device) -> tuple[str, ...] | None:
        """For each layer the highest level that any rank needs. None on all ranks if one has found none."""
        if not self.groups:
            return None if levels is None else tuple(levels)
        own = [len(CHOICES)] * self._count if levels is None else list(map(CHOICES.index, levels))
        highest = torch.tensor(own, device=device)
        for group in self.groups:
            dist.all_reduce(highest, dist.ReduceOp.MAX, group)
        found = highest.tolist()
        return None if len(CHOICES) in found else tuple(CHOICES[index] for index in found)

    @contextmanager
    def watching(self, position: int) -> Iterator[None]:
        with _Collectives(self.groups):
            yield
        self.unwatched.discard(position)


class _Collectives(_Mode):
    supports_higher_order_operators = True

    def __init__(self, groups: list[Any]) -> None:
        super().__init__()
        self._groups = groups

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__module__.startswith("torch.distributed.") for kind in types):
            return NotImplemented  # a DTensor's own dispatch comes first, and its collectives then come here
        for group in groups_of(operator, args):
            if group.size() > 1 and all(group.group_name != known.group_name for known in self._groups):
                self._groups.append(group)
        return operator(*args, **(kwargs or {}))
