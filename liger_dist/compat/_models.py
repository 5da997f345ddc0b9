"""Liger's ways of patching a model, each of which ends in `apply`."""

import sys
from functools import partial
from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from liger_dist._home import home
from liger_dist._imports import when_imported
from liger_dist._types import Args, Kwargs
from liger_dist.compat._alias import serve_liger
from liger_dist.compat._flags import FLAGS, Flags, check_flags, options_for
from liger_dist.config import Config
from liger_dist.fuse.apply import apply_except, report_of
from liger_dist.head.call import path_to_head
from liger_dist.head.causal_loss import LossFunction, has_stock_loss, undivided_loss
from liger_dist.head.fused import FusedLoss
from liger_dist.integrations.builds import when_built
from liger_dist.integrations.trl import has_trl_head
from liger_dist.ops._cross_entropy import divided
from liger_dist.patches.patch import patches_in
from liger_dist.report import Report, announce

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_wanted: dict[str, Flags] = {}  # Liger's flags, by the model types to fuse when they are built


def fuse(model: nn.Module, flags: Flags, base: Config | None = None) -> None:
    report = apply_flags(model, flags, base)
    if any(map(path_to_head, model.modules())):
        announce(report)


def apply_flags(model: nn.Module, flags: Flags, base: Config | None) -> Report:
    # TRL turns Liger's loss off for the sake of its own head. Ours takes the place of that, and drops the padding.
    if not flags.get("cross_entropy") and any(map(has_trl_head, model.modules())):
        flags = {name: value for name, value in flags.items() if name != "fused_linear_cross_entropy"}
    options, left = options_for(model, flags)
    if options.get("loss", True):
        _check_loss_is_ligers()
    report = apply_except(model, Config.parse(base, **options), left, flags)
    if flags.get("cross_entropy"):
        report.fused |= _install_cross_entropy(model)
    return report


def _check_loss_is_ligers() -> None:
    """Raise if somebody has replaced the loss that Liger's models call. Ours would ignore that in silence."""
    name, module = "liger_fused_linear_cross_entropy", sys.modules.get("liger_kernel.transformers.functional")
    if module is not None and not home(getattr(module, name)).startswith(("liger_kernel.", "liger_dist.")):
        raise ValueError(
            f"something has replaced {name}, as Axolotl's liger_use_token_scaling does, and a model that liger-dist "
            "fuses does not call it; turn that off, or train with Liger itself"
        )


class _LossOfLogits(LossFunction):
    """Liger's `cross_entropy=True`: the logits are built, and their loss makes no fp32 copy of them."""

    def loss(self, logits: Any, vocab_size: int, labels: tuple[Any, ...], divisor: Any) -> Tensor | None:
        return divided(undivided_loss(logits, vocab_size, labels, divisor), divisor)


def _install_cross_entropy(model: nn.Module) -> dict[str, str]:
    found = {name: module for name, module in model.named_modules() if path_to_head(module) and has_stock_loss(module)}
    for module in found.values():
        _LossOfLogits(module).install()
    return {f"{name}.loss_function".lstrip("."): "loss" for name in found}


def fuse_when_built(kind: str, flags: Flags) -> None:
    """Fuse every model of this type that is built from now on."""
    check_flags(flags)
    when_built(_fuse_if_wanted)
    _wanted[kind] = flags


def _flags_for(model: "PreTrainedModel") -> Flags | None:
    kind = str(getattr(model.config, "model_type", "")).replace("-", "_")
    return _wanted.get(kind, _wanted.get(kind.partition("_text")[0]))


def _fuse_if_wanted(model: nn.Module) -> bool:
    if (flags := _flags_for(model)) is not None:
        fuse(model, flags)
    return flags is not None


class AutoLigerKernelForCausalLM:
    """`AutoModelForCausalLM`, which also takes Liger's flags. Only the model that it returns is fused."""

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | PathLike[str], *model_args: Any, **kwargs: Any
    ) -> Any:
        return _build("from_pretrained", (pretrained_model_name_or_path, *model_args), kwargs)

    @classmethod
    def from_config(cls, config: "PreTrainedConfig", **kwargs: Any) -> "PreTrainedModel":
        return _build("from_config", (config,), kwargs)


def _build(method: str, args: Args, kwargs: Kwargs) -> Any:
    from transformers import AutoModelForCausalLM

    flags = {flag: kwargs.pop(flag) for flag in FLAGS if flag in kwargs}
    check_flags(flags)  # before the weights load
    result = getattr(AutoModelForCausalLM, method)(*args, **kwargs)
    fuse(result[0] if isinstance(result, tuple) else result, flags)
    return result


def install() -> None:
    """Serve `import liger_kernel`, and Trainer's `use_liger_kernel=True`. Liger need not be installed."""
    serve_liger(even_if_installed=True)
    install_with(None)


def install_with(default: Config | None) -> None:
    """Serve Trainer's flag, with `liger_kernel_config` on top of `default`. An installed Liger keeps its imports."""
    serve_liger(even_if_installed=False)

    def serve(trainer: ModuleType) -> None:
        vars(trainer)["apply_liger_kernel"] = partial(serve_flag, default=default)

    when_imported("transformers.trainer", serve)


def serve_flag(model: nn.Module, kernel_config: Flags | None, default: Config | None = None) -> None:
    """What Trainer's `use_liger_kernel=True` does."""
    if kernel_config or not report_of(model):
        fuse(model, kernel_config or {}, next((it.fusion.config for it in patches_in(model, FusedLoss)), default))
    else:
        for patch in patches_in(model, FusedLoss):  # which then honours Liger's keywords
            patch.fusion.liger_flags = patch.fusion.liger_flags or {}
