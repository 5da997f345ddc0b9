"""Liger's flags, as the options of `apply`. Liger has a flag for each kind of norm and MLP, and `apply` one for all."""

from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter

from torch import nn

from liger_dist.config import nearest
from liger_dist.layers.experts import FusedExperts
from liger_dist.layers.gate import FusedGate
from liger_dist.layers.mlp import FusedMlp
from liger_dist.layers.norm import FusedNorm
from liger_dist.patches.fused import FusedModule
from liger_dist.report import Declined

Flags = Mapping[str, object]  # as the caller gave them: `check_flags` checks the values

_PARTS = {
    "rope": ("rope",),
    "loss": ("fused_linear_cross_entropy",),
    "norm": ("rms_norm", "layer_norm"),
    "mlp": ("swiglu", "geglu", "relu_squared"),
}
FLAGS = ("cross_entropy", *(flag for flags in _PARTS.values() for flag in flags))
_READERS: dict[type[FusedModule], str] = {
    FusedNorm: "formula.kind",
    FusedMlp: "form.activation",
    FusedGate: "activation",
    FusedExperts: "form.gate.activation",
}
_BY_KIND = {
    "rms": "rms_norm",
    "layer": "layer_norm",
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu",
    None: "relu_squared",
}


def check_flags(flags: Flags) -> None:
    for flag, value in flags.items():
        if flag not in FLAGS:
            raise TypeError(f"unknown Liger flag {flag!r}{nearest(flag, FLAGS)}; the flags are {', '.join(FLAGS)}")
        if not isinstance(value, bool | None):
            raise TypeError(f"{flag} must be True or False, not a {type(value).__name__}; pass a model as `model=`")
    if flags.get("cross_entropy") and flags.get("fused_linear_cross_entropy"):
        raise ValueError("cross_entropy and fused_linear_cross_entropy exclude each other; turn one off")


def options_for(model: nn.Module, flags: Flags) -> tuple[dict[str, bool], set[nn.Module]]:
    """Return the options of `apply`, and the modules to leave alone though their option is on."""
    check_flags(flags)
    kinds = {} if all(flags.values()) else {module: _flag_of(module) for module in model.modules()}
    options, off = {"loss": False} if flags.get("cross_entropy") else {}, set[str]()
    for part, names in _PARTS.items():
        present = set(names) & set(kinds.values())
        given = {name: flags[name] for name in names if name in flags}
        if "relu_squared" not in present:  # the others replace each other, since one order of flags serves all
            given.pop("relu_squared", None)
        if any(given.values()):
            options[part] = True
            off |= {name for name, value in given.items() if value is False}  # None is a config's unset option
        elif given:
            options[part] = bool(present & given.keys() and present - given.keys())
            off |= given.keys()
    return options, {module for module, flag in kinds.items() if flag in off}


def _flag_of(module: nn.Module) -> str | None:
    for kind, read in _READERS.items():
        with suppress(Declined):
            if patch := kind.of(module):
                return _BY_KIND.get(attrgetter(read)(patch))
    return None
