"""Which gated MLPs and experts are fused, and which are left alone."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

import liger_dist
from liger_dist.layers.gate import FusedGate
from liger_dist.layers.mlp import FusedMlp
from tests.checks import DEVICE, assert_same_module, install, recognise
from tests.families import build


class Mlp(nn.Module):
    def __init__(self, formula, activation="silu", joint=False, dropout=0.0):
        super().__init__()
        self.c = nn.Linear(24, 16)
        self.a = nn.Linear(16, 48 if joint else 24)
        self.b = None if joint else nn.Linear(16, 24)
        self.act, self.drop = ACT2FN[activation], nn.Dropout(dropout)
        self.formula = formula

    def forward(self, x):
        return self.formula(self, x)


def plain(m, x):
    return m.c(m.drop(m.act(m.a(x)) * m.b(x)))


def halves(m, x, gate=0):
    parts = m.a(x).split(24, -1)
    return m.c(m.act(parts[gate]) * parts[1 - gate])


GATED = {
    "plain": (lambda: Mlp(plain), ("a", "b", "silu", True)),
    "tanh gelu": (lambda: Mlp(plain, "gelu_pytorch_tanh"), ("a", "b", "gelu_tanh", True)),
    "tanh gelu, spelt out": (lambda: Mlp(plain, "gelu_new"), ("a", "b", "gelu_tanh", True)),
    "exact gelu": (lambda: Mlp(plain, "gelu"), ("a", "b", "gelu", True)),
    "up first": (lambda: Mlp(lambda m, x: m.c(m.a(x) * F.silu(m.b(x)))), ("b", "a", "silu", False)),
    "joint": (lambda: Mlp(halves, joint=True), ("a", None, "silu", True)),
    "joint, gate last": (lambda: Mlp(lambda m, x: halves(m, x, 1), joint=True), ("a", None, "silu", False)),
}
ODD = {
    "relu": lambda: Mlp(plain, "relu"),
    "quick gelu": lambda: Mlp(plain, "quick_gelu"),
    "clipped gelu": lambda: Mlp(plain, "gelu_10"),
    "an activation with weights": lambda: Mlp(plain, "prelu"),
    "dropout, though in eval mode now": lambda: Mlp(plain, dropout=1e-9).eval(),
    "a clamp far out": lambda: Mlp(lambda m, x: m.c(m.act(m.a(x).clamp(max=1e30)) * m.b(x))),
    "a soft cap far out": lambda: Mlp(lambda m, x: m.c(m.act(m.a(x)) * 1e5 * torch.tanh(m.b(x) / 1e5))),
    "a multiplier going in": lambda: Mlp(lambda m, x: plain(m, x * 1.001)),
    "a multiplier coming out": lambda: Mlp(lambda m, x: plain(m, x) * 1.001),
    "a residual": lambda: Mlp(lambda m, x: plain(m, x) + x),
    "a cast coming out": lambda: Mlp(lambda m, x: plain(m, x).to(x.dtype)),
    "a detached gate": lambda: Mlp(lambda m, x: m.c(m.act(m.a(x)).detach() * m.b(x))),
    "a projection used twice": lambda: Mlp(lambda m, x: m.c(m.act(m.a(x)) * m.a(x))),
    "a weight read directly": lambda: Mlp(lambda m, x: m.c(m.act(F.linear(x, m.a.weight)) * m.b(x))),
    "interleaved halves": lambda: Mlp(lambda m, x: m.c(m.act((y := m.a(x))[..., ::2]) * y[..., 1::2]), joint=True),
    "halves of dimension 2": lambda: Mlp(lambda m, x: m.c(m.act((y := m.a(x).chunk(2, 2))[0]) * y[1]), joint=True),
    "another formula in eval": lambda: Mlp(lambda m, x: plain(m, x) * (1 if m.training else 2)),
    "another formula on long inputs": lambda: Mlp(lambda m, x: plain(m, x) * (1 if x.size(0) < 10**6 else 2)),
}


@pytest.mark.parametrize("name", GATED)
def test_a_fused_mlp_equals_stock(name):
    make, expected = GATED[name]
    stock = make().to(DEVICE)
    fused = install(FusedMlp, deepcopy(stock))
    form = fused.forward.__self__.form
    gate, up, *_ = *form.in_proj[:: 1 if form.gate_first else -1], None
    assert (gate, up, form.activation, form.gate_first, form.down) == (*expected, "c")
    for shape in ((5, 16), (2, 3, 16)):
        assert_same_module(fused, stock, 3 * torch.randn(shape, device=DEVICE))


@pytest.mark.parametrize("name", ODD)
def test_another_formula_is_left_alone_with_a_reason(name):
    assert isinstance(recognise(FusedMlp, ODD[name]()), str)


def test_an_mlp_with_no_gate_is_not_reported():
    assert recognise(FusedMlp, nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))) is None


def test_a_hook_on_the_activation_is_never_bypassed():
    stock = Mlp(plain)
    fused = install(FusedMlp, deepcopy(stock))
    for module in (stock, fused):
        module.act.register_forward_hook(lambda _, __, y: 2 * y)
    assert "hook" in liger_dist.apply(stock, loss=False).skipped[""]
    assert_same_module(fused, stock, torch.randn(3, 16), fused=False)


def test_a_hook_on_a_projection_runs():
    stock = Mlp(plain)
    stock.a.register_forward_hook(lambda _, __, y: 2 * y)
    stock.c.register_forward_pre_hook(lambda _, args: args[0] + 1)
    assert_same_module(install(FusedMlp, deepcopy(stock)), stock, torch.randn(3, 16))


@pytest.mark.parametrize("change", [lambda m: setattr(m, "act", nn.ReLU()), lambda m: setattr(m.drop, "p", 0.5)])
def test_a_child_that_changes_later_takes_effect(change):
    stock = Mlp(plain)
    fused = install(FusedMlp, deepcopy(stock))
    change(stock), change(fused)
    assert_same_module(fused, stock, torch.randn(3, 16), fused=False)


def routed(tokens=6):
    chosen = torch.rand(tokens, 4).topk(2)
    return [tensor.to(DEVICE) for tensor in (torch.randn(tokens, 64), chosen.indices, chosen.values)]


def mixtral_experts(**overrides):
    return build("mixtral", num_hidden_layers=1, **overrides).model.layers[0].mlp.experts.to(DEVICE)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_fused_experts_equal_stock(implementation, activation):
    stock = mixtral_experts(hidden_act=activation)
    fused = install(FusedGate, deepcopy(stock))
    fused.config._experts_implementation = stock.config._experts_implementation = implementation
    assert_same_module(fused, stock, *routed())


def test_experts_with_another_gate_are_left_alone():
    assert "relu" in recognise(FusedGate, mixtral_experts(hidden_act="relu"))
    assert "clamp" in recognise(FusedGate, build("gpt_oss").model.layers[0].mlp.experts)


def test_experts_leave_nothing_behind_after_an_exception():
    fused = install(FusedGate, mixtral_experts())
    fused.config._experts_implementation = "eager"
    before = set(vars(fused))
    x, *routing = routed()
    with pytest.raises(RuntimeError):
        fused(x[:, :5], *routing)
    assert set(vars(fused)) == before


def test_experts_that_do_more_with_the_activation_keep_it():
    class ShiftedExperts(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.SiLU()

        def forward(self, x):
            return self.act(x) * x + self.act(x)

    assert recognise(FusedGate, ShiftedExperts()) is None
