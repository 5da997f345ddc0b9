"""Attention that cannot take documents gets padded rows and stock's mask, and all else still runs on real tokens."""

import copy
import random
from functools import partial

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import liger_dist
from liger_dist.config import LEVELS
from tests.compare import assert_close
from tests.support import assert_same_step, noted, padded, pair, shapes_in, step, tiny, with_lora
from tests.tokens.test_padding import BALANCING, LEFT_FOR_THE_SCRIPT, Balanced

_LATENT = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16}
LATENT = _LATENT | _ROUTED | {"num_key_value_heads": 4, "first_k_dense_replace": 1}
MODELS = {
    "window": ("mistral", {"sliding_window": 4, "head_dim": 8}),
    "dropout": ("llama", {"attention_dropout": 0.2}),
    "eager": ("qwen3", {}),
    "latent": ("deepseek_v3", LATENT | {"attention_dropout": 0.2}),
    "balancing loss": ("mixtral", {"attention_dropout": 0.2, "output_router_logits": True}),
}


def twins(name, options=None, device="cpu", **more):
    """With eager attention, which stays because the user has chosen it."""
    kind, settings = MODELS[name]
    return pair(kind, options, device, **settings | more, attn_implementation="eager")


@pytest.mark.parametrize("seed", range(4 * len(MODELS)))
def test_any_padding_and_any_labels_give_stocks_step(seed):
    draw = random.Random(seed)
    stock, fused, report = twins([*MODELS][seed % len(MODELS)], {"activations": draw.choice((*LEVELS, "fit"))})
    for turn in range(4):
        lengths = [draw.choice((0, 1, 2, 7, 11)) for _ in range(3)] + [9]
        inputs = padded(lengths, side="left" if turn == 1 else "right")
        if turn == 2:
            inputs["labels"][draw.randrange(4), draw.randrange(11)] = 5
        elif turn == 3:
            inputs["attention_mask"][-1, 4:6], inputs["labels"][-1, 4:7] = 0, -100
        report.notes.clear()
        assert_same_step(stock, fused, 2e-5, **inputs)
        assert turn or not noted(report, "unpad")


@pytest.mark.parametrize("level", [*LEVELS, "fit", "checkpointing", "reentrant"])
@pytest.mark.parametrize("name", ["window", "latent"])
def test_mlps_see_only_real_tokens_and_the_dense_mask_is_noted(name, level, device):
    stock, fused, report = twins(name, {"activations": level} if level in (*LEVELS, "fit") else {}, device)
    for model in (stock, fused) if level not in (*LEVELS, "fit") else ():
        model.gradient_checkpointing_enable({"use_reentrant": level == "reentrant"})
    inputs = padded([11, 3, 6], device=device)
    assert_same_step(stock, fused, 2e-5, **inputs)
    assert shapes_in(fused, **inputs).rows == {20}
    assert noted(report, '"attention" has no effect') and not noted(report, "unpad")


@pytest.mark.parametrize("level", ["lean", "layer"])
def test_the_run_that_a_gpu_compiles_ahead_by_has_the_shape_of_ropes_tables(level, device, monkeypatch):
    runs = []
    monkeypatch.setattr("liger_dist.layers.plan.compile_ahead", lambda run, _: runs.append(run()))
    stock, fused, _ = twins("window", {"activations": level}, device)
    assert_same_step(stock, fused, 2e-5, **padded([11, 3, 6], device=device))
    assert len(runs) == 1


def test_with_lora_in_logprobs_and_in_evaluation():
    stock, fused = (with_lora(tiny(attn_implementation="eager")) for _ in range(2))
    report, inputs = liger_dist.apply(fused), padded([11, 3, 6])
    assert_same_step(stock, fused, **inputs)
    assert_close(liger_dist.logprobs(fused, **inputs), liger_dist.logprobs(stock, **inputs))
    with torch.no_grad():
        assert_close(fused.eval()(**inputs, skip_logits=True).loss, stock.eval()(**inputs).loss)
    assert noted(report, "function that you chose") and not noted(report, "unpad")


def test_wide_layers_drop_padding_on_a_host_with_many_threads(request):
    """The probe compares two runs bit for bit, and some of torch's sums go in the order in which threads arrive."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(16)
    stock, fused, report = twins("window", intermediate_size=2**15)
    assert_same_step(stock, fused, 2e-5, **padded([11, 3, 6]))
    assert noted(report, "function that you chose") and not noted(report, "unpad")


def test_padding_on_the_left_goes_unless_a_label_is_predicted_from_it():
    (stock, fused, report), inputs = twins("latent"), padded([11, 3], side="left")
    inputs["labels"][1, 8] = 5
    assert_same_step(stock, fused, 2e-5, **inputs)
    assert noted(report, '"unpad" has no effect', "pad on the right")
    inputs["labels"][1, 8] = -100
    assert_same_step(stock, fused, 2e-5, **inputs)
    assert shapes_in(fused, **inputs).rows == {14} and not noted(report, "unpad")


def test_a_batch_of_nothing_but_padding_still_calls_every_layer():
    fused = twins("window")[1]
    output, grads = step(fused, **padded([0, 0]), num_items_in_batch=torch.tensor(3))
    assert output.loss == 0 and len(grads) == len(list(fused.parameters()))
    assert not any(grad.any() for grad in grads.values())


class _Before(torch.nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, x):
        return self.inner(self.change(x))


MIXING = {
    "the token before": (lambda x: x + torch.nn.functional.pad(x, (0, 0, 1, -1)), True),
    "no eps": (lambda x: x / x.norm(dim=-1, keepdim=True), True),
    "the token after": (lambda x: x + x.roll(-1, 1), False),
    "the mean": (lambda x: x + x.mean(1, keepdim=True), False),
    "a scale with no gradient": (lambda x: x / x.detach().square().mean(), False),
    "a gradient with no value": (lambda x: x + (x.flip(1) - x.flip(1).detach()), False),
}


@pytest.mark.parametrize("how", MIXING)
@pytest.mark.parametrize("late", [False, True])
def test_attention_that_reads_ahead_keeps_the_padding(how, late):
    (stock, fused, report), (change, drops), inputs = twins("window"), MIXING[how], padded([11, 3, 6])
    if late:
        step(fused, **inputs)
    for attention in (model.model.layers[1].self_attn for model in (stock, fused)):
        attention.v_proj = _Before(attention.v_proj, change)
    assert_same_step(stock, fused, 2e-5, **inputs)
    assert bool(noted(report, '"unpad" has no effect', "mixes tokens")) != drops
    assert shapes_in(fused, **inputs).rows == {20 if drops else 33}


@pytest.mark.parametrize("how", BALANCING)
def test_a_balancing_loss_inside_attention_keeps_the_padding(how):
    found = []
    for model in (tiny(attn_implementation="eager"), tiny(attn_implementation="eager")):
        torch.manual_seed(0)
        attention = model.model.layers[1].self_attn
        attention.v_proj = Balanced(attention.v_proj, how)
        report = liger_dist.apply(model) if found else None
        LEFT_FOR_THE_SCRIPT.clear()
        loss = model(**padded([11, 3, 6])).loss + BALANCING[how][1](attention.v_proj)
        found.append((loss, *torch.autograd.grad(loss, list(model.parameters()))))
    for right, ours in zip(*found, strict=True):
        assert_close(ours, right)
    assert noted(report, '"unpad" has no effect')


@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_a_function_of_the_users_never_runs_in_a_probe(name, monkeypatch):
    """It may wait for other ranks, as that of Ulysses does."""
    shapes = set()

    def theirs(module, q, *rest, **options):
        shapes.add((len(q), q.shape[2]))
        return sdpa_attention_forward(module, q, *rest, **options)

    stock, fused, report = twins("latent")
    monkeypatch.setitem(AttentionInterface._global_mapping, name, theirs)
    for model in (stock, fused):
        model.config._attn_implementation = name
    assert ALL_ATTENTION_FUNCTIONS[name] is theirs
    assert_same_step(stock, fused, 2e-5, **padded([11, 3]))
    assert shapes == {(2, 11)} and noted(report, '"unpad" has no effect', "function that you chose")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["window", "eager"])
@pytest.mark.parametrize("level", ["lean", "offload"])
def test_in_bf16_it_is_as_close_to_fp32_as_stock(name, level):
    exact, fused, report = twins(name, {"activations": level}, "cuda")
    inputs = padded([300, 3, 0, 150], 300, device="cuda")
    runs = [step(model, **inputs)[1] for model in (exact, copy.deepcopy(exact).bfloat16(), fused.bfloat16())]
    right, stock, ours = (torch.cat([grad.float().flatten() for grad in grads.values()]) for grads in runs)
    assert (ours - right).norm() <= 1.5 * (stock - right).norm() and not noted(report, "unpad")
