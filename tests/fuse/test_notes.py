"""The report says what ran, and each option or level that had no effect."""

from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForSequenceClassification

import liger_dist
from liger_dist import Config, ops
from liger_dist.config import LEVELS
from liger_dist.report import fused_layers
from scripts.sweep.meter import Meter
from tests import families
from tests.compare import assert_close
from tests.support import assert_same_step, batch, noted, packed, padded, pair, step, tiny, with_lora

ALL_LEVELS = (*LEVELS, "fit")


@pytest.mark.parametrize("level", ["keep", "lean", "mlp", "layer", "fit"])
def test_the_usual_job_has_no_note(level):
    _, fused, report = pair(options={"activations": level, "strict": True})
    step(fused, **batch())
    assert report.notes == [] and fused_layers(report) == (2, 2)


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"memory_budget": "1KiB"}, "memory_budget"),
        ({"memory_budget": 5, "activations": "layer"}, "memory_budget"),
        ({"mlp_tile_tokens": 8192}, "mlp_tile_tokens"),
        ({"loss_scratch_mib": 3, "loss": False}, "loss_scratch_mib"),
    ],
)
def test_an_option_without_effect_is_named_and_strict_still_runs(options, key):
    report = pair(options=options | {"strict": True})[2]
    assert len(noted(report, f'"{key}" has no effect')) == 1 and report.notes[0] in str(report)


def _hooked(model):
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: None)


def _replaced(model):
    norm = model.model.norm
    norm.forward = partial(type(norm).forward, norm)


def _checkpointed_by_hand(model):
    for layer in model.model.layers:
        layer.forward = lambda x, inner=layer.forward, **kw: checkpoint(partial(inner, **kw), x, use_reentrant=False)


LATE = {
    "a hook": ("lean", _hooked, ["LlamaMLP", "hook", "remove it"]),
    "float64": ("lean", lambda model: model.double(), ["bf16, fp16 or fp32"]),
    "another eps": ("lean", lambda model: setattr(model.model.norm, "variance_epsilon", 0.5), ["`apply` again"]),
    "a replaced forward": ("lean", _replaced, ["model.norm", "replaced its forward"]),
    "eval mode": ("layer", lambda model: model.eval(), ['"layer"', "model.train()"]),
    "offload without a GPU": ("offload", lambda model: None, ['"offload"', "no GPU"]),
    "a checkpoint by hand": ("fit", _checkpointed_by_hand, ['"fit"', "checkpoint"]),
}


@pytest.mark.parametrize("case", LATE)
def test_what_shows_only_in_a_call_is_noted_and_said_once(case, capsys):
    level, change, words = LATE[case]
    stock, fused, report = pair(options={"activations": level})
    assert not report.notes
    change(stock), change(fused)
    for _ in range(2):
        assert_same_step(stock, fused, **batch(), use_cache=False)
    assert noted(report, *words)
    assert capsys.readouterr().err.count(noted(report, *words)[0]) == 1
    assert ("model.norm" in report.skipped) == (case == "a replaced forward")


def _on_the_head(model):
    return model.lm_head.register_forward_hook(lambda *_: None).remove


def _in_eval_mode(model):
    return model.eval().train


def _with_checkpointing(model):
    model.gradient_checkpointing_enable()
    return model.gradient_checkpointing_disable


def _another_forward(model):
    norm, before = model.model.layers[0].input_layernorm, model.model.layers[0].input_layernorm.forward
    norm.forward = partial(type(norm).forward, norm)
    return lambda: setattr(norm, "forward", before)


def _another_eps(model):
    model.model.norm.variance_epsilon *= 4
    return lambda: setattr(model.model.norm, "variance_epsilon", model.config.rms_norm_eps)


PASSING = {
    "a hook": (lambda model: model.model.layers[0].mlp.register_forward_hook(lambda *_: None).remove, "hook"),
    "a hook on the head": (_on_the_head, "lm_head is not fused"),
    "eval mode": (_in_eval_mode, "eval mode, so it builds the logits"),
    "checkpointing": (_with_checkpointing, "checkpointing is on"),
    "a replaced forward": (_another_forward, "replaced"),
    "another eps": (_another_eps, "has changed"),
    "float64": (lambda model: model.double().float, "bf16, fp16 or fp32"),
}


@pytest.mark.parametrize("case", PASSING)
@pytest.mark.parametrize("lora", [False, True])
def test_a_note_is_withdrawn_with_its_cause_and_said_once(case, lora, capsys):
    (change, words), model = PASSING[case], tiny()
    wrapped = with_lora(model) if lora else model
    report = liger_dist.apply(wrapped)
    for _ in range(2):
        undo = change(model)
        step(wrapped, **padded([11, 4]))
        with torch.no_grad():
            wrapped(**batch())
        sentence = noted(report, words)[0]
        undo()
        step(wrapped, **padded([11, 4]))
        assert not report.notes and not report.skipped and fused_layers(report) == (2, 2)
    assert capsys.readouterr().err.count(sentence) == 1


def test_a_note_on_padding_outlasts_a_batch_that_has_none():
    _, fused, report = pair()
    for inputs in (padded([11, 4]), padded([11, 11]), batch()):
        step(fused, **inputs, use_cache=True)
        assert noted(report, '"unpad" has no effect')


def test_a_tower_is_given_no_remedy_that_is_in_place_already():
    model = families.build("qwen2_vl")
    report = liger_dist.apply(model)
    for inputs in (families.batch(model), batch(2, 11) | {"input_ids": batch()["input_ids"] % 80}):
        step(model, **inputs)
        assert noted(report, "visual") and not noted(report, "true") + noted(report, "train in one of those")
    assert not noted(liger_dist.apply(families.build("gemma3")), '"mlp": true')
    assert noted(liger_dist.apply(tiny(), mlp=False), 'set "mlp": true')


def test_a_classifier_is_not_told_to_use_a_loss_that_it_lacks():
    model = LlamaForSequenceClassification(tiny(pad_token_id=0).config).train()
    report = liger_dist.apply(model)
    step(model, **padded([11, 4]) | {"labels": torch.tensor([0, 1])})
    assert noted(report, '"unpad" has no effect') and not noted(report, "logprobs")


def test_the_count_of_whole_layers_follows_the_last_step():
    _, fused, report = pair()
    hook = fused.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
    step(fused, **batch())
    assert fused_layers(report) == (1, 2)
    hook.remove()
    step(fused, **batch())
    assert fused_layers(report) == (2, 2)


def test_torch_compile_is_noted():
    _, fused, report = pair()
    torch.compiler.reset()
    for layer in fused.model.layers:
        layer.compile(backend="eager", fullgraph=True)
    step(fused, **batch(), use_cache=False)
    assert noted(report, "torch.compile") and fused_layers(report) == (0, 2)


def kept(model, context=torch.enable_grad):
    inputs = batch(2, 64)
    with Meter() as meter, context():
        loss = model(**inputs, use_cache=False).loss
        return meter.live, loss


def with_checkpointing(**options):
    model = tiny(num_hidden_layers=4)
    model.gradient_checkpointing_enable(**options)
    return model


def test_transformers_checkpointing_keeps_what_stock_keeps_and_skips_the_last_gemm():
    stock, fused, flops = with_checkpointing(), with_checkpointing(), []
    report = liger_dist.apply(fused, loss=False)
    assert noted(report, "checkpointing is on") and kept(fused)[0] <= kept(stock)[0]
    for model in (fused, stock):
        with Meter() as meter:
            step(model, **batch())
        flops.append(meter.flops)
    assert flops[0] <= flops[1] and fused_layers(report) == (4, 4)
    assert_same_step(stock, fused, **batch())


@pytest.mark.parametrize("level", ALL_LEVELS)
def test_a_level_that_is_asked_for_takes_the_place_of_checkpointing(level):
    checkpointed, plain = with_checkpointing(), tiny(num_hidden_layers=4)
    report = liger_dist.apply(checkpointed, activations=level)
    liger_dist.apply(plain, activations=level)
    assert noted(report, level, "checkpointing") and kept(checkpointed)[0] == kept(plain)[0]


def test_checkpointing_with_options_of_its_own_stays():
    options = {"gradient_checkpointing_kwargs": {"use_reentrant": False, "determinism_check": "none"}}
    stock, fused = with_checkpointing(**options), with_checkpointing(**options)
    report = liger_dist.apply(fused)
    assert_same_step(stock, fused, **batch())
    assert noted(report, "options of its own")


@pytest.mark.parametrize("rows", ["right", "left", "packed", "right, with a softcap"])
@pytest.mark.parametrize("cause", ["options", "reentrant", "hooks"])
def test_checkpointing_that_stays_still_runs_on_padded_and_packed_rows(cause, rows):
    options = {"use_reentrant": cause == "reentrant"} | ({} if cause == "hooks" else {"preserve_rng_state": True})
    inputs = packed([50, 14, 64], 2) if rows == "packed" else padded([64, 50], 64, rows.partition(",")[0])
    stock, fused, report = pair("gemma2" if "softcap" in rows else "llama", num_hidden_layers=4)
    live = []
    for model in (stock, fused):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
        model(**inputs)  # what is built once doesn't count
        with Meter() as meter, HOOKS["own"]() if cause == "hooks" else torch.enable_grad():
            loss = model(**inputs).loss
            live.append(meter.live)
        loss.backward()
    assert live[1] <= live[0] and noted(report, "stays in place")
    for found, wanted in zip(fused.parameters(), stock.parameters(), strict=True):
        assert_close(found.grad, wanted.grad)


HOOKS = {
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "own": lambda: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor),
}


@pytest.mark.parametrize("level", ALL_LEVELS)
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("hooks", HOOKS)
def test_under_foreign_hooks_no_level_keeps_more_than_stock(hooks, checkpointed, level):
    stock, fused = (with_checkpointing() if checkpointed else tiny() for _ in range(2))
    report = liger_dist.apply(fused, activations=level, loss=False)
    (theirs, right), (ours, loss) = kept(stock, HOOKS[hooks]), kept(fused, HOOKS[hooks])
    assert ours <= theirs
    assert bool(noted(report, "saved-tensor hooks")) == (checkpointed or level in ("layer", "offload", "fit"))
    (right + loss).backward()
    for found, wanted in zip(fused.parameters(), stock.parameters(), strict=True):
        assert_close(found.grad, wanted.grad)


def test_training_one_matrix_keeps_no_more_than_stock():
    stock, fused, _ = pair(options={"loss": False})
    for model in (stock, fused):
        model.requires_grad_(False).model.layers[-1].mlp.down_proj.requires_grad_(True)
    assert kept(fused)[0] <= kept(stock)[0]
    assert_same_step(stock, fused, **batch())


@pytest.mark.parametrize("level", ALL_LEVELS)
@pytest.mark.parametrize("cache", [None, False, True])
def test_packed_rows_give_one_loss_at_every_level(level, cache):
    stock, fused, report = pair(options={"activations": level})
    inputs = batch(2, 12) | {"position_ids": torch.tensor([[*range(5), *range(7)], [*range(12)]])}
    assert_close(fused(**inputs, use_cache=cache).loss, stock(**inputs, use_cache=bool(cache)).loss)
    assert bool(noted(report, "A packed row gets no key-value cache")) == (cache is None)


def test_numpys_numbers_in_the_options():
    given = {"loss": np.True_, "loss_scratch_mib": np.float32(0.5), "mlp_tile_tokens": np.int64(4)}
    config = Config.parse(given, memory_budget=np.uint32(2**20), activations=np.str_("mlp"))
    assert config == Config(loss_scratch_mib=Fraction(1, 2), mlp_tile_tokens=4, memory_budget=2**20, activations="mlp")
    assert [type(value) for value in (config.loss, config.mlp_tile_tokens)] == [bool, int]
    with pytest.raises(ValueError, match="positive integer"):
        Config(mlp_tile_tokens=np.True_)


@pytest.mark.parametrize("number", [np.float32, np.float64, np.float16, Fraction])
def test_numpys_numbers_in_an_ops_options(device, number):
    hidden, weight, target = (
        torch.randn(6, 8, device=device),
        torch.randn(9, 8, device=device),
        torch.arange(6).to(device),
    )
    options = {"label_smoothing": 0.125, "z_loss": 0.25, "scale": 0.5, "softcap": 4.0}
    given = {key: number(value) for key, value in options.items()} | {"ignore_index": np.int64(2)}
    right = ops.linear_cross_entropy(hidden, weight, target, **options, ignore_index=2)
    assert torch.equal(ops.linear_cross_entropy(hidden, weight, target, **given), right)
    assert torch.equal(ops.rms_norm(hidden, None, number(0.5)), ops.rms_norm(hidden, None, 0.5))


@pytest.mark.parametrize("kind", ["granite", "gemma2", "cohere"])
@pytest.mark.parametrize("number", [np.float32, np.float64])
def test_numpys_numbers_in_a_models_config(kind, number):
    stock, fused = tiny(kind), tiny(kind)
    for owner in (*fused.modules(), fused.config):
        for name, value in vars(owner).items():
            if type(value) is float or (type(value) is int and name in ("head_dim", "in_features", "vocab_size")):
                vars(owner)[name] = number(value) if type(value) is float else np.int64(value)
    report, right = liger_dist.apply(fused), liger_dist.apply(plain := tiny(kind))
    assert_same_step(stock, fused, **batch())
    step(plain, **batch())
    assert str(report) == str(right) and not report.skipped
