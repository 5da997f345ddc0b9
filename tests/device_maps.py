"""Spread a model over two devices with Accelerate, as `from_pretrained` does for a `device_map`."""

import pytest
from accelerate import dispatch_model

from liger_dist.probe.stacks import stacks_of

# A hook that names a numbered CPU copies what it is given, as that of a second GPU does.
CPUS = ("cpu", "cpu:1")
DEVICES = [pytest.param(CPUS, id="CPUs"), pytest.param(("cpu", "cuda:0"), id="a CPU and a GPU", marks=pytest.mark.gpu)]


def blocks(module, layers, prefix=""):
    """The layers, and the largest modules that hold none."""
    for name, child in module.named_children():
        if child in layers or layers.isdisjoint(child.modules()):
            yield prefix + name, child
        else:
            yield from blocks(child, layers, f"{prefix}{name}.")


def split(model, at=1, devices=CPUS):
    """The text's layers from `at` on run on the second device, with the last norm and a head that is not tied."""
    trunk, head = model.get_decoder(), model.get_output_embeddings()
    second = {*trunk.layers[at:], getattr(trunk, "norm", None)}
    second |= {head} if head.weight is not model.get_input_embeddings().weight else set()
    layers = {layer for stack in stacks_of(model).values() for layer in stack}
    return dispatched(model, {name: devices[block in second] for name, block in blocks(model, layers)}, devices)


def dispatched(model, places, devices=CPUS):
    if devices != CPUS:
        return dispatch_model(model, places, main_device=devices[0])
    dispatch_model(model, dict.fromkeys(places, "cpu"), force_hooks=True)  # it cannot move weights to a numbered CPU
    for name, device in ({"": devices[0]} | places).items():
        for module in model.get_submodule(name).modules():
            if hasattr(module, "_hf_hook"):
                module._hf_hook.execution_device = device
    return model
