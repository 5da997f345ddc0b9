"""The models of the benchmarks, with random weights, and each way of running them."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

import liger_dist
from benchmarks.batches import Batch
from benchmarks.timing import free
from liger_dist.config import LEVELS

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_KEYS += ("head_dim", "vocab_size", "tie_word_embeddings")  # type: ignore[assignment]
_GEMMA_4 = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}
_GEMMA_4_LAYERS = {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
_NEMOTRON_H = {"layers_block_type": ["mamba", "mlp", "mamba", "moe", "attention", "mlp"]}
_EXAONE_4 = {"sliding_window": None, "layer_types": ["full_attention"] * 30}
_SECTIONS = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
_QWEN3_VL = {"rope_parameters": _SECTIONS, "vision_config": _TOWER | {"deepstack_visual_indexes": [5, 11, 17]}}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Llama 3.2 1B": ("llama", (2048, 8192, 16, 32, 8, 64, 128256, True), {}),
    "Llama 3 8B": ("llama", (4096, 14336, 32, 32, 8, 128, 128256, False), {}),
    "Llama 3 8B, 4 layers": ("llama", (4096, 14336, 4, 32, 8, 128, 128256, False), {}),
    "Llama 3 8B, 8 layers": ("llama", (4096, 14336, 8, 32, 8, 128, 128256, False), {}),
    "Qwen3 0.6B": ("qwen3", (1024, 3072, 28, 16, 8, 128, 151936, True), {}),
    "Qwen3 4B": ("qwen3", (2560, 9728, 36, 32, 8, 128, 151936, True), {}),
    "Gemma 2 2B, 8 layers": ("gemma2", (2304, 9216, 8, 8, 4, 256, 256000, True), {}),
    "Gemma 3 1B": ("gemma3_text", (1152, 6912, 26, 4, 1, 256, 262144, True), {"sliding_window": 512}),
    "Phi-3 mini, 8 layers": ("phi3", (3072, 8192, 8, 32, 32, 96, 32064, False), {}),
    "OLMo 2 7B, 6 layers": ("olmo2", (4096, 11008, 6, 32, 32, 128, 100352, False), {}),
    "Granite 3 2B, 16 layers": ("granite", (2048, 8192, 16, 32, 8, 64, 49152, True), {"residual_multiplier": 0.22}),
    "gpt-oss 20B, 4 layers": ("gpt_oss", (2880, 2880, 4, 64, 8, 64, 201088, False), {"num_local_experts": 32}),
    "Qwen3 30B-A3B, 4 layers": ("qwen3_moe", (2048, 6144, 4, 32, 4, 128, 151936, False), {}),
    "Qwen3.5 2B": ("qwen3_5_text", (2048, 6144, 24, 8, 2, 256, 248320, True), {"linear_num_value_heads": 16}),
    "Gemma 4 E2B": ("gemma4_text", (1536, 6144, 35, 8, 1, 256, 262144, True), _GEMMA_4 | _GEMMA_4_LAYERS),
    "Ministral 3 3B": ("ministral3", (3072, 9216, 26, 32, 8, 128, 131072, True), {}),
    "A Llama of Ministral 3 3B's sizes": ("llama", (3072, 9216, 26, 32, 8, 128, 131072, True), {}),
    "GLM-4.7-Flash, 4 layers": ("glm4_moe_lite", (2048, 10240, 4, 20, 20, 64, 154880, False), {}),
    "Nemotron-H, 6 layers": ("nemotron_h", (4096, 21504, 6, 32, 8, 128, 131072, False), _NEMOTRON_H),
    "A 1B reward model": ("llama", (2048, 8192, 16, 32, 8, 64, 128256, False), {"num_labels": 1, "pad_token_id": 0}),
    "EXAONE 4.0 1.2B": ("exaone4", (2048, 4096, 30, 32, 8, 64, 102400, True), _EXAONE_4),
    "Qwen3-VL 2B": ("qwen3_vl", (2048, 6144, 28, 16, 8, 128, 151936, True), _QWEN3_VL),
}
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


def config_of(name: str) -> Any:
    kind, sizes, others = SHAPES[name]
    settings = dict(zip(_KEYS, sizes, strict=True)) | others | {"use_cache": False, "max_position_embeddings": 2**17}
    if tower := settings.pop("vision_config", None):
        settings = {
            "text_config": settings,
            "vision_config": tower,
            "tie_word_embeddings": settings["tie_word_embeddings"],
        }
    return AutoConfig.for_model(kind, **settings)


def word_tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    """With one token for each of "w3", "w4" and so on. A special token would also be cut out of any word."""
    words = "<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, vocabulary))
    inner = Tokenizer(WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def build(name: str, weights_of: Any = None, dtype: torch.dtype = torch.bfloat16, loaded: bool = False) -> Any:
    """On the GPU. Variants share the parameters of `weights_of`, so that they can take turns on one card."""
    config, others = config_of(name), SHAPES[name][2]
    auto: Any = AutoModelForSequenceClassification if "num_labels" in others else AutoModelForCausalLM
    auto = AutoModelForImageTextToText if "vision_config" in others else auto
    if loaded:
        model = auto.from_pretrained(weights_of.saved.name, dtype=dtype).eval()
    else:
        with torch.device("cuda" if weights_of is None else "meta"):
            model = auto.from_config(config, dtype=dtype)
    if weights_of is not None:
        for own, shared in zip(model.modules(), weights_of.modules(), strict=True):
            own._parameters.update(shared._parameters)
            own._buffers.update(shared._buffers)
    return model.train()


def save(model: Any) -> None:
    """For `build` with `loaded`. The folder goes with the model."""
    model.saved = TemporaryDirectory()
    model.save_pretrained(model.saved.name)


def write(name: str, folder: Path, words: int = 1000) -> None:
    """The model and a tokenizer of so many words, for other processes to load."""
    build(name).save_pretrained(folder)
    word_tokenizer(words).save_pretrained(folder)
    free()


def load(folder: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).cuda().train()


def adapted(model: Any, words: list[str]) -> Any:
    """With fp32 adapters."""
    import peft

    if "4-bit" in words:
        _quantise(model)
    config = peft.LoraConfig(**LORA, lora_dropout=0.05 * ("dropout" in words))
    return with_random_b(peft.get_peft_model(model, config))


def with_random_b(model: Any) -> Any:
    """An adapter's B starts as zeros, on which the card draws less power."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.01)
    return model.train()


def _quantise(model: Any) -> None:
    from bitsandbytes.nn import Linear4bit, Params4bit

    for name, module in list(model.model.named_modules()):
        if type(module) is nn.Linear:
            sizes = module.in_features, module.out_features
            packed = Linear4bit(*sizes, False, torch.bfloat16, quant_type="nf4", device="meta")
            packed.weight = Params4bit(module.weight.data, False, quant_type="nf4", module=packed).to("cuda")
            model.model.set_submodule(name, packed)
    model.is_loaded_in_4bit = True


def prepare(variant: str, model: Any, engine: Sequence[Any] = (), autocast: bool = True) -> Callable[[Batch], None]:
    """A function that runs forward and backward. `variant` is words joined by " + ", such as "Liger + GC".

    "compile" is torch.compile on each layer and on the loss function. Ours are a level's name, "fit 20GiB" or
    "default", and "no attention" turns that option off.
    `engine` holds a wrapper, once it has been built round the model. `autocast` applies if there are fp32 weights.
    """
    words, inner = variant.split(" + "), model.get_base_model() if hasattr(model, "peft_config") else model
    patches: list[Callable[[], object]] = []
    level, _, budget = words[0].partition(" ")
    if "Liger" in words:
        patches = _liger(inner, tiled="tiled MLP" in words)
    elif level in (*LEVELS, "fit", "default"):
        options: dict[str, Any] = {word[3:]: False for word in words if word.startswith("no ")}
        options |= {} if level == "default" else {"activations": level, "memory_budget": budget or None}
        liger_dist.apply(model, options | {"fp8": True} if "fp8" in words else options)
    if "torchao" in words:
        with_torchao(inner.model.layers)
    if "GC" in words:
        inner.gradient_checkpointing_enable(offload="offload" in words)
    if "floor" in words:
        inner.enable_input_require_grads()
    if "varlen" in words:
        AttentionInterface.register("varlen", _varlen)
        inner.config._attn_implementation = "varlen"
    if "compile" in words:
        for layer in inner.model.layers:
            layer.compile(dynamic=False)
    if level == "compile":
        inner.loss_function = torch.compile(inner.loss_function, dynamic=False)
    autocast = autocast and any(parameter.dtype == torch.float32 for parameter in model.parameters())

    def run(batch: Batch) -> None:
        with ExitStack() as stack:
            for make in patches:
                stack.enter_context(make())
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                loss = (engine[0] if engine else model)(**(_flattened(batch) if "varlen" in words else batch)).loss
            engine[0].backward(loss) if engine and hasattr(engine[0], "backward") else loss.backward()

    return run


def optimizer_of(model: Any) -> torch.optim.Optimizer | None:
    """With its state made. With no learning rate the weights stay random, and so does the power that the card draws."""
    if not (trained := [parameter for parameter in model.parameters() if parameter.requires_grad]):
        return None
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)
    for parameter in trained:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def with_torchao(layers: nn.Module) -> None:
    """Its default recipe, with a scale for each tensor. A CPU only rounds."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(layers, config=Float8LinearConfig(emulate=not torch.cuda.is_available()))


def _flattened(batch: Batch) -> dict[str, Any]:
    """As a padding-free collator would give it."""
    ids = batch["input_ids"]
    places = batch.get("position_ids", torch.arange(ids.shape[1], device=ids.device).expand_as(ids))
    real = batch.get("attention_mask", ids >= 0).bool()
    ids, labels, places = (tensor[real][None] for tensor in (ids, batch["labels"], places))
    starts = [*(places[0] == 0).nonzero()[:, 0].tolist(), ids.shape[1]]
    return {"input_ids": ids, "labels": labels, "position_ids": places, "starts": starts}


def _varlen(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, __: None, starts: list[int], **options: Any) -> Any:
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return liger_dist.ops.attention(q, k, v, cu_seqlens=starts, scale=options["scaling"])[None], None


def _liger(model: Any, tiled: bool) -> list[Callable[[], object]]:
    """Liger also patches Python modules, which the variants share: that is done a step at a time."""
    import liger_kernel.transformers as liger

    # It refuses Hopper under Triton 3.6, which compiles one of its gradients wrongly. Only its time counts here.
    if (refusing := sys.modules.get("fla.ops.common.chunk_o")) is not None:
        vars(refusing)["TRITON_ABOVE_3_7_1"] = True
    spaces, kind = (vars(import_module(type(model).__module__)), vars(nn.functional)), model.config.model_type
    before, patches = [dict(space) for space in spaces], list[Callable[[], object]]()
    apart = kind == "granite"  # for which it has a cross-entropy kernel, and no fused head
    fuse = getattr(liger, name := f"apply_liger_kernel_to_{kind}", None) or getattr(liger, name.removesuffix("_text"))
    fuse(model=model, fused_linear_cross_entropy=not apart, cross_entropy=apart)
    for space, old in zip(spaces, before, strict=True):
        patches.append(partial(patch.dict, space, {key: it for key, it in space.items() if old.get(key) is not it}))
        space.update(old)
    for layer in model.model.layers if tiled else ():
        with torch.device("meta"):
            mlp = liger.LigerTiledSwiGLUMLP(model.config)
        mlp._modules.update(layer.mlp._modules)
        layer.mlp = mlp
    return patches
