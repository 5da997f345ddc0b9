"""Load a model for training."""

from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from liger_dist._internals.modules import whole_shape
from liger_dist.commands.train import pretrained
from liger_dist.commands.train.job import Job, Origin
from liger_dist.commands.train.options import Options


def auto_class(origin: Origin, config: Any) -> Any:
    return AutoModelForCausalLM if origin.format == 1 else pretrained.auto_class(config)


def load(job: Job, dtype: torch.dtype, teacher: bool = False, device: torch.device | None = None) -> Any:
    """The model as it is before training, the same on every rank and in every launch.

    With a `device`, stored weights go there one by one, and the host never holds them all.
    """
    transformers.logging.disable_progress_bar()
    options = job.options
    name = options.teacher if teacher else options.model
    config = AutoConfig.from_pretrained(name)
    torch.manual_seed(options.seed)
    if options.random_init and not teacher:
        return _text_only(job.origin, auto_class(job.origin, config).from_config(config, dtype=dtype))
    more = {}
    if options.qlora and not teacher and not hasattr(config, "quantization_config"):
        more["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model = auto_class(job.origin, config).from_pretrained(name, dtype=dtype, device_map=device, **more)
    return _text_only(job.origin, model)


def outline(origin: Origin, config: Any, dtype: torch.dtype) -> Any:
    """The model with its parameters on the meta device."""
    with init_empty_weights():
        model = auto_class(origin, config).from_config(config, dtype=dtype)
    model.tie_weights()
    return _text_only(origin, model)


def _text_only(origin: Origin, model: Any) -> Any:
    """Freeze what text never reaches, such as a vision tower, so that weight decay leaves it alone."""
    if origin.format > 1 and model.config.get_text_config() is not model.config:
        reached = set(nn.ModuleList(_text_parts(model)).parameters())
        for parameter in set(model.parameters()) - reached:
            parameter.requires_grad_(False)
    return model


def _text_parts(model: Any) -> list[nn.Module]:
    return [part for part in (model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()) if part]


def with_adapters(options: Options, origin: Origin, model: Any, in_fp32: bool) -> Any:
    if not options.adapted:
        return model
    from peft import LoraConfig, get_peft_model

    rank, left_out = options.lora_rank or 16, _left_out(model) if origin.format > 1 else []
    _check_targets(options, model, left_out)
    config = LoraConfig(
        r=rank,
        lora_alpha=options.lora_alpha or 2 * rank,
        lora_dropout=options.lora_dropout or 0.0,
        target_modules=options.targets or "all-linear",
        exclude_modules=left_out or None,
        task_type="CAUSAL_LM",
    )
    torch.manual_seed(options.seed)
    return get_peft_model(model, config, autocast_adapter_dtype=in_fp32)


def _left_out(model: Any) -> list[str]:
    """Layers whose adapters would never run: those off the text's path, and those that Mamba's kernels bypass."""
    spared: set[nn.Module | None] = set()
    if model.config.get_text_config() is not model.config:
        spared = set(model.modules()) - set(nn.ModuleList(_text_parts(model)).modules())
    for module in model.modules():
        if hasattr(module, "conv1d") and hasattr(module, "D"):
            spared |= {getattr(module, name, None) for name in ("conv1d", "out_proj", "dt_proj")}
    return [name for name, module in model.named_modules() if module in spared and not list(module.children())]


def _check_targets(options: Options, model: Any, left_out: list[str]) -> None:
    """PEFT passes over a name that matches nothing, as long as another matches."""
    layers = {
        name: it for name, it in model.named_modules() if len(whole_shape(_weight(it))) > 1 and name not in left_out
    }
    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    for target in options.targets:
        found = [layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")]
        if not found:
            names = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise ValueError(f'--lora-targets: {options.model} has no layer "{target}" to adapt; choose from {names}')
        if any(uses.count(id(layer.weight)) > 1 for layer in found):
            raise ValueError(
                f'--lora-targets: "{target}" shares its weight with another layer, so its adapter could not be merged; '
                "leave it out"
            )


def _weight(module: nn.Module) -> torch.Tensor:
    return dict(module.named_parameters(recurse=False)).get("weight", torch.empty(0))


def parameter_groups(job: Job, model: nn.Module) -> list[dict[str, Any]]:
    """Weight decay goes to matrices, and not to norms and biases."""
    groups: dict[float, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            matrix = len(whole_shape(parameter)) > 1
            groups.setdefault(job.recipe.weight_decay if matrix else 0.0, []).append(parameter)
    return [{"params": parameters, "weight_decay": decay} for decay, parameters in groups.items()]
