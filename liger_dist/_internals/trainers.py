"""What ms-swift and LLaMA-Factory put round the libraries' functions in every job, and which changes no result."""

from typing import Any

from torch import nn

from liger_dist._home import home

_CHECKPOINT_WRAPPERS = ("swift.trainers.mixin", "llamafactory.model.model_utils.checkpointing")


def bare_checkpoint(function: Any) -> Any:
    """Without the wrapper with which the one sets `use_reentrant`, and the other passes over frozen layers."""
    return getattr(function, "__wrapped__", function) if home(function) in _CHECKPOINT_WRAPPERS else function


def bare_forward(module: nn.Module, forward: Any) -> Any:
    """Without the wrapper that moves an adapter's input to its weight's device, where PEFT has put both anyway."""
    moves = home(forward) == "swift.tuners.peft" and forward.__name__ == "keep_device_forward"
    return vars(module).get("forward_origin", forward) if moves else forward
