"""DeepSpeed: fuse a model as its engine is built, by the `"liger_dist"` entry of the engine's config."""

import functools
import inspect
import math
from types import ModuleType
from typing import Any

import torch

from liger_dist._imports import when_imported
from liger_dist._internals.engines import skip_cpu_all_reduce
from liger_dist._internals.modules import whole_shape
from liger_dist.config import Config
from liger_dist.engines import pace
from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.engines.live import watch_engines
from liger_dist.integrations import trainer
from liger_dist.patch.apply import apply, apply_once, report_of
from liger_dist.recognition.stacks import layers
from liger_dist.report import announce, say

__all__ = ["initialize", "install"]


def initialize(*args: Any, **kwargs: Any) -> Any:
    """`deepspeed.initialize`, with the model fused as the `"liger_dist"` entry of the config says."""
    import deepspeed

    call = inspect.signature(deepspeed.initialize).bind(*args, **kwargs)
    for name in ("config", "config_params"):
        if call.arguments.get(name) is not None:
            call.arguments[name] = DeepSpeedJson(call.arguments[name]).values
    _prepare_for_cpu(deepspeed)
    watch_engines()  # before the constructor is put aside below
    engine = deepspeed.DeepSpeedEngine
    before = engine.__init__
    _hook(deepspeed, None)
    try:
        return deepspeed.initialize(*call.args, **call.kwargs)
    finally:
        engine.__init__ = before


def install() -> None:
    """Make every engine that is built from now on, by Trainer and Accelerate too, read the entry."""
    install_with(None)


def install_with(default: Config | None) -> None:
    """`default` stands in for the entry of a config that has none."""
    watch_engines()
    when_imported("deepspeed", functools.partial(_hook, default=default))
    trainer.install()


def _prepare_for_cpu(deepspeed: ModuleType) -> None:
    if not torch.cuda.is_available():
        skip_cpu_all_reduce(deepspeed)


def _largest_layer(model: torch.nn.Module) -> int:
    sizes = (sum(math.prod(whole_shape(weight)) for weight in layer.parameters()) for _, layer in layers(model))
    return max(sizes, default=0)


def _hook(deepspeed: ModuleType, default: Config | None) -> None:
    """Every way of building an engine ends in this constructor."""
    build = deepspeed.DeepSpeedEngine.__init__
    if hasattr(build, "liger_dist_default"):
        build.liger_dist_default = default or build.liger_dist_default
        return
    _prepare_for_cpu(deepspeed)

    @functools.wraps(build)
    def fuse_and_build(engine: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(build).bind(engine, *args, **kwargs).arguments
        model, config = given["model"], DeepSpeedJson(given["config"])
        entry = config.entry
        default = fuse_and_build.liger_dist_default  # type: ignore[attr-defined]
        if entry is not None and not vars(model).pop(trainer.ENTRY_APPLIED, False):
            # Trainer builds a second engine when it trains after it has evaluated.
            before, report = report_of(model), apply(model, entry)
            if report == before:
                report._said = before._said
            announce(report)
        elif default is not None or report_of(model):
            apply_once(model, default)
        else:
            say('liger-dist: nothing is fused, because the DeepSpeed config has no entry; add "liger_dist": true')
        if not (fused := report_of(model)) or not fused.fused:
            return build(engine, *args, **kwargs)
        pace.before_build(given["config_class"], config, _largest_layer(model), fused)
        build(engine, *args, **kwargs)
        pace.after_build(engine, config)

    fuse_and_build.liger_dist_default = default  # type: ignore[attr-defined]
    deepspeed.DeepSpeedEngine.__init__ = fuse_and_build
