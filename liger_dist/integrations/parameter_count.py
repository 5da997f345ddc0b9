"""Trainer counts the parameters in every step, for `total_flos`. With LoRA that walk is 4% of the host's time."""

import weakref
from collections.abc import Callable
from operator import call
from typing import Any

from torch import Tensor, nn

from liger_dist._internals.modules import child_ids, weights_in

_counts = weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], list[object], int]]()


def remembered_count(model: Any, count_anew: Callable[..., int], **options: bool) -> int:
    """`count_anew(**options)`, which is called again only once the modules or the sizes of its weights have changed."""
    modules, outline, count = _counts.get(model, ([], [], 0))
    if not modules or outline != _outline(modules, options):
        modules, count = [*map(weakref.ref, model.modules())], count_anew(**options)
        _counts[model] = modules, _outline(modules, options), count
    return count


def _outline(modules: list[Any], options: dict[str, bool]) -> list[object]:
    states = [*map(vars, (it for it in map(call, modules) if it is not None))]
    return [options, len(states), *child_ids(states), *map(Tensor.numel, weights_in(states))]
