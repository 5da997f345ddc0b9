"""A recurrent model whose layers cannot be given the documents' bounds gets each document as a row."""

import random
from copy import deepcopy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from transformers import CONFIG_MAPPING

import liger_dist
from liger_dist.config import LEVELS
from liger_dist.fuse.document_rows import AS_ROWS
from scripts.sweep.shrink import switch_dropout_off, tiny_model
from tests.checks import assert_same_step, step
from tests.compare import assert_close
from tests.support import Shapes, noted, packed, padded, with_lora

# With this budget the indexer leaves keys out, as it does in a long row.
_QWEN4 = {"indexer_budget": 4, "indexer_compress_ratio": 2, "layer_types": ["linear_attention", "indexed_attention"]}
OPTIONS = {"qwen4_text": _QWEN4 | {"num_hidden_layers": 2, "output_gate_type": "sigmoid"}}
OPTIONS |= {"qwen4_moe_text": OPTIONS["qwen4_text"], "inkling_text": {}, "inkling2_text": {}, "zaya": {}}
pytestmark = pytest.mark.skipif(not all(it in CONFIG_MAPPING for it in OPTIONS), reason="needs a newer transformers")
_built = cache(lambda kind: tiny_model(kind, **OPTIONS.get(kind, {})))


def pair(kind, lora=False, **options):
    stock, fused = (deepcopy(_built(kind)) for _ in range(2))
    if lora:
        stock, fused = (with_lora(it, target_modules=r".*\.(q_proj|in_proj_qkv)") for it in (stock, fused))
    switch_dropout_off(stock), switch_dropout_off(fused)
    return stock, fused, liger_dist.apply(fused, options)


def packed_batch(lengths, rows=1):
    inputs = packed(lengths, rows)
    del inputs["use_cache"]
    inputs["labels"][inputs["position_ids"] == 0] = -100
    return inputs


def one_by_one(stock, inputs, lengths, multiple=1):
    """The loss and the gradients, from a call for each document."""
    stock.zero_grad()
    documents = inputs["input_ids"].flatten().split(lengths)
    rows = (F.pad(ids, (0, -len(ids) % multiple))[None] for ids in documents)
    logits = torch.cat([stock(it, use_cache=False).logits[0, :count] for it, count in zip(rows, lengths, strict=True)])
    loss = F.cross_entropy(logits, inputs["labels"].flatten().roll(-1))
    loss.backward()
    gradients = {name: it.grad for name, it in stock.named_parameters() if it.grad is not None}
    return loss.detach(), gradients


@pytest.mark.parametrize("seed", range(7))
def test_a_packed_row_equals_its_documents_one_by_one(seed):
    draw, kind, level = random.Random(seed), [*OPTIONS][seed % 5], [*LEVELS, "fit", "checkpointing"][seed]
    stock, fused, report = pair(kind, seed in (2, 5), **{} if level == "checkpointing" else {"activations": level})
    fused.gradient_checkpointing_enable() if level == "checkpointing" else None
    first, second = draw.randint(2, 5), draw.randint(9, 12)
    lengths = [first, 1, 13 - first, second, 14 - second]
    inputs = packed_batch(lengths, rows=2)
    assert_same_step(step(fused, inputs), one_by_one(stock, inputs, lengths))
    assert noted(report, AS_ROWS) and not noted(report, "not kept apart")


@pytest.mark.parametrize(
    ("kind", "level", "options"),
    [
        ("rwkv", "lean", {}),
        ("rwkv", "layer", {}),
        ("xlstm", "checkpointing", {}),
        ("xlstm", "lean", {"mode": "train", "chunk_size": 4, "return_last_states": True}),
        ("recurrent_gemma", "mlp", {}),
    ],
)
def test_recurrent_layers_that_get_no_mask_start_afresh_at_each_document(kind, level, options):
    (stock, fused), lengths = (tiny_model(kind, **options) for _ in range(2)), [3, 1, 12, 9, 7]
    switch_dropout_off(stock), switch_dropout_off(fused)
    inputs = packed_batch(lengths, rows=2)
    report = liger_dist.apply(fused, **{} if level == "checkpointing" else {"activations": level})
    fused.gradient_checkpointing_enable() if level == "checkpointing" else None
    assert_same_step(step(fused, inputs), one_by_one(stock, inputs, lengths, options.get("chunk_size", 1)))
    assert noted(report, AS_ROWS) and not noted(report, "not kept apart")
    whole = {"input_ids": inputs["input_ids"], "labels": inputs["labels"], "position_ids": torch.arange(16)[None]}
    assert_same_step(step(fused, whole), step(stock, whole))


def test_their_bare_trunk_does_so_too_unless_it_is_asked_for_a_cache():
    (stock, fused, _), lengths = pair("rwkv"), [5, 1, 6]
    given = {name: packed_batch(lengths)[name] for name in ("input_ids", "position_ids")}
    with torch.no_grad():
        stock, fused = stock.eval().base_model, fused.eval().base_model
        alone = [stock(ids).last_hidden_state for ids in given["input_ids"].split(lengths, 1)]
        assert_close(fused(**given).last_hidden_state, torch.cat(alone, 1), 1e-4)
        assert_close(fused(**given, use_cache=True).last_hidden_state, stock(**given).last_hidden_state, 1e-4)


def test_hidden_states_and_router_logits_come_back_in_their_places():
    (stock, fused, _), lengths = pair("qwen4_moe_text"), [9, 2, 8]
    inputs, asked = packed_batch(lengths), {"output_hidden_states": True, "output_router_logits": True}
    ids, bounds = inputs["input_ids"], torch.tensor([0, 9, 11, 19], dtype=torch.int32)
    given = {"position_ids": inputs["position_ids"].expand(4, -1, -1), "cu_seq_lens_q": bounds, "max_length_q": 9}
    with torch.no_grad():
        found = fused.eval().model(ids, use_cache=False, **given, **asked)
        alone = [stock.eval().model(it, use_cache=False, **asked) for it in ids.split(lengths, 1)]
    for name, dim in (("hidden_states", 1), ("router_logits", 0)):
        for together, *apart in zip(found[name], *(it[name] for it in alone), strict=True):
            assert_close(together, torch.cat(apart, dim), 1e-4)


def test_a_hook_that_would_see_the_other_rows_leaves_stocks_result_and_a_note():
    (stock, fused, report), lengths = pair("qwen4_text"), [5, 6]
    inputs, hook = packed_batch(lengths), fused.model.layers[0].register_forward_hook(lambda *_: None)
    assert_same_step(step(fused, inputs), step(stock, inputs))
    assert noted(report, "not kept apart", "hook")
    hook.remove()
    assert_same_step(step(fused, inputs), one_by_one(stock, inputs, lengths))


def test_a_model_whose_layers_take_the_bounds_keeps_its_packed_row():
    _, fused, report = pair("lfm2")
    inputs, hook = packed_batch([5, 6]), fused.model.layers[0].register_forward_hook(lambda *_: None)
    step(fused, inputs)
    hook.remove()
    with Shapes(width=64) as shapes:
        fused(**inputs)
    assert 12 not in shapes.rows and not noted(report, AS_ROWS)


@pytest.mark.parametrize("after_a_prompt", [False, True])
def test_qwen4_drops_padding_on_the_left(after_a_prompt):
    (stock, fused, report), inputs = pair("qwen4_text"), padded([11, 3, 8], side="left")
    inputs["labels"][inputs["attention_mask"].cumsum(1) == after_a_prompt] = -100
    assert_same_step(step(fused, inputs), step(stock, inputs))
    assert not noted(report, "Padding is not dropped") and not report.skipped
