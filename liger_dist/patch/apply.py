"""`apply` and `remove`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from liger_dist.config import PARTS, Config
from liger_dist.head.call import path_to_head
from liger_dist.head.fused import FusedLoss
from liger_dist.modules import experts, rope
from liger_dist.modules.swap import Swap, restore
from liger_dist.patch.levels import install_levels
from liger_dist.recognition import mlp, norm
from liger_dist.report import Report, announce

# A recogniser changes nothing. It returns the fused forward, the reason why a module of its kind is left alone, or None
# for a module of another kind.
_RECOGNISERS: dict[str, tuple[Callable[[nn.Module], Swap | str | None], ...]] = {
    "norm": (norm.recognise,),
    "mlp": (mlp.recognise, experts.recognise),
    "rope": (rope.recognise,),
}


def apply(model: nn.Module, config: Config | Mapping[str, Any] | bool | None = None, **options: Any) -> Report:
    """Fuse this instance in place, and report what was done. Calling it again reconfigures.

    `config` is the `"liger_dist"` entry of a DeepSpeed JSON, and `options` override its keys. Under `strict`, a part
    that cannot be fused is an error, and the model is left unfused.
    """
    config = Config.parse(config, **options)
    if not isinstance(model, nn.Module):
        raise TypeError(f"apply takes a torch.nn.Module, not {type(model).__name__}; load the model first")
    remove(model)
    report = Report()
    if config.enabled:
        try:
            _fuse(model, config, report)
        except BaseException:
            remove(model)
            raise
    model.__dict__["_liger_dist_report"] = report
    return report


def remove(model: nn.Module) -> None:
    """Undo `apply`."""
    for module in model.modules():
        restore(module)
        module.__dict__.pop("_liger_dist_report", None)


def report_of(model: nn.Module) -> Report | None:
    """The report of the `apply` that was called on `model` or on a part of it."""
    return next((found for module in model.modules() if (found := module.__dict__.get("_liger_dist_report"))), None)


def apply_once(model: nn.Module, config: Config | None = None) -> None:
    """For the engines' hooks: fuse a model unless its owner has called `apply`, and have rank 0 print the report."""
    announce(report_of(model) or apply(model, config))


def _fuse(model: nn.Module, config: Config, report: Report) -> None:
    for name, module in model.named_modules():
        for part, recognisers in _RECOGNISERS.items():
            for recognise in recognisers if getattr(config, part) else ():
                found = recognise(module)
                if isinstance(found, str):
                    report.skipped[name] = found
                elif found is not None:
                    found.install()
                    report.fused[name] = part
        if config.mlp and name not in report.fused and (reason := mlp.unknown_form(module)):
            report.skipped.setdefault(name, reason)
    install_levels(model, config, report)
    if config.loss:
        _fuse_heads(model, config, report)
    if not report.fused and not report.skipped and any(getattr(config, part) for part in PARTS):
        report.skipped[""] = "it has no norm, gated MLP or RoPE call of a kind that was asked for"
    if config.strict and report.skipped:
        raise ValueError(
            f'"strict" is set and {len(report.skipped)} parts cannot be fused; turn those off, or "strict".\n{report}'
        )


def _fuse_heads(model: nn.Module, config: Config, report: Report) -> None:
    """The outermost module that names a head is the one that takes the labels."""
    heads = set()
    for name, module in model.named_modules():
        path = path_to_head(module)
        if path is None or (head := module.get_output_embeddings()) in heads:  # type: ignore[operator]
            continue
        heads.add(head)
        swap = FusedLoss(module, path, ".".join(filter(None, (name, *path))), config, report)
        # Installed even when skipped: it takes `skip_logits`, and looks at the head anew in each call.
        swap.install()
        if reason := swap.reason_to_skip():
            report.skipped[swap.name] = reason
        else:
            report.fused[swap.name] = "loss"
    if not heads:
        report.skipped[""] = "no loss to fuse: nothing here has a `get_output_embeddings()` that returns a head"
