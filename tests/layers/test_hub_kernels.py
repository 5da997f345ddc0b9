"""transformers rewrites the forward of norms, activations and RoPE at each `train()` and `eval()`."""

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import hub_kernels
from transformers.utils import is_kernels_available

import liger_dist
from liger_dist.report import fused_layers
from scripts.sweep.compare import kept_bytes
from tests.support import assert_same_step, batch, tiny

pytestmark = pytest.mark.skipif(not is_kernels_available(), reason="needs a `kernels` that this transformers takes")
BY_DEFAULT = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
calls = []


class Norm(nn.Module):
    def forward(self, hidden_states):
        calls.append("RMSNorm")
        return type(self).forward(self, hidden_states)


class Silu(nn.Module):
    def forward(self, input):
        calls.append("SiLU")
        return nn.functional.silu(input)


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        calls.append("rotary_pos_emb")
        return liger_dist.ops.rope(q, k, cos, sin)


LAYERS = {"RMSNorm": (Norm, "input_layernorm"), "SiLU": (Silu, "mlp"), "rotary_pos_emb": (Rotary, "self_attn")}


class Repository:
    """What `kernels` asks of one, with the layer at hand."""

    def __init__(self, layer):
        self.layer, self.layer_name = layer, layer.__name__

    def load(self):
        return self.layer

    def __eq__(self, other):
        return getattr(other, "layer", None) is self.layer

    def __hash__(self):
        return hash(self.layer)


def mapping(names, mode=None):
    from kernels import Mode

    return {name: {"cpu": {mode or Mode.FALLBACK: Repository(LAYERS[name][0])}} for name in names}


@pytest.fixture(autouse=True)
def _own_mapping():
    from kernels import use_kernel_mapping

    calls.clear()
    with use_kernel_mapping({}):
        yield


def with_kernels():
    model = tiny()
    model.set_use_kernels(True)
    return model


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
def test_fusion_holds_through_eval_and_train(level):
    built = type(tiny())(tiny().config).train()
    loaded, reports = with_kernels(), []
    for model in (built, loaded):
        reports.append(liger_dist.apply(model, activations=level))
    for _ in range(2):
        with torch.no_grad():
            loaded.eval()(**batch())
        assert kept_bytes(loaded.train()) == kept_bytes(built)
    assert reports[0] == reports[1] and not reports[1].notes and fused_layers(reports[1]) == (2, 2)
    assert_same_step(tiny(), loaded, **batch())


@pytest.mark.skipif(not BY_DEFAULT, reason="this transformers runs hub kernels only when asked")
def test_transformers_default_kernels_give_way_and_come_back_at_remove(monkeypatch):
    monkeypatch.setattr(hub_kernels, "_KERNEL_MAPPING_CACHE", mapping(LAYERS))  # as on a GPU
    stock, model = with_kernels(), with_kernels()
    report = liger_dist.apply(model.eval())
    assert_same_step(stock, model.train(), **batch())
    assert set(calls) == set(LAYERS)  # stock's
    calls.clear()
    model.eval().train()(**batch())
    assert not calls and not report.skipped and not report.notes and fused_layers(report) == (2, 2)
    liger_dist.remove(model)
    model(**batch())
    assert set(calls) == set(LAYERS)


@pytest.mark.parametrize("late", [False, True], ids=["before apply", "after apply"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_kernel_that_was_asked_for_stays_and_is_reported(name, late):
    from kernels import register_kernel_mapping

    stock, model = tiny(), tiny()
    report = liger_dist.apply(model) if late else None
    register_kernel_mapping(mapping([name]))
    model.set_use_kernels(True)
    report = report or liger_dist.apply(model)
    assert_same_step(stock, model.eval().train(), **batch())
    calls.clear()
    model(**batch())
    assert set(calls) == {name} and fused_layers(report) == (0, 2)
    assert any("hub kernel" in text for text in report.notes)
    if not late or name == "RMSNorm":
        assert "hub kernel" in report.skipped[f"model.layers.0.{LAYERS[name][1]}"]
    register_kernel_mapping({}, inherit_mapping=False)
    model.set_use_kernels(True)  # an older `kernels` shares its functions among all models


def test_a_kernel_for_inference_alone_leaves_training_to_us():
    from kernels import Mode, register_kernel_mapping

    register_kernel_mapping(mapping(["RMSNorm"], Mode.INFERENCE))
    model = with_kernels().eval()
    report = liger_dist.apply(model)
    assert "hub kernel" in report.skipped["model.norm"]
    assert_same_step(tiny(), model.train(), **batch())
    assert not calls and not report.skipped and report.fused["model.norm"] == "norm"
    with torch.no_grad():
        model.eval()(**batch())
    assert calls
