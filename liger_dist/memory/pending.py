"""The checkpoints, ours or anybody's, that have run a fused form and will run it again in backward."""

import weakref
from collections.abc import Callable
from typing import Any

from liger_dist._internals.autograd import checkpoint_frame, wrap_recompute

_frames, _decorated = weakref.WeakSet[Any](), weakref.WeakSet[Any]()


def expect_recompute() -> None:
    """Take note of the checkpoint whose first run this is, if there is one."""
    if (frame := checkpoint_frame()) is not None:
        _frames.add(frame)


def around_this_recompute(decorator: Callable[..., Any]) -> None:
    """Of the checkpoint whose first run this is, if there is one. Only the first decorator counts."""
    if (frame := checkpoint_frame()) is not None and frame not in _decorated:
        _decorated.add(frame)
        wrap_recompute(frame, decorator)


def around_recomputes(decorator: Callable[..., Any]) -> None:
    """A recompute must save the very tensors that the first run saved, whatever becomes of the model meanwhile."""
    for frame in list(_frames):
        wrap_recompute(frame, decorator)
