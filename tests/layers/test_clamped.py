"""Gated MLPs that clamp, as DeepSeek-V4's and MiniMax-M3's do."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import liger_dist
from liger_dist.report import fused_layers
from tests.support import assert_same_step, padded, tiny, with_lora


class Clamped(nn.Module):
    limit, alpha = 0.5, 1.702

    def __init__(self, form):
        super().__init__()
        self.form = form
        if form == "joint":
            self.both = nn.Linear(32, 96)
        else:
            self.up, self.gate = nn.Linear(32, 48), nn.Linear(32, 48)
        self.down = nn.Linear(48, 32)

    def forward(self, x):
        if self.form == "joint":
            gate, up = self.both(x).chunk(2, -1)
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
            return self.down((up + 1.0) * gate * torch.sigmoid(gate * self.alpha))
        up = self.up(x).clamp(-self.limit * (2 if self.form == "two limits" else 1), self.limit)
        return self.down(F.silu(self.gate(x).clamp(max=self.limit)) * up)


def models(form, lora=False):
    for model in (tiny(), tiny()):
        torch.manual_seed(0)
        for layer in model.model.layers:
            layer.mlp = Clamped(form)
        yield with_lora(model) if lora else model


@pytest.mark.parametrize(("level", "lora"), [("keep", False), ("lean", True), ("mlp", False), ("layer", True)])
@pytest.mark.parametrize("form", ["joint", "apart"])
def test_it_is_fused_and_equals_stock(form, level, lora, device):
    stock, fused = (model.to(device) for model in models(form, lora))
    report = liger_dist.apply(fused, activations=level, mlp_tile_tokens=8)
    assert_same_step(stock, fused, 2e-5, **padded([11, 3], side="left", device=device))
    assert fused_layers(report) == (2, 2)


def test_another_clamp_is_left_alone_and_a_new_limit_takes_effect():
    for form, whole in (("two limits", 0), ("apart", 2)):
        stock, fused = models(form)
        report = liger_dist.apply(fused)
        assert_same_step(stock, fused, 2e-5, **padded([11, 3]))
        assert fused_layers(report) == (whole, 2)
    for model in (stock, fused):
        model.model.layers[0].mlp.limit = 0.2
    assert_same_step(stock, fused, 2e-5, **padded([11, 3]))
