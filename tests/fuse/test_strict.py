"""Under `strict`, an option that is on and cannot be carried out is an error, whether or not the entry names it."""

import re
from functools import partial

import pytest
import torch
from torch import nn
from transformers import LlamaForSequenceClassification

import liger_dist
from liger_dist.fuse.apply import report_of
from tests.compare import assert_close
from tests.head.patterns import is_lazy
from tests.support import (
    assert_same_step,
    batch,
    gradients_of,
    packed,
    padded,
    pair,
    step,
    tiny,
    with_lora,
)


def hooked(path):
    return lambda model: model.get_submodule(path).register_forward_hook(lambda *_: None)


def own_forward(model):
    model.model.norm.forward = partial(type(model.model.norm).forward, model.model.norm)


def eager_experts(model):
    model.set_experts_implementation("eager")


def eager_attention(model):
    model.set_attn_implementation("eager")


def turned_off(error):
    """The options that the error offers to do without."""
    found = re.findall(r'To run without it, set "(\w+)": "?(\w+)', str(error.value))
    return {key: value != "false" and value for key, value in found}


AT_APPLY = {
    "norm": ("llama", own_forward, "norm", "replaced its forward"),
    "gated MLP": ("llama", hooked("model.layers.1.mlp.act_fn"), "mlp", "hook"),
    "ungated MLP": ("arcee", hooked("model.layers.1.mlp.act_fn"), "mlp", "hook"),
    "experts": ("mixtral", eager_experts, "experts", "drop experts_implementation"),
    "head": ("llama", hooked("lm_head"), "loss", "hook"),
}
IN_A_STEP = {name: (*case, batch()) for name, case in AT_APPLY.items()} | {
    "cache": ("llama", nn.Module.train, "unpad", "pass use_cache=False", padded([11, 4]) | {"use_cache": True}),
    "eager attention": ("llama", eager_attention, "attention", 'attn_implementation="sdpa"', packed([5, 6])),
}


@pytest.mark.parametrize("case", AT_APPLY)
def test_apply_names_the_cause_and_a_remedy_that_works(case):
    kind, change, option, words = AT_APPLY[case]
    change(stock := tiny(kind)), change(fused := tiny(kind))
    for named in ({}, {option: True}):
        with pytest.raises(ValueError, match=words) as error:
            liger_dist.apply(fused, strict=True, **named)
        assert turned_off(error) == {option: False} and report_of(fused) is None
    liger_dist.apply(fused, strict=True, **{option: False})
    assert_same_step(stock, fused, **batch())


@pytest.mark.parametrize("case", IN_A_STEP)
def test_a_training_step_does_the_same_and_evaluation_runs(case):
    kind, change, option, words, inputs = IN_A_STEP[case]
    stock, fused, _ = pair(kind, {"strict": True})
    change(stock), change(fused)
    with torch.no_grad():
        assert_close(fused(**inputs).loss, stock(**inputs).loss)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=words) as error:
            fused(**inputs)
    assert turned_off(error) == {option: False}
    assert_close(fused.eval()(**inputs, skip_logits=True).loss, stock(**inputs).loss)
    liger_dist.apply(fused.train(), strict=True, **{option: False})
    assert_same_step(stock, fused, 2e-5, **inputs)


def test_apply_lists_every_cause_once():
    model = tiny("mixtral")
    own_forward(model), eager_experts(model), hooked("lm_head")(model)
    with pytest.raises(ValueError, match='"strict" is set') as error:
        liger_dist.apply(model, strict=True)
    assert turned_off(error).keys() == {"norm", "experts", "loss"} and str(error.value).count("\n") == 3


def test_a_step_that_builds_logits_is_an_error_unless_it_asks_for_them():
    fused, ids = pair(options={"strict": True})[1], batch()["input_ids"]
    with pytest.raises(RuntimeError, match=r'needs them whole.*"loss": false'):
        fused(ids).logits.std()
    assert_close(fused(ids, skip_logits=False).logits, tiny()(ids).logits)


@pytest.mark.parametrize("level", ["layer", "fit"])
def test_a_level_that_is_not_reached(level):
    stock, fused, _ = pair(options={"strict": True, "activations": level})
    with pytest.raises(RuntimeError, match=f'does not run at "{level}".*use_cache=False') as error:
        fused(**batch(), use_cache=True)
    with torch.autograd.graph.save_on_cpu(), pytest.raises(RuntimeError, match="saved-tensor hooks"):
        fused(**batch())
    fused.model.layers[0].eval()
    assert_same_step(stock, fused, **batch())
    liger_dist.apply(fused.train(), strict=True, **turned_off(error))
    with torch.autograd.graph.save_on_cpu():
        assert_same_step(stock, fused, **batch(), use_cache=True)


def test_tiles_that_cannot_be_cut():
    stock, fused, _ = pair(options={"strict": True, "activations": "mlp", "mlp_tile_tokens": 11})
    hooked("model.layers.0.mlp.up_proj")(fused)
    assert_same_step(stock, fused, **batch(1))
    with pytest.raises(RuntimeError, match=r'not in tiles.*hook.*raise "mlp_tile_tokens"'):
        fused(**batch(2))


@pytest.mark.parametrize("options", [{}, {"loss": False}, {"attention": False}, {"activations": "offload"}], ids=str)
def test_the_usual_job_runs(options):
    stock, fused = (with_lora(tiny()) for _ in range(2))
    liger_dist.apply(fused, strict=True, **options)
    for inputs in (padded([11, 4]), padded([11, 4], side="left"), packed([5, 6]), batch()):
        assert_same_step(stock, fused, **inputs)
    prompt = {"input_ids": batch()["input_ids"], "attention_mask": padded([11, 4], side="left")["attention_mask"]}
    assert torch.equal(*(it.generate(**prompt, max_new_tokens=2, do_sample=False) for it in (stock, fused)))


@pytest.mark.parametrize("change", [eager_attention, hooked("model.layers.0")], ids=["eager", "hook"])
def test_a_batch_with_nothing_to_drop_or_keep_apart_is_no_error(change):
    stock, fused, _ = pair(options={"strict": True})
    change(stock), change(fused)
    assert_same_step(stock, fused, **padded([11, 11]), use_cache=True)


def test_a_classifier_lacks_no_loss_and_an_unknown_model_may():
    def classifier():
        config = tiny(pad_token_id=0).config
        return with_lora(LlamaForSequenceClassification(config), task_type="SEQ_CLS", target_modules=["q_proj"])

    liger_dist.apply(fused := classifier(), strict=True)
    assert_same_step(classifier(), fused, **batch() | {"labels": torch.tensor([0, 1])})
    with pytest.raises(ValueError, match=r'get_output_embeddings.*"loss": false'):
        liger_dist.apply(nn.ModuleList([tiny().model, nn.Linear(32, 100)]), strict=True)


def test_a_model_that_trains_with_some_modules_in_eval_mode_is_held_to_it():
    fused = pair(options={"strict": True})[1]
    hooked("model.layers.0.mlp.act_fn")(fused), fused.model.layers[0].mlp.eval()
    with pytest.raises(RuntimeError, match='"mlp": false'):
        fused(**batch())


def test_under_the_compiler_padding_and_budgets_are_errors_and_the_rest_is_not():
    torch.compiler.reset()
    stock, fused, _ = pair(options={"strict": True}, num_hidden_layers=1)
    fused.compile(backend="eager")
    assert_close(step(fused, **padded([11, 11]))[0].loss, stock(**padded([11, 11])).loss)
    with pytest.raises(RuntimeError, match=r'drop torch\.compile.*"unpad": false'):
        fused(**padded([11, 4]))
    fused = pair(options={"strict": True, "activations": "fit"}, num_hidden_layers=1)[1]
    fused.model.layers[0].compile(backend="eager")
    with pytest.raises(RuntimeError, match=r'does not run at "fit".*drop torch\.compile'):
        fused(**batch())


@pytest.mark.parametrize("before", [None, {"activations": "layer", "loss": False}, {"experts": False}], ids=str)
def test_a_refused_apply_leaves_the_model_as_it_was_even_before_a_backward(before):
    stock, fused, inputs = tiny("mixtral"), tiny("mixtral"), padded([11, 4])
    eager_experts(stock), eager_experts(fused)
    report = before and liger_dist.apply(fused, before)
    loss, states = fused(**inputs).loss, [dict(vars(module)) for module in fused.modules()]
    with pytest.raises(ValueError, match='"strict" is set'):
        liger_dist.apply(fused, strict=True, activations="keep")
    assert [vars(module) for module in fused.modules()] == states and report_of(fused) is report
    found, right = gradients_of(fused, loss), gradients_of(stock, stock(**inputs).loss)
    for name, value in right.items():
        assert_close(found[name], value, 1e-5, name)
    output = assert_same_step(stock, fused, **inputs)
    assert is_lazy(output.logits) == (before == {"experts": False})
