"""Every private name of another library that we use.

One that can be looked up is a `Private`. A release that lacks it costs one optimisation, and a note in the report.
"""

import inspect
import sys
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

ALL: "list[Private]" = []


class Private:
    """A private name of another library. `value` is what was found, or else `fallback`.

    `path` is "module:attribute". With `uses`, the path names a function, whose code must use that private name. `cost`
    says what is lost without it.
    """

    def __init__(self, path: str, cost: str, fallback: Any = None, uses: str = "") -> None:
        self.path, self.cost, self.fallback, self.uses = path, cost, fallback, uses
        ALL.append(self)

    @cached_property
    def value(self) -> Any:
        try:
            found = resolve_name(self.path)
            return found if not self.uses or _uses(found, self.uses) else self.fallback
        except (ImportError, AttributeError):
            return self.fallback

    def __bool__(self) -> bool:
        return self.value is not self.fallback

    def __str__(self) -> str:
        library, name = self.path.partition(":")[0].partition(".")[0], self.uses or self.path.replace(":", ".")
        return f"This release of {library} has no `{name}`, so {self.cost}; update liger-dist, or go back a release."


def _uses(function: Any, name: str) -> bool:
    """Whether the function uses `name`, or one in its closure does, as in `Module.__init__` after torch.compile."""
    functions = [inspect.unwrap(function)]
    for each in functions:
        if name in (*each.__code__.co_names, *each.__code__.co_consts):
            return True
        held = inspect.getclosurevars(each).nonlocals.values()
        functions += (inner for inner in held if inspect.isfunction(inner) and inner not in functions)
    return False


def missing() -> list[Private]:
    """Return the private names that the loaded libraries lack."""
    return [name for name in ALL if name.path.partition(":")[0] in sys.modules and not name]
