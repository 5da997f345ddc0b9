"""Checkpoints that are stored in FP8 train under LoRA as they are."""

import copy
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import liger_dist
from liger_dist.ops._float8 import E4M3
from liger_dist.report import fused_layers
from tests.commands.train import stores
from tests.compare import assert_close
from tests.layers.test_float8 import SIZES, errors
from tests.support import assert_same_step, batch, noted, padded, step, tiny, with_lora

pytest.importorskip("compressed_tensors")
FORMATS = ["fine-grained", "compressed-tensors"]


def stored_and_plain(form, folder, kind="qwen2", dtype=torch.float32, device="cpu"):
    """The second has the values that the first one's bytes stand for."""
    (plain := tiny(kind, **SIZES)).save_pretrained(folder)
    plain.load_state_dict(stores.in_fp8(folder, form == "compressed-tensors"))
    # transformers would dequantise the fine-grained format where there is no GPU.
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        stored = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map={"": device}).train()
    return stored, plain.to(device, dtype)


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


def test_compressed_tensors_own_code_runs_without_the_key_and_after_remove(tmp_path):
    for options in ({}, {"fp8": True}):
        stored, plain = stored_and_plain("compressed-tensors", tmp_path)
        report = liger_dist.apply(stored, **options)
        assert bool(noted(report, "weights in FP8 are left")) == (not options)
        if options:
            liger_dist.remove(stored)
        assert_close(stored(**batch()).loss, plain(**batch()).loss, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMATS)
def test_on_a_card(form, tmp_path):
    models = adapted(*stored_and_plain(form, tmp_path, "llama", torch.bfloat16, "cuda"))
    liger_dist.apply(models[0], fp8=True, strict=True)
    found, right = (step(it, **padded([11, 4, 7], device="cuda"))[1] for it in models)
    assert 0.01 < torch.tensor(errors(found, right)).median() < 0.3 and in_fp8(models[0]) == 14
