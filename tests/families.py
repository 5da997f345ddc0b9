"""Tiny models with random weights, and batches for them."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from scripts.sweep.shrink import VOCABULARY, loaded_back, randomise, tiny_model

IMAGE, IMAGE_START, IMAGE_END, VIDEO = range(VOCABULARY - 4, VOCABULARY)

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HEADS = {**_TEXT, "head_dim": 16}
_GEMMA = {**_HEADS, "query_pre_attn_scalar": 16, "sliding_window": 8}
_GEMMA["layer_types"] = ["sliding_attention", "full_attention"]
_VISION = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "image_size": 16, "patch_size": 4}

_LANGUAGE_MODELS = {
    "llama": _TEXT,
    "mistral": _HEADS,
    "mixtral": {**_HEADS, "num_local_experts": 4},
    "gemma": _HEADS,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "llama4_text": {**_HEADS, "intermediate_size_mlp": 96, "num_local_experts": 4, "no_rope_layers": [1, 0]},
    "qwen2": _TEXT,
    "qwen3": _HEADS,
    "qwen3_moe": {**_HEADS, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
    "phi3": _TEXT,
}
_VISION_LANGUAGE_MODELS = {
    "gemma3": {
        "text_config": _GEMMA,
        "vision_config": {**_VISION, "num_attention_heads": 2},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
        "boi_token_index": IMAGE_START,
        "eoi_token_index": IMAGE_END,
    },
    "llama4": {
        "text_config": _LANGUAGE_MODELS["llama4_text"],
        "vision_config": {**_VISION, "num_attention_heads": 2}
        | dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 32),
        "image_token_index": IMAGE,
    },
    "mllama": {
        "text_config": {**_TEXT, "num_hidden_layers": 3, "cross_attention_layers": [1]},
        "vision_config": {**_VISION, "attention_heads": 2, "num_global_layers": 1}
        | {"intermediate_layers_indices": [0], "vision_output_dim": 64},
        "image_token_index": IMAGE,
    },
    "qwen2_vl": {
        "text_config": {
            **_TEXT,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
        },
        "vision_config": {"depth": 2, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 4},
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "vision_start_token_id": IMAGE_START,
        "vision_end_token_id": IMAGE_END,
    },
}
FAMILIES = [name for name in (*_LANGUAGE_MODELS, *_VISION_LANGUAGE_MODELS) if not name.endswith("_text")]

# Those that only the tests of mixers and images use.
_HYBRID = {**_HEADS, "layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_GEMMA_4 = {**_HEADS, "global_head_dim": 32, "sliding_window": 5, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
_GEMMA_4 |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
_GEMMA_4["layer_types"] = ["sliding_attention", "full_attention"] * 2
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
_QWEN_TOKENS = {key: it for key, it in _VISION_LANGUAGE_MODELS["qwen2_vl"].items() if key.endswith("token_id")}
_QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
_QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 16}
_LANGUAGE_MODELS |= {"qwen3_5_text": _HYBRID, "gemma4_text": _GEMMA_4}
_VISION_LANGUAGE_MODELS |= {
    "qwen3_vl": _QWEN_TOKENS
    | {"text_config": _HEADS | {"rope_parameters": _SECTIONS}}
    | {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    "qwen3_5": _QWEN_TOKENS | {"text_config": _HYBRID | {"rope_parameters": _SECTIONS}, "vision_config": _QWEN_VISION},
    "llava": {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _VISION | {"model_type": "clip_vision_model", "num_attention_heads": 2, "patch_size": 8},
        "image_token_index": IMAGE,
    },
    "mistral3": {
        "text_config": _HEADS | {"model_type": "mistral"},
        "vision_config": _VISION | {"model_type": "pixtral", "num_attention_heads": 2},
        "image_token_index": IMAGE,
    },
    "gemma4": {
        "text_config": _GEMMA_4 | {"use_bidirectional_attention": "vision"},
        "vision_config": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "patch_size": 4}
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
        | {"position_embedding_size": 8},
        "image_token_id": IMAGE,
    },
}


def build(model_type, **config_overrides):
    """Saved and loaded back, in fp32 and in training mode, the same at each call. Any causal LM's type works."""
    if model_type in _LANGUAGE_MODELS:
        auto, options = AutoModelForCausalLM, _LANGUAGE_MODELS[model_type]
    elif model_type in _VISION_LANGUAGE_MODELS:
        auto, options = AutoModelForImageTextToText, _VISION_LANGUAGE_MODELS[model_type]
    else:
        return tiny_model(model_type, **config_overrides)
    torch.manual_seed(0)
    model = auto.from_config(AutoConfig.for_model(model_type, **deepcopy(options) | config_overrides))
    randomise(model)
    return loaded_back(model)


def batch(model, seed=0, rows=2, length=12):
    """Arguments for a training step, on the model's device, with one image a row if the model takes images."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, IMAGE, (rows, length), generator=generator)
    inputs = {"input_ids": ids}
    kind = model.config.model_type
    if kind in _VISION_LANGUAGE_MODELS:
        ids[:, 1], ids[:, 2 : 3 if kind == "mllama" else 6], ids[:, 6] = IMAGE_START, IMAGE, IMAGE_END
        shape = {"mllama": (rows, 1, 4, 3, 16, 16), "gemma4": (rows, 16, 48)}.get(kind, (rows, 3, 16, 16))
        shape = (rows * 16, 96) if kind.startswith("qwen") else shape
        inputs["pixel_values"] = torch.randn(shape, generator=generator).to(model.dtype)
    if kind == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).long()
    elif kind == "gemma4":
        inputs["image_position_ids"] = torch.cartesian_prod(*[torch.arange(4)] * 2).repeat(rows, 1, 1)
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    elif kind == "mistral3":
        inputs["image_sizes"] = torch.tensor([[16, 16]] * rows)
    elif kind.startswith("qwen") and "pixel_values" in inputs:
        inputs |= {"image_grid_thw": torch.tensor([[1, 4, 4]] * rows), "mm_token_type_ids": (ids == IMAGE).int()}
    elif kind == "mllama":
        inputs["aspect_ratio_ids"] = torch.full((rows, 1), 6)
        inputs["aspect_ratio_mask"] = torch.ones(rows, 1, 4, dtype=torch.long)
        inputs["cross_attention_mask"] = torch.ones(rows, length, 1, 4, dtype=torch.long)
    inputs["labels"] = ids.masked_fill(ids >= IMAGE, -100)
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}
