"""A change to anything that the model would read takes effect at the next call, and no probe passes by accident."""

import functools
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import LlamaForCausalLM
from transformers.activations import SiLUActivation

import liger_dist
from liger_dist.state import guard
from tests.support import (
    assert_same_step,
    assert_script_agrees,
    batch,
    drops_padding,
    gradients_of,
    noted,
    padded,
    pair,
    step,
    tiny,
    with_lora,
    with_past,
)

ROWS = [11, 3, 6]
STRENGTH, SCHEDULE = 0.0, SimpleNamespace(step=0, weights={"penalty": 0.0})


def penalised(penalty):
    """A Llama whose loss has `penalty(model, hidden states, keywords)` added."""

    class Penalised(LlamaForCausalLM):
        strength = 0.0

        def forward(self, input_ids=None, attention_mask=None, labels=None, **keywords):
            states = self.model(input_ids, attention_mask).last_hidden_state
            return {"loss": self.loss_function(self.lm_head(states), labels, 100) + penalty(self, states, keywords)}

    model = tiny(z=0.0)
    model.__class__, model.factor, model.listed = Penalised, nn.Buffer(torch.zeros(())), [0.0]
    return model


def _size(states):
    return states.square().mean()


# The penalty, and what switches it on.
LATE = {
    "the mode": (lambda model, x, _: _size(x) if model.training else 0, lambda model, _: model.train()),
    "an attribute": (lambda model, x, _: model.strength * _size(x), lambda it, patch: patch.setattr(it, "strength", 1)),
    "the class": (lambda it, x, _: it.strength * _size(x), lambda it, patch: patch.setattr(type(it), "strength", 1)),
    "a new attribute": (lambda it, x, _: getattr(it, "new", 0) * _size(x), lambda it, _: setattr(it, "new", 1)),
    "the config": (lambda model, x, _: model.config.z * _size(x), lambda it, patch: patch.setattr(it.config, "z", 1.0)),
    "a buffer": (lambda model, x, _: model.factor * _size(x), lambda model, _: model.factor.data.fill_(1)),
    "a list": (lambda model, x, _: model.listed[0] * _size(x), lambda model, _: model.listed.insert(0, 1.0)),
    "a global": (lambda _, x, __: STRENGTH * _size(x), lambda _, patch: patch.setitem(globals(), "STRENGTH", 1.0)),
    "an object": (
        lambda _, x, __: _size(x) if SCHEDULE.step > 100 else 0,
        lambda _, patch: patch.setattr(SCHEDULE, "step", 101),
    ),
    "a dict in an object": (
        lambda _, x, __: SCHEDULE.weights["penalty"] * _size(x),
        lambda _, patch: patch.setitem(SCHEDULE.weights, "penalty", 1.0),
    ),
    "a keyword": (lambda _, x, keywords: _size(x) if keywords["turn"] > 1 else 0, lambda *_: None),
}


@pytest.mark.parametrize("how", LATE)
def test_a_penalty_on_the_padding_that_starts_later(how):
    def script(prepare):
        model, keywords = prepare(penalised(LATE[how][0])).train(how != "the mode"), {}
        keywords |= {"skip_logits": True} if "forward" in vars(model) else {}
        assert drops_padding(model, padded(ROWS) | keywords | {"turn": 1}) == bool(keywords)
        with pytest.MonkeyPatch.context() as patch:
            LATE[how][1](model, patch)
            return gradients_of(model, model(**padded(ROWS), turn=1 + (how == "a keyword"))["loss"])

    assert noted(assert_script_agrees(script), '"unpad" has no effect')


HIDDEN = {
    "a small factor": lambda _, x, __: 1e-5 * _size(x),
    "a threshold": lambda _, x, __: (x.abs() - 1.5).relu().mean(),
    "the length": lambda _, x, __: _size(x) if x.shape[1] > 8 else 0,
    "the count of tokens": lambda _, x, __: _size(x) if x.shape[0] * x.shape[1] > 30 else 0,
    "a slice": lambda _, x, __: x[:, 8:].square().sum() / 100,
    "a value": lambda _, x, keywords: _size(x) if keywords["weights"].sum() > 30 else 0,
    "a mask of its own": lambda _, x, keywords: _size(x * keywords["weights"][..., None]),
}


@pytest.mark.parametrize("how", HIDDEN)
def test_a_penalty_that_a_small_sample_would_not_show(how):
    def script(prepare):
        model = prepare(penalised(HIDDEN[how]))
        return gradients_of(model, model(**padded(ROWS), weights=torch.ones(3, 11, dtype=torch.long))["loss"])

    assert noted(assert_script_agrees(script), '"unpad" has no effect')


class _Then(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner(x))


def _from_token_70(x):
    x = x.clone()
    x[:, 70:] *= 2
    return x


@pytest.mark.parametrize("place", ["model.norm", "model.layers.1.mlp"])
@pytest.mark.parametrize(
    "function",
    [lambda x: x + x.mean(1, True) if x.shape[1] > 64 else x, _from_token_70, lambda x: x + 1e-4 * x.mean(1, True)],
    ids=["by length", "by place", "weakly"],
)
def test_a_module_that_mixes_only_long_rows_or_only_a_little(place, function):
    def script(prepare):
        model = tiny()
        model.set_submodule(place, _Then(model.get_submodule(place), function))
        return gradients_of(model, prepare(model)(**padded([50, 30, 41], 50)).loss)

    assert noted(assert_script_agrees(script), '"unpad" has no effect')


def _wrap(patch, owner, name, change=with_past):
    inner = getattr(owner, name)
    patch.setattr(owner, name, functools.wraps(inner)(lambda *args, **kwargs: change(inner(*args, **kwargs))))


def _layer(model):
    return model.model.layers[1]


PATCHES = {
    "the last norm": ("llama", lambda it, _: setattr(it.model, "norm", _Then(it.model.norm, with_past))),
    "the MLP's class": ("llama", lambda it, patch: _wrap(patch, type(_layer(it).mlp), "forward")),
    "the norms' class": ("llama", lambda it, patch: _wrap(patch, type(it.model.norm), "forward")),
    "a norm's helper": ("gemma2", lambda it, patch: _wrap(patch, type(it.model.norm), "_norm")),
    "the activation's class": ("llama", lambda _, patch: _wrap(patch, SiLUActivation, "forward")),
    "F.silu": ("llama", lambda _, patch: _wrap(patch, F, "silu")),
    "F.gelu in an MLP of another form": ("starcoder2", lambda _, patch: _wrap(patch, F, "gelu")),
    "the experts' gate": ("mixtral", lambda it, patch: _wrap(patch, type(_layer(it).mlp.experts), "_apply_gate", abs)),
    "the router's class": (
        "mixtral",
        lambda it, patch: _wrap(patch, type(_layer(it).mlp.gate), "forward", lambda x: (x[0], with_past(x[1]), x[2])),
    ),
    "RoPE's helper": ("llama", lambda it, patch: _wrap(patch, sys.modules[type(it).__module__], "rotate_half", abs)),
}


@pytest.mark.parametrize("how", PATCHES)
@pytest.mark.parametrize("inputs", [batch(3), padded(ROWS)], ids=["full", "padded"])
def test_a_function_that_is_replaced_after_the_first_step_and_put_back(how, inputs):
    def script(prepare):
        model = prepare(tiny(PATCHES[how][0]))
        step(model, **inputs)
        with pytest.MonkeyPatch.context() as patch:
            PATCHES[how][1](model, patch)
            found = gradients_of(model, model(**inputs).loss)
        return found | {"afterwards": model(**inputs).loss}

    fresh = pair(PATCHES[how][0])
    step(fresh[1], **inputs)
    assert set(assert_script_agrees(script).notes) == set(fresh[2].notes) or how == "the last norm"


def test_a_replaced_dropout_runs_in_an_adapter():
    def script(prepare):
        model = prepare(with_lora(tiny(), lora_dropout=0.5))
        step(model, **batch())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(nn.Dropout, "forward", lambda _, x: x / 2)
            return gradients_of(model, model(**batch()).loss)

    assert_script_agrees(script)


class _OneScale(torch.Tensor):
    """A weight whose product rounds its input on one grid for all tokens, or on one for each."""

    dims = (0, 1, 2)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is not F.linear:
            return super().__torch_function__(func, types, args, kwargs)
        x = args[0]
        scale = x.detach().abs().amax(cls.dims[: x.ndim] if len(cls.dims) > 1 else -1, keepdim=True) / 7
        return F.linear(x + ((x / scale).round() * scale - x).detach(), args[1].as_subclass(torch.Tensor))


class _ScaleOfEachToken(_OneScale):
    dims = (-1,)


@pytest.mark.parametrize("kind", [_OneScale, _ScaleOfEachToken])
def test_a_weight_with_a_product_of_its_own_is_tried(kind):
    def script(prepare):
        step(model := prepare(tiny()), **padded(ROWS))
        linear = _layer(model).mlp.down_proj
        linear.weight = nn.Parameter(linear.weight.detach().as_subclass(kind), requires_grad=False)
        return gradients_of(model, model(**padded(ROWS)).loss)

    assert bool(noted(assert_script_agrees(script), '"unpad" has no effect')) == (kind is _OneScale)


@pytest.mark.parametrize("lengths", [(12, 8, 3), (7, 6, 1), (12, 12, 12, 0)])
def test_gpt2_with_its_dropout_off(lengths):
    stock, fused, _ = pair("gpt2", resid_pdrop=0.0, attn_pdrop=0.0, embd_pdrop=0.0)
    inputs = padded(lengths, max(lengths))
    assert_same_step(stock, fused, 1e-4, **inputs)
    torch.testing.assert_close(*(liger_dist.logprobs(model.eval(), **inputs) for model in (stock, fused)))


@pytest.mark.parametrize(("kind", "level"), [("llama", "lean"), ("mixtral", "layer"), ("phi", "mlp")])
def test_going_back_and_forth_between_modes_and_adapters_builds_no_guard(kind, level, monkeypatch):
    model = with_lora(tiny(kind), target_modules=["q_proj"])
    report = liger_dist.apply(model, activations=level)

    def as_dpo_with_an_evaluation(count):
        with torch.no_grad(), model.disable_adapter():
            liger_dist.logprobs(model, **padded(ROWS))
        step(model, **padded(ROWS), num_items_in_batch=count)
        with torch.no_grad():
            model.eval()(**padded(ROWS), skip_logits=True)
        model.train()

    as_dpo_with_an_evaluation(5), as_dpo_with_an_evaluation(6)
    monkeypatch.setattr(guard, "Reach", None)
    as_dpo_with_an_evaluation(7)
    assert not noted(report, '"unpad" has no effect')
