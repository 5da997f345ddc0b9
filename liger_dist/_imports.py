"""Run a function once a module has been imported, without importing it."""

from collections.abc import Callable
from types import ModuleType

from wrapt import register_post_import_hook


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module: now if it is imported, and otherwise right after its first import.

    A script may set environment variables before it imports DeepSpeed, or may never import it.
    """
    register_post_import_hook(action, name)
