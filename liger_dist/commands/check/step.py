"""One forward and backward: its loss and gradients, and what it costs."""

import time
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from liger_dist.commands.check.subject import ROWS, Subject
from liger_dist.commands.profiling import quiet_profile

if TYPE_CHECKING:
    from transformers import PreTrainedModel


Inputs = dict[str, Any]  # the keywords of a forward


def batch_for(subject: Subject) -> Inputs:
    """Random tokens, with a prompt that has no labels. A classifier gets random labels of its own kind."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(subject.config.get_text_config().vocab_size, (ROWS, subject.length), generator=generator)
    labels, classes = ids.clone(), subject.config.num_labels
    if subject.scores_rows:
        labels = torch.randint(classes, (ROWS,), generator=generator)
        if classes == 1 or subject.config.problem_type not in (None, "single_label_classification"):
            labels = torch.rand(ROWS, classes, generator=generator)
    else:
        labels = labels % classes if subject.scores_tokens else labels
        labels[0, : subject.length // 4] = -100
    return {"input_ids": ids.to(subject.device), "labels": labels.to(subject.device), "use_cache": False}


def gradients(model: "PreTrainedModel", batch: Inputs) -> dict[str, Tensor]:
    """Each parameter's gradient by its name, on the CPU. The key "loss" holds the loss."""
    scale = 1024 if model.dtype == torch.float16 else 1  # as a loss scaler would
    loss = _step(model, batch, scale)
    found = {name: p.grad.cpu().float() / scale for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return {"loss": loss.cpu().double(), **found}


def cost(model: "PreTrainedModel", batch: Inputs) -> tuple[int, float]:
    """Peak bytes beyond the weights, and seconds. The model must have run before, so that nothing compiles."""
    device = batch["input_ids"].device
    if device.type == "cpu":
        with quiet_profile(profile_memory=True) as profile:
            _step(model, batch)
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
        return max(accumulate(changes)), _seconds(model, batch)
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    seconds = min(_seconds(model, batch) for _ in range(5))
    return torch.cuda.max_memory_allocated(device) - before, seconds


def _seconds(model: "PreTrainedModel", batch: Inputs) -> float:
    model.zero_grad()
    start = time.perf_counter()
    _step(model, batch).item()  # waits for the device, whose stream the backward has joined
    return time.perf_counter() - start


def _step(model: "PreTrainedModel", batch: Inputs, scale: float = 1) -> Tensor:
    if batch["labels"].is_floating_point():
        batch = batch | {"labels": batch["labels"].to(model.dtype)}
    loss = model(**batch, return_dict=True).loss
    (loss * scale).backward()
    return loss.detach()
