"""Keep DeepSpeed's host code from holding up the device. Only what the config leaves open is set."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.report import Report, note

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.config import DeepSpeedConfig


def before_build(parsed: "DeepSpeedConfig", config: DeepSpeedJson, layer: int, report: Report) -> None:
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


def after_build(engine: "DeepSpeedEngine", config: DeepSpeedJson) -> None:
    from deepspeed.accelerator import get_accelerator
    from deepspeed.utils import nvtx

    if config.zero.stage == 3 and type(accelerator := get_accelerator()).__name__ == "CUDA_Accelerator":
        accelerator.current_stream, accelerator.stream = _current_stream, _on_stream
    # DeepSpeed opens a range for each call on each weight. Only a profiler that names itself here would see them.
    if "NVTX_INJECTION64_PATH" not in os.environ:
        nvtx.enable_nvtx = False
    # Its throughput timer drains the device twice a step, even if it never prints.
    if "timers" not in config.values and config.get("steps_per_print", math.inf) == math.inf:
        engine.tput_timer.config.synchronized = bool(config.get("autotuning.enabled"))


def _current_stream(device_index: torch.device | int | None = None) -> torch.cuda.Stream:
    """ZeRO-3 asks a dozen times for each weight in a step. Given no device, torch looks for one at length each time."""
    return torch.cuda.current_stream(torch.cuda.current_device() if device_index is None else device_index)


@contextmanager
def _on_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    before = _current_stream()
    if stream is None or stream.device_index != before.device_index:
        with torch.cuda.stream(stream):
            yield
        return
    torch.cuda.set_stream(stream)
    try:
        yield
    finally:
        torch.cuda.set_stream(before)
