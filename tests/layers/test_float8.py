"""With `"fp8"` a model has the gradients of stock with Linears that round their operands, and no others."""

from functools import partial

import pytest
import torch
from torch import nn

import liger_dist
from liger_dist.config import Config
from liger_dist.layers.linear import float8
from liger_dist.layers.linear.modules import projection_of
from liger_dist.layers.linear.projection import Dense
from liger_dist.layers.weights import Planning
from tests.compare import assert_close
from tests.engines.support import launch
from tests.layers.test_four_bit import quantised
from tests.ops.test_float8 import rounded
from tests.support import assert_same_step, batch, noted, padded, step, tiny, with_lora

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 96}


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (rounded(x) @ rounded(weight).T).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return (rounded(grad) @ rounded(weight.T).T).to(x.dtype), (rounded(grad.T) @ rounded(x.T).T).to(x.dtype)


def rounded_linear(linear, x):
    out = Rounded.apply(x.flatten(0, -2), linear.weight).unflatten(0, x.shape[:-1])
    return out if linear.bias is None else out + linear.bias


def rounding(model):
    """Phi-3 has one Linear for q, k and v and one for the gate and up, and so the scales of a joint projection."""
    for name, module in model.named_modules():
        if type(module) is nn.Linear and "layers" in name and "lora" not in name:
            module.forward = partial(rounded_linear, module)
    return model


def errors(found, right):
    return [((found[name] - it).norm() / it.norm()).item() for name, it in right.items()]


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer"])
@pytest.mark.parametrize("lora", [False, True])
def test_gradients_are_those_of_linears_that_round(lora, level):
    stock, fused = (with_lora(tiny("phi3", **SIZES)) if lora else tiny("phi3", **SIZES) for _ in range(2))
    report = liger_dist.apply(fused, fp8=True, activations=level, strict=True)
    assert_same_step(rounding(stock), fused, 1e-4, **batch())
    assert noted(report, "close to stock's and not the same") and not noted(report, "GEMMs stay")


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "cohere", "gemma4_text", "qwen3_5_text"])
@pytest.mark.parametrize("setup", ["all weights", "LoRA", "LoRA, checkpointing"])
def test_any_model_is_about_as_close_to_stock_as_with_linears_that_round(kind, setup):
    stock, fused = (with_lora(tiny(kind, **SIZES)) if "LoRA" in setup else tiny(kind, **SIZES) for _ in range(2))
    if "checkpointing" in setup:
        fused.gradient_checkpointing_enable()
    liger_dist.apply(fused, fp8=True)
    found, right = (step(it, **padded([11, 4, 7]))[1] for it in (fused, stock))
    usual = torch.tensor(errors(step(rounding(stock), **padded([11, 4, 7]))[1], right)).median()
    assert 0.01 < torch.tensor(errors(found, right)).median() < 1.25 * usual
    assert usual < 0.5  # a wrong term gives 1


@pytest.mark.parametrize("kind", ["llama", "cohere"])
def test_a_call_without_gradients_rounds_as_a_training_call_does(kind):
    model = tiny(kind, **SIZES)
    liger_dist.apply(model, fp8=True)
    trained = model(**batch()).loss
    with torch.no_grad():
        assert_close(model(**batch()).loss, trained, 1e-6)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@float8.at_any_size()
def test_the_kernels_give_what_the_pytorch_path_gives(kind, triton_device, monkeypatch):
    found, dtype = [], torch.bfloat16 if triton_device == "cuda" else torch.float32
    for on_kernels in (True, False):
        monkeypatch.setattr("liger_dist.ops._float8.on_triton", lambda x, on=on_kernels: on)
        model = tiny(kind, num_hidden_layers=1, **SIZES).to(triton_device, dtype)
        liger_dist.apply(model, fp8=True)
        found.append(step(model, **padded([11, 4], device=triton_device))[1])
    assert max(errors(*found)) == 0


def test_what_only_a_weights_gradient_needs_is_kept_in_fp8():
    kept = []
    for fp8 in (False, True):
        model, sizes = tiny(**SIZES), []
        liger_dist.apply(model, fp8=fp8, activations="keep")
        with torch.autograd.graph.saved_tensors_hooks(lambda it, to=sizes: to.append(it.nbytes) or it, lambda it: it):
            model(**batch(2, 16))
        kept.append(sum(sizes))
    # Two norms' results and the gated product, in each layer: one byte for four, and a scale for each feature.
    assert kept[0] - kept[1] == model.config.num_hidden_layers * (64 + 64 + 96) * (3 * 32 - 4)


def test_on_four_bit_weights():
    stock, fused = (with_lora(quantised(device="cpu")) for _ in range(2))
    report = liger_dist.apply(fused, fp8=True, strict=True)
    found, right = (step(it, **padded([11, 4, 7]))[1] for it in (fused, stock))
    assert 0.01 < torch.tensor(errors(found, right)).median() < 0.3 and not noted(report, "GEMMs stay")


@pytest.mark.skipif(torch.cuda.is_available(), reason="its model is in fp32, which only a CPU rounds")
def test_under_each_engine(tmp_path):
    engines = "ddp", "fsdp1", "fsdp1 with its own weights", "fsdp2", "zero2", "zero3"  # which replaces `F.linear`
    output = launch("tests.layers.float8_ranks", tmp_path, *engines, ranks=2)
    assert all(output.count(f"{name} holds") == 2 for name in engines)


def test_what_would_not_gain_or_cannot_be_done_stays_exact_and_is_noted(monkeypatch):
    def check(words, **sizes):
        stock, fused = tiny(**sizes), tiny(**sizes)
        report = liger_dist.apply(fused, fp8=True)
        assert_same_step(stock, fused, **batch())
        assert noted(report, words)
        return fused

    check("no multiple of 16", hidden_size=24, intermediate_size=40)
    with monkeypatch.context() as inner:
        inner.setattr(
            float8.Float8,
            "__init__",
            lambda self, base, fusion, *_, own=float8.Float8.__init__: own(self, base, fusion, 99, True),
        )
        check("from 99 tokens on", **SIZES)
    monkeypatch.setattr(float8, "has_float8", lambda device: False)
    model = check('"fp8" has no effect', **SIZES)
    liger_dist.apply(model, fp8=True, strict=True)
    with pytest.raises(ValueError, match="sm89"):
        step(model, **batch())


@pytest.mark.parametrize(
    ("inputs", "outputs", "least_rows", "with_weight_grads"),
    [(4096, 14336, 2004, True), (2048, 2048, 4007, False), (576, 1536, None, None)],
)
def test_on_a_card_only_the_gemms_that_gain_are_in_fp8(inputs, outputs, least_rows, with_weight_grads):
    linear = nn.Linear(inputs, outputs, device="meta")
    found = projection_of([linear], Planning(Config(fp8=True), torch.bfloat16))
    assert (
        (found.casts_from, found._with_weight_grads) == (least_rows, with_weight_grads)
        if least_rows
        else type(found) is Dense
    )
