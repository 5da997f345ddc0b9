"""A head inside one of PEFT's wrappers: which module multiplies, and by what."""

from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._internals.modules import children, unwrapped
from liger_dist._internals.peft import LORA, SAVED, TOKENS, kind_name
from liger_dist.layers.linear.lora import adapters_of, weight_by_call


def route(head: nn.Module) -> list[nn.Module]:
    """The modules that a call of `head` passes now, down to the one whose product the fused op replaces."""
    inner: Any = unwrapped(head)
    kind, inside = kind_name(inner), children(inner)
    if kind == SAVED:
        names, copies = inner.active_adapters, inside["modules_to_save"]
        plain = inner.disable_adapters or not names or any(name not in copies for name in names)
        return [head, inside["original_module"] if plain else copies[names[0]]]
    if kind == TOKENS and type(inside["token_adapter"].base_layer) is nn.Linear:
        layer = inside["token_adapter"]
        return [head, layer] if _trained_tokens(layer) else [head, layer, layer.base_layer]
    if kind in LORA:
        adapters_of(inner)
        return [head, inside["base_layer"]]
    return [head]


def merges_tokens(module: nn.Module) -> bool:
    return kind_name(module) == "peft.tuners.trainable_tokens.layer.TrainableTokensLayer"


def _trained_tokens(layer: Any) -> list[str]:
    off = layer.disable_adapters or layer.merged
    return [] if off else [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]


def operands(linear: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias, inside the call of the last module of a route."""
    if merges_tokens(linear):
        return linear.get_merged_weights(_trained_tokens(linear)), linear.base_layer.bias
    return linear.weight, linear.bias


def low_rank(head: nn.Module, hidden: Tensor) -> tuple[Tensor, Tensor] | None:
    """With LoRA: further columns of the hidden states and of the weight, whose product is what the adapters add."""
    activations, matrices = [], []
    for adapter in adapters_of(unwrapped(head)) if kind_name(unwrapped(head)) in LORA else ():
        a, b, dropout = adapter.modules()
        activations.append(a(dropout(hidden.to(next(a.parameters()).dtype))).to(hidden.dtype))
        matrices.append(weight_by_call(b) * adapter.scale)
    return (torch.cat(activations, -1), torch.cat(matrices, 1)) if matrices else None
