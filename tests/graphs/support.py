"""Models whose layers are replayed from a form's second use on: as CUDA graphs, or with no GPU in the emulator."""

import torch

import liger_dist
from liger_dist.fuse.model import ModelPatch
from liger_dist.graphs import call, stack
from liger_dist.graphs.capture import LayerGraph
from liger_dist.graphs.pool import Pool
from liger_dist.ops import _attention
from liger_dist.patches.patch import patch_of
from tests.compare import assert_close
from tests.graphs import emulator
from tests.support import tiny, with_lora

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
# A bucket's GEMMs round otherwise than the batch's own.
TOLERANCE = {torch.float32: 3e-5, torch.bfloat16: 0.03}


class Counts:
    def __init__(self):
        self.captures, self.replays, self.spans = 0, 0, []


def replay_everything(patch):
    """Returns what counts the captures and the layers that are replayed."""
    counts, init, replay = Counts(), LayerGraph.__init__, call.replay

    def captured(*args):
        init(*args)
        counts.captures += 1

    def replayed(graph, job, placed, guards, owner):
        counts.replays += len(guards)
        counts.spans.append(len(guards))
        return replay(graph, job, placed, guards, owner)

    patch(_attention, "LARGEST_FLASH_HEAD", 0)  # in fp32 an eager call then attends on the kernel that a graph takes
    if not GPU:
        emulator.install(patch)
    patch(stack.Graphs, "pays", lambda graphs, tokens: True)
    patch(Pool, "seconds", lambda pool, function: (function(), 0)[1])
    patch(LayerGraph, "__init__", captured)
    patch(call, "replay", replayed)
    return counts


def twins(kind="llama", options=None, lora=None, checkpointing=False, dtype=torch.float32, **settings):
    """One model with `"graphs": false`, one with them, and the report of that."""
    models = [tiny(kind, **settings).to(DEVICE, dtype) for _ in range(2)]
    models = [model if lora is None else with_lora(model, **lora) for model in models]
    for model in models if checkpointing else ():
        model.gradient_checkpointing_enable()
    liger_dist.apply(models[0], options, graphs=False)
    return *models, liger_dist.apply(models[1], options)


def trunk_of(model):
    return next(it for it in model.modules() if hasattr(it, "layers"))


def graphs_of(model):
    return patch_of(trunk_of(model), ModelPatch).graphs


def gradients(model):
    return {name: it.grad.clone() for name, it in model.named_parameters() if it.grad is not None}


def assert_same(models, script):
    """`script(model)` runs forwards and backwards, and returns a tensor."""
    results, states = [], (torch.get_rng_state(), GPU and torch.cuda.get_rng_state())
    for model in models:
        model.zero_grad()
        torch.set_rng_state(states[0])
        torch.cuda.set_rng_state(states[1]) if GPU else None
        results.append({"result": script(model).detach()} | gradients(model))
    assert results[0].keys() == results[1].keys()
    for name, right in results[0].items():
        assert_close(results[1][name], right, TOLERANCE[models[0].dtype], name)


def backward_of(inputs):
    def script(model):
        loss = model(**inputs).loss
        loss.backward()
        return loss

    return script
