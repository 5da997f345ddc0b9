"""`apply` and `remove`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from liger_dist.config import Config
from liger_dist.patch.report import Report
from liger_dist.patch.swap import Swap, restore

# A recogniser changes nothing. It returns the fused forward, the reason why a module of its kind is left alone, or None
# for a module of another kind.
_RECOGNISERS: dict[str, tuple[Callable[[nn.Module], Swap | str | None], ...]] = {}


def apply(model: nn.Module, config: Config | Mapping[str, Any] | bool | None = None, **options: Any) -> Report:
    """Fuse this instance in place, and report what was done. Calling it again reconfigures."""
    config = Config.parse(config, **options)
    remove(model)
    report = Report()
    if not config.enabled:
        return report
    for name, module in model.named_modules():
        for part, recognisers in _RECOGNISERS.items():
            for recognise in recognisers if getattr(config, part) else ():
                found = recognise(module)
                if isinstance(found, str):
                    report.skipped[name] = found
                elif found is not None:
                    found.install()
                    report.fused[name] = part
    return report


def remove(model: nn.Module) -> None:
    """Undo `apply`."""
    for module in model.modules():
        restore(module)
