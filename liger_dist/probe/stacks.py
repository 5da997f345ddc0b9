"""Find the repeated layers of a model: the units of sharding and of the activation levels."""

from collections.abc import Iterator

from torch import nn

from liger_dist._internals.modules import is_wrapper_name, unwrapped


def layers(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that transformers calls layers, or that stand in a ModuleList and hold a Linear."""
    for name, child in model.named_children():
        inner = unwrapped(child)
        if can_recompute(inner) or (isinstance(model, nn.ModuleList) and _is_block(inner)):
            yield prefix + name, inner
        else:
            yield from layers(child, f"{prefix}{name}.")


def outside_layers(model: nn.Module) -> list[nn.Module]:
    """`model`, and the modules in it that are part of no layer."""
    found, stops = [model], {layer for _, layer in layers(model)}
    for module in found:
        found += (child for child in module.children() if child not in stops)
    return found


def stacks_of(model: nn.Module) -> dict[str, list[nn.Module]]:
    """The layers, by the name of the list that holds them."""
    stacks: dict[str, list[nn.Module]] = {}
    for name, layer in layers(model):
        stacks.setdefault(".".join(it for it in name.split(".")[:-1] if not is_wrapper_name(it)), []).append(layer)
    return stacks


def can_recompute(layer: nn.Module) -> bool:
    """Whether transformers declares that this layer's forward may run again in backward."""
    return _checkpointing_base(layer) is not None


def checkpoints_in_forward(layer: nn.Module) -> bool:
    """Whether the checkpoint is inside `forward`, as in transformers 5.27. In 5.17 it is in `__call__`."""
    return (base := _checkpointing_base(layer)) is not None and "__call__" not in vars(base)


def _checkpointing_base(layer: nn.Module) -> type | None:
    return next((base for base in type(layer).__mro__ if base.__name__ == "GradientCheckpointingLayer"), None)


def _is_block(module: nn.Module) -> bool:
    inside = list(module.modules())[1:]
    called = type(module).forward is not nn.Module.forward
    return called and any(isinstance(m, nn.Linear) for m in inside) and not any(map(can_recompute, inside))
