"""What one rank's runs leave behind: the final model, and the trackers' records."""

import json
from importlib.util import find_spec

import pytest
import torch
import transformers
from safetensors.torch import save_file

from liger_dist.commands.train import pretrained
from tests.commands.train import support
from tests.commands.train.stores import stored
from tests.commands.train.support import metrics

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16, "num_key_value_heads": 2}
TRACKERS = [name for name in ("wandb", "mlflow") if find_spec(name)]
SEEING = {"zero3": {}, "fsdp2": {"engine": "fsdp2"}, "fsdp1": {"engine": "fsdp1"}, "lora": {"lora": True}}


def save_with_vision(folder, tokenizer):
    vision = SIZES | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
    text = SIZES | {"vocab_size": len(tokenizer), "head_dim": 16, "num_key_value_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 16}')
    return str(folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model, tokenizer):
    folder = tmp_path_factory.mktemp("outputs")
    talk = [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "sat on a mat"}]
    usual = {"model": model, "data": support.write_rows(folder / "a.jsonl", [{"messages": talk}] * 2), "steps": 2}
    usual |= {"lr": 1e-2, "weight_decay": 0.5, "schedule": "constant"}
    (folder / "turn.jinja").write_text(support.CHAT.replace("</s>", "<s>"))
    extra = support.save_model(folder / "model-extra", tokenizer, eos_token_id=tokenizer.eos_token_id)
    weights = stored(folder / "model-extra")
    weights |= {"mtp.weight": torch.ones(3), "lm_head.weight": weights["model.embed_tokens.weight"].clone()}
    save_file(weights, folder / "model-extra" / "model.safetensors", {"format": "pt"})
    seeing = save_with_vision(folder / "model-vision", tokenizer)
    jobs = {
        **{f"vision-{name}": {"model": seeing} | flags for name, flags in SEEING.items()},
        "extra": {"model": extra, "engine": "fsdp2", "chat_template": str(folder / "turn.jinja")},
        "mamba": {
            "model": support.save_model(folder / "model-mamba", tokenizer, kind="falcon_h1", **MAMBA),
            "lora": True,
        },
        **{f"lora-{half}": {"lora": True, "precision": half} for half in ("fp32", "bf16")},
        "lora-zero3": {"lora": True, "engine": "zero3"},
        "lora-dropout": {"lora": True, "lora_dropout": 0.5},
    }
    jobs = [usual | flags | {"output": str(folder / name)} for name, flags in jobs.items()]
    tracked = usual | {"engine": "fsdp2", "output": str(folder / "tracked"), "save_every": 1, "resume": True}
    jobs += [tracked | {"report_to": ",".join(TRACKERS) or None, "steps": steps} for steps in (2, 3)]
    places = {f"WANDB_{name}_DIR": str(folder / "home") for name in ("CACHE", "CONFIG", "DATA")}
    places |= {"MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    support.run_jobs(folder, jobs, ranks=1, **places)
    assert not [path.read_text() for path in folder.glob("*/error")]
    return folder


@pytest.mark.parametrize("name", SEEING)
def test_a_vision_tower_is_saved_as_it_was_with_its_class_and_its_files(runs, name):
    final = runs / f"vision-{name}" / "final"
    before, after = stored(runs / "model-vision"), stored(final)
    assert before.keys() == after.keys()
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert changed and all("language_model" in key for key in changed)
    assert json.loads((final / "config.json").read_text())["architectures"] == ["Gemma3ForConditionalGeneration"]
    assert (final / "preprocessor_config.json").read_text() == '{"size": 16}'
    assert not any("vision" in key for key in stored(final / "adapter"))


def test_the_class_that_was_saved_is_the_one_that_is_loaded():
    config = transformers.Qwen3_5Config(architectures=["Qwen3_5ForConditionalGeneration"])
    assert pretrained.auto_class(config) is transformers.AutoModelForImageTextToText
    assert pretrained.auto_class(config.text_config) is transformers.AutoModelForCausalLM


def test_tensors_that_transformers_does_not_load_are_kept_but_no_stale_head(runs):
    final = runs / "extra" / "final"
    after, loaded = stored(final), transformers.AutoModelForCausalLM.from_pretrained(final)
    assert torch.equal(after["mtp.weight"], torch.ones(3))
    assert torch.equal(loaded.lm_head.weight, after["model.embed_tokens.weight"])
    assert not torch.equal(loaded.lm_head.weight, stored(runs / "model-extra")["lm_head.weight"])


def test_generation_stops_at_the_token_that_answers_were_trained_with(runs, tokenizer):
    before = transformers.GenerationConfig.from_pretrained(runs / "model-extra").eos_token_id
    after = transformers.AutoModelForCausalLM.from_pretrained(runs / "extra" / "final").generation_config.eos_token_id
    assert after == [before, tokenizer.convert_tokens_to_ids("<s>")]


def test_lora_trains_a_mamba_hybrid(runs):
    before, after = stored(runs / "model-mamba"), stored(runs / "mamba" / "final")
    changed = {key.split(".")[-2] for key in before if not torch.equal(before[key], after[key])}
    assert before.keys() == after.keys() and {"in_proj", "q_proj"} <= changed and "out_proj" not in changed


def test_lora_on_one_rank_trains_as_under_an_engine(runs):
    def course(name):
        return [line[key] for line in metrics(runs / f"lora-{name}") for key in ("loss", "grad_norm")]

    assert course("fp32") == pytest.approx(course("zero3"), rel=1e-4)
    assert course("bf16") == pytest.approx(course("zero3"), rel=5e-2) and course("bf16") != course("fp32")
    assert course("dropout")[1] != pytest.approx(course("fp32")[1], rel=1e-3)


def test_mlflow_gets_one_run_with_every_step(runs, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = pytest.importorskip("mlflow").MlflowClient((runs / "mlruns").as_uri())
    (run,) = client.search_runs(["0"])
    history = sorted((it.step, it.value) for it in client.get_metric_history(run.info.run_id, "loss"))
    assert history == [(line["step"], line["loss"]) for line in metrics(runs / "tracked")] and len(history) == 3
    assert (run.info.status, run.data.params["engine"]) == ("FINISHED", "fsdp2")


@pytest.mark.skipif("wandb" not in TRACKERS, reason="needs wandb")
def test_wandb_gets_one_run_with_every_step(runs):
    files = sorted((runs / "tracked" / "wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1
    logged = b"".join(path.read_bytes() for path in files)
    assert all(repr(line["loss"]).encode() in logged for line in metrics(runs / "tracked"))
