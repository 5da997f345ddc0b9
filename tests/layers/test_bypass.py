"""Code that a user has put anywhere on a module's call path runs, and is never bypassed by a fused form."""

from functools import wraps

import pytest
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as modules
from torch.utils.flop_counter import FlopCounterMode
from transformers.loss import loss_utils

from tests.head.patterns import is_lazy
from tests.support import assert_same_step, batch, pair


def _doubled(function):
    return wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def _on_linears(function):
    return lambda module, *tensors: function(*tensors) if type(module) is nn.Linear else None


GLOBAL_HOOKS = {
    "forward": lambda: modules.register_module_forward_hook(_on_linears(lambda _, output: 2 * output)),
    "before forward": lambda: modules.register_module_forward_pre_hook(_on_linears(lambda args: 2 * args[0])),
}


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
@pytest.mark.parametrize("hook", GLOBAL_HOOKS)
def test_a_hook_on_all_modules(hook, level):
    stock, fused, report = pair(options={"activations": level})
    assert_same_step(stock, fused, **batch())
    with GLOBAL_HOOKS[hook]():
        assert_same_step(stock, fused, **batch())
    assert "hook" in report.skipped["lm_head"]


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
@pytest.mark.parametrize(("owner", "name"), [(F, "linear"), (nn.Linear, "forward")])
def test_a_replaced_linear(owner, name, level, monkeypatch):
    stock, fused, report = pair(options={"activations": level})
    assert_same_step(stock, fused, **batch())
    monkeypatch.setattr(owner, name, _doubled(getattr(owner, name)))
    assert_same_step(stock, fused, **batch())
    assert "replaced" in report.skipped["lm_head"]


@pytest.mark.parametrize("name", ["model.layers.0.mlp", "model.layers.0.input_layernorm", "lm_head"])
def test_a_class_with_a_call_of_its_own(name):
    stock, fused, _ = pair()
    assert_same_step(stock, fused, **batch())
    for model in (stock, fused):
        module = model.get_submodule(name)
        module.__class__ = type("Louder", (type(module),), {"__call__": _doubled(nn.Module.__call__)})
    assert_same_step(stock, fused, **batch())


@pytest.mark.parametrize(
    ("owner", "name"), [(loss_utils, "ForCausalLMLoss"), (loss_utils, "fixed_cross_entropy"), (F, "cross_entropy")]
)
def test_a_replaced_loss(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, _doubled(getattr(owner, name)))
    monkeypatch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", loss_utils.ForCausalLMLoss)
    stock, fused, report = pair()
    assert_same_step(stock, fused, **batch())
    assert "replaced" in report.skipped["lm_head"]


def test_torchs_own_observers_see_the_fused_model():
    _, fused, report = pair()
    with FlopCounterMode(display=False):
        output = fused(**batch())
    assert not report.skipped and is_lazy(output.logits)
