"""Choose the fastest level for each layer within a budget."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from liger_dist.planner.estimate import Estimate

# Never `keep`: it is within 3% of `lean` where the device is the limit, and has more calls for the host to make.
CHOICES = ("lean", "mlp", "layer", "offload")
_LONGEST = 2**26


def usable(available: int) -> int:
    """What tensors may take of a device's free bytes. The rest is for gaps in the allocator, NCCL and cuBLAS."""
    return max(int(0.92 * available) - 2**30, available // 2)


def fastest(calls: Sequence[Estimate], allowed: Sequence[str], budget: int) -> list[str] | None:
    """Levels for the layers of `calls`, which run one after another before one backward. None if none fit.

    What a layer needs in backward depends on the layers before it only through the sum that they keep. So it is enough
    to carry forward the choices that no other beats in both that sum and time, and the result is exact.
    """
    if any(max(call.at_end().total, call.at_step().total) > budget for call in calls):
        return None
    if _fits(calls, allowed[0], budget):
        return [allowed[0]] * sum(len(call.layers) for call in calls)
    kept, time, steps = np.zeros(1, np.int64), np.zeros(1, np.int64), []
    for call in calls:
        for position in range(len(call.layers)):
            levels = _open_to(call, position, allowed)
            keeps, needs, takes = np.array([_option(call, position, level) for level in levels], np.int64).T
            before, chosen = np.nonzero(kept[:, None] + needs <= budget)
            if not len(before):
                return None
            kept, time = kept[before] + keeps[chosen], time[before] + takes[chosen]
            # Among equals the more expensive levels go first, where they relieve every later moment.
            order = np.lexsort((chosen, kept, time))
            least = np.minimum.accumulate(kept[order])
            best = order[np.concatenate(([True], least[1:] < least[:-1]))]
            kept, time = kept[best], time[best]
            steps.append((levels, before[best], chosen[best]))
    plan, index = [], 0
    for levels, before, chosen in reversed(steps):
        plan.append(levels[chosen[index]])
        index = before[index]
    return plan[::-1]


def least_budget(calls: Sequence[Estimate], allowed: Sequence[str]) -> int:
    """The smallest budget for which `fastest` finds levels."""
    # From the last layer back: the least that it and those after it need, beside what the earlier ones keep.
    need = 0
    for call in reversed(calls):
        for position in reversed(range(len(call.layers))):
            options = [_option(call, position, level) for level in _open_to(call, position, allowed)]
            need = min(max(own, keeps + need) for keeps, own, _ in options)
    return max(need, *(max(call.at_end().total, call.at_step().total) for call in calls))


def longest(fits: Callable[[int], bool]) -> int:
    """The greatest length that `fits`, or 0."""
    return bisect_left(range(1, _LONGEST + 1), True, key=lambda length: not fits(length))


def size(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"


def summary(levels: Sequence[str]) -> str:
    """Such as `4 x mlp, 12 x lean`, from the first layer on."""
    return ", ".join(f"{len(list(run))} x {level}" for level, run in groupby(levels))


def _open_to(call: Estimate, position: int, allowed: Sequence[str]) -> Sequence[str]:
    recomputable = call.layers[position].recomputable
    return [level for level in allowed if recomputable or level not in ("layer", "offload")] or ["mlp"]


def _option(call: Estimate, position: int, level: str) -> tuple[int, int, int]:
    """What a layer keeps, what the device must hold for it beside what earlier layers keep, and its time."""
    cost, need = call.cost(position, level), call.in_layer(position, level).total
    if position < len(call.layers) - 1:
        return cost.kept, need, cost.time
    return cost.kept + call.left_for_backward(), max(need, call.at_loss(level).total), cost.time


def _fits(calls: Sequence[Estimate], level: str, budget: int) -> bool:
    kept = 0
    for call in calls:
        for position in range(len(call.layers)):
            keeps, need, _ = _option(call, position, level)
            if kept + need > budget or level not in _open_to(call, position, [level]):
                return False
            kept += keeps
    return True
