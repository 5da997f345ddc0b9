"""What trainers put round a model and the libraries' functions in every job, and which changes no result."""

from collections.abc import Iterator
from contextlib import contextmanager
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


def has_peft_status(model: nn.Module) -> bool:
    """Whether it is a PEFT model whose `get_model_status` is PEFT's own."""
    return home(getattr(model, "get_model_status", None)) == "peft.peft_model"


def is_adapter_layer(module: nn.Module) -> bool:
    """A model of transformers' has a method of the same name."""
    return isinstance(getattr(type(module), "disable_adapters", None), property)


@contextmanager
def without_piling_hooks(model: nn.Module) -> Iterator[None]:
    """Round a step. transformers hooks the embeddings anew whenever TRL turns checkpointing back on.

    Each of those hooks does the same, and the model can remove only its last. So only the first and the last stay.
    """
    before = vars(model).get("_require_grads_hooks") or ()
    yield
    if (after := vars(model).get("_require_grads_hooks")) and after is not before:
        for handle in before:
            table = handle.hooks_dict_ref() or {}
            code = getattr(table.get(handle.id), "__code__", None)
            if code and sum(getattr(hook, "__code__", None) is code for hook in table.values()) > 2:
                handle.remove()
