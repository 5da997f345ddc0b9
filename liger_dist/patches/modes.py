"""Decide whether anything may run fused, given the transforms and modes of torch's that are active."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from liger_dist._home import is_library
from liger_dist._internals import modes
from liger_dist._internals.autograd import TRANSFORMED
from liger_dist._shadow import shadowed
from liger_dist._types import Args
from liger_dist.memory.pending import around_this_recompute
from liger_dist.probe.samples import isolated, sample
from liger_dist.report import Declined
from liger_dist.state.guard import Guard
from liger_dist.state.saved import leaving_no_trace

_OUTSIDE = "call the model outside it"
_only_looks = weakref.WeakKeyDictionary[object, bool]()


class _Thread(threading.local):
    repeated: Declined | None = None  # in a recompute: why its first run was not fused


_thread = _Thread()


def mode_obstacle() -> Declined | None:
    """Return the reason why nothing may run fused now, or None. A mode expects to see stock's ops."""
    if TRANSFORMED.value() or modes.jit_tracing() or modes.dual_level() >= 0:
        return Declined("`torch.func`, `torch.jit.trace` or forward-mode AD is at work", _OUTSIDE)
    if not (modes.FUNCTION_MODES.value() or modes.DISPATCH_MODES.value()):
        return _thread.repeated
    for mode in (*modes.function_modes(), *filter(_changes_results, modes.dispatch_modes())):
        obstacle = Declined(f"the mode {type(mode).__name__} is at work", _OUTSIDE)
        around_this_recompute(shadowed(_thread, "repeated", obstacle))  # which may run after the mode has ended
        return obstacle
    return _thread.repeated


def _changes_results(mode: object) -> bool:
    """Whether a dispatch mode may change results. A user's mode is tried on a few ops, since it may only count."""
    if is_library(type(mode).__module__):
        return modes.traces(mode)
    if mode not in _only_looks:
        _only_looks[mode] = isolated(_gives_plain_results, mode)
    return not _only_looks[mode]


def _gives_plain_results(mode: Any) -> bool:
    def is_plain(operator: Callable[..., Tensor], *args: object) -> bool:
        return torch.equal(operator(*args), mode.__torch_dispatch__(operator, (), args, {}))

    if (guard := Guard((), mode, type(mode).__torch_dispatch__)).opaque:  # such as a file that it logs to
        return True
    aten, (x, y) = torch.ops.aten, (sample((16, 16), seed).detach() for seed in range(2))
    calls: list[Args]
    calls = [(aten.mm.default, x, y), (aten.addmm.default, x, x, y), (aten.bmm.default, x[None], y[None])]
    calls += [(aten.add.Tensor, x, y), (aten.mul.Tensor, x, y), (aten.rsqrt.default, x.abs()), (aten.silu.default, x)]
    calls += [(aten.gelu.default, x), *((getattr(aten, it).default, x, 1, False) for it in modes.SOFTMAX_OPS)]
    with leaving_no_trace(guard):
        try:
            return all(is_plain(*call) for call in calls)
        except Exception:  # the mode is anybody's code
            return False
