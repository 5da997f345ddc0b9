"""`liger_dist.distill`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._types import Kwargs
from liger_dist.config import Config
from liger_dist.engines.zero3 import is_sharding_unit
from liger_dist.head.through import next_tokens, through_head
from liger_dist.ops._dispatch import plain_numbers
from liger_dist.ops._distillation import distillation
from liger_dist.ops._distillation_rows import Settings
from liger_dist.ops._head import Head
from liger_dist.ops._tokens import Labels

# Vocabularies are padded to a multiple of at most a few thousand.
_MOST_PADDING = 4096


@plain_numbers
def distill(
    student: nn.Module,
    teacher: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    num_items_in_batch: Tensor | int | None = None,
    **model_kwargs: Any,
) -> Tensor:
    """`ops.linear_distillation` through two models or engines, either of which may be sharded, with no logits.

    input_ids, labels: (batch, length), unshifted, as for the model's own loss. The result is the mean over the labels
    that are not -100, or their sum divided by `num_items_in_batch`. Both models get `model_kwargs`, and each one's own
    scale and softcap apply. The teacher runs first, under `no_grad` and in the mode that it is in: it gets no gradient.
    """
    settings = Settings(beta, temperature, hard_weight)
    _check_vocabularies(student, teacher)
    shifted = next_tokens(input_ids, labels)
    targets, needed = Labels(shifted, -100, early=True), shifted != -100
    inputs = {"use_cache": False, **model_kwargs, "input_ids": input_ids}
    # Emptied by the one call that uses it: the models' hooks may keep these closures alive until backward.
    waiting = [_teacher_side(teacher, inputs, needed)]

    def loss(side: Head | Tensor, transform: Kwargs, scratch_mib: float) -> Tensor:
        (theirs, their_transform), side = waiting.pop(), side.joined() if isinstance(side, Head) else side
        for name, each in (("student", side), ("teacher", theirs)):
            if isinstance(each, Head) and each.shard is not None:
                raise ValueError(f"the {name}'s head is split among ranks; leave it out of the tensor-parallel plan")
            if (positions := _rows(each).shape[:-1]) != labels.shape:
                raise ValueError(
                    f"the {name} gives logits at {tuple(positions)} positions for {tuple(labels.shape)} labels"
                )
        both = replace(settings, **transform, **{f"teacher_{key}": value for key, value in their_transform.items()})
        return distillation(side, _moved(theirs, _rows(side).device), targets, both, scratch_mib, num_items_in_batch)

    return through_head(student, inputs, needed, loss, lambda logits: loss(logits, {}, Config().loss_scratch_mib))[0]


def _teacher_side(teacher: nn.Module, inputs: Kwargs, needed: Tensor) -> tuple[Head | Tensor, Kwargs]:
    """The teacher's head with its scale and softcap or, where that cannot be fused, its logits."""
    found: list[tuple[Head | Tensor, Kwargs]] = []
    # FSDP frees the storage of a gathered weight after the call. ZeRO-3 only drops its own reference.
    freed = isinstance(teacher, nn.Module) and any(map(is_sharding_unit, teacher.modules()))

    def take_head(head: Head, transform: Kwargs, _: float) -> Tensor:
        head = head.joined()
        weight = head.weight.detach().to(head.dtype, copy=freed)
        bias = None if head.bias is None else head.bias.detach().clone()
        found.append((replace(head, weight=weight, bias=bias), transform))
        return head.hidden.new_zeros(())

    def take_logits(logits: Tensor) -> Tensor:
        found.append((logits, {}))
        return logits.new_zeros(())

    with torch.no_grad():
        through_head(teacher, inputs, needed, take_head, take_logits)
    return found.pop()


def _rows(side: Head | Tensor) -> Tensor:
    return side.hidden if isinstance(side, Head) else side


def _moved(side: Head | Tensor, device: torch.device) -> Head | Tensor:
    if not isinstance(side, Head):
        return side.to(device)
    bias = None if side.bias is None else side.bias.to(device)
    return Head(side.hidden.to(device), side.weight.to(device), bias, side.dtype)


def _check_vocabularies(student: nn.Module, teacher: nn.Module) -> None:
    ours, theirs = _vocabulary(student), _vocabulary(teacher)
    if ours and theirs and abs(ours - theirs) > _MOST_PADDING:
        raise ValueError(
            f"the student has {ours} ids and the teacher {theirs}, more than padding explains, so their tokenizers "
            "differ; choose a teacher with the same tokenizer, or resize the embeddings if one only extends the other"
        )


def _vocabulary(model: nn.Module) -> int | None:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if hasattr(config := module.__dict__.get("config"), "get_text_config"):
            return getattr(config.get_text_config(decoder=True), "vocab_size", None)  # type: ignore[union-attr]
    return None
