"""Run an op on a model's head from outside, through whatever wraps and shards the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from liger_dist._types import Kwargs
from liger_dist.config import Config
from liger_dist.head.call import DeferredHead, exact, modules_along, path_to_head
from liger_dist.head.causal_loss import targets
from liger_dist.head.fused import FusedLoss, Request, requested
from liger_dist.head.lazy_logits import LazyLogits
from liger_dist.head.split import split_of
from liger_dist.ops._head import Head
from liger_dist.patches.patch import Fusion, Patch, installing, patches_in, uninstall

# Gets the head, the model's own `scale` and `softcap`, and the size of the scratch in MiB.
HeadOp = Callable[[Head, Kwargs, float], Tensor]

_borrowed: dict[FusedLoss, int] = {}  # with the number of calls that use each


def through_head(
    model: nn.Module | FusedLoss,
    inputs: Kwargs,
    needed: Tensor,
    op: HeadOp,
    fallback: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Any]:
    """`op` in place of the model's logits, or `fallback(logits)` where it cannot be fused. And the output.

    Both may read only the `needed` positions. It runs at the end of the model's own forward, where an engine still
    gathers the weight for the head's call. A model that `apply` has not fused is left as it was.
    """
    computed: list[Tensor] = []

    def consume(logits: Tensor | LazyLogits) -> Tensor:
        result = None
        if isinstance(logits, LazyLogits) and isinstance(source := logits.source, DeferredHead) and not source.real:
            result = source.fuse(logits, lambda head: op(head, logits.recipe.transform, source.scratch_mib))
        if result is None:
            if (split := split_of(modules_along(patch.module, patch.path)[-1])) is not None and not split.gathers:
                raise RuntimeError(
                    "the head is not fused, and gives this rank's logits only; see the report for the reason, "
                    'or set "vocab_parallel_lm_head": false'
                )
            result = fallback(logits.tensor if isinstance(logits, LazyLogits) else logits)
        computed.append(result)
        return result

    found = nullcontext(model) if isinstance(model, FusedLoss) else _patch_in(model)
    with found as patch, requested(Request(patch, consumer=consume, needed=needed)):
        output = model(**{**inputs, "return_dict": True})
    if not computed:
        raise RuntimeError("the call never reached the language model's forward; something has replaced it")
    return exact(output["logits"], computed[0]), output


def next_tokens(input_ids: Tensor, labels: Tensor | None, shift_labels: Tensor | None = None) -> Tensor:
    """The targets of labels that a user has given beside `input_ids`. As in transformers, shifted ones come first."""
    name, given = ("labels", labels) if shift_labels is None else ("shift_labels", shift_labels)
    if given is None:
        raise ValueError("there are no labels; pass labels, or shift_labels if they are shifted already")
    if given.shape != input_ids.shape:
        raise ValueError(f"{name} must have the shape of input_ids, {tuple(input_ids.shape)}, not {tuple(given.shape)}")
    return targets(given, shift_labels)


@contextmanager
def _patch_in(model: nn.Module) -> Iterator[FusedLoss]:
    """The patch that `apply` has put on the model, or one that is installed for as long as some thread needs it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model or an engine, not {type(model).__name__}")
    with installing:
        patch = next(patches_in(model, FusedLoss), None) or _borrow(model)
        if patch in _borrowed:
            _borrowed[patch] += 1
    try:
        yield patch
    finally:
        with installing:
            if _borrowed.get(patch) == 1:
                del _borrowed[patch]
                for each in [each for each in patches_in(model, Patch) if each.fusion is patch.fusion][::-1]:
                    uninstall(each)
            elif patch in _borrowed:
                _borrowed[patch] -= 1


def _borrow(model: nn.Module) -> FusedLoss:
    for module in model.modules():
        if (path := path_to_head(module)) is not None:
            patch = FusedLoss(module, path).install(Fusion(Config(enabled=False)), ".".join(path))
            _borrowed[patch] = 0
            return patch
    raise ValueError(f"{type(model).__name__} has no language-model head: `get_output_embeddings()` must return one")
