"""A copy or a probe leaves no trace on the original, and nothing of ours keeps a tensor alive that stock frees."""

import copy
import gc
import itertools
import logging
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import liger_dist
from tests.support import assert_script_agrees, batch, gradients_of, packed, padded, pair, step, tiny, with_lora

ROWS = [11, 3, 6]
CALLS, LOG = 0, []


def _on_the_config(model):
    model.config.calls += 1
    return model.config.calls


def _in_a_global(_):
    global CALLS
    CALLS += 1
    return CALLS


def _on_the_class(model):
    type(model).calls += 1
    return model.calls


def _in_a_list(_):
    LOG.append(None)
    return len(LOG)


def _printed(_):
    print("called")
    return 1


def _logged(_):
    logging.getLogger(__name__).warning("called")
    return 1


def _once(model):
    due, model.due = model.due, False
    return 1 + due


EFFECTS = {
    "a counter on the config": _on_the_config,
    "a global": _in_a_global,
    "a counter on the class": _on_the_class,
    "a list": _in_a_list,
    "a flag": _once,
    "a tensor": lambda model: model.count.add_(1).clone(),
    "an iterator": lambda model: next(model.numbers),
    "Python's generator": lambda _: random.random(),
    "NumPy's generator": lambda _: np.random.rand(),
    "torch's generator": lambda _: torch.rand(()),
    "a generator of its own": lambda model: torch.rand((), generator=model.generator),
    "printing": _printed,
    "logging": _logged,
}


@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.parametrize("place", ["", "model.layers.1.mlp", "model.layers.1.input_layernorm"])
def test_a_forward_with_side_effects_has_them_once_a_call(place, effect, capsys, caplog):
    base, factor = {"": LlamaForCausalLM, "mlp": LlamaMLP}.get(place.rpartition(".")[2], LlamaRMSNorm), EFFECTS[effect]

    def script(prepare):
        class Scaled(base):
            calls = 0

            def forward(self, *args, **kwargs):
                scale, output = factor(self), super().forward(*args, **kwargs)
                return output * scale if place else {"loss": output.loss * scale}

        model = tiny(calls=0)
        module = model.get_submodule(place)
        module.__class__, module.config, module.due, module.count = Scaled, model.config, True, torch.zeros(())
        module.numbers, module.generator = itertools.count(1), torch.Generator().manual_seed(3)
        globals().update(CALLS=0, LOG=[])
        random.seed(0), np.random.seed(0), torch.manual_seed(0), capsys.readouterr(), caplog.clear()
        prepare(model)
        losses = [model(**padded(ROWS))["loss"] for _ in range(2)]
        said = capsys.readouterr().out.count("called") + caplog.text.count("called")
        return gradients_of(model, losses[0] + losses[1] / 3) | {"said": torch.tensor(float(said))}

    assert_script_agrees(script)


@pytest.mark.parametrize("path", ["", "model", "model.layers.1", "model.layers.1.mlp", "model.norm"])
@pytest.mark.parametrize("warm", [False, True])
def test_a_shallow_copy_runs_its_own_parts(path, warm):
    part = {"": "lm_head", "model": "norm", "model.layers.1": "input_layernorm", "model.layers.1.mlp": "up_proj"}

    def script(prepare):
        model = prepare(tiny())
        before = step(model, **padded(ROWS))[0].loss if warm else tiny()(**padded(ROWS)).loss
        original = model.get_submodule(path)
        other = copy.copy(original)
        other._modules, other._parameters = dict(other._modules), dict(other._parameters)
        if path in part:
            setattr(other, part[path], getattr(tiny(initializer_range=0.3).get_submodule(path), part[path]))
        else:
            other.weight = nn.Parameter(2 * other.weight)
        model.set_submodule(path, other) if path else None
        found = gradients_of(model if path else other, (model if path else other)(**padded(ROWS)).loss)
        model.set_submodule(path, original) if path else None
        liger_dist.remove(other) if path == "model.norm" else None
        return found | {"change": 1 + model(**padded(ROWS)).loss - before}

    assert_script_agrees(script)


def _live_bytes():
    gc.collect()
    storages = (it.untyped_storage() for it in gc.get_objects() if type(it) is torch.Tensor and it.is_cpu)
    return sum({it.data_ptr(): it.nbytes() for it in storages}.values())


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer", "fit", "checkpointing"])
@pytest.mark.parametrize("kind", ["qwen3", "mixtral", "gemma2"])
def test_a_loss_that_is_kept_after_its_backward_holds_no_more_than_stocks(kind, level):
    def growth(fuse):
        model, kept, sizes = tiny(kind), [], []
        model = with_lora(model, target_modules=["q_proj", "o_proj"]) if kind == "qwen3" else model
        model.gradient_checkpointing_enable() if level == "checkpointing" else None
        liger_dist.apply(model, {} if level == "checkpointing" else {"activations": level}, enabled=fuse)
        for _ in range(2):
            for inputs in (padded(ROWS), padded(ROWS, side="left"), packed([4, 5]), batch()):
                kept.append(model(**inputs).loss)
                kept[-1].backward()
            model.zero_grad()
            sizes.append(_live_bytes())
        return sizes[1] - sizes[0]

    assert growth(True) <= growth(False)


def _assign_others(model):
    model.load_state_dict({name: it.clone() for name, it in model.state_dict().items()}, assign=True)


REPLACEMENTS = {
    "a projection": lambda model: setattr(model.model.layers[0].mlp, "up_proj", nn.Linear(32, 128)),
    "an MLP": lambda model: setattr(model.model.layers[0], "mlp", nn.Identity()),
    "a layer": lambda model: model.model.layers.pop(0),
    "the weights": _assign_others,
}


@pytest.mark.parametrize("how", REPLACEMENTS)
@pytest.mark.parametrize("level", ["lean", "layer"])
def test_what_is_replaced_is_freed_at_once(how, level):
    model = pair(options={"activations": level})[1]
    step(model, **padded(ROWS))
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    REPLACEMENTS[how](model)
    gc.collect()
    assert weight() is None


def test_what_a_hook_has_collected_goes_with_the_hook():
    def collect_one_step(model):
        seen = []
        with model.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, x, __: seen.append(x[0].detach())):
            step(model, **batch())
        return weakref.ref(seen[0])

    collected = collect_one_step(model := pair()[1])
    step(model, **batch())
    gc.collect()
    assert collected() is None
