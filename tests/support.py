"""Tiny language models, batches, and one training step held against stock's."""

import peft
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import liger_dist
from scripts.sweep.shrink import loaded_back
from tests.compare import assert_close

_SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QUIRKS = {
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0, "tie_word_embeddings": True},
    "granite": {"logits_scaling": 3.0},
    "mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "qwen3": {"head_dim": 16},
    "qwen3_5_text": {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "gemma4_text": {"head_dim": 8, "global_head_dim": 8, "layer_types": ["full_attention"] * 2}
    | {"num_kv_shared_layers": 1, "vocab_size_per_layer_input": 100, "hidden_size_per_layer_input": 8},
}


def tiny(kind="llama", **settings):
    """Saved and loaded back, in fp32 and training mode, the same at each call."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | _QUIRKS.get(kind, {}) | settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return loaded_back(model)


def pair(kind="llama", options=None, device="cpu", **settings):
    """The stock model, a fused twin, and its report."""
    stock, fused = tiny(kind, **settings).to(device), tiny(kind, **settings).to(device)
    return stock, fused, liger_dist.apply(fused, options)


def batch(rows=2, length=11, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, 100, (rows, length), generator=generator)
    labels = ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.3, -100)
    return {"input_ids": ids.to(device), "labels": labels.to(device)}


def step(model, **inputs):
    """The output and the gradients, with the same dropout masks at each call."""
    model.zero_grad()
    torch.manual_seed(1)
    output = model(**inputs)
    output["loss"].backward()
    return output, {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(stock, fused, tolerance=1e-5, **inputs):
    (expected, right), (output, grads) = step(stock, **inputs), step(fused, **inputs)
    assert_close(output["loss"], expected["loss"], tolerance, "loss")
    assert grads.keys() == right.keys() and grads
    for name, grad in grads.items():
        assert_close(grad, right[name], tolerance, name)
    return output


def padded(lengths, length=11, side="right", seed=0, device="cpu"):
    """A batch whose rows have so many real tokens, with no label on the padding."""
    real = torch.arange(length, device=device) < torch.tensor(lengths, device=device)[:, None]
    real, inputs = real if side == "right" else real.flip(1), batch(len(lengths), length, seed, device)
    return inputs | {"attention_mask": real.long(), "labels": inputs["labels"].masked_fill(~real, -100)}


def packed(lengths, rows=1, seed=0, device="cpu"):
    positions = torch.cat([torch.arange(length, device=device) for length in lengths]).view(rows, -1)
    return batch(*positions.shape, seed, device) | {"position_ids": positions, "use_cache": False}


def noted(report, *words):
    return [text for text in report.notes if all(word in text for word in words)]


class Shapes(TorchDispatchMode):
    """Of what runs: the rows of each matrix product with a weight of `width` outputs, and any 4D mask for attention."""

    def __init__(self, width=_SIZES["intermediate_size"]):
        super().__init__()
        self.width, self.rows, self.masks = width, set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and result.shape[1] == self.width:
            self.rows.add(len(result))
        self.masks += isinstance(result, torch.Tensor) and result.ndim == 4 and result.dtype == torch.bool
        return result


class Counted(TorchDispatchMode):
    """The calls of one operator whose result has so many rows."""

    def __init__(self, operator, rows):
        super().__init__()
        self.operator, self.rows, self.calls = operator, rows, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls += (
            function.overloadpacket is self.operator and result is not None and result.shape[:1] == (self.rows,)
        )
        return result


def shapes_in(model, **inputs):
    with Shapes() as shapes:
        model(**inputs)
    return shapes


def with_lora(model, **options):
    """With adapters whose B is not zero, so that A has a gradient."""
    torch.manual_seed(2)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**usual | options)).train()


def gradients_of(model, loss):
    """The loss, and each gradient that its backward gives."""
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {
        name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None
    }


def assert_script_agrees(script, tolerance=2e-5, **options):
    """`script(prepare)` gives the same named tensors, whether `prepare` fuses a model or not. Returns the report."""
    reports = []

    def fuse(model):
        reports.append(liger_dist.apply(model, **options))
        return model

    right, found = script(lambda model: model), script(fuse)
    assert found.keys() == right.keys() and found
    for name, value in found.items():
        assert_close(value, right[name], tolerance, name)
    return reports[0]


def with_past(x):
    """It is causal, so in stock the padding on the right changes nothing. Joined rows would leak into each other."""
    return x + x.cumsum(-2) / 7


def drops_padding(model, inputs):
    return shapes_in(model, **inputs).rows.isdisjoint([inputs["input_ids"].numel()])
