"""Tell a library's own function from one that has been put in its place."""

from typing import Any


def home(function: Any) -> str:
    """The module that defines `function`, or "". `__module__` won't do: a wrapper copies it from what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "")
