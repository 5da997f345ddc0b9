"""DeepSpeed: fuse a model as its engine is built, by the `"liger_dist"` entry of the engine's config."""

import functools
import inspect
import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from liger_dist._imports import when_imported
from liger_dist._internals.engines import skip_cpu_all_reduce
from liger_dist._internals.modules import whole_shape
from liger_dist._shadow import shadowed
from liger_dist.config import Config, entry_for
from liger_dist.engines import pace
from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.engines.live import watch_engines
from liger_dist.fuse.apply import apply, apply_once, compact_fusion, report_of
from liger_dist.integrations import compact, trainer
from liger_dist.layers.linear.eight_bit_models import pair_eight_bits
from liger_dist.layers.linear.paired import DEQUANTISE
from liger_dist.patches.patch import Patch, patches_in
from liger_dist.probe.stacks import layers
from liger_dist.report import Report, announce, say

__all__ = ["initialize", "install"]


@dataclass
class _Policy:
    every_engine: bool = False  # whether an engine's model is fused though nobody has called `apply` on it
    default: Config | None = None  # what stands in for the entry of a config that has none


_policy = _Policy()


def initialize(*args: Any, **kwargs: Any) -> Any:
    """`deepspeed.initialize`, with the model fused as the `"liger_dist"` entry of the config says."""
    import deepspeed

    call = inspect.signature(deepspeed.initialize).bind(*args, **kwargs)
    for name in ("config", "config_params"):
        if call.arguments.get(name) is not None:
            call.arguments[name] = DeepSpeedJson(call.arguments[name]).values
    watch_engines()
    _hook(deepspeed)
    with shadowed(_policy, "every_engine", True):
        return deepspeed.initialize(*call.args, **call.kwargs)


def install() -> None:
    """Make every engine that is built from now on, by Trainer and Accelerate too, read the entry."""
    install_with(None)


def install_with(default: Config | None) -> None:
    _policy.every_engine, _policy.default = True, default or _policy.default
    watch_engines()
    install_for_fused_models()


@functools.cache
def install_for_fused_models() -> None:
    """A model on which `apply` has been called gets from its engine and its Trainer what the launcher would give it."""
    when_imported("deepspeed", _hook)
    trainer.install()


def _prepare_for_cpu(deepspeed: ModuleType) -> None:
    if not torch.cuda.is_available():
        skip_cpu_all_reduce(deepspeed)


def _largest_layer(model: torch.nn.Module) -> int:
    sizes = (sum(math.prod(whole_shape(weight)) for weight in layer.parameters()) for _, layer in layers(model))
    return max(sizes, default=0)


@functools.cache
def _hook(deepspeed: ModuleType) -> None:
    """Every way of building an engine ends in this constructor."""
    build = deepspeed.DeepSpeedEngine.__init__
    _prepare_for_cpu(deepspeed)

    @functools.wraps(build)
    def fuse_and_build(engine: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(build).bind(engine, *args, **kwargs)
        given, model = call.arguments, call.arguments["model"]
        if not (_policy.every_engine or _is_fused(model) or compact_fusion(model)):
            return build(engine, *args, **kwargs)
        _fuse(model, config := DeepSpeedJson(given["config"]))
        if pair_eight_bits(model) and (key := config.lossy_for_pairs):
            raise ValueError(f'DeepSpeed\'s "{key}" would corrupt the weights in FP8; turn it off, or {DEQUANTISE}')
        if fusion := compact_fusion(model):
            given["optimizer"] = compact.for_deepspeed(given.get("optimizer"), given["config_class"], config, fusion)
        if not (report := _is_fused(model)):
            return build(*call.args, **call.kwargs)
        pace.before_build(given["config_class"], config, _largest_layer(model), report)
        build(*call.args, **call.kwargs)
        pace.after_build(engine, config)

    deepspeed.DeepSpeedEngine.__init__ = fuse_and_build


def _is_fused(model: torch.nn.Module) -> Report | None:
    return report if (report := report_of(model)) and report.fused else None


def _fuse(model: torch.nn.Module, config: DeepSpeedJson) -> None:
    """With no launcher, the options that a script has given to `apply` come before the entry's."""
    configs = (entry_for(it.fusion.config) for it in patches_in(model, Patch))
    reads = config.entry is not None and (_policy.every_engine or (entry_for(config.entry) and not any(configs)))
    if reads and not vars(model).pop(trainer.ENTRY_APPLIED, False):
        # Trainer builds a second engine when it trains after it has evaluated.
        before, report = report_of(model), apply(model, config.entry)
        if report == before:
            report._said = before._said
        announce(report)
    elif _policy.default is not None or report_of(model):
        apply_once(model, _policy.default)
    else:
        say('liger-dist: nothing is fused, because the DeepSpeed config has no entry; add "liger_dist": true')
