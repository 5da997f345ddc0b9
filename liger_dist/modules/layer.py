"""The whole-layer path: run a layer from its description, as one autograd node on each side of its attention.

A small model is bound by the host's time for each call and node, and this form has a third of them. A half that cannot
be fused runs its own modules, alone.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from liger_dist._internals.autograd import keeps_order, needs_order
from liger_dist._internals.engines import is_fsdp_managed
from liger_dist._internals.modules import children, descendants, parameters
from liger_dist._internals.parallel import is_tensor_parallel
from liger_dist.engines.zero3 import children_muted
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.modules.attention import Attend, check_returns_no_weights, its_function, rope_tables
from liger_dist.modules.documents import check_tables, check_unobserved, tables_for, within_documents
from liger_dist.modules.experts import FusedExperts
from liger_dist.modules.halves import Blocks, Routed, blocks_of
from liger_dist.modules.known import KnownBlocks
from liger_dist.modules.steps import Step, run_steps, run_with_padded_attention, spread
from liger_dist.modules.warm_up import warm_up
from liger_dist.ops._dispatch import KERNEL_DTYPES, autocast_dtype
from liger_dist.patches.fused import NotFused, check_own_code
from liger_dist.patches.patch import Fusion, Patch, patch_of
from liger_dist.probe.attention import AttentionForm
from liger_dist.probe.dataflow import fill
from liger_dist.probe.layer import LayerForm, SublayerForm, describe, kind_of
from liger_dist.probe.samples import remembered
from liger_dist.probe.tokenwise import check_tokenwise, check_weights
from liger_dist.report import Declined, set_path, starred
from liger_dist.state.guard import Guard
from liger_dist.tokens.masks import Mask, with_dense

_IS_LIGHT = attrgetter("light")


@cache
def _remembering() -> "weakref.WeakSet[FusedLayer]":
    """The layers that hold modules and weights from call to call. They must not keep one alive that is replaced."""
    layers = weakref.WeakSet[FusedLayer]()

    def on_assignment(of_child: bool, module: nn.Module, name: str, new: object) -> None:
        old = (children if of_child else parameters)(module).get(name)
        for layer in list(layers) if old is not None and old is not new and not is_fsdp_managed(module) else ():
            layer.forget(of_child)

    register_module_module_registration_hook(partial(on_assignment, True))
    register_module_parameter_registration_hook(partial(on_assignment, False))
    return layers


def _forget(layer: "weakref.ref[FusedLayer]") -> None:
    if (found := layer()) is not None:
        found.forget(True)


class FusedLayer(Patch):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.is_unit = False  # of ZeRO-3
        found = (name for name, module in layer.named_modules() if patch_of(module, FusedExperts))
        self.experts = [name.replace(".base_layer", "") for name in found]  # their paths, outside PEFT's wrappers
        self._forms: dict[tuple[Any, ...], LayerForm] = {}
        self._known: dict[Any, Any] = {}  # what probes have shown
        self._blocks = KnownBlocks(layer)

    def install(self, fusion: Fusion | None = None, name: str = "") -> Self:
        super().install(fusion, name)
        self._blocks.install(self.fusion, name)
        return self

    def forget(self, modules: bool) -> None:
        """Let go of the weights, and perhaps of the `modules`, that earlier calls have found in the layer."""
        self._blocks.entries.clear()
        if modules:
            self._forms.clear()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_forms": {}, "_known": {}}

    def form(self, values: tuple[Any, ...], keywords: tuple[str, ...]) -> LayerForm:
        """`values` are the hidden states and the other arguments, of which the last are passed by `keywords`."""
        key = (keywords, *map(kind_of, values))
        form = self._forms.get(key)
        if form is None or form.outdated(self.module):
            self._blocks.entries.clear()
            if self not in _remembering():  # its model holds it still, if the layer is taken out
                _remembering().add(self)
                weakref.finalize(self.module, _forget, weakref.ref(self))
            form = self._forms[key] = describe(self.module, values, keywords)
        return form

    def usual_form(self) -> LayerForm:
        """Before any call is known: that of a call with nothing but the hidden states and RoPE's tables."""
        tensor, named = torch.empty(0), list(inspect.signature(type(self.module).forward).parameters.values())[2:]
        given: dict[str, Any] = {
            it.name: None for it in named if it.default is it.empty and it.kind < it.VAR_POSITIONAL
        }
        given |= {it.name: (tensor, tensor) for it in named if it.name == "position_embeddings"}
        return self.form((tensor, *given.values()), tuple(given))

    def expected(self, *dtypes: torch.dtype) -> list[tuple[SublayerForm, Blocks | Declined]]:
        """What each half would run as, in the first of the types that suits it. Raises `Declined` if there are none."""

        def best(half: SublayerForm) -> Blocks | Declined:
            found = (blocks_of(half, dtype) for dtype in dtypes)
            return next((it for it in found if isinstance(it, Blocks | Routed)), None) or blocks_of(half, dtypes[0])

        with children_muted(self.module):
            return [(half, best(half)) for half in self._halves(self.usual_form())]

    def _halves(self, form: LayerForm) -> Sequence[SublayerForm]:
        if self.previous is not None:
            raise Declined("something had replaced its forward before `apply`", "undo that")
        if not keeps_order():
            raise Declined("its gradients cannot be kept in order")
        if form.refusal is not None:
            raise Declined(form.refusal)
        return form.halves

    def report(self, outcomes: Sequence[tuple[Any, ...]] | Declined, *, aloud: bool = True) -> None:
        """Each outcome starts with a half's form, and its blocks or the reason why it has none."""
        whole, routed = not isinstance(outcomes, Declined), False
        if isinstance(outcomes, Declined):
            self.note("does not take the whole-layer path", str(outcomes), outcomes.remedy, aloud=aloud)
        for half, outcome, *_ in () if isinstance(outcomes, Declined) else outcomes:
            if isinstance(outcome, Routed):
                routed = True
            elif isinstance(outcome, Declined):
                whole, body = False, type(half.calls[half.body].module).__name__
                what = f"takes the whole-layer path without the half of its {body}, which runs its own modules"
                reason = outcome.under(self.fusion.config) if isinstance(outcome, NotFused) else outcome
                self.note(what, str(reason), reason.remedy, aloud=aloud)
        set_path(self.fusion.report, self.name, whole, routed)

    def prepared(
        self,
        args: tuple[Any, ...] | None,
        kwargs: dict[str, Any],
        mask: Mask | None,
        policy: CheckpointPolicy | None,
        x: Tensor,
    ) -> tuple[Callable[[CheckpointPolicy, Tensor], Any], bool]:
        """A call of the layer on `x` and `args`, or without those, on `hidden_states=x`; and whether only blocks run.

        `mask` is the one among the arguments. Without a scope it is stock's call. It holds the layer, for a recompute;
        and not `x`, or offloading that would free nothing.
        """
        steps: Any = None
        if mask is not None and mask.documents is None:
            args, kwargs = with_dense(args, kwargs, mask)
            x = x[:, :1].expand(*mask.shape, -1)  # in the shape that attention and RoPE's tables have
        if policy is not None or mask is not None:
            steps = self._steps(*spread(args, kwargs, x), mask, fused=policy is not None)
        if policy is not None and torch.is_grad_enabled():
            self.report(steps)
            if type(steps) is list and self.fusion.first_time((type(self.module), policy.level)):
                warm_up(policy, [(it.blocks, it.tables) for it in steps if isinstance(it.blocks, Blocks)], x)
        light = type(steps) is list and (mask is None or mask.documents is not None) and all(map(_IS_LIGHT, steps))
        return partial(run_steps if light else self._forward, self.module, steps, args, kwargs, mask), light

    def _forward(
        self,
        layer: nn.Module,
        steps: Any,
        args: Any,
        kwargs: dict[str, Any],
        mask: Any,
        policy: CheckpointPolicy,
        x: Tensor,
    ) -> Any:
        with self._muted():
            if type(steps) is not list or (mask is None and all(isinstance(it.blocks, Declined) for it in steps)):
                return self._stock_call(args, kwargs, x, mask)
            if mask is not None and mask.documents is None:
                return run_with_padded_attention(layer, steps, args, kwargs, mask.batch, policy, x)
            return run_steps(layer, steps, args, kwargs, mask, policy, x)

    def _muted(self) -> Any:
        return children_muted(self.module) if self.is_unit else nullcontext()

    def _stock_call(self, args: Any, kwargs: dict[str, Any], x: Tensor, mask: Mask | None = None) -> Any:
        """With a `mask`, this layer has turned out to differ from the one whose call was checked for all."""
        dropped = mask is not None and mask.batch.index is not None
        if mask is not None:
            args, kwargs = with_dense(args, kwargs, mask)
            x = mask.batch.refilled(x) if dropped else x
        out = self.stock(hidden_states=x, **kwargs) if args is None else self.stock(x, *args, **kwargs)
        return mask.batch.unpadded(out) if dropped else out  # type: ignore[union-attr]

    def check_documents(
        self, weights: Any, drop: bool, anew: bool, values: tuple[Any, ...], keywords: tuple[str, ...], mask: Mask
    ) -> Guard | None:
        """Raises `Declined` unless such a call can take `mask` as it is settled and, with `drop`, go without padding.

        Where it has no documents, the halves that attend are left to the caller, who gets the layer's guard.
        `weights()` gives the shapes of the weights, as they are outside any engine. Unless it is checked `anew`, an
        earlier verdict stands while the layer is unchanged: another layer has looked at what all of them share.
        """
        x, guard = values[0], self.guard() if drop else None
        dtype, padded = autocast_dtype(x) or x.dtype, mask.documents is None

        def check() -> None:
            with children_muted(self.module):
                halves = self._halves(self.form(values, keywords))
                for half in halves:
                    check_unobserved(half)
                    if not padded or half.attention is None:
                        self._within(half, values, mask, dtype)
                        if drop and isinstance(half.attention, AttentionForm) and half.attention.rope is not None:
                            check_tables(fill(half.attention.rope.args, values), mask)
                if guard is not None:
                    key = "tokenwise", x.shape[-1], padded, *form
                    remembered(guard, key, partial(self._check_tokenwise, halves, x.shape[-1], padded, weights))

        form = keywords, *map(kind_of, values)
        try:
            if guard is None or anew:
                check()
            else:
                remembered(guard, (dtype, x.device, mask.backend, mask.silent is None, padded, *form), check)
        except Declined as reason:
            raise Declined(f"in {starred(self.name)}, {reason}", reason.remedy) from None
        return guard

    def _check_tokenwise(self, halves: Sequence[SublayerForm], width: int, padded: bool, weights: Any) -> None:
        """What the blocks can run is tokenwise, and anything else is probed. With `padded`, attention need not be."""
        inside = descendants(self.module)
        if needs_order() and any(map(is_tensor_parallel, inside)):  # one rank may have a hook, say
            raise Declined("its weights are split among ranks, which would all have to drop it", "pack the rows")
        check_own_code(inside, self.fusion)
        check_weights(inside)
        for half in halves:
            own_code = all(isinstance(blocks_of(half, dtype), Declined) for dtype in KERNEL_DTYPES)
            if own_code and not (padded and half.attention is not None):
                check_tokenwise(half, width, weights)

    def _within(self, half: SublayerForm, values: tuple[Any, ...], mask: Mask, dtype: torch.dtype) -> Attend | None:
        if isinstance(half.attention, str):
            raise Declined(f"of its {type(half.calls[half.body].module).__name__}, {half.attention}")
        for index, call in enumerate(half.calls):
            given = fill((*call.args, *call.kwargs.values()), (*values, None))
            if any(it is mask for it in given) and (half.attention is None or index != half.body):
                raise Declined(f"its {type(call.module).__name__} reads the mask in a way of its own")
        return half.attention and within_documents(half.attention, values, mask, dtype, self._known)

    def _steps(
        self, values: tuple[Any, ...], keywords: tuple[str, ...], mask: Mask | None, fused: bool
    ) -> "list[Step] | Declined":
        x, autocast = values[0], autocast_dtype(values[0])
        obstacle = None if fused else Declined("it runs as stock")
        if x.ndim != 3 or not (x.is_cuda or x.is_cpu) or not x.numel():
            obstacle = Declined("its input is not (batch, length, width), on a GPU or a CPU")
        elif x.dtype not in KERNEL_DTYPES:
            obstacle = Declined("its input is not in bf16, fp16 or fp32", "train in one of those")
        elif autocast is not None and x.dtype not in (autocast, torch.float32):
            obstacle = Declined("its input has one 16-bit type, and autocast the other", "choose the same for both")
        try:
            halves = self._halves(self.form(values, keywords))
            if obstacle is not None and mask is None:
                return obstacle
            within = mask if mask is not None and mask.documents is not None else None
            return [self._step(half, values, within, autocast, obstacle) for half in halves]
        except Declined as reason:
            return reason.with_traceback(None)

    def _step(
        self, half: SublayerForm, values: tuple[Any, ...], mask: Mask | None, autocast: Any, obstacle: Any
    ) -> "Step":
        x, form, tables = values[0], half.attention, None
        blocks = obstacle or self._blocks.checked(half, x, autocast, self.is_unit)
        if mask is not None and type(blocks) is not Blocks:
            with self._muted():
                check_unobserved(half)
        attend = mask and self._within(half, values, mask, autocast or x.dtype)
        light = type(blocks) is Blocks and not blocks.fetches()
        if type(form) is not AttentionForm:
            return Step(half, blocks, None, attend, light)
        given = tables_for(form, values, mask)
        try:
            if type(blocks) is Blocks and blocks.heads is not None:
                check_returns_no_weights(form, values)
                tables = rope_tables(form, blocks.heads, x, given, self._known)
                attend = attend or its_function(form, values, x.device, autocast or x.dtype)
                light = light and attend.light
        except Declined as reason:
            blocks, light = reason.with_traceback(None), False
        return Step(half, blocks, tables, attend, light)
