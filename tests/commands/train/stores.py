"""Tiny models in the forms that people store them in. Each function changes the folder of a saved model."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def stored(folder):
    return {key: it.clone() for path in Path(folder).glob("*.safetensors") for key, it in load_file(path).items()}


def rewrite(folder, tensors=None, **settings):
    if tensors is not None:
        save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return str(folder)


def by_bitsandbytes(folder, **settings):
    usual = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = BitsAndBytesConfig(**settings if "load_in_8bit" in settings else usual | settings)
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu").save_pretrained(folder)
    return str(folder)


def _projections(tensors):
    return [key for key in tensors if key.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]


def in_fp8(folder, compressed=False):
    """With a scale for each block of 16 by 16, or in compressed-tensors for each row. Returns what they stand for."""
    tensors, plain = stored(folder), stored(folder)
    for key in _projections(tensors):
        rows, columns = tensors[key].shape
        blocks = tensors[key].view((rows, 1, 1, columns) if compressed else (rows // 16, 16, columns // 16, 16))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        tensors |= {
            key: codes.view(rows, columns),
            key + ("_scale" if compressed else "_scale_inv"): scales[:, 0, :, 0],
        }
        plain[key] = (codes.float() * scales).view(rows, columns)
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}
    if compressed:
        weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
        settings |= {"quantization_status": "compressed", "ignore": ["lm_head"]}
    rewrite(folder, tensors, quantization_config=settings)
    return plain


def in_mxfp4(folder):
    """gpt-oss with new experts, of random 4-bit codes. Returns what they stand for."""
    tensors, plain = stored(folder), stored(folder)
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        codes, scales = torch.randint(16, (experts, outputs, inputs // 32, 32)), torch.randint(120, 123, (1, 1, 1))
        scales = scales.expand(codes.shape[:3]).to(torch.uint8).contiguous()
        tensors |= {f"{key}_blocks": (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), f"{key}_scales": scales}
        plain[key] = (E2M1[codes] * 2.0 ** (scales[..., None] - 127.0)).flatten(2).mT.contiguous()
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(folder, tensors, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": spared})
    return plain
