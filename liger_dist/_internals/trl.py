"""The forward that TRL's `add_fused_lm_head` puts on a model, and the loss of its `DistillationTrainer`."""

import inspect
from types import ModuleType
from typing import Any

from liger_dist._home import home

HOME, DISTILLATION = "trl.trainer.utils", "trl.trainer.distillation_trainer"
_SETTINGS = {"temperature", "cast_lm_head_to_fp32", "outputs", "original_forward"}


def settings_of(forward: Any) -> dict[str, Any] | None:
    """What it was made with. None for any other function, or if this release keeps those in another way."""
    if not inspect.ismethod(forward) or home(forward) != HOME:
        return None
    found = dict(inspect.getclosurevars(forward).nonlocals)
    return found if found.keys() >= _SETTINGS and "fused_lm_head" in forward.__code__.co_varnames else None


def divergence_parts(module: ModuleType) -> tuple[type, Any, Any] | None:
    """The trainer, its method that gives hidden states, and their loss. None if this release has other ones."""
    trainer, loss = getattr(module, "DistillationTrainer", None), getattr(module, "_chunked_divergence_loss", None)
    states = getattr(trainer, "_get_last_hidden_state", None)
    if trainer is None or states is None or loss is None:
        return None
    arguments = ["self", "unwrapped_model", "input_ids", "attention_mask", "logits_to_keep", "image_inputs"]
    read = {"completion_mask", "beta", "num_items_in_batch", "temperature"}
    is_known = [*inspect.signature(states).parameters] == arguments and read <= {*inspect.signature(loss).parameters}
    return (trainer, states, loss) if is_known else None
