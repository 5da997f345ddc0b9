"""Open a fused model that release 97021d2 has pickled. Its patches have moved, so it is fused anew at its first call."""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from liger_dist.fuse.apply import apply
from liger_dist.layers.norm import NormFormula
from liger_dist.patches.patch import Fusion, Patch
from liger_dist.report import Report, note

_MOVED = ("patch", "head", "levels", "block", "fit", "report", "fused_norm", "fused_mlp", "rope", "experts")


class _OldSwap(Patch):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_module": state["module"], "previous": state["previous"], "fusion": Fusion()})
        self._config, self._levels = state.get("config"), state.get("layers")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if self.removed or not self.of_model or vars(module).get("forward") is not self:
            note(_unfused, "A model from an older release's pickle runs unfused; call `liger_dist.apply` on it.")
            return self.stock(*args, **kwargs)
        apply(module, self._config or self._levels[0].levels.config)  # type: ignore[index]
        return module.forward(*args, **kwargs)


class _OldModelSwap(_OldSwap):
    of_model = True


class _OldLayerSwap(_OldSwap):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.levels = state["levels"]


class _Inert(SimpleNamespace):
    def __init__(self, *_: Any) -> None:
        pass


_unfused = Report()
_NAMES: dict[str, Any] = {"Report": Report, "NormFormula": NormFormula, "LayerPatch": _OldLayerSwap}
_NAMES |= dict.fromkeys(("FusedLoss", "LayersOwner"), _OldModelSwap)
_NAMES |= dict.fromkeys(("FusedNorm", "FusedMlp", "FusedRope", "FusedExperts"), _OldSwap)
_NAMES |= dict.fromkeys(("Levels", "Blocks", "Fit", "_Unbound", "_stock_replica"), _Inert)


def register() -> None:
    for name in _MOVED:
        vars(sys.modules.setdefault(f"liger_dist.patch.{name}", ModuleType(name))).update(_NAMES)
