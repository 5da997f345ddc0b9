"""The forward that TRL's `add_fused_lm_head` puts on a model."""

import inspect
from typing import Any

from liger_dist._home import home

HOME = "trl.trainer.utils"
_SETTINGS = {"temperature", "cast_lm_head_to_fp32", "outputs", "original_forward"}


def settings_of(forward: Any) -> dict[str, Any] | None:
    """What it was made with. None for any other function, or if this release keeps those in another way."""
    if not inspect.ismethod(forward) or home(forward) != HOME:
        return None
    found = dict(inspect.getclosurevars(forward).nonlocals)
    return found if found.keys() >= _SETTINGS and "fused_lm_head" in forward.__code__.co_varnames else None
