"""TRL's real trainers log with us what they log without, and run our head and our padding-free layers."""

import copy
import random
import warnings
from contextlib import nullcontext
from importlib import import_module
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

import liger_dist
from liger_dist.fuse.apply import report_of
from liger_dist.head.lazy.tensor import Memory
from liger_dist.integrations.walks import with_quick_adapter_switch
from liger_dist.ops._chunks import Loop
from liger_dist.state.guard import Guard
from liger_dist.tokens.layout import TokenLayout
from tests.compare import assert_close
from tests.support import assert_same_step, noted, padded, tiny, with_lora

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
_TIMES = ("runtime", "second", "time", "flos")


def tokenizer():
    words = {word: index for index, word in enumerate(["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(97))])}
    inner = Tokenizer(models.WordLevel(words, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    template = "{% for message in messages %}{{ message.content }} </s> {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **special)


def rows(*columns):
    draw = random.Random(0)

    def value(column, index):
        if column == "messages":
            return [{"role": role, "content": value(role, index)} for role in ("user", "assistant")]
        return (
            index % 2 == 0
            if column == "label"
            else "".join(f" w{draw.randrange(97)}" for _ in range(draw.randint(2, 9)))
        )

    return datasets.Dataset.from_list([{column: value(column, i) for column in columns} for i in range(16)])


def reward(completions, **_):
    return [sum(map(ord, text)) % 7 / 7 for text in completions]


GENERATING = {"num_generations": 2, "max_completion_length": 5, "beta": 0.1, "temperature": 0.8}
JOBS = {
    "sft": ("SFT", ("prompt", "completion"), {}),
    "sft, full": ("SFT", ("prompt", "completion"), {}),
    "sft, full, dft": ("SFT", ("prompt", "completion"), {"loss_type": "dft"}),
    "sft, packing": ("SFT", ("prompt", "completion"), {"packing": True, "max_length": 24}),
    "sft, experts": ("SFT", ("prompt", "completion"), {}),
    "sft, selective": ("SFT", ("prompt", "completion"), {"gradient_checkpointing_kwargs": {"selective": True}}),
    "sft, offloading": ("SFT", ("prompt", "completion"), {"activation_offloading": True}),
    "sft, full, offloading": ("SFT", ("prompt", "completion"), {"activation_offloading": True}),
    "dpo": ("DPO", ("prompt", "chosen", "rejected"), {}),
    "dpo, full, weighted": ("DPO", ("prompt", "chosen", "rejected"), {"use_weighting": True}),
    "kto": ("KTO", ("prompt", "completion", "label"), {}),
    "grpo": ("GRPO", ("prompt",), GENERATING),
    "rloo": ("RLOO", ("prompt",), GENERATING),
    "orpo": ("ORPO", ("prompt", "chosen", "rejected"), {}),
    "orpo, full": ("ORPO", ("prompt", "chosen", "rejected"), {}),
    "cpo, full": ("CPO", ("prompt", "chosen", "rejected"), {}),
    "gkd": ("GKD", ("messages",), {"max_new_tokens": 4, "lmbda": 1.0, "beta": 0.3}),
    "gkd, full": ("GKD", ("messages",), {"lmbda": 0.0, "beta": 0.0}),
    "distillation": ("Distillation", ("prompt",), {"max_completion_length": 5, "temperature": 0.8}),
    "distillation, full": ("Distillation", ("prompt",), {"max_completion_length": 5, "beta": 0.3}),
}
READ_PADDING = "ORPO", "CPO"  # they log the mean of all logits


def logs_of(job, folder, when=None, steps=2, **engine):
    name, columns, options = JOBS[job]
    kind, settings = ("mixtral", {"output_router_logits": True}) if "experts" in job else ("granite", {})
    model, others, report = tiny(kind, pad_token_id=0, **settings), {}, None
    model = (
        model if "full" in job else with_lora(model, target_modules="all-linear" if kind == "granite" else ["q_proj"])
    )
    strict = name not in READ_PADDING and not (engine and name == "GKD")  # which then keeps its padding
    if when == "before":
        report = liger_dist.apply(model, strict=strict)
    others |= {"ref_model": tiny(pad_token_id=0)} if job.startswith("dpo, full") else {}
    others |= {"reward_funcs": reward} if name in ("GRPO", "RLOO") else {}
    others |= {"teacher_model": tiny("gemma2", pad_token_id=0)} if name in ("GKD", "Distillation") else {}
    home = trl if hasattr(trl, f"{name}Trainer") else import_module(f"trl.experimental.{name.lower()}")
    usual = {
        "max_steps": steps,
        "logging_steps": 1,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.1,
        "optim": "sgd",
    }
    usual |= {
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
        "per_device_eval_batch_size": 4,
    }
    arguments = getattr(home, f"{name}Config")(folder, **usual, **engine, **copy.deepcopy(options))
    data = {"train_dataset": rows(*columns), "eval_dataset": rows(*columns).select(range(4))}
    trainer = getattr(home, f"{name}Trainer")(model, args=arguments, processing_class=tokenizer(), **data, **others)
    if when == "after":
        report = liger_dist.apply(trainer.model, strict=strict)
    trainer.train()
    trainer.evaluate()
    for name in others.keys() & {"ref_model", "teacher_model"} if when else ():
        assert "loss" in report_of(others[name]).fused.values()
    logs = enumerate(trainer.state.log_history)
    return {(i, key): it for i, log in logs for key, it in log.items() if not any(w in key for w in _TIMES)}, report


@pytest.mark.parametrize("job", [pytest.param(it, marks=[pytest.mark.gpu] * ("offloading" in it)) for it in JOBS])
def test_a_trainer_logs_the_same(job, tmp_path, monkeypatch):
    right, calls = logs_of(job, tmp_path)[0], []
    for owner, name in ((Loop, "run"), (TokenLayout, "padded"), (Memory, "built")):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, m=method, n=name: calls.append(n) or m(*args))
    for when in ("before", "after"):
        calls.clear()
        found, report = logs_of(job, tmp_path, when)
        assert found == pytest.approx(right, rel=2e-4, abs=2e-5, nan_ok=True)
        keeps_padding = JOBS[job][0] in READ_PADDING
        assert bool(noted(report, "has no effect")) == keeps_padding and not noted(report, "TRL")
        assert "run" in calls and "built" not in calls and "loss" in report.fused.values()
        assert "padded" in calls or "packing" in job or keeps_padding
        if job in ("sft", "sft, full"):  # two steps and an evaluation compute the logits once each
            assert calls.count("run") == 3 + torch.cuda.is_available()  # and a stand-in, to compile the kernels


@pytest.mark.parametrize("job", ["sft", "sft, packing", "dpo", "dpo, full, weighted", "kto", "grpo"])
def test_no_step_after_the_second_plans_anything_again(job, tmp_path, monkeypatch):
    """Most trainers turn the adapters and checkpointing off and on again in each step."""
    events, build, step = [], Guard.__init__, torch.optim.SGD.step
    monkeypatch.setattr(Guard, "__init__", lambda *args, **kwargs: events.append("guard") or build(*args, **kwargs))
    monkeypatch.setattr(torch.optim.SGD, "step", lambda *args: events.append("step") or step(*args))
    logs_of(job, tmp_path, "before", steps=4)
    ends = [index for index, it in enumerate(events) if it == "step"]
    assert "guard" in events[: ends[0]] and events[ends[1] : ends[3]] == ["step"] * 2


@pytest.mark.parametrize("trained", [False, True])
def test_every_field_and_the_gradient_of_entropy(trained, device):
    fields = ("log_probs", "entropy", "mean_logits", "is_top1", "log_sum_sq_probs")
    stock, fused, outputs = tiny("gemma2").to(device), tiny("gemma2").to(device), []
    liger_dist.apply(fused)
    for model in (stock, fused):
        model.get_input_embeddings().requires_grad_(trained)
        trl.trainer.utils.add_fused_lm_head(model, temperature=0.7, outputs=fields)
        outputs.append(model(**padded([11, 4], side="left", device=device), fused_lm_head=True))
        (outputs[-1].loss + outputs[-1].entropy.square().sum()).backward()
    for name in (*fields, "label_mask", "loss"):
        assert_close(outputs[1][name].float(), outputs[0][name].float(), 1e-4, name)
    assert_close(fused.model.norm.weight.grad, stock.model.norm.weight.grad, 1e-4)


def test_the_hooks_that_trls_offloading_puts_on_the_head_leave_it_fused(monkeypatch):
    stock, fused = tiny(), tiny()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
    import_module("trl.models").get_act_offloading_ctx_manager(fused, use_pin_memory=False, use_streams=False)
    monkeypatch.undo()
    report = liger_dist.apply(fused, strict=True)
    assert_same_step(stock, fused, **padded([11, 4]))
    assert fused.lm_head._forward_hooks and report.fused["lm_head"] == "loss"


def test_what_our_head_lacks_stays_trls_and_after_remove_all_does():
    model, inputs = tiny(), padded([11, 4])
    report = liger_dist.apply(model)
    trl.trainer.utils.add_fused_lm_head(model)
    ours = model(**inputs, fused_lm_head=True)
    scored = model(**inputs, fused_lm_head=True, score_ids=torch.ones(2, 11, 3, dtype=torch.long))
    assert scored.score_log_probs is not None and noted(report, "TRL's own head", "score_ids")
    liger_dist.remove(model)
    assert_close(ours.log_probs, model(**inputs, fused_lm_head=True).log_probs)


def test_a_reward_model_drops_its_padding_and_logs_what_it_logs_without_us(tmp_path, monkeypatch):
    dropped, logs, unpadded = [], [], TokenLayout.unpadded
    monkeypatch.setattr(TokenLayout, "unpadded", lambda *args: dropped.append(1) or unpadded(*args))
    for fused in (False, True):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_config(tiny(num_labels=1, pad_token_id=0).config)
        report = liger_dist.apply(model, enabled=fused)
        settings = {"max_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
        config = trl.RewardConfig(tmp_path, **settings, bf16=False, use_cpu=True, report_to="none", save_strategy="no")
        data = rows("prompt", "chosen", "rejected")
        trainer = trl.RewardTrainer(model, config, train_dataset=data, processing_class=tokenizer())
        trainer.train()
        logs.append([[step[key] for key in ("loss", "grad_norm", "margin")] for step in trainer.state.log_history[:3]])
        assert bool(dropped) == fused and not noted(report, "has no effect")
    assert_close(torch.tensor(logs[1]), torch.tensor(logs[0]), 1e-4)


def test_a_reference_costs_no_description_of_the_adapters_and_piles_up_no_hooks(tmp_path):
    import peft

    arguments = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
    }
    found = []
    for is_fused in (False, True):
        trainer = trl.DPOTrainer(
            tiny(pad_token_id=0),
            args=trl.DPOConfig(tmp_path, learning_rate=0.01, **arguments),
            train_dataset=rows("prompt", "chosen", "rejected"),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(target_modules=["q_proj"]),
        )
        if is_fused:
            liger_dist.apply(trainer.model)
        with mock.patch("peft.peft_model.get_layer_status", wraps=peft.peft_model.get_layer_status) as describe:
            loss = trainer.train().training_loss
        found.append((loss, describe.call_count, len(trainer.model.get_input_embeddings()._forward_hooks)))
    assert found[0][1] == 4 and found[1] == (pytest.approx(found[0][0], rel=1e-4), 0, 2)


@pytest.mark.parametrize("disabled", ["none", "one", "all"])
def test_the_quick_switch_leaves_the_adapters_as_pefts_own_does(disabled):
    found = []
    for switch in (nullcontext, with_quick_adapter_switch):
        model = with_lora(tiny())
        layers = [it for it in model.modules() if hasattr(it, "lora_A")]
        for layer in {"none": [], "one": layers[:1], "all": layers}[disabled]:
            layer.enable_adapters(False)
        with warnings.catch_warnings(record=True) as said, switch(model):
            warnings.simplefilter("always")
            with model.disable_adapter():
                inside = model.get_model_status()
        found.append((inside, model.get_model_status(), [str(it.message) for it in said]))
    assert found[1] == found[0] and found[1][1].enabled == (disabled != "all")
