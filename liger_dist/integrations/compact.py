"""`"compact_optimizer"`: the AdamW that DeepSpeed or Trainer has, or is about to build, becomes `CompactAdamW`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch.optim import Optimizer

from liger_dist._shadow import shadowed
from liger_dist._types import Kwargs
from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.fuse.apply import compact_fusion
from liger_dist.optim import CompactAdamW
from liger_dist.patches.patch import Fusion
from liger_dist.patches.strict import Failure, refusal
from liger_dist.report import Declined, explain, note

if TYPE_CHECKING:
    from deepspeed.runtime.config import DeepSpeedConfig

_SETTINGS = ("lr", "betas", "eps", "weight_decay")
_ADAMS = {"torch.optim.adam.Adam", "torch.optim.adamw.AdamW", "deepspeed.ops.adam.fused_adam.FusedAdam"}
_NOT_UPCAST = "_liger_dist_kept_bf16"  # a mark on the Trainer


@contextmanager
def without_upcast(trainer: Any) -> Iterator[None]:
    """Round `train`. Under FSDP with `bf16=True` Accelerate makes fp32 weights, unless it reads no mixed precision."""
    accelerator: Any = trainer.accelerator
    prepare: Callable[..., Any] = accelerator.prepare

    def precision(_: object) -> str:
        vars(trainer)[_NOT_UPCAST] = is_kept = _will_be_compact(trainer)
        return "no" if is_kept else accelerator.state.mixed_precision

    def prepare_in_bf16(*objects: Any, **options: Any) -> Any:
        with mock.patch.object(type(accelerator), "mixed_precision", property(precision)):
            return prepare(*objects, **options)

    upcasts = trainer.is_fsdp_enabled and accelerator.mixed_precision == "bf16"
    with shadowed(accelerator, "prepare", prepare_in_bf16 if upcasts else prepare):
        yield


def _will_be_compact(trainer: Any) -> bool:
    offload = trainer.accelerator.state.fsdp_plugin.cpu_offload
    if not compact_fusion(trainer.model) or getattr(offload, "offload_params", hasattr(offload, "pin_memory")):
        return False
    if (given := getattr(trainer.optimizer, "optimizer", trainer.optimizer)) is not None:
        kind = type(given)
    else:
        chosen = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
        kind = chosen[0]
    types = {it.dtype for it in trainer.model.parameters() if it.requires_grad}
    return types == {torch.bfloat16} and (kind is CompactAdamW or _name(kind) in _ADAMS)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def for_trainer(trainer: Any, fusion: Fusion) -> None:
    """Call it once the weights have the type that they train in, and before any state is loaded."""
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # inside Accelerate's
    if trainer.is_deepspeed_enabled or optimizer is None or isinstance(optimizer, CompactAdamW):
        return
    # Another optimizer would lose small updates on the weights that were left in bf16 for this one.
    with _reported(fusion, is_needed=vars(trainer).get(_NOT_UPCAST, False)):
        weights = [it for group in optimizer.param_groups for it in group["params"]]
        if not any(it.dtype == torch.bfloat16 for it in weights):
            raise Declined("no trained weight is in bf16", "load the model in bf16")
        if any(it.device.type != trainer.args.device.type or it.dtype == torch.float16 for it in weights):
            raise Declined("some weights are offloaded, or in fp16", "keep them all on the device, in bf16 or fp32")
        _convert(optimizer)


def for_deepspeed(given: Any, parsed: "DeepSpeedConfig", config: DeepSpeedJson, fusion: Fusion) -> Any:
    """The `optimizer` to build an engine with, in place of the `given` one: an optimizer, a callable or None."""

    def adopted(optimizer: Optimizer) -> Optimizer:
        with _reported(fusion):
            _check_zero(config)
            _convert(optimizer)
            # Or ZeRO would step on fp32 copies. It allows the first only with the second, which is for offload alone.
            parsed.bfloat16_config.bf16_master_weights_and_grads = parsed.bfloat16_config.bf16_optimizer_states = True
            parsed.zero_allow_untested_optimizer = True
        return optimizer

    if isinstance(given, Optimizer):
        return adopted(given)
    if given is not None:
        return lambda weights: adopted(given(weights))
    if config.get("optimizer") is not None:
        with _reported(fusion, succeeds=False):
            settings = settings_in(config)
            return lambda weights: adopted(CompactAdamW(weights, **settings))
    return None


def _check_zero(config: DeepSpeedJson) -> None:
    zero = config.zero
    if zero.offload_optimizer and zero.offload_optimizer.device != "none":
        raise Declined("the optimizer is offloaded", 'remove "offload_optimizer"')
    if config.dtype != torch.bfloat16:
        raise Declined("the weights are not in bf16", 'enable "bf16"')
    if not zero.stage or (zero.stage == 1 and config.get("data_types.grad_accum_dtype") == "fp32"):
        raise Declined("DeepSpeed keeps fp32 weights without ZeRO, and at stage 1 with fp32 gradients", "use stage 2")
    for key in ("zero_optimization.elastic_checkpoint", "checkpoint.load_universal"):
        if config.get(key):
            raise Declined(f'"{key}" needs the state of AdamW itself', "remove that")


def settings_in(config: DeepSpeedJson) -> Kwargs:
    """Those of the AdamW that DeepSpeed would build from the config. Its own has no decay unless it is asked to.

    Raises `Declined` if the compact optimizer cannot stand in under this config.
    """
    _check_zero(config)
    name, given = str(config.get("optimizer.type", "AdamW")), config.get("optimizer.params", {})
    if name.lower() not in ("adam", "adamw"):
        raise Declined(f"the optimizer is {name}", "use AdamW")
    decoupled = name.lower() == "adamw" or given.get("adam_w_mode", True)
    given = {"weight_decay": 0.01 if decoupled and given.get("torch_adam") else 0.0} | given
    _check_rule(given, decoupled)
    return {key: given[key] for key in _SETTINGS if key in given}


def _check_rule(group: Kwargs, decoupled: bool) -> None:
    if group["weight_decay"] and not decoupled:
        raise Declined("the optimizer adds its weight decay to the gradient", "use AdamW")
    if group.get("amsgrad") or group.get("maximize") or not group.get("bias_correction", True):
        raise Declined("the optimizer has amsgrad, maximize or no bias correction", "use plain AdamW")


def _convert(optimizer: Optimizer) -> None:
    """In place, because the script, its scheduler and Accelerate all hold this object."""
    if isinstance(optimizer, CompactAdamW):
        return
    if (name := _name(type(optimizer))) not in _ADAMS:
        raise Declined(f"the optimizer is {name}", "use torch's AdamW")
    if any(optimizer.state.values()):
        raise Declined("the optimizer already has AdamW's state", "start with a new one")
    for group in optimizer.param_groups:
        _check_rule(group, bool(group.get("decoupled_weight_decay") or getattr(optimizer, "adam_w_mode", False)))
    defaults = CompactAdamW([{"params": []}], **{key: optimizer.defaults[key] for key in _SETTINGS}).defaults
    optimizer.__class__, optimizer.defaults = CompactAdamW, defaults
    vars(optimizer).pop("_step_supports_amp_scaling", None)  # or a GradScaler would leave the unscaling to it
    for group in optimizer.param_groups:
        group.update(defaults | group)
    if vars(optimizer).pop("step", None):  # a scheduler's wrapper of the old step. A new one wraps the new step.
        with shadowed(optimizer, "param_groups", []):
            torch.optim.lr_scheduler.LambdaLR(optimizer, [])


@contextmanager
def _reported(fusion: Fusion, succeeds: bool = True, is_needed: bool = False) -> Iterator[None]:
    try:
        yield
    except Declined as reason:
        if is_needed:
            remedy = f'{reason.remedy}, or set "compact_optimizer": false'
            raise ValueError(
                explain("FSDP's weights are in bf16, and the optimizer is not compact", reason, remedy)
            ) from None
        if fusion.config.strict:
            raise refusal(
                [Failure("compact_optimizer", "The optimizer is not compact", str(reason), reason.remedy)]
            ) from None
        note(fusion.report, explain('"compact_optimizer" has no effect', reason, reason.remedy))
    else:
        if succeeds:
            note(fusion.report, "the optimizer is CompactAdamW, whose result is close to AdamW's and not the same.")
