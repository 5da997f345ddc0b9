"""`load_in_4bit`: transformers' own loading, in which each stack of experts goes to 4 bits as it arrives."""

import os
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from liger_dist._internals.conversions import is_loaded
from liger_dist._internals.peft import LORA_ON_PARAMETER, before_merging, kind_name
from liger_dist.config import JsonObject
from liger_dist.layers.experts import can_pack
from liger_dist.ops._packed import MXFP4_BYTES, Packed, frozen_error


def load_in_4bit(name: str | None, model_class: Any = AutoModelForCausalLM, **options: Any) -> PreTrainedModel:
    """`model_class.from_pretrained(name, **options)`, with the frozen weights in 4 bits, those of experts too.

    Linear layers and experts go to NF4 with double quantisation, a tensor at a time. What is stored in bitsandbytes'
    4 bits stays as it is, and so does the whole of a model whose experts are stored in MXFP4.
    """
    config = options.get("config") or AutoConfig.from_pretrained(name, **_options_of_the_hub(options))
    parts = config, config.get_text_config(decoder=True)
    settings = dict(next(filter(None, (getattr(it, "quantization_config", None) for it in parts)), ()))
    if settings and not in_4_bits(settings):
        raise ValueError(
            f"{name} is stored in {settings.get('quant_method')}, which transformers cannot turn into 4 bits; "
            "name the release that is not quantised"
        )
    if not settings and "quantization_config" not in options:
        dtype = options.get("dtype")
        options["quantization_config"] = nf4_config(config.dtype if dtype in (None, "auto") else dtype)
    hook: Any = _in_nf4 if not settings or settings.get("load_in_4bit") else lambda *_: None
    with (
        mock.patch.dict(AUTO_QUANTIZER_MAPPING, bitsandbytes_4bit=_Nf4, mxfp4=_Mxfp4),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # or threads would read ahead, at full size
        nn.modules.module.register_module_parameter_registration_hook(hook),
    ):
        return model_class.from_pretrained(name, **options)


def in_4_bits(settings: JsonObject) -> bool:
    """Whether the weights of a model with this `quantization_config` can be trained on as they are stored."""
    return bool(settings.get("load_in_4bit")) or settings.get("quant_method") == "mxfp4"


def nf4_config(dtype: torch.dtype | str | None) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def _options_of_the_hub(options: dict[str, Any]) -> dict[str, Any]:
    keys = ("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code")
    return {key: options[key] for key in keys if key in options}


def _in_nf4(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter | None:
    if type(weight) is not nn.Parameter or not is_loaded(weight) or not can_pack(module, name, weight.shape):
        return None
    packed = nn.Parameter(Packed.in_nf4(weight), requires_grad=False)
    vars(packed).update(vars(weight))
    return packed


def _refuse_merge(model: Any) -> None:
    """Refuse a merge before it starts. The experts would refuse it halfway, after other adapters were gone."""
    if any(kind_name(it) == LORA_ON_PARAMETER and isinstance(it.get_param(), Packed) for it in model.modules()):
        raise frozen_error()


class _WithExperts(HfQuantizer):
    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        """For `device_map="auto"`, and for the memory that transformers reserves beforehand."""
        path, _, name = param_name.rpartition(".")
        if can_pack(model.get_submodule(path), name, param.shape):
            return MXFP4_BYTES  # which is the larger
        return super().param_element_size(model, param_name, param)

    def postprocess_model(self, model: PreTrainedModel, **options: Any) -> PreTrainedModel:
        stacks = [it for it in model.parameters() if isinstance(it, Packed)]
        self._has_experts = bool(stacks)
        for stack in stacks:
            stack.requires_grad_(False)
            before_merging(_refuse_merge)
        return super().postprocess_model(model, **options)

    def is_serializable(self) -> bool:
        """transformers could not load such experts back."""
        return not self._has_experts

    @property
    def is_trainable(self) -> bool:
        return True


class _Nf4(_WithExperts, Bnb4BitHfQuantizer):
    pass


class _Mxfp4(_WithExperts):
    """The model keeps its own modules, and needs no kernel from the Hub."""

    def get_weight_conversions(self) -> list[WeightConverter]:
        names = "gate_up_proj", "down_proj"
        return [WeightConverter([f"{it}_blocks", f"{it}_scales"], it, operations=[_AsStored(self)]) for it in names]


class _AsStored(ConversionOps):
    def __init__(self, quantizer: HfQuantizer) -> None:
        self.hf_quantizer = quantizer

    def convert(
        self, input_dict: dict[str, list[Tensor]], model: PreTrainedModel, full_layer_name: str, **_: object
    ) -> dict[str, Tensor]:
        (blocks,), (scales,) = (input_dict[key] for key in sorted(input_dict))
        return {full_layer_name: Packed.of_mxfp4(blocks, scales, model.get_parameter(full_layer_name).dtype)}
