"""Override an attribute for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def shadowed(owner: object, name: str, value: object) -> Iterator[None]:
    """Put `value` in the instance's `__dict__`, where it is found before a submodule, a method or a class's value."""
    state = owner.__dict__
    before = {name: state[name]} if name in state else {}
    state[name] = value
    try:
        yield
    finally:
        if before:
            state.update(before)
        else:
            del state[name]
