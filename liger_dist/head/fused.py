"""The forward of a fused model, which decides for each call whether the head builds its logits."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._internals.autograd import may_be_checkpointed, needs_order, never_compiled
from liger_dist._internals.modes import is_exporting
from liger_dist._internals.modules import unwrapped
from liger_dist._internals.subclass import has_wrappers
from liger_dist._internals.transformers import LOSS_FUNCTION
from liger_dist._types import Args, Kwargs
from liger_dist.head.call import modules_along, obstacle, thread
from liger_dist.head.causal_loss import calls_loss_function, has_stock_loss, own_loss
from liger_dist.head.lazy import Uses
from liger_dist.head.loss_function import FusedLossFunction
from liger_dist.head.model_call import ModelCall
from liger_dist.head.split import all_fuse, split_of
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Patch
from liger_dist.report import note, reviewing

_LazyLoss = FusedLossFunction  # the name by which the pickles of d87a00b look for it


@dataclasses.dataclass
class Request:
    """What a caller asks of one model's next call in this thread, past whatever wraps the model."""

    patch: "FusedLoss"
    skip: bool | None = None  # whether to build no logits: a trainer knows better than the training mode does
    consumer: Callable[[Any], Tensor] | None = None  # turns the logits, or their handle, into what replaces them
    needed: Tensor | None = None  # the positions whose logits the consumer reads
    reads_logits: bool = False  # whether the caller is expected to, beside the loss
    teachers: Collection["FusedLoss"] = ()  # other models, whose logits are lazy meanwhile even without gradients


@contextmanager
def requested(request: Request) -> Iterator[None]:
    before, thread.request = thread.request, request
    try:
        yield
    finally:
        thread.request = before


class FusedLoss(Patch):
    """The forward of a model that has a head."""

    part = "loss"
    of_model = True
    unreached = "the forward never calls the head; a trainer may have put a fused loss of its own there"

    def __init__(self, model: nn.Module, path: tuple[str, ...]) -> None:
        super().__init__(model)
        self.path, self.uses = path, Uses()
        self.names = names = list(inspect.signature(type(model).forward).parameters)[1:]
        self._labels_position = names.index("labels") if "labels" in names else None

    def _state(self) -> Kwargs:
        return super()._state() | {"uses": Uses()}

    def __call__(self, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        if is_exporting():
            return self.stock(*args, **kwargs)
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return self._call(args, kwargs, skip_logits)
        with reviewing(self.fusion.report):
            return self._call(args, kwargs, skip_logits)

    def _call(self, args: Args, kwargs: Kwargs, skip_logits: bool | None) -> Any:
        labels, position, request = kwargs.get("labels"), self._labels_position, self._request()
        self.reached = True
        if position is not None and position < len(args):
            labels = args[position]
        if request is None or request.consumer is None:
            if labels is None and skip_logits is not False and self._takes_shift_labels(args, kwargs):
                kwargs["labels"] = kwargs["shift_labels"]
                call = ModelCall(self, kwargs["labels"], args, kwargs, request, has_only_shift_labels=True)
                return self.run(call, args, kwargs)
            skips = self._is_enabled() and (
                self._skips_by_default(labels, kwargs) if skip_logits is None else skip_logits
            )
            if not skips or (labels is None and not self._may_be_lazy()):
                if skip_logits is None and torch.is_grad_enabled() and not torch.compiler.is_compiling():
                    self._note_logits(labels is not None)
                if isinstance(labels, Tensor) and needs_order() and not torch.compiler.is_compiling():
                    all_fuse(modules_along(self.module, self.path)[-1], False, labels.device)
                if thread.call is None and request is None:
                    return self.stock(*args, **kwargs)
                return self.run(None, args, kwargs)
        return self.run(ModelCall(self, labels, args, kwargs, request, asked=bool(skip_logits)), args, kwargs)

    def _skips_by_default(self, labels: object, kwargs: Kwargs) -> bool:
        """Without gradients and labels a call evaluates or generates, and its logits may be kept for long."""
        if labels is not None or torch.is_grad_enabled():
            return self.skips_logits() and not self.uses.trains_on_whole
        generates = kwargs.get("use_cache") or kwargs.get("past_key_values") is not None
        return thread.request is not None and self in thread.request.teachers and not generates

    def can_be_lazy(self) -> bool:
        """Whether `skip_logits=True` would get lazy logits now."""
        modules = modules_along(self.module, self.path)
        return self._is_enabled() and self._may_be_lazy() and obstacle(modules) is None and mode_obstacle() is None

    def _may_be_lazy(self) -> bool:
        """A checkpoint's two runs must be alike, and what is learnt of the script between them changes a call."""
        if torch.compiler.is_compiling() or torch.is_anomaly_enabled() or may_be_checkpointed() or not has_wrappers():
            return False
        return split_of(modules_along(self.module, self.path)[-1]) is None

    @never_compiled(recursive=False)  # the trunk inside may still be compiled
    def run(self, call: ModelCall | None, args: Args, kwargs: Kwargs) -> Any:
        """The model's own forward, as `call`. A call from inside it, by a hook say, starts afresh."""
        outer, thread.call, thread.request = (thread.call, thread.request), call, None
        try:
            output = self.stock(*args, **kwargs)
            return output if call is None else call.finish(output)
        finally:
            thread.call, thread.request = outer
            for source in () if call is None else call.sources:
                source.closed = True

    def _note_logits(self, has_labels: bool) -> None:
        """A call with gradients builds its logits, and has not asked for that."""
        request, lost = self._request(), "so it builds the logits and the loss is not fused"
        if not self._is_enabled() or (request is not None and request.skip is False):
            return
        if self.uses.trains_on_whole and self.skips_logits():
            self.set_aside("the script trains on its logits in a way that needs them whole")
        elif self.skips_logits():
            cause, remedy = "a training step passes no labels", "pass labels, or use `liger_dist.logprobs`"
            self.fail("loss", "is not fused", cause, remedy)
            note(self.fusion.report, f"{cause}, {lost}; {remedy}.", topic="")
        elif has_labels:
            sentence = f"A call with gradients finds the model in eval mode, {lost}; call `model.train()` to train it."
            note(self.fusion.report, sentence, topic="")

    def note_built(self, use: str) -> None:
        """Lazy logits have been needed whole."""
        self.uses.has_built = True
        reason = f"the script uses the logits in a way that needs them whole ({use})"
        self.fall_short("loss", "builds its logits", reason, "see the manual for the uses that need none")

    def _takes_shift_labels(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether a call with `shift_labels` and no labels is to return its loss, as it does under Liger Kernel.

        Stock returns only logits, for the caller to pass to `loss_function`. That then gives the same loss again.
        """
        if (
            not isinstance(kwargs.get("shift_labels"), Tensor)
            or not self._is_enabled()
            or torch.compiler.is_compiling()
        ):
            return False
        if "shift_labels" in self.names:  # then the forward has a use of its own for them
            return False
        as_dict = kwargs.get("return_dict") is not False and getattr(self.module.config, "return_dict", False)
        wanted = self.skips_logits() and torch.is_grad_enabled() and "labels" in self.names[len(args) :] and as_dict
        has_loss = LOSS_FUNCTION and has_stock_loss(self.module) and calls_loss_function(type(self.module).forward)
        return bool(wanted and has_loss and has_wrappers())

    @property
    def as_liger(self) -> bool:
        """Whether it was patched under Liger's names, so that a call's `Keywords` are honoured."""
        return self.fusion.liger_flags is not None

    def _is_enabled(self) -> bool:
        """False also for a patch that `through_head` has installed, which must leave other threads' calls alone."""
        return not self.removed and self.fusion.config.enabled

    def _request(self) -> Request | None:
        return thread.request if thread.request is not None and thread.request.patch is self else None

    def skips_logits(self) -> bool:
        """Whether a call with labels builds no logits, when it doesn't say."""
        request = self._request()
        return self.module.training if request is None or request.skip is None else request.skip

    def reason_to_skip(self) -> str | None:
        modules = modules_along(self.module, self.path)
        return next(filter(None, (own_loss(unwrapped(module)) for module in modules[:-1])), None) or obstacle(modules)
