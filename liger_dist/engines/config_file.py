"""Read the files that hold options: JSON or Hjson, as DeepSpeed takes them."""

import base64
import binascii
import json
import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import hjson

from liger_dist.config import Config

ENTRY = "liger_dist"


def read_object(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f'the key "{key}" stands twice in one object')
    return dict(pairs)
