"""Fused LoRA has PEFT's gradients, in each form that people set up."""

import copy
from functools import partial

import peft
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import liger_dist
from liger_dist.config import LEVELS
from liger_dist.report import fused_layers
from scripts.sweep.compare import as_one_of_two_ranks, difference
from scripts.sweep.meter import Meter
from scripts.sweep.shrink import step as ordered_step
from tests.compare import assert_close, error
from tests.families import build
from tests.support import Shapes, assert_same_step, batch, noted, padded, step, tiny, with_lora

FORMS = {
    "all": {},
    "some": {"target_modules": ["q_proj", "v_proj", "up_proj"]},
    "down": {"target_modules": ["down_proj"], "layers_to_transform": [1]},
    "patterns": {"rank_pattern": {"k_proj": 3, "gate_proj": 8}, "alpha_pattern": {"v_proj": 1}, "use_rslora": True},
    "biases": {"bias": "all"},
}


def lora_pair(kind="llama", options=None, device="cpu", settings=None, **lora):
    stock, fused = (with_lora(tiny(kind, **settings or {}), **lora).to(device) for _ in range(2))
    return stock, fused, liger_dist.apply(fused, {"mlp_tile_tokens": 8} | (options or {}))


@pytest.mark.parametrize("level", LEVELS[:4])
@pytest.mark.parametrize("form", FORMS)
def test_gradients_are_pefts(form, level):
    settings = {"attention_bias": form == "biases", "mlp_bias": form == "biases"}
    stock, fused, report = lora_pair("llama", {"activations": level}, settings=settings, **FORMS[form])
    assert_same_step(stock, fused, **padded([11, 4]))
    assert fused_layers(report) == (2, 2) and not noted(report, "unpad")


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "phi3", "gemma2"])
def test_on_the_kernels(kind, device):
    stock, fused, report = lora_pair(kind, device=device)
    assert_same_step(stock, fused, **batch(device=device))
    assert fused_layers(report) == (2, 2)


@pytest.mark.parametrize("level", ["lean", "mlp"])
@pytest.mark.parametrize("kind", ["qwen2", "phi3"])
def test_they_arrive_in_pefts_order(kind, level):
    model = with_lora(build(kind), bias="all")
    wanted = ordered_step(model)
    liger_dist.apply(model, activations=level)
    with as_one_of_two_ranks():
        assert difference(ordered_step(model), wanted) is None


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_on_a_bf16_base_are_as_close_to_fp32_as_peft(autocast, device):
    exact = with_lora(tiny().bfloat16().float(), r=8).to(device)
    stock, fused = (with_lora(tiny().bfloat16(), r=8).to(device) for _ in range(2))
    for model in (stock, fused):
        model.load_state_dict(exact.state_dict())
    report, inputs = liger_dist.apply(fused), batch(2, 24, device=device)
    grads = [step(exact, **inputs)[1]]
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        grads += [step(model, **inputs)[1] for model in (stock, fused)]
    assert {grad.dtype for grad in grads[2].values()} == {torch.float32} and fused_layers(report) == (2, 2)
    right, theirs, ours = (torch.cat([grad.flatten() for grad in each.values()]) for each in grads)
    assert error(ours, right) <= 1.25 * error(theirs, right)


def test_adapters_are_disabled_switched_combined_and_merged_between_calls():
    stock, fused, report = lora_pair(options={"activations": "layer"})
    for model in (stock, fused):
        torch.manual_seed(5)
        model.add_adapter(
            "other", peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        )
    for change in (
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: model.set_adapter("default"),
    ):
        change(stock), change(fused)
        assert_same_step(stock, fused, **batch())
        assert fused_layers(report) == (2, 2)
    with stock.disable_adapter(), fused.disable_adapter(), torch.no_grad():
        assert_close(fused(**batch()).loss, stock(**batch()).loss)
    stock.merge_adapter(), fused.merge_adapter()
    assert_close(fused(**batch()).loss, stock(**batch()).loss)
    with stock.disable_adapter(), fused.disable_adapter():  # PEFT then unmerges in its forward
        assert_close(fused(**batch()).loss, stock(**batch()).loss)
    assert_same_step(stock, fused, **batch())


def test_adapters_that_are_added_after_apply_run_fused():
    stock, fused = with_lora(tiny()), tiny()
    report = liger_dist.apply(fused)
    assert_same_step(stock, with_lora(fused), **padded([11, 4]))
    assert fused_layers(report) == (2, 2) and report.notes == []


@pytest.mark.parametrize(("form", "words"), [({"use_dora": True}, "Dora"), ({"lora_bias": True}, "has a bias")])
def test_other_variants_run_pefts_code_with_a_note_and_without_padding(form, words):
    settings = {"attention_bias": True, "mlp_bias": True}
    stock, fused, report = lora_pair(settings=settings, **form | {"init_lora_weights": "lora_bias" in form})
    assert_same_step(stock, fused, **padded([11, 4]))
    assert noted(report, words) and not noted(report, "unpad")


def test_a_hook_on_an_adapter_is_called():
    (stock, fused, report), seen = lora_pair(), []
    fused.base_model.model.model.layers[0].mlp.up_proj.lora_A.default.register_forward_hook(lambda *_: seen.append(1))
    assert_same_step(stock, fused, **batch())
    assert seen and noted(report, "has a hook")


def _reentrant(model):
    for layer in model.base_model.model.model.layers:
        layer.forward = lambda x, inner=layer.forward, **kw: checkpoint(partial(inner, **kw), x, use_reentrant=True)
    model.enable_input_require_grads()


@pytest.mark.parametrize("level", [*LEVELS, "checkpointing", "reentrant"])
def test_with_dropout_backward_is_the_derivative_of_forward(level, device):
    options = {"activations": level} if level in LEVELS else {}
    _, model, report = lora_pair("gemma2", options, device, lora_dropout=0.3)
    model.gradient_checkpointing_enable() if level == "checkpointing" else None
    _reentrant(model) if level == "reentrant" else None
    inputs = batch(device=device) | {"use_cache": False}
    output, grads = step(model, **inputs)
    assert fused_layers(report) == (2, 2) and output.loss != model(**inputs).loss

    def moved(sign):
        other = copy.deepcopy(model) if level != "reentrant" else lora_pair("gemma2", {}, device, lora_dropout=0.3)[1]
        for name, grad in grads.items():
            other.get_parameter(name).data += sign * 0.001 * grad / length
        torch.manual_seed(1)
        return other(**inputs).loss.double()

    length = torch.cat([grad.flatten() for grad in grads.values()]).norm()
    assert_close((moved(1) - moved(-1)) / 0.002, length, 2e-3)


@pytest.mark.parametrize("level", LEVELS[1:4])
def test_dropout_is_the_same_at_every_level_and_off_in_eval(level):
    stock, first, _ = lora_pair(options={"activations": "keep"}, lora_dropout=0.3)
    other = lora_pair(options={"activations": level}, lora_dropout=0.3)[1]
    assert_same_step(first, other, **batch())
    assert_close(other.eval()(**batch()).loss, stock.eval()(**batch()).loss)


@pytest.mark.parametrize(("kind", "dropout", "calls"), [("gemma2", 0.3, 0), ("gemma2", 0.0, 2), ("llama", 0.3, 2)])
def test_no_operands_are_built_for_a_backward_gemm_with_gelu_and_dropout(kind, dropout, calls, monkeypatch):
    model, asked = lora_pair(kind, lora_dropout=dropout)[1], []
    monkeypatch.setattr("liger_dist.layers.mlp.may_project", lambda tokens, width, backward=False: backward)
    monkeypatch.setattr("liger_dist.layers.linear.lora.Adapted.matrices_back", lambda *call: asked.append(call))
    step(model, **batch())
    assert len(asked) == calls


def test_dropout_is_the_same_when_checkpointing_rebuilds_attention():
    first, other = (lora_pair(lora_dropout=0.3)[1] for _ in range(2))
    other.gradient_checkpointing_enable()
    assert_same_step(first, other, **padded([11, 4]))


@pytest.mark.parametrize("level", ["lean", "layer"])
def test_each_of_two_forwards_keeps_its_own_dropout_until_backward(level):
    model = lora_pair(options={"activations": level}, lora_dropout=0.3)[1]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    right = step(model, **batch())[1]
    torch.manual_seed(1)
    first, _ = model(**batch()).loss, model(**batch()).loss
    for found, wanted in zip(torch.autograd.grad(first, trained), right.values(), strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.scaling.update(default=0.5),
        lambda it: it.enable_adapters(False),
        lambda it: it.merge(),
        lambda it: setattr(it.lora_B["default"], "weight", torch.nn.Parameter(2 * it.lora_B["default"].weight.data)),
        lambda it: it.lora_A["default"].register_forward_hook(lambda module, inputs, output: 2 * output),
        lambda it: it.lora_dropout.update({"default": torch.nn.Tanh()}),
    ],
)
def test_a_change_to_one_adapter_after_some_steps_is_followed(change):
    stock, fused, _ = lora_pair()
    for _ in range(2):
        step(fused, **batch())
    for model in (stock, fused):
        change(model.base_model.model.model.layers[1].mlp.up_proj)
    assert_same_step(stock, fused, **batch())


def test_second_derivatives_at_keep():
    stock, fused, _ = lora_pair(
        options={"activations": "keep", "loss": False}, settings={"attn_implementation": "eager"}
    )

    def curvature(model):
        model.set_attn_implementation("eager")
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        grads = torch.autograd.grad(model(**batch()).loss, trained, create_graph=True)
        return torch.cat([it.flatten() for it in torch.autograd.grad(sum(g.square().sum() for g in grads), trained)])

    assert_close(curvature(fused), curvature(stock), 1e-4)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_layer_keeps_what_full_training_keeps_and_the_rank_sized_products(dropout):
    def kept(model):
        liger_dist.apply(model)
        x = torch.randn(4, 64, 32, dtype=torch.bfloat16, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16), Meter() as meter:
            out = model.get_decoder()(inputs_embeds=x, use_cache=False)
            return meter.live, out

    full, adapted = kept(tiny().bfloat16())[0], kept(with_lora(tiny().bfloat16(), lora_dropout=dropout))[0]
    assert adapted <= full + 2 * 7 * 4 * 2 * 256


def test_a_frozen_weight_gets_no_gemm_for_a_gradient():
    with Shapes(width=32) as shapes:
        step(lora_pair()[1], **batch())
    assert shapes.rows.isdisjoint({128, 32, 100})
