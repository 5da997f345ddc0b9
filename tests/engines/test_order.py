"""Gradients arrive in stock's order, whatever form a module runs in. `tests/engines` shows why that matters."""

import pytest
import torch
import torch.nn.functional as F

import liger_dist
from scripts.sweep.compare import as_one_of_two_ranks
from tests.support import batch, pair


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


def test_dyt(device):
    module, x = liger_dist.nn.DyT(8, device=device), torch.randn(3, 8, device=device)
    assert arrivals(module.named_parameters(), lambda: module(x).sum()) == ["bias", "weight", "alpha"]
