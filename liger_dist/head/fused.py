"""The loss head: the model's own forward runs, and its head and cross-entropy become one op."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._internals.autograd import may_be_checkpointed, needs_order, never_compiled, version
from liger_dist._internals.modes import has_no_values, is_exporting
from liger_dist._internals.modules import own_tensor, unwrapped
from liger_dist._internals.subclass import has_wrappers
from liger_dist._internals.transformers import LOSS_FUNCTION
from liger_dist._types import Args, Kwargs
from liger_dist.head.call import DeferredHead, intercept, is_sharded, modules_along, obstacle, thread
from liger_dist.head.causal_loss import LossFunction, counted, has_stock_loss, own_loss, targets
from liger_dist.head.keywords import Keywords
from liger_dist.head.lazy import Logits, Padding, Uses
from liger_dist.head.lazy_logits import LazyLogits, SkippedLogits
from liger_dist.head.split import all_fuse, split_of
from liger_dist.head.warm_up import warm_up
from liger_dist.ops._tokens import Labels
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Patch, patch_of
from liger_dist.report import Declined, note, reviewing
from liger_dist.state.guard import Guard

_Routed = tuple[list[torch.Size], Callable[[Sequence[Tensor]], Sequence[Tensor]]]
_READS_PADDING = Declined(
    "the script reads the logits at the padding", 'set "unpad": "always", if any values there will do'
)
_MAY_READ_PADDING = Declined(
    "a sharded model could not run again if the script read its logits at the padding",
    "pass skip_logits=True if it never does, or use `liger_dist.logprobs`",
)


@dataclasses.dataclass
class Request:
    """What a caller asks of one model's next call in this thread, past whatever wraps the model."""

    patch: "FusedLoss"
    skip: bool | None = None  # whether to build no logits: a trainer knows better than the training mode does
    consumer: Callable[[Any], Tensor] | None = None  # turns the logits, lazy or real, into what replaces them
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

    def _state(self) -> dict[str, Any]:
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
                return self._within(ModelCall(self, kwargs["labels"], args, kwargs, request, alone=True), args, kwargs)
            skips = self._acts() and (self._skips_unasked(labels, kwargs) if skip_logits is None else skip_logits)
            if not skips or (labels is None and not self._may_be_lazy()):
                if skip_logits is None and torch.is_grad_enabled() and not torch.compiler.is_compiling():
                    self._note_logits(labels is not None)
                if isinstance(labels, Tensor) and needs_order() and not torch.compiler.is_compiling():
                    all_fuse(modules_along(self.module, self.path)[-1], False, labels.device)
                if thread.call is None and request is None:
                    return self.stock(*args, **kwargs)
                return self._within(None, args, kwargs)
        return self._within(ModelCall(self, labels, args, kwargs, request, asked=bool(skip_logits)), args, kwargs)

    def _skips_unasked(self, labels: Any, kwargs: Kwargs) -> bool:
        """Without gradients and labels a call evaluates or generates, and its logits may be kept for long."""
        if labels is not None or torch.is_grad_enabled():
            return self.skips_logits() and not self.uses.trains_on_whole
        generates = kwargs.get("use_cache") or kwargs.get("past_key_values") is not None
        return thread.request is not None and self in thread.request.teachers and not generates

    def can_be_lazy(self) -> bool:
        """Whether `skip_logits=True` would get lazy logits now."""
        modules = modules_along(self.module, self.path)
        return self._acts() and self._may_be_lazy() and obstacle(modules) is None and mode_obstacle() is None

    def _may_be_lazy(self) -> bool:
        """A checkpoint's two runs must be alike, and what is learnt of the script between them changes a call."""
        if torch.compiler.is_compiling() or torch.is_anomaly_enabled() or may_be_checkpointed() or not has_wrappers():
            return False
        return split_of(modules_along(self.module, self.path)[-1]) is None

    @never_compiled(recursive=False)  # the trunk inside may still be compiled
    def _within(self, call: "ModelCall | None", args: Args, kwargs: Kwargs) -> Any:
        """A call from inside this one, by a hook say, starts afresh."""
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
        if not self._acts() or (request is not None and request.skip is False):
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
        """Whether the loss can be computed now, for a caller who passes `shift_labels` alone and then asks
        `loss_function`. It gets a handle for logits, since it may also want those, which FSDP1 could no longer give."""
        if not isinstance(kwargs.get("shift_labels"), Tensor) or not self._acts() or torch.compiler.is_compiling():
            return False
        if "shift_labels" in self.names:  # then the forward has a use of its own for them
            return False
        as_dict = kwargs.get("return_dict") is not False and getattr(self.module.config, "return_dict", False)
        wanted = self.skips_logits() and torch.is_grad_enabled() and "labels" in self.names[len(args) :] and as_dict
        flat = any(not isinstance(it, nn.Parameter) or "Flat" in type(it).__name__ for it in _head_weights(self))
        return bool(wanted and LOSS_FUNCTION and has_stock_loss(self.module) and not flat)

    @property
    def as_liger(self) -> bool:
        """Whether it was patched under Liger's names, so that a call's `Keywords` are honoured."""
        return self.fusion.liger_flags is not None

    def _acts(self) -> bool:
        """One that is only lent to a request leaves the calls of other threads alone."""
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


def _head_weights(patch: FusedLoss) -> list[Any]:
    head = modules_along(patch.module, patch.path)[-1]
    return [it for it in (own_tensor(unwrapped(head), "weight"), *head.parameters()) if it is not None]


class ModelCall:
    """One forward that defers `head`, unless there is a `reason`.

    `alone` says that `shift_labels` has no labels, and `asked` that the caller has passed `skip_logits=True`.
    """

    @never_compiled
    def __init__(
        self,
        patch: FusedLoss,
        labels: Any,
        args: Args,
        kwargs: Kwargs,
        request: Any,
        alone: bool = False,
        asked: bool = False,
    ) -> None:
        self._alone = alone
        shift_labels = kwargs.get("shift_labels")
        self._given, self._labels, self._needed = (args, kwargs), (labels, shift_labels), request and request.needed
        self.dropped = False  # whether the trunk has run without the padding
        self.second_run: Callable[..., Any] | None = None  # then the trunk says how it can run again
        self.keeps_padding: Declined | None = None  # why it does, for the sake of the logits
        self.is_on_trial = False  # whether that is only to learn if they are read there
        self.guard: Guard | None = None  # of the model's own code as the call began, if its rows may be joined
        self._routed: _Routed | None = None
        self.patch, self.sources = patch, list[DeferredHead]()
        self.consumer = None if request is None else request.consumer
        self.early: tuple[tuple[Any, ...], Labels] | None = None
        modules = modules_along(patch.module, patch.path)
        owners = [it for it in modules[:-1] if has_stock_loss(it)]
        self.keywords = Keywords(kwargs if owners else {}, patch.names, patch.as_liger)
        owners = owners if self.consumer is None and labels is not None and LOSS_FUNCTION else []
        self.reason = obstacle(modules) if self.consumer or labels is None else patch.reason_to_skip()
        self._is_read = self.consumer is None and (labels is None or bool(request and request.reads_logits))
        given = labels if self._needed is None else self._needed
        given = _tokens_in(self.arguments()) if given is None else given
        if self.reason is None and (mode := mode_obstacle()):
            self.reason = str(mode)
        elif self.reason is None and isinstance(given, Tensor) and has_no_values(given):
            self.reason = "the batch is fake, or on `meta`"
        if isinstance(given, Tensor) and not all_fuse(modules[-1], self.reason is None, given.device):
            self.reason = self.reason or "another rank that has a part of the head builds the logits"
        self.head = modules[-1] if self.reason is None else None
        for module in owners if self.reason is None or self.keywords.options else ():
            (patch_of(module, _LazyLoss) or _LazyLoss(module).install(patch.fusion)).ensure_installed()
        if self.reason is not None:
            patch.set_aside(self.reason)
            return
        intercept(modules[-1], patch.fusion)
        if self.consumer is None and (patch.uses.reads_padding or (self._is_read and not asked)):
            self._plan_padding(is_sharded(modules[-1]) or (needs_order() and is_sharded(patch.module)))
        if patch.fusion.config.unpad and (patch.fusion.replays or self.arguments().get("attention_mask") is not None):
            self.guard = patch.guard()
        cold = isinstance(given, Tensor) and given.is_cuda and torch.is_grad_enabled()
        if cold := cold and ModelCall not in patch.fusion.warmed_up:
            patch.fusion.warmed_up.add(ModelCall)
            warm_up(modules[-1], given)
        # Not while its kernel compiles, which the layers' would then have to wait for.
        if owners and isinstance(labels, Tensor) and (alone or not cold):
            self.early = _identity(labels, shift_labels, -100), _shifted(labels, shift_labels, -100)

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

    def arguments(self) -> dict[str, Any]:
        return dict(zip(self.patch.names, self._given[0], strict=False)) | self._given[1]

    def wrap_router_logits(
        self, logits: Sequence[Tensor], wrap: Callable[[Sequence[Tensor]], Sequence[Tensor]]
    ) -> None:
        """Where the model returns them, its caller gets what `wrap` makes of them.

        They are known by their shapes, since an engine's hook on the trunk gives the model other tensors.
        """
        self._routed = [it.shape for it in logits], wrap

    def needed(self) -> Tensor | None:
        """The positions whose logits count."""
        if self.keeps_padding:
            return None
        if self._needed is None and self.consumer is None and not self._alone:
            if isinstance(self._labels[0], Tensor):
                self._needed = counted(self.patch.module, *self._labels)
            elif self._labels[0] is None:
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
        source.is_lazy = self.consumer is None and not self._alone and source.split is None and has_wrappers()
        source.is_read = self._is_read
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
        handle: Any = output.get("logits") if self._alone else None
        output = self.keywords.added_to(_replace_handles(output, self._routed))
        for name in self.keywords.unread:
            what = f"`{name}` has no effect on the model's loss, though it has under Liger Kernel"
            remedy = "give it to `compat.LigerFusedLinearCrossEntropyLoss`"
            remedy = (
                remedy if self.patch.as_liger else "patch the model last with `compat.apply_liger_kernel_to_<type>`"
            )
            note(self.patch.fusion.report, f"{what}; {remedy}.", topic="")
        if self._alone and not self.keywords.options and isinstance(output.get("logits"), SkippedLogits):
            asked = _identity(*self._labels, -100), self._given[1].get("num_items_in_batch"), self.early
            output["logits"], handle.source.returned = handle, (returned := [(output, handle.recipe, *asked)])
            if output["loss"].requires_grad:  # or the output and its handle would keep each other alive
                output["loss"].register_hook(lambda _: returned.clear())
        if self.reason is None and not self.sources:
            self.patch.set_aside(self.patch.unreached)
        elif self.reason is None and is_fused:
            self.patch.set_aside(None)
        return output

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


def _head_input(patch: FusedLoss, place: int, /, **arguments: Any) -> dict[str, Tensor]:
    call = _SecondCall(patch, arguments.get("labels"), (), arguments, None, asked=True)
    return {"logits": patch._within(call, (), arguments)[place]}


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


class _LazyLoss(LossFunction):
    """transformers' `ForCausalLMLoss`, with labels that were counted before the trunk ran."""

    def loss(self, logits: Any, vocab_size: int, labels: tuple[Any, ...], divisor: Any) -> Tensor | None:
        loss = _fused_loss(logits, vocab_size, labels, divisor) if isinstance(logits, LazyLogits) else None
        if loss is not None or thread.call is None or not thread.call.keywords.options:
            return loss
        logits = logits.real("loss_function") if isinstance(logits, LazyLogits) else logits
        return thread.call.keywords.loss_of(logits, vocab_size, labels, divisor)


@never_compiled
def _fused_loss(logits: LazyLogits, vocab_size: int, labels: tuple[Any, ...], divisor: Any) -> Tensor | None:
    source: Any = logits.source
    if source.real or vocab_size != (source.split.shard.classes if source.split else source.vocabulary):
        return None
    if source.closed:
        return _returned_loss(logits, labels, divisor, *source.returned[0]) if source.returned else None
    early, keywords = (None, None) if thread.call is None else (thread.call.early, thread.call.keywords)
    labelled = early[1] if early is not None and early[0] == _identity(*labels) else _shifted(*labels)
    rows = logits.reshape(-1, logits.source.vocabulary)
    if not (
        isinstance(rows, LazyLogits) and isinstance(rows.source, DeferredHead) and labelled.shape == rows.shape[:1]
    ):
        return None
    loss = rows.source.loss(rows, labelled, {"reduction": "mean" if divisor is None else "sum"}, divisor, keywords)
    # No view: Trainer multiplies it in place, which takes FSDP's backward hook off a view.
    return None if loss is None else loss.reshape(getattr(divisor, "shape", ())).clone()


def _returned_loss(logits: LazyLogits, labels: Any, divisor: Any, output: Any, recipe: Any, *then: Any) -> Any:
    """The loss that the forward has computed, if this is the same question, but for the divisor."""
    identity, divided_by, (_, labelled) = then
    same = logits.recipe.hidden is recipe.hidden and logits.recipe.transform == recipe.transform
    if not same or labels[1] is None or _identity(*labels) != identity:
        return None
    count = max(labelled.count(), 1)
    factor = (count if divided_by is None else divided_by) / (count if divisor is None else divisor)
    return output["loss"] * (factor.to(output["loss"].device) if isinstance(factor, Tensor) else factor)


def _replace_handles(output: Any, routed: "_Routed | None") -> Any:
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


def _shifted(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Labels:
    return Labels(targets(labels, shift_labels, ignore_index).reshape(-1), ignore_index, early=True)


def _identity(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> tuple[Any, ...]:
    """Equal only for the same tensor, unchanged. An inference tensor has no version, so it never is."""
    tensor = labels if shift_labels is None else shift_labels
    return id(tensor), object() if tensor.is_inference() else version(tensor), shift_labels is None, ignore_index
