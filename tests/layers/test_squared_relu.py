"""Ungated MLPs with a squared ReLU, from the op to `apply`."""

import pytest
import torch

import liger_dist
from liger_dist.layers.mlp import FusedMlp
from liger_dist.ops._ungated import relu_squared
from liger_dist.patches.patch import patches_in
from liger_dist.report import fused_layers
from scripts.sweep.compare import reached
from tests import checks
from tests.families import build
from tests.ops.layers import DTYPES, LAYOUTS, check, randn
from tests.support import assert_same_step, batch, pair, with_lora


@DTYPES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_op_equals_float64(device, dtype, layout):
    check(relu_squared, lambda x: x.relu().square(), randn((2, 3, 37), device, dtype, layout), grad_layout=layout)


def test_nan_passes_and_minus_infinity_gives_zero(device):
    found = relu_squared(torch.tensor([torch.nan, -torch.inf, 3], device=device))
    assert found[0].isnan() and found[1:].tolist() == [0, 9]


@pytest.mark.parametrize("level", ["keep", "lean", "mlp"])
@pytest.mark.parametrize("kind", ["arcee", "nemotron"])
def test_apply_fuses_it(device, kind, level):
    options = {"activations": level} | ({"mlp_tile_tokens": 8} if level == "mlp" else {})
    stock, fused, report = pair(kind, options, device, mlp_bias=kind == "arcee", num_hidden_layers=1)
    assert report.fused["model.layers.0.mlp"] == "mlp"
    with reached() as ran:
        assert_same_step(stock, fused, **batch(device=device))
    assert "mlp" in ran


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "silu", "quick_gelu"])
def test_so_it_does_with_another_activation(device, activation, level):
    stock, fused, report = pair("arcee", {"activations": level, "mlp_tile_tokens": 8}, device, hidden_act=activation)
    assert_same_step(stock, fused, **batch(device=device))
    assert fused_layers(report) == (2, 2)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("level", ["lean", "mlp"])
def test_experts_with_no_gate(device, level, lora):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.up_proj", "experts.down_proj"]}
    stock, fused = (build("nemotron_h").to(device) for _ in range(2))
    stock, fused = (with_lora(it, **targets) if lora else it for it in (stock, fused))
    liger_dist.apply(fused, activations=level, strict=True)
    checks.assert_same_step(checks.step(fused), checks.step(stock))
    assert "_Experts" in checks.fused_nodes(fused(**batch(device=device)).loss)


def test_with_adapters():
    stock, fused, _ = pair("arcee", {"activations": "lean"})
    assert_same_step(with_lora(stock), with_lora(fused), **batch())


@pytest.mark.parametrize("activation", ["relu", "mish"])
def test_other_ungated_mlps_are_left_alone_even_under_strict(activation):
    _, fused, report = pair("arcee", {"strict": True}, hidden_act=activation)
    assert not list(patches_in(fused, FusedMlp)) and not report.skipped
