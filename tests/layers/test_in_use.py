"""Fused norms, MLPs and RoPE among the things that people do to a model."""

import pickle
from copy import deepcopy

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from transformers import AutoModelForCausalLM

import liger_dist
from liger_dist.layers.attention.patch import FusedRope
from liger_dist.layers.gate import FusedGate
from liger_dist.layers.mlp import FusedMlp
from liger_dist.layers.norm import FusedNorm
from scripts.sweep.compare import reached
from scripts.sweep.shrink import randomise
from tests.checks import DEVICE, assert_same_step, recognise, step
from tests.compare import assert_close
from tests.families import batch, build

LAYERS_ONLY = {"loss": False, "activations": "keep"}


def assert_fused_and_same(model, stock, parts=("norm", "mlp", "rope")):
    with reached() as ran:
        found = step(model)
    assert {"mlp" if part == "experts" else part for part in ran - {"attention"}} == set(parts)
    assert_same_step(found, step(stock))


def pair(model_type="llama", **overrides):
    stock = build(model_type, **overrides).to(DEVICE)
    model = deepcopy(stock)
    liger_dist.apply(model, **LAYERS_ONLY)
    return model, stock


@pytest.mark.parametrize("copy", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("model_type", ["gemma2", "mixtral"])
def test_a_copy_is_fused_and_uses_its_own_weights(model_type, copy):
    model, stock = pair(model_type)
    with torch.no_grad():
        model(**batch(model))
    model = copy(model)
    randomise(stock)
    model.load_state_dict(stock.state_dict())
    assert_fused_and_same(model, stock)


def test_saving_changes_nothing_and_loads_as_stock(tmp_path):
    model, stock = pair("mixtral")
    model.save_pretrained(tmp_path)
    assert_fused_and_same(model, stock)
    assert_fused_and_same(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).train(), stock, parts=())


def test_remove_leaves_nothing_behind():
    model, stock = pair("mixtral")
    step(model)
    liger_dist.remove(model)
    assert_fused_and_same(model, stock, parts=())
    assert [set(vars(module)) for module in model.modules()] == [set(vars(module)) for module in stock.modules()]


@pytest.mark.parametrize("part", ["norm", "mlp", "rope"])
def test_each_part_can_be_switched_off(part):
    model, stock = pair()
    liger_dist.apply(model, **LAYERS_ONLY, **{part: False})
    assert_fused_and_same(model, stock, {"norm", "mlp", "rope"} - {part})


def test_a_model_fused_on_meta_runs_once_it_has_weights():
    stock = build("qwen3").to(DEVICE)
    model = deepcopy(stock).to("meta")
    liger_dist.apply(model, **LAYERS_ONLY)
    model.to_empty(device=DEVICE).load_state_dict(stock.state_dict())
    model.model.rotary_emb = deepcopy(stock.model.rotary_emb)
    assert_fused_and_same(model, stock)


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
@pytest.mark.parametrize("first", ["apply", "lora"])
def test_lora_on_every_projection_trains_as_in_stock(model_type, first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(2)
        options = {"target_modules": "all-linear", "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(**options, modules_to_save=["input_layernorm"])).train()

    model, stock = pair(model_type) if first == "apply" else [build(model_type).to(DEVICE) for _ in range(2)]
    model, stock = adapt(model), adapt(stock)
    if first == "lora":
        liger_dist.apply(model, **LAYERS_ONLY)
    assert_fused_and_same(model, stock)
    assert all(p.grad.any() for name, p in model.named_parameters() if "mlp" in name and "lora" in name)


def test_a_quantised_projection_is_called():
    class Quantised(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.in_features, self.out_features = linear.in_features, linear.out_features
            self.register_buffer("codes", (linear.weight * 20).to(torch.int8))

        def forward(self, x):
            return x @ self.codes.T.to(x.dtype) / 20

    stock = build("llama").to(DEVICE)
    for layer in stock.model.layers:
        layer.mlp.up_proj = Quantised(layer.mlp.up_proj)
    model = deepcopy(stock)
    liger_dist.apply(model, **LAYERS_ONLY)
    assert_fused_and_same(model, stock)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    # A head size of its own, so that RoPE is first probed inside the checkpoint.
    model, stock = pair("qwen3", head_dim=20 if reentrant else 12)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_fused_and_same(model, stock)


@pytest.mark.parametrize("model_type", ["qwen3", "mixtral"])
def test_generate(model_type):
    model, stock = (each.eval() for each in pair(model_type))
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ids = batch(model)["input_ids"]
    with reached() as ran, torch.inference_mode():
        found, wanted = (torch.stack(each.generate(ids, **options).logits) for each in (model, stock))
    assert {"mlp" if part == "experts" else part for part in ran} == {"norm", "mlp", "rope"}
    assert_close(found, wanted)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma2", "mixtral"])
def test_torch_compile_has_no_graph_break_in_a_layer(model_type):
    model, stock = pair(model_type, num_hidden_layers=2)
    if model_type == "mixtral":
        model.set_experts_implementation("batched_mm")  # the others break the graph by themselves
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    assert_same_step(step(model), step(stock))


@pytest.mark.parametrize("first", ["apply", "hooks"])
def test_the_hooks_of_a_device_map_still_run(first):
    class Counting(AlignDevicesHook):
        calls = 0

        def pre_forward(self, module, *args, **kwargs):
            Counting.calls += 1
            return super().pre_forward(module, *args, **kwargs)

    model, stock = pair() if first == "apply" else [build("llama").to(DEVICE) for _ in range(2)]
    hooked = [module for module in model.modules() if type(module).__name__.endswith(("Norm", "MLP", "Attention"))]
    for module in hooked:
        add_hook_to_module(module, Counting(execution_device=DEVICE))
    if first == "hooks":
        liger_dist.apply(model, **LAYERS_ONLY)
    assert_fused_and_same(model, stock)
    assert Counting.calls == len(hooked)
    liger_dist.remove(model)
    assert_fused_and_same(model, stock, parts=())
    remove_hook_from_module(model, recurse=True)
    assert_fused_and_same(model, stock, parts=())


def test_offloaded_weights_are_fetched():
    stock = build("llama").to(DEVICE).eval()
    model = cpu_offload(build("llama").eval(), execution_device=DEVICE)
    assert model.model.norm.weight.is_meta
    liger_dist.apply(model, **LAYERS_ONLY)
    ids = batch(stock)["input_ids"]
    with reached() as ran, torch.no_grad():
        assert_close(model(ids).logits, stock(ids).logits)
    assert ran == {"norm", "mlp", "rope"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_passed_over():
    model = nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))), nn.LayerNorm(8))
    recognisers = (FusedNorm, FusedMlp, FusedGate, FusedRope)
    found = [name for name, module in model.named_modules() for each in recognisers if recognise(each, module)]
    assert found == ["1"]
