"""Read a model, live or on `meta`, into the outline that the memory arithmetic takes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from liger_dist._internals.modules import unwrapped
from liger_dist._internals.peft import LORA, TOKENS, kind_name
from liger_dist._types import ModelConfig
from liger_dist.engines.engine import Parameters
from liger_dist.engines.live import Weight
from liger_dist.engines.zero3 import children_muted
from liger_dist.head.call import modules_along, path_to_head
from liger_dist.head.fused import FusedLoss
from liger_dist.layers.attention.block import AttentionBlock
from liger_dist.layers.description import SublayerForm
from liger_dist.layers.linear.cost import linear_costs
from liger_dist.layers.norm import norm_cost
from liger_dist.layers.plan import Blocks, expected_blocks
from liger_dist.memory.cost import Layer, Part, Precision
from liger_dist.patches.patch import patch_of, patches
from liger_dist.planner.estimate import Outline, OutputLayer
from liger_dist.planner.foreign import ModuleReader
from liger_dist.probe.code import features
from liger_dist.probe.stacks import can_recompute
from liger_dist.report import Declined


def outline_of(model: nn.Module, layers: Iterable[list[nn.Module]], reader: ModuleReader) -> Outline:
    """Of these stacks of `layers`, and of whatever else in `model` has weights that `reader` knows."""
    configs: dict[nn.Module, Any] = {}
    for module in model.modules():
        if hasattr(type(module), "config_class"):  # an inner model comes later, and has the last word
            configs |= dict.fromkeys(module.modules(), getattr(module, "config", None))
    distinct: dict[Layer, Layer] = {}  # equal layers are one object, whose costs are worked out once

    def read(module: nn.Module) -> Layer:
        with children_muted(module):
            parts = tuple(_parts(module, configs.get(module), reader))
        stream = reader.width(module) * reader.precision.stream
        layer = Layer(parts, stream, *_counts(reader.within(module)), can_recompute(module))
        return distinct.setdefault(layer, layer)

    modules = list(layers)
    stacks = tuple(tuple(map(read, stack)) for stack in modules)
    main = max(range(len(stacks)), key=lambda index: (sum(layer.elements for layer in stacks[index]), index))
    tables = [w for module in model.modules() if isinstance(module, nn.Embedding) for w in reader.within(module)]
    embedding = max((w.elements for w in tables if w.trained), default=0)
    head_width = next((vars(m)["head_dim"] for m in modules[main][0].modules() if "head_dim" in vars(m)), 0)
    table = 2 * int(head_width or 0) * reader.precision.stream
    head, parameters = _output_layer(model, reader, tables), _parameters(reader, stacks)
    beside = _kept_by_trunk(model, modules[main][0], reader)
    return Outline(stacks, main, head, embedding, table, parameters, reader.precision.kernels, beside)


def _kept_by_trunk(model: nn.Module, layer: nn.Module, reader: ModuleReader) -> int:
    """Of each projection beside the layers: its result, what is made of that, and PEFT's fp32 copy of its input."""
    holders = (it for it in model.modules() for stack in it.children() if layer in stack.children())
    if (trunk := next(holders, None)) is None or not hasattr(type(trunk), "config_class") or path_to_head(trunk):
        return 0
    costs = (cost for it in filter(features, trunk.children()) for cost in linear_costs(it, reader.precision))
    return sum(2 * it.outputs * reader.precision.compute + 4 * it.inputs * bool(it.kept) for it in costs)


def _parts(layer: nn.Module, config: ModelConfig, reader: ModuleReader) -> Iterator[Part]:
    """A fused sublayer says what it costs. The modules of any other are read one by one."""
    patch, width = next((it for it in patches(layer) if it.slot == "forward"), None), reader.width(layer)
    if patch is None or isinstance(sublayers := expected_blocks(patch, reader.precision.dtype), Declined):
        yield from reader.layer(layer, config)
        return
    for form, blocks in sublayers:
        parts = _sublayer_parts(form, blocks, config, width, reader)
        yield from (replace(part, attends=form.attention is not None) for part in parts)


def _fused_parts(blocks: Blocks, precision: Precision) -> list[Part]:
    """Of what comes before the body, the body, and the norm after it if there is one."""
    (sublayer,), size = (blocks.rest if isinstance(blocks, AttentionBlock) else blocks).sublayers, precision.compute
    width, pre = (
        sublayer.body.out_proj.outputs[0],
        blocks.qkv.pre if isinstance(blocks, AttentionBlock) else sublayer.pre,
    )
    before = Part(width * precision.stream)
    if pre is not None:
        before = norm_cost(width, precision.stream, width * size, precision, pre.settings[2])
    if isinstance(blocks, AttentionBlock):  # autograd holds the gradients of q, k and v
        before, body = replace(before, working=before.working + sum(blocks.qkv.widths) * size), blocks.cost(precision)
    else:
        body = replace(sublayer.body.cost(precision), replayed=width * size * (sublayer.post is not None))
    after = [] if sublayer.post is None else [norm_cost(width, size, 0, precision, sublayer.post.settings[2])]
    return [replace(part, fused=True) for part in (before, body, *after)]


def _sublayer_parts(
    form: SublayerForm, blocks: Blocks | Declined, config: ModelConfig, width: int, reader: ModuleReader
) -> Iterator[Part]:
    modules = [call.module for call in form.calls]
    groups = modules[: form.body], modules[form.body : form.body + 1], modules[form.body + 1 :]
    if not isinstance(blocks, Declined):
        for part, group in zip(_fused_parts(blocks, reader.precision), groups, strict=False):
            yield replace(part, trained=reader.trained(*group))
        return
    before, body, after = ([p for m in group for p in reader.parts(m, config, width) if p.kept] for group in groups)
    yield from before or [Part(width * reader.precision.stream)]
    # Nothing saves the output of a norm that follows, and a recompute is given that of an MLP's node.
    yield from (
        replace(p, replayed=width * reader.precision.compute) if after and p.tiles == "node" else p for p in body
    )
    yield from (replace(part, rebuilt=0) for part in after)


def _counts(weights: list[Weight]) -> tuple[int, int]:
    """Of those that an engine may shard."""
    return sum(w.elements for w in weights if not w.packed), sum(w.elements for w in weights if w.trained)


def _parameters(reader: ModuleReader, stacks: tuple[tuple[Layer, ...], ...]) -> Parameters:
    weights = list({w.key: w for own in reader.weights.values() for w in own.values()}.values())
    elements, trained = _counts(weights)
    largest = max((w for w in weights if w.trained), key=lambda w: w.elements, default=None)
    everywhere = [layer for stack in stacks for layer in stack]
    return Parameters(
        elements,
        trained,
        frozen_bytes=sum(w.elements * w.stored.itemsize for w in weights if not w.trained and not w.packed),
        stored_size=(largest or weights[0]).stored.itemsize,
        largest=largest.elements if largest else 0,
        layer=max(layer.elements for layer in everywhere),
        layer_trained=max(layer.trained for layer in everywhere),
        root=max(elements - sum(layer.elements for layer in everywhere), 0),
        root_trained=max(trained - sum(layer.trained for layer in everywhere), 0),
        packed_bytes=sum(w.packed for w in weights),
        trained_elsewhere=sum(w.elements * (w.shares - 1) for w in weights if w.trained),
        frozen_bytes_elsewhere=sum(w.elements * (w.shares - 1) * w.stored.itemsize for w in weights if not w.trained),
    )


def _output_layer(model: nn.Module, reader: ModuleReader, tables: list[Weight]) -> OutputLayer | None:
    for module in model.modules():
        if (path := path_to_head(module)) is None:
            continue
        head, loss = modules_along(module, path)[-1], patch_of(module, FusedLoss)
        if matrices := [w for w in reader.within(head) if len(w.shape) == 2]:
            weight, dtype = max(matrices, key=lambda w: (w.elements, w.trained)), reader.precision.dtype
            (vocabulary, width), fused = weight.shape, loss is not None and loss.name in loss.fusion.report.fused
            # LoRA and trainable tokens each make a copy of the weight, and the latter's has a gradient.
            kind = kind_name(unwrapped(head))
            trained, copied = weight.trained or kind == TOKENS, dtype != weight.used or kind in (TOKENS, *LORA)
            return OutputLayer(vocabulary, width, dtype, trained, weight in tables, copied, fused)
    return None
