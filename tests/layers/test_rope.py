"""Which RoPE calls are fused, and which are left alone."""

import functools
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import rotate_half

import liger_dist
from liger_dist.layers.attention.patch import FusedRope
from scripts.sweep.compare import reached
from tests.checks import DEVICE, assert_same_module, assert_same_step, install, recognise, step
from tests.families import batch, build

SCALE = 1.0


def usual(q, k, cos, sin, unsqueeze_dim=1):
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def in_part(q, k, cos, sin):
    width = cos.shape[-1]
    turned = usual(q[..., :width], k[..., :width], cos, sin)
    return tuple(torch.cat((y, x[..., width:]), -1) for x, y in zip((q, k), turned, strict=True))


def in_sections(q, k, cos, sin, mrope_section):
    cos, sin = (torch.cat([p[i % 3] for i, p in enumerate(t.split(mrope_section * 2, -1))], -1) for t in (cos, sin))
    return usual(q, k, cos, sin)


apply_rope = usual


class Attention(nn.Module):
    def forward(self, x, cos, sin, *more):
        q, k = apply_rope(x.transpose(1, 2), x[:, :, :1].transpose(1, 2), cos, sin, *more)
        return SCALE * (q + k)


def inputs(table=(2, 6, 16)):
    return [torch.randn(shape, device=DEVICE) for shape in ((2, 6, 3, 16), table, table)]


@pytest.fixture
def use(monkeypatch):
    return lambda function, name="apply_rope": monkeypatch.setitem(globals(), name, function)


ODD = {
    "a multiplier": lambda q, k, cos, sin: usual(q * 1.001, k, cos, sin),
    "k not turned": lambda q, k, cos, sin: (usual(q, k, cos, sin)[0], k),
    "k turned backwards": lambda q, k, cos, sin: (usual(q, k, cos, sin)[0], usual(q, k, cos, -sin)[1]),
    "a clamp far out": lambda q, k, cos, sin: usual(q.clamp(max=1e30), k, cos, sin),
    "a detached k": lambda q, k, cos, sin: usual(q, k.detach(), cos, sin),
    "the first row's table for all": lambda q, k, cos, sin: usual(q, k, cos[:1], sin[:1]),
    "long inputs scaled": lambda q, k, cos, sin: usual(q * (2 if q.shape[2] > 10**6 else 1), k, cos, sin),
    "positions looked up": lambda q, k, cos, sin, position_ids: usual(q, k, cos[position_ids], sin[position_ids]),
}


@pytest.mark.parametrize("name", ODD)
def test_another_formula_is_left_alone_with_a_reason(name, use):
    use(ODD[name])
    assert recognise(FusedRope, Attention()).startswith("`apply_rope`: it ")


@pytest.mark.parametrize(
    ("function", "table", "more"),
    [
        (usual, (2, 6, 16), ()),
        (usual, (1, 6, 16), (1,)),
        (in_part, (2, 6, 4), ()),
        (in_sections, (3, 2, 6, 16), ([1, 3, 4],)),
    ],
)
def test_a_fused_call_equals_stock(function, table, more, use):
    use(function)
    assert_same_module(install(FusedRope, Attention()), Attention(), *inputs(table), *more)


def test_a_table_that_only_broadcasts_runs_stock():
    assert_same_module(install(FusedRope, Attention()), Attention(), *inputs((2, 1, 16)), fused=False)


def test_an_argument_that_changes_the_formula_runs_stock(use):
    use(lambda q, k, cos, sin, double=False: usual(q * (2 if double else 1), k, cos, sin))
    fused = install(FusedRope, Attention())
    assert_same_module(fused, Attention(), *inputs(), False)
    assert_same_module(fused, Attention(), *inputs(), True, fused=False)


def test_globals_that_are_patched_later_take_effect(use):
    fused = install(FusedRope, Attention())
    assert_same_module(fused, Attention(), *inputs())
    use(3.0, "SCALE")
    assert_same_module(fused, Attention(), *inputs())
    use(lambda x: x.flip(-1), "rotate_half")
    assert_same_module(fused, Attention(), *inputs(), fused=False)


def test_fp32_tables_on_bf16_give_the_type_that_stock_does(use):
    x, cos, sin = inputs()
    fused = install(FusedRope, Attention())
    assert fused(x.bfloat16(), cos, sin).dtype == torch.float32
    use(lambda q, k, cos, sin: tuple(y.to(q.dtype) for y in usual(q, k, cos, sin)))
    with reached() as ran:
        assert fused(x.bfloat16(), cos, sin).dtype == torch.bfloat16
    assert ran == {"rope"}


def test_a_result_that_stock_makes_contiguous_can_be_viewed(use):
    class Viewing(nn.Module):
        def forward(self, x, cos, sin):
            return apply_rope(x.transpose(1, 2), x.transpose(1, 2), cos, sin)[0].view(-1, 6, 16)

    use(in_part)
    assert_same_module(install(FusedRope, Viewing()), Viewing(), *inputs((2, 6, 8)))


def test_a_decorator_still_runs():
    def doubled(forward):
        return functools.wraps(forward)(lambda *args: 2 * forward(*args))

    class Decorated(Attention):
        forward = doubled(doubled(Attention.forward))

    assert_same_module(install(FusedRope, Decorated()), Decorated(), *inputs())


def test_a_decorator_may_hold_an_array():
    def scaled(forward, factors):
        return functools.wraps(forward)(lambda *args: float(factors[0]) * forward(*args))

    class Decorated(Attention):
        forward = scaled(Attention.forward, np.array([2.0, 3.0]))

    assert_same_module(install(FusedRope, Decorated()), Decorated(), *inputs())


def test_the_model_file_and_a_second_model_are_untouched():
    before = dict(vars(modeling_llama))
    model, other = build("llama"), build("llama")
    liger_dist.apply(model)
    step(model)
    with reached() as ran:
        step(other)
    assert not ran
    assert all(vars(modeling_llama)[name] is value for name, value in before.items())


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("cohere", {}),  # interleaved
        ("glm", {}),  # interleaved and partial, with half of each table
        ("deepseek_v3", {}),  # interleaved going in, and halves coming out
        ("llama4_text", {}),  # complex
    ],
)
def test_positions_that_differ_by_row(model_type, overrides):
    stock = build(model_type, **overrides).to(DEVICE)
    model = deepcopy(stock)
    liger_dist.apply(model)
    arguments = batch(model)
    arguments["position_ids"] = torch.arange(12, device=DEVICE) * torch.tensor([[1], [7]], device=DEVICE)
    arguments["attention_mask"] = torch.ones_like(arguments["input_ids"])
    with reached() as ran:
        found = step(model, arguments)
    assert "rope" in ran
    assert_same_step(found, step(stock, arguments))
