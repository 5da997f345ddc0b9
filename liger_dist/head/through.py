"""Run an op on a model's head from outside, through whatever wraps and shards the model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from liger_dist.config import Config
from liger_dist.head.call import DeferredHead, exact, path_to_head
from liger_dist.head.causal_loss import targets
from liger_dist.head.fused import FusedLoss
from liger_dist.head.lazy_logits import LazyLogits
from liger_dist.modules.swap import swaps, take_off
from liger_dist.ops._head import Head
from liger_dist.report import Report

# Gets the head, the model's own `scale` and `softcap`, and the size of the scratch in MiB.
HeadOp = Callable[[Head, dict[str, Any], float], Tensor]


def through_head(model: nn.Module, inputs: dict[str, Any], op: HeadOp, fallback: Callable[[Tensor], Tensor]) -> Tensor:
    """`op` in place of the model's logits, or `fallback(logits)` where the head cannot be fused.

    It runs at the end of the model's own forward, where an engine still gathers the weight for the head's call. A
    model that `apply` has not fused is left as it was.
    """
    swap, borrowed = _loss_swap(model)
    computed: list[Tensor] = []

    def consume(logits: Any) -> Tensor:
        result = None
        if isinstance(logits, LazyLogits) and isinstance(source := logits.source, DeferredHead) and not source.real:
            result = source.fuse(logits, lambda head: op(head, logits.recipe.transform, source.scratch_mib))
        if result is None:
            result = fallback(logits.tensor if isinstance(logits, LazyLogits) else logits)
        computed.append(result)
        return result

    swap.consumer = consume
    try:
        output = model(**{**inputs, "return_dict": True})
    finally:
        swap.consumer = None
        if borrowed:
            take_off(swap)
    if not computed:
        raise RuntimeError("the call never reached the language model's forward; something has replaced it")
    return exact(output["logits"], computed[0])


def next_tokens(input_ids: Tensor, labels: Tensor) -> Tensor:
    """The targets of labels that a user has given beside `input_ids`."""
    if labels.shape != input_ids.shape:
        raise ValueError(
            f"labels must have the shape of input_ids, {tuple(input_ids.shape)}, not {tuple(labels.shape)}"
        )
    return targets(labels)


def _loss_swap(model: nn.Module) -> tuple[FusedLoss, bool]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model or an engine, not {type(model).__name__}")
    for module in model.modules():
        for swap in swaps(module):
            if isinstance(swap, FusedLoss):
                return swap, False
        if (path := path_to_head(module)) is not None:
            swap = FusedLoss(module, path, ".".join(path), Config(), Report())
            swap.install()
            return swap, True
    raise ValueError(f"{type(model).__name__} has no language-model head: `get_output_embeddings()` must return one")
