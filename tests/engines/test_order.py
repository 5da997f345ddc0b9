"""Gradients arrive in stock's order, whatever form a module runs in. `tests/engines` shows why that matters."""

import pytest
import torch
import torch.nn.functional as F

import liger_dist
from liger_dist.report import fused_layers
from scripts.sweep.compare import as_one_of_two_ranks
from tests.support import batch, pair, tiny


@pytest.fixture(autouse=True)
def _two_ranks():
    with as_one_of_two_ranks():
        yield


@pytest.fixture(params=["torch's linear", "ZeRO-3's linear"])
def linear(request, monkeypatch):
    if request.param == "ZeRO-3's linear":
        from deepspeed.runtime.zero.linear import zero3_linear_wrap

        monkeypatch.setattr(F, "linear", zero3_linear_wrap)


def arrivals(named_parameters, loss):
    names = []
    for name, parameter in named_parameters:
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: names.append(name))
    loss().backward()
    assert names
    return names


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("qwen3", {"attention_bias": True}), ("llama", {"mlp_bias": True}), ("phi3", {}), ("phi", {})],
)
def test_a_model_at_any_level(linear, kind, settings, level, autocast):
    stock, fused, _ = pair(kind, {"activations": level, "mlp_tile_tokens": 8}, **settings)

    def order(model):
        @torch.autocast("cpu", torch.bfloat16, enabled=autocast)
        def two_forwards():
            return sum(model(**batch(seed=seed), use_cache=False).loss for seed in range(2))

        return arrivals(model.named_parameters(), two_forwards)

    assert order(fused) == order(stock)


def test_log_probabilities_of_a_head_with_a_bias(linear):
    stock, fused, _ = pair("phi")
    right = arrivals(stock.named_parameters(), lambda: stock(**batch()).loss)
    assert arrivals(fused.named_parameters(), lambda: liger_dist.logprobs(fused, **batch()).sum()) == right


def spelt_out(self, x):
    centred = x - x.mean(-1, keepdim=True)
    return self.weight * centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + self.eps) + self.bias


def widened(self, x):
    return F.layer_norm(x.float(), self.normalized_shape, self.weight.float(), self.bias.float(), self.eps).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("forward", [spelt_out, widened])
def test_layer_norms_that_are_written_by_hand(forward, dtype, device):
    stock, fused = (tiny("jais2").to(device, dtype) for _ in range(2))
    kind = type("OtherNorm", (torch.nn.LayerNorm,), {"forward": forward})
    for module in (*stock.modules(), *fused.modules()):
        if isinstance(module, torch.nn.LayerNorm):
            module.__class__ = kind
    report = liger_dist.apply(fused)

    def order(model):
        return arrivals(model.named_parameters(), lambda: model(**batch(device=device), use_cache=False).loss)

    assert order(fused) == order(stock)
    assert report.fused["model.norm"] == "norm" and fused_layers(report) == (2, 2)


def test_dyt(device):
    module, x = liger_dist.nn.DyT(8, device=device), torch.randn(3, 8, device=device)
    assert arrivals(module.named_parameters(), lambda: module(x).sum()) == ["bias", "weight", "alpha"]
