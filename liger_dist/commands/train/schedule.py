"""The "scheduler" of a DeepSpeed JSON: fill it in from the flags, and try it before the run does."""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch.optim.lr_scheduler import LRScheduler

from liger_dist.commands.train.options import Options
from liger_dist.config import JsonObject, nearest
from liger_dist.engines.deepspeed_json import DeepSpeedJson

_SHORTEST_WARMUP = 2  # that DeepSpeed allows
_COMPARED = 10_000  # steps, within which a flag must show its effect


def skipped_steps(options: Options, file: DeepSpeedJson) -> int:
    """The scheduler steps to skip. DeepSpeed's schedules always warm up, so an unwanted warm-up is skipped."""
    none = not options.schedule and _from_flag(file, "warmup_num_steps", options.warmup_steps)
    return _SHORTEST_WARMUP + 1 if none and not options.warmup_steps else 0


def resolved(options: Options, file: DeepSpeedJson, lr: float, steps: int) -> JsonObject:
    """The section with no "auto" left. Refuses one that does not run, trains nothing, or overrules a flag."""
    section = _filled(options, file, lr, steps)

    def rates(options: Options, lr: float) -> Iterator[float]:
        first = skipped_steps(options, file)
        return islice(_rates(file.name, _filled(options, file, lr, steps), lr), first, first + steps)

    def sample(options: Options, lr: float) -> list[float]:
        return list(islice(rates(options, lr), _COMPARED))

    if options.lr != 0 and not any(rate > 0 for rate in rates(options, lr)):
        raise ValueError(
            f"{file.name}: its scheduler gives a learning rate of 0 for all {steps} steps; "
            "run for longer, or give --schedule to use another"
        )
    complaint = f"has no effect on the {section['type']} of {file.name}; set it there, or give --schedule"
    if options.lr and sample(options, lr) == sample(replace(options, lr=2 * lr), 2 * lr) and steps > 2:
        raise ValueError(f"--lr {complaint}")
    if options.warmup_steps and "warmup_num_steps" not in section["params"]:
        raise ValueError(f"--warmup-steps {complaint}")
    return section


def _from_flag(file: DeepSpeedJson, key: str, given: float | None) -> bool:
    parameters = file.get("scheduler.params", {})
    written = parameters.get(key) if isinstance(parameters, dict) else None
    kind = str(file.get("scheduler.type"))
    takes = kind.startswith("Warmup") and (key, kind) != ("warmup_max_lr", "WarmupCosineLR")
    return written == "auto" or (given is not None and (written is not None or takes))


def _filled(options: Options, file: DeepSpeedJson, lr: float, steps: int) -> JsonObject:
    parameters = {key: it for key, it in file.get("scheduler.params", {}).items() if it != "auto"}
    for key, value, given in (
        ("warmup_max_lr", lr, options.lr),
        ("warmup_num_steps", options.warmup_steps or _SHORTEST_WARMUP, options.warmup_steps),
        ("total_num_steps", steps, None),
    ):
        if _from_flag(file, key, given):
            parameters[key] = value
    if skipped_steps(options, file) and isinstance(parameters.get("total_num_steps"), int):
        parameters["total_num_steps"] += _SHORTEST_WARMUP
    return {"type": str(file.get("scheduler.type")), "params": parameters}


def _rates(name: str, section: JsonObject, lr: float) -> Iterator[float]:
    from deepspeed.runtime import lr_schedules
    from deepspeed.utils import logger

    kind = section["type"]
    scheduler = getattr(lr_schedules, kind, None) or getattr(torch.optim.lr_scheduler, kind, None)
    if scheduler is None:
        hint = nearest(kind, lr_schedules.VALID_LR_SCHEDULES)
        raise ValueError(f'{name}: neither DeepSpeed nor torch has a scheduler "{kind}"{hint}')
    optimizer, level = torch.optim.Adam([torch.zeros(1, requires_grad=True)], lr), logger.level
    try:
        logger.setLevel(logging.ERROR)  # the engine's own scheduler will give the same warnings
        try:
            running = scheduler(optimizer, **section["params"])
        finally:
            logger.setLevel(level)
        while True:
            yield optimizer.param_groups[0]["lr"]
            advance(running, 1)
    except Exception as error:  # a wrong type shows in whatever first uses the value
        raise ValueError(f"{name}: the scheduler {kind} refuses its settings: {error}") from error


def advance(scheduler: LRScheduler, steps: int) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch's schedulers expect an optimizer step in between
        for _ in range(steps):
            scheduler.step()
