"""The `loss_function` of a fused model, which computes transformers' causal loss without the logits."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from liger_dist._internals.autograd import never_compiled, version
from liger_dist._types import Kwargs
from liger_dist.head.call import DeferredHead, thread
from liger_dist.head.causal_loss import Divisor, LabelArguments, LossFunction, targets
from liger_dist.head.lazy import Logits, Projected
from liger_dist.head.lazy_logits import LazyLogits
from liger_dist.ops._tokens import Labels


class Targets:
    """The target of each position. The device starts to count them when this is made, and the host waits later."""

    def __init__(self, labels: Tensor, shift_labels: Tensor | None = None, ignore_index: int = -100) -> None:
        self._given = labels if shift_labels is None else shift_labels
        self._version = None if self._given.is_inference() else version(self._given)
        self._settings = shift_labels is None, ignore_index
        self.labels = Labels(targets(labels, shift_labels, ignore_index).reshape(-1), ignore_index, early=True)

    def come_from(self, labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> bool:
        """True only for the same tensor, unchanged. An inference tensor has no version, so it may have changed."""
        given = labels if shift_labels is None else shift_labels
        is_same = given is self._given and self._settings == (shift_labels is None, ignore_index)
        return is_same and self._version is not None and version(given) == self._version


@dataclass(frozen=True)
class _LossArguments:
    """What the loss of a model's call was computed from."""

    targets: Targets
    transform: Kwargs
    divisor: Divisor


class FusedLossFunction(LossFunction):
    def __call__(self, logits: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if thread.call is not None and thread.call.has_only_shift_labels:  # some forwards pass no keywords on
            kwargs["shift_labels"] = thread.call.arguments()["shift_labels"]
        return super().__call__(logits, labels, *args, **kwargs)

    def loss(self, logits: Any, vocab_size: int, labels: LabelArguments, divisor: Divisor) -> Tensor | None:
        if isinstance(logits, Logits):
            return _known_loss(logits, vocab_size, labels, divisor)
        loss = _fused_loss(logits, vocab_size, labels, divisor) if isinstance(logits, LazyLogits) else None
        if loss is not None or thread.call is None or not thread.call.keywords.options:
            return loss
        logits = logits.real("loss_function") if isinstance(logits, LazyLogits) else logits
        return thread.call.keywords.loss_of(logits, vocab_size, labels, divisor)


@never_compiled
def _fused_loss(logits: LazyLogits, vocab_size: int, labels: LabelArguments, divisor: Divisor) -> Tensor | None:
    """Inside the model's forward, where the call of the head is still deferred."""
    head, call = logits.source, thread.call
    if not isinstance(head, DeferredHead) or head.real or head.closed or vocab_size != head.classes:
        return None
    early, keywords = (None, None) if call is None else (call.early_targets, call.keywords)
    found = early if early is not None and early.come_from(*labels) else Targets(*labels)
    rows = logits.reshape(-1, head.vocabulary)
    if not isinstance(rows, LazyLogits) or found.labels.shape != rows.shape[:1]:
        return None
    may_be_asked_again = call is not None and call.has_only_shift_labels and not call.keywords.options
    arguments = _LossArguments(found, logits.recipe.transform, divisor) if may_be_asked_again else None
    loss = head.loss(
        rows, found.labels, {"reduction": "mean" if divisor is None else "sum"}, divisor, keywords, arguments
    )
    # No view: Trainer multiplies it in place, which takes FSDP's backward hook off a view.
    return None if loss is None else loss.reshape(getattr(divisor, "shape", ())).clone()


@never_compiled
def _known_loss(logits: Logits, vocab_size: int, labels: LabelArguments, divisor: Divisor) -> Tensor | None:
    """After a call with only `shift_labels`: the loss that it has computed, if at most the divisor differs."""
    formula = logits.formula_of()
    if not isinstance(formula, Projected) or formula.rows is not None or formula.factors is not None:
        return None
    origin, known = formula.origin, formula.origin.loss_arguments
    if not isinstance(known, _LossArguments) or known.transform != formula.transform:
        return None
    if vocab_size != origin.classes or not known.targets.come_from(*labels):
        return None
    loss, count = origin.own_loss(formula.port).to(logits.device), max(known.targets.labels.count(), 1)
    before, now = (count if it is None else it for it in (known.divisor, divisor))
    before, now = (it.to(loss) if isinstance(it, Tensor) else it for it in (before, now))
    return (loss * (before / now)).reshape(getattr(divisor, "shape", ()))
