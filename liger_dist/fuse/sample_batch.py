"""The tiny batch of a dry run, in the form of a real call."""

import re
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from liger_dist._types import Kwargs
from liger_dist.head.causal_loss import targets
from liger_dist.probe.samples import sample
from liger_dist.report import Declined

# The 3 rows of 7 keep 13 positions. All three are primes, so that no reshape of the joined tokens works by accident.
REAL = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1, 1], [1, 1, 0, 0, 1, 1, 0]], device="cpu").bool()
# The last pad on the left predicts a label, and so does each real token, even where a pad follows it.
LABELS = torch.where(REAL.roll(1, 1) | (REAL & (REAL.cumsum(1) == 1)), 2, -100)
# Numbers that differ from step to step, and whose meaning is known.
_COUNTS = ("num_items_in_batch", "max_length_q", "max_length_k")
# transformers' names for what goes to a tower, or comes from one. It is merged into the embeddings of the tokens.
_MEDIA = re.compile(r"pixel|image|video|vision_|visual|audio|input_features")


def form_of(arguments: Kwargs) -> tuple[Hashable, ...]:
    """All of a call that a dry run depends on."""

    def kind(name: str, value: object) -> object:
        if isinstance(value, Tensor):
            return value.ndim, value.is_floating_point(), name == "position_ids" and value.shape[:-2]
        return (type(value), value) if type(value) in (bool, int, float, str) and name not in _COUNTS else type(value)

    return tuple((name, kind(name, value)) for name, value in arguments.items())


def media_in(arguments: Kwargs) -> list[str]:
    given = (name for name, it in arguments.items() if isinstance(it, Tensor | list | tuple | Mapping))
    return [*filter(_MEDIA.search, given)]


def sample_batch(arguments: Kwargs, pad_token: int | None = None) -> dict[str, Any]:
    """`arguments` with three short rows in place of the batch."""
    ids = torch.arange(REAL.numel()).view(REAL.shape) % 5 + 3
    ids = ids if pad_token is None else ids.where(REAL, pad_token)
    known = {"input_ids": ids, "attention_mask": REAL.long(), "labels": LABELS, "shift_labels": targets(LABELS)}
    known["position_ids"] = (REAL.cumsum(1) - 1).clamp(min=0)
    return {name: _sample_of(name, it, known) for name, it in arguments.items()} | {"attention_mask": REAL.long()}


def _sample_of(name: str, value: object, known: Mapping[str, Tensor]) -> object:
    if "Cache" in type(value).__name__:
        raise Declined("the call has a key-value cache", "pass none")
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        is_float = value.is_floating_point()
        if name in known and value.ndim == 2:
            return known[name]
        if name == "position_ids" and value.ndim == 3:  # one for each of time, height and width
            return known[name].expand(len(value), -1, -1)
        if name == "inputs_embeds":
            return sample((*REAL.shape, value.shape[-1]), 0).detach()
        if value.ndim < 2 and (value.numel() == 1 or not is_float) and name != "logits_to_keep":
            return torch.full(value.shape, 0.7 if is_float else 1, dtype=value.dtype)
        if value.ndim == 2 and not is_float:  # as a factor, neither it nor its reverse hides the padding
            numbers = torch.arange(REAL.numel()).view(REAL.shape) % 5 + 3
            return (numbers * 0 if name.endswith("token_type_ids") else numbers % 2).to(value.dtype)
    raise Declined(f"the call has `{name}`, whose meaning for each token is not known")
