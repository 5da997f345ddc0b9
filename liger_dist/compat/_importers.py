"""Read the code on the call stack, to learn whether it would survive being told that a package is installed."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType


def is_import() -> bool:
    """Whether the module will be loaded, and not only looked for with `find_spec`. Call this from a finder."""
    searching = next((it for it in _frames() if it.f_code.co_name == "_find_spec"), None)
    return searching is not None and getattr(searching.f_back, "f_globals", {}).get("__name__") != "importlib.util"


def is_caught() -> bool:
    """Whether the import statement is inside a `try`. Call this from a finder."""
    own = "importlib", "_frozen_importlib", __package__
    importer = next((it for it in _frames() if not it.f_globals.get("__name__", "").startswith(own)), None)
    return importer is not None and _has_handler(importer.f_code, importer.f_lasti)


def uncaught_imports(package: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each module of `package` that the code on the stack imports outside a `try`, with the names it takes."""
    pending = [it.f_code for it in _frames()]
    while pending:
        code = pending.pop()
        pending += (it for it in code.co_consts if isinstance(it, CodeType))
        if not any(name.partition(".")[0] == package for name in code.co_names):
            continue
        steps = [it for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            absolute = step.opname == "IMPORT_NAME" and level.argval == 0
            if absolute and step.argval.partition(".")[0] == package and not _has_handler(code, step.offset):
                yield step.argval, names.argval or ()


def _has_handler(code: CodeType, offset: int) -> bool:
    return any(it.start <= offset < it.end for it in getattr(dis.Bytecode(code), "exception_entries", ()))


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    frame = frame and frame.f_back  # a generator's own frame has no caller once it has paused
    while frame is not None:
        yield frame
        frame = frame.f_back
