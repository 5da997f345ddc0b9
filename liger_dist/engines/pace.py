"""Keep DeepSpeed's host code from holding up the device. Only what the config leaves open is set."""

import math
import os
from typing import Any

from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.report import Report, note


def before_build(parsed: Any, config: DeepSpeedJson, layer: int, report: Report) -> None:
    """The engine is built from `parsed`, a `DeepSpeedConfig`. `layer` counts the elements of the largest layer."""
    if config.zero.stage != 3 or not layer:
        return
    parsed.zero_config.prefetch_bucket_size = config.prefetched(layer)
    for key, value, what in (
        ("stage3_prefetch_bucket_size", config.prefetched(layer), "gathers a layer in pieces, and waits for the last"),
        ("reduce_bucket_size", config.zero.reduce_bucket_size, "reduces a layer's gradients in several collectives"),
    ):
        if value < layer and config.get(f"zero_optimization.{key}") is not None:
            remedy = f"set it to {layer} or more, if there is room"
            note(report, f'ZeRO-3 {what}, since "{key}" is {value}, which is less than a layer; {remedy}.')


def after_build(engine: Any, config: DeepSpeedJson) -> None:
    from deepspeed.utils import nvtx

    # DeepSpeed opens a range for each call on each weight. Only a profiler that names itself here would see them.
    if "NVTX_INJECTION64_PATH" not in os.environ:
        nvtx.enable_nvtx = False
    # Its throughput timer drains the device twice a step, even if it never prints.
    if "timers" not in config.values and config.get("steps_per_print", math.inf) == math.inf:
        engine.tput_timer.config.synchronized = bool(config.get("autotuning.enabled"))
