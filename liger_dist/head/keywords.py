"""The loss's options that Liger's forward takes from a model's call. transformers' own takes them, and reads none."""

import dataclasses
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from torch import Tensor

from liger_dist.head.causal_loss import Divisor, LabelArguments, undivided_loss
from liger_dist.ops._cross_entropy import divided

_OPTIONS = {
    "ce_weight": "class_weight",
    "label_smoothing": "label_smoothing",
    "lse_square_scale": "z_loss",
    "use_token_scaling": "scale_by_probability",
    "return_token_accuracy": "return_accuracy",
    "return_predicted_tokens": "return_predicted",
}


class Keywords:
    """Those of one call that are on. `own` are the names that the model's forward has itself."""

    def __init__(self, kwargs: Mapping[str, Any], own: Collection[str], honoured: bool) -> None:
        given = (name for name in _OPTIONS if name in kwargs and name not in own)
        self.unread = [name for name in given if isinstance(kwargs[name], Tensor) or kwargs[name]]
        self.options = {_OPTIONS[name]: kwargs[name] for name in self.unread if honoured}
        self._returned: dict[str, Tensor | None] = {}

    def take(self, result: Any) -> Tensor:
        """The loss in what an op has returned for `options`."""
        self.unread = []
        if isinstance(result, Tensor):
            return result
        self._returned = {"token_accuracy": result.accuracy, "predicted_tokens": getattr(result, "predicted", None)}
        return result.loss

    def loss_of(self, logits: Tensor, vocabulary: int, labels: LabelArguments, divisor: Divisor) -> Tensor:
        """For a head that could not be fused."""
        if type(logits) is not Tensor or logits.shape[-1] != vocabulary:
            names = ", ".join(self.unread)
            raise ValueError(f"{names} cannot act on logits that are split among ranks; let the head be fused")
        return divided(self.take(undivided_loss(logits, vocabulary, labels, divisor, **self.options)), divisor)

    def added_to(self, output: Any) -> Any:
        if not self._returned:
            return output
        if isinstance(output, tuple):
            return *output, *(it for it in self._returned.values() if it is not None)
        return _widened(output.__class__)(**output, **self._returned)


@cache
def _widened(kind: Any) -> Any:
    """Engines rebuild an output from its keys, so each must be a field."""
    fields = [(name, Any, None) for name in ("token_accuracy", "predicted_tokens")]
    return dataclasses.make_dataclass(f"Liger{kind.__name__}", fields, bases=(kind,))
