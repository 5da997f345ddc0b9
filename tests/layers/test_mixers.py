"""Convolutions, linear attention and state-space layers run on the joined tokens, and start afresh at each document."""

import random
from copy import deepcopy
from functools import cache

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers.models.qwen3_5 import modeling_qwen3_5

import liger_dist
from liger_dist.config import LEVELS
from liger_dist.report import describe_layers
from scripts.sweep.compare import as_one_of_two_ranks, difference
from scripts.sweep.shrink import step as ordered_step
from tests import checks
from tests.checks import assert_same_step, fused_nodes, step
from tests.compare import assert_close
from tests.families import build as build_anew
from tests.support import Shapes, batch, noted, packed, padded, with_lora

# The last two have a mixer that we don't know.
KINDS = ("qwen3_5_text", "lfm2", "nemotron_h", "granitemoehybrid", "falcon_h1", "kimi_linear", "jamba")
NODES = {"qwen3_5_text": "_Recurrence", "nemotron_h": "_Recurrence"}
_built = cache(build_anew)


def build(kind):
    return deepcopy(_built(kind, **{"attn_layer_period": 2, "attn_layer_offset": 1} if kind == "jamba" else {}))


def pair(kind, lora=False, device="cpu", **options):
    targets = r".*layers\.\d+\..*(in_proj\w*|[qv]_proj)"
    stock, fused = (with_lora(build(kind), target_modules=targets) if lora else build(kind) for _ in range(2))
    return stock.to(device), fused.to(device), liger_dist.apply(fused, options)


def packed_and_apart(lengths, rows=1, device="cpu"):
    """A packed batch, and the same with each document as a row."""
    inputs = packed(lengths, rows, device=device)
    del inputs["use_cache"]
    inputs["labels"][inputs["position_ids"] == 0] = -100
    ids, labels = (inputs[name].flatten().split(lengths) for name in ("input_ids", "labels"))
    mask = pad_sequence([*map(torch.ones_like, ids)], True)
    return inputs, {
        "input_ids": pad_sequence(ids, True),
        "labels": pad_sequence(labels, True, -100),
        "attention_mask": mask,
    }


def rows_of(model, inputs):
    with Shapes(width=64) as shapes:
        model(**inputs)
    return shapes.rows


@pytest.mark.parametrize("seed", range(21))
def test_any_rows_at_any_level_give_stocks_step_and_documents_do_not_mix(seed):
    draw, kind, level = random.Random(seed), KINDS[seed % 7], [*LEVELS, "fit"][seed % 6]
    stock, fused, report = pair(kind, lora=seed % 2 == 1, activations=level)
    lengths = [draw.choice((0, 1, 2, 7)), 9, draw.choice((3, 11))]
    for inputs in (padded(lengths, side="left"), padded(lengths), batch()):
        assert_same_step(step(fused, inputs), step(stock, inputs))
    together, apart = packed_and_apart([5, 1, 6, 2, 10], 2)
    assert_same_step(step(fused, together), step(stock, apart))
    assert not noted(report, "has no effect") + noted(report, "apart") + noted(report, "put back")
    assert 33 not in rows_of(fused, padded(lengths, side="left"))


@pytest.mark.parametrize("kind", KINDS[:3])
def test_on_the_kernels_with_documents_longer_than_a_chunk(kind, triton_device):
    stock, fused, report = pair(kind, lora=True, device=triton_device, strict=True)
    together, apart = packed_and_apart([70, 3], device=triton_device)
    assert_same_step(step(fused, together), step(stock, apart))
    assert {"_Convolution", NODES.get(kind, "_Convolution")} <= {*fused_nodes(fused(**together).loss)}
    assert any("convolution or recurrence" in line for line in describe_layers(report)) and not report.skipped


@pytest.mark.parametrize("kind", KINDS[:3])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_bf16_it_is_as_near_to_fp32_as_stock(kind, autocast):
    (stock, fused, _), dtype = pair(kind, device=checks.DEVICE), torch.bfloat16
    batches = [padded([40, 9], 40, "left", seed, checks.DEVICE) for seed in range(6)]  # one alone is mostly chance
    right = torch.cat([checks.flat(step(stock, inputs)[1]) for inputs in batches])

    def error(model):
        steps = (step(model, it, dtype) if autocast else step(model.to(dtype), it) for it in batches)
        return (torch.cat([checks.flat(gradients) for _, gradients in steps]) - right).norm()

    assert error(fused) <= 1.5 * error(stock)


@pytest.mark.parametrize("options", [{}, {"use_reentrant": True}])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h", "jamba"])
def test_under_transformers_checkpointing(kind, options):
    stock, fused, report = pair(kind)
    fused.gradient_checkpointing_enable(options or None)
    together, apart = packed_and_apart([5, 1, 6])
    assert_same_step(step(fused, together), step(stock, apart))
    inputs = padded([11, 3, 6], side="left")
    assert_same_step(step(fused, inputs), step(stock, inputs))
    assert not noted(report, "has no effect")


@pytest.mark.parametrize("kind", KINDS)
def test_its_gradients_arrive_in_stocks_order(kind):
    model = build(kind)
    wanted = ordered_step(model, "left")
    liger_dist.apply(model)
    with as_one_of_two_ranks():
        assert difference(ordered_step(model, "left"), wanted) is None


@pytest.mark.parametrize("inputs", [batch(), padded([11, 3, 6], side="left")])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_cache_that_only_the_config_asks_for_lets_a_later_call_go_on(kind, inputs):
    (stock, fused, _), logits = pair(kind), []
    more = torch.full((len(inputs["input_ids"]), 2), 7)
    mask = torch.cat((inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])), more // 7), 1)
    for model in (stock, fused):
        with Shapes(width=64) as shapes:
            cache = model(**inputs).past_key_values
        with torch.no_grad():
            logits.append(model(input_ids=more, attention_mask=mask, past_key_values=cache).logits)
    assert_close(logits[1], logits[0], 2e-5)
    assert 33 not in shapes.rows


@pytest.mark.parametrize("kind", KINDS[:3])
def test_generation_is_stocks(kind):
    (stock, fused, _), inputs = pair(kind), padded([11, 3, 6], side="left")
    given = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    assert torch.equal(*(it.eval().generate(**given, max_new_tokens=4, do_sample=False) for it in (stock, fused)))


@pytest.mark.parametrize("types", [["linear_attention", "full_attention"], ["full_attention", "linear_attention"]])
@pytest.mark.parametrize("how", ["eager", "no flash"])
def test_documents_stay_apart_whatever_attention_runs_in(how, types):
    stock, fused = (build_anew("qwen3_5_text", layer_types=types) for _ in range(2))
    fused.set_attn_implementation("sdpa" if how == "no flash" else how)
    report, (together, apart) = liger_dist.apply(fused), packed_and_apart([5, 1, 6])
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        assert_close(fused(**together, use_cache=False).loss, stock(**apart).loss)
    assert not noted(report, "apart")


@pytest.mark.parametrize("kind", ["mamba", "falcon_mamba"])
def test_documents_stay_apart_where_the_language_model_passes_no_positions_on(kind):
    (stock, fused, report), (together, apart) = pair(kind), packed_and_apart([5, 1, 6])
    assert_same_step(step(fused, together), step(stock, apart))
    assert not noted(report, "not kept apart")


def test_padding_inside_a_row_stays():
    (stock, fused, report), inputs = pair("qwen3_5_text"), padded([11, 9, 2])
    inputs["attention_mask"][0, 4:6], inputs["labels"][0, 4:7] = 0, -100
    assert_same_step(step(fused, inputs), step(stock, inputs))
    assert noted(report, "Padding is not dropped", "pad at either end")


@pytest.mark.parametrize(
    ("kind", "bias"), [("lfm2", "conv_bias"), ("nemotron_h", "use_bias"), ("jamba", "mamba_proj_bias")]
)
def test_a_mixer_gets_its_padding_on_the_left_where_a_bias_lets_that_leave_a_trace(kind, bias):
    step(pair(kind)[1], padded([11, 3], side="left"))  # whose verdict must not be taken for this model's
    stock, fused = (build_anew(kind, **{bias: True}) for _ in range(2))
    report = liger_dist.apply(fused)
    for side in ("left", "right"):
        inputs = padded([11, 3, 6], side=side)
        assert_same_step(step(fused, inputs), step(stock, inputs))
        assert bool(noted(report, "padding leaves a trace") + noted(report, "Padding is not dropped")) == (
            side == "left"
        )


def test_a_function_that_somebody_has_replaced_runs_on_each_document_as_a_row(monkeypatch):
    def doubled(*args, **kwargs):
        out, state = original(*args, **kwargs)
        return 2 * out.tanh(), state

    (stock, fused, _), original = pair("qwen3_5_text"), modeling_qwen3_5.torch_chunk_gated_delta_rule
    together, apart = packed_and_apart([5, 1, 6])
    step(fused, together)
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", doubled)
    assert_same_step(step(fused, together), step(stock, apart))
    assert "_Recurrence" not in fused_nodes(fused(**together).loss)


def test_where_documents_cannot_be_kept_apart_the_result_is_stocks_and_the_report_says_so():
    (stock, fused, report), (together, _) = pair("qwen3_5_text"), packed_and_apart([5, 1, 6])
    fused.model.layers[0].linear_attn.register_forward_hook(lambda *_: None)
    assert_same_step(step(fused, together), step(stock, together))
    assert noted(report, "not kept apart", "hook")


def test_no_global_of_the_model_changes_and_remove_gives_stock_back():
    before, (stock, fused, _) = dict(vars(modeling_qwen3_5)), pair("qwen3_5_text")
    together, _ = packed_and_apart([5, 1, 6])
    step(fused, together)
    liger_dist.remove(fused)
    assert before == vars(modeling_qwen3_5) and step(fused, together)[0] == step(stock, together)[0]


@pytest.mark.parametrize("level", [*LEVELS[:4], "checkpointing"])
def test_layers_that_share_keys_and_have_inputs_of_their_own_run_on_real_tokens(level):
    stock, fused, report = pair("gemma4_text", level == "mlp", **{"activations": level} if level in LEVELS else {})
    fused.gradient_checkpointing_enable() if level not in LEVELS else None
    for inputs in (padded([11, 3, 6], side="left"), padded([11, 3, 6]), packed_and_apart([5, 1, 9])[0]):
        assert_same_step(step(fused, inputs), step(stock, inputs))
    assert not noted(report, "has no effect") and 20 in rows_of(fused, padded([11, 3, 6]))


def test_shared_keys_that_are_returned_keep_the_padding():
    (stock, fused, _), inputs = pair("gemma4_text"), padded([11, 3, 6]) | {"return_shared_kv_states": True}
    right, found = (model(**inputs).shared_kv_states for model in (stock, fused))
    assert_close(found["full_attention"][0], right["full_attention"][0])
