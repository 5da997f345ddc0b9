"""torch's profiler, which shows what a model does without changing which code runs."""

import os

from torch.autograd.profiler import profile


def quiet_profile(*, record_shapes: bool = False, profile_memory: bool = False) -> profile:
    """A profile that does not announce each start and stop."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    return profile(record_shapes=record_shapes, profile_memory=profile_memory)
