"""The loss head: the model's own forward runs, and its head and cross-entropy become one op."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._shadow import shadowed
from liger_dist.config import Config
from liger_dist.head.call import DeferredHead, modules_along, obstacle
from liger_dist.head.causal_loss import has_stock_loss, own_loss, stock_loss, targets
from liger_dist.head.lazy_logits import LazyLogits, SkippedLogits
from liger_dist.modules.swap import Swap, unwrapped
from liger_dist.ops._dispatch import never_compiled
from liger_dist.ops._tokens import Labels
from liger_dist.report import Report, note

NEVER_CALLED = "the forward never calls the head; a trainer may have put a fused loss of its own there"


class FusedLoss(Swap):
    """The forward of a model that has a head."""

    part = "loss"
    of_model = True
    skip_by_default: bool | None = None  # set by a trainer's hook, which knows better than the training mode does
    reached = False

    def __init__(self, model: nn.Module, path: tuple[str, ...], name: str, config: Config, report: Report) -> None:
        super().__init__(model)
        self.path, self.name, self.config, self.report = path, name, config, report
        # Set for one call by `logprobs` and `distill`: it turns the logits, lazy or real, into what replaces them.
        self.consumer: Callable[[Any], Tensor] | None = None
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self._labels_position = names.index("labels") if "labels" in names else None

    def __call__(self, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        labels, position = kwargs.get("labels"), self._labels_position
        self.reached = True
        if position is not None and position < len(args):
            labels = args[position]
        if self.consumer is None:
            if skip_logits and labels is None:
                raise ValueError("skip_logits=True leaves nothing to return without labels; pass labels, or drop it")
            if self.removed or not (self.skips_logits() if skip_logits is None else skip_logits):
                return self.stock(*args, **kwargs)
            if labels is None:
                if skip_logits is None and torch.is_grad_enabled() and not torch.compiler.is_compiling():
                    note(
                        self.report,
                        "a training step passes no labels, so it builds the logits and the loss is not fused",
                    )
                return self.stock(*args, **kwargs)
        return self._without_logits(labels, args, kwargs)

    @never_compiled(recursive=False)  # the trunk inside may still be compiled
    def _without_logits(self, labels: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            call = _Call(self, stack, labels, kwargs.get("shift_labels"))
            return call.finish(self.stock(*args, **kwargs))

    def skips_logits(self) -> bool:
        """Whether a call with labels builds no logits, when it doesn't say."""
        return self.module.training if self.skip_by_default is None else self.skip_by_default

    def reason_to_skip(self) -> str | None:
        modules = modules_along(self.module, self.path)
        return next(filter(None, (own_loss(unwrapped(module)) for module in modules[:-1])), None) or obstacle(modules)

    def skip(self, reason: str) -> None:
        """Record a reason that showed only when the model ran."""
        if self.config.strict:
            raise RuntimeError(f'{self.name} cannot be fused: {reason}; set "loss": false or "strict": false')
        if self.report.skipped.get(self.name) != reason:
            self.report.fused.pop(self.name, None)
            self.report.skipped[self.name] = reason
            note(self.report, f"{self.name} is not fused: {reason}")


class _Call:
    """One forward with the stand-ins in place. `stack` takes them away, after an exception too."""

    @never_compiled
    def __init__(self, swap: FusedLoss, stack: ExitStack, labels: Any, shift_labels: Any) -> None:
        self.swap, self.sources = swap, list[DeferredHead]()
        self.consumer, swap.consumer = swap.consumer, None
        self.early: tuple[tuple[Any, ...], Labels] | None = None
        modules = modules_along(swap.module, swap.path)
        self.reason = obstacle(modules) if self.consumer else swap.reason_to_skip()
        if self.reason is not None:
            swap.skip(self.reason)
            return
        stack.callback(self._close)
        stack.enter_context(shadowed(unwrapped(modules[-2]), swap.path[-1], _StandIn(modules[-1], self)))
        for module in modules[:-1]:
            if self.consumer is None and has_stock_loss(module):
                stack.enter_context(shadowed(module, "_loss_function", self._loss_function))
                if self.early is None and isinstance(labels, Tensor):
                    self.early = _identity(labels, shift_labels, -100), _shifted(labels, shift_labels, -100)

    def _close(self) -> None:
        for source in self.sources:
            source.closed = True

    @never_compiled
    def _loss_function(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """transformers' `ForCausalLMLoss`."""
        if isinstance(logits, LazyLogits) and not logits.source.real and vocab_size == logits.source.vocabulary:
            if self.early is not None and self.early[0] == _identity(labels, shift_labels, ignore_index):
                counted = self.early[1]
            else:
                counted = _shifted(labels, shift_labels, ignore_index)
            rows = logits.reshape(-1, vocab_size)
            if (
                isinstance(rows, LazyLogits)
                and isinstance(rows.source, DeferredHead)
                and counted.shape == rows.shape[:1]
            ):
                options = {"reduction": "mean" if num_items_in_batch is None else "sum"}
                if (loss := rows.source.loss(rows, counted, options, num_items_in_batch)) is not None:
                    # No view: Trainer multiplies it in place, which takes FSDP's backward hook off a view.
                    return loss.reshape(getattr(num_items_in_batch, "shape", ())).clone()
        logits = logits.real("loss_function") if isinstance(logits, LazyLogits) else logits
        return stock_loss()(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)

    @never_compiled
    def finish(self, output: Any) -> Any:
        if self.consumer is not None:
            output["logits"] = self.consumer(output["logits"])
        output = _replace_handles(output)
        if self.reason is None and not self.sources:
            self.swap.skip(NEVER_CALLED)
        return output


class _StandIn:
    """What the model finds under its head's name."""

    def __init__(self, head: nn.Module, call: _Call) -> None:
        self._head, self._call = head, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_head"], name)

    @never_compiled
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        swap = self._call.swap
        if kwargs or len(args) != 1 or type(args[0]) is not Tensor:
            self._call.reason = "the head is called with something other than one plain tensor"
            swap.skip(self._call.reason)
            return self._head(*args, **kwargs)
        self._call.sources.append(DeferredHead(self._head, args[0], swap.config.loss_scratch_mib, swap.skip))
        return self._call.sources[-1].handle()


def _replace_handles(output: Any) -> Any:
    if isinstance(output, LazyLogits):
        skipped = isinstance(output.source, DeferredHead) and output.source.fused and not output.source.real
        return SkippedLogits() if skipped else output.real("they are returned, and no cross-entropy is taken of them")
    if isinstance(output, dict):
        for key, value in list(output.items()):
            output[key] = _replace_handles(value)
    elif isinstance(output, tuple | list):
        items = [_replace_handles(item) for item in output]
        if any(new is not old for new, old in zip(items, output, strict=True)):
            return getattr(type(output), "_make", type(output))(items)
    elif dataclasses.is_dataclass(output) and not isinstance(output, type):
        for field in dataclasses.fields(output):
            object.__setattr__(output, field.name, _replace_handles(getattr(output, field.name)))
    return output


def _shifted(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Labels:
    return Labels(targets(labels, shift_labels, ignore_index).reshape(-1), ignore_index, early=True)


def _identity(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> tuple[Any, ...]:
    """Equal only for the same tensor, unchanged. An inference tensor has no version, so it never is."""
    tensor = labels if shift_labels is None else shift_labels
    return id(tensor), object() if tensor.is_inference() else tensor._version, shift_labels is None, ignore_index
