"""Find a model's head, and call it with a fused op in place of its linear map."""

import inspect
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._internals import modules as inside
from liger_dist._internals.autograd import FORWARD_GRAD, keeps_order, version
from liger_dist._internals.engines import is_fsdp_managed, known_to_zero3
from liger_dist._internals.expert_parallel import exchanges_tokens
from liger_dist._internals.modes import unseen_by_selective_checkpoint
from liger_dist._internals.modules import foreign_hook, own_tensor, unwrapped, whole_shape
from liger_dist._types import Kwargs
from liger_dist.engines.zero3 import is_sharding_unit
from liger_dist.head.causal_loss import Divisor
from liger_dist.head.keywords import Keywords
from liger_dist.head.lazy import Origin, OwnLoss, Projected, lazy
from liger_dist.head.lazy.gradient import Join, Part
from liger_dist.head.lazy_logits import LazyLogits, LogitsRecipe, SkippedLogits, Source
from liger_dist.head.split import local, split_of
from liger_dist.head.wrapped import low_rank, merges_tokens, operands, route
from liger_dist.ops._cross_entropy import Options, head_cross_entropy
from liger_dist.ops._head import Head
from liger_dist.ops._layer import ORDINARY
from liger_dist.ops._linear import linear_is_plain
from liger_dist.ops._tokens import Labels
from liger_dist.patches.patch import Fusion, Patch, installing, is_stock, patch_of, patches
from liger_dist.report import Declined


class _Thread(threading.local):
    """The state of the calls that are under way in this thread. None of it is kept on the model."""

    def __init__(self) -> None:
        # No defaults on the class: torch 2.11's compiler would take those for the values.
        self.call: Any = None  # the innermost `ModelCall`
        self.request: Any = None  # a `Request` for the next one
        self.fusing: tuple[nn.Module, Callable[..., Tensor]] | None = None  # a head, and its forward just now


thread = _Thread()


def path_to_head(model: nn.Module) -> tuple[str, ...] | None:
    """The attribute names from `model` to its output layer, if it has one."""
    if not hasattr(type(model), "get_output_embeddings"):
        return None
    try:
        head = model.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):  # a composite model that asks a part without one
        return None
    name = next((name for name, module in model.named_modules() if module is head), "")
    return tuple(part for part in name.split(".") if not inside.is_wrapper_name(part)) if name else None


def is_task_model(module: nn.Module) -> bool:
    """Whether it has a head, or takes labels as a classifier does. A bare trunk does neither."""
    return path_to_head(module) is not None or "labels" in inspect.signature(type(module).forward).parameters


def is_sharded(module: nn.Module) -> bool:
    """Whether a call of it needs the other ranks."""
    return known_to_zero3(module) or is_fsdp_managed(module) or exchanges_tokens(module)


def modules_along(model: nn.Module, path: tuple[str, ...]) -> list[nn.Module]:
    """`model`, and each module down to the head, as they are now: adapters and engines may have replaced some."""
    modules = [model]
    for name in path:
        modules.append(getattr(unwrapped(modules[-1]), name))
    return modules


def obstacle(modules: list[nn.Module]) -> str | None:
    """Why the head at the end of `modules` cannot be fused."""
    try:
        *wrappers, head = route(modules[-1])
    except Declined as reason:
        return f"of the head, {reason}"
    linear = unwrapped(head) if is_sharding_unit(head) else head
    split = None if wrappers else split_of(linear)
    plain = type(linear).forward is nn.Linear.forward or merges_tokens(linear) or split is not None
    if not plain or type(linear).__call__ is not nn.Module.__call__:
        kind = f"{type(linear).__module__}.{type(linear).__name__}"
        return f"the head is a {kind} and no plain nn.Linear, and the fused loss would bypass it"
    if wrappers and (not inside.call_can_be_replaced() or any(map(_has_other_forward, wrappers))):
        return "the forward of the wrapper round the head has been replaced"
    if not linear_is_plain():
        return "nn.Linear.forward or F.linear has been replaced, and the fused loss would bypass that"
    if not _runs_stock_forward(linear, split is not None):
        return "the head's forward has been replaced"
    hooked = head is not linear or inside.any_hook(head) is not None
    if not FORWARD_GRAD or (hooked and not inside.call_can_be_replaced()) or not keeps_order():
        return "this release of torch lacks what that needs"
    if hook := next(filter(None, map(foreign_hook, modules[-1].modules())), None):
        return f"the hook {hook} on the head would see no logits"
    for module in modules[1:-1]:
        if module is not unwrapped(module) or is_sharding_unit(module):
            return "the head is wrapped inside a module that returns before the loss is computed"
        if hook := foreign_hook(module):
            return f"the hook {hook} on a module round the head would see no logits"
    return None


def _runs_stock_forward(linear: nn.Module, is_split: bool) -> bool:
    """Beneath our patch, if it has one. `split_of` has checked the forward of a split head."""
    if ours := patch_of(linear, _HeadForward):
        return ours.ensure_installed()
    return is_split or is_stock(linear, vars(linear).get(inside.forward_slot(linear)), Fusion())


def _has_other_forward(module: nn.Module) -> bool:
    found = vars(inner := unwrapped(module)).get("forward")
    return found is not None and not any(found == patch.entry for patch in patches(inner))


def intercept(head: nn.Module, fusion: Fusion) -> None:
    """From now on, a call of `head` is deferred wherever this thread's `ModelCall` says so."""
    wanted: list[tuple[nn.Module, type[Patch]]] = [(unwrapped(route(head)[-1]), _HeadForward)]
    if inside.call_can_be_replaced():
        wanted.append((head, _HeadCall))
    with installing:
        for module, kind in wanted:
            found = next((it for it in patches(module) if type(it) is kind), None)
            (found or kind(module).install(fusion)).ensure_installed()


class _HeadCall(Patch):
    """Comes before the head's hooks, with which an engine would gather its weight for nothing."""

    slot = inside.CALL.uses

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = thread.call
        handle = call.defer(args, kwargs) if call is not None and call.head is self.module else None
        return self.stock(*args, **kwargs) if handle is None else handle

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        return (self.previous or partial(inside.hooked_call, self.module))(*args, **kwargs)


class _HeadForward(_HeadCall):
    """Comes inside the hooks. It defers a call too, since torch.compile goes straight here where there are none."""

    slot = "forward"
    stock = Patch.stock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if thread.fusing is not None and thread.fusing[0] is self.module:
            return thread.fusing[1](*args, **kwargs)
        return super().__call__(*args, **kwargs)


class DeferredHead(Source):
    """A call of the head that the model has asked for and that has not happened yet."""

    def __init__(self, head: nn.Module, hidden: Tensor, scratch_mib: float, on_build: Callable[[str], None]) -> None:
        super().__init__()
        self._head, self._linear, self._hidden = head, unwrapped(route(head)[-1]), hidden
        self.positions = hidden.shape[:-1]
        self._version = None if hidden.is_inference() else version(hidden)
        self._on_build = on_build
        kind = hidden.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._grad_mode = torch.is_grad_enabled()
        # `out_features` can be stale after a resize. A weight that FSDP1 has flattened has only it to go by.
        linear: Any = self._linear.base_layer if merges_tokens(self._linear) else self._linear
        shape = () if (weight := own_tensor(linear, "weight")) is None else whole_shape(weight)
        self.split = split_of(self._linear)
        self.vocabulary = self.split.columns if self.split else shape[0] if len(shape) == 2 else linear.out_features
        self.classes = self.split.shard.classes if self.split else self.vocabulary  # what the labels may name
        self.scratch_mib = scratch_mib
        self.fused = self.closed = False  # whether a fused op has run, and whether the model's call has ended
        self._lora: tuple[Tensor, Tensor] | None = None  # in a fused call: see `low_rank`
        # Whether the caller is to get lazy logits, and whether it is expected to use them.
        self.is_lazy = self.is_read = False
        self.origin: Origin | None = None  # theirs, from the first fused call on
        self.head_input: Tensor | None = None  # in that call
        self._logits: Tensor | None = None

    def handle(self) -> LazyLogits:
        _, dtype, autocast = self._autocast
        hidden = self._hidden
        dtype = dtype if autocast and hidden.dtype != torch.float64 else hidden.dtype
        return LazyLogits(self, LogitsRecipe(hidden, dtype, hidden.device))

    def build(self, use: str) -> Tensor:
        if self.closed:
            SkippedLogits()._refuse()
        if self._grad_mode and not FORWARD_GRAD.value():
            raise RuntimeError(
                "the model hands its logits to an autograd function of its own, which the fused loss cannot follow; "
                'set "loss": false'
            )
        with torch.set_grad_enabled(self._grad_mode):  # a metric that is taken under `no_grad` makes no evaluation
            self._on_build(f"the model uses its logits in a way that needs them whole ({use})")
        return self._call(self._hidden)

    def _call(self, hidden: Tensor, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Call the head, with its hooks, as the model would have. `forward` takes the place of its linear map."""
        if self._version not in (None, None if self._hidden.is_inference() else version(self._hidden)):
            raise RuntimeError('the model changes its hidden states in place after the head; set "loss": false')
        outer = thread.call, thread.fusing
        thread.call, thread.fusing = None, (self._linear, forward) if forward else None
        try:
            unseen = unseen_by_selective_checkpoint() if forward else nullcontext()
            with torch.autocast(*self._autocast), torch.set_grad_enabled(self._grad_mode), unseen:
                self._lora = low_rank(self._head, hidden) if forward else None
                return (self._head if self._lora is None else route(self._head)[-1])(hidden)
        finally:
            (thread.call, thread.fusing), self._lora = outer, None

    def _with_head(self, hidden: Tensor, op: Callable[[Head], Tensor]) -> Tensor | None:
        """What the head's call returns with `op` in place of its product. None if the weight is of a special kind."""
        linear, kinds, ran = self._linear, [], []

        def forward(hidden: Tensor) -> Tensor:
            weight, bias = operands(linear) if self.split is None else map(local, operands(linear))
            kinds.append(type(weight).__name__)
            if type(weight) not in ORDINARY or type(hidden) is not Tensor:
                return F.linear(hidden, weight, bias)
            ran.append(True)
            head = Head.checked(hidden, weight, bias, hidden.shape[:-1])
            head = head if self.split is None else replace(head, shard=self.split.shard)
            return op(head if self._lora is None else head.widened(*self._lora))

        # Once on every rank, even with no labels: ZeRO-3 gathers the weight in this call, and the others wait for it.
        result = self._call(hidden, forward)
        if not ran:
            if kinds:  # or else `remove` has come since the head was deferred
                self._on_build(f"the head's weight is a {kinds[0]}, with a matrix product of its own")
            self.realise("", result if hidden is self._hidden else self._call(self._hidden))
            return None
        self.fused = True
        return result

    def fuse(self, logits: LazyLogits, op: Callable[[Head], Tensor], loss_arguments: object = None) -> Tensor | None:
        """`op` on the head and the handle's hidden states. None if the head's own product has had to run.

        With `loss_arguments`, the lazy logits keep the result as `Origin.own_loss`.
        """
        results, ports, sharded = list[Tensor](), list[Tensor](), is_sharded(self._linear)

        def run(head: Head) -> Tensor:
            results.append(op(head))
            if (whole := self._for_all_positions(head, logits.recipe.hidden)) is not None:
                is_kept = loss_arguments is not None and whole is head
                ports.append(self._first_port(whole, OwnLoss(results[0], loss_arguments) if is_kept else None))
            return Join.apply(*results, *ports) if ports and sharded else results[0]

        if (result := self._with_head(logits.recipe.hidden, run)) is None:
            return None
        if ports and self.origin is not None:
            result, port = Part.apply(result) if sharded else (result, ports[0])
            self._logits = self._lazy(port, self._hidden.device)
            self.origin.is_differentiated = result.requires_grad and loss_arguments is None
            if result.requires_grad and (self.is_read or sharded):
                self.origin.watch(result)
        return exact(result, results[0]).to(logits.recipe.device)

    def _first_port(self, head: Head, loss: OwnLoss | None = None) -> Tensor:
        """Make the `Origin` of the lazy logits, and the tensor through which their gradient reaches the head."""
        sharded, borrowed = is_sharded(self._linear), is_fsdp_managed(self._linear)
        self.origin = Origin(head, self.scratch_mib, self.is_read, sharded, borrowed, self.split)
        self.head_input = head.hidden
        return self.origin.first_port(head, loss)

    def _lazy(self, port: Tensor, device: torch.device | None = None) -> Tensor:
        assert self.origin is not None
        formula = Projected(self.origin, port if any(self.origin.needs) else None)
        return lazy(formula, (*self.positions, self.vocabulary), self.origin.dtype, device or self.origin.device)

    def _for_all_positions(self, head: Head, given: Tensor) -> Head | None:
        """The head for lazy logits, if there are to be any, from that for the hidden states that a loss has chosen."""
        if not self.is_lazy or self.origin is not None:
            return None
        hidden = self._hidden
        is_reshaped = given.numel() == hidden.numel() and given.is_contiguous() and hidden.is_contiguous()
        if given is hidden or (is_reshaped and given.data_ptr() == hidden.data_ptr()):
            return head
        return replace(head, hidden=hidden.to(head.hidden.device)) if self._lora is None else None

    def lazy_logits(self) -> Tensor | None:
        """At the end of the model's call, if it can have any.

        Where no loss has called the head, its call returns them, so that an engine hooks what it would in stock.
        """
        if self.is_lazy and not self.fused and not self.real:
            self._logits = self._with_head(self._hidden, lambda head: self._lazy(self._first_port(head)))
        return None if self.real else self._logits

    def loss(
        self,
        logits: LazyLogits,
        labels: Labels,
        options: Kwargs,
        divisor: Divisor = None,
        keywords: Keywords | None = None,
        loss_arguments: object = None,
    ) -> Tensor | None:
        more = {} if keywords is None else keywords.options
        settings = Options(**options, **more, **logits.recipe.transform)

        def op(head: Head) -> Tensor:
            tokens = labels.tokens(head.classes, head.hidden.device)
            result = head_cross_entropy(head, tokens, settings, self.scratch_mib, divisor=divisor)
            return keywords.take(result) if keywords and more else result

        return self.fuse(logits, op, loss_arguments)

    def cross_entropy(self, logits: LazyLogits, target: Any, **keywords: Any) -> Any:  # type: ignore[override]
        options: Kwargs = {key: keywords.pop(key) for key in keywords.keys() & {"reduction", "label_smoothing"}}
        options["class_weight"], ignore_index = keywords.pop("weight", None), keywords.pop("ignore_index", -100)
        indices = isinstance(target, Tensor) and not target.is_floating_point() and target.shape == logits.shape[:1]
        usual = all(value is None for value in keywords.values()) and torch.is_grad_enabled() == self._grad_mode
        if logits.ndim != 2 or not indices or not usual or self.closed or (self.split and not self.split.gathers):
            return NotImplemented
        loss = self.loss(logits, Labels(target, ignore_index), options)
        return NotImplemented if loss is None else loss.clone()  # never a view, which may not be changed in place


def exact(returned: Tensor, computed: Tensor) -> Tensor:
    """The value of `computed`, with the graph of `returned`, which is what became of it in an engine's hooks.

    FSDP may cast a module's output to 16 bits, too few for a loss or a log-probability.
    """
    if returned.dtype == computed.dtype:
        return returned
    returned = returned.to(computed.dtype)
    return computed.detach().to(returned.device) + (returned - returned.detach()).nan_to_num(0)
