"""Read a model, live or on `meta`, into the outline that the memory arithmetic takes."""

from collections import defaultdict
from typing import Any

from torch import nn

from liger_dist.engines.engine import Parameters
from liger_dist.engines.live import Weight
from liger_dist.head.call import path_to_head
from liger_dist.head.fused import FusedLoss
from liger_dist.modules.swap import swaps, unwrapped
from liger_dist.planner.estimate import Outline, OutputLayer
from liger_dist.planner.foreign import BlockReader
from liger_dist.recognition.stacks import can_repeat, layers
from liger_dist.recompute.cost import Layer


def stacks_of(model: nn.Module) -> dict[str, list[nn.Module]]:
    """The layers, by the name of the list that holds them."""
    stacks = defaultdict(list)
    for name, layer in layers(model):
        stacks[".".join(part for part in name.split(".")[:-1] if not part.endswith("_wrapped_module"))].append(layer)
    return dict(stacks)


def outline_of(model: nn.Module, reader: BlockReader) -> Outline:
    configs: dict[nn.Module, Any] = {}
    for module in model.modules():
        if hasattr(type(module), "config_class"):  # an inner model comes later, and has the last word
            configs |= dict.fromkeys(module.modules(), getattr(module, "config", None))
    distinct: dict[Layer, Layer] = {}  # equal layers are one object, whose costs are worked out once

    def read(module: nn.Module) -> Layer:
        stream = reader.width(module) * reader.dtype.itemsize
        blocks = reader.blocks(module, configs.get(module))
        layer = Layer(blocks, stream, *_counts(reader.within(module)), can_repeat(module))
        return distinct.setdefault(layer, layer)

    modules = list(stacks_of(model).values())
    stacks = tuple(tuple(map(read, stack)) for stack in modules)
    main = max(range(len(stacks)), key=lambda index: (sum(layer.elements for layer in stacks[index]), index))
    tables = [w for module in model.modules() if isinstance(module, nn.Embedding) for w in reader.within(module)]
    embedding = max((w.elements for w in tables if w.trained), default=0)
    head_width = next((m.head_dim for m in modules[main][0].modules() if isinstance(vars(m).get("head_dim"), int)), 0)
    table = 2 * head_width * reader.dtype.itemsize  # type: ignore[operator]
    head, parameters = _output_layer(model, reader, tables), _parameters(reader, stacks)
    return Outline(stacks, main, head, embedding, table, parameters, reader.kernels)  # type: ignore[arg-type]


def _counts(weights: list[Weight]) -> tuple[int, int]:
    return sum(w.elements for w in weights), sum(w.elements for w in weights if w.trained)


def _parameters(reader: BlockReader, stacks: tuple[tuple[Layer, ...], ...]) -> Parameters:
    weights = list({w.key: w for own in reader.weights.values() for w in own.values()}.values())
    elements, trained = _counts(weights)
    largest = max((w for w in weights if w.trained), key=lambda w: w.elements, default=None)
    everywhere = [layer for stack in stacks for layer in stack]
    return Parameters(
        elements,
        trained,
        frozen_bytes=sum(w.elements * w.stored.itemsize for w in weights if not w.trained),
        stored_size=(largest or weights[0]).stored.itemsize,
        largest=largest.elements if largest else 0,
        layer=max(layer.elements for layer in everywhere),
        layer_trained=max(layer.trained for layer in everywhere),
        root=max(elements - sum(layer.elements for layer in everywhere), 0),
        root_trained=max(trained - sum(layer.trained for layer in everywhere), 0),
    )


def _output_layer(model: nn.Module, reader: BlockReader, tables: list[Weight]) -> OutputLayer | None:
    for module in model.modules():
        # During a forward a stand-in shadows the head, so the model can neither be asked for it nor give it by name.
        loss = next((swap for swap in swaps(module) if isinstance(swap, FusedLoss)), None)
        if (path := loss.path if loss else path_to_head(module)) is None:
            continue
        head: Any = module
        for name in path:
            head = unwrapped(head)._modules[name]
        if matrices := [w for w in reader.within(head) if len(w.shape) == 2]:
            weight, dtype = max(matrices, key=lambda w: w.elements), reader.autocast or reader.dtype
            (vocabulary, width), fused = weight.shape, loss is not None and loss.name in loss.report.fused
            return OutputLayer(vocabulary, width, dtype, weight.trained, weight in tables, dtype != weight.used, fused)
    return None
