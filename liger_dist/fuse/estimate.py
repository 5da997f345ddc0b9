"""Estimates for a model that is not running: what it would need if it were fused."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from liger_dist._internals.modules import clone_with
from liger_dist._internals.transformers import behind_experts_interface
from liger_dist._types import ModelConfig
from liger_dist.config import Config
from liger_dist.engines.engine import Engine
from liger_dist.engines.live import Weights, weights_of
from liger_dist.fuse.apply import apply
from liger_dist.graphs.span import most_layers
from liger_dist.layers.experts import can_pack
from liger_dist.memory.cost import BatchShape, Precision
from liger_dist.ops._packed import NF4_BLOCK, NF4_BYTES
from liger_dist.planner.estimate import Estimate, Outline, StackCall
from liger_dist.planner.foreign import ModuleReader
from liger_dist.planner.outline import outline_of
from liger_dist.probe.stacks import stacks_of


class Packing(NamedTuple):
    """Which frozen weights loading would leave in 4 or 8 bits, of a model that is built from its config."""

    linear: dict[str, Any] | None = None  # the settings of the linear layers' format: bitsandbytes', or else FP8
    expert_bytes: float = 0  # of each weight of the experts, or 0 if they keep their size
    whole: bool = False  # whether each rank holds all the linear layers, as it does such experts

    @property
    def in_fp8(self) -> bool:
        return self.linear is not None and not self.linear.get("load_in_4bit")

    @property
    def linear_bytes(self) -> float:
        """Of each weight of the linear layers."""
        is_double = (self.linear or {}).get("bnb_4bit_use_double_quant")
        return 1 if self.in_fp8 else NF4_BYTES if is_double else 0.5 + 4 / NF4_BLOCK

    def takes_linear(self, path: str) -> bool:
        """Each library has its own key for the modules that it leaves out, and compressed-tensors takes patterns."""
        keys = "llm_int8_skip_modules", "modules_to_not_convert", "ignore"
        skipped = (name for key in keys for name in (self.linear or {}).get(key) or ())
        found = (re.match(it[3:], path) if it.startswith("re:") else f".{it}." in f".{path}." for it in skipped)
        return self.linear is not None and not any(found)


def planned_outline(
    model: nn.Module,
    config: Config,
    dtype: torch.dtype,
    gpu: bool = True,
    mixed: bool = False,
    autocast: bool = False,
    packing: Packing | None = None,
    expert_ranks: int = 1,
) -> Outline:
    """Of `model` as `config` would fuse it, computing in `dtype`. The model itself is not touched.

    `mixed` says that an engine casts every weight to `dtype` as it gathers it. Under `autocast` the hidden states
    between the layers stay in fp32, and each GEMM takes a copy of its weight.
    """
    copy = clone_with(model, {}, training=True)
    apply(copy, config, activations="keep", strict=False)
    if not (stacks := stacks_of(copy)):
        raise ValueError(f"no layers were found in {type(model).__name__}, so there is nothing to plan")
    weights = weights_of(copy)
    for own in weights.values() if mixed else ():
        own.update({name: weight._replace(used=dtype) for name, weight in own.items()})
    if packing is not None:
        _pack(copy, weights, packing)
    for module, own in weights.items() if expert_ranks > 1 else ():
        if behind_experts_interface(module):
            own |= {
                name: it._replace(shape=(it.shape[0] // expert_ranks, *it.shape[1:]), shares=expert_ranks)
                for name, it in own.items()
            }
    precision = Precision(torch.float32, dtype, gpu, gpu) if autocast else Precision(dtype, None, gpu, gpu)
    return outline_of(copy, stacks.values(), ModuleReader(weights, precision))


def four_bit_settings(config: ModelConfig) -> dict[str, Any] | None:
    """Those of bitsandbytes, in the config of a model that was saved with 4-bit weights."""
    found = getattr(config, "quantization_config", None)
    return found if isinstance(found, dict) and found.get("load_in_4bit") else None


def _pack(model: nn.Module, weights: Weights, packing: Packing) -> None:
    inside = {module for stack in stacks_of(model).values() for layer in stack for module in layer.modules()}
    for path, module in model.named_modules():
        is_linear = type(module) is nn.Linear and module in inside and packing.takes_linear(path)
        for name, weight in [it for it in weights[module].items() if not it[1].trained]:
            if can_pack(module, name, weight.shape):
                weights[module][name] = weight._replace(packed=int(weight.elements * packing.expert_bytes))
            elif is_linear and name == "weight":
                size = int(weight.elements * packing.linear_bytes)
                flat = weight._replace(shape=(size // weight.stored.itemsize, 1))
                weights[module][name] = weight._replace(packed=size) if packing.whole else flat


def graph_bytes(estimate: Estimate, levels: Sequence[str]) -> int:
    """What CUDA graphs add to the peak, if they are captured. Their pool serves nobody else.

    It holds the backward of one span. Where the activations stay in it, so does a copy of each layer's inputs.
    """
    batch, outline = estimate.call.batch, estimate.outline
    if not estimate.config.graphs or len(set(levels)) > 1 or "offload" in levels:
        return 0
    costs = [estimate.cost(position, level) for position, level in enumerate(levels)]
    trained = max(layer.trained for layer in estimate.layers) * estimate.footprint.gradient_size
    others = min(most_layers(batch.tokens, trained), len(levels)) - 1
    span = max(it.peak for it in costs) + others * (max(it.kept for it in costs) + trained)
    inputs = (sum(layer.stream for layer in estimate.layers) + outline.beside) * batch.tokens
    return span + inputs * (not batch.padded and "layer" not in levels)


def predicted_peak(model: nn.Module, rows: int, length: int, level: str, replayed: bool = False, **options: Any) -> int:
    """Bytes in all of a step in one process, with fused AdamW. A model on `meta` is taken to run on a GPU.

    `replayed` counts the pool of the CUDA graphs.
    """
    config, weight = Config.parse(options), next(model.parameters())
    outline = planned_outline(model, config, weight.dtype, gpu=not weight.is_cpu)
    held = Engine().footprint(outline.parameters)
    batch = BatchShape(rows, length, False, config.attention)
    estimate = Estimate(outline, held, config, StackCall(outline.main, batch, constant=not outline.embedding_trained))
    levels = estimate.uniform("layer" if level == "offload" and weight.is_cpu else level)
    return estimate.peak(levels).total + replayed * graph_bytes(estimate, levels)
