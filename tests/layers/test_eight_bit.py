"""Checkpoints that are stored in FP8 train under LoRA as they are."""

import copy
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import liger_dist
from liger_dist.layers.linear.eight_bit_models import pair_eight_bits
from liger_dist.layers.linear.paired import hold_in_pairs, paired_weights
from liger_dist.ops._float8 import E4M3, Blocks
from liger_dist.report import fused_layers
from tests.commands.train import stores
from tests.compare import assert_close
from tests.layers.test_float8 import SIZES, errors
from tests.support import assert_same_step, batch, noted, padded, step, tiny, with_lora

FORMATS = ["fine-grained", *["compressed-tensors"] * bool(find_spec("compressed_tensors"))]


def save_in_fp8(form, folder, kind):
    """Returns a plain model with the values that the stored bytes stand for."""
    (plain := tiny(kind, **SIZES)).save_pretrained(folder)
    plain.load_state_dict(stores.in_fp8(folder, form == "compressed-tensors"))
    return plain


def load_in_fp8(folder, dtype=torch.float32, device="cpu"):
    with (
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),  # it dequantises where there is no GPU
        mock.patch.object(torch.distributed, "is_initialized", lambda: False),  # compressed-tensors fails under gloo
    ):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map={"": device}).train()


def stored_and_plain(form, folder, kind="qwen2", dtype=torch.float32, device="cpu"):
    plain = save_in_fp8(form, folder, kind)
    return load_in_fp8(folder, dtype, device), plain.to(device, dtype)


def adapted(stored, plain):
    """With equal adapters. PEFT rounds new ones to the type of the weight beneath them."""
    stored, plain = with_lora(stored), with_lora(plain)
    plain.load_state_dict({key: it for key, it in stored.state_dict().items() if "lora" in key}, strict=False)
    return stored, plain


def in_fp8(model):
    return sum(it.dtype == E4M3 for it in model.parameters())


@pytest.mark.parametrize("kind", ["qwen2", "cohere"])  # whose layers run their own code
@pytest.mark.parametrize("level", ["lean", "layer"])
@pytest.mark.parametrize("form", FORMATS)
def test_gradients_are_those_of_the_values_that_are_stored(form, level, kind, tmp_path):
    stored, plain = adapted(*stored_and_plain(form, tmp_path, kind))
    report, _ = (liger_dist.apply(it, fp8=True, activations=level, strict=True) for it in (stored, plain))
    assert_same_step(plain, stored, **padded([11, 4, 7]))
    assert in_fp8(stored) == 14 and not noted(report, "cast up")
    assert kind == "cohere" or fused_layers(report) == (2, 2)


@pytest.mark.parametrize("form", FORMATS)
def test_linears_with_no_adapter_evaluation_generation_and_a_copy_stay_in_fp8(form, tmp_path):
    stored, plain = stored_and_plain(form, tmp_path, "cohere")
    liger_dist.apply(stored.requires_grad_(False), fp8=True)
    with torch.no_grad():
        found = stored.eval()(**batch()).logits
        assert_close(found, plain(**batch()).logits, 0.2)  # the inputs are rounded
        assert torch.equal(copy.deepcopy(stored)(**batch()).logits, found)
    assert stored.generate(batch()["input_ids"], max_new_tokens=2, min_new_tokens=2).shape == (2, 13)
    assert in_fp8(stored) == 14


@pytest.mark.parametrize("form", FORMATS)
def test_weights_in_pairs_give_the_same_step_and_outlive_remove_and_another_apply(form, tmp_path):
    stored, plain = adapted(*stored_and_plain(form, tmp_path))
    liger_dist.apply(stored, fp8=True)
    assert pair_eight_bits(stored) and len(paired_weights(stored)) == 14
    liger_dist.remove(stored)
    assert_same_step(plain, stored, **batch())
    report, _ = (liger_dist.apply(it, fp8=True, strict=True) for it in (stored, plain))
    assert_same_step(plain, stored, **padded([11, 4, 7]))
    assert fused_layers(report) == (2, 2)
    with pytest.raises(RuntimeError, match="cast to fp16; train in bf16"):
        stored.half()(**batch())


def test_every_pair_of_finite_values_survives_a_cast_to_fp32_and_back():
    codes = torch.tensor([it for it in range(256) if it % 128 != 127], dtype=torch.uint8)
    values, linear = torch.cartesian_prod(codes, codes).view(E4M3), torch.nn.Linear(2, 1)
    hold_in_pairs(linear, blocks := Blocks(values, torch.full((1, 1), 1 / 3), values.shape), torch.float32)
    assert torch.equal(linear.bfloat16().dequantised(linear.weight, torch.float32), blocks.dequantised(torch.float32))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("before_apply", [False, True])
def test_weights_that_are_cast_with_their_scales_are_refused(form, before_apply, tmp_path):
    model = with_lora(stored_and_plain(form, tmp_path)[0])
    liger_dist.apply(model.bfloat16() if before_apply else model, fp8=True)
    with pytest.raises(RuntimeError, match=r"stored in FP8, and has been cast.*leave out the cast"):
        model.bfloat16()(**batch())


def test_an_engine_is_refused_if_the_weights_would_have_to_be_saved_or_loaded_later(tmp_path):
    liger_dist.apply(model := stored_and_plain("fine-grained", tmp_path)[0], fp8=True)
    with pytest.raises(RuntimeError, match="train adapters with PEFT"):
        pair_eight_bits(model)
    with pytest.raises(RuntimeError, match="on the meta device; load the model on every rank"):
        pair_eight_bits(with_lora(model).to("meta"))
    assert in_fp8(model) == 14


def test_an_engine_that_may_cast_is_refused_for_other_weights_in_fp8(tmp_path):
    liger_dist.apply(model := with_lora(stored_and_plain("fine-grained", tmp_path)[0]), fp8=True)
    model.experts = torch.nn.Parameter(torch.zeros(2, 16, 16).to(E4M3), requires_grad=False)
    with pytest.raises(RuntimeError, match=r"experts is in FP8 and is no Linear's weight.*use DDP"):
        pair_eight_bits(model)
    assert pair_eight_bits(model, may_cast=False)


def test_compressed_tensors_own_code_runs_without_the_key_and_after_remove(tmp_path):
    pytest.importorskip("compressed_tensors")
    for options in ({}, {"fp8": True}):
        stored, plain = stored_and_plain("compressed-tensors", tmp_path)
        report = liger_dist.apply(stored, **options)
        assert bool(noted(report, "weights in FP8 are left")) == (not options)
        if options:
            liger_dist.remove(stored)
        assert_close(stored(**batch()).loss, plain(**batch()).loss, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("in_pairs", [False, True])
def test_on_a_card(form, in_pairs, tmp_path):
    models = adapted(*stored_and_plain(form, tmp_path, "llama", torch.bfloat16, "cuda"))
    liger_dist.apply(models[0], fp8=True, strict=True)
    if in_pairs:
        pair_eight_bits(models[0])
    found, right = (step(it, **padded([11, 4, 7], device="cuda"))[1] for it in models)
    assert 0.01 < torch.tensor(errors(found, right)).median() < 0.3
    assert (len(paired_weights(models[0])) if in_pairs else in_fp8(models[0])) == 14
