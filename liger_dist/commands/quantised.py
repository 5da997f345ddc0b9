"""Models that are stored quantised: which can be trained, and their weights at full size."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from liger_dist._internals.modules import parameters, whole_shape
from liger_dist.commands.models import config_parts
from liger_dist.config import JsonObject
from liger_dist.layers.experts import is_stack
from liger_dist.loading import in_4_bits
from liger_dist.ops._packed import Packed

Settings = JsonObject


def settings_of(config: PreTrainedConfig) -> Settings | None:
    """The config's own `quantization_config`, in which a change takes effect."""
    return next(filter(None, (getattr(part, "quantization_config", None) for part in config_parts(config))), None)


def without_quantisation(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy that builds the model at full size."""
    config = copy.deepcopy(config)
    for part in config_parts(config):
        vars(part).pop("quantization_config", None)
    return config


def format_name(settings: Settings) -> str:
    bits = [f"bitsandbytes' {count} bits" for count in (4, 8) if settings.get(f"load_in_{count}bit")]
    return bits[0] if bits else str(settings.get("quant_method"))


def by_bitsandbytes(settings: Settings) -> bool:
    return bool(settings.get("load_in_4bit") or settings.get("load_in_8bit"))


def obstacle(settings: Settings) -> str | None:
    """Why the weights cannot be had at full size, with the remedy, or None if they can."""
    from transformers.quantizers import AutoQuantizationConfig

    remedy = "name the release that is not quantised, and give --qlora if memory is short"
    if settings.get("transform_config"):
        return f"they are rotated as well, and the rotations would be lost; {remedy}"
    try:
        parsed = AutoQuantizationConfig.from_dict(copy.deepcopy(settings))
    except ImportError as error:
        return str(error)
    except Exception as error:  # each format checks its settings in its own way
        return f"transformers refuses their settings ({str(error).partition(' - ')[0]}); {remedy}"
    if by_bitsandbytes(settings) or hasattr(parsed, "dequantize"):
        return None
    return f"transformers cannot dequantise that format; {remedy}"


def is_packed(tensor: Tensor) -> bool:
    """Whether it is one of bitsandbytes' 4-bit weights, or a stack of experts in 4 bits."""
    return isinstance(tensor, Packed) or getattr(tensor, "quant_state", None) is not None


def in_fp8(settings: Settings) -> bool:
    return settings.get("quant_method") == "fp8" or settings.get("format") == "float-quantized"


def has_stacks(model: nn.Module) -> bool:
    """Whether it has stacked experts. Those have no FP8 GEMMs of ours, so such a checkpoint is dequantised."""
    return any(is_stack(module, name) for module in model.modules() for name in parameters(module))


def shape_of(weight: Any) -> tuple[int, ...]:
    """The shape that the weight has at full size."""
    return whole_shape(getattr(weight, "quant_state", None) or weight)


def stays_packed(settings: Settings, engine: str, ranks: int) -> bool:
    """Whether frozen weights are used as they are stored. Each rank then holds them all.

    ZeRO-3 cannot do that. FSDP's shards of dequantised experts are the smaller from four ranks on.
    """
    sharded = engine.startswith("fsdp") and ranks > 3 and not settings.get("load_in_4bit")
    return in_4_bits(settings) and engine != "zero3" and not sharded


def prepare_packed(model: nn.Module) -> None:
    """Keep the bytes of the 4-bit weights as they are, whatever the run does to the model."""
    for module in model.modules():
        weight: Any = dict(module.named_parameters(recurse=False)).get("weight")
        if is_packed(weight):
            # An engine would cast bytes that are stored as floats, and a CPU would repack them for inference alone.
            weight.data, weight.quant_storage = weight.data.flatten().view(torch.uint8)[:, None], torch.uint8
            vars(module).update(quant_storage=torch.uint8, support_avx512bf16_for_cpu=False)


def full_size(weight: Any, owner: nn.Module) -> Tensor:
    """A quantised weight as `owner` holds it, which is that layer in the model that is not quantised."""
    if isinstance(weight, Packed):
        return weight.dequantised()
    from bitsandbytes import functional

    if is_packed(weight):
        matrix = functional.dequantize_4bit(weight.data, weight.quant_state)
    else:
        matrix = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
    return matrix.T.contiguous() if isinstance(owner, Conv1D) else matrix
