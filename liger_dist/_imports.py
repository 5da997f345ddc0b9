"""Run a function once a module has been imported, without importing it."""

import sys
from collections.abc import Callable
from types import ModuleType

from wrapt import register_post_import_hook


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module: now if it is imported, and otherwise right after its first import.

    A script may set environment variables before it imports DeepSpeed, or may never import it.
    """
    register_post_import_hook(action, name)


def rebind(package: str, old: Callable[..., object], new: Callable[..., object]) -> None:
    """Replace a function in its own module, and in those of the package that have imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and vars(module).get(old.__name__) is old:
            vars(module)[old.__name__] = new
