"""An MLP's children that run their own code get tiles, or rows without padding, only if they treat each token alone."""

import pytest
import torch
from torch import nn

import liger_dist
from tests.support import assert_same_step, batch, noted, padded, shapes_in, tiny, with_lora


class ScaledByToken(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.detach().abs().amax(-1, keepdim=True))


class ScaledByTensor(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.detach().abs().max())


class Observed(nn.Linear):
    """As an observer of QAT, whose range moves with each call."""

    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x)


def _steer(_, __, output):
    return output + (torch.arange(output.shape[-2]) == 2)[:, None]


def _replace_forward(linear):
    linear.forward = lambda x: nn.Linear.forward(linear, x / x.std())


CHANGES = {
    "by token": (lambda it: setattr(it, "__class__", ScaledByToken), True),
    "by tensor": (lambda it: setattr(it, "__class__", ScaledByTensor), False),
    "observed": (lambda it: setattr(it, "__class__", Observed), False),
    "hook": (lambda it: it.register_forward_hook(_steer), False),
    "forward": (_replace_forward, False),
}


@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("late", [False, True])
def test_a_child_that_sees_all_tokens_together_gets_them_so(how, lora, late):
    (change, alone), (stock, fused) = CHANGES[how], (with_lora(tiny()) if lora else tiny() for _ in range(2))
    options = {"activations": "mlp", "mlp_tile_tokens": 8}
    report = liger_dist.apply(fused, options) if late else None
    for model in (stock, fused):
        for layer in model.get_decoder().layers:
            change(layer.mlp.up_proj.base_layer if lora else layer.mlp.up_proj)
    report = report or liger_dist.apply(fused, options)
    assert_same_step(stock, fused, **batch())
    assert max(shapes_in(fused, **batch()).rows) == (8 if alone else 22)
    assert bool(noted(report, "not in tiles")) != alone
    assert_same_step(stock, fused, **padded([11, 3]))
    assert bool(noted(report, '"unpad" has no effect')) != alone


@pytest.mark.parametrize(
    ("tokens", "options", "rows"),
    [
        (12288, {}, {12288}),
        (12320, {}, {8192, 4128}),
        (12288, {"mlp_tile_tokens": 8192}, {8192, 4096}),
        (12288, {"activations": "layer"}, {8192, 4096}),
    ],
)
def test_under_checkpointing_the_default_tile_stretches_by_half_and_no_other(tokens, options, rows):
    model = tiny(num_hidden_layers=1)
    model.gradient_checkpointing_enable()
    liger_dist.apply(model, options)
    assert shapes_in(model, **batch(tokens // 32, 32)).rows == rows
