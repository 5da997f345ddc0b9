"""The checkpoints, ours or anybody's, that have run a fused form and will run it again in backward."""

import weakref
from collections.abc import Callable
from typing import Any

from liger_dist._internals.autograd import CheckpointFrame, checkpoint_frame, wrap_recompute

_frames, _decorated = weakref.WeakSet[CheckpointFrame](), weakref.WeakSet[CheckpointFrame]()


def expect_recompute() -> None:
    """Take note of the checkpoint whose first run this is, if there is one."""
    if (frame := checkpoint_frame()) is not None:
        _frames.add(frame)


def around_this_recompute(decorator: Callable[..., Any]) -> None:
    """Decorate the recompute of the checkpoint whose first run this is, if any. Only the first decorator counts."""
    if (frame := checkpoint_frame()) is not None and frame not in _decorated:
        _decorated.add(frame)
        wrap_recompute(frame, decorator)


def around_recomputes(decorator: Callable[..., Any]) -> None:
    """Decorate all recomputes that are due. Each must save the same tensors as its first run, even after `remove`."""
    for frame in list(_frames):
        wrap_recompute(frame, decorator)
