"""Run each layer by its plan, at its activation level."""

import operator
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from functools import cache, partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_dist._internals.autograd import may_install_hooks, never_compiled, when_traced
from liger_dist._internals.modes import DISPATCH_MODES, selective_checkpoint
from liger_dist._internals.trainers import bare_checkpoint
from liger_dist._internals.transformers import CHECKPOINT
from liger_dist._types import Args, Kwargs
from liger_dist.config import Config, is_given
from liger_dist.engines.live import weights_of
from liger_dist.engines.zero3 import children_muted
from liger_dist.graphs.call import GraphedCall
from liger_dist.layers.call import CallForm, LayerCall
from liger_dist.layers.opaque import cover_adapters
from liger_dist.layers.plan import Plan, plan_layer, summarise, warm_up_blocks
from liger_dist.layers.rows import NeedsRows, rows_needed
from liger_dist.layers.weights import current_plan
from liger_dist.memory.checkpoint import Recompute, compiled_recompute
from liger_dist.memory.lean import Lean
from liger_dist.memory.offload import Offloader, check_host_memory
from liger_dist.memory.pending import expect_recompute
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.ops._sink import add_embedding_by_rows
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Fusion, Patch, patch_of
from liger_dist.patches.strict import is_enforced
from liger_dist.planner.fit import Fit
from liger_dist.probe.stacks import can_recompute, checkpoints_in_forward
from liger_dist.report import Declined, LayerSummary, note, record_layer, record_own_code
from liger_dist.state.guard import Guard
from liger_dist.tokens import masks
from liger_dist.tokens.cache import is_cache
from liger_dist.tokens.masks import Mask

_T = TypeVar("_T")
RECOMPUTING = ("layer", "offload", "fit")


class LayerPatch(Patch):
    """`alike` is the number of layers of its class, and `fit` chooses the levels of all of them."""

    without_gradients = False  # whether it has been called so, in its model's present call
    is_first = False  # of its stack
    is_unit = False  # of ZeRO-3

    def __init__(self, layer: nn.Module, alike: int, fit: Fit | None) -> None:
        super().__init__(layer)
        self.alike, self.fit, self.recomputable = alike, fit, can_recompute(layer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.removed:
            return self.stock(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._eager(args, kwargs)
        _note_compiled(self.fusion.key)
        layer, config = self.module, self.fusion.config
        if is_enforced(config, "activations") and config.activations in ("offload", "fit") and self._trains():
            self._miss_level(Declined('under torch.compile it runs at "layer"', "drop torch.compile"))
        recompute = config.activations not in ("keep", "lean") and self.recomputable and layer.training
        if (
            recompute
            and torch.is_grad_enabled()
            and not _checkpointed(layer)
            and not has_cache(*args, *kwargs.values())
        ):
            return compiled_recompute(self.stock, args, kwargs)
        return self.stock(*args, **kwargs)

    def _new_guard(self) -> Guard:
        cover_adapters(self.module, self.fusion, self.name)
        return super()._new_guard()

    def rows_needed(self, guard: Guard, form: CallForm, root: nn.Module) -> tuple[NeedsRows | None, ...]:
        """`root` is the module from which the shapes of its weights can be read."""
        return guard.remember(
            ("rows", form, self.fusion.named_kernels), rows_needed, self, form, partial(weights_of, root)
        )

    @never_compiled
    def _eager(self, args: Args, kwargs: Kwargs) -> Any:
        self.reached, layer = True, self.module
        others: Kwargs = kwargs if args else {"hidden_states": None} | kwargs
        hidden, *values = (*args, *others.values())
        call = LayerCall(self.stock, (None, *values), tuple(others))
        checkpointed = layer.training and getattr(layer, "gradient_checkpointing", False)
        if obstacle := _obstacle_to_levels(hidden) or (checkpointed and self.checkpoint_obstacle(args, kwargs)):
            self._miss_level(obstacle)
            hidden = _caught_up(hidden)
            if torch.is_grad_enabled():
                record_layer(self.fusion.report, self.name, self._summary_of(obstacle))
            if call.mask is None:
                args, kwargs = _with_hidden(hidden, args, kwargs)
                return self.call_muted(self.stock, *args, **kwargs)
            output = self._as_stock(call, hidden)
        else:
            output = self._fused(call, hidden, checkpointed)
        layout = call.mask and call.mask.layout
        return layout.returned(output, layout.refilled) if layout and layout.pads_between_layers else output

    def _fused(self, call: LayerCall, hidden: Tensor, checkpointed: bool) -> Any:
        (plan, call, hidden), config = self._planned(call, hidden, fused=True), self.fusion.config
        if self.is_first and hidden.grad_fn is not None:
            add_embedding_by_rows(hidden)
        if not torch.is_grad_enabled():
            self.without_gradients = True
            return self._run(plan, call, CheckpointPolicy("mlp", config.mlp_tile_tokens), hidden)
        record_layer(self.fusion.report, self.name, plan.summary)
        if checkpointed:
            note_checkpointing(self.fusion)
            if not is_given(config, "activations"):
                policy = Recompute(_stretched_tile(config, hidden), replay=False, within_documents=bool(call.mask))
                return self._run(plan, call, policy, hidden)
        if may_install_hooks():
            return self._at_level(plan, call, hidden)
        expect_recompute()
        level, reason = config.activations, "it runs inside a checkpoint or saved-tensor hooks of somebody else's"
        level = self._lower(level, reason, "take those away") if level in RECOMPUTING else level
        plain = CheckpointPolicy(level, config.mlp_tile_tokens)
        return self._noted(plain, self._run(plan, call, plain, hidden), reason)

    def _planned(self, call: LayerCall, hidden: Tensor, fused: bool) -> tuple[Plan, LayerCall, Tensor]:
        """The plan, with the call and the hidden states as it takes them."""
        mask = call.mask
        trunk = masks.thread.maker if mask is None else mask.layout.rules
        if mask is not None and isinstance(trunk, Layers) and not mask.layout.is_resolved:
            trunk.enter(call, hidden)
        lasting = trunk.guards.get(self) if isinstance(trunk, Layers) else None
        if mask is not None and not mask.layout.is_uniform:
            mask = (call := call.changed(partial(mask.layout.resolved, hidden.device))).mask
        guard, form = lasting or self.guard(), call.form(hidden)
        with_rows: tuple[bool, ...] = ()
        if mask is not None and form.drops_padding:
            with_rows = mask.layout.with_rows[self.name]
            if isinstance(trunk, Layers) and (lasting is None or form != trunk.forms[self]):
                trunk.check_form(self, guard, form)
        elif mask is not None and self._needs_dense_mask(guard, form, mask):
            call, mask = call.with_dense_mask(hidden.device), None
            form = call.form(hidden)
        key = form, with_rows, fused, self.is_unit, self.fusion.named_kernels
        plan, call.weights = current_plan(guard, key, self._plan, form, hidden, with_rows, fused)
        call.modules, call.guard, call.kinds = [*map(operator.call, guard.references)], guard, form.kinds
        if mask is not None and form.drops_padding:
            if plan.needs_rows:
                call.with_rows = call.with_dense_mask(hidden.device)
                call.with_rows.weights = call.weights
                call.with_rows.values = (*map(mask.layout.deferred, call.with_rows.values),)
            call.values = mask.layout.joined(call.values)
            hidden = mask.layout.unpadded(hidden) if hidden.shape[:2] == mask.shape else hidden
        return plan, call, hidden

    def _plan(self, form: CallForm, hidden: Tensor, with_rows: tuple[bool, ...], fused: bool) -> Plan:
        return self.call_muted(plan_layer, self, form, hidden, with_rows, fused)

    def _needs_dense_mask(self, guard: Guard, form: CallForm, mask: Mask) -> bool:
        """Where no padding is dropped, each layer decides that for itself."""
        needs = [*filter(None, self.rows_needed(guard, form, self.module))]
        if needs and (rules := mask.layout.rules) is not None:
            if form.has_recurrent_mask:
                rules.lets_documents_mix(needs[0].reason)
            elif mask.dense is not None:  # else stock builds none either
                rules.decline(False, needs[0].reason)
        return bool(needs)

    def _run(self, plan: Plan, call: LayerCall, policy: CheckpointPolicy, hidden: Tensor) -> Any:
        has_graph = torch.is_grad_enabled()
        if has_graph and (key := (type(self.reference()), policy.level)) not in self.fusion.warmed_up:
            self.fusion.warmed_up.add(key)
            warm_up_blocks(plan, call, policy, hidden)
        if has_graph and isinstance(trunk := masks.thread.maker, Layers) and trunk.graphed is not None:
            return trunk.graphed.run(self, self._eagerly, plan, call, policy, hidden)
        return self._eagerly(plan, call, policy, _caught_up(hidden))

    def _eagerly(self, plan: Plan, call: LayerCall, policy: CheckpointPolicy, hidden: Tensor) -> Any:
        if plan.needs_no_checkpoint:
            self._recompute_watch.release()
            return policy.run(partial(plan.run, call), hidden, True)
        if torch.is_grad_enabled() and policy.level != "keep":
            policy.guard = self.recompute_guard()
        return policy.run(partial(self.call_muted, plan.run, call), hidden, False)

    def _summary_of(self, obstacle: Declined) -> LayerSummary:
        if mode_obstacle():  # then nothing inside it is fused either
            return summarise(self, obstacle)._replace(line=f"{type(self.module).__name__} runs its own code")
        return self.guard().remember(("summary", str(obstacle)), self.call_muted, summarise, self, obstacle)

    def _as_stock(self, call: LayerCall, hidden: Tensor) -> Any:
        """At no level, with a mask. A plan may not call the layer's forward, so a checkpoint in that is made here."""

        def run(hidden: Tensor, *positional: object) -> Any:
            own = LayerCall(self.stock, (None, *positional, *call.values[count:]), call.keywords)
            plan, own, hidden = self._planned(own, hidden, fused=False)
            return self.call_muted(plan.run, own, CheckpointPolicy("keep", 0), hidden)

        layer, count = self.module, max(len(call.values) - len(call.keywords), 1)
        in_forward = _checkpointed(layer) and torch.is_grad_enabled() and checkpoints_in_forward(layer) and CHECKPOINT
        plan, _, hidden = self._planned(copy(call), hidden, fused=False)
        if in_forward and not plan.calls_forward and not has_cache(*call.values):  # which a recompute would fill again
            run = partial(getattr(layer, CHECKPOINT.uses), run)
        return run(hidden, *call.values[1:count])

    def call_muted(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Also in a recompute that is not ours, or ranks with and without a mask would differ in their collectives."""
        with children_muted(self.module) if self.is_unit else nullcontext():
            return function(*args, **kwargs)

    def _at_level(self, plan: Plan, call: LayerCall, hidden: Tensor) -> Any:
        config, fit = self.fusion.config, None if self.fit is None else self.fit.of(self.module)
        level = config.activations
        if level in RECOMPUTING and (obstacle := self._recompute_obstacle(call)):
            level = self._lower(level, *obstacle)
        if fit is not None:
            level = fit.level(self.module, hidden, call, plan.needs_rows, level == "fit" or not self.recomputable)
        if level == "offload" and not hidden.is_cuda:
            self.note('runs at "layer" and not at "offload"', "it is on no GPU, where nothing would be gained", "")
        policy: CheckpointPolicy
        if level in RECOMPUTING:
            if any(_outweighs(value, hidden) for value in call.values):
                reason = "a recompute needs its other arguments too, and one is far larger than the hidden states"
                self.note(f'may keep more at "{level}" than at "mlp"', reason, "compare the two")
            offloads = level == "offload" and hidden.is_cuda
            policy = Recompute(config.mlp_tile_tokens, self._offloader(hidden) if offloads else None)
        elif plan.needs_no_checkpoint and fit is None:  # the blocks rebuild by themselves, and need no recipes
            policy = CheckpointPolicy(level, config.mlp_tile_tokens)
        else:
            policy = Lean(level, config.mlp_tile_tokens, owner=fit)
        if fit is not None:
            if (graphed := _graphed_call()) is not None:
                graphed.keep_within(fit.spare(), hidden.device)
            return fit.run(policy, partial(self._run, plan, call, policy, hidden), hidden.device)
        output = self._run(plan, call, policy, hidden)
        return self._noted(policy, output, "it has no fused norm or gated MLP that could keep less")

    def _recompute_obstacle(self, call: LayerCall) -> tuple[str, str] | None:
        if not self.recomputable:
            return "only a GradientCheckpointingLayer is known to be safe to recompute", "derive it from that class"
        if not self.module.training:
            return "it is in eval mode", "call `model.train()`"
        return ("it is given a key-value cache", "pass use_cache=False") if has_cache(*call.values) else None

    def _lower(self, level: str, reason: str, remedy: str) -> str:
        self._miss_level(Declined(reason, remedy))
        self.note(f'goes no further than "mlp", though "{level}" was asked for', reason, remedy)
        return "mlp"

    def _trains(self) -> bool:
        """A frozen tower may be in eval mode while the rest trains."""
        return self.module.training and torch.is_grad_enabled()

    @never_compiled
    def _miss_level(self, reason: Declined) -> None:
        if self._trains():
            self.fail("activations", f'does not run at "{self.fusion.config.activations}"', str(reason), reason.remedy)

    def _noted(self, policy: CheckpointPolicy, output: Any, reason: str) -> Any:
        """Say so if the level has changed nothing in this call, though there will be a backward."""
        if policy.level in ("lean", "mlp") and policy.reached not in (policy.level, "mlp"):
            first = output[0] if isinstance(output, tuple | list) and output else output
            if getattr(first, "requires_grad", False):
                what = f'keeps as much at "{policy.level}" as at "{policy.reached}"'
                reason = reason if policy.trusts_versions else "code in it may change tensors through `.data`"
                self.note(what, reason, 'set "activations": "layer" to keep less')
        return output

    def checkpoint_obstacle(self, args: Args, kwargs: Kwargs) -> Declined | None:
        """Why transformers' checkpointing of this call must stay. Ours takes its place, and never nests in it."""
        stays = "transformers' gradient checkpointing stays in place of our levels, because "
        theirs = patch_of(self.module, CheckpointPatch)
        if self.removed or theirs is None or not (theirs.ensure_installed() and self.ensure_installed()):
            return Declined(stays + "it cannot be reached")
        if not is_given(self.fusion.config, "activations") and not theirs.is_plain():
            return Declined(stays + "it has options of its own", 'ask for a level with "activations"')
        if not torch.is_grad_enabled() or not may_install_hooks() or mode_obstacle():
            return Declined(stays + "it runs inside saved-tensor hooks of somebody else's", "take those away")
        if type(args[0] if args else kwargs.get("hidden_states")) is not Tensor or has_cache(*args, *kwargs.values()):
            return Declined(stays + "the layer is given a key-value cache, or no plain tensor", "pass no cache")
        return None

    def _offloader(self, hidden: Tensor) -> Offloader:
        offloader = offloader_of(hidden.device)
        if offloader.newest() is None:  # the first layer of a step
            check_host_memory(int(2.1 * hidden.nbytes * self.alike), offloader.pinned_bytes)
        return offloader


class Layers:
    """What a trunk's call offers to the layers that get its masks."""

    graphed: GraphedCall | None
    guards: Mapping[LayerPatch, Guard] = {}  # those that are known to hold until their layers run
    forms: Mapping[LayerPatch, CallForm] = {}  # of the layers' calls, as they were foreseen

    def enter(self, call: LayerCall, hidden: Tensor) -> None:
        """The first layer that gets a mask has them all resolved."""
        raise NotImplementedError

    def check_form(self, layer: LayerPatch, guard: Guard, form: CallForm) -> None:
        """With the padding dropped: raises an error if the layer turns out to need more of it than was foreseen."""
        raise NotImplementedError


class CheckpointPatch(Patch):
    """The function that a layer checkpoints with. transformers 5.17 calls it round the forward, and 5.27 inside it."""

    slot = CHECKPOINT.uses

    def __call__(self, function: Any, *args: Any, **options: Any) -> Any:
        layer = None if torch.compiler.is_compiling() else patch_of(self.module, LayerPatch)
        if layer and (current_policy() or layer.checkpoint_obstacle(args, getattr(function, "keywords", {})) is None):
            return function(*args)
        if layer and args:
            args = _caught_up(args[0]), *args[1:]
        if layer:  # LLaMA-Factory's checkpoint asks the function for its module
            muted = partial(layer.call_muted, function)
            function = MethodType(lambda _, /, *args, **kwargs: muted(*args, **kwargs), self.module)
        return self.previous(function, *args, **options)

    def _replaces(self, found: Any) -> bool:
        return True  # `gradient_checkpointing_enable` may be called at any time

    def is_plain(self) -> bool:
        given = bare_checkpoint(self.previous)
        function, keywords = bare_checkpoint(getattr(given, "func", None)), getattr(given, "keywords", {})
        return function is checkpoint and keywords.keys() <= {"use_reentrant", "early_stop"}


def note_checkpointing(fusion: Fusion, *, aloud: bool = True) -> None:
    if is_given(fusion.config, "activations"):
        what = f'"activations": "{fusion.config.activations}" takes the place of transformers\' gradient checkpointing'
        note(
            fusion.report, f'{what}; to keep only each layer\'s input, leave "activations" out.', aloud=aloud, topic=""
        )
    else:
        what = "transformers' gradient checkpointing is on, so each layer keeps only its input and is recomputed"
        note(fusion.report, f'{what}; to spend memory on speed, set "activations": "fit".', aloud=aloud, topic="")


@when_traced
def _note_compiled(key: str) -> None:
    report = Fusion.by_key[key].report
    what = "Under torch.compile the layers run their own code, for the compiler to fuse"
    what += ', and every level beyond "lean" runs as "layer", with no budget'
    note(report, f"{what}; drop it to use ours.", topic=next(reversed(report._layers), None))
    for name in report._layers:
        record_own_code(report, name)


def _graphed_call() -> GraphedCall | None:
    return masks.thread.maker.graphed if isinstance(masks.thread.maker, Layers) else None


def _caught_up(hidden: Any) -> Any:
    """The true hidden states, for a layer that goes another way than into a span of graphed layers."""
    return hidden if (graphed := _graphed_call()) is None else graphed.caught_up(hidden)


def _with_hidden(hidden: object, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if args:
        return (hidden, *args[1:]), kwargs
    return args, {name: hidden if name == "hidden_states" else it for name, it in kwargs.items()}


def _obstacle_to_levels(hidden: object) -> Declined | None:
    if type(hidden) is not Tensor:
        return Declined("its input is no plain tensor, so no level applies either")
    if DISPATCH_MODES.value() and selective_checkpoint():
        return Declined("a checkpoint's policy chooses among its ops", "take that away, and set a level")
    return mode_obstacle()


def _stretched_tile(config: Config, hidden: Tensor) -> int:
    """Where a level sets no bound, the default gives way by half: a second tile adds a sixth to the host's time."""
    tile, tokens = config.mlp_tile_tokens, hidden.shape[:-1].numel()
    return tokens if tile < tokens <= 1.5 * tile and not is_given(config, "mlp_tile_tokens") else tile


def _checkpointed(layer: nn.Module) -> bool:
    return layer.training and bool(getattr(layer, "gradient_checkpointing", False))


def _outweighs(value: Any, hidden: Tensor) -> bool:
    """A mask does not count: all layers share it."""
    return type(value) is Tensor and value.ndim < 4 and value.untyped_storage().nbytes() > 4 * hidden.nbytes


def has_cache(*values: object) -> bool:
    return any(is_cache(type(value)) for value in values)


offloader_of = cache(Offloader)
