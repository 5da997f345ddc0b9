"""The rule of `strict`: an option that is switched on and cannot be carried out is an error.

It holds in `apply` and in training calls. The code that gives up on an option tells `Fusion.fail`.
"""

import sys
from collections.abc import Iterable
from typing import NamedTuple

import torch.distributed as dist

from liger_dist.config import Config
from liger_dist.report import explain

_NEEDS = {"unpad": ("attention", "loss"), "experts": ("mlp",)}  # an option is off if one that it needs is
_TO_TURN_OFF = {"activations": 'set "activations": "lean"', "mlp_tile_tokens": 'raise "mlp_tile_tokens"'}


class StrictError(ValueError, RuntimeError):
    """It is both, since the same cause may show in `apply`, as a bad argument, or only when the model runs."""


class Failure(NamedTuple):
    option: str
    what: str
    reason: str
    remedy: str = ""

    def __str__(self) -> str:
        turn_off = _TO_TURN_OFF.get(self.option, f'set "{self.option}": false')
        return f"{explain(self.what, self.reason, self.remedy)} To run without it, {turn_off}."


def is_enforced(config: Config, option: str) -> bool:
    """Whether it is an error that `option` cannot be carried out."""
    if not (config.strict and config.enabled):
        return False
    if option == "activations":  # "lean" only makes the fused parts keep less, and those count by their own options
        return config.activations not in ("keep", "lean")
    return all(getattr(config, key) for key in (option, *_NEEDS.get(option, ())))


def refusal(failures: Iterable[Failure]) -> StrictError:
    """Return the error to raise. With several ranks, also print it.

    The other ranks may not have met the cause, and wait in a collective. A script that handles the error with a
    collective of its own would then hang with no message.
    """
    lines = dict.fromkeys(map(str, failures))
    message = "\n  ".join(('"strict" is set, and an option that is on cannot be carried out:', *lines))
    if dist.is_initialized() and dist.get_world_size() > 1:
        print(f"liger-dist: on rank {dist.get_rank()}, {message}", file=sys.stderr, flush=True)
    return StrictError(message)
