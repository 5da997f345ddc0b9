"""Run each layer at its activation level."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_dist._internals.autograd import may_install_hooks, never_compiled, when_traced
from liger_dist._internals.modes import selective_checkpoint
from liger_dist._internals.transformers import CHECKPOINT
from liger_dist.config import Config, is_given
from liger_dist.memory.checkpoint import Recompute, compiled_recompute
from liger_dist.memory.lean import Lean
from liger_dist.memory.offload import Offloader, check_host_memory
from liger_dist.memory.pending import expect_recompute
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.modules.layer import FusedLayer
from liger_dist.modules.steps import spread
from liger_dist.ops._accumulation import add_embedding_by_rows
from liger_dist.patches.modes import mode_obstacle
from liger_dist.patches.patch import Fusion, Patch, patch_of
from liger_dist.patches.strict import is_enforced
from liger_dist.planner.fit import Fit
from liger_dist.probe.stacks import can_recompute, checkpoints_in_forward
from liger_dist.report import Declined, looked_at, note, set_path
from liger_dist.tokens.masks import Mask, with_dense

RECOMPUTING = ("layer", "offload", "fit")
_NO_CACHE = (Tensor, tuple, list, dict, str, int, float, type(None))


class LayerPatch(FusedLayer):
    """`alike` is the number of layers of its class, and `fit` plans for all of them."""

    without_gradients = False  # whether it has been called so, in its model's present call
    is_first = False  # of its stack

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
        if recompute and torch.is_grad_enabled() and not _checkpointed(layer) and not has_cache(args, kwargs):
            return compiled_recompute(self.stock, args, kwargs)
        return self.stock(*args, **kwargs)

    @never_compiled
    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.reached, layer, config = True, self.module, self.fusion.config
        mask = None
        looked_at(self.name)
        if Mask in map(type, (*args, *kwargs.values())):
            args, kwargs, mask = self._resolved(args, kwargs)
        hidden: Any = args[0] if args else kwargs.get("hidden_states")
        call, level = partial(self._run, *_besides_hidden(args, kwargs), mask), config.activations
        if obstacle := _obstacle_to_levels(hidden):
            if torch.is_grad_enabled():
                self._miss_level(obstacle)
                self.report(obstacle)
            return self.stock(*args, **kwargs) if hidden is None else self._as_stock(args, kwargs, mask, hidden)
        if self.is_first and hidden.grad_fn is not None:
            add_embedding_by_rows(hidden)
        if _checkpointed(layer):
            if obstacle := self.checkpoint_obstacle(args, kwargs):
                self._miss_level(obstacle)
                self.report(obstacle) if torch.is_grad_enabled() else None
                return self._as_stock(args, kwargs, mask, hidden)
            note_checkpointing(self.fusion)
            if not is_given(config, "activations"):
                tile, documents = _stretched_tile(config, hidden), mask is not None and mask.documents is not None
                return call(Recompute(tile, replay=False, within_documents=documents), hidden)
        if not torch.is_grad_enabled():
            self.without_gradients = True
            return call(CheckpointPolicy("mlp", config.mlp_tile_tokens), hidden)
        if not may_install_hooks():
            expect_recompute()
            reason = "it runs inside a checkpoint or saved-tensor hooks of somebody else's"
            policy = CheckpointPolicy(
                self._lower(level, reason, "take those away") if level in RECOMPUTING else level, config.mlp_tile_tokens
            )
            return self._noted(policy, call(policy, hidden), reason)
        return self._at_level(call, hidden, args, kwargs)

    def _as_stock(self, args: tuple[Any, ...], kwargs: dict[str, Any], mask: Mask | None, hidden: Tensor) -> Any:
        """At no level. With a mask the layer's forward is not called, so a checkpoint that lies in it is made here."""
        layer, others = self.module, _besides_hidden(args, kwargs)
        if mask is None or not (_checkpointed(layer) and torch.is_grad_enabled() and checkpoints_in_forward(layer)):
            return self._run(*others, mask, None, hidden)
        if CHECKPOINT and not has_cache(args, kwargs):  # which a recompute would fill again
            forward, _ = self.prepared(*others, mask, None, hidden)
            return getattr(layer, CHECKPOINT.uses)(partial(forward, CheckpointPolicy("keep", 0)), hidden)
        return self.call_muted(self._stock_call, *others, hidden, mask)

    def call_muted(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Also in a recompute that is not ours, or ranks with and without a mask would differ in their collectives."""
        with self._muted():
            return function(*args, **kwargs)

    def _run(
        self, args: Any, kwargs: dict[str, Any], mask: Mask | None, policy: CheckpointPolicy | None, hidden: Tensor
    ) -> Any:
        forward, only_blocks = self.prepared(args, kwargs, mask, policy, hidden)
        if policy is None or only_blocks or policy.level == "keep" or not torch.is_grad_enabled():
            self._watch.release() if self._watch else None
            return (policy or CheckpointPolicy("keep", 0)).run(forward, hidden, only_blocks)
        policy.guard = self.guard(exact=False)
        return policy.run(forward, hidden, False)

    def _resolved(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any], Mask | None]:
        """With stock's mask unless there are documents or padding is dropped. The first layer decides."""
        mask = next(value for value in (*args, *kwargs.values()) if type(value) is Mask)
        hidden, batch = args[0] if args else kwargs["hidden_states"], mask.batch
        batch.resolve(*spread(*_besides_hidden(args, kwargs), hidden), mask)
        if mask.documents is None and batch.index is None:
            return *with_dense(args, kwargs, mask), None
        if batch.index is None or hidden.shape[:2] != batch.shape:
            return args, kwargs, mask
        hidden = batch.unpadded(hidden)
        return ((hidden, *args[1:]), kwargs, mask) if args else (args, kwargs | {"hidden_states": hidden}, mask)

    def _at_level(self, call: Any, hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer, config, fit = self.module, self.fusion.config, self.fit
        level = config.activations
        if level in RECOMPUTING and (obstacle := self._recompute_obstacle(args, kwargs)):
            level = self._lower(level, *obstacle)
        if fit is not None:
            level = fit.level(
                layer, hidden, (*args, *kwargs.values()), may_recompute=level == "fit" or not self.recomputable
            )
        if level == "offload" and not hidden.is_cuda:
            self.note('runs at "layer" and not at "offload"', "it is on no GPU", "nothing is gained on a CPU")
        policy: Lean | Recompute
        if level in RECOMPUTING:
            if any(_outweighs(value, hidden) for value in (*args, *kwargs.values()) if value is not hidden):
                reason = "a recompute needs its other arguments too, and one is far larger than the hidden states"
                self.note(f'may keep more at "{level}" than at "mlp"', reason, "compare the two")
            policy = Recompute(
                config.mlp_tile_tokens, self._offloader(hidden) if level == "offload" and hidden.is_cuda else None
            )
        else:
            policy = Lean(level, config.mlp_tile_tokens, owner=fit)
        if fit is not None:
            return fit.run(policy, partial(call, policy, hidden), hidden.device)
        return self._noted(policy, call(policy, hidden), "it has no fused norm or gated MLP that could keep less")

    def _recompute_obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, str] | None:
        if not self.recomputable:
            return "only a GradientCheckpointingLayer is known to be safe to recompute", "derive it from that class"
        if not self.module.training:
            return "it is in eval mode", "call `model.train()`"
        return ("it is given a key-value cache", "pass use_cache=False") if has_cache(args, kwargs) else None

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

    def checkpoint_obstacle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Declined | None:
        """Why transformers' checkpointing of this call must stay. Ours takes its place, and never nests in it."""
        stays = "transformers' gradient checkpointing stays in place of our levels, because "
        theirs = patch_of(self.module, CheckpointPatch)
        if self.removed or theirs is None or not (theirs.ensure_installed() and self.ensure_installed()):
            return Declined(stays + "it cannot be reached")
        if not is_given(self.fusion.config, "activations") and not theirs.is_plain():
            return Declined(stays + "it has options of its own", 'ask for a level with "activations"')
        if not torch.is_grad_enabled() or not may_install_hooks() or mode_obstacle():
            return Declined(stays + "it runs inside saved-tensor hooks of somebody else's", "take those away")
        if type(args[0] if args else kwargs.get("hidden_states")) is not Tensor or has_cache(args, kwargs):
            return Declined(stays + "the layer is given a key-value cache, or no plain tensor", "pass no cache")
        return None

    def _offloader(self, hidden: Tensor) -> Offloader:
        offloader = offloader_of(hidden.device)
        if offloader.newest() is None:  # the first layer of a step
            check_host_memory(int(2.1 * hidden.nbytes * self.alike), offloader.pinned_bytes)
        return offloader


class CheckpointPatch(Patch):
    """The function that a layer checkpoints with. transformers 5.17 calls it round the forward, and 5.27 inside it."""

    slot = CHECKPOINT.uses

    def __call__(self, function: Any, *args: Any, **options: Any) -> Any:
        layer = None if torch.compiler.is_compiling() else patch_of(self.module, LayerPatch)
        if layer and (current_policy() or layer.checkpoint_obstacle(args, getattr(function, "keywords", {})) is None):
            return function(*args)
        return self.previous(partial(layer.call_muted, function) if layer else function, *args, **options)

    def _replaces(self, found: Any) -> bool:
        return True  # `gradient_checkpointing_enable` may be called at any time

    def is_plain(self) -> bool:
        keywords = getattr(self.previous, "keywords", {})
        return getattr(self.previous, "func", None) is checkpoint and keywords.keys() <= {"use_reentrant", "early_stop"}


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
    note(report, f"{what}; drop it to use ours.", topic=next(reversed(report._whole), None))
    for name in report._whole:
        set_path(report, name, False)


def _obstacle_to_levels(hidden: object) -> Declined | None:
    if type(hidden) is not Tensor:
        return Declined("its input is no plain tensor, so no level applies either")
    if selective_checkpoint():
        return Declined("a checkpoint's policy chooses among its ops", "take that away, and set a level")
    return mode_obstacle()


def _besides_hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...] | None, dict[str, Any]]:
    """No `args` at all where the hidden states came by keyword."""
    return (args[1:], kwargs) if args else (None, {key: it for key, it in kwargs.items() if key != "hidden_states"})


def _stretched_tile(config: Config, hidden: Tensor) -> int:
    """Where a level sets no bound, the default gives way by half: a second tile adds a sixth to the host's time."""
    tile, tokens = config.mlp_tile_tokens, hidden.shape[:-1].numel()
    return tokens if tile < tokens <= 1.5 * tile and not is_given(config, "mlp_tile_tokens") else tile


def _checkpointed(layer: nn.Module) -> bool:
    return layer.training and bool(getattr(layer, "gradient_checkpointing", False))


def _outweighs(value: Any, hidden: Tensor) -> bool:
    """A mask does not count: all layers share it."""
    return type(value) is Tensor and value.ndim < 4 and value.untyped_storage().nbytes() > 4 * hidden.nbytes


def has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Not every model's cache derives from transformers' class."""
    objects = [value for value in (*args, *kwargs.values()) if not isinstance(value, _NO_CACHE)]
    return any(hasattr(value, "get_seq_length") or "Cache" in type(value).__name__ for value in objects)


offloader_of = cache(Offloader)
