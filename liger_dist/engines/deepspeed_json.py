"""The one reader of DeepSpeed's config: JSON or Hjson, with the meaning that DeepSpeed gives it."""

import base64
import binascii
import json
import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hjson
import torch

from liger_dist.config import Config, JsonObject, nearest

if TYPE_CHECKING:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

ENTRY = "liger_dist"


class DeepSpeedJson:
    """`values` is the config as it was written. What is wrong in a part is an error when that part is asked for."""

    def __init__(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        self.name = "the DeepSpeed config" if isinstance(source, Mapping) else os.fspath(source)
        self.values = read_object(source)
        self.entry = entry_of(self.values)

    def get(self, key: str, default: Any = None) -> Any:
        """The value under a dotted key, or `default` where there is none, or "auto"."""
        value: Any = self.values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value in (None, "auto") else value

    def number(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.get(key)
        if value is not None and (type(value) not in (int, kind) or not (kind is int) <= value < float("inf")):
            raise ValueError(f'{self.name}: "{key}" must be a positive {kind.__name__} or "auto", not {value!r}')
        return default if value is None else value

    @cached_property
    def zero(self) -> "DeepSpeedZeroConfig":
        """DeepSpeed's own model of the "zero_optimization" section."""
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

        if isinstance(old_form := self.values.get("zero_optimization"), bool):
            return DeepSpeedZeroConfig(stage=int(old_form))
        return self._section("zero_optimization", DeepSpeedZeroConfig)

    def prefetched(self, layer: int) -> int:
        """Elements that ZeRO-3 gathers ahead. Unless the config says otherwise, that is a layer at least."""
        given = "prefetch_bucket_size" in self.zero.model_fields_set
        return self.zero.prefetch_bucket_size if given else max(self.zero.prefetch_bucket_size, layer)

    @cached_property
    def half_dtypes(self) -> dict[torch.dtype, bool | None]:
        """The 16-bit dtypes that the config names: on, off, or None for "auto"."""
        from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config

        found = {}
        for dtype, key, model in (
            (torch.bfloat16, "bf16" if "bf16" in self.values else "bfloat16", DeepSpeedBF16Config),
            (torch.float16, "fp16", DeepSpeedFP16Config),
        ):
            section = self._section(key, model)
            if "enabled" in (self.values.get(key) or ()):
                found[dtype] = None if self.values[key]["enabled"] == "auto" else section.enabled
        if sum(map(bool, found.values())) > 1:
            raise ValueError(f'{self.name} enables both "bf16" and "fp16"; turn one off')
        return found

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the model computes in. "auto" counts as on, unless another type is."""
        return next((dtype for on in (True, None) for dtype, it in self.half_dtypes.items() if it is on), torch.float32)

    @property
    def lossy_for_pairs(self) -> str | None:
        """A key that is on, and makes DeepSpeed compute on frozen weights where it would otherwise copy their bytes."""
        keys = "zero_quantized_weights", "zero_quantized_nontrainable_weights", "stage3_use_all_reduce_for_fetch_params"
        found = (key for key in keys if self.get(f"zero_optimization.{key}"))
        return "fp16" if self.dtype == torch.float16 else next(found, None)

    def _section(self, key: str, model: Any) -> Any:
        from pydantic import ValidationError

        section = self.values.get(key) or {}
        if not isinstance(section, dict):
            raise ValueError(f'{self.name}: "{key}" must be an object, not {section!r}')
        try:
            return model(**section)  # which passes over "auto"
        except ValidationError as error:
            keys = [field.alias or name for name, field in model.model_fields.items()]
            faults = []
            for fault in error.errors():
                name = ".".join(map(str, fault["loc"]))
                unknown = fault["type"] == "extra_forbidden"
                faults.append(f'unknown key "{name}"{nearest(name, keys)}' if unknown else f'"{name}": {fault["msg"]}')
            raise ValueError(f'{self.name} has a bad "{key}": {"; ".join(faults)}') from None


def read_object(source: str | os.PathLike[str] | Mapping[str, Any]) -> JsonObject:
    """A dict as it is; else the object in a file, in the text itself, or in base64, as DeepSpeed may send it."""
    if isinstance(source, Mapping):
        return source if isinstance(source, dict) else dict(source)
    name = os.fspath(source)
    if os.path.exists(name):
        data = Path(name).read_bytes()
    elif name.lstrip().startswith("{"):
        data = name.encode()
    elif not (data := _from_base64(name)):
        raise FileNotFoundError(f"the config file {name} does not exist; check the path, which starts at {Path.cwd()}")
    try:
        found = hjson.loads(data.decode(json.detect_encoding(data)), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"{name} is not JSON or Hjson in UTF-8 or UTF-16: {error}") from None
    if not isinstance(found, dict) or not data.strip():
        raise ValueError(f"{name} must hold one object, {{...}}")
    return found


def entry_of(deepspeed_config: Mapping[str, Any]) -> Config | None:
    """The checked `"liger_dist"` entry. DeepSpeed would ignore a misspelt one in silence."""
    for key, section in deepspeed_config.items():
        if key != ENTRY and get_close_matches(re.sub(r"[\W_]", "", str(key)).lower(), ["ligerdist"], cutoff=0.85):
            raise ValueError(f'the DeepSpeed config has the key "{key}"; spell it "{ENTRY}"')
        if key != ENTRY and isinstance(section, Mapping) and ENTRY in section:
            raise ValueError(f'the DeepSpeed config has "{ENTRY}" inside "{key}"; move it to the top level')
    return Config.parse(deepspeed_config[ENTRY]) if deepspeed_config.get(ENTRY) is not None else None


def _from_base64(text: str) -> bytes:
    try:
        data = base64.urlsafe_b64decode(text)
    except (binascii.Error, ValueError):
        return b""
    return data if data.lstrip().startswith(b"{") else b""


def _without_repeats(pairs: list[tuple[str, object]]) -> JsonObject:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f'the key "{key}" stands twice in one object')
    return dict(pairs)
