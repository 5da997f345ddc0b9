"""A sample of the sweep, and proof that the sweep sees a fault."""

from collections import Counter

import pytest

import liger_dist
from scripts.sweep.compare import Result, check
from scripts.sweep.page import FAMILIES, page

ALL = ["loss", "norm", "mlp", "rope"]
MOE = [*ALL, "experts"]
SAMPLE = {
    "cohere2": ALL,
    "deepseek_v2": MOE,
    "gemma4_text": ALL,
    "glm4_moe": MOE,
    "granitemoe": MOE,
    "lfm2": ALL,
    "olmo2": ALL,
    "qwen3_next": MOE,
    "stablelm": ALL,
    "bitnet": ["loss", "norm", "rope"],
    "gpt_neox": ALL,
    "gpt_oss": MOE,
    "gptj": ALL,
    "nanochat": ALL,
    "gpt2": ["loss", "norm"],
    "opt": ["loss", "norm"],
}


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_type_is_fused_and_equals_stock(model_type):
    result = check(model_type)
    assert (result.status, result.detail, result.fused) == ("same", "", SAMPLE[model_type])


@pytest.mark.parametrize(
    ("model_type", "module"), [("cpmant", "CpmAntDenseGatedACT"), ("dbrx", "DbrxExpertGLU"), ("jetmoe", "JetMoeMoE")]
)
def test_a_gate_in_an_unknown_form_is_left_alone_and_reported(model_type, module):
    result = check(model_type)
    assert result.status == "same"
    assert "no form of gated MLP" in result.skipped[module]


def test_a_gradient_that_is_a_little_off_is_a_difference(monkeypatch):
    rms_norm = liger_dist.ops.rms_norm

    def skewed(x, weight, *args, **kwargs):
        return rms_norm(x, weight + 0.001 * (weight - weight.detach()), *args, **kwargs)

    monkeypatch.setattr(liger_dist.ops, "rms_norm", skewed)
    result = check("llama")
    assert result.status == "differs"
    assert "norm.weight" in result.detail


def test_gradients_in_another_order_are_a_difference(monkeypatch):
    monkeypatch.setattr("liger_dist.layers.sublayers.set_gradient_order", lambda *_: None)
    result = check("llama")
    assert result.status == "differs"
    assert "arrives in the turn of" in result.detail


def test_the_page_has_a_row_for_each_type():
    results = [
        Result("one", "same", fused=["loss", "rope"], skipped={"OneMLP": "it applies dropout"}),
        Result("two", "untested"),
    ]
    text = page(results, Counter(loss=1, rope=1), 0.5)
    assert "| `one` | loss, rope | 0 of 0 |  | `OneMLP`: it applies dropout |" in text
    assert text.endswith("`two`\n")


def test_the_page_opens_with_what_the_sweep_found_for_twenty_families():
    results = [
        Result("llama", "same", fused=ALL, whole=(4, 4), uneven=["right", "left", "packed"]),
        Result("glm4_moe", "same", fused=["loss", "experts"], whole=(1, 4), uneven=["right"], dense="it has a bias"),
        Result("qwen3", "untested"),
    ]
    opening = page(results, Counter(), 0.5).partition("\n## ")[0]
    assert len(FAMILIES) == opening.count("` | ") == 20
    assert "| `llama` | loss, norm, mlp, rope | all | right and left | yes |" in opening
    assert "([with limits](#by-model-type)) | `glm4_moe` | loss, experts | some | right | no |" in opening
    assert "| `qwen3` | not tested |" in opening
