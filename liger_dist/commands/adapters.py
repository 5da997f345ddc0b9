"""New LoRA adapters: which weights get one. `train` and `plan` both ask here."""

import re
import warnings
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from liger_dist._internals.modules import clone_with, whole_shape
from liger_dist.commands.models import text_path
from liger_dist.layers.experts import is_stack
from liger_dist.layers.linear.paired import PairedLinear

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel

EVERY_LINEAR = "all-linear"

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LAYERS = (nn.Linear, Conv1D, nn.Embedding, nn.MultiheadAttention, *_CONVOLUTIONS)  # that PEFT wraps as modules
_STACKED = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def attach(model: PreTrainedModel, config: "LoraConfig", in_fp32: bool) -> "PeftModel":
    from peft import get_peft_model

    named = config.target_modules
    with warnings.catch_warnings():
        # PEFT tells of what it then handles, or the export does: Conv1D, tied weights, and a base model's new name.
        warnings.filterwarnings("ignore", ".*(fan_in_fan_out|tie_word_embeddings|base_model_name_or_path)")
        weightless = next(model.parameters()).is_meta
        adapted = get_peft_model(model, config, autocast_adapter_dtype=in_fp32, low_cpu_mem_usage=weightless)
    if not isinstance(named, str | None) and not set(config.target_modules) <= set(named):
        # PEFT has shortened the names. When it loads the adapter, it would take the short ones for experts' too.
        config.target_modules = set(adapted.base_model.targeted_module_names)
    return adapted


def unreached_layers(model: PreTrainedModel) -> list[str]:
    """Layers whose adapters would never run: those off the text's path, and those that Mamba's kernels bypass."""
    spared: set[nn.Module | None] = set(model.modules()) - set(text_path(model).modules())
    for module in model.modules():
        if hasattr(module, "conv1d") and hasattr(module, "D"):
            spared |= {getattr(module, name, None) for name in ("conv1d", "out_proj", "dt_proj")}
    return [name for name, module in model.named_modules() if module in spared and not list(module.children())]


def targets_for(model: PreTrainedModel, names: Sequence[str], dropout: float) -> dict[str, str | list[str] | None]:
    """The arguments of `LoraConfig` that choose the weights. With no `names`: linear layers but the head, and experts.

    A name is the end of a layer's or a weight's name, or a regular expression for all of it.
    """
    spared, unusual, head = unreached_layers(model), _nonstandard_layers(model), model.get_output_embeddings()
    layers, bare = _candidates(model, set(spared), unusual)
    modules: str | list[str]
    if names:
        modules, parameters = _named(names, layers, bare)
        if parameters and dropout:
            raise ValueError(
                f"--lora-targets: PEFT has no dropout for {parameters[0]}, which is no plain layer; "
                "leave out --lora-dropout, or that target"
            )
    else:
        linear = {f"{name}.weight" for name, it in unusual.items() if isinstance(it, nn.Linear) and it is not head}
        parameters = [
            it for it, shape in bare.items() if it in linear or (len(shape) == 3 and _belongs_to_experts(model, it))
        ]
        modules = EVERY_LINEAR
        if dropout and parameters:  # PEFT has none for these, and in some models "all-linear" means experts too
            modules = [name for name, it in layers.items() if isinstance(it, nn.Linear | Conv1D) and it is not head]
            parameters = []
    excluded = [*spared, *unusual] if modules else None
    return {"target_modules": modules, "target_parameters": parameters or None, "exclude_modules": excluded or None}


def _belongs_to_experts(model: PreTrainedModel, name: str) -> bool:
    path, _, own = name.rpartition(".")
    return "expert" in name.lower() or is_stack(model.get_submodule(path), own)


def _named(names: Sequence[str], layers: Collection[str], bare: Collection[str]) -> tuple[list[str], list[str]]:
    modules, parameters = [], []
    for target in names:
        weights = [name for name in bare if any(_matches(target, it) for it in _spellings(name))]
        found = [name for name in layers if _matches(target, name)]
        if not found and not weights:  # which PEFT would pass over, as long as another name matches
            choices = sorted({name.removesuffix(".weight").rpartition(".")[2] for name in (*layers, *bare)})
            raise ValueError(f'--lora-targets: there is no layer "{target}" to adapt; choose from {", ".join(choices)}')
        modules += [target] if not weights and all(f".{name}".endswith(f".{target}") for name in found) else found
        parameters += weights
    return modules, sorted(set(parameters))


def _candidates(
    model: PreTrainedModel, spared: Collection[str], unusual: Collection[str]
) -> tuple[dict[str, nn.Module], dict[str, tuple[int, ...]]]:
    """The layers that PEFT can wrap, and the shapes of the other matrices and stacks of them, by name."""
    modules = {name: module for name, module in model.named_modules() if name not in spared}
    layers = {name: module for name, module in modules.items() if isinstance(module, _LAYERS) and name not in unusual}
    shapes = {
        f"{name}.{own}": whole_shape(weight)
        for name, module in modules.items()
        if name and name not in layers
        for own, weight in module.named_parameters(recurse=False)
        if "bias" not in own
    }
    return layers, {name: shape for name, shape in shapes.items() if len(shape) in (2, 3) and min(shape) > 1}


def _nonstandard_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Subclasses of Linear and Embedding that compute something else, such as a router or a normalised head.

    PEFT would add to their output, and merging would then give another model. An adapter on the weight itself is exact.
    """
    modules, plain = dict(model.named_modules()), dict[type, bool]()
    for module in modules.values():
        if isinstance(module, nn.Linear) and type(module) not in plain:
            plain[type(module)] = type(module).forward is nn.Linear.forward or _is_plain_matmul(module)
        elif isinstance(module, nn.Embedding):  # PEFT knows of a scale
            plain[type(module)] = type(module).forward is nn.Embedding.forward or hasattr(module, "embed_scale")
    return {name: module for name, module in modules.items() if not plain.get(type(module), True)}


def _is_plain_matmul(layer: nn.Linear) -> bool:
    """Whether its own forward is that of `nn.Linear`, on a small weight."""
    if isinstance(layer, PairedLinear) or type(layer).__module__.startswith("bitsandbytes."):
        return True
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(size, generator=generator, device="cpu") for size in ((3, 16), (8, 16)))
    try:
        return torch.allclose(
            clone_with(layer, {"weight": weight, "bias": None}, False).forward(x), x @ weight.T, atol=1e-4
        )
    except Exception:  # it takes or returns something else
        return False


def _spellings(name: str) -> list[str]:
    """A weight goes by its own name, by its module's, and by those of the layers that were stacked into it."""
    module, _, own = name.rpartition(".")
    return [name, module, *(f"{module}.{it}" for it in _STACKED.get(own, ()))]


def _matches(target: str, name: str) -> bool:
    try:
        return f".{name}".endswith(f".{target}") or re.fullmatch(target, name) is not None
    except re.error:
        return False
