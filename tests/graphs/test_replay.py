"""A replayed layer gives the gradients of an eager one, on rows of any form and with any kind of layer."""

import random

import pytest
import torch

import liger_dist
from liger_dist.layers.linear import float8
from scripts.sweep.compare import as_one_of_two_ranks
from tests.compare import assert_close
from tests.engines.test_order import arrivals
from tests.graphs.support import DEVICE, GPU, assert_same, backward_of, gradients, graphs_of, twins
from tests.support import batch, noted, packed, padded

LAYERS = 2


def rows(form, seed):
    """New lengths for each seed, in one bucket."""
    draw = random.Random(seed)
    lengths = [draw.randint(2, 30) for _ in range(3)]
    if form in ("right", "left"):
        return padded(lengths, max(lengths) + 1, form, seed, DEVICE)
    if form == "packed":
        return packed(lengths, 1, seed, DEVICE)
    if form == "one padded row":
        return padded([100 + seed], 128, "left", seed, DEVICE)
    inputs = batch(*{"one row": (1, 20 + seed), "rectangles": (2, 9 + seed), "steady": (2, 11)}[form], seed, DEVICE)
    return inputs | ({"use_cache": False} if form == "steady" else {})


def check(counts, models, form, steps=6):
    """The first calls see what the layers return, the size, and the room for the documents."""
    for seed in range(steps):
        before = counts.replays
        assert_same(models[:2], backward_of(rows(form, seed)))
    assert not noted(models[2], "CUDA graph")
    assert counts.replays == before + LAYERS


@pytest.mark.parametrize("form", ["right", "left", "packed", "one row", "one padded row", "rectangles", "steady"])
@pytest.mark.parametrize("setup", ["all weights", "LoRA", "checkpointing"])
def test_rows_of_any_form(counts, form, setup):
    lora = None if setup == "all weights" else {}
    check(counts, twins("qwen3", lora=lora, checkpointing=setup == "checkpointing"), form)


@pytest.mark.parametrize("level", ["keep", "mlp", "layer", "fit"])
@pytest.mark.parametrize("form", ["right", "steady"])
def test_each_level(counts, level, form):
    check(counts, twins("qwen3", {"activations": level, "mlp_tile_tokens": 48}), form)


@float8.at_any_size()
def test_fp8_casts_the_weights_anew_in_each_replay(counts):
    models = twins(options={"fp8": True}, hidden_size=64, dtype=torch.bfloat16 if GPU else torch.float32)
    for seed in range(5):
        assert_same(models[:2], backward_of(rows("steady", seed)))
        for weight in (*models[0].parameters(), *models[1].parameters()):
            weight.data *= 1.1
    assert counts.replays and not noted(models[2], "CUDA graph") and not noted(models[2], "GEMMs stay")


KINDS = {
    "gemma3_text": {"head_dim": 8, "sliding_window": 5},
    "gemma4_text": {},
    "ministral3": {"head_dim": 8},
    "cohere": {},
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("form", ["right", "steady"])
@pytest.mark.parametrize("kind", KINDS)
def test_layers_that_run_their_own_code(counts, kind, form, checkpointing):
    check(counts, twins(kind, lora={}, checkpointing=checkpointing, **KINDS[kind]), form)


@pytest.mark.parametrize(("form", "checkpointing"), [("left", False), ("packed", True), ("steady", False)])
def test_a_hybrid_model_on_the_kernels(counts, triton_device, form, checkpointing):
    check(counts, twins("qwen3_5_text", lora={}, checkpointing=checkpointing, use_cache=False), form, 3 + checkpointing)


@pytest.mark.parametrize(("kind", "parts"), [("llama", (2, 1)), ("gemma4_text", (1, 1))])
def test_a_recompute_stops_after_the_last_tensor_that_is_saved(counts, kind, parts):
    check(counts, models := twins(kind, lora={}, checkpointing=True), "right")
    shelves = graphs_of(models[1])._shelves.values()
    assert {(len(it._forward), len(it._again)) for shelf in shelves for it in shelf.graphs.values()} == {parts}


@pytest.mark.parametrize("form", ["right", "steady"])
def test_experts(counts, triton_device, form):
    check(counts, twins("mixtral", dtype=torch.bfloat16 if GPU else torch.float32), form, 3)


@pytest.mark.parametrize("form", ["right", "steady"])
def test_under_autocast_each_replay_casts_the_weights_as_they_are_then(counts, form):
    models = [it.float() for it in twins("cohere")[:2]]
    for seed in range(5):
        found = []
        for model in models:
            model.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(**rows(form, seed)).loss
            loss.backward()
            found.append(gradients(model))
            for weight in model.parameters():
                weight.data *= 1.2
        for name, right in found[0].items():
            assert_close(found[1][name], right, 0.04, name)  # a stale cast is off by 0.2 or more
    assert counts.replays


@pytest.mark.parametrize("form", ["right", "steady"])
@pytest.mark.parametrize("kind", ["llama", "gemma4_text"])
def test_gradients_arrive_in_the_order_of_an_eager_call(counts, kind, form):
    with as_one_of_two_ranks():
        eager, graphed, _ = models = twins(kind, lora={})
        check(counts, models, form)
        before, trained = counts.replays, lambda model: [it for it in model.named_parameters() if it[1].requires_grad]
        orders = [arrivals(trained(it), lambda it=it: it(**rows(form, 4)).loss) for it in (eager, graphed)]
    assert orders[0] == orders[1] and counts.replays == before + LAYERS


@pytest.mark.parametrize(("kernels", "checkpointing"), [(False, False), (False, True), (True, True)])
def test_dropout_has_the_masks_of_an_eager_call_which_differ_from_step_to_step(counts, kernels, checkpointing, request):
    def script(model):
        losses.append(backward_of(rows("right", 0))(model).item())
        return torch.rand(1, device=DEVICE)  # the generator is where it would be

    if kernels:
        request.getfixturevalue("triton_device")
    *models, _ = twins(lora={"lora_dropout": 0.3}, checkpointing=checkpointing, attention_dropout=0.2 * kernels)
    losses = []
    for _ in range(3):
        assert_same(models, script)
    assert len(set(losses[1::2])) == 3 and counts.replays == LAYERS


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("form", ["right", "left", "packed", "one row", "steady"])
def test_in_bf16_on_flash_attention(counts, form, checkpointing):
    check(counts, twins(lora={"lora_dropout": 0.2}, checkpointing=checkpointing, dtype=torch.bfloat16), form)


@pytest.mark.parametrize("form", ["right", "packed"])
def test_second_derivatives(counts, form):
    def script(model):
        trained = [it for it in model.parameters() if it.requires_grad]
        grads = torch.autograd.grad(model(**rows(form, 0)).loss, trained, create_graph=True)
        (penalty := sum(it.float().square().sum() for it in grads)).backward()
        return penalty

    models = twins(lora={"lora_dropout": 0.2})
    for _ in range(4):
        assert_same(models[:2], script)
    assert counts.replays


@pytest.mark.parametrize("form", ["right", "rectangles"])
def test_a_cache_that_only_the_config_asked_for_is_filled_and_passes_gradients_on(counts, form):
    def script(model):
        output = model(**(inputs := rows(form, seed)))
        real = inputs.get("attention_mask", inputs["input_ids"] > 0).bool()
        keys = output.past_key_values.layers[1].keys.transpose(1, 2)[real]
        (output.loss + keys.square().mean()).backward()
        return keys

    models = twins()
    for seed in range(4):  # noqa: B007
        assert_same(models[:2], script)
    assert counts.replays or form == "right"


def test_log_probabilities_of_several_forwards_before_one_backward(counts):
    def script(model):
        chosen, rejected = (liger_dist.logprobs(model, **rows("right", seed + it)).sum() for it in (0, 9))
        with torch.no_grad(), model.disable_adapter():
            reference = liger_dist.logprobs(model, **rows("right", seed)).sum()
        (chosen - 0.5 * rejected).backward()
        return reference

    models = twins(lora={})
    for seed in range(3):  # noqa: B007
        assert_same(models[:2], script)
    assert counts.replays >= 4 * LAYERS
