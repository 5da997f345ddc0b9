"""Experts that each get a copy of every token, as Llama 4's do."""

import pytest
import torch

import liger_dist
from liger_dist.config import LEVELS
from tests.compare import assert_close
from tests.support import assert_same_step, batch, noted, padded, pair, tiny, with_lora

LLAMA4 = {"num_local_experts": 4, "intermediate_size": 24, "intermediate_size_mlp": 48, "head_dim": 8}
PLACE = "model.layers.0.feed_forward.experts"


@pytest.mark.parametrize("level", [*LEVELS, "fit", "checkpointing"])
@pytest.mark.parametrize("choices", [1, 3])
def test_gradients_are_stocks(choices, level, device):
    options = {} if level == "checkpointing" else {"activations": level}
    stock, fused, report = pair("llama4_text", options, device, **LLAMA4, num_experts_per_tok=choices)
    fused.gradient_checkpointing_enable() if level == "checkpointing" else None
    assert_same_step(stock, fused, 2e-5, **padded([11, 4], device=device))
    assert report.fused[PLACE] == "experts" and not noted(report, '"experts" has no effect')


@pytest.mark.parametrize("level", ["lean", "layer"])
def test_lora_on_their_weights(level):
    adapted = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    stock, fused = (with_lora(tiny("llama4_text", **LLAMA4), **adapted) for _ in range(2))
    report = liger_dist.apply(fused, activations=level)
    assert_same_step(stock, fused, 2e-5, **padded([11, 4]))
    assert "experts" in report.fused.values() and not noted(report, '"experts" has no effect')


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_rows_of_zeros_have_stocks_value_and_gradient(share, device):
    stock, fused, _ = pair("llama4_text", None, device, **LLAMA4)
    exact = stock.get_submodule(PLACE).double()
    torch.manual_seed(0)
    x, cotangent = (torch.randn(28, 32) * (torch.rand(28, 1) < share)).to(device), torch.randn(28, 32).to(device)

    def results(experts, dtype):
        out = experts(given := x.to(dtype, copy=True).requires_grad_())
        return out, *torch.autograd.grad(out, (given, *experts.parameters()), cotangent.to(dtype))

    runs = results(fused.get_submodule(PLACE), torch.float32), results(exact, torch.float64)
    for ours, right in zip(*runs, strict=True):
        assert_close(ours, right)


@pytest.mark.parametrize("change", [lambda out: out + 1e-3, lambda out: out.clamp(max=9000)])
def test_experts_that_do_more_run_their_own_code(change):
    stock, fused = tiny("llama4_text", **LLAMA4), tiny("llama4_text", **LLAMA4)
    base = type(stock.get_submodule(PLACE))
    other = type("OtherExperts", (base,), {"forward": lambda self, x: change(base.forward(self, x))})
    stock.get_submodule(PLACE).__class__ = fused.get_submodule(PLACE).__class__ = other
    report = liger_dist.apply(fused)
    assert_same_step(stock, fused, 2e-5, **batch())
    assert report.fused.get(PLACE) != "experts" and noted(report, '"experts" has no effect')
