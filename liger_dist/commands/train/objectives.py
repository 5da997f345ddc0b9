"""The training losses. Each objective returns this batch's terms of the step's means, `"loss"` among them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from liger_dist import distill, logprobs, losses, ops
from liger_dist.commands.train.balance import Balance, has_router_loss
from liger_dist.commands.train.data.batches import MicroBatch
from liger_dist.commands.train.engines import Engine
from liger_dist.commands.train.job import Job
from liger_dist.head.fused import FusedLoss
from liger_dist.head.through import next_tokens
from liger_dist.patches.patch import patches

Terms = Callable[[MicroBatch], dict[str, Tensor]]


class Objective:
    """A subclass may need to see a step's batches before the first of them runs."""

    def __init__(self, terms: Terms, frozen: nn.Module | None = None) -> None:
        self.terms, self.frozen = terms, frozen  # the teacher or the reference

    def begin(self, batches: list[MicroBatch]) -> None:
        pass


def build_objective(job: Job, engine: Engine) -> Objective:
    if job.options.teacher or job.options.pairs:
        return (_distillation if job.options.teacher else _preference)(job, engine)
    return CrossEntropy(job, engine)


class CrossEntropy(Objective):
    balance: Balance | None = None  # without it, a router's loss is the model's own, of each forward

    def __init__(self, job: Job, engine: Engine) -> None:
        super().__init__(self._terms)
        self._engine, self._parts = engine, job.options.sequence_parallel
        self._options: dict[str, bool] = {"use_cache": False} | ({"skip_logits": True} if _fused(engine) else {})
        self.routed = has_router_loss(engine.module.config)

    def begin(self, batches: list[MicroBatch]) -> None:
        if self.balance:
            self.balance.begin(batches[1:], self.forward)

    def forward(self, batch: MicroBatch) -> ModelOutput:
        inputs: dict[str, Tensor | int] = {"input_ids": batch.input_ids, "labels": batch.labels, **batch.inputs}
        if self._parts > 1:
            part = batch.part(dist.get_rank() % self._parts, self._parts)
            inputs = {**part, "labels": part["shift_labels"], "num_items_in_batch": batch.trained}
        # Causal attention never sees padding on the right, and is faster without a mask. A router's own loss does.
        elif self.routed and not self.balance and batch.position_ids is None:
            inputs["attention_mask"] = batch.real().long()
        return self._engine.model(**inputs, **self._options)

    def _terms(self, batch: MicroBatch) -> dict[str, Tensor]:
        output = self.forward(batch)
        return {"loss": self.balance.loss(batch, output) if self.balance else output.loss * batch.token_share}


def _preference(job: Job, engine: Engine) -> Objective:
    name, options = job.options.loss, _given(job, "beta")
    reference = engine.frozen(teacher=False) if name == "dpo" else None
    score = scorer(engine)

    def objective(batch: MicroBatch) -> dict[str, Tensor]:
        def scores(model: nn.Module) -> Tensor:
            return batch.by_sequence(score(model, batch.input_ids, batch.labels, **batch.inputs))

        more: dict[str, Tensor | float] = {}
        if reference is not None:
            with torch.no_grad():
                more["reference"] = scores(reference)
        elif name != "simpo":
            # The loss is a mean over pairs, and this part of it is one over tokens.
            more["nll_weight"] = batch.token_share / (batch.row_share or 1)
        values, mask = scores(engine.model), batch.by_sequence(losses.label_mask(batch.labels))
        loss, metrics = getattr(losses, name)(values, mask=mask, **options, **more)
        terms = {"loss": loss} | metrics
        return {key: it * (batch.token_share if key == "nll_loss" else batch.row_share) for key, it in terms.items()}

    return Objective(objective, reference)


def scorer(engine: Engine) -> Callable[..., Tensor]:
    """`logprobs`, or the same with nothing fused."""
    return logprobs if _fused(engine) else _stock_logprobs


def _distillation(job: Job, engine: Engine) -> Objective:
    teacher, options = engine.frozen(teacher=True), _given(job, "beta", "temperature", "hard_weight")
    loss: Callable[..., Tensor] = distill if _fused(engine) else _stock_distill

    def objective(batch: MicroBatch) -> dict[str, Tensor]:
        mean = loss(engine.model, teacher, batch.input_ids, batch.labels, **options, **batch.inputs)
        return {"loss": mean * batch.token_share}

    return Objective(objective, teacher)


# `logprobs` and `distill` fuse the head of any model. With fusing off, these two build its logits instead.
def _stock_logprobs(model: nn.Module, input_ids: Tensor, labels: Tensor, **inputs: Tensor) -> Tensor:
    targets = next_tokens(input_ids, labels)
    return -F.cross_entropy(_logits(model, input_ids, inputs), targets.flatten(), reduction="none").view_as(targets)


def _stock_distill(
    student: nn.Module,
    teacher: nn.Module,
    input_ids: Tensor,
    labels: Tensor,
    beta: float = 0.5,
    temperature: float = 1.0,
    hard_weight: float = 0.0,
    **inputs: Tensor,
) -> Tensor:
    with torch.no_grad():
        theirs = _logits(teacher, input_ids, inputs)
    ours, targets = _logits(student, input_ids, inputs), next_tokens(input_ids, labels).flatten()
    shared = min(ours.shape[1], theirs.shape[1])
    sides = ((logits[:, :shared] / temperature).log_softmax(1) for logits in (ours, theirs))
    soft = ops.jsd(*sides, beta=beta, target=targets)
    return (1 - hard_weight) * soft + hard_weight * F.cross_entropy(ours, targets)


def _logits(model: nn.Module, input_ids: Tensor, inputs: dict[str, Tensor]) -> Tensor:
    return model(input_ids=input_ids, use_cache=False, **inputs).logits.float().flatten(0, 1)


def _fused(engine: Engine) -> bool:
    return any(isinstance(patch, FusedLoss) for module in engine.module.modules() for patch in patches(module))


def _given(job: Job, *names: str) -> dict[str, Any]:
    """Flags that were left out keep the loss function's own defaults."""
    return {name: value for name in names if (value := getattr(job.options, name)) is not None}
