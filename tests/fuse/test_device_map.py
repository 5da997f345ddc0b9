"""A `device_map` puts Accelerate's hook on every module with weights. That must cost nothing of the fast path."""

import pytest
import torch
from accelerate import cpu_offload

import liger_dist
from liger_dist.report import fused_layers
from tests import checks, families
from tests.device_maps import CPUS, DEVICES, dispatched, split
from tests.support import assert_same_step, batch, drops_padding, noted, packed, padded, tiny, with_lora
from tests.tokens.test_images import padded_batch

KINDS = ("llama", "gemma2", "qwen3", "mixtral", "qwen3_5_text", "gemma4_text")
BATCHES = (padded([11, 6, 8]), padded([11, 6, 8], side="left"), packed([4, 7]), batch())


def reports_of(models, inputs, **options):
    """Of the first two models, which are fused. They must agree to the bit, and give what the third does as stock."""
    *fused, stock = models
    reports = [liger_dist.apply(model, **options) for model in fused]
    for each in inputs:
        each = {name: it for name, it in each.items() if name != "use_cache"}
        alone, spread = (checks.step(model, each) for model in fused)
        checks.assert_same_step(spread, checks.step(stock, each))
        torch.testing.assert_close(spread, alone, rtol=0, atol=0)
    return reports


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_report_is_that_of_a_model_on_one_device(kind, lora):
    models = [tiny(kind), split(tiny(kind)), split(tiny(kind))]
    models = [with_lora(model) if lora else model for model in models]
    unmixed = BATCHES[:2] if kind == "qwen3_5_text" else BATCHES  # stock lets packed documents mix
    alone, spread = reports_of(models, unmixed)
    assert str(spread) == str(alone) and drops_padding(models[1], BATCHES[0])


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", "llava"])
def test_the_same_with_images(kind):
    models = [families.build(kind), split(families.build(kind)), split(families.build(kind))]
    alone, spread = reports_of(models, [padded_batch(models[0], "right")])
    assert str(spread) == str(alone) and not noted(spread, "has no effect")


@pytest.mark.parametrize("devices", DEVICES)
@pytest.mark.parametrize(
    "options", [{}, {"activations": "layer"}, {"activations": "fit"}, {"attention": False}], ids=str
)
@pytest.mark.parametrize("first", ["apply", "dispatch"])
def test_each_level_gives_stocks_gradients(first, options, devices):
    stock, fused = split(tiny(), devices=devices), tiny()
    if first == "dispatch":
        split(fused, devices=devices)
    report = liger_dist.apply(fused, options)
    if first == "apply":
        split(fused, devices=devices)
    for inputs in BATCHES:
        assert_same_step(stock, fused, **inputs | {"use_cache": False})
        assert fused_layers(report) == (2, 2)


def test_a_map_that_names_the_trunk_whole():
    places = dict(zip(("model", "lm_head"), CPUS, strict=True))
    models = [tiny(), dispatched(tiny(), places), dispatched(tiny(), places)]
    alone, spread = reports_of(models, BATCHES)
    assert str(spread) == str(alone) and drops_padding(models[1], BATCHES[0])


def test_a_hook_that_turns_gradients_off_is_not_bypassed():
    stock, fused = split(tiny()), split(tiny())
    for model in (stock, fused):
        model.model.layers[0].mlp.up_proj._hf_hook.no_grad = True
    report = liger_dist.apply(fused)
    assert_same_step(stock, fused, **batch())
    assert fused.model.layers[0].mlp.up_proj.weight.grad is None and fused_layers(report) == (1, 2)


def test_offloaded_weights_are_left_to_their_hooks():
    stock, fused = with_lora(tiny()), with_lora(tiny())
    for model in (stock, fused):
        cpu_offload(model.base_model.model.model.layers[0].mlp.up_proj.base_layer, torch.device("cpu"))
    report = liger_dist.apply(fused)
    assert_same_step(stock, fused, **BATCHES[0])
    assert fused_layers(report) == (1, 2) and noted(report, "Accelerate offloads a Linear")
