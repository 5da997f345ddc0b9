"""`apply_liger_kernel_to_*`, the auto class and `use_liger_kernel=True`."""

import subprocess
import sys

import pytest
import torch
import transformers.trainer
from transformers import AutoModelForCausalLM, LlamaForCausalLM, PreTrainedModel

import liger_dist
from liger_dist import compat
from liger_dist.compat import _models
from liger_dist.fuse.apply import report_of
from tests.compare import assert_close
from tests.support import assert_same_step, batch, tiny

ALL = {"loss", "norm", "mlp", "rope"}


def parts(model):
    report = report_of(model)
    return set(report.fused.values()) if report else set()


@pytest.fixture(autouse=True)
def _undo_the_hooks(monkeypatch):
    for name in ("post_init", "from_pretrained", "_from_config"):
        monkeypatch.setattr(PreTrainedModel, name, PreTrainedModel.__dict__[name])
    monkeypatch.setattr("transformers.trainer.apply_liger_kernel", transformers.trainer.apply_liger_kernel)
    monkeypatch.setattr(_models, "_wanted", {})
    monkeypatch.setattr(_models, "serve_liger", lambda even_if_installed: None)  # other tests compare with Liger
    monkeypatch.setattr("liger_dist.integrations.builds._actions", [])


@pytest.mark.parametrize(
    ("flags", "fused"),
    [
        ({}, ALL),
        ({"rope": False, "geglu": False}, {"loss", "norm"}),
        ({"fused_linear_cross_entropy": False, "rms_norm": False}, {"mlp", "rope"}),
    ],
)
def test_an_instance_is_fused_as_the_flags_say(flags, fused):
    from liger_dist.compat import apply_liger_kernel_to_gemma2

    model = tiny("gemma2")
    apply_liger_kernel_to_gemma2(model=model, **flags)
    assert parts(model) == fused and not parts(tiny("gemma2"))
    assert_same_step(tiny("gemma2"), model, **batch())


@pytest.mark.parametrize(("flag", "fused"), [(True, {"mlp"}), (False, set()), (None, set())])
def test_the_squared_relu_has_a_flag(flag, fused):
    model = tiny("nemotron")
    compat.transformers.apply_liger_kernel_to_nemotron(flag, model=model)
    assert parts(model) & {"mlp"} == fused


def of_mixed_kinds():
    model = tiny()
    model.model.norm = torch.nn.LayerNorm(model.config.hidden_size)
    model.model.layers[1].mlp.act_fn = torch.nn.GELU()
    return model


KINDS = {
    "rms_norm": "model.layers.0.input_layernorm",
    "layer_norm": "model.norm",
    "swiglu": "model.layers.0.mlp",
    "geglu": "model.layers.1.mlp",
}


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ({"rms_norm": True, "layer_norm": False}, {"layer_norm"}),
        ({"rms_norm": False, "layer_norm": True}, {"rms_norm"}),
        ({"layer_norm": False, "swiglu": False}, {"layer_norm", "swiglu"}),
        ({"rms_norm": False, "layer_norm": None, "geglu": False}, {"rms_norm", "layer_norm", "geglu"}),
        ({"rms_norm": True, "layer_norm": None, "relu_squared": False}, set()),
    ],
)
def test_each_flag_governs_its_own_kind(flags, left):
    model = of_mixed_kinds()
    compat.apply_liger_kernel_to_llama(model=model, **flags)
    assert {flag for flag, name in KINDS.items() if name not in report_of(model).fused} == left
    assert_same_step(of_mixed_kinds(), model, **batch())


@pytest.mark.parametrize(
    ("flags", "fused"), [({"swiglu": False, "geglu": True}, False), ({"geglu": False, "swiglu": True}, True)]
)
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_follow_the_flag_of_their_activation(kind, flags, fused):
    model = tiny(kind)
    compat.apply_liger_kernel_to_mixtral(model=model, **flags)
    assert ("experts" in parts(model)) == fused


def test_a_function_put_into_the_table_gets_the_keywords_that_it_names(monkeypatch):
    calls, model, patching = [], tiny(), compat.transformers.monkey_patch
    table = patching.MODEL_TYPE_TO_APPLY_LIGER_FN
    assert {getattr(patching, name) for name in dir(patching) if name.startswith("apply_liger_")} == {*table.values()}
    monkeypatch.setitem(table, "llama", lambda rope=True, own=0, model=None: calls.append((rope, own, model)))
    patching._apply_liger_kernel("llama", own=1, swiglu=False)
    patching._apply_liger_kernel_to_instance(model, rope=False, swiglu=False)
    assert calls == [(True, 1, None), (False, 0, model)] and not parts(model)


def test_cross_entropy_alone_keeps_the_logits(monkeypatch):
    model, calls, op = tiny(), [], liger_dist.ops.cross_entropy
    monkeypatch.setattr(liger_dist.ops, "cross_entropy", lambda *a, **k: calls.append(1) or op(*a, **k))
    compat.apply_liger_kernel_to_llama(True, True, False, model=model)
    for extra in ({}, {"num_items_in_batch": torch.tensor(9)}):
        assert assert_same_step(tiny(), model, **batch(), **extra).logits.shape == (2, 11, 100)
    liger_dist.remove(model)
    model(**batch())
    assert len(calls) == 2


def test_without_a_model_those_built_afterwards_are_fused(tmp_path):
    stock = tiny()
    stock.save_pretrained(tmp_path)
    compat.apply_liger_kernel_to_llama(rope=False)
    direct = LlamaForCausalLM(stock.config)
    with torch.device("meta"):
        empty = LlamaForCausalLM(stock.config).to_empty(device="cpu")
    for model in (direct, empty):
        model.load_state_dict(stock.state_dict())
    empty.model.rotary_emb = stock.model.rotary_emb
    for model in (tiny(), AutoModelForCausalLM.from_pretrained(tmp_path).train(), direct, empty):
        assert parts(model) == ALL - {"rope"}
        assert_same_step(stock, model, **batch())
    assert not parts(stock) and not parts(tiny("qwen3"))


def test_the_auto_class_fuses_only_what_it_returns(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = compat.AutoLigerKernelForCausalLM.from_pretrained(tmp_path, swiglu=False, attn_implementation="eager")
    assert parts(model) == ALL - {"mlp"} and model.config._attn_implementation == "eager"
    assert_same_step(tiny(), model.train(), **batch())
    assert parts(compat.AutoLigerKernelForCausalLM.from_config(model.config)) == ALL
    assert not parts(tiny())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"swiglue": True}, 'did you mean "swiglu"'),
        ({"rope": "no"}, "True or False"),
        ({"cross_entropy": True, "fused_linear_cross_entropy": True}, "exclude each other"),
    ],
)
def test_bad_flags_are_named_at_once(flags, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compat.apply_liger_kernel_to_llama(**flags)


def test_unknown_names_do_not_exist():
    assert not hasattr(compat, "apply_liger_kernel_to_lama") and not hasattr(compat.transformers, "LigerSparsemin")


def trained(trainer_class, arguments_class, folder, rows, settings, **options):
    common = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd", "bf16": False}
    arguments = arguments_class(str(folder), use_cpu=True, report_to=[], save_strategy="no", **common, **settings)
    trainer = trainer_class(
        model=tiny(vocab_size=102), args=arguments, train_dataset=rows, eval_dataset=rows, **options
    )
    losses = torch.tensor([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    return trainer.model, torch.cat((losses, trainer.model.model.norm.weight))


@pytest.mark.parametrize(("config", "fused"), [(None, ALL), ({"fused_linear_cross_entropy": False}, ALL - {"loss"})])
def test_use_liger_kernel_in_trainer(config, fused, tmp_path):
    compat.install()
    rows = [{name: value[row] for name, value in batch(4).items()} for row in range(4)]
    classes = transformers.Trainer, transformers.TrainingArguments
    stock, right = trained(*classes, tmp_path, rows, {})
    model, found = trained(*classes, tmp_path, rows, {"use_liger_kernel": True, "liger_kernel_config": config})
    assert parts(model) == fused and not parts(stock)
    assert_close(found, right)


@pytest.mark.filterwarnings("ignore")
def test_use_liger_kernel_in_trl(tmp_path):
    import datasets
    import trl

    from tests.losses.test_against_trl import PROMPTS, tokenizer

    compat.install_with(liger_dist.Config(rope=False))
    job = trl.SFTTrainer, trl.SFTConfig, tmp_path, datasets.Dataset.from_dict({"text": PROMPTS})
    _, right = trained(*job, {}, processing_class=tokenizer())
    model, found = trained(*job, {"use_liger_kernel": True}, processing_class=tokenizer())
    assert parts(model) == {"loss", "norm", "mlp"}  # though TRL turns Liger's loss off
    assert_close(found, right)


def test_install_imports_nothing_heavy():
    script = "import sys, liger_dist.compat as c; c.install(); assert not {'transformers', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
