"""Experts in a model: at each level, with adapters, and beside what the user has chosen."""

import copy

import pytest
import torch

import liger_dist
from liger_dist.config import LEVELS
from liger_dist.report import fused_layers
from scripts.sweep.meter import Meter
from tests.compare import assert_close, error
from tests.families import build
from tests.support import Shapes, assert_same_step, batch, noted, padded, pair, step, tiny, with_lora
from tests.tokens.test_padding import KINDS

MIXTURES = ("mixtral", "gpt_oss")
ADAPTED = {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}


@pytest.mark.parametrize("level", [*LEVELS, "fit", "checkpointing"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_gradients_are_stocks_and_the_report_says_what_runs(kind, level, device):
    options = {"strict": True} | ({} if level == "checkpointing" else {"activations": level})
    stock, fused, report = pair(kind, options, device, **KINDS[kind] | {"intermediate_size": 24})
    fused.gradient_checkpointing_enable() if level == "checkpointing" else None
    assert_same_step(stock, fused, 2e-5, **padded([11, 4], device=device))
    assert fused_layers(report) == (0, 2) and "as its own code, with fused norms and experts" in str(report)
    assert report.fused["model.layers.0.mlp.experts"] == "experts" and not noted(report, "has no effect")


def test_from_mlp_on_only_the_input_and_the_routing_are_kept():
    def kept(**options):
        model = pair("mixtral", options)[1]
        with Meter() as meter:
            out = model.model(batch(4, 16)["input_ids"], use_cache=False)
            return meter.live if out else None

    product = 2 * 64 * 2 * 256 * 4  # layers, tokens, choices, gate and up, bytes
    assert kept(activations="lean") - kept(activations="mlp") == product
    assert kept(activations="lean", experts=False) > kept(activations="lean") + product / 2


def test_a_recompute_uses_the_routing_of_forward():
    """The second run of the router's GEMM is made to break a tie the other way."""
    grads = []
    for level in ("lean", "layer"):
        model, calls = pair("mixtral", {"activations": level}, num_hidden_layers=1)[1], []
        router = model.model.layers[0].mlp.gate
        router.weight.data[1:] = router.weight.data[1]
        router.weight.data[0] = 0

        def nudge(module, _, calls=calls):
            calls.append(None)
            module.weight.data[len(calls)] *= 1 + 1e-6 * len(calls)

        router.register_forward_pre_hook(nudge)
        grads.append(step(model, **batch())[1])
    for name, right in grads[0].items():
        assert_close(grads[1][name], right, 1e-4, name)


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("level", ["lean", "mlp", "layer"])
@pytest.mark.parametrize("kind", MIXTURES)
def test_lora_on_experts_builds_no_stack_of_deltas(kind, level, early):
    stock, fused = with_lora(tiny(kind, **KINDS[kind]), **ADAPTED), tiny(kind, **KINDS[kind])
    report = liger_dist.apply(fused, activations=level) if early else None
    fused = with_lora(fused, **ADAPTED)
    report, made = report or liger_dist.apply(fused, activations=level), []
    assert_same_step(stock, fused, 2e-5, **padded([11, 4]))

    class Stacks(Shapes):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            made.append(isinstance(result, torch.Tensor) and result.numel() >= 4 * 128 * 32 and not function.is_view)
            return result

    with Stacks():
        fused(**padded([11, 4])).loss.backward()
    assert not any(made) and "with fused norms and experts" in str(report) and not noted(report, "has no effect")
    with stock.disable_adapter(), fused.disable_adapter():
        assert_close(fused(**batch()).loss, stock(**batch()).loss)


@pytest.mark.parametrize("name", ["eager", "batched_mm"])
def test_an_implementation_that_the_user_chose_stays(name):
    stock, fused, report = pair("mixtral")
    for model in (stock, fused):
        model.set_experts_implementation(name)
    assert_same_step(stock, fused, **batch())
    assert noted(report, '"experts" has no effect', name) and fused_layers(report) == (0, 2)


def test_a_gate_with_another_threshold_is_told_apart():
    def apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, -1)
        return torch.nn.functional.silu(gate.clamp(min=-5000.0)) * up.clamp(max=900)

    model = tiny("mixtral")
    experts = model.model.layers[0].mlp.experts
    experts.__class__ = type("OtherExperts", (type(experts),), {"_apply_gate": apply_gate})
    assert noted(liger_dist.apply(model), '"experts" has no effect', "gate is none")


def test_a_changed_setting_is_noticed():
    stock, fused, report = pair("gpt_oss", **KINDS["gpt_oss"])
    for model in (stock, fused):
        model.model.layers[0].mlp.experts.limit = 0.1
    assert_same_step(stock, fused, 2e-5, **batch())
    assert noted(report, "changed since")


def test_mlp_off_turns_experts_off():
    report = liger_dist.apply(build("qwen3_moe"), mlp=False, experts=True)
    assert "mlp" not in report.fused.values() and noted(report, '"experts" has no effect')


@pytest.mark.parametrize("activation", ["swiglu", "geglu_tanh", "swiglu_clamped", "swiglu_oai"])
def test_the_experts_of_autoep_equal_deepspeeds_loop_in_float64(activation, device):
    """The rows after the last expert's are padding, which DeepSpeed drops."""
    kind = pytest.importorskip("deepspeed.moe.ep_experts").GroupedExperts
    fused = kind(16, 24, 3, use_grouped_mm=False, activation=activation, activation_limit=0.7).to(device)
    for weight in fused.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    exact, report = copy.deepcopy(fused).double(), liger_dist.apply(fused)
    x, counts, found = torch.randn(24, 16, device=device), torch.tensor([5, 0, 14], device=device), []
    for module, rows in ((exact, x.double().requires_grad_()), (fused, x.requires_grad_())):
        out = module(rows, counts)
        of_rows, *others = torch.autograd.grad(out[:19].sin().sum(), [rows, *module.parameters()])
        found.append((out[:19], of_rows[:19], *others))
    assert report.fused[""] == "experts" and type(out.grad_fn).__name__ == "_ExpertsBackward"
    for right, ours in zip(*found, strict=True):
        assert_close(ours, right)


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", MIXTURES)
def test_in_bf16_the_experts_are_as_close_to_fp32_as_stocks(kind, lora):
    model = tiny(kind, **KINDS[kind]).bfloat16()
    model = (with_lora(model, **ADAPTED) if lora else model).cuda()
    exact, fused = copy.deepcopy(model).float(), copy.deepcopy(model)
    liger_dist.apply(fused)
    fused(**batch(device="cuda"))
    x, scores, chosen = torch.randn(999, 32).cuda(), torch.rand(999, 2).cuda(), torch.randint(3, (999, 2)).cuda()

    def grads(owner, dtype):
        experts = owner.get_decoder().layers[0].mlp.experts
        given = [x.bfloat16().to(dtype).requires_grad_(), scores.bfloat16().to(dtype).requires_grad_()]
        loss = experts(given[0], chosen, given[1]).float().square().sum()
        return torch.autograd.grad(loss, given + [it for it in experts.parameters() if it.requires_grad])

    runs = grads(exact, torch.float32), grads(model, torch.bfloat16), grads(fused, torch.bfloat16)
    for right, theirs, ours in zip(*runs, strict=True):
        assert error(ours, right) <= 1.5 * error(theirs, right)
