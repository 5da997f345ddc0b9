"""`liger-dist check`."""

import json
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoModelForTokenClassification
from typer.testing import CliRunner

from liger_dist import ops
from liger_dist.commands.check import subject
from liger_dist.commands.cli import app
from liger_dist.head import call as head_call
from tests.commands.train.stores import rewrite
from tests.engines.support import ROOT, environment
from tests.support import tiny


def check(model, *flags, status=0, length=24):
    arguments = ["check", "--model", model, "--seq-len", length, *flags]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def saved(folder, kind="llama", **settings):
    tiny(kind, **settings).save_pretrained(folder / "model")
    return folder / "model"


def config(folder, entry=True, **more):
    (folder / "ds.json").write_text(json.dumps({"liger_dist": entry, **more}))
    return "--config", folder / "ds.json"


@pytest.mark.parametrize("kind", ["llama", "gemma2", "granite", "mixtral", "qwen3"])
def test_a_right_model_passes_in_fp32_and_bf16(kind, tmp_path):
    printed = check(saved(tmp_path, kind, attention_dropout=0.1), "--config", ROOT / "configs/zero3_auto.json")
    for words in ("fused    loss    1 x lm_head", "the model itself", "\nfloat32", "\nbfloat16", "\nOK"):
        assert words in printed


@pytest.mark.parametrize(
    ("kind", "labels"),
    [
        (AutoModelForSequenceClassification, 1),
        (AutoModelForSequenceClassification, 3),
        (AutoModelForTokenClassification, 3),
    ],
)
def test_a_classifier_is_checked_with_its_own_head(kind, labels, tmp_path):
    model = kind.from_config(tiny(num_labels=labels).config)
    model.save_pretrained(tmp_path)
    printed = check(tmp_path)
    assert f"the model itself, as a {type(model).__name__}" in printed and "logits are built" not in printed
    assert f"OK: the loss and all {len(list(model.parameters()))} gradients" in printed


@pytest.mark.skipif(torch.cuda.is_available(), reason="a card keeps so small a model in 16 bits")
def test_the_error_of_fp8_is_printed_and_is_no_mismatch(tmp_path):
    printed = check(saved(tmp_path), "--fp8")
    without, rounded = (float(re.search(rf"  {it} FP8 +\S+ +(\S+)", printed)[1]) for it in ("without", "with"))
    assert without < 1e-5 and 0.01 < rounded < 0.5 and "OK: without FP8" in printed


def test_a_head_of_its_own_under_a_tying_config_is_checked_as_it_loads(tmp_path):
    expected = re.search(r"stock +\S+", check(saved(tmp_path)))[0]
    assert expected in check(rewrite(tmp_path / "model", tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"architectures": ["LlamaForQuestionAnswering"]}, "is a LlamaForQuestionAnswering, which is neither"),
        ({"architectures": ["MyRewardModel"]}, "is a MyRewardModel, which is neither"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "have no score.weight"),
    ],
)
def test_a_model_that_cannot_be_built_as_it_was_saved_is_refused(settings, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        check(rewrite(saved(tmp_path), **settings))


def test_noise_that_would_hide_any_fault_is_no_ok(tmp_path, monkeypatch):
    monkeypatch.setattr(subject, "_without_dropout", lambda config: config)
    with pytest.raises(ValueError, match="no comparison would show a fault"):
        check(saved(tmp_path, attention_dropout=0.5))


def test_a_router_whose_choice_a_rounding_tips_is_no_mismatch(tmp_path):
    model = tiny("mixtral")
    for layer in model.model.layers:  # near ties for every token
        layer.mlp.gate.weight.data = layer.mlp.gate.weight[:1] + 0.01 * layer.mlp.gate.weight
    model.save_pretrained(tmp_path / "model")
    printed = check(tmp_path / "model", *config(tmp_path, {"activations": "layer"}, bf16={"enabled": True}))
    errors = re.findall(r"^  (?:stock|fused) +\S+ +\S+ +(\S+)", printed[printed.index("float32") :], re.M)
    assert len(errors) == 4 and max(map(float, errors)) < 0.05


def test_it_shows_the_memory_and_time_of_both(tmp_path):
    entry = {"loss_scratch_mib": 1, "activations": "layer"}
    flags = config(tmp_path, entry, fp16={"enabled": True})
    printed = check(saved(tmp_path, vocab_size=8000), *flags, length=128)
    rows = [list(map(float, row.split())) for row in re.findall(r"^  (?:stock|fused)  +(\d.*\d)$", printed, re.M)]
    assert "\nfloat16" in printed and len(rows) == 4
    (*_, stock_mib, stock_ms), (*_, fused_mib, fused_ms) = rows[:2]
    logits = 2 * 128 * 8000 * 4 / 2**20
    assert fused_mib < logits < 2 * logits < stock_mib and min(stock_ms, fused_ms) > 0


def with_gradient_times(factor, op):
    def wrong(*args, **kwargs):
        result = op(*args, **kwargs)
        if result.requires_grad:
            result.register_hook(lambda grad: grad * factor)
        return result

    return wrong


@pytest.mark.parametrize("factor", [1.001, 0.0, float("nan")])
def test_a_right_loss_with_a_wrong_gradient_fails(factor, tmp_path, monkeypatch):
    monkeypatch.setattr(head_call, "head_cross_entropy", with_gradient_times(factor, head_call.head_cross_entropy))
    assert "MISMATCH" in check(saved(tmp_path), *config(tmp_path, bf16={"enabled": True}), status=1)
    assert "OK" in check(tmp_path / "model", *config(tmp_path, {"loss": False}))


def test_a_wrong_loss_with_a_right_gradient_fails(tmp_path, monkeypatch):
    right = head_call.head_cross_entropy
    monkeypatch.setattr(head_call, "head_cross_entropy", lambda *args, **kwargs: right(*args, **kwargs) + 0.001)
    assert "  loss: error" in check(saved(tmp_path), status=1)


def test_a_norm_that_is_wrong_only_in_16_bits_fails(tmp_path, monkeypatch):
    right = ops.rms_norm
    wrong = with_gradient_times(1.3, right)
    monkeypatch.setattr(ops, "rms_norm", lambda x, *a, **k: (wrong if x.dtype == torch.bfloat16 else right)(x, *a, **k))
    entry = {"activations": "keep", "mlp": False, "rope": False}
    check(saved(tmp_path), *config(tmp_path, entry))
    assert "MISMATCH" in check(tmp_path / "model", *config(tmp_path, entry, bf16={"enabled": True}), status=1)


def test_a_model_without_weights_keeps_a_layer_of_each_kind(tmp_path):
    kinds = ["sliding_attention"] * 2 + ["full_attention"] * 4
    tiny("gemma2", num_hidden_layers=6, layer_types=kinds).config.save_pretrained(tmp_path)
    printed = check(tmp_path)
    assert "mlp     6 x" in printed and "random weights (3 layers" in printed and "weights can't be read" in printed


def test_a_model_that_is_too_large_is_shrunk_until_it_fits(tmp_path, monkeypatch):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    AutoConfig.for_model("llama", **sizes, vocab_size=128256, pad_token_id=128004).save_pretrained(tmp_path)
    monkeypatch.setattr(subject.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 3e8}))
    printed = check(tmp_path, length=8)
    assert "mlp    32 x" in printed and "(2 layers" in printed and "too large" in printed and "\nOK" in printed


@pytest.mark.parametrize(
    "entry, more, cause",
    [
        ({"activations": "laer"}, {}, 'did you mean "layer"'),
        (None, {}, "nothing to check"),
        (False, {}, "nothing to check"),
        (True, {"zero_optimization": {"overlap_com": True}}, 'did you mean "overlap_comm"'),
        (True, {"zero_optimization": {"stage": 4}}, '"stage"'),
        (True, {"bf16": True}, "must be an object"),
        (True, {"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both"),
    ],
)
def test_a_bad_config_is_refused_before_the_model_is_read(entry, more, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        check(tmp_path / "no model", *config(tmp_path, entry, **more))


def test_strict_refuses_what_is_skipped(tmp_path):
    with pytest.raises(ValueError, match='"strict" is set'):
        check(saved(tmp_path, hidden_act="tanh"), *config(tmp_path, {"strict": True}))


def test_the_command_ends_with_one_line_and_status_2_on_bad_input(tmp_path):
    command = [sys.executable, "-m", "liger_dist", "check", "--model", "none", *config(tmp_path, {"los": True})]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and 'did you mean "loss"' in done.stderr
