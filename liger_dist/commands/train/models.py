"""Load a model for training, or build its outline."""

from typing import TYPE_CHECKING, Any, cast
from unittest import mock

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from liger_dist._internals.conversions import as_stored
from liger_dist._internals.modules import whole_shape
from liger_dist.commands import adapters, quantised
from liger_dist.commands.models import AutoClass
from liger_dist.commands.train import pretrained, saved_adapter
from liger_dist.commands.train.job import Job, Origin, Stored
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.outcome import Refusal
from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.layers.linear.eight_bit import storage_of
from liger_dist.layers.linear.paired import hold_in_pairs
from liger_dist.loading import in_4_bits, load_in_4bit, nf4_config
from liger_dist.ops._float8 import E4M3, has_float8

if TYPE_CHECKING:
    from peft import LoraConfig


def in_four_bits(job: Job, teacher: bool = False) -> bool:
    """Whether `load` returns weights in 4 bits. Only frozen weights can be held so."""
    return (job.options.qlora and not teacher) or keeps_stored_form(job, teacher)


def keeps_stored_form(job: Job, teacher: bool = False) -> bool:
    """Whether the model is stored in 4 bits, and is not dequantised."""
    settings = pretrained.quantisation_of(job.stored(teacher))
    if job.options.qlora and not teacher:
        return bool(settings.get("load_in_4bit")) or (job.origin.rules.packs_experts and in_4_bits(settings))
    frozen = teacher or (job.options.adapted and not job.options.random_init)
    frozen &= teacher or job.options.expert_parallel == 1
    return frozen and quantised.stays_packed(settings, job.recipe.engine, job.recipe.ranks)


def load(job: Job, dtype: torch.dtype, teacher: bool = False, device: torch.device | None = None) -> PreTrainedModel:
    """The base model as it is before training, the same on every rank and in every launch.

    With a `device`, stored weights go there one by one, and the host never holds them all.
    """
    transformers.logging.disable_progress_bar()
    stored = job.stored(teacher)
    config = pretrained.stored_config(stored)
    kind, settings = job.origin.rules.auto_class(config), quantised.settings_of(config) or {}
    torch.manual_seed(job.options.seed)
    if job.options.random_init and not teacher:
        return job.origin.rules.freeze(kind.from_config(pretrained.config_of(stored), dtype=dtype))
    if in_four_bits(job, teacher):
        model = _in_four_bits(job, dtype, teacher, device)
    elif settings and quantised.obstacle(settings):  # a teacher, which need only run
        model = kind.from_pretrained(stored.base, config=config, dtype=dtype, device_map=device)
    elif not _may_keep_fp8(job, teacher) or (model := _in_fp8(job, dtype, device)) is None:
        model = at_full_size(job.origin, stored, dtype, device)
    if stored.embeddings:
        model.resize_token_embeddings(stored.embeddings, mean_resizing=False)
    return job.origin.rules.freeze(model)


def at_full_size(
    origin: Origin, stored: Stored, dtype: torch.dtype, device: torch.device | None = None, **options: object
) -> PreTrainedModel:
    """Load the model, and dequantise its weights if they are stored quantised."""
    config = pretrained.stored_config(stored)
    kind, settings = origin.rules.auto_class(config), quantised.settings_of(config)
    if settings is None:
        return kind.from_pretrained(stored.base, config=config, dtype=dtype, device_map=device, **options)
    plain = outline(origin, quantised.without_quantisation(config), dtype)
    if not (packed := quantised.by_bitsandbytes(settings)):
        settings["dequantize"] = True
    source = _read_quantised(kind, stored, config=config, dtype=dtype, device_map=device or "cpu", **options)
    weights = source.state_dict(keep_vars=True)
    for name in plain.state_dict() if packed else ():
        if quantised.is_packed(weights[name]) or weights[name].dtype == torch.int8:
            weights[name] = quantised.full_size(weights[name], plain.get_submodule(name.rpartition(".")[0])).to(dtype)
    return _filled(plain, weights, dtype, device)


def _filled(
    model: PreTrainedModel, weights: dict[str, Tensor], dtype: torch.dtype, device: torch.device | None
) -> PreTrainedModel:
    """Give an outline the weights of a quantised model, which also has scales and the like."""
    own = {}
    for name, place in model.state_dict().items():
        weight = weights[name].detach()
        own[name] = weight.to(dtype) if place.is_meta and weight.ndim > 1 else weight
    model.load_state_dict(own, assign=True)
    model.tie_weights()
    return model.to(device).eval()


def _read_quantised(kind: AutoClass, stored: Stored, **options: object) -> PreTrainedModel:
    try:
        # Rank 0 may be alone here, and compressed-tensors would share out its work among all ranks.
        with mock.patch.object(torch.distributed, "is_initialized", lambda: False):
            model, found = kind.from_pretrained(stored.base, output_loading_info=True, **options)
        if found["missing_keys"]:
            raise ValueError(f"its files have no {min(found['missing_keys'])}")
    except (ValueError, RuntimeError, ImportError, KeyError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise Refusal(
            f"transformers cannot dequantise {stored.base}: {error}; name the release that is not quantised"
        ) from error
    return model


def _in_four_bits(job: Job, dtype: torch.dtype, teacher: bool, device: torch.device | None) -> PreTrainedModel:
    stored, rules = job.stored(teacher), job.origin.rules
    config = pretrained.stored_config(stored)
    kind, name, settings = rules.auto_class(config), cast(str | None, stored.base), quantised.settings_of(config) or {}
    options: dict[str, object] = {"config": config, "dtype": dtype, "device_map": device, "output_loading_info": True}
    if not (kept := keeps_stored_form(job, teacher)):
        options["quantization_config"] = nf4_config(dtype)
    if settings.get("load_in_4bit"):
        settings["bnb_4bit_compute_dtype"] = str(dtype).removeprefix("torch.")
    elif settings and not kept:  # transformers goes from no format to another
        plain = at_full_size(job.origin, stored, dtype)
        kind, name = cast(Any, type(plain)), None
        options |= {"config": plain.config, "state_dict": as_stored(plain, plain.state_dict())}
    in_mxfp4 = kept and not settings.get("load_in_4bit")
    with_experts = in_mxfp4 or (job.options.qlora and not teacher and rules.packs_experts)
    model, found = load_in_4bit(name, kind, **options) if with_experts else kind.from_pretrained(name, **options)
    if in_mxfp4 and found["missing_keys"]:
        raise Refusal(f"the files of {name} have no {min(found['missing_keys'])}; download them again")
    quantised.prepare_packed(model)
    return model


def _may_keep_fp8(job: Job, teacher: bool) -> bool:
    """Whether `load` tries to keep the weights of a checkpoint in FP8."""
    stored, recipe = job.model, job.recipe
    if teacher or job.options.qlora or job.options.random_init or not job.options.adapted:
        return False
    card = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    return bool(
        quantised.in_fp8(pretrained.quantisation_of(stored))
        and recipe.fusion.get("fp8")
        and recipe.fusion.get("enabled", True)
        and recipe.precision != "fp16"
        and has_float8(card)
        and not DeepSpeedJson(job.deepspeed or {}).lossy_for_pairs
        and not (stored.adapter and saved_adapter.needs_whole_weights(stored.adapter))
    )


def _in_fp8(job: Job, dtype: torch.dtype, device: torch.device | None) -> PreTrainedModel | None:
    """The model with its Linears in FP8, or None if it has other FP8 weights too, and must be dequantised."""
    config = pretrained.stored_config(job.model)
    plain, kind = outline(job.origin, config, dtype), job.origin.rules.auto_class(config)
    if quantised.has_stacks(plain):
        return None
    source = _read_quantised(kind, job.model, config=config, dtype=dtype, device_map=device or "cpu")
    weights = source.state_dict(keep_vars=True)
    in_bytes = {name for name, it in source.named_parameters() if it.element_size() == 1}
    for name in in_bytes & plain.state_dict().keys():
        path = name.removesuffix(".weight")
        storage = storage_of(linear := source.get_submodule(path)) if path != name else None
        if storage is None or weights[name].dtype != E4M3 or type(own := plain.get_submodule(path)) is not nn.Linear:
            return None
        if own is plain.get_output_embeddings() or own.in_features % 2:  # a head may be resized, or tied
            return None
        hold_in_pairs(own, storage.blocks(linear), dtype)
        weights[name] = own.weight
    if not plain.state_dict().keys() <= weights.keys():  # some are packed in another format
        return None
    return _filled(plain, weights, dtype, device)


def outline(origin: Origin, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """The model at full size, with its parameters on the meta device."""
    with init_empty_weights():
        model = origin.rules.auto_class(config).from_config(quantised.without_quantisation(config), dtype=dtype)
    model.tie_weights()
    return origin.rules.freeze(model)


def with_adapters(
    options: Options, origin: Origin, model: PreTrainedModel, in_fp32: bool, stored: Stored | None = None
) -> PreTrainedModel:
    """The model that is trained: with the adapter that `stored` names, or with new ones if the flags ask for them."""
    if not options.adapted:
        return model
    torch.manual_seed(options.seed)
    if stored and stored.adapter:
        model = saved_adapter.attach(model, stored.adapter, in_fp32, options.lora_dropout)
    else:
        model = adapters.attach(model, _new_adapters(options, origin, model, stored), in_fp32)
    for parameter in model.parameters():
        if in_fp32 and parameter.requires_grad:  # PEFT leaves out the layers that it trains whole
            parameter.data = parameter.data.float()
    return model


def frozen(stored: Stored, model: PreTrainedModel, in_fp32: bool) -> PreTrainedModel:
    """A reference or a teacher."""
    if stored.adapter:
        model = saved_adapter.attach(model, stored.adapter, in_fp32, None)
    return model.requires_grad_(False).eval()


def _new_adapters(options: Options, origin: Origin, model: PreTrainedModel, stored: Stored | None) -> "LoraConfig":
    from peft import LoraConfig

    rank, alpha, dropout = options.lora_settings.values()
    targets = origin.rules.lora_targets(options, model, stored)
    return LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=float(dropout), task_type="CAUSAL_LM", **targets)


def parameter_groups(job: Job, model: nn.Module) -> list[dict[str, Any]]:
    """Weight decay goes to matrices, and not to norms and biases."""
    groups: dict[float, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            matrix = len(whole_shape(parameter)) > 1
            groups.setdefault(job.recipe.weight_decay if matrix else 0.0, []).append(parameter)
    return [{"params": parameters, "weight_decay": decay} for decay, parameters in groups.items()]
