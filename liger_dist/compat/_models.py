"""Liger's ways of patching a model, each of which ends in `apply`."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from liger_dist import ops
from liger_dist._imports import when_imported
from liger_dist._shadow import shadowed
from liger_dist.compat._arguments import only
from liger_dist.config import Config, nearest
from liger_dist.head.call import path_to_head
from liger_dist.head.causal_loss import has_stock_loss, targets
from liger_dist.head.fused import FusedLoss
from liger_dist.modules.swap import Swap, swaps
from liger_dist.patch.apply import apply, report_of
from liger_dist.report import announce

_PREFIX = "apply_liger_kernel_to_"
_POSITIONS = "rope", "cross_entropy", "fused_linear_cross_entropy", "rms_norm", "swiglu", "model"
_PARTS = {
    "rope": ("rope",),
    "loss": ("fused_linear_cross_entropy",),
    "norm": ("rms_norm", "layer_norm"),
    "mlp": ("swiglu", "geglu"),
}
_FLAGS = ("cross_entropy", "relu_squared", *(flag for flags in _PARTS.values() for flag in flags))

_wanted: dict[str, dict[str, Any]] = {}  # Liger's flags, by the model types to fuse when they are built
_loading: ContextVar[list[nn.Module] | None] = ContextVar("loading", default=None)


def _options(flags: Mapping[str, Any]) -> dict[str, bool]:
    """Liger's flags as our options."""
    for flag, value in flags.items():
        if flag not in _FLAGS:
            raise TypeError(f"unknown Liger flag {flag!r}{nearest(flag, _FLAGS)}; the flags are {', '.join(_FLAGS)}")
        if not isinstance(value, bool):
            raise TypeError(f"{flag} must be True or False, not a {type(value).__name__}; pass a model as `model=`")
    only("relu_squared", flags.get("relu_squared", False), False, remedy="there is no such kernel")
    options = {}
    for part, names in _PARTS.items():
        values = {flags[name] for name in names if name in flags}
        if len(values) > 1:
            raise ValueError(f'{" and ".join(names)} are one option here, "{part}"; give them the same value')
        if values:
            options[part] = values.pop()
    if flags.get("cross_entropy") and options.setdefault("loss", False):
        raise ValueError("cross_entropy and fused_linear_cross_entropy exclude each other; turn one off")
    return options


def _fuse(model: nn.Module, flags: Mapping[str, Any], base: Config | None = None) -> None:
    report = apply(model, base, **_options(flags))
    if flags.get("cross_entropy"):
        report.fused |= _install_cross_entropy(model)
    if any(map(path_to_head, model.modules())):
        announce(report)


class _LossOfLogits(Swap):
    """Liger's `cross_entropy=True`: the logits are built, and their loss makes no fp32 copy of them."""

    part = "loss"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if not self.removed and has_stock_loss(self.module):
                stack.enter_context(shadowed(self.module, "_loss_function", _causal_lm_loss))
            return self.stock(*args, **kwargs)


def _install_cross_entropy(model: nn.Module) -> dict[str, str]:
    found = {name: module for name, module in model.named_modules() if path_to_head(module) and has_stock_loss(module)}
    for module in found.values():
        _LossOfLogits(module).install()
    return {f"{name}.loss_function".lstrip("."): "loss" for name in found}


def _causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    target = targets(labels, shift_labels, ignore_index)
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = ops.cross_entropy(
        logits.reshape(-1, vocab_size), target.flatten(), ignore_index=ignore_index, reduction=reduction
    )
    if num_items_in_batch is None:
        return loss
    return loss / (num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch)


def patcher(name: str) -> Callable[..., None] | None:
    """The function `apply_liger_kernel_to_<type>`, for any model type that transformers has."""
    if not name.startswith(_PREFIX):
        return None
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    kind = name.removeprefix(_PREFIX)
    if not any(known.replace("-", "_") == kind for known in CONFIG_MAPPING_NAMES):
        return None

    def patch(*args: Any, **flags: Any) -> None:
        """Fuse `model` or, without one, every model of this type that is built from now on."""
        positional = dict(zip(_POSITIONS, args, strict=False))
        if len(args) > len(_POSITIONS) or positional.keys() & flags.keys():
            raise TypeError(f"{name} takes {', '.join(_POSITIONS)}, each once; pass them by name")
        flags |= positional
        if (model := flags.pop("model", None)) is not None:
            _fuse(model, flags)
        else:
            _options(flags)
            _watch_builds()
            _wanted[kind] = flags

    patch.__name__ = patch.__qualname__ = name
    return patch


def _flags_for(model: Any) -> dict[str, Any] | None:
    kind = str(getattr(model.config, "model_type", "")).replace("-", "_")
    return _wanted.get(kind, _wanted.get(kind.partition("_text")[0]))


@functools.cache
def _watch_builds() -> None:
    """Every constructor ends in `post_init`. A loader goes on after that, to quantise or shard, so we wait for it."""
    from transformers import PreTrainedModel

    post_init = PreTrainedModel.post_init

    @functools.wraps(post_init)
    def finish_and_fuse(model: nn.Module) -> None:
        post_init(model)
        if (waiting := _loading.get()) is not None:
            waiting.append(model)
        else:
            _fuse_built([model])

    PreTrainedModel.post_init = finish_and_fuse
    for name in ("from_pretrained", "_from_config"):
        setattr(PreTrainedModel, name, classmethod(_then_fusing(getattr(PreTrainedModel, name).__func__)))


def _then_fusing(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_and_fuse(*args: Any, **kwargs: Any) -> Any:
        if _loading.get() is not None:
            return load(*args, **kwargs)
        built: list[nn.Module] = []
        token = _loading.set(built)
        try:
            result = load(*args, **kwargs)
        finally:
            _loading.reset(token)
        _fuse_built(built)
        return result

    return load_and_fuse


def _fuse_built(models: list[nn.Module]) -> None:
    """A model is finished after its parts, and fusing it covers them."""
    covered: set[nn.Module] = set()
    for model in reversed(models):
        if model not in covered and (flags := _flags_for(model)) is not None:
            _fuse(model, flags)
            covered.update(model.modules())


class AutoLigerKernelForCausalLM:
    """`AutoModelForCausalLM`, which also takes Liger's flags. Only the model that it returns is fused."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Any:
        return _build("from_pretrained", (pretrained_model_name_or_path, *model_args), kwargs)

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        return _build("from_config", (config,), kwargs)


def _build(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from transformers import AutoModelForCausalLM

    flags = {flag: kwargs.pop(flag) for flag in _FLAGS if flag in kwargs}
    _options(flags)  # before the weights load
    result = getattr(AutoModelForCausalLM, method)(*args, **kwargs)
    _fuse(result[0] if isinstance(result, tuple) else result, flags)
    return result


def install() -> None:
    """Make `use_liger_kernel=True` fuse with liger-dist, in Trainer and its subclasses. Liger need not be installed."""
    install_with(None)


def install_with(default: Config | None) -> None:
    """`liger_kernel_config` goes on top of `default`."""

    def apply_liger_kernel(model: nn.Module, kernel_config: Mapping[str, Any] | None) -> None:
        if kernel_config or not report_of(model):
            ours = (swap for module in model.modules() for swap in swaps(module) if isinstance(swap, FusedLoss))
            _fuse(model, kernel_config or {}, next((swap.config for swap in ours), default))

    when_imported("transformers.trainer", lambda trainer: setattr(trainer, "apply_liger_kernel", apply_liger_kernel))
