"""Tell a library's own function from one that has been put in its place."""

from typing import Any


def home(function: Any) -> str:
    """The module that defines `function`, or "". `__module__` won't do: a wrapper copies it from what it wraps."""
    found = getattr(function, "__globals__", {}).get("__name__", "")
    renames_keywords = found == "transformers.utils.deprecation" and hasattr(function, "__wrapped__")
    return home(function.__wrapped__) if renames_keywords else found
