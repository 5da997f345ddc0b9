"""QLoRA, with the real bitsandbytes."""

import tempfile
from unittest import mock

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import liger_dist
from liger_dist.report import fused_layers
from tests.compare import error
from tests.conftest import GPU
from tests.support import assert_same_step, noted, padded, step, tiny, with_lora

pytest.importorskip("bitsandbytes")
DEVICE = "cuda" if GPU else "cpu"


def quantised(dtype=torch.float32, device=DEVICE, **options):
    usual = {"bnb_4bit_compute_dtype": dtype, "bnb_4bit_quant_type": "nf4"}
    config = BitsAndBytesConfig(load_in_4bit=True, **usual | options)
    with tempfile.TemporaryDirectory() as folder:
        model = tiny("qwen2", hidden_size=64)
        with mock.patch("torch.distributed.is_initialized", lambda: False):  # or only rank 0 writes
            model.save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, dtype=dtype, device_map={"": device}
        )


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer", "fit"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.float32},
        {"llm_int8_skip_modules": ["lm_head", "k_proj"]},
    ],
)
def test_gradients_are_pefts(options, level):
    stock, fused = (with_lora(quantised(**options)) for _ in range(2))
    report = liger_dist.apply(fused, activations=level, strict=True)
    assert_same_step(stock, fused, **padded([11, 4], device=DEVICE))
    assert fused_layers(report) == (2, 2) and not noted(report, "unpad")


def test_as_peft_prepares_it_under_autocast():
    """That widens the stream to fp32. The projections' results keep autocast's type, as they do without it."""
    exact = with_lora(
        peft.prepare_model_for_kbit_training(quantised(torch.bfloat16, bnb_4bit_compute_dtype=torch.float32))
    )
    stock = with_lora(quantised(torch.bfloat16))
    fused = with_lora(peft.prepare_model_for_kbit_training(quantised(torch.bfloat16)))
    report, inputs = liger_dist.apply(fused), padded([64, 40, 9, 50], 64, device=DEVICE)
    assert not noted(report, "bnb_4bit_compute_dtype")
    grads = [step(exact, **inputs)[1]]
    with torch.autocast(DEVICE, torch.bfloat16):
        grads += [step(model, **inputs)[1] for model in (stock, fused)]
    right, theirs, ours = (torch.cat([grad.flatten() for grad in each.values()]) for each in grads)
    assert error(ours, right) <= 1.25 * error(theirs, right) and fused_layers(report) == (2, 2)


def test_another_type_of_computation_stays_theirs():
    fused = with_lora(quantised(bnb_4bit_compute_dtype=torch.bfloat16))
    report = liger_dist.apply(fused)
    step(fused, **padded([11, 4], device=DEVICE))
    assert noted(report, "bnb_4bit_compute_dtype") and fused_layers(report) == (0, 2)
