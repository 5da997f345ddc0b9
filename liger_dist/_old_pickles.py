"""Open a fused model that 97021d2 or d87a00b has pickled, with that release's patches inside it.

Each of those patches is loaded before the state of its module. It has that state cleared of patches, and the module
fused anew. This file is imported only when such a pickle names one of the packages that those releases had.
"""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from liger_dist._internals.modules import PARKED, REPLICATE
from liger_dist._pickles import reopen
from liger_dist.config import Config
from liger_dist.patches.fused import FusedModule
from liger_dist.patches.patch import Fusion, Patch

_MODULES = {
    "patch": "swap head levels block fit report fused_norm fused_mlp rope experts layer model pickles",
    "modules": "swap experts gate known mlp norm rope",
    "recognition": "mlp norm",
}
_OF_MODELS = "FusedLoss", "LayersOwner", "FusedModel", "_OldModelSwap"
_PARTS = {"FusedNorm": "norm", "FusedMlp": "mlp", "FusedRope": "rope", "FusedExperts": "mlp"}
_PATCHES = *_OF_MODELS, *_PARTS, "LayerAtLevel", "FusedGate", "AdaptedExperts", "KnownBlocks", "TheirCheckpoint"
_PATCHES += "_OldSwap", "_OldLayerSwap"


class _OldPatch(Patch):
    """It runs only if somebody's wrapper round it was pickled too."""

    kind: str
    old: dict[str, Any]
    removed = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)


class _Inert:
    def __new__(cls, *arguments: object) -> "_Inert":
        vars(self := super().__new__(cls)).update(config=next(iter(arguments), None))  # as `Fusion` was made
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # 97021d2 left its report on modules that have no patch


def migrate(patch: Patch, old: dict[str, Any]) -> None:
    module, kind = old["_module"] if "_module" in old else old["module"], type(patch).__name__
    patch.__class__ = _OldPatch
    Patch.__init__(patch, module)
    vars(patch).update(kind=kind, old=old, previous=old.get("previous"), fusion=Fusion())
    state = dict(vars(module))
    vars(module).clear()
    vars(module)["__setstate__"] = partial(_set_state, module)
    if "_liger_dist_swaps" in state:  # 97021d2 reached most layers through their patches, so those came first
        module.__setstate__(state)


def _set_state(module: nn.Module, state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"]
    found = {patch.kind: patch for patch in state.get("_liger_dist_swaps", ())}
    for patch in state.pop("_liger_dist_swaps", [])[::-1]:
        for place in [name for name, it in state.items() if it is patch or getattr(it, "__self__", None) is patch]:
            state[place] = patch.previous or (type(module).forward.__get__(module) if place in PARKED else None)
    for name in ("forward", "_apply", "_loss_function", "_compiled_call_impl", "_liger_dist_report", REPLICATE):
        if name in state and (state[name] is None or name in ("_liger_dist_report", REPLICATE)):
            del state[name]
    if config := next((_config_of(found[kind].old) for kind in _OF_MODELS if kind in found), None):
        flags = {"cross_entropy": True} if "_LossOfLogits" in found else None
        return reopen(module, (state, Fusion(config, liger_flags=flags).options()))
    module.__setstate__(state)
    # With no head and no level, 97021d2 stored no options. So each of its modules is fused by itself.
    parts = {_PARTS.get(kind) for kind, patch in found.items() if "fusion" not in patch.old}
    for kind in (kind for kind in FusedModule.kinds if kind.part in parts):
        kind.fuse(module, "", Fusion())


def _config_of(old: dict[str, Any]) -> Config:
    if "_levels" in old:  # d87a00b has opened a pickle of 97021d2, and stored it again before any call
        old = {"config": old["_config"], "layers": old["_levels"]}
    return old["fusion"].config if "fusion" in old else old.get("config") or old["layers"][0].old["levels"].config


def _stand_in(name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (_OldPatch,), {}) if name in _PATCHES else _Inert


for _package, _names in _MODULES.items():
    for _name in (f"liger_dist.{_package}.{name}" for name in _names.split()):
        vars(sys.modules.setdefault(_name, ModuleType(_name))).update(__getattr__=_stand_in)
