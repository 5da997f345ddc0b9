"""Every engine and loss against one stock process in float64, which sees each sequence alone and unpadded."""

import json
import math
import re
import signal
from collections import defaultdict
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForCausalLM, AutoTokenizer

from liger_dist.commands.quantised import is_packed
from liger_dist.commands.train import models
from liger_dist.commands.train.data.samples import samples_of
from liger_dist.commands.train.data.store import ids
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.loop import datasets
from tests.commands.train import stores, support
from tests.commands.train.support import metrics, weights
from tests.compare import assert_close, error
from tests.engines.support import ROOT

SHARDED = ("zero3", "fsdp2")
NATIVE = ("none", "fsdp1")  # which share most of their code with fsdp2
PACKED = {"pack": True, "seq_len": 40}
# Five rows on two ranks, two at a time: the ranks' token counts differ, and one has nothing for its second forward.
CASES = {
    **{engine: {"engine": engine} for engine in ("zero2", *SHARDED)},
    **{f"{engine}-stock": {"engine": engine, "fuse": False} for engine in SHARDED},
    **{f"{engine}-lora": {"engine": engine, "lora": True} for engine in ("zero2", *SHARDED)},
    **{f"{engine}-new": {"engine": engine, "random_init": True, "activations": "layer"} for engine in SHARDED},
    **{f"{engine}-dpo": {"engine": engine, "loss": "dpo"} for engine in ("zero2", *SHARDED)},
    **{f"{engine}-teacher": {"engine": engine, "teacher": "teacher"} for engine in SHARDED},
    **{f"{engine}-fit": {"engine": engine, "memory_budget": "4GiB"} for engine in SHARDED},
    "dpo-stock": {"loss": "dpo", "fuse": False, "beta": 0.5},
    "teacher-stock": {"engine": "fsdp2", "teacher": "teacher", "fuse": False},
    "orpo": {"loss": "orpo"},
    "simpo": {"engine": "fsdp2", "loss": "simpo"},
    "cpo": {"engine": "fsdp2", "loss": "cpo", "lora": True},
    "config": {"config": "auto"},
    "config-offload": {"config": "offload"},
    "gpt2-lora": {"engine": "fsdp2", "model": "gpt2", "lora": True},
    "moe": {"model": "moe"},
    "by-tokens": {"engine": "fsdp2", "micro_batch_size": None, "eval_data": None, "eval_share": 0.25},
    "lora-options": {"engine": "fsdp2", "lora": True, "lora_alpha": 3.0, "lora_targets": "q_proj,mlp.up_proj"},
    "pack": {"engine": "fsdp2", "model": "window", **PACKED},
    "pack-stock": {"engine": "zero2", "fuse": False, **PACKED},
    "pack-orpo": {"engine": "fsdp2", "loss": "orpo", **PACKED | {"seq_len": 80}},
    "pack-convolution": {"engine": "fsdp2", "model": "convolution", **PACKED},
    **{f"{engine}-split": {"engine": engine, "sequence_parallel": 2} for engine in ("zero2", *SHARDED)},
    "split-pack": {"sequence_parallel": 2, "model": "window", "activations": "layer", **PACKED},
    "balanced": {"model": "balanced"},
    "balanced-packs": {"engine": "fsdp2", "model": "balanced", "fuse": False, "micro_batch_size": None, **PACKED},
    "dpo-layer-dropout": {"loss": "dpo", "model": "opt", "activations": "layer"},
    "dpo-sampling-router": {"engine": "fsdp2", "loss": "dpo", "model": "phimoe"},
    "dpo-from-an-adapter": {"engine": "fsdp2", "loss": "dpo", "model": "adapter"},
    "other-card": {"engine": "fsdp2", "other_card": True},
    "other-card-pack": {"engine": "fsdp2", "other_card": True, "loss": "orpo", **PACKED | {"seq_len": 80}},
    "own-head": {"model": "own-head"},
    "fp8": {"model": "fp8", "engine": "fsdp2"},
    "experts-lora": {"model": "gpt_oss", "lora": True},
    "split-experts": {"engine": "fsdp2", "model": "balanced", "expert_parallel": 2, "activations": "layer"},
    "split-experts-lora": {"engine": "fsdp2", "model": "gpt_oss", "expert_parallel": 2, "lora": True},
    "split-experts-dpo": {"engine": "fsdp2", "model": "moe", "expert_parallel": 2, "loss": "dpo"},
    "split-lora": {"engine": "fsdp2", "sequence_parallel": 2, "lora": True, "memory_budget": "4GiB"},
    **{engine: {"engine": engine} for engine in NATIVE},
    **{f"{engine}-lora": {"engine": engine, "lora": True} for engine in NATIVE},
    **{f"{engine}-dpo": {"engine": engine, "loss": "dpo", "activations": "layer"} for engine in NATIVE},
    **{f"{engine}-teacher": {"engine": engine, "teacher": "teacher"} for engine in NATIVE},
    "fsdp1-new": {"engine": "fsdp1", "random_init": True, "fuse": False},
    "fsdp1-experts": {"engine": "fsdp1", "model": "gpt_oss", "lora": True, "memory_budget": "4GiB"},
    "fsdp1-from-an-adapter": {"engine": "fsdp1", "loss": "dpo", "model": "adapter"},
    "fsdp1-split": {"engine": "fsdp1", "sequence_parallel": 2},
    "fsdp1-alone": {"engine": "fsdp1", "alone": True},
    "zero0": {"config": "stage0"},
    "zero0-split": {"config": "stage0", "sequence_parallel": 2},
    "zero1": {"config": "stage1"},
}
HALVES = {
    **{f"{engine}-{half}": {"engine": engine, "precision": half} for engine in SHARDED for half in ("bf16", "fp16")},
    **{f"{engine}-bf16-lora": {"engine": engine, "precision": "bf16", "lora": True} for engine in SHARDED},
    **{f"{engine}-bf16-teacher": {"engine": engine, "precision": "bf16", "teacher": "teacher"} for engine in SHARDED},
    **{f"{engine}-{half}": {"engine": engine, "precision": half} for engine in NATIVE for half in ("bf16", "fp16")},
    **{
        f"{engine}-bf16-compact": {"engine": engine, "precision": "bf16", "compact_optimizer": True}
        for engine in NATIVE
    },
    "none-bf16-teacher": {"engine": "none", "precision": "bf16", "teacher": "teacher"},
    "fsdp1-bf16-lora": {"engine": "fsdp1", "precision": "bf16", "lora": True},
    "fsdp1-bf16-alone": {"engine": "fsdp1", "precision": "bf16", "alone": True},
    "split-experts-bf16": {"engine": "fsdp2", "model": "moe", "expert_parallel": 2, "precision": "bf16"},
    "zero0-bf16": {"config": "stage0", "precision": "bf16"},
}
# LoRA on a checkpoint that stays in FP8. In bf16 the engines would cast its weights and its scales, if they could.
# In fp32 they make one step, since in later ones the last bit of an adapter can change how an activation is rounded.
KEPT_CASES = {
    f"{engine}-{precision}-kept": {"engine": engine, "precision": precision, "fp8": True, "card_with_fp8": True} | case
    for engine in ("zero2", *SHARDED, *NATIVE)
    for precision, case in (
        ("fp32", {"model": "fp8-adapter", "steps": 1, "warmup_steps": 0}),
        ("bf16", {"model": "fp8", "lora": True}),
    )
}
RESUMED = ("zero2", "zero3-lora", "fsdp2-lora", "zero3-dpo", "zero3-bf16", "fsdp2-fp16", "dropout", "zero2-split")
RESUMED += ("fsdp2-qlora-experts", "zero2-qlora-experts", "none-fp16", "none-bf16-compact", "zero0-bf16")
RESUMED += ("fsdp1-fp16", "fsdp1-bf16-compact", "fsdp1-qlora", "fsdp1-alone", "split-experts")
RESUMED += tuple(f"{engine}-bf16-kept" for engine in ("zero2", "fsdp1", *SHARDED))
OTHERS = {
    "dropout": {"engine": "fsdp2", "model": "dropout"},
    "always-noisy": {"engine": "fsdp2", "loss": "simpo", "fuse": False, "always_noisy": True},
    **{f"{engine}-qlora": {"engine": engine, "qlora": True} for engine in ("zero2", "fsdp2", *NATIVE)},
    **{f"{it}-qlora-experts": {"engine": it, "qlora": True, "model": "moe"} for it in ("zero2", "fsdp1", "fsdp2")},
    "in-fp8": {"engine": "fsdp2", "precision": "bf16", "fp8": True, "any_size": True},
    **{f"{engine}-nan": {"engine": engine, "lr": 1e30, "save_every": 1} for engine in (*SHARDED, *NATIVE)},
    "none-bf16-dpo": {"engine": "none", "precision": "bf16", "loss": "dpo"},
    "fsdp1-bf16-dpo": {"engine": "fsdp1", "precision": "bf16", "loss": "dpo", "model": "fp32-router"},
    "fsdp1-overflow": {
        "engine": "fsdp1",
        "precision": "fp16",
        "overflow": True,
        "save_every": 1,
        "keep_checkpoints": 3,
    },
}
CONFIG = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
    "train_batch_size": "auto",
    "liger_dist": {"activations": "mlp"},
}


def unrunnable(case, on_gpu):
    """The reason why a case cannot run on this kind of device, if there is one."""
    if on_gpu and case.keys() & {"sequence_parallel", "expert_parallel"}:
        return "needs two ranks, and the GPU has one"
    if not on_gpu and case.get("precision") == "fp16" and case["engine"].startswith("zero"):
        return "DeepSpeed's fp16 needs a GPU"
    return None


# On a GPU machine the same cases run as one NCCL rank too, on the Triton kernels.
@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def runs(request, tmp_path_factory, model, tokenizer):
    folder = tmp_path_factory.mktemp("updates")
    (folder / "auto.json").write_text(json.dumps(CONFIG))
    # By default ZeRO-3 leaves every parameter of so small a model whole.
    (folder / "shard.json").write_text('{"zero_optimization": {"stage3_param_persistence_threshold": 0}}')
    on_gpu = request.param == "gpu"
    variants = {
        "teacher": {"seed": 1, "hidden_size": 48, "vocab_size": len(tokenizer) + 7},
        "dropout": {"attention_dropout": 0.3},
        "window": {"kind": "mistral", "sliding_window": 6, "num_key_value_heads": 1},
        "convolution": {"kind": "lfm2", "layer_types": ["conv", "full_attention"], "num_key_value_heads": 1},
        "gpt2": {"kind": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        "moe": {"kind": "mixtral", "num_local_experts": 2, "num_key_value_heads": 1, "tie_word_embeddings": False},
        "opt": {"kind": "opt", "ffn_dim": 48, "word_embed_proj_dim": 32, "dropout": 0.2, "layerdrop": 0.01},
        "own-head": {"tie_word_embeddings": False},
        "fp8": {},
    }
    variants["opt"]["enable_bias"] = False  # that of the keys has no gradient, and Adam would magnify its rounding
    routed = variants["moe"] | {"num_local_experts": 4, "num_experts_per_tok": 2}
    variants["balanced"] = routed | {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    variants["phimoe"] = routed | {"kind": "phimoe", "router_jitter_noise": 0.3, "input_jitter_noise": 0.1}
    variants["gpt_oss"] = routed | {"kind": "gpt_oss", "head_dim": 16}
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    variants["fp32-router"] = {"kind": "glm4_moe", "num_key_value_heads": 2, **sizes}
    paths = {name: support.save_model(folder / f"model-{name}", tokenizer, **it) for name, it in variants.items()}
    stores.rewrite(paths["own-head"], tie_word_embeddings=True)
    stores.in_fp8(paths["fp8"])
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], lora_dropout=0.2, init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).save_pretrained(folder / "adapter")
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    on_fp8 = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora)
    on_fp8.active_peft_config.base_model_name_or_path = paths["fp8"]
    on_fp8.save_pretrained(folder / "fp8-adapter")
    paths |= {name: str(folder / name) for name in ("adapter", "fp8-adapter")}
    paths |= {"auto": str(folder / "auto.json"), "offload": str(ROOT / "configs" / "zero3_offload.json")}
    for stage in (0, 1):
        paths[f"stage{stage}"] = str(folder / f"stage{stage}.json")
        Path(paths[f"stage{stage}"]).write_text(json.dumps({"zero_optimization": {"stage": stage}}))

    def job(name, case):
        columns = ["prompt", "chosen", "rejected"] if "loss" in case else ["prompt", "completion"]
        options = {
            "model": model,
            "data": support.write_rows(folder / f"{name}.jsonl", support.sample_rows(columns, 8)),
            "eval_data": support.write_rows(folder / f"{name}-eval.jsonl", support.sample_rows(columns, 5, seed=1)),
            "output": str(folder / name),
        }
        options |= {"steps": 3, "eval_every": 2, "batch_size": 5, "micro_batch_size": 2, "precision": "fp32"}
        options |= {"lr": 1e-3, "warmup_steps": 1, "weight_decay": 0.5}
        options |= {"beta": 0.3, "temperature": 2.0, "hard_weight": 0.25} if "teacher" in case else {}
        if case.get("engine", "zero3") == "zero3" and name != "zero3":
            options["config"] = str(folder / "shard.json")
        return options | case | {key: paths[value] for key, value in case.items() if value in paths}

    every = CASES | HALVES | KEPT_CASES | OTHERS
    cases = {name: case for name, case in every.items() if not unrunnable(case, on_gpu)}
    jobs = [job(name, case) for name, case in cases.items()]
    for name in filter(cases.__contains__, RESUMED):
        jobs += [job(f"{name}-resumed", cases[name]) | more for more in ({"signal": signal.SIGTERM}, {"resume": True})]
    by_ranks = defaultdict(list)
    for each in jobs:
        by_ranks[1 if each.pop("alone", False) or each.get("engine") == "none" or on_gpu else 2].append(each)
    for ranks, each in by_ranks.items():
        support.run_jobs(folder, each, ranks, gpu=on_gpu)

    def output(name):
        if reason := unrunnable(every[name.removesuffix("-resumed")], on_gpu):
            pytest.skip(reason)
        failed = (folder / name / "error").exists()
        assert failed == name.endswith(("-nan", "-noisy")), failed and (folder / name / "error").read_text()
        return folder / name

    return output


def logprobs(model, tokens):
    """The distribution at each position that predicts a trained token, and that token."""
    tensor, trained = torch.from_numpy(ids(tokens)).long(), torch.from_numpy(tokens >= 0)[1:]
    return model(tensor[None]).logits[0, :-1][trained].log_softmax(-1), tensor[1:][trained]


def taken(model, tokens):
    distribution, targets = logprobs(model, tokens)
    return distribution.gather(1, targets[:, None])[:, 0]


def stock_loss(options, model, frozen, samples):
    if options.teacher:
        return torch.cat([distillation(options, model, frozen, tokens) for (tokens,) in samples]).mean()
    chosen = [taken(model, sample[0]) for sample in samples]
    nll = -torch.cat(chosen).mean()
    if options.loss == "ce":
        return nll + balancing_loss(model, [tokens for (tokens,) in samples])
    losses = []
    for good, (first, second) in zip(chosen, samples, strict=True):
        bad = taken(model, second)
        if options.loss == "dpo":
            gain = good.sum() - taken(frozen, first).sum() - bad.sum() + taken(frozen, second).sum()
            losses.append(-F.logsigmoid((options.beta or 0.1) * gain))
        elif options.loss == "orpo":
            losses.append(nll - 0.1 * F.logsigmoid(good.mean().exp().logit() - bad.mean().exp().logit()))
        elif options.loss == "simpo":
            losses.append(-F.logsigmoid(2.0 * (good.mean() - bad.mean()) - 0.5))
        else:
            losses.append(nll - F.logsigmoid(0.1 * (good.sum() - bad.sum())))
    return torch.stack(losses).mean()


def balancing_loss(model, rows):
    """The model's own, on all the rows at once."""
    if not getattr(model.config, "output_router_logits", False):
        return 0
    padded = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(ids(it)).long() + 1 for it in rows], batch_first=True)
    output = model((padded - 1).clamp(min=0), attention_mask=(padded > 0).long())
    return model.config.router_aux_loss_coef * output.aux_loss


def distillation(options, student, teacher, tokens):
    ours = logprobs(student, tokens)[0]
    theirs = logprobs(teacher, tokens)[0][:, : ours.shape[1]]
    q, p = ((side / options.temperature).softmax(-1) for side in (ours, theirs))
    beta, mixture = options.beta, options.beta * p + (1 - options.beta) * q
    soft = (beta * p * (p / mixture).log() + (1 - beta) * q * (q / mixture).log()).sum(-1)
    return (1 - options.hard_weight) * soft - options.hard_weight * taken(student, tokens)


def stock_run(output):
    """The metrics of one plain process, and its weights before and after."""
    job = Job.read(output / ".node-0" / "job.json")
    options = job.options
    data, held_out = datasets(job)
    frozen, model = models.load(job, torch.float32, teacher=bool(options.teacher)), models.load(job, torch.float32)
    for each in (frozen, model):
        each.set_experts_implementation("eager")  # the grouped product has no float64
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    if job.model.adapter:
        frozen, model = (
            peft.PeftModel.from_pretrained(it, job.model.adapter, is_trainable=True) for it in (frozen, model)
        )
    else:
        model = models.with_adapters(options, job.origin, model, in_fp32=True)
    frozen, model = frozen.double().requires_grad_(False).eval(), model.double().eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [it], "weight_decay": 0.5 * (it.ndim > 1)} for it in trained]
    optimizer, lines = torch.optim.AdamW(groups), []
    for step, lr in enumerate((1e-3, 1e-3, 5e-4), start=1):
        loss = stock_loss(
            options, model, frozen, [row for index in samples_of(step, 5, len(data), 0) for row in data[index]]
        )
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        lines.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": lr})
        if step > 1:
            rows = [held_out[i][0] for i in range(len(held_out))]
            lines[-1]["eval_loss"] = stock_loss(options, model, frozen, rows).item()
    return lines, before, (model.merge_and_unload() if options.lora else model).state_dict()


@pytest.mark.parametrize("name", CASES)
def test_the_update_is_that_of_one_stock_process_on_the_whole_batch(runs, name):
    lines, before, after = stock_run(runs(name))
    for line, expected in zip(metrics(runs(name)), lines, strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    actual = weights(runs(name) / "final")
    assert actual.keys() == after.keys()
    for key, start in before.items():
        # The change itself. Adam divides by the gradient's size, which magnifies fp32's rounding where that is tiny.
        assert_close(actual[key].double() - start, after[key] - start, 2e-3, key)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("zero3", True), ("moe", True), ("pack-stock", True), ("zero3-stock", False), ("pack-convolution", True)],
)
def test_rows_are_documents_where_the_model_allows_it(runs, name, expected):
    assert Job.read(runs(name) / ".node-0" / "job.json").data.as_documents == expected


@pytest.mark.parametrize(
    ("name", "note"),
    [
        *((name, None) for name in ("zero3", "fsdp2-lora", "zero3-dpo", "fsdp2-teacher", "pack", "balanced")),
        *((name, None) for name in ("zero3-bf16", "fsdp2-bf16", "fsdp2-qlora", "dpo-from-an-adapter")),
        *((name, None) for name in ("dropout", "pack-convolution", "none-bf16", "fsdp1-bf16", "fsdp1-lora")),
        ("other-card", "rows are padded"),
        ("other-card-pack", "each pack is a row"),
        ("pack-stock", "each pack is a row"),
    ],
)
def test_rows_are_joined_only_where_attention_is_seen_to_take_documents(runs, name, note):
    found = re.search("rows are padded|each pack is a row", (runs(name) / "said").read_text())
    assert (found and found[0]) == note


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.get("loss") == "dpo"])
def test_dpo_starts_at_log_two_whatever_the_noise_is_called(runs, name):
    assert metrics(runs(name))[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("engine", NATIVE)
def test_in_bf16_the_reference_rounds_as_the_trained_model_does(runs, engine):
    assert metrics(runs(f"{engine}-bf16-dpo"))[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_noise_that_cannot_be_turned_off_is_refused_before_the_first_step(runs):
    output = runs("always-noisy")
    assert "even in eval mode" in (output / "error").read_text() and not (output / "metrics.jsonl").exists()


def test_default_adapters_reach_stacked_experts(runs):
    before, after = weights(runs("experts-lora").with_name("model-gpt_oss")), weights(runs("experts-lora") / "final")
    moved = {key.rpartition(".mlp.")[2] for key in before if ".mlp." in key and error(after[key], before[key])}
    assert moved == {"experts.gate_up_proj", "experts.down_proj"}


@pytest.mark.parametrize("name", [name for name in OTHERS if "qlora" in name])
def test_qlora_trains_as_one_stock_process_does_on_4_bit_weights(runs, name, request):
    output = runs(name)
    job = Job.read(output / ".node-0" / "job.json")
    model, key = (
        job.model.base,
        "model.layers.0.mlp." + ("experts.down_proj" if "experts" in name else "up_proj.weight"),
    )
    # Each kind of device rounds to 4 bits in its own way.
    stock = models.load(job, torch.float32, device=torch.device("cuda" if "gpu" in request.node.name else "cpu")).to(
        "cpu"
    )
    assert is_packed(stock.get_parameter(key))
    stock, data = models.with_adapters(job.options, job.origin, stock, in_fp32=True).train(), datasets(job)[0]
    loss = stock_loss(job.options, stock, None, [data[index][0] for index in samples_of(1, 5, len(data), 0)])
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
    first = metrics(output)[0]
    assert (first["loss"], first["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), output / "final" / "adapter")
    merged, actual = adapted.merge_and_unload().state_dict(), weights(output / "final")
    assert_close(actual[key], merged[key])
    assert error(actual[key], weights(model)[key]) > 0


def test_fp8_rounds_the_gemms_and_follows_the_run_in_bf16(runs):
    rounded, plain = (metrics(runs(name)) for name in ("in-fp8", "fsdp2-bf16"))
    for metric, tolerance in (("loss", 1e-2), ("grad_norm", 5e-2)):
        ours, theirs = ([line[metric] for line in lines] for lines in (rounded, plain))
        assert ours == pytest.approx(theirs, rel=tolerance) and ours[0] != theirs[0]


@pytest.mark.parametrize("name", KEPT_CASES)
def test_a_checkpoint_stays_in_fp8_and_trains_as_on_one_rank(runs, name):
    output, precision = runs(name), KEPT_CASES[name]["precision"]
    said = (output / "said").read_text()
    assert "in FP8 (17,408): self_attn.q_proj" in said and not re.search("dequantised|cast up", said)
    alone, tolerance = runs(f"none-{precision}-kept"), 1e-4 if precision == "fp32" else 5e-2
    for metric in ("loss", "grad_norm"):
        ours, right = ([line[metric] for line in metrics(it)] for it in (output, alone))
        assert ours == pytest.approx(right, rel=tolerance)
    if precision == "fp32":
        ours, right = (stores.stored(it / "final" / "adapter") for it in (output, alone))
        for key, start in stores.stored(output.with_name("fp8-adapter")).items():
            assert_close(ours[key] - start, right[key] - start, 2e-3, key)
    job = Job.read(output / ".node-0" / "job.json")
    model = models.at_full_size(job.origin, job.model, torch.float32).to(job.recipe.dtype)
    adapted = peft.PeftModel.from_pretrained(
        model, output / "final" / "adapter", autocast_adapter_dtype=not name.startswith("zero")
    )
    torch.testing.assert_close(weights(output / "final"), adapted.merge_and_unload().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["fsdp2", "fsdp2-lora", "fsdp2-new", "fsdp2-teacher", "fp8", "fsdp1-teacher", "fsdp2-bf16-kept"]
)
def test_under_fsdp_one_rank_alone_loads_the_model(runs, name):
    assert [path.name for path in runs(name).glob(".node-0/loaded-*")] == ["loaded-0"]


def test_the_adapters_are_those_that_the_flags_ask_for(runs):
    saved = json.loads((runs("lora-options") / "final" / "adapter" / "adapter_config.json").read_text())
    assert (saved["lora_alpha"], sorted(saved["target_modules"])) == (3, ["mlp.up_proj", "q_proj"])


@pytest.mark.parametrize("name", HALVES)
def test_16_bit_runs_follow_the_stock_loss_and_save_in_their_type(runs, name):
    lines, before, _ = stock_run(runs(name))
    ours = metrics(runs(name))
    assert ours[0]["loss"] == pytest.approx(lines[0]["loss"], rel=1e-2)
    actual = weights(runs(name) / "final")
    key = "model.layers.0.mlp." + ("experts.down_proj" if "experts" in name else "up_proj.weight")
    assert actual[key].dtype == (torch.float16 if "fp16" in name else torch.bfloat16)
    if "bf16" in name:  # fp16 may skip its first steps, to find its loss scale
        for metric, tolerance in (("loss", 1e-2), ("grad_norm", 5e-2)):
            assert [line[metric] for line in ours] == pytest.approx([line[metric] for line in lines], rel=tolerance)
        assert error(actual[key], before[key].bfloat16()) > 0


def test_stage_0_in_bf16_makes_no_step_before_the_first(runs):
    ours, sharded = ([line["loss"] for line in metrics(runs(f"{engine}-bf16"))] for engine in ("zero0", "zero3"))
    assert ours == pytest.approx(sharded, rel=5e-4)


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_that_one_rank_was_asked_to_stop_resumes_to_the_same_weights(runs, name, request):
    whole, resumed = runs(name), runs(f"{name}-resumed")
    assert [path.name for path in (resumed / "checkpoints").iterdir()] == ["step-00000001"]
    assert [line["step"] for line in metrics(resumed)] == [1, 2, 3]
    # A GPU adds up attention's and the embedding's gradients in no fixed order.
    rounding = 0 if request.node.callspec.params["runs"] == "cpu" else None
    actual = weights(resumed / "final")
    for key, tensor in weights(whole / "final").items():
        assert_close(actual[key], tensor, rounding, key)


def test_an_overflow_in_one_ranks_slice_makes_every_rank_skip_the_step(runs, model, tmp_path):
    output = runs("fsdp1-overflow")
    assert metrics(output)[0]["grad_norm"] is None and metrics(output)[-1]["grad_norm"] is not None
    dcp_to_torch_save(output / "checkpoints" / "step-00000001", tmp_path / "whole.pt")
    torch.testing.assert_close(torch.load(tmp_path / "whole.pt")["model"], dict(weights(model)), rtol=0, atol=0)


@pytest.mark.parametrize("engine", [*SHARDED, *NATIVE])
def test_a_diverging_run_stops_with_the_cause_and_saves_nothing_after_it(runs, engine):
    output = runs(f"{engine}-nan")
    failed = len(metrics(output)) + 1
    assert f"at step {failed}; try a lower --lr" in (output / "error").read_text()
    assert all(math.isfinite(line["loss"]) for line in metrics(output))
    assert max(path.name for path in (output / "checkpoints").iterdir()) == f"step-{failed - 1:08d}"
    assert not (output / "final").exists()


def test_the_output_has_a_stock_model_its_tokenizer_and_tensorboard_events(runs, tokenizer):
    output = runs("fsdp2")
    assert json.loads((output / "final" / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]
    assert AutoTokenizer.from_pretrained(output / "final").get_vocab() == tokenizer.get_vocab()
    events = EventAccumulator(str(output / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in metrics(output)])


def test_the_saved_adapter_gives_the_merged_model(runs, model):
    output = runs("zero3-lora")
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), output / "final" / "adapter")
    tokens = torch.arange(20)[None]
    assert_close(adapted(tokens).logits, AutoModelForCausalLM.from_pretrained(output / "final")(tokens).logits)
