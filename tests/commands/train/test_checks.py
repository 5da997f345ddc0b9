"""What the command resolves or refuses before any rank starts."""

import dataclasses
import errno
import json
import os
import re
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from liger_dist.commands.cli import app
from liger_dist.commands.train import launch, outcome
from liger_dist.commands.train.data.batches import Size, collate
from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.prepare import prepare
from liger_dist.commands.train.records import write_record
from tests.commands.train import stores, support

LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
LATENT |= {"num_key_value_heads": 2, "n_routed_experts": 8, "moe_intermediate_size": 16}


@pytest.fixture(autouse=True)
def _no_ranks_and_no_gpu(monkeypatch):
    monkeypatch.setattr(launch, "_run_ranks", lambda job: pytest.fail("the ranks were started"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def base(tmp_path, model):
    data = support.write_rows(tmp_path / "a.jsonl", [{"prompt": "a cat", "completion": " sat"}] * 20)
    return {"model": model, "data": data, "output": str(tmp_path / "out")}


@pytest.fixture
def job(tmp_path, base):
    def job(config=None, **options):
        if config is not None:
            (tmp_path / "config.json").write_text(json.dumps(config))
            options["config"] = str(tmp_path / "config.json")
        (tmp_path / "scratch").mkdir(exist_ok=True)
        return prepare(Options(**base | options), tmp_path / "scratch")[0]

    return job


def train(**options):
    return CliRunner().invoke(app, ["train", *support.flags(**options)], catch_exceptions=False).output


def test_a_dry_run_counts_and_shows_and_writes_nothing(base, tmp_path):
    output = train(**base, dry_run=True)
    assert "20 rows, 20 sequences, 100 tokens, 40 trained on" in output
    assert "3 steps with a batch of 8" in output and "<s>a cat[[ sat</s>]]" in output
    assert not (tmp_path / "out").exists()


def test_a_dry_run_escapes_what_the_terminal_cannot_show(base, tmp_path):
    data = support.write_rows(tmp_path / "b.jsonl", [{"prompt": "a", "completion": " café"}])
    process = support.start(support.environment(PYTHONIOENCODING="ascii"), **base | {"data": data}, dry_run=True)
    assert r"<s>a[[ caf\xe9</s>]]" in support.finish(process)


def test_without_data_it_reads_pythons_help_topics(model):
    assert "assert" in train(model=model, seq_len=64, dry_run=True)


def test_the_command_line_imports_nothing_heavy():
    heavy = {"transformers", "deepspeed", "datasets", "matplotlib"}
    code = f"import sys, liger_dist.commands.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], env=support.environment(), text=True) == "set()\n"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"activations": "laer"}, 'did you mean "layer"'),
        ({"memory_budget": "70"}, "is not a size"),
        ({"no_fuse": True, "activations": "mlp"}, "--no-fuse trains the stock model"),
        ({"lr": "inf"}, "--lr cannot be inf"),
        ({"resume": True, "overwrite": True}, "give one"),
        ({"nnodes": 2}, "--nnodes needs --master-addr"),
        ({"node_rank": 1}, "must be below --nnodes 1"),
        ({"temperature": 2}, "--temperature needs --teacher"),
        ({"encoding": "hex"}, "--encoding hex is unknown"),
        ({"columns": "promt=a"}, 'did you mean "prompt"'),
        ({"loss": "dpo"}, 'line 1: no "chosen" and no "rejected"'),
        ({"model": "./nowhere"}, "--model ./nowhere: no such folder"),
        ({"eval_data": "nowhere.txt"}, "nowhere.txt: no such file"),
        ({"precision": "fp16"}, "fp16 needs a GPU"),
        ({"lora_alpha": 4}, "--lora-alpha needs --lora or --qlora"),
        ({"lora": True, "lora_targets": "q_proj,v_prj"}, 'no layer "v_prj" to adapt; choose from down_proj,'),
        ({"expert_parallel": 2}, "must divide the number of ranks"),
        *(
            ({"expert_parallel": 2, "nproc_per_node": 2} | more, words)
            for more, words in (
                ({"engine": "zero3"}, "runs under fsdp2"),
                ({}, "no stacked experts"),
                ({"precision": "fp16"}, "give --precision bf16"),
                ({"lora": True, "no_fuse": True}, "leave out --no-fuse"),
            )
        ),
        ({"qlora": True, "engine": "zero3"}, "ZeRO-3 cannot shard the 4-bit weights"),
        ({"engine": "none", "nproc_per_node": 2}, "--engine none runs as one process, not 2"),
        ({"engine": "fsdp1", "config": "a.json"}, "leave it out with --engine fsdp1"),
        ({"engine": "none", "compact_optimizer": True}, "needs --precision bf16"),
        ({"engine": "fsdp1", "compact_optimizer": True, "precision": "bf16", "lora": True}, "for training all weights"),
        ({"steps": 2, "epochs": 2}, "give one"),
        ({"eval_share": 1}, "--eval-share lies between 0 and 1"),
        ({"eval_share": 0.99}, "leaves none of 20 sequences"),
        ({"json": True}, "--json needs --preview"),
        ({"report_to": "wandb,comet"}, "--report-to takes wandb and mlflow"),
        ({"sequence_parallel": 2, "nproc_per_node": 3}, "must divide the number of ranks, which is 3"),
        ({"sequence_parallel": 4, "nproc_per_node": 4}, "its 2 heads and 2 key-value heads; give one of 1, 2"),
        ({"sequence_parallel": 2, "nproc_per_node": 2, "no_fuse": True}, 'fusing, "attention" or "unpad" is off'),
        ({"sequence_parallel": 2, "loss": "dpo"}, "--sequence-parallel splits cross-entropy only"),
    ],
)
def test_bad_flags(base, options, complaint):
    with pytest.raises(ValueError, match=re.escape(complaint)):
        train(**base | options)


def test_the_compact_optimizer_takes_no_engine_on_one_rank(job):
    compact = {"compact_optimizer": True, "precision": "bf16"}
    assert [job(**compact, nproc_per_node=ranks).recipe.engine for ranks in (1, 2)] == ["none", "zero3"]


def test_more_ranks_than_gpus(base, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ValueError, match="--nproc-per-node 2 needs a GPU for each rank, and 1 can be seen"):
        train(**base, nproc_per_node=2)


def test_a_teacher_with_another_tokenizer(base, tmp_path):
    teacher = support.save_model(tmp_path / "teacher", support.build_tokenizer(["other", "words"]))
    with pytest.raises(ValueError, match=r"tokenizer of --teacher .*teacher differs from that of --model .* is '"):
        train(**base, teacher=teacher)


def test_a_model_that_lacks_what_the_run_needs(base, tmp_path, tokenizer):
    base["model"] = support.save_model(tmp_path / "model", tokenizer, vocab_size=100)
    with pytest.raises(ValueError, match="has a vocabulary of 100"):
        train(**base)
    (tmp_path / "model" / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="no weights; --random-init"):
        train(**base)
    for path in (tmp_path / "model").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ValueError, match="tokenizer"):
        train(**base, random_init=True)


def test_a_chat_template_can_be_supplied(base, tmp_path, tokenizer):
    base["model"] = support.save_model(tmp_path / "model", tokenizer)
    (tmp_path / "model" / "chat_template.jinja").rename(tmp_path / "chat.jinja")
    talk = [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "sat"}]
    base["data"] = support.write_rows(tmp_path / "chat.jsonl", [{"messages": talk}])
    with pytest.raises(ValueError, match="no chat template; give --chat-template"):
        train(**base)
    path = tmp_path / "chat.jinja"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text("é" + support.CHAT, encoding, newline="\r\n")
        assert "\né<s><turn>user\na cat</s><turn>assistant\n[[sat</s>]]" in train(**base, chat_template=path, preview=1)
    path.write_text("é" + support.CHAT, "cp1252")
    with pytest.raises(ValueError, match=r"chat\.jinja, line 1: this is not UTF-8 text; save the file as UTF-8$"):
        train(**base, chat_template=path, preview=1)
    path.write_text("\n", "utf-8-sig")
    with pytest.raises(ValueError, match=r"chat\.jinja: the file is empty"):
        train(**base, chat_template=path, preview=1)


def test_a_flag_beats_the_json_and_the_json_beats_the_default(job):
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.25, "eps": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_max_lr": "auto", "total_num_steps": "auto"}},
        "zero_optimization": {"stage": 2},
        "liger_dist": {"activations": "mlp", "rope": False},
    }
    plain = job(config, nproc_per_node=2, epochs=2)
    assert dataclasses.astuple(plain.recipe)[:8] == ("zero2", 2, "bf16", 12, 3, 0.25, 0.0, 0.5)
    assert plain.deepspeed["scheduler"]["params"] == {"warmup_max_lr": 0.25, "total_num_steps": 4}
    assert "eps" not in plain.deepspeed["optimizer"]["params"]

    flagged = job(config, lr=0.5, batch_size=7, precision="fp32", activations="layer", schedule="linear").deepspeed
    assert flagged["optimizer"]["params"]["lr"] == 0.5 and flagged["gradient_accumulation_steps"] == 3
    assert not flagged["bf16"]["enabled"] and "scheduler" not in flagged
    assert (flagged["liger_dist"]["activations"], flagged["liger_dist"]["rope"]) == ("layer", False)


@pytest.mark.parametrize(
    ("config", "options", "complaint"),
    [
        ({"liger_dist": {"nrom": True}}, {}, 'did you mean "norm"'),
        ({"zero_optimization": {"stage": 2}}, {"engine": "zero3"}, "has ZeRO stage 2"),
        ({"zero_optimization": {"stage": 3, "ofload_param": {}}}, {}, "ofload_param"),
        ({"zero_optimization": {"stage": 0}}, {"precision": "fp16"}, "use stage 1, or --precision bf16"),
        ({"zero_optimization": {"stage": 4}}, {}, "stage"),
        ({"train_batch_size": "8"}, {}, '"train_batch_size" must be a positive int'),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}, {}, "make 4"),
        ({"tensor_parallel": {"autotp_size": 2}}, {}, 'does not support "tensor_parallel"'),
        ({"a": "a" * 70_000}, {}, "is larger than 64 KiB"),
        ({"a": json.loads("[" * 40 + "]" * 40)}, {}, "is nested more than 32 deep"),
        ({"optimizer": {"type": "AdamWW"}}, {}, 'has an optimizer "AdamWW"'),
        ({"optimizer": {"type": "AdamW", "params": {"beats": [0.9, 0.9]}}}, {}, 'no setting "beats"'),
        ({"optimizer": {"type": "Adam", "params": {"betas": [2.0, 0.9]}}}, {}, "Invalid beta"),
        ({"optimizer": {"type": "SGD"}}, {}, '"zero_allow_untested_optimizer": true'),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0}}}, {}, "a learning rate of 0 trains nothing"),
        ({"scheduler": {"type": "WarmupLr"}}, {}, 'has a scheduler "WarmupLr"'),
        ({"scheduler": {"type": "WarmupDecayLR"}}, {}, "total_num_steps"),
        ({"scheduler": {"type": "WarmupLR"}}, {"steps": 2}, "a learning rate of 0 for all 2 steps"),
        ({"scheduler": {"type": "LRRangeTest"}}, {"lr": 0.1}, "--lr has no effect on the LRRangeTest"),
        ({"scheduler": {"type": "ConstantLR"}}, {"warmup_steps": 2}, "--warmup-steps has no effect"),
    ],
)
def test_bad_json(job, config, options, complaint):
    with pytest.raises(ValueError, match=re.escape(complaint)):
        job(config, **options)


def test_a_config_too_deep_to_parse_is_refused(base, tmp_path):
    (tmp_path / "deep.json").write_text('{"a":' * 9000 + "1" + "}" * 9000)
    with pytest.raises(ValueError, match=r"deep\.json is nested more than 32 deep"):
        train(**base, config=tmp_path / "deep.json")


def test_a_config_means_what_it_means_to_deepspeed(job):
    recipe = job({"bf16": {"enabled": "false"}, "zero_optimization": {"stage": "2"}}).recipe
    assert (recipe.precision, recipe.engine) == ("fp32", "zero2")
    assert job({"bfloat16": {"enabled": "yes"}, "zero_optimization": True}).recipe.precision == "bf16"


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("qwen3", {"num_key_value_heads": 1}, None),
        ("bloom", {}, "it carries state from one document into the next"),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 1}, None),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1}, None),
        ("nemotron_h", {"layers_block_type": ["mamba", "attention"], "num_key_value_heads": 1}, None),
        (
            "llama4_text",
            {"num_key_value_heads": 1, "num_local_experts": 2, "num_hidden_layers": 4},
            "it treats a document differently",
        ),
        ("gemma2", {"num_key_value_heads": 1}, None),
        ("llama", {"attention_dropout": 0.1}, None),
        ("deepseek_v3", LATENT, None),
    ],
)
def test_a_model_that_cannot_take_documents_gets_padded_rows_and_no_sequence_parallelism(
    job, tmp_path, tokenizer, capsys, kind, settings, reason
):
    model = support.save_model(tmp_path / "model", tokenizer, kind=kind, **settings)
    assert job(model=model).data.as_documents == (reason is None)
    if reason is not None:
        assert re.search(f"note: rows are padded.*{reason}", capsys.readouterr().err)
        with pytest.raises(ValueError, match=f"--sequence-parallel 2 cannot split .*{reason}"):
            job(model=model, sequence_parallel=2, nproc_per_node=2)


def test_packs_that_attention_takes_only_by_a_mask_get_a_row_each(job):
    data = job({"liger_dist": {"attention": False}}, pack=True).data
    assert data.as_documents and not data.joined
    packs = [[[np.arange(length, dtype=np.int32)] for length in lengths] for lengths in ((2, 3), (4,))]
    batch = collate(packs, packs[0], Size.of(packs), torch.device("cpu"), data.as_documents, data.joined)
    assert batch.position_ids.tolist() == [[0, 1, 0, 1, 2], [0, 1, 2, 3, 0]] and batch.labels[1, 4] == -100


@pytest.mark.parametrize(
    ("settings", "options", "complaint"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, {}, "cannot dequantise that format; name the"),
        ({"quantization_config": {"quant_method": "novel"}}, {"lora": True}, "stored in novel: transformers refuses"),
        ({"vocab_size": 400}, {}, r"embed_tokens.weight is stored with the shape \(\d+, 32\), and config.json"),
        ({"tie_word_embeddings": False}, {"teacher": True}, "have no lm_head.weight .* name a teacher that has all"),
    ],
)
def test_stored_weights_that_cannot_be_used(job, tmp_path, tokenizer, settings, options, complaint):
    folder = stores.rewrite(support.save_model(tmp_path / "stored", tokenizer), **settings)
    with pytest.raises(ValueError, match=complaint):
        job(**{"teacher": folder} if "teacher" in options else options | {"model": folder})


@pytest.mark.parametrize(
    ("settings", "options", "complaint"),
    [
        ({}, {"lora": True, "lora_rank": 4}, "has --lora-rank 2, not 4; leave that flag out"),
        ({}, {"random_init": True}, "leave out --random-init"),
        ({"base_model_name_or_path": "/gone"}, {}, 'there is no such folder; set "base_model_name_or_path"'),
        ({"base_model_name_or_path": None}, {}, "names no base model"),
        ({"init_lora_weights": "pissa"}, {}, "rewrites its base model"),
        ({"peft_type": "IA3"}, {}, "of type IA3, and not LoRA"),
        ({"task_type": "SEQ_CLS"}, {}, "is an adapter for SEQ_CLS"),
        ({"r": 3}, {}, "does not fit its base model: .*size mismatch"),
        ({"target_modules": ["q_proj", "v_proj"]}, {}, "does not fit its base model: it lacks .*v_proj"),
        ({"layers_to_transform": [0]}, {}, "does not fit its base model: that has no place for .*layers.1"),
    ],
)
def test_an_adapter_that_cannot_be_gone_on_from(job, tmp_path, model, settings, options, complaint):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).save_pretrained(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(ValueError, match=complaint):
        job(model=str(path.parent), **options)


def test_epochs_count_passes_over_what_is_not_held_out(job):
    assert job(epochs=2.5, batch_size=5).steps == 10
    assert job(epochs=3, batch_size=5, eval_share=0.25).steps == 9
    assert job(epochs=2, batch_size=2, pack=True, seq_len=20).steps == 5  # four rows of 5 tokens in each


def test_a_preview_shows_the_first_examples_and_writes_nothing(base, tmp_path):
    lines = train(**base, preview=2, json=True).splitlines()
    assert list(map(json.loads, lines)) == [{"text": "<s>a cat sat</s>", "trained": [" sat</s>"]}] * 2
    assert train(**base, preview=3).count("<s>a cat[[ sat</s>]]") == 3
    assert not (tmp_path / "out").exists()


def test_a_folder_of_data_is_read_without_what_other_flags_name(base, tmp_path):
    (data := tmp_path / "set" / "run").mkdir(parents=True)
    for path in (data.parent / "a.jsonl", data.parent / "held.jsonl", data / "metrics.jsonl"):
        support.write_rows(path, [{"text": path.stem}])
    base |= {"data": data.parent, "eval_data": data.parent / "held.jsonl", "output": data}
    said = train(**base, dry_run=True)
    assert "\ndata: 1 rows" in f"\n{said}" and re.search(r"2 left out of the folder.*held\.jsonl", said)


def test_tokens_are_kept_until_something_that_they_depend_on_changes(base, job, tmp_path, tokenizer, capsys):
    def kept(**options):
        job(fuse=False, **options)
        return "tokenised before" in capsys.readouterr().out

    assert [kept(), kept(), kept(lr=1.0, seed=1)] == [False, True, True]
    assert [kept(seq_len=4), kept(), kept(columns="text=prompt"), kept()] == [False] * 4
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    assert [kept(chat_template=str(tmp_path / "chat.jinja")), kept()] == [False] * 2
    other = support.save_model(tmp_path / "other", support.build_tokenizer(["sat", "cat"]))
    assert [kept(model=other), kept()] == [False] * 2
    data, tokens = tmp_path / "a.jsonl", tmp_path / "out/.tokens/node-0/data/tokens"
    stamp = data.stat()
    data.write_text(data.read_text().replace("cat", "dog"))
    os.utime(data, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert [kept(), kept()] == [False, True]
    whole = tokens.read_bytes()
    tokens.write_bytes(bytes(len(whole)))
    assert not kept() and tokens.read_bytes() == whole


@pytest.mark.parametrize(
    ("schedule", "rates"), [("constant", [4, 4, 4, 4]), ("linear", [4, 3, 2, 1]), ("cosine", [4, 3.4142, 2, 0.5858])]
)
def test_schedules(job, schedule, rates):
    resolved = job(lr=4.0, steps=6, warmup_steps=2, schedule=schedule)
    assert [resolved.learning_rate(step) for step in range(1, 7)] == pytest.approx([2, 4, *rates], rel=1e-4)


@pytest.fixture
def held(base, job):
    """An output folder whose run has a checkpoint at step 2."""
    folder, first = Folder(base["output"]), job()
    folder.checkpoint(2).mkdir(parents=True)
    write_record(folder.record, first, None)
    write_record(folder.checkpoint(2) / "checkpoint.json", first, 2, checksums={})
    (folder.path / "notes.txt").write_text("mine")
    return folder


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({}, "holds a run .* --resume to go on with it, --overwrite to delete it"),
        ({"overwrite": True, "data": "nowhere.txt"}, "no such file"),
        ({"resume": True, "seed": 1, "batch_size": 2}, "--batch-size was 8, not 2; --seed was 0, not 1"),
        ({"resume": True, "columns": "text=prompt"}, "--data was"),
        ({"resume": True, "nproc_per_node": 2}, "saved by 1 ranks, and DeepSpeed cannot resume it on 2"),
        ({"resume": True, "pack": True, "eval_share": 0.5}, "--pack was False, not True; --eval-share was None"),
        ({"resume": True, "lora": True}, "--lora was False, not True"),
        ({"resume": True, "steps": 1}, "has reached step 2"),
    ],
)
def test_a_held_run_is_not_touched_unless_it_can_go_on(base, held, options, complaint):
    before = held.record.read_text()
    with pytest.raises(ValueError, match=complaint):
        train(**base | options)
    assert held.saved_steps() == [2] and held.record.read_text() == before


def test_overwrite_deletes_the_run_alone_and_never_its_own_input(base, job, held, tokenizer):
    with pytest.raises(ValueError, match=r"--model .* would be overwritten"):
        train(**base | {"model": support.save_model(held.final, tokenizer)}, overwrite=True)
    held.begin(job(overwrite=True))
    assert sorted(path.name for path in held.path.iterdir()) == [".lock", ".tokens", "notes.txt", "run.json"]


def test_a_finished_run_without_a_checkpoint_is_not_started_again(base, job, held):
    held.begin(job(overwrite=True))
    held.final.mkdir()
    write_record(held.record, job(), 3)
    with pytest.raises(ValueError, match="finished without a checkpoint"):
        train(**base, resume=True, steps=9)


def test_a_checkpoint_of_another_format_is_refused(base, held):
    (held.checkpoint(2) / "checkpoint.json").write_text('{"format": 5}')
    with pytest.raises(ValueError, match="has format 5, and this liger-dist reads up to 4"):
        train(**base, resume=True)


def test_two_launchers_cannot_share_a_folder(base, held):
    with held.locked(), pytest.raises(ValueError, match="another run is writing"):
        train(**base, resume=True)


def test_out_of_memory_suggests_the_next_level(job):
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert "out of memory; try --activations mlp, or --micro-batch-size 4" in outcome.explain(job(), caught.value)
    assert "try --activations offload" in outcome.explain(job(activations="layer"), torch.OutOfMemoryError())
    refusal = 'A "memory_budget" of 9 bytes would do'
    assert outcome.explain(job(memory_budget="1MiB"), MemoryError(refusal)) == refusal
    assert "try --fuse" in outcome.explain(job(fuse=False), torch.OutOfMemoryError())


def test_out_of_memory_suggests_nothing_that_would_be_refused(job):
    advice = outcome.explain(job(qlora=True, engine="zero2", nproc_per_node=2), torch.OutOfMemoryError())
    assert "zero3" not in advice and "qlora" not in advice


def test_a_refusal_by_a_rank_ends_with_the_status_of_bad_input(job, capsys):
    refused = job()
    status = outcome.note_failure(refused, 0, outcome.Refusal("no room"))
    assert outcome.report(refused, Folder(refused.options.output), {0: status, 1: outcome.LOST_PEER}) == 2
    assert "error: no room" in capsys.readouterr().err


def test_a_cause_that_the_locale_cannot_encode_is_still_reported(job, capsys):
    failed = job()
    cause = outcome.TrainingError("cannot read caf\udce9")  # a Latin-1 file name, as Python holds it under UTF-8
    status = outcome.note_failure(failed, 0, cause)
    assert outcome.report(failed, Folder(failed.options.output), {0: status}) == 1
    assert r"error: cannot read caf\udce9" in capsys.readouterr().err


def test_a_full_disk_is_recognised_inside_another_error(job):
    error = RuntimeError("unexpected pos 64 vs 0")
    error.__context__ = OSError(errno.ENOSPC, "No space left on device")
    assert "the disk is full" in outcome.explain(job(), error)
    assert outcome.explain(job(), RuntimeError("unexpected pos 64 vs 0")) is None
