"""Run each layer at its activation level."""

import inspect
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from liger_dist._shadow import shadowed
from liger_dist.config import Config
from liger_dist.engines.zero3 import Unit, children_muted, under_zero3
from liger_dist.modules.layer import Blocks
from liger_dist.modules.swap import Swap
from liger_dist.ops._dispatch import never_compiled
from liger_dist.planner.fit import Fit
from liger_dist.recognition.stacks import can_repeat, layers
from liger_dist.recompute.checkpoint import Repeat, compiled_repeat
from liger_dist.recompute.lean import Lean
from liger_dist.recompute.offload import Offloader, check_host_memory
from liger_dist.recompute.scope import Scope, current, top_hooks
from liger_dist.report import Report, note

_REPEATING = ("layer", "offload", "fit")
_NO_CACHE = (Tensor, tuple, list, dict, str, int, float, type(None))
_Scope = TypeVar("_Scope", bound=Scope)


def install_levels(model: nn.Module, config: Config, report: Report) -> None:
    found = {layer: name for name, layer in layers(model)}
    if config.activations == "keep":
        return
    if not found:
        if config.activations != "lean":
            report.skipped[""] = f'no layers were found, so activations="{config.activations}" does nothing'
        return
    report.activations = config.activations
    levels = Levels(model, config, report)
    for layer, name in found.items():
        if config.activations in _REPEATING and not can_repeat(layer):
            report.skipped[name] = 'it runs at "mlp": only a GradientCheckpointingLayer is known to be safe to repeat'
        levels.layers.append(LayerAtLevel(layer, levels))
        levels.layers[-1].install()
    # Any of transformers' nested models may be the one that is called.
    for owner in [module for module in model.modules() if hasattr(type(module), "config_class")] or [model]:
        inside = set(owner.modules())
        if own := [swap for swap in levels.layers if swap.module in inside]:
            LayersOwner(owner, own, config).install()


class Levels:
    """What the layers of one model share."""

    def __init__(self, model: nn.Module, config: Config, report: Report) -> None:
        self.model, self.config, self.report = model, config, report
        self.layers: list[LayerAtLevel] = []
        self.fit = Fit(model, config) if config.activations == "fit" else None

    def choose(self, layer: "LayerAtLevel", hidden: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """The level of one call of a layer, whose input is `hidden`."""
        if self.fit is None:
            return self.config.activations
        may_repeat = layer.module.training and not _has_cache(args, kwargs)
        return self.fit.level(layer.module, hidden, (*args, *kwargs.values()), may_repeat)

    def watched(self, scope: _Scope) -> _Scope:
        """`fit` learns from a scope's lifetime which calls still wait for their backward."""
        if self.fit is not None:
            self.fit.watch(scope)
        return scope


class LayersOwner(Swap):
    """The forward of a model: it prepares what must be settled before a layer's own hooks run."""

    of_model = True

    def __init__(self, model: nn.Module, own: "list[LayerAtLevel]", config: Config) -> None:
        super().__init__(model)
        self.layers, self.level = own, config.activations
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self._cache_position = names.index("use_cache") if "use_cache" in names else None
        self._takes_cache = "use_cache" in names or ("kwargs" in names and hasattr(type(model), "config_class"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.removed:
            return self.stock(*args, **kwargs)
        compiling = torch.compiler.is_compiling()
        if not compiling and "ds_id" in self.layers[0].module.__dict__:
            self._make_units()
        repeating = self.level != "lean" if compiling else self.level in _REPEATING
        if not (repeating and self.module.training and torch.is_grad_enabled()):
            return self.stock(*args, **kwargs)
        # A repeat would write to the key-value cache twice, so, as with transformers' checkpointing, there is none.
        by_keyword = self._cache_position is None or len(args) <= self._cache_position
        if self._takes_cache and by_keyword and kwargs.get("use_cache") is None and not _has_cache(args, kwargs):
            kwargs["use_cache"] = False
        if compiling:
            return self.stock(*args, **kwargs)
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.own_checkpoint_off())
            return self.stock(*args, **kwargs)

    @never_compiled
    def _make_units(self) -> None:
        for layer in self.layers:
            if layer.unit is None and under_zero3(layer.module):
                layer.unit = Unit(layer.module)


class LayerAtLevel(Swap):
    def __init__(self, layer: nn.Module, levels: Levels) -> None:
        super().__init__(layer)
        self.levels, self.repeatable = levels, can_repeat(layer)
        self.unit: Unit | None = None
        self.blocks = Blocks(layer)

    def uninstall(self) -> None:
        super().uninstall()
        if self.unit is not None:
            self.unit.dissolve()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, config = self.module, self.levels.config
        if self.removed or (layer.training and getattr(layer, "gradient_checkpointing", False)):
            return self.stock(*args, **kwargs)
        if torch.compiler.is_compiling():
            repeat = config.activations != "lean" and self.repeatable and layer.training
            if repeat and torch.is_grad_enabled() and not _has_cache(args, kwargs):
                return compiled_repeat(self.stock, args, kwargs)
            return self.stock(*args, **kwargs)
        return self._eager(args, kwargs)

    @never_compiled
    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden, config = args[0] if args else kwargs.get("hidden_states"), self.levels.config
        if type(hidden) is not Tensor or not _ours_to_decide():
            return self._at_level(None, args, kwargs)
        level = self.levels.choose(self, hidden, args, kwargs)
        if level in _REPEATING and not (self.repeatable and self.module.training):
            level = "mlp"
        if level in _REPEATING and _has_cache(args, kwargs):
            note(self.levels.report, 'layers that are given a key-value cache run at "mlp"; pass use_cache=False')
            level = "mlp"
        if level not in _REPEATING:
            return self._at_level(self.levels.watched(Lean(level, config.mlp_tile_tokens)), args, kwargs)

        # The closure must not hold the input, or offloading it would free nothing.
        positional, args = bool(args), args[1:]
        kwargs = {key: value for key, value in kwargs.items() if positional or key != "hidden_states"}

        def forward(hidden: Tensor) -> Any:
            with self.own_checkpoint_off():
                if positional:
                    return self._at_level(current(), (hidden, *args), kwargs)
                return self._at_level(current(), (), {**kwargs, "hidden_states": hidden})

        offloader = self._offloader(hidden) if level == "offload" and hidden.is_cuda else None
        return self.levels.watched(Repeat(config.mlp_tile_tokens, offloader)).run(forward, hidden)

    def _at_level(self, scope: Scope | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with nullcontext() if self.unit is None else children_muted(self.module):
            block = None if scope is None or self.previous else self.blocks.match(args, kwargs)
            if block is None or scope is None:
                return scope.run(self.stock, args, kwargs) if isinstance(scope, Lean) else self.stock(*args, **kwargs)
            # Its two nodes keep the right tensors by themselves. `fit` needs the hooks, to see when they are let go.
            return scope.run(block, (scope,), {}) if isinstance(scope, Lean) and self.levels.fit else block(scope)

    def own_checkpoint_off(self) -> AbstractContextManager[None]:
        """Our repeat replaces transformers' checkpointing, and never nests in it."""
        return shadowed(self.module, "gradient_checkpointing", False) if self.repeatable else nullcontext()

    def _offloader(self, hidden: Tensor) -> Offloader:
        offloader = _offloader_of(hidden.device)
        if offloader.newest() is None:  # the first layer of a step
            alike = sum(type(other.module).__name__ == type(self.module).__name__ for other in self.levels.layers)
            check_host_memory(int(2.1 * hidden.nbytes * alike), offloader.pinned_bytes)
        return offloader


_offloader_of = cache(Offloader)


def _ours_to_decide() -> bool:
    """False without gradients, and inside somebody's checkpoint or saved-tensor hooks, in forward or in the repeat."""
    if not torch.is_grad_enabled() or top_hooks() is not None or torch._C._current_graph_task_id() != -1:
        return False
    allowed = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None
    return allowed and not torch._C._are_functorch_transforms_active()


def _has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Not every model's cache derives from transformers' class."""
    objects = [value for value in (*args, *kwargs.values()) if not isinstance(value, _NO_CACHE)]
    return any(hasattr(value, "get_seq_length") or "Cache" in type(value).__name__ for value in objects)
