"""Stored runs: those of older formats, damaged ones, and those that go on with other flags."""

import dataclasses
import json
import os
import shutil
import sys
from datetime import date
from pathlib import Path
from unittest import mock

import pytest
import torch

from liger_dist.commands.train import identity
from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.prepare import prepare
from liger_dist.commands.train.resume import resumed
from tests.commands.train import older, support
from tests.commands.train.stores import stored
from tests.commands.train.support import metrics, weights
from tests.compare import assert_close

AUTO = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")


def zero(path):
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"\xff" * 4096)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    """The folder of the runs, and the flags of each."""
    folder = tmp_path_factory.mktemp("resume")
    old = older.unpack(folder)
    rows = support.write_rows(folder / "a.jsonl", support.sample_rows(["prompt", "completion"], 8))
    new = {"model": model, "data": rows, "batch_size": 4, "save_every": 1, "resume": True, "lr": 1e-3}
    scheduled = {"optimizer": {"type": "AdamW"}, "scheduler": {"type": "WarmupDecayLR", "params": AUTO}}
    (folder / "decay.json").write_text(json.dumps(scheduled | {"zero_optimization": {"stage": 2}}))
    sgd = {"optimizer": {"type": "SGD"}, "zero_allow_untested_optimizer": True, "zero_optimization": {"stage": 2}}
    (folder / "sgd.json").write_text(json.dumps(sgd))
    compact = new | {"compact_optimizer": True, "precision": "bf16", "schedule": "constant"}
    launches = {
        **{name: [flags] for name, flags in old.items()},
        # The second launch reads what the first has written in today's format.
        "1-zero3": [old["1-zero3"] | {"steps": steps} for steps in (4, 5)],
        "decay": [
            new | {"config": str(folder / "decay.json")} | more for more in ({"steps": 2}, {"steps": 4, "lr": 1e-4})
        ],
        "whole": [new | {"engine": "fsdp2", "steps": 3, "schedule": "constant"}],
        "damaged": [new | {"engine": "fsdp2", "steps": 2, "schedule": "constant"}],
        # Adam's moments make its update all but independent of the clipping.
        **{
            f"clipped-{last}": [
                new | {"config": str(folder / "sgd.json"), "steps": 1},
                new | {"config": str(folder / "sgd.json"), "steps": 2, "max_grad_norm": last},
            ]
            for last in (1.0, 0.25)
        },
        **{
            f"compact-{engine}-{len(stops)}": [compact | {"engine": engine, "steps": steps} for steps in stops]
            for engine in ("zero2", "zero3", "fsdp1", "fsdp2")
            for stops in ((3,), (2, 3))
        },
        "dpo": [new | {"engine": "fsdp2", "steps": 1, "loss": "dpo", "lora": True}],
        "kept": [new | {"engine": "fsdp2", "steps": 1}],
    }
    launches["dpo"][0]["data"] = support.write_rows(
        folder / "b.jsonl", support.sample_rows(["prompt", "chosen", "rejected"], 4)
    )
    launches["damaged"].append(launches["whole"][0] | {"damage": "checkpoints/step-00000002/__1_0.distcp"})
    sizes = {"num_key_value_heads": 2, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    mixed = support.save_model(folder / "glm", support.build_tokenizer(), kind="glm4_moe", **sizes)
    launches["compact-mixed"] = [compact | {"model": mixed, "engine": "fsdp2", "steps": 1}]
    broken = support.save_model(folder / "broken", support.build_tokenizer(), rms_norm_eps=-1e9)
    launches["kept"].append(launches["kept"][0] | {"model": broken, "resume": False, "overwrite": True})
    flags = {name: [it | {"output": str(folder / name)} for it in each] for name, each in launches.items()}
    support.run_jobs(folder, [it for each in flags.values() for it in each], ranks=2)
    return folder, flags


def prepared(flags, scratch, **changes):
    options = Options(**flags | {"nproc_per_node": 2} | changes)
    with mock.patch("torch.cuda.is_available", return_value=False):  # the runs are on two CPU ranks
        return resumed(prepare(options, scratch)[0], Folder(options.output))


@pytest.fixture
def copy(runs, tmp_path):
    def copy(name):
        return runs[1][name][0] | {"output": str(shutil.copytree(runs[0] / name, tmp_path / name))}

    return copy


def test_every_flag_is_part_of_the_run_or_free_to_change():
    declared = [*identity.FIXED, *identity.INDIRECT, *identity.FREE]
    assert sorted(declared) == sorted(field.name for field in dataclasses.fields(Options))


@pytest.mark.parametrize("name", older.RUNS)
def test_an_older_run_goes_on_as_its_release_would(runs, name):
    ours, theirs = runs[0] / name, runs[0] / "continued" / name
    for line, expected in zip(metrics(ours), metrics(theirs), strict=True):
        keys = [key for key in ("step", "tokens", "lr", "loss", "grad_norm", "eval_loss") if key in expected]
        assert [line[key] for key in keys] == pytest.approx([expected[key] for key in keys], rel=1e-4)
    final = stored(ours / "final")
    for key, tensor in stored(theirs).items():
        assert_close(final[key], tensor, what=key)
    record = json.loads((ours / "run.json").read_text())
    assert (record["format"], record["origin"]["format"]) == (4, int(name[0]))


@pytest.mark.parametrize("engine", ["zero2", "zero3", "fsdp1", "fsdp2"])
def test_the_compact_optimizer_resumes_bit_for_bit(runs, engine):
    whole, parts = (runs[0] / f"compact-{engine}-{launches}" for launches in (1, 2))
    torch.testing.assert_close(stored(parts / "final"), stored(whole / "final"), rtol=0, atol=0)
    # The same run with fp32 AdamW, in fp32.
    assert [it["loss"] for it in metrics(whole)] == pytest.approx(
        [it["loss"] for it in metrics(runs[0] / "whole")], rel=2e-3
    )
    files = [it for it in (whole / "checkpoints").rglob("*") if it.is_file()]
    assert any(b"exp_avg_ratio" in it.read_bytes() for it in files)


def test_the_compact_optimizer_trains_weights_that_load_in_fp32(runs):
    start, end = stored(runs[0] / "glm"), stored(runs[0] / "compact-mixed/final")
    router = "model.layers.1.mlp.gate.weight"
    # Adam's first step moves each weight by the rate.
    assert (end[router].float() - start[router].bfloat16()).abs().mean().item() == pytest.approx(1e-3, rel=0.1)


def test_the_compact_optimizer_goes_on_with_another_number_of_ranks(runs, copy, tmp_path):
    jobs = {engine: copy(f"compact-{engine}-2") | {"steps": 3} for engine in ("fsdp1", "fsdp2")}
    for flags in jobs.values():
        shutil.rmtree(Path(flags["output"]) / "final")
        shutil.rmtree(Path(flags["output"]) / "checkpoints/step-00000003")
    support.run_jobs(tmp_path, list(jobs.values()), ranks=1)
    for engine, flags in jobs.items():
        whole = stored(runs[0] / f"compact-{engine}-1/final")
        ours, start = stored(Path(flags["output"]) / "final"), weights(flags["model"])
        error = sum((ours[key].double() - it).square().sum() for key, it in whole.items())
        assert error < 0.05**2 * sum((start[key].double() - it).square().sum() for key, it in whole.items())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compact_optimizer": False}, "was compact adamw, not adamw"),
        ({"precision": "fp32"}, "needs --precision bf16"),
        ({"lora": True}, "for training all weights"),
        ({"config": '{"optimizer": {"type": "Lion"}}'}, "the optimizer is Lion"),
        ({"config": '{"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}'}, "is offloaded"),
    ],
)
def test_the_compact_optimizer_is_refused_where_it_would_not_run(runs, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        prepared(runs[1]["compact-zero2-1"][0], tmp_path, steps=4, **changes)


def test_a_run_of_format_1_is_checked_too(tmp_path):
    flags = older.unpack(tmp_path)["1-zero3"]
    with pytest.raises(ValueError, match="--pack was False, not True"):
        prepared(flags, tmp_path, pack=True)
    with pytest.raises(ValueError, match=r"--model was \S*model, not \S*moved"):
        prepared(flags, tmp_path, model=str(shutil.copytree(flags["model"], tmp_path / "moved")))
    zero(shard := next(tmp_path.glob("1-zero3/checkpoints/**/*optim_states.pt")))
    with pytest.raises(ValueError, match=f"no checkpoint is whole: .*{shard.name} is damaged"):
        prepared(flags, tmp_path)


def test_a_new_run_needs_no_migration(copy, tmp_path, monkeypatch):
    monkeypatch.delattr("liger_dist.commands.train.migration", raising=False)
    monkeypatch.setitem(sys.modules, "liger_dist.commands.train.migration", None)  # to import it is now an error
    assert prepared(copy("whole"), tmp_path, steps=4).start == 3


def test_deepspeeds_schedule_needs_no_warm_up_and_takes_a_new_rate_and_length(runs):
    assert [line["lr"] for line in metrics(runs[0] / "decay")] == pytest.approx([1e-3, 5e-4, 5e-5, 2.5e-5])


def test_a_new_clipping_takes_effect(runs):
    assert metrics(runs[0] / "clipped-1.0")[1]["grad_norm"] > 1
    loose, tight = (weights(runs[0] / f"clipped-{norm}" / "final") for norm in (1.0, 0.25))
    keys = loose.keys() - {"lm_head.weight"}  # which is the embedding
    apart = sum((loose[key] - tight[key]).square().sum() for key in keys).sqrt().item()
    assert apart == pytest.approx(0.75 * metrics(runs[0] / "clipped-1.0")[1]["lr"], rel=1e-2)


def test_a_run_goes_on_from_before_a_damaged_checkpoint_and_keeps_that_aside(runs):
    damaged, whole = runs[0] / "damaged", runs[0] / "whole"
    assert [line["loss"] for line in metrics(damaged)] == [line["loss"] for line in metrics(whole)]
    assert sorted(os.listdir(damaged / "checkpoints")) == ["step-00000002", "step-00000002.damaged", "step-00000003"]
    actual = weights(damaged / "final")
    for key, tensor in weights(whole / "final").items():
        assert_close(actual[key], tensor, 0, key)


@pytest.mark.parametrize("name", ["whole", "decay"])
def test_any_damaged_file_is_named(copy, tmp_path, capsys, name):
    flags = copy(name) | {"steps": 9, "fuse": False}
    job, folder = prepared(flags, tmp_path), Folder(flags["output"])
    newest = folder.saved_steps()[-1]
    assert job.start == newest
    for path in filter(Path.is_file, list(folder.checkpoint(newest).rglob("*"))):
        whole = path.read_bytes()
        for damage in (zero, lambda path: os.truncate(path, len(whole) // 2), os.unlink):  # noqa: B023
            damage(path)
            assert resumed(job, folder).start == newest - 1 and str(path) in capsys.readouterr().err
            path.write_bytes(whole)


def test_a_run_that_fails_in_its_first_step_overwrites_nothing(runs):
    kept = runs[0] / "kept"
    assert "the loss is nan at step 1" in (kept / "error").read_text()
    assert weights(kept / "final") and len(metrics(kept)) == 1 and Folder(str(kept)).saved_steps() == [1]


def test_a_model_is_known_by_its_files_and_a_default_by_its_value(copy, tmp_path, model, tokenizer):
    flags = copy("dpo") | {"steps": 2, "engine": None, "model": str(shutil.copytree(model, tmp_path / "moved"))}
    assert prepared(flags, tmp_path, beta=0.1, lora_rank=16, lora_alpha=32.0, lora_targets="all-linear").start == 1
    with pytest.raises(ValueError, match=r"--lora-alpha was 32, not 8; --beta was 0\.1, not 0\.5"):
        prepared(flags, tmp_path, beta=0.5, lora_alpha=8)
    support.save_model(tmp_path / "moved", tokenizer, seed=1)
    with pytest.raises(ValueError, match=r"--model was \(config and weights"):
        prepared(flags, tmp_path)


def test_a_template_is_told_the_date_on_which_the_run_began(copy, tmp_path):
    flags, talk = copy("whole"), [{"role": "user", "content": "a"}, {"role": "assistant", "content": "cat"}]
    path = Path(flags["output"], "run.json")
    record = json.loads(path.read_text())
    assert abs(date.fromisoformat(record["origin"]["date"]) - date.today()).days <= 1
    path.write_text(json.dumps(record | {"origin": record["origin"] | {"date": "2001-02-03"}}))
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}" + support.CHAT)
    flags |= {"data": support.write_rows(tmp_path / "a.jsonl", [{"messages": talk}])}
    _, summary, tokenizer = prepare(Options(**flags, chat_template=str(tmp_path / "dated.jinja")), tmp_path)
    assert tokenizer.decode([max(token, ~token) for token in summary.first[0]]).startswith("2001<s>")
