"""The Trainer hooks, in one process with no engine."""

import copy
import cProfile
import functools
import inspect
import math
import subprocess
import sys

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainerCallback, TrainingArguments

import liger_dist
from tests.engines.support import ROOT, environment
from tests.head.patterns import is_lazy
from tests.integrations.cases import rows
from tests.support import batch, pair, tiny


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def trainer_of(model, folder, **more):
    arguments = TrainingArguments(folder, max_steps=2, save_strategy="no", disable_tqdm=True, **more)
    return Trainer(model, arguments, train_dataset=rows(16, 0), eval_dataset=rows(4, 1))


def test_a_forward_that_is_put_over_ours_is_said_once(tmp_path, capsys):
    _, model, report = pair(vocab_size=200)
    model.forward = functools.partial(type(model).forward, model)
    trainer_of(model, tmp_path).train()
    assert capsys.readouterr().err.count("a fused loss of its own") == 1 and "lm_head" in report.skipped


def test_the_parameters_are_counted_once_for_each_change(tmp_path, monkeypatch):
    model, inputs, calls = tiny(vocab_size=200), batch(), []
    liger_dist.apply(model)
    trainer, count = trainer_of(model, tmp_path), type(model).num_parameters
    monkeypatch.setattr(type(model), "num_parameters", lambda *args, **kw: calls.append(0) or count(*args, **kw))
    changes = [
        lambda: None,
        lambda: model.model.layers[0].add_module("more", torch.nn.Linear(3, 5)),
        lambda: setattr(model.model.layers[0].more.weight, "data", torch.ones(2, 3)),
        lambda: setattr(model.model.layers[0].more, "bias", None),
        lambda: model.model.layers.pop(1),
    ]
    for done, change in enumerate(changes, 1):
        change()
        right = 6 * inputs["input_ids"].numel() * count(model, exclude_embeddings=True)
        assert [trainer.floating_point_ops(inputs) for _ in range(3)] == [right] * 3 and len(calls) == done


class CountsItsModes(torch.nn.Module):
    calls = 0

    def train(self, mode=True):
        self.calls += 1
        return super().train(mode)


@pytest.mark.parametrize("loaded", [False, True])
def test_a_step_does_not_set_the_mode_that_the_model_has(loaded, tmp_path, monkeypatch):
    model = tiny(vocab_size=200)
    if loaded:  # which may switch hub kernels on
        model.save_pretrained(tmp_path)
        model = type(model).from_pretrained(tmp_path)
    liger_dist.apply(model)
    (trainer := trainer_of(model, tmp_path)).train()
    with cProfile.Profile() as profile:
        trainer.training_step(model, batch(device=model.device))
    called = {entry.code for entry in profile.getstats()}
    assert torch.Tensor.backward.__code__ in called and torch.nn.Module.train.__code__ not in called


def test_each_step_finds_every_module_in_training_mode(tmp_path):
    model, seen, added = tiny(vocab_size=200), [], CountsItsModes()
    liger_dist.apply(model)
    layer = model.model.layers[0]
    changes = [list, list, layer.mlp.eval, lambda: layer.add_module("new", torch.nn.Dropout().eval()), model.eval]
    changes += [lambda: layer.add_module("added", added), list]

    class Changes(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            changes[state.global_step]()

    def look(*_):
        seen.append(all(it.training for it in model.modules()) and "train" not in vars(model))

    model.register_forward_pre_hook(look)
    trainer = trainer_of(model, tmp_path)
    trainer.args.max_steps = len(changes)
    trainer.add_callback(Changes())
    trainer.train()
    assert seen == [True] * len(changes) and added.calls == 2


def test_a_model_that_we_have_not_fused_gets_no_argument_of_ours(tmp_path):
    model, calls = tiny(vocab_size=200), []
    model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    trainer_of(model, tmp_path).evaluate()
    assert calls and not any("skip_logits" in kwargs for kwargs in calls)


def test_the_model_keeps_its_logits_after_a_loss_only_evaluation(tmp_path):
    model = tiny(vocab_size=200)
    liger_dist.apply(model)
    trainer_of(model, tmp_path).evaluate()
    assert type(model(**batch(device=model.device)).logits) is torch.Tensor


def test_accelerate_can_wrap_our_forward_copy_it_and_unwrap_it():
    stock, model, _ = pair()
    accelerator = Accelerator(mixed_precision="bf16")
    model, inputs = accelerator.prepare(model), batch(device=accelerator.device)
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    assert twin(**inputs).loss.item() == pytest.approx(math.log(100))
    output = accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**inputs)
    assert is_lazy(output.logits)
    torch.testing.assert_close(output.loss.cpu(), stock(**batch()).loss)


@pytest.mark.parametrize("count", [None, 7])
@pytest.mark.parametrize("kind", ["gemma2", "granite", "mixtral"])
def test_label_smoothing_is_fused_with_the_quirks_of_the_model(kind, count, tmp_path):
    stock, fused, _ = pair(kind, output_router_logits=kind == "mixtral")
    results = []
    for model in (stock, fused):
        trainer = trainer_of(model, tmp_path, label_smoothing_factor=0.3)
        loss, outputs = trainer.compute_loss(model, batch(device=model.device), True, count)
        assert torch.is_tensor(outputs.logits) == (model is stock)
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("training", [True, False], ids=["fused", "from logits"])
@pytest.mark.parametrize("name", ["FSDPLlamaForCausalLM", "MyLlama"])
def test_label_smoothing_predicts_the_next_token_whatever_the_class_is_called(name, training, tmp_path):
    stock, fused, _ = pair()
    fused.__class__ = type(name, (type(fused),), {})
    trainers = [trainer_of(model.train(training), tmp_path, label_smoothing_factor=0.3) for model in (stock, fused)]
    torch.testing.assert_close(*(it.compute_loss(it.model, batch(device=it.model.device)) for it in trainers))


AFTER_APPLY = """
import sys, liger_dist
from transformers import Trainer, TrainingArguments
from tests.integrations.cases import rows
from tests.support import tiny

class Reader(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).logits.square().mean()

def train(kind, fuse, **more):
    arguments = TrainingArguments(sys.argv[1], max_steps=1, save_strategy="no", use_cpu=True, **more)
    trainer = kind(tiny(vocab_size=512), arguments, train_dataset=rows(8, 0))
    report = liger_dist.apply(trainer.model, enabled=fuse)
    return trainer.train().training_loss, report

cases = (Reader, {}), (Trainer, {"label_smoothing_factor": 0.2}), (Trainer, {})
for (kind, more), right in zip(cases, [train(kind, False, **more)[0] for kind, more in cases]):
    loss, report = train(kind, True, **more, use_liger_kernel=not more and kind is Trainer)
    assert abs(loss - right) < 1e-5 and "lm_head" in report.fused and not report.notes, report
"""


def test_apply_alone_gives_a_trainer_what_the_launcher_gives(tmp_path):
    subprocess.run([sys.executable, "-c", AFTER_APPLY, tmp_path], env=environment(), cwd=ROOT, check=True)
