"""Make ZeRO-3 gather a layer as one unit, as FSDP does.

What happens inside the layer (how many tiles, which level, a recompute or none) then starts no collective, so ranks may
differ in it. DeepSpeed's own "leaf" mark would do that too, but it reduces a leaf's gradients in a hook on its input,
which fires before they exist when that input needs no gradient.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from liger_dist._internals.engines import is_fsdp, is_zero3_hook, known_to_zero3
from liger_dist._internals.modules import descendants, forward_hook_tables, muted_hook


def make_unit(layer: nn.Module) -> None:
    """The layer's own hooks gather all of its parameters from the next call on, for good: a backward may be due."""
    from deepspeed.runtime.zero import register_external_parameter

    for parameter in (parameter for child in layer.children() for parameter in child.parameters()):
        if known_to_zero3(parameter):
            register_external_parameter(layer, parameter)


@contextmanager
def children_muted(owner: nn.Module, only: Sequence[nn.Module] = ()) -> Iterator[None]:
    """The modules in `owner`, or `only` those, run without ZeRO-3's hooks, and with everybody else's.

    They must lie inside a unit, or have no weights. Like the engine itself, this is for one thread at a time.
    """
    inside = (only or descendants(owner)[1:]) if known_to_zero3(owner) else []
    tables = [table for module in inside for table in forward_hook_tables(module)]
    muted = [(table, key, hook) for table in tables for key, hook in table.items() if is_zero3_hook(hook)]
    for table, key, _ in muted:
        table[key] = muted_hook
    try:
        yield
    finally:
        for table, key, hook in muted:
            table[key] = hook


def under_zero3(module: nn.Module) -> bool:
    """Whether a call of `module` makes ZeRO-3 gather its parameters."""
    return any(map(is_zero3_hook, forward_hook_tables(module)[0].values()))


def is_sharding_unit(module: nn.Module) -> bool:
    """Whether an engine gathers the weights of this module's children for the length of its call."""
    if known_to_zero3(module):
        from deepspeed.utils import z3_leaf_module

        return z3_leaf_module(module)
    return is_fsdp(module, "FullyShardedDataParallel") or is_fsdp(module, "FSDPModule")
