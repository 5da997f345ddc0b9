"""Validate the config, and read from it what the comparison needs."""

from typing import Any

import torch

from liger_dist.config import Config, nearest
from liger_dist.engines.config_file import ENTRY, entry_of, read_object

_HALVES = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16}


def read_settings(path: str | None) -> tuple[Config, torch.dtype]:
    """Our options, and the type in which the job computes."""
    if path is None:
        return Config(), torch.bfloat16 if torch.cuda.is_available() else torch.float32
    config = read_object(path)
    entry = entry_of(config)
    if entry is None or not entry.enabled:
        raise ValueError(f'{path} fuses nothing, so there is nothing to check; give it the entry "{ENTRY}": true')
    _check_zero(path, _section(path, config, "zero_optimization"))
    switches = {dtype: _section(path, config, key).get("enabled") for key, dtype in _HALVES.items() if key in config}
    on = [dtype for dtype, switch in switches.items() if switch and switch != "auto"]
    if len(on) > 1:
        raise ValueError(f'{path} enables both "bf16" and "fp16"; turn one off')
    possible = [dtype for dtype, switch in switches.items() if switch == "auto"]
    return entry, (*on, *possible, torch.float32)[0]


def _section(path: str, config: dict[str, Any], key: str) -> dict[str, Any]:
    section = config.get(key, {})
    if not isinstance(section, dict):
        raise ValueError(f'{path}: "{key}" must be an object, not {section!r}')
    return section


def _check_zero(path: str, section: dict[str, Any]) -> None:
    """By DeepSpeed's own model of the section, which passes over "auto"."""
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from pydantic import ValidationError

    try:
        DeepSpeedZeroConfig(**section)
    except ValidationError as error:
        keys = [field.alias or name for name, field in DeepSpeedZeroConfig.model_fields.items()]
        faults = []
        for fault in error.errors():
            key = ".".join(map(str, fault["loc"]))
            unknown = fault["type"] == "extra_forbidden"
            faults.append(f'unknown key "{key}"{nearest(key, keys)}' if unknown else f'"{key}": {fault["msg"]}')
        raise ValueError(f'{path} has a bad "zero_optimization": {"; ".join(faults)}') from None
