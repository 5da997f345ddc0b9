"""One call of a fused model: it defers the head, tells the trunk which positions count, and finishes the output."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from liger_dist._internals.autograd import needs_order, never_compiled
from liger_dist._internals.modes import has_no_values
from liger_dist._internals.subclass import has_wrappers
from liger_dist._internals.transformers import LOSS_FUNCTION
from liger_dist._types import Args, Kwargs
from liger_dist.head.call import DeferredHead, intercept, is_sharded, modules_along, obstacle
from liger_dist.head.causal_loss import counted, has_stock_loss
from liger_dist.head.keywords import Keywords
from liger_dist.head.lazy import Logits, Padding
from liger_dist.head.lazy_logits import LazyLogits, SkippedLogits
from liger_dist.head.loss_function import FusedLossFunction, Targets
from liger_dist.head.split import all_fuse
from liger_dist.head.warm_up import warm_up
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import patch_of
from liger_dist.report import Declined, note
from liger_dist.state.guard import Guard

if TYPE_CHECKING:
    from liger_dist.head.fused import FusedLoss, Request

_RouterLogits = tuple[list[torch.Size], Callable[[Sequence[Tensor]], Sequence[Tensor]]]  # shapes, and how to wrap them
_READS_PADDING = Declined(
    "the script reads the logits at the padding", 'set "unpad": "always", if any values there will do'
)
_MAY_READ_PADDING = Declined(
    "a sharded model could not run again if the script read its logits at the padding",
    "pass skip_logits=True if it never does, or use `liger_dist.logprobs`",
)


class ModelCall:
    """One forward that defers `head`, unless there is a `reason`.

    With `has_only_shift_labels` the caller has passed no labels, and `shift_labels` stands in for them.
    `asked` says that the caller has passed `skip_logits=True`.
    """

    @never_compiled
    def __init__(
        self,
        patch: "FusedLoss",
        labels: object,
        args: Args,
        kwargs: Kwargs,
        request: "Request | None",
        has_only_shift_labels: bool = False,
        asked: bool = False,
    ) -> None:
        self.patch, self.has_only_shift_labels = patch, has_only_shift_labels
        self._given, self._labels, self._shift_labels = (args, kwargs), labels, kwargs.get("shift_labels")
        self.consumer, self._needed = (None, None) if request is None else (request.consumer, request.needed)
        self._is_read = self.consumer is None and (labels is None or bool(request and request.reads_logits))
        self.sources = list[DeferredHead]()
        self.early_targets: Targets | None = None
        self.dropped = False  # whether the trunk has run without the padding
        self.second_run: Callable[..., Any] | None = None  # then the trunk says how it can run again
        self.keeps_padding: Declined | None = None  # why it does, for the sake of the logits
        self.is_on_trial = False  # whether that is only to learn if they are read there
        self.guard: Guard | None = None  # of the model's own code as the call began, if its rows may be joined
        self._router_logits: _RouterLogits | None = None

        modules, batch = modules_along(patch.module, patch.path), self._batch()
        owners = [it for it in modules[:-1] if has_stock_loss(it)]
        self.keywords = Keywords(kwargs if owners else {}, patch.names, patch.as_liger)
        self.reason = self._obstacle(modules, batch)
        self.head = modules[-1] if self.reason is None else None
        owners = owners if self.consumer is None and labels is not None and LOSS_FUNCTION else []
        for module in owners if self.reason is None or self.keywords.options or has_only_shift_labels else ():
            (patch_of(module, FusedLossFunction) or FusedLossFunction(module).install(patch.fusion)).ensure_installed()
        if self.head is None:
            patch.set_aside(self.reason)
            return
        intercept(self.head, patch.fusion)
        if self.consumer is None and (patch.uses.reads_padding or (self._is_read and not asked)):
            self._plan_padding(is_sharded(self.head) or (needs_order() and is_sharded(patch.module)))
        if patch.fusion.config.unpad and (patch.fusion.replays or self.arguments().get("attention_mask") is not None):
            self.guard = patch.guard()
        if batch is not None and batch.is_cuda and torch.is_grad_enabled() and ModelCall not in patch.fusion.warmed_up:
            patch.fusion.warmed_up.add(ModelCall)
            warm_up(self.head, batch)
        elif owners and isinstance(labels, Tensor):  # not while its kernel compiles, or the layers' would have to wait
            self.early_targets = Targets(labels, self._shift_labels)

    def _batch(self) -> Tensor | None:
        """A tensor of the call that shows where its batch is."""
        found = self._labels if self._needed is None else self._needed
        found = _tokens_in(self.arguments()) if found is None else found
        return found if isinstance(found, Tensor) else None

    def _obstacle(self, modules: list[nn.Module], batch: Tensor | None) -> str | None:
        """Why the head must run as it is. The ranks of a split head agree on that here."""
        reason = obstacle(modules) if self.consumer or self._labels is None else self.patch.reason_to_skip()
        if reason is None and (mode := mode_obstacle()):
            reason = str(mode)
        elif reason is None and batch is not None and has_no_values(batch):
            reason = "the batch is fake, or on `meta`"
        if batch is not None and not all_fuse(modules[-1], reason is None, batch.device):
            return reason or "another rank that has a part of the head builds the logits"
        return reason

    def _plan_padding(self, sharded: bool) -> None:
        """For a caller who may read the logits there. The first call keeps its padding, to learn whether that is so.

        A sharded model keeps it always, since it could not run again for a reader who came later.
        """
        uses, mask = self.patch.uses, self.arguments().get("attention_mask")
        if self.patch.fusion.config.unpad is not True or (not sharded and uses.spares_padding()):
            return
        if isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all():
            self.keeps_padding = _READS_PADDING if uses.reads_padding else _MAY_READ_PADDING
            self.is_on_trial = not uses.reads_padding and not sharded

    @property
    def may_build_logits(self) -> bool:
        """Until a script that is expected to read them has done so, and has never needed them whole."""
        return self.patch.uses.has_built or (self._is_read and not self.patch.uses.has_read)

    def arguments(self) -> Kwargs:
        return dict(zip(self.patch.names, self._given[0], strict=False)) | self._given[1]

    def wrap_router_logits(
        self, logits: Sequence[Tensor], wrap: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    ) -> None:
        """Where the model returns them, its caller gets what `wrap` makes of them.

        They are known by their shapes, since an engine's hook on the trunk gives the model other tensors.
        """
        self._router_logits = [it.shape for it in logits], wrap

    def needed(self) -> Tensor | None:
        """The positions whose logits count."""
        if self.keeps_padding:
            return None
        if self._needed is None and self.consumer is None and not self.has_only_shift_labels:
            if isinstance(self._labels, Tensor):
                self._needed = counted(self.patch.module, self._labels, self._shift_labels)
            elif self._labels is None:
                self._needed = _predicting(self.arguments())
        return self._needed

    @never_compiled
    def defer(self, args: Args, kwargs: Kwargs) -> LazyLogits | None:
        """The head is called: a handle for its result, or None if it must run now."""
        if kwargs or len(args) != 1 or type(args[0]) is not Tensor or self.head is None:
            self.reason, self.head = "the head is called with something other than one plain tensor", None
            self.patch.set_aside(self.reason)
            return None
        scratch_mib = self.patch.fusion.config.loss_scratch_mib
        self.sources.append(source := DeferredHead(self.head, args[0], scratch_mib, self.patch.set_aside))
        # The lazy logits of a split head need the other ranks, so only a caller who has passed no labels gets them.
        source.is_lazy = self.consumer is None and (self.has_only_shift_labels or not source.split) and has_wrappers()
        source.is_read = self._is_read or self.has_only_shift_labels
        return source.handle()

    @never_compiled
    def finish(self, output: Any) -> Any:
        if self.consumer is not None:
            output["logits"] = self.consumer(output["logits"])
        lazy = [source.lazy_logits() for source in self.sources]
        is_fused = all(source.fused and not source.real for source in self.sources)
        if self.consumer is None and any(source.real for source in self.sources):
            self.patch.uses.reads_padding |= self._is_read
            if self.dropped:  # they would be wrong on the padding
                output["logits"] = SkippedLogits()
        for place, (source, logits) in enumerate(zip(self.sources, lazy, strict=True)):
            if logits is not None and (origin := source.origin) is not None:
                origin.uses, origin.on_build = self.patch.uses, self.patch.note_built
                origin.padding = self._padding(place, origin.device)
                source.realise("", logits)
        output = self.keywords.added_to(_replace_handles(output, self._router_logits))
        self._note_unread_keywords()
        if self.reason is None and not self.sources:
            self.patch.set_aside(self.patch.unreached)
        elif self.reason is None and is_fused:
            self.patch.set_aside(None)
        return output

    def _note_unread_keywords(self) -> None:
        remedy = "patch the model last with `compat.apply_liger_kernel_to_<type>`"
        remedy = "give it to `compat.LigerFusedLinearCrossEntropyLoss`" if self.patch.as_liger else remedy
        for name in self.keywords.unread:
            what = f"`{name}` has no effect on the model's loss, though it has under Liger Kernel"
            note(self.patch.fusion.report, f"{what}; {remedy}.", topic="")

    def _padding(self, place: int, device: torch.device) -> Padding | None:
        """That of the logits of one call of the head."""
        if not self.is_on_trial and not (self.dropped and self.second_run):
            return None
        arguments = self.arguments()
        missing = partial(_missing, self.sources[place].positions, arguments.get("logits_to_keep"), device)
        if self.second_run is None or self.is_on_trial:
            return Padding(cache(partial(missing, _predicting(arguments))), None)
        second_run = self.second_run(partial(_head_input, self.patch, place, **arguments))
        return Padding(cache(lambda: missing(second_run.kept)), partial(second_run.output, "logits"))


def _missing(positions: torch.Size, logits_to_keep: object, device: torch.device, kept: Tensor) -> Tensor:
    """For each row of the logits. If it is not known where in the batch those lie, any may lie at the padding."""
    kept = kept[:, -logits_to_keep:] if type(logits_to_keep) is int else kept
    return (~kept if kept.shape == positions else kept.new_ones(positions)).to(device).flatten()


class _SecondCall(ModelCall):
    """It keeps the padding, and returns what the logits would be computed from."""

    def needed(self) -> None:
        return None

    def finish(self, output: Any) -> list[Tensor | None]:
        return [None if source.lazy_logits() is None else source.head_input for source in self.sources]


def _head_input(patch: "FusedLoss", place: int, /, **arguments: Any) -> dict[str, Tensor]:
    call = _SecondCall(patch, arguments.get("labels"), (), arguments, None, asked=True)
    return {"logits": patch.run(call, (), arguments)[place]}


def _tokens_in(arguments: Kwargs) -> Tensor | None:
    """Something with the shape of the batch."""
    ids, embedded = arguments.get("input_ids"), arguments.get("inputs_embeds")
    return ids if isinstance(ids, Tensor) else embedded[..., 0] if isinstance(embedded, Tensor) else None


def _predicting(arguments: Kwargs) -> Tensor | None:
    """With no labels to go by: the real tokens, and the pad on the left from which the first of them is predicted."""
    mask = arguments.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        tokens = _tokens_in(arguments) if mask is None else None
        return None if tokens is None else torch.ones_like(tokens, dtype=torch.bool)
    real = mask != 0
    return real | (real.roll(-1, 1) & (real.cumsum(1) == 0))


def _replace_handles(output: Any, routed: _RouterLogits | None) -> Any:
    """The output with a tensor, or `SkippedLogits`, for each handle, and with its router logits wrapped."""
    if routed and type(output) in (tuple, list) and [isinstance(it, Tensor) and it.shape for it in output] == routed[0]:
        return type(output)(routed[1](output))
    if isinstance(output, LazyLogits):
        skipped = isinstance(output.source, DeferredHead) and output.source.fused and not output.source.real
        if skipped:
            return SkippedLogits()
        logits = output.real("they are returned, and no cross-entropy is taken of them")
        return logits.clone() if isinstance(logits, Logits) and not logits.is_whole_head() else logits
    if isinstance(output, dict):
        for key, value in list(output.items()):
            output[key] = _replace_handles(value, routed)
    elif isinstance(output, tuple | list):
        items = [_replace_handles(item, routed) for item in output]
        if any(new is not old for new, old in zip(items, output, strict=True)):
            return getattr(type(output), "_make", type(output))(items)
    elif dataclasses.is_dataclass(output) and not isinstance(output, type):
        for field in dataclasses.fields(output):
            object.__setattr__(output, field.name, _replace_handles(getattr(output, field.name), routed))
    return output
