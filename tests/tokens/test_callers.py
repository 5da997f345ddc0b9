"""Classifiers drop their padding by default, and any caller of a trunk may with `"unpad": "always"`."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

import liger_dist
from scripts.sweep.shrink import loaded_back, randomise
from tests.compare import assert_close
from tests.support import Shapes, assert_same_step, gradients_of, noted, padded, pair, with_lora

SIZES = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def build(auto, kind="llama", **settings):
    torch.manual_seed(0)
    model = auto.from_config(AutoConfig.for_model(kind, **SIZES | NO_DROPOUT | settings))
    randomise(model)
    return loaded_back(model)


def rows(side="right", lengths=(11, 3, 6)):
    inputs = padded(lengths, side=side)
    return {"input_ids": inputs["input_ids"] * inputs["attention_mask"], "attention_mask": inputs["attention_mask"]}


def assert_same(stock, fused, loss):
    right, found = (gradients_of(model, loss(model)) for model in (stock, fused))
    floor = 1e-6 * max(it.norm() for it in right.values())  # a key's bias has no gradient but rounding
    assert found.keys() == right.keys()
    for name, wanted in right.items():
        assert (found[name] - wanted).norm() <= 2e-5 * wanted.norm() + floor, name


def drops(model, inputs):
    with Shapes() as shapes:
        model(**inputs)
    return inputs["input_ids"].numel() not in shapes.rows


@pytest.mark.parametrize("level", ["lean", "layer"])
@pytest.mark.parametrize(
    ("kind", "side"), [("llama", "right"), ("llama", "left"), ("qwen3", "left"), ("bert", "right")]
)
def test_a_classifier_drops_its_padding_from_the_first_step(kind, side, level):
    stock, fused = (build(AutoModelForSequenceClassification, kind, num_labels=3) for _ in range(2))
    report, inputs = liger_dist.apply(fused, activations=level), rows(side)
    assert_same(stock, fused, lambda model: model(**inputs, labels=torch.tensor([0, 2, 1])).loss)
    assert not noted(report, "has no effect") and drops(fused, inputs)


def test_a_reward_model_with_lora_and_no_labels():
    options = {"task_type": "SEQ_CLS"}
    stock, fused = (with_lora(build(AutoModelForSequenceClassification, num_labels=1), **options) for _ in range(2))
    report, inputs = liger_dist.apply(fused, strict=True), rows()
    assert_same(stock, fused, lambda model: model(**inputs).logits.diff(dim=0).sigmoid().sum())
    with torch.no_grad():
        assert_close(fused.eval()(**inputs).logits, stock.eval()(**inputs).logits)
    assert not noted(report, "has no effect")


@pytest.mark.parametrize("how", ["other ids at the padding", "embeddings", "no pad token"])
def test_a_classifier_that_reads_a_position_at_the_padding_keeps_it(how):
    pad = None if how == "no pad token" else 0
    stock, fused = (build(AutoModelForSequenceClassification, pad_token_id=pad) for _ in range(2))
    report, inputs = liger_dist.apply(fused), rows(lengths=[6] if pad is None else [11, 6])
    if how == "embeddings":
        inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids")).detach()
    elif pad is not None:
        inputs["input_ids"][1, 6:9] = 5
    assert_same(stock, fused, lambda model: model(**inputs).logits.square().sum())
    assert noted(report, "Padding is not dropped")


def test_a_classifier_of_tokens_keeps_it():
    stock, fused = (build(AutoModelForTokenClassification, classifier_dropout=0.0) for _ in range(2))
    report, inputs = liger_dist.apply(fused), rows()
    assert_same(stock, fused, lambda model: model(**inputs).logits.square().sum())
    assert noted(report, "Padding is not dropped")


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_always_gives_a_bare_trunk_zeros_at_the_padding_and_stocks_values_elsewhere(kind, side):
    stock, fused = (build(AutoModel, kind) for _ in range(2))
    inputs, weights = rows(side), torch.randn(3, 11, 32)
    real = inputs["attention_mask"][..., None]
    report = liger_dist.apply(fused)
    fused(**inputs)
    assert noted(report, "Padding is not dropped", '"always"')
    report = liger_dist.apply(fused, unpad="always")
    assert_same(stock, fused, lambda model: (model(**inputs).last_hidden_state * real * weights).sum())
    assert drops(fused, inputs) and noted(report, "zeros") and not noted(report, "has no effect")
    outputs = (model(**inputs, output_hidden_states=True) for model in (stock, fused))
    for right, found in zip(*(it.hidden_states for it in outputs), strict=True):
        assert_close(found, right * real)


@pytest.mark.parametrize("side", ["right", "left"])
def test_always_leaves_a_language_models_loss_and_its_real_logits_as_they_are(side):
    (stock, fused, _), inputs = pair(options={"unpad": "always"}), padded([11, 3, 6], side=side)
    assert_same_step(stock, fused, **inputs)
    real = inputs["attention_mask"].bool()
    right, found = (model.eval()(**inputs) for model in (stock, fused))
    assert_close(found.loss, right.loss), assert_close(found.logits[real], right.logits[real])
    assert drops(fused, inputs)
    given = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    assert torch.equal(*(it.generate(**given, max_new_tokens=3, do_sample=False) for it in (stock, fused)))


def test_another_word_is_refused():
    with pytest.raises(ValueError, match='true, false or "always"'):
        liger_dist.Config(unpad="yes")
