"""Every option, as one frozen dataclass."""

import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from decimal import Decimal
from difflib import get_close_matches
from typing import Any, Literal

import numpy as np

JsonObject = dict[str, Any]  # as `json.load` gives it

LEVELS = ("keep", "lean", "mlp", "layer", "offload")
PARTS = ("loss", "norm", "mlp", "rope")

_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


@dataclass(frozen=True)
class Config:
    """The `"liger_dist"` entry of a DeepSpeed JSON. `docs/configuration.md` describes each key."""

    enabled: bool = True
    loss: bool = True
    norm: bool = True
    mlp: bool = True
    rope: bool = True
    loss_scratch_mib: float = 1024
    activations: str = "lean"
    mlp_tile_tokens: int = 8192
    memory_budget: str | int | None = None
    strict: bool = False
    attention: bool = True
    unpad: bool | Literal["always"] = True
    experts: bool = True
    graphs: bool = True
    compact_optimizer: bool = False
    fp8: bool = False
    share_prefixes: bool = True

    def __post_init__(self) -> None:
        vars(self).update({key: plain(value) for key, value in vars(self).items()})
        _raise_on(_faults(vars(self)))

    @classmethod
    def parse(cls, entry: "Config | Mapping[str, object] | bool | None" = None, **options: object) -> "Config":
        """The entry as JSON gives it, with `options` on top. One error lists everything that is wrong."""
        if isinstance(entry, Config):
            entry = entry_for(entry)
        elif isinstance(entry, bool):
            entry = {"enabled": entry}
        elif entry is None:
            entry = {}
        elif not isinstance(entry, Mapping):
            raise ValueError(f'"liger_dist" must be true, false or an object of options, not {entry!r}')
        values = {key: plain(value) for key, value in {**entry, **options}.items()}
        _raise_on(_faults(values))
        config = cls(**values)
        vars(config)["_named"] = frozenset(values)
        return config


def is_given(config: Config, key: str) -> bool:
    """Whether the user gave it, even at its default: a level that is asked for differs from one that is not."""
    return key in vars(config).get("_named", ()) or getattr(config, key) != getattr(Config, key)


def entry_for(config: Config) -> JsonObject:
    return {field.name: getattr(config, field.name) for field in fields(config) if is_given(config, field.name)}


def plain(value: Any) -> Any:
    """A number or a truth value of NumPy's, or of any other library, as Python's own. Anything else as it is."""
    if type(value) in (int, float, bool, str, type(None)):
        return value
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        value = value.item()
        if isinstance(value, bool):
            return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real | Decimal) else value


def parse_bytes(size: str | int) -> int:
    """Bytes in a size such as `"70GiB"` or `"512 MB"`. An integer counts bytes."""
    if type(size) is int and size > 0:
        return size
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", size.lower()) if isinstance(size, str) else None
    if match is None or match[2] not in _UNITS or float(match[1]) == 0:
        raise ValueError(f'{size!r} is not a size; write a positive number with its unit, such as "70GiB" or "512MB"')
    return int(float(match[1]) * _UNITS[match[2]])


def nearest(word: object, choices: "tuple[str, ...] | list[str]") -> str:
    """A hint at the closest spelling, or nothing."""
    matches = get_close_matches(str(word).lower(), choices, n=1)
    return f' (did you mean "{matches[0]}"?)' if matches else ""


def _raise_on(faults: list[str]) -> None:
    if faults:
        raise ValueError("bad liger_dist options: " + "; ".join(faults))


def _faults(values: Mapping[str, object]) -> list[str]:
    return [fault for key, value in values.items() if (fault := _fault(key, value))]


def _fault(key: str, value: Any) -> str | None:
    keys = [field.name for field in fields(Config)]
    if key not in keys:
        return f'unknown key "{key}"{nearest(key, keys)}, the keys are {", ".join(keys)}'
    if key == "activations":
        levels = (*LEVELS, "fit")
        if value not in levels:
            return f'"{key}" must be one of {", ".join(levels)}, not {value!r}{nearest(value, levels)}'
    elif key == "memory_budget":
        try:
            if value is not None:
                parse_bytes(value)
        except ValueError as error:
            return f'"{key}": {error}'
    elif key == "loss_scratch_mib":
        if type(value) not in (int, float) or not 0 < value < float("inf"):
            return f'"{key}" must be a positive number, not {value!r}'
    elif key == "mlp_tile_tokens":
        if type(value) is not int or value <= 0:
            return f'"{key}" must be a positive integer, not {value!r}'
    elif key == "unpad":
        if not isinstance(value, bool) and value != "always":
            return f'"{key}" must be true, false or "always", not {value!r}'
    elif not isinstance(value, bool):
        return f'"{key}" must be true or false, not {value!r}'
    return None
