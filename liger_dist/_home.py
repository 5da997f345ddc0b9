"""Tell a library's own function from one that has been put in its place."""

import sys
from typing import Any

_LIBRARIES = frozenset(
    """accelerate bitsandbytes compressed_tensors deepspeed einops huggingface_hub kernels liger_dist liger_dist_kernels
    numpy peft torch transformers trl typing_extensions""".split()  # noqa: SIM905
).union(sys.stdlib_module_names) - {"__main__"}


def is_library(module: str) -> bool:
    """Whether the module of this name is part of a library that we know. Torch's quantisers keep state, as users do."""
    return module.partition(".")[0] in _LIBRARIES and not module.startswith("torch.ao.")


def home(function: Any) -> str:
    """The module that defines `function`, or "". `__module__` won't do: a wrapper copies it from what it wraps."""
    found = getattr(function, "__globals__", {}).get("__name__", "")
    renames_keywords = found == "transformers.utils.deprecation" and hasattr(function, "__wrapped__")
    return home(function.__wrapped__) if renames_keywords else found
