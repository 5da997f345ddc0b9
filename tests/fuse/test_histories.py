"""Seeded histories of what users do between steps, to a stock model and to its fused twin.

A layer remembers its description and its blocks from call to call, and no change may leave those stale.
"""

import copy
import random

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import liger_dist
from tests.compare import assert_close
from tests.support import assert_same_step, batch, packed, padded, pair, step, tiny, with_lora

_KINDS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {},
    "olmo2": {},
    "phi3": {},
    "mixtral": {},
    "mistral": {"sliding_window": 4},
    "granite": {"residual_multiplier": 0.3},
}
CHANGES = []


def change(function):
    CHANGES.append(function)


class Pick:
    """The same parts of either twin, by the same seed."""

    def __init__(self, model, seed):
        draw, self.model = random.Random(seed), model
        self.base = model.get_base_model() if isinstance(model, peft.PeftModel) else model
        self.layers, modules = self.base.model.layers, list(model.modules())
        self.layer, self.parameter = draw.choice(self.layers), draw.choice(list(model.parameters()))
        self.linear = draw.choice([it for it in modules if isinstance(it, nn.Linear)])
        self.norm = draw.choice([it for it in modules if "Norm" in type(it).__name__])
        self.leaf, self.coin = draw.choice([self.linear, self.norm]), draw.random() < 0.5
        self.adapted = draw.choice([it for it in modules if isinstance(it, peft.tuners.lora.Linear)] or [None])


class Larger(nn.Module):
    def forward(self, weight):
        return 1.1 * weight


@change
def freeze(it):
    for parameter in it.leaf.parameters():
        parameter.requires_grad_(not parameter.requires_grad)


@change
def other_memory(it):
    data = 1.1 * it.parameter.data
    it.parameter.data = data.mT.contiguous().mT if data.ndim > 1 else data.repeat_interleave(2)[::2]


@change
def other_parameters(it):
    it.model.load_state_dict({name: 1.01 * value for name, value in it.model.state_dict().items()}, assign=True)


@change
def add_bias(it):
    it.linear.bias = nn.Parameter(torch.full((it.linear.out_features,), 0.1))


@change
def settings(it):
    it.layer.self_attn.scaling *= 1.5
    it.norm.eps = it.norm.variance_epsilon = 0.05
    it.layer.residual_multiplier = 0.5 if it.coin else 1.0


@change
def activation(it):
    it.layer.mlp.act_fn = it.layer.mlp.activation_fn = nn.GELU() if it.coin else nn.ReLU()


@change
def hook(it):
    it.leaf.register_forward_hook(lambda _, __, output: 1.2 * output)


@change
def gradient_hook(it):
    if it.parameter.requires_grad:
        it.parameter.register_hook(lambda grad: grad / 2)


@change
def parametrised(it):
    parametrize.register_parametrization(it.leaf, "weight", Larger())


@change
def shared(it):
    name = "mlp" if it.coin else "post_attention_layernorm"
    setattr(it.layers[1], name, getattr(it.layers[0], name))


@change
def reordered(it):
    it.layers[0], it.layers[1] = it.layers[1], it.layers[0]


@change
def checkpointing(it):
    it.model.gradient_checkpointing_enable() if it.coin else it.model.gradient_checkpointing_disable()


@change
def mode(it):
    it.model.train(it.coin)


@change
def attention(it):
    it.base.set_attn_implementation("eager" if it.coin else "sdpa")


@change
def adapter_scale(it):
    if it.adapted is not None:
        it.adapted.scale_layer(2) if it.coin else it.adapted.enable_adapters(False)


@change
def second_adapter(it):
    if it.adapted is not None and "second" not in it.model.peft_config:
        torch.manual_seed(5)
        it.model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False))
        it.model.base_model.set_adapter(["second", *["default"] * it.coin])


@change
def zero_grad(it):
    it.model.zero_grad(set_to_none=it.coin)


def _inputs(draw):
    seed, side = draw.randrange(99), draw.choice(["left", "right"])
    return draw.choice([batch(2, 7, seed), packed([3, 4, 2], seed=seed), padded([7, 3], 7, side, seed)])


def _step(model, seed):
    """The losses of one or two calls, and all gradients, which are added to those of earlier steps."""
    draw = random.Random(seed)
    losses = [model(**_inputs(draw)).loss for _ in range(draw.randint(1, 2))]
    for loss in losses if draw.random() < 0.5 else [sum(losses)]:
        loss.backward()
    grads = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    return grads | {"losses": torch.stack(losses)}


@pytest.mark.parametrize("seed", range(2 * len(CHANGES)))
def test_every_step_of_a_history_is_stocks(seed):
    draw = random.Random(seed)
    kind, level = draw.choice(list(_KINDS)), draw.choice(["keep", "lean", "mlp", "layer", "fit"])
    twins = [tiny(kind, **_KINDS[kind]) for _ in range(2)]
    twins = list(map(with_lora, twins)) if seed < len(CHANGES) else twins
    liger_dist.apply(twins[1], activations=level)
    for act in (None, CHANGES[seed % len(CHANGES)], *draw.sample(CHANGES, 2)):
        own = draw.random()
        for model in twins if act else ():
            act(Pick(model, own))
        right, found = (_step(model, own) for model in twins)
        assert found.keys() == right.keys()
        for name, value in found.items():
            assert_close(value, right[name], 1e-5, f"{name} after {act and act.__name__}")


def _add_a_new_layer(layers):
    layers.append(tiny().model.layers[0])


LAYER_CHANGES = {
    "first taken out": lambda layers: layers.pop(0),
    "last taken out": lambda layers: layers.pop(1),
    "shared": lambda layers: layers.__setitem__(1, layers[0]),
    "copied": lambda layers: layers.append(copy.deepcopy(layers[0])),
    "added": _add_a_new_layer,
}


@pytest.mark.parametrize("how", LAYER_CHANGES)
@pytest.mark.parametrize("level", ["lean", "fit"])
@pytest.mark.parametrize("late", [False, True])
def test_layers_may_be_taken_out_shared_and_added(how, level, late):
    stock, fused, _ = pair(options={"activations": level}, use_cache=False)
    for model in (stock, fused):
        if late:
            step(model, **padded([7, 3], 7))
        LAYER_CHANGES[how](model.model.layers)
        model.config.num_hidden_layers = len(model.model.layers)
    for model in (copy.deepcopy(fused), fused):
        for inputs in (padded([7, 3], 7), packed([3, 4]), batch()):
            assert_same_step(stock, model, **inputs)
