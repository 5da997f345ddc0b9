"""Make ZeRO-3 gather a layer as one unit, as FSDP does.

What happens inside the layer (how many tiles, which level, a repeat or none) then starts no collective, so ranks may
differ in it. DeepSpeed's own "leaf" mark would do that too, but it reduces a leaf's gradients in a hook on its input,
which fires before they exist when that input needs no gradient.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from liger_dist.modules.swap import muted_hook


class Unit:
    """The layer's own hooks gather all of its parameters from the next call on."""

    def __init__(self, layer: nn.Module) -> None:
        from deepspeed.runtime.zero import register_external_parameter

        self._layer = layer
        known = layer.__dict__.get("_external_params", {})
        own = set(layer.parameters(recurse=False))
        self._added = [p for p in layer.parameters() if hasattr(p, "ds_id") and p not in own and id(p) not in known]
        for parameter in self._added:
            register_external_parameter(layer, parameter)

    def dissolve(self) -> None:
        from deepspeed.runtime.zero import unregister_external_parameter

        for parameter in self._added:
            unregister_external_parameter(self._layer, parameter)


@contextmanager
def children_muted(owner: nn.Module, only: Sequence[nn.Module] = ()) -> Iterator[None]:
    """The modules in `owner`, or `only` those, run without ZeRO-3's hooks, and with everybody else's.

    They must lie inside a unit, or have no weights.
    """
    inside = (only or list(owner.modules())[1:]) if "ds_id" in owner.__dict__ else []
    tables = [table for module in inside for table in (module._forward_pre_hooks, module._forward_hooks)]
    muted = [(table, key, hook) for table in tables for key, hook in table.items() if _gathers(hook)]
    for table, key, _ in muted:
        table[key] = muted_hook
    try:
        yield
    finally:
        for table, key, hook in muted:
            table[key] = hook


def under_zero3(module: nn.Module) -> bool:
    """Whether a call of `module` makes ZeRO-3 gather its parameters."""
    return any(map(_gathers, module._forward_pre_hooks.values()))


def _gathers(hook: Any) -> bool:
    return getattr(hook, "__module__", None) in ("deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx")
