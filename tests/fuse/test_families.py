"""The best-known families are fused in full, and train as stock does."""

from copy import deepcopy

import pytest
import torch
from torch import nn

import liger_dist
from liger_dist.config import PARTS
from scripts.sweep.compare import reached
from tests.checks import DEVICE, assert_same_step, flat, step
from tests.compare import assert_close, error
from tests.families import FAMILIES, batch, build

STEPS = 4


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    # TF32 would round a difference in the last place up to one in the fourth digit.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def train(model, rate=0.05):
    """The losses and the gradients of some steps."""
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.5)
    steps = []
    for seed in range(STEPS):
        steps.append(step(model, batch(model, seed)))
        optimizer.step()
    return steps


def without_routing_ties(family):
    """A router that rounds differently picks other experts, and that swamps every other error. So it picks all."""
    model = build(family, **({"num_experts_per_tok": 4} if family in ("mixtral", "qwen3_moe") else {}))
    for module in model.modules():
        if family == "llama4" and hasattr(module, "top_k"):
            module.top_k = 4
    return model.to(DEVICE)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_norm_mlp_and_rope_is_fused(family):
    model = build(family).to(DEVICE)
    report = liger_dist.apply(model, activations="keep", strict=True, attention=False)
    with reached() as ran:
        step(model)
    assert {"mlp" if part == "experts" else part for part in ran} - {"attention"} == {"norm", "mlp", "rope"}
    assert {"mlp" if part == "experts" else part for part in report.fused.values()} == set(PARTS)
    assert not report.skipped
    for name, module in model.named_modules():
        kind = type(module).__name__
        if kind.endswith("Norm"):
            assert report.fused[name] == "norm"
        elif kind.endswith("Experts") or hasattr(module, "gate_proj") or hasattr(module, "gate_up_proj"):
            assert report.fused[name] == ("experts" if kind.endswith("Experts") else "mlp")
        elif name.endswith(("self_attn", ".attn")) and not kind.startswith(("Siglip", "MllamaVision")):
            assert report.fused[name] == "rope"


@pytest.mark.parametrize("family", FAMILIES)
def test_trains_in_step_with_stock(family):
    stock = build(family).to(DEVICE)
    model = deepcopy(stock)
    liger_dist.apply(model)
    found, wanted = train(model), train(stock)
    assert_same_step(found[0], wanted[0])
    for (loss, gradients), (stock_loss, stock_gradients) in zip(found, wanted, strict=True):
        assert_close(loss, stock_loss, 1e-4)
        assert_close(flat(gradients), flat(stock_gradients), 1e-3)
    if "pixel_values" in batch(model):
        assert any(gradient.any() for name, gradient in found[0][1].items() if "vis" in name)


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_strays_from_fp32_no_further_than_stock(family):
    stock = without_routing_ties(family).bfloat16()
    exact, model = deepcopy(stock).float(), deepcopy(stock)
    liger_dist.apply(model)
    runs = [train(each, rate=0.02) for each in (exact, stock, model)]
    losses = [torch.stack([loss.float() for loss, _ in run]) for run in runs]
    gradients = [torch.cat([flat(each) for _, each in run]) for run in runs]
    assert error(gradients[2], gradients[0]) <= 2 * error(gradients[1], gradients[0])
    # Stock's error in four numbers can be small by luck, so one rounding of bf16 is allowed on top.
    assert error(losses[2], losses[0]) <= 2 * error(losses[1], losses[0]) + 2**-9


@pytest.mark.parametrize("family", ["llama", "gemma3", "phi3", "qwen2_vl", "llama4", "mixtral"])
@pytest.mark.parametrize("weights", ["fp32 under autocast", "bf16 with fp32 norms under autocast"])
def test_every_module_returns_the_type_that_stock_does(family, weights):
    def types(model):
        seen = []
        for module in model.modules():
            if type(module).__name__.endswith(("Norm", "MLP", "Experts", "Attention")):
                module.register_forward_hook(lambda _, __, y: seen.append((y[0] if type(y) is tuple else y).dtype))
        gradients = step(model, autocast=torch.bfloat16)[1]
        return seen, {name: gradient.dtype for name, gradient in gradients.items()}, flat(gradients)

    stock = without_routing_ties(family)
    if family == "mixtral":
        stock.set_experts_implementation("eager")  # the grouped product knows nothing of autocast
    exact = flat(step(deepcopy(stock))[1])
    if weights.startswith("bf16"):
        for module in stock.modules():
            if not type(module).__name__.endswith("Norm"):
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.bfloat16()
    model = deepcopy(stock)
    liger_dist.apply(model, activations="keep")
    found, wanted = types(model), types(stock)
    assert found[:2] == wanted[:2]
    assert error(found[2], exact) <= 2 * error(wanted[2], exact)


@pytest.mark.parametrize("family", ["qwen3", "gemma", "phi3"])
def test_through_the_triton_kernels(family, triton_device):
    stock = build(family, num_hidden_layers=1).to(triton_device)
    model = deepcopy(stock)
    liger_dist.apply(model)
    inputs = batch(model, rows=1, length=5)
    assert_same_step(step(model, inputs), step(stock, inputs))


def test_a_vision_tower_has_its_layer_norms_fused():
    model = build("gemma3")
    report = liger_dist.apply(model)
    names = [name for name, module in model.named_modules() if type(module) is nn.LayerNorm]
    assert names and all(report.fused[name] == "norm" for name in names)
