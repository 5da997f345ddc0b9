"""A batch with images drops its padding, and an image's tokens see each other with no dense mask."""

import pytest
import torch

import liger_dist
from liger_dist.layers.attention import documents
from liger_dist.report import describe_layers
from tests.checks import assert_same_step, step
from tests.families import IMAGE, batch, build
from tests.support import Shapes, noted, with_lora

KINDS = ("qwen2_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3", "llava")


def padded_batch(model, side, lengths=(13, 8, 10)):
    """Each row has an image among its first seven tokens."""
    inputs = batch(model, rows=3, length=13)
    real = torch.arange(13) < torch.tensor(lengths)[:, None]
    inputs |= {"attention_mask": real.long(), "labels": inputs["labels"].masked_fill(~real, -100)}
    for name in inputs.keys() & {"input_ids", "labels", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
        shifts = [13 - length if side == "left" else 0 for length in lengths]
        inputs[name] = torch.stack([row.roll(shift) for row, shift in zip(inputs[name], shifts, strict=True)])
    return inputs


@pytest.mark.parametrize("level", ["lean", "layer"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_on_real_tokens_only(kind, level):
    stock, fused = build(kind), build(kind)
    report = liger_dist.apply(fused, activations=level)
    for side, tokens in (("right", 31), ("left", 33)):  # on the left the last pad of two rows predicts a label
        inputs = padded_batch(stock, side)
        assert_same_step(step(fused, inputs), step(stock, inputs))
        assert not noted(report, "has no effect") + noted(report, "put back")
        with Shapes(width=64) as shapes:
            fused(**inputs)
        assert tokens in shapes.rows and 39 not in shapes.rows


@pytest.mark.parametrize("options", [{}, {"rope": False}, {"activations": "layer"}, {"attention": False}], ids=str)
@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_tower_attends_to_all_its_images_in_one_call(kind, options, monkeypatch):
    stock, fused, counts, attend = build(kind), build(kind), [], documents.attend
    monkeypatch.setattr(
        documents, "attend", lambda *it: counts.append((it[4].causal, len(it[4].documents.bounds))) or attend(*it)
    )
    liger_dist.apply(fused, options)
    inputs = padded_batch(stock, "right")
    assert_same_step(step(fused, inputs), step(stock, inputs))
    assert ((False, 4) in counts) == options.get("attention", True)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_full_rows_need_no_dense_mask_for_an_images_block(kind, device):
    stock, fused = build(kind).to(device), build(kind).to(device)
    report, inputs = liger_dist.apply(fused), batch(stock)
    assert_same_step(step(fused, inputs), step(stock, inputs))
    with Shapes() as shapes:
        fused(**inputs)
    assert not noted(report, "dense mask") and not shapes.masks


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4", "llava"])
def test_with_lora_on_the_tower_too_and_checkpointing(kind):
    targets = r".*(layers|blocks)\.\d+\..*(\.linear|qkv|fc\d|language_model.*_proj)|.*language_model.*_proj"
    stock, fused = (with_lora(build(kind), target_modules=targets) for _ in range(2))
    report = liger_dist.apply(fused)
    for model in (stock, fused):
        model.gradient_checkpointing_enable()
    inputs = padded_batch(stock, "right")
    assert_same_step(step(fused, inputs), step(stock, inputs))
    tower = describe_layers(report)[0]
    assert not noted(report, "has no effect") and ("LoRA" in tower or "own code" not in tower)


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_batches_with_and_without_images_take_turns(kind):
    stock, fused = build(kind), build(kind)
    report, images = liger_dist.apply(fused), padded_batch(stock, "right")
    text = {name: it * (name == "attention_mask") for name, it in images.items() if it.shape == (3, 13)}
    text |= {"input_ids": images["input_ids"] % IMAGE, "labels": images["labels"]}
    for inputs in (text, images, text, images):
        assert_same_step(step(fused, inputs), step(stock, inputs))
        assert not noted(report, "has no effect")


def test_layers_that_attend_to_the_image_keep_the_padding():
    stock, fused = build("mllama"), build("mllama")
    report, inputs = liger_dist.apply(fused), padded_batch(stock, "right")
    assert_same_step(step(fused, inputs), step(stock, inputs))
    assert noted(report, "Padding is not dropped")
