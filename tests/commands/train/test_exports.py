"""Whatever form a model is stored in, a run starts from that model and ends with the one that it trained.

Each step takes all the rows, and the same rows are held out. So the first loss is that of the stored model, and the
last evaluation is that of the trained one. Stock transformers gives both, a row at a time.
"""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from liger_dist.commands.train.data.store import ids
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.loop import datasets
from tests.commands.train import stores, support
from tests.commands.train.stores import stored
from tests.commands.train.support import metrics

OWN = {"tie_word_embeddings": False}
ROUTED = OWN | {"num_key_value_heads": 1, "head_dim": 16, "num_experts_per_tok": 2, "num_local_experts": 4}
OSS = ROUTED | {"kind": "gpt_oss", "intermediate_size": 32}
GPT2 = {"kind": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LORA, QLORA, FSDP = {"lora": True}, {"qlora": True}, {"engine": "fsdp2"}
# The stored model, and the flags.
CASES = {
    "own-head": ("own-head", {}),
    "own-head-lora": ("own-head", LORA),
    "no-head": ("no-head", FSDP),
    "no-head-lora": ("no-head", LORA),
    "4-bit": ("4-bit", {}),
    "4-bit-lora": ("4-bit", LORA),
    "4-bit-zero3": ("4-bit", LORA | {"engine": "zero3"}),
    "4-bit-gpt2": ("4-bit-gpt2", QLORA),
    "fp8": ("fp8", {}),
    "fp8-experts": ("fp8-experts", LORA),
    "mxfp4": ("mxfp4", LORA),
    "mxfp4-zero3": ("mxfp4", LORA | {"engine": "zero3"}),
    "compressed": ("compressed", LORA),
    "tied-ends": ("plain", LORA | {"lora_targets": "embed_tokens,lm_head,q_proj"}),
    "conv1d": ("gpt2", LORA | {"lora_targets": r"c_attn,.*\.1\.mlp\.c_fc"}),
    "stacks": ("oss", LORA | {"lora_targets": "experts,router"}),
    "experts-dropout": ("mixtral", LORA | {"lora_dropout": 1e-9}),
    "router-as-linear": ("phimoe", LORA),
    "resized-adapter": ("resized-adapter", {}),
    "own-adapter": ("own-head-lora", {}),
    "own-4-bit-adapter": ("4-bit-lora", {}),
}
OTHERS = {
    "qlora-experts": ("mixtral", QLORA),
    "qlora-format-3": ("mixtral", QLORA | {"format": 3}),
    "qlora-fp8-experts": ("fp8-experts", QLORA),
    "qlora-fp8": ("fp8", QLORA),
    "compressed-kept": ("compressed", LORA | {"fp8": True}),
    "fp8-kept": ("fp8", LORA | {"fp8": True, "card_with_fp8": True}),
    "vanishing": ("vanishing", QLORA | {"vanishes": True}),
    "merge-fails": ("plain", LORA | {"lora_rank": 1, "file_limit": 60_000}),
    "merge-resumed": ("plain", LORA | {"lora_rank": 1, "file_limit": 60_000}),
    "disk-fills": ("plain", FSDP | {"disk": "fills"}),
    "disk-full": ("plain", FSDP | {"disk": "full"}),
    "unsavable": ("plain", LORA | {"unmergeable": True}),
}


def save_models(folder, tokenizer):
    """Returns their folders by name, and for those that transformers cannot load plainly, their weights."""
    kinds = {"plain": {}, "own-head": OWN, "no-head": {}, "4-bit": {}, "4-bit-gpt2": GPT2, "fp8": {}, "compressed": {}}
    kinds |= {"fp8-experts": ROUTED | {"kind": "mixtral"}, "mixtral": ROUTED | {"kind": "mixtral"}, "mxfp4": OSS}
    kinds |= {"gpt2": GPT2, "oss": OSS, "vanishing": {}, "phimoe": ROUTED | {"kind": "phimoe"}}
    paths = {name: support.save_model(folder / f"model-{name}", tokenizer, **it) for name, it in kinds.items()}
    stores.rewrite(paths["own-head"], tie_word_embeddings=True)
    stores.rewrite(paths["no-head"], tie_word_embeddings=False)
    stores.by_bitsandbytes(paths["4-bit"], bnb_4bit_quant_storage=torch.float32)
    stores.by_bitsandbytes(paths["4-bit-gpt2"])
    plain = {name: stores.in_fp8(paths[name], name == "compressed") for name in ("fp8", "fp8-experts", "compressed")}
    plain["mxfp4"] = stores.in_mxfp4(paths["mxfp4"])
    stores.rewrite(paths["fp8-experts"], stored(paths["fp8-experts"]) | {"model.layers.2.extra": torch.ones(3)})
    Path(paths["fp8"], "hf_quant_config.json").write_text("{}")
    for name, tensors in plain.items():
        stores.rewrite(shutil.copytree(paths[name], folder / f"plain-{name}"), tensors, quantization_config=None)
    return paths | {"resized-adapter": save_resized_adapter(folder / "model-resized-adapter", paths["plain"])}


def save_resized_adapter(folder, base):
    """As a script leaves it that added a token, and trained the head whole."""
    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base)
    tokenizer.add_tokens(["cat dog"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    model.get_output_embeddings().weight.data *= 1.5
    model.save_pretrained(folder, save_embedding_layers=True)
    tokenizer.save_pretrained(folder)
    model.merge_and_unload().save_pretrained(folder.with_name("plain-resized-adapter"))
    return str(folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("exports")
    paths = save_models(folder, tokenizer)
    rows = [*support.sample_rows(["prompt", "completion"], 3), {"prompt": "a cat dog", "completion": " sat"}]
    data = support.write_rows(folder / "rows.jsonl", rows)
    usual = {"data": data, "eval_data": data, "steps": 2, "batch_size": 4, "lr": 1e-2}
    jobs = {}
    for name, (model, flags) in (CASES | OTHERS).items():
        model = paths.get(model) or str(folder / model / "final" / "adapter")
        if "compressed" not in name or find_spec("compressed_tensors"):
            jobs[name] = usual | {"model": model, "output": str(folder / name)} | flags
    jobs["merge again"] = jobs["merge-resumed"] | {"resume": True, "file_limit": None}
    (folder / "tmp").mkdir()
    support.run_jobs(folder, list(jobs.values()), ranks=1, TMPDIR=str(folder / "tmp"))
    return folder


@torch.no_grad()
def loss_of(model, output):
    data, losses = datasets(Job.read(output / ".node-0" / "job.json"))[0], []
    model = AutoModelForCausalLM.from_pretrained(model, device_map="cpu") if isinstance(model, Path) else model
    for module in model.eval().modules():  # in eval mode a CPU may repack 4-bit weights, and round them again
        module.training = type(module).__name__ == "Linear4bit"
    for ((tokens,),) in map(data.__getitem__, range(len(data))):
        row = torch.from_numpy(ids(tokens)).long()
        each = torch.nn.functional.cross_entropy(model(row[None]).logits[0, :-1], row[1:], reduction="none")
        losses.append(each[tokens[1:] >= 0])
    return pytest.approx(torch.cat(losses).mean().item(), rel=2e-5)


def said(output):
    return (output / "said").read_text()


@pytest.mark.parametrize("name", CASES)
def test_a_run_starts_from_the_stored_model_and_exports_the_trained_one(runs, name):
    if name == "compressed":
        pytest.importorskip("compressed_tensors")
    output, source = runs / name, CASES[name][0]
    assert not (output / "error").exists(), (output / "error").read_text()
    first, last = metrics(output)
    start = next(it for it in (f"plain-{source}", f"model-{source}", f"{source}/final") if (runs / it).exists())
    if source != "no-head":  # whose head is drawn anew each time
        assert first["loss"] == loss_of(runs / start, output)
    assert last["eval_loss"] == loss_of(output / "final", output) and last["eval_loss"] < first["loss"] - 0.02
    assert "quantization_config" not in json.loads((output / "final" / "config.json").read_text())
    assert not (output / "unmerged-adapter").exists()


@pytest.mark.parametrize("name", ["no-head-lora", "tied-ends", "stacks", "experts-dropout", "resized-adapter"])
def test_peft_loads_the_adapter_alone_to_the_same_model(runs, name):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(runs / name / "final" / "adapter")
    assert metrics(runs / name)[-1]["eval_loss"] == loss_of(model, runs / name)


def test_going_on_trains_the_same_adapter(runs):
    before, after = (stored(runs / name / "final" / "adapter") for name in ("own-head-lora", "own-adapter"))
    assert before.keys() == after.keys()
    assert all(0 < (after[key] - it).abs().max() < 0.021 for key, it in before.items())  # two steps of Adam


def test_a_dequantised_model_keeps_its_names_and_what_is_not_loaded_but_not_its_scales(runs):
    expected = stored(runs / "plain-fp8-experts").keys() | {"model.layers.2.extra"}
    assert stored(runs / "fp8-experts" / "final").keys() == expected
    assert not (runs / "fp8" / "final" / "hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("name", "source"),
    [("qlora-fp8", "plain-fp8"), ("qlora-fp8-experts", "plain-fp8-experts"), ("qlora-experts", "model-mixtral")],
)
def test_qlora_is_merged_into_the_stored_values(runs, name, source):
    model = AutoModelForCausalLM.from_pretrained(runs / source)
    merged = peft.PeftModel.from_pretrained(model, runs / name / "final" / "adapter").merge_and_unload()
    torch.testing.assert_close(support.weights(runs / name / "final"), merged.state_dict())
    assert "in 4 bits (" in said(runs / name)


@pytest.mark.parametrize("name", ["fp8", "compressed"])
def test_with_lora_and_fp8_a_model_stays_in_fp8_and_is_exported_without_its_scales(runs, name):
    if name == "compressed":
        pytest.importorskip("compressed_tensors")
    kept, dequantised = runs / f"{name}-kept", runs / name
    assert "are dequantised" not in said(kept) and "and are dequantised" in said(dequantised)
    assert metrics(kept)[0]["loss"] == pytest.approx(metrics(dequantised)[0]["loss"], rel=2e-3)  # inputs are rounded
    model = AutoModelForCausalLM.from_pretrained(runs / f"plain-{name}")
    merged = peft.PeftModel.from_pretrained(model, kept / "final" / "adapter").merge_and_unload()
    torch.testing.assert_close(support.weights(kept / "final"), merged.state_dict())
    assert stored(kept / "final").keys() == stored(dequantised / "final").keys()


def test_a_run_outlives_the_folder_of_its_model(runs, tokenizer):
    output = runs / "vanishing"
    assert metrics(output)[-1]["eval_loss"] == loss_of(output / "final", output)
    assert AutoTokenizer.from_pretrained(output / "final").get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("mxfp4", r"with adapters .*: .*mlp.experts.gate_up_proj, mlp.experts.down_proj"),
        ("mxfp4", r"frozen, with no adapter .*: embed_tokens, mlp.router, lm_head\n  in 4 bits .*experts.gate_up"),
        ("mxfp4-zero3", r"stored in mxfp4, and are dequantised"),
        ("conv1d", r"with adapters \(10,240\): attn.c_attn, mlp.c_fc\n"),
        ("experts-dropout", r"frozen, with no adapter .*experts.*\n.*leave out --lora-dropout"),
        ("qlora-experts", r"in 4 bits \(43,008\): self_attn.q_proj.*mlp.experts.gate_up_proj"),
        ("qlora-format-3", r"in 4 bits \(6,144\): self_attn.q_proj.*\n  not quantised .*mlp.experts.gate_up_proj"),
        ("no-head-lora", r"(?s)have no lm_head.weight .*tie_word_embeddings.*trained whole .*: lm_head"),
        ("own-head-lora", r"liger-dist: \d+ fused, 0 skipped"),
    ],
)
def test_the_run_says_what_it_trains_and_how(runs, name, words):
    assert re.search(words, said(runs / name)), said(runs / name)


def test_a_merge_that_fails_leaves_the_adapter_and_resume_merges_it(runs):
    failed, resumed = runs / "merge-fails", runs / "merge-resumed"
    assert "cannot write to" in (failed / "error").read_text() and not (failed / "final").exists()
    expected = metrics(failed)[-1]["eval_loss"]
    assert expected == loss_of(peft.AutoPeftModelForCausalLM.from_pretrained(failed / "unmerged-adapter"), failed)
    assert expected == loss_of(resumed / "final", resumed) and len(metrics(resumed)) == 2
    assert "in the first step" not in said(resumed) and (resumed / "final" / "adapter").exists()


def test_a_model_that_cannot_be_written_and_has_no_checkpoint_goes_to_another_disk(runs):
    output = runs / "disk-fills"
    elsewhere = re.search(r"the disk is full.* is in (\S+) instead", (output / "error").read_text())[1]
    assert metrics(output)[-1]["eval_loss"] == loss_of(Path(elsewhere), output)


@pytest.mark.parametrize(("name", "words"), [("disk-full", "GiB free; make room"), ("unsavable", "could not be saved")])
def test_a_run_that_could_not_save_its_model_makes_no_step(runs, name, words):
    assert words in (runs / name / "error").read_text() and not (runs / name / "metrics.jsonl").exists()
