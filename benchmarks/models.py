"""The models of the step benchmark, with random weights, and each way of running them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

import liger_dist
from benchmarks.loss import eager

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim", "vocab_size")
SHAPES = {
    "Llama 3.2 1B": ("llama", True, (2048, 8192, 16, 32, 64, 128256)),
    "Llama 3 8B": ("llama", False, (4096, 14336, 32, 32, 128, 128256)),
    "Qwen3 0.6B": ("qwen3", True, (1024, 3072, 28, 16, 128, 151936)),
}


def build(name: str, weights_of: nn.Module | None = None) -> nn.Module:
    """In bf16 on the GPU. Variants share the parameters of `weights_of`, so that they can take turns on one card."""
    kind, tied, sizes = SHAPES[name]
    settings = dict(zip(_KEYS, sizes, strict=True)) | {"num_key_value_heads": 8, "max_position_embeddings": 2**20}
    config = AutoConfig.for_model(kind, **settings, tie_word_embeddings=tied, use_cache=False)
    with torch.device("cuda" if weights_of is None else "meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    if weights_of is not None:
        for own, shared in zip(model.modules(), weights_of.modules(), strict=True):
            own._parameters.update(shared._parameters)
            own._buffers.update(shared._buffers)
    return model.train()


def prepare(variant: str, model: nn.Module, engine: Sequence[Any] = ()) -> Callable[[Tensor], None]:
    """A function that runs forward and backward. `variant` is words joined by " + ", such as "Liger + GC".

    "compile" is torch.compile on each layer and on the loss function, and "compile + head" takes the head into the
    latter's graph. Ours are a level's name, or "fit 20GiB".
    `engine` holds DeepSpeed's, once it has been built round the model.
    """
    words = variant.split(" + ")
    patches: list[Callable[[], object]] = []
    if "Liger" in words:
        patches = [_liger(model, tiled="tiled MLP" in words)]
    elif words[0] not in ("stock", "compile"):
        level, _, budget = words[0].partition(" ")
        liger_dist.apply(model, activations=level, memory_budget=budget or None, strict=True)
    if "GC" in words:
        model.gradient_checkpointing_enable(offload="offload" in words)
    if "compile" in words:
        for layer in model.model.layers:
            layer.compile(dynamic=False)
    if words == ["compile"]:
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    compiled = torch.compile(eager, dynamic=False)

    def run(ids: Tensor) -> None:
        with ExitStack() as stack:
            for make in patches:
                stack.enter_context(make())
            if "head" in words:
                targets = nn.functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()
                loss = compiled(model.model(ids).last_hidden_state.flatten(0, 1), model.lm_head.weight, targets, None)
            else:
                loss = (engine[0] if engine else model)(input_ids=ids, labels=ids).loss
            (engine[0] if engine else Tensor).backward(loss)

    return run


def _liger(model: nn.Module, tiled: bool) -> Callable[[], object]:
    """Liger also patches the model's Python module, which the variants share: that is done a step at a time."""
    import liger_kernel.transformers as liger

    module = import_module(type(model).__module__)
    before = dict(vars(module))
    getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
    changed = {name: value for name, value in vars(module).items() if before.get(name) is not value}
    vars(module).update(before)
    for layer in model.model.layers if tiled else ():
        with torch.device("meta"):
            mlp = liger.LigerTiledSwiGLUMLP(model.config)
        mlp._modules.update(layer.mlp._modules)
        layer.mlp = mlp
    return partial(patch.dict, vars(module), changed)
