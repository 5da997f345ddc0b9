"""Which norms are fused, and which are left alone."""

import random
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import liger_dist
from liger_dist.layers.norm import FusedNorm
from scripts.sweep.shrink import randomise
from tests.checks import DEVICE, assert_same_module, fused_nodes, install, recognise
from tests.compare import assert_close

WIDTH = 24


class Squash(nn.Module):
    """DyT under other names, with its parameters in another order."""

    def __init__(self):
        super().__init__()
        self.shift, self.gain = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.ones(WIDTH))
        self.slope = nn.Parameter(torch.tensor([0.5]))

    def forward(self, x):
        return torch.tanh(x * self.slope) * self.gain + self.shift


NORMS = {
    "llama": lambda: LlamaRMSNorm(WIDTH, 1e-3),
    "gemma": lambda: GemmaRMSNorm(WIDTH),
    "olmo": lambda: OlmoLayerNorm(WIDTH),
    "olmo2": lambda: Olmo2RMSNorm(WIDTH),
    "cohere": lambda: CohereLayerNorm(WIDTH),
    "t5": lambda: T5LayerNorm(WIDTH),
    "torch rms": lambda: nn.RMSNorm(WIDTH),
    "torch rms, no weight": lambda: nn.RMSNorm(WIDTH, 1e-2, elementwise_affine=False),
    "torch layer": lambda: nn.LayerNorm(WIDTH, 1e-12),
    "torch layer, no bias": lambda: nn.LayerNorm(WIDTH, bias=False),
    "torch group": lambda: nn.GroupNorm(4, WIDTH),
    "dyt": Squash,
}


def variant(formula):
    class OddNorm(LlamaRMSNorm):
        def forward(self, x):
            return formula(self, x, super().forward)

    return OddNorm(WIDTH)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def unit(x, eps=1e-6, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def hooked(y):
    y.register_hook(lambda grad: grad.clamp(-1e9, 1e9))
    return y


ODD = {
    "a clamp far out": lambda m, x, rms: rms(x).clamp(-1e30, 1e30),
    "a soft cap": lambda m, x, rms: 50 * torch.tanh(rms(x) / 50),
    "a multiplier": lambda m, x, rms: rms(x) * 1.001,
    "eps outside the root": lambda m, x, rms: m.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6),
    "dropout": lambda m, x, rms: F.dropout(rms(x), 1e-9, m.training),
    "a rare random skip": lambda m, x, rms: x if random.random() < 1e-9 else rms(x),
    "detached statistics": lambda m, x, rms: m.weight * x * torch.rsqrt(x.detach().pow(2).mean(-1, True) + 1e-6),
    "a weight's data": lambda m, x, rms: m.weight.data * unit(x),
    "its own backward, after": lambda m, x, rms: Reverse.apply(rms(x)),
    "its own backward, before": lambda m, x, rms: rms(Reverse.apply(x)),
    "a gradient hook": lambda m, x, rms: hooked(rms(x)),
    "another formula in eval": lambda m, x, rms: rms(x) if m.training else 2 * rms(x),
    "another formula without grad": lambda m, x, rms: rms(x) if torch.is_grad_enabled() else 2 * rms(x),
    "another formula in bf16": lambda m, x, rms: 2 * rms(x) if x.dtype == torch.bfloat16 else rms(x),
    "another formula at rank 4": lambda m, x, rms: 2 * rms(x) if x.dim() == 4 else rms(x),
    "another formula on a GPU": lambda m, x, rms: 2 * rms(x) if x.device.type == "cuda" else rms(x),
    "another formula on long inputs": lambda m, x, rms: 2 * rms(x) if x.shape[-2] > 100_000 else rms(x),
    "another formula on many values": lambda m, x, rms: 2 * rms(x) if x.numel() > 10**9 else rms(x),
    "a cut far out": lambda m, x, rms: rms(x[:100_000]),
    "a branch on a value": lambda m, x, rms: x if x.sum() > 1e30 else rms(x),
    "a fixed dimension": lambda m, x, rms: m.weight * unit(x, dim=2),
    "rounding to fp16": lambda m, x, rms: rms(x).half().to(x.dtype),
    "a record of its input": lambda m, x, rms: setattr(m, "last", x) or rms(x),
    "a tuple": lambda m, x, rms: (rms(x), x),
    "writing to its input": lambda m, x, rms: rms(x.mul_(1.0)),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_fused_norm_equals_stock(name):
    stock = NORMS[name]().to(DEVICE)
    randomise(stock)
    fused = install(FusedNorm, deepcopy(stock))
    for shape, scale in (((3, WIDTH, WIDTH), 1e-3), ((2, WIDTH, 3, WIDTH), 1.0), ((5, WIDTH), 3.0)):
        assert_same_module(fused, stock, scale * torch.randn(shape, device=DEVICE))


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_has_the_type_of_stock(name, autocast):
    for weights, inputs in ((torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.bfloat16,) * 2):
        stock = NORMS[name]().to(DEVICE, weights)
        fused = install(FusedNorm, deepcopy(stock))
        x = torch.randn(2, WIDTH, WIDTH, device=DEVICE, dtype=inputs)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            try:
                wanted = stock(x)
            except RuntimeError:  # PyTorch's own norms refuse some mixtures
                continue
            found = fused(x)
        assert found.dtype == wanted.dtype
        assert_close(found, wanted, 8e-3)


def test_norms_of_any_width_and_eps_are_recognised():
    draw = random.Random(0)
    for _ in range(12):
        groups, eps = draw.choice((1, 4, 32)), 10.0 ** draw.randint(-12, -2)
        width = groups * draw.choice((4, 5, 16, 100, 512))
        for module in (nn.GroupNorm(groups, width, eps), nn.LayerNorm(width, eps), LlamaRMSNorm(width, eps)):
            patch = recognise(FusedNorm, module)
            assert not isinstance(patch, str), module
            assert patch.formula.eps == eps


def test_the_order_of_casts_is_recognised():
    casts = {name: recognise(FusedNorm, NORMS[name]()).formula.cast for name in ("llama", "gemma", "olmo2")}
    assert casts == {"llama": "before", "gemma": "after", "olmo2": "after"}


@pytest.mark.parametrize("name", ODD)
def test_another_formula_is_left_alone_with_a_reason(name):
    assert recognise(FusedNorm, variant(lambda m, x, rms: rms(x))).part == "norm"
    assert isinstance(recognise(FusedNorm, variant(ODD[name])), str)


def test_other_modules_are_no_norms():
    for module in (nn.Linear(4, 4), nn.Tanh(), nn.Dropout(), nn.Embedding(4, 4), nn.Sequential(nn.LayerNorm(4))):
        assert recognise(FusedNorm, module) is None


def test_weights_for_several_dimensions_are_left_alone():
    assert "each feature" in recognise(FusedNorm, nn.LayerNorm((3, WIDTH)))
    assert "each feature" in recognise(FusedNorm, CohereLayerNorm((3, WIDTH)))


def test_a_norm_that_is_right_at_one_width_runs_stock_at_others():
    class CountingNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.normalized_shape = (WIDTH,)

        def forward(self, x):
            return x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) / WIDTH + 1e-6)

    fused = install(FusedNorm, CountingNorm())
    assert_same_module(fused, CountingNorm(), torch.randn(3, WIDTH))
    assert_same_module(fused, CountingNorm(), torch.randn(3, 2 * WIDTH), fused=False)


def test_a_verdict_is_not_shared_across_settings_configs_or_patched_globals(monkeypatch):
    def made(gain):
        module = deepcopy(template)
        module.config = SimpleNamespace(gain=gain)
        return module

    template = variant(lambda m, x, rms: m.weight * unit(x, m.variance_epsilon) * m.config.gain)
    assert recognise(FusedNorm, made(1.0)).formula.eps == 1e-6
    assert isinstance(recognise(FusedNorm, made(2.0)), str)
    template.variance_epsilon = 0.5
    assert recognise(FusedNorm, made(1.0)).formula.eps == 0.5
    monkeypatch.setitem(globals(), "unit", lambda x, eps: x)
    assert isinstance(recognise(FusedNorm, made(1.0)), str)


def test_a_setting_that_changes_later_takes_effect():
    stock = LlamaRMSNorm(WIDTH)
    fused = install(FusedNorm, deepcopy(stock))
    fused.variance_epsilon = stock.variance_epsilon = 0.5
    assert_same_module(fused, stock, torch.randn(3, WIDTH), fused=False)


def test_a_class_that_is_patched_later_takes_effect(monkeypatch):
    fused = install(FusedNorm, LlamaRMSNorm(WIDTH))
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: 2 * x)
    assert fused(torch.ones(2, WIDTH)).eq(2).all()


def test_a_weight_that_is_replaced_later_is_used():
    fused = install(FusedNorm, LlamaRMSNorm(WIDTH))
    fused.weight = nn.Parameter(torch.full((WIDTH,), 3.0))
    assert_close(fused(torch.ones(2, WIDTH)), torch.full((2, WIDTH), 3.0))


def test_a_forward_that_is_already_replaced_is_left_alone():
    module = LlamaRMSNorm(WIDTH)
    module.forward = lambda x: x
    assert "replaced its forward" in liger_dist.apply(module, loss=False).skipped[""]


def test_calls_that_were_not_probed_run_stock():
    stock = LlamaRMSNorm(WIDTH)
    fused = install(FusedNorm, deepcopy(stock))
    for x in (torch.randn(WIDTH), torch.randn(0, WIDTH), torch.randn(3, 1), torch.randn(3, WIDTH).double()):
        assert torch.equal(fused(x), stock(x))
    x = torch.randn(3, WIDTH)
    assert torch.equal(fused(hidden_states=x), stock(x))
    assert torch.equal(torch.vmap(fused)(x[None]), stock(x[None]))
    assert fused_nodes(fused(x))
    liger_dist.remove(fused)
    assert not fused_nodes(fused(x))


@pytest.mark.parametrize(
    "surrounding",
    [torch.inference_mode, torch.no_grad, lambda: torch.device("meta"), lambda: torch.autocast("cpu")],
)
def test_probing_works_anywhere_and_draws_no_random_numbers(surrounding):
    module = variant(lambda m, x, rms: rms(x)).to("meta", torch.bfloat16)  # a new class, so no verdict is at hand
    state = torch.get_rng_state()
    with surrounding():
        assert recognise(FusedNorm, module).formula.cast == "before"
    assert torch.equal(torch.get_rng_state(), state)
