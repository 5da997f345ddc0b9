"""What a batch costs. Each objective returns this batch's terms of the step's means, `"loss"` among them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from liger_dist.patch.head import FusedLoss
from liger_dist.patch.swap import swaps
from liger_dist.train.data.batches import Batch
from liger_dist.train.engines import Engine
from liger_dist.train.job import Job

Objective = Callable[[Batch], dict[str, Tensor]]


def build_objective(job: Job, engine: Engine) -> Objective:
    return _cross_entropy(job, engine)


def _cross_entropy(job: Job, engine: Engine) -> Objective:
    fused = any(isinstance(swap, FusedLoss) for module in engine.module.modules() for swap in swaps(module))
    options: dict[str, Any] = {"use_cache": False} | ({"skip_logits": True} if fused else {})
    # Causal attention never sees padding on the right, and is faster without a mask. A router's own loss does see it.
    masked = getattr(engine.module.config, "output_router_logits", False)

    def objective(batch: Batch) -> dict[str, Tensor]:
        mask = batch.attention_mask if masked else None
        loss = engine.model(input_ids=batch.input_ids, labels=batch.labels, attention_mask=mask, **options).loss
        return {"loss": loss * batch.token_share}

    return objective
