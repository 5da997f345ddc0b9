"""The memory arithmetic against measured bytes, the choice against brute force, and `fit` and `plan` in use."""

import copy
import gc
import json
import random
import re
from itertools import product

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlavaConfig, LlavaForConditionalGeneration
from typer.testing import CliRunner

import liger_dist
from benchmarks.models import adapted, config_of
from liger_dist.commands.cli import app
from liger_dist.config import Config
from liger_dist.engines.engine import Engine
from liger_dist.engines.live import watch_engines
from liger_dist.fuse.estimate import planned_outline, predicted_peak
from liger_dist.fuse.layer import LayerPatch
from liger_dist.memory.cost import BatchShape
from liger_dist.patches.patch import patches
from liger_dist.planner.choice import CHOICES, fastest, least_budget
from liger_dist.planner.estimate import Estimate, StackCall
from scripts.sweep.meter import Meter
from tests.support import assert_same_step, batch, pair, tiny

GIB = 2**30
SMALL = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_key_value_heads": 2}
OPTIONS = {"mlp_tile_tokens": 64, "loss_scratch_mib": 1}
LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6, "vocab_size": 32000}
LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 4, "initializer_range": 0.02}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}


def fit_of(model):
    patch = next(s for module in model.modules() for s in patches(module) if isinstance(s, LayerPatch))
    return patch.fit.of(patch.module)


def llama_config(sizes):
    return AutoConfig.for_model("llama", **sizes, num_attention_heads=32, num_key_value_heads=8, vocab_size=128256)


def hollow(sizes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(llama_config(sizes), dtype=torch.bfloat16)


class Job:
    """A model with fused AdamW, and the bytes of its steps: the weights and the optimizer's state too."""

    def __init__(self, kind="llama", device="cpu", lora=None, autocast=False, **settings):
        model = tiny(kind, **SMALL | settings).to(device, torch.float32 if autocast else torch.bfloat16)
        if lora is not None:
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=lora))
        watch_engines()
        self.model, self.device, self.autocast = model.train(), device, autocast
        self.optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0, fused=True)
        self.state = sum(p.nbytes * (1 + 2 * p.requires_grad) for p in model.parameters())
        self.step(1, 8)

    def fuse(self, activations, **options):
        liger_dist.apply(self.model, OPTIONS if self.device == "cpu" else {}, activations=activations, **options)
        return self

    def forward(self, rows, length, padded=0):
        """With `padded`, the first row has so many tokens, and each row one more than the last."""
        ids = torch.randint(100, (rows, length), device=self.device)
        mask = torch.ones_like(ids).tril(padded - 1) if padded else None
        labels = ids.masked_fill(mask == 0, -100) if 0 < padded < length - 2 else ids
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
            return self.model(input_ids=ids, labels=labels, attention_mask=mask, use_cache=False)

    def step(self, *shape, forwards=1, batches=1):
        for _ in range(batches):
            outputs = [self.forward(*shape) for _ in range(forwards)]
            sum(output.loss for output in outputs).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def peak(self, *shape, **how):
        if self.device == "cpu":
            with Meter() as meter:
                self.step(*shape, **how)
            return self.state + meter.peak
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        self.beside = torch.cuda.memory_allocated() - self.state  # cuBLAS's workspace, and other tests' leavings
        self.step(*shape, **how)
        return torch.cuda.max_memory_allocated() - self.beside

    def estimate(self, *shape):
        """The one that `fit` works with."""
        self.fuse("fit", memory_budget="1TiB").forward(*shape)
        fit = fit_of(self.model)
        return fit._survey.estimate(fit._runs[-1].call)


LINEAR = {f"linear_{name}": size for name, size in (("key_head_dim", 16), ("value_head_dim", 16), ("num_key_heads", 4))}
LINEAR |= {"linear_num_value_heads": 4, "head_dim": 16, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16}
CASES = {
    "delta rule": {"kind": "qwen3_5_text", "lora": 0.0, **LINEAR},
    "convolution": {"kind": "lfm2", "layer_types": ["conv", "conv", "full_attention"]},
    "scan": {"kind": "nemotron_h", "layers_block_type": ["mamba", "mlp", "attention"], "head_dim": 16, **MAMBA},
    "shared keys": {"kind": "gemma4_text", "lora": 0.0, "layer_types": ["full_attention"] * 3, "head_dim": 16},
    "llama": {},
    "wide vocabulary": {"vocab_size": 4000, "tie_word_embeddings": True},
    "padded": {},
    "padded attention": {"attn_implementation": "eager"},
    "padded with a softcap": {"kind": "gemma2"},
    "padded attention of its own": {"kind": "ministral3", "head_dim": 16},
    "eager": {"attn_implementation": "eager"},
    "autocast": {"autocast": True},
    "lora": {"lora": 0.0},
    "lora with dropout": {"lora": 0.1},
    "sliding window": {"kind": "mistral", "sliding_window": 32},
    **{kind: {"kind": kind} for kind in ("qwen3", "gemma2", "olmo2", "phi3", "mixtral", "gpt2", "starcoder2")},
}
PADDED = {"padded": 94, "padded attention": 30, "padded with a softcap": 30, "padded attention of its own": 30}


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_what_a_step_holds(case):
    job, shape = Job(**CASES[case]), (2, 96, PADDED.get(case, 0))
    estimate = job.estimate(*shape)
    with Meter() as meter:
        output = job.fuse("lean").forward(*shape)
    kept = sum(estimate.cost(position, "lean").kept for position in range(3)) + estimate.left_for_backward()
    kept += (
        2 * 2 * 96 * 64 * 2 * (0 < shape[2] < 90 and case != "padded attention")
    )  # the padded states round the head, which `fit` adds to this
    assert kept == pytest.approx(meter.live, rel=0.05)
    del output
    for level in ("lean", "mlp", "layer"):
        assert estimate.peak([level] * 3).total == pytest.approx(job.fuse(level).peak(*shape), rel=0.05), level


@pytest.mark.parametrize(
    ("shape", "options"), [((1, 8), {}), ((7, 33), {}), ((1, 400), {}), ((2, 96), {"loss": False})], ids=str
)
def test_the_peak_is_predicted_wherever_in_the_step_it_lies(shape, options):
    job = Job(vocab_size=2000).fuse("mlp", **options)
    assert predicted_peak(job.model, *shape, "mlp", **OPTIONS, **options) == pytest.approx(job.peak(*shape), rel=0.05)


@pytest.mark.parametrize(
    ("rows", "length", "measured"),
    [
        (4, 2048, {"keep": 17.8, "lean": 14.3, "mlp": 10.3, "layer": 9.9, "offload": 9.9}),
        (1, 32768, {"layer": 12.9, "offload": 10.9}),
    ],
)
def test_llama_1b_is_planned_as_an_h100_measured_it(rows, length, measured):
    """GiB in all, from `python -m benchmarks.step`."""
    model = hollow(LLAMA_1B)
    planned = {level: predicted_peak(model, rows, length, level) / GIB for level in measured}
    assert planned == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(("name", "measured"), [("Qwen3.5 2B", [16.6, 18.0]), ("Gemma 4 E2B", [30.3, 33.0])])
def test_todays_models_are_planned_as_an_h100_measured_them_without_graphs_and_with(name, measured):
    """GiB in all, from `python -m benchmarks.today`."""
    with torch.device("meta"):
        model = adapted(AutoModelForCausalLM.from_config(config_of(name), dtype=torch.bfloat16), ["LoRA"])
    planned = [predicted_peak(model, 4, 2048, "lean", replayed) / GIB for replayed in (False, True)]
    assert planned == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_the_choice_is_the_fastest_that_fits(seed):
    draw = random.Random(seed)
    model, config = tiny(draw.choice(["llama", "mixtral", "gemma2"]), num_hidden_layers=4), Config(mlp_tile_tokens=64)
    outline = planned_outline(model, config, torch.float32)
    call = StackCall(0, BatchShape(draw.randint(1, 4), draw.randint(100, 400)), accumulating=draw.random() < 0.5)
    estimate = Estimate(outline, Engine().footprint(outline.parameters), config, call)
    peaks = {levels: estimate.peak(levels).total for levels in product(CHOICES, repeat=4)}
    times = {levels: sum(estimate.cost(*each).time for each in enumerate(levels)) for levels in peaks}
    least = min(peaks.values())
    assert least_budget([estimate], CHOICES) == least and fastest([estimate], CHOICES, least - 1) is None
    for budget in (least, *draw.sample(list(peaks.values()), 20)):
        chosen = tuple(fastest([estimate], CHOICES, budget))
        assert peaks[chosen] <= budget
        assert times[chosen] == min(times[levels] for levels, peak in peaks.items() if peak <= budget)


def budgets(job, *shape):
    """Three, between the least that will do and what `lean` needs."""
    estimate = job.estimate(*shape)
    least = least_budget([estimate], CHOICES[: 4 if job.device == "cuda" else 3])
    most = estimate.peak(estimate.uniform("lean")).total
    return [int(least + share * (most - least)) for share in (0.9, 0.45, 0.05)]


def test_fit_stays_within_three_budgets():
    job, plans = Job(num_hidden_layers=8), set()
    for budget in budgets(job, 2, 128):
        assert 0.85 * budget < job.fuse("fit", memory_budget=budget).peak(2, 128) <= budget
        plans.add(fit_of(job.model)._runs[-1].levels)
    assert len(plans) == 3


def test_fit_gives_stocks_gradients_at_mixed_levels():
    stock, fused, _ = pair(num_hidden_layers=6)
    outline, config = planned_outline(stock, Config(), torch.float32, gpu=False), Config(**OPTIONS)
    estimate = Estimate(outline, Engine().footprint(outline.parameters), config, StackCall(0, BatchShape(2, 128)))
    budget = estimate.peak(["layer"] * 3 + ["mlp"] * 3).total
    liger_dist.apply(fused, config, activations="fit", memory_budget=budget)
    fused.gradient_checkpointing_enable()
    assert_same_step(stock, fused, **batch(2, 128))
    assert len(set(fit_of(fused)._runs[-1].levels)) > 1


def test_reading_the_model_draws_no_random_number():
    stock, fused, _ = pair("gpt2", {"activations": "fit"})  # its MLP has dropout, and is run on `meta`
    assert_same_step(stock, fused, **batch())


def test_fit_follows_the_length_and_says_little(capsys):
    job = Job(num_hidden_layers=8)
    job.fuse("fit", memory_budget=budgets(job, 2, 128)[-1])
    capsys.readouterr()
    plans = {}
    for length in (*range(8, 129, 8), 8):
        job.forward(2, length)
        plans[length] = set(fit_of(job.model)._runs[-1].levels)
    assert plans[8] == {"lean"} and "layer" in plans[128]
    said = capsys.readouterr().err.splitlines()
    assert "fit runs model.layers at 8 x lean for 2 x 8 tokens" in said[0] and 1 < len(said) <= 9


@pytest.mark.parametrize("how", [{"forwards": 2}, {"batches": 2}], ids=str)
def test_fit_counts_what_an_earlier_call_has_left(how):
    job = Job(num_hidden_layers=5)
    budget = budgets(job, 2, 128)[0]
    assert job.fuse("lean").peak(2, 128, **how) > budget
    job.fuse("fit", memory_budget=budget).step(2, 128, **how)  # the first step cannot know that a second call follows
    assert job.peak(2, 128, **how) <= budget


def test_the_error_says_how_much_is_missing_and_both_remedies_work():
    job = Job()
    budget = job.state * 2
    with pytest.raises(MemoryError, match=r"is [\d.]+ MiB short for 2 x 512 tokens") as refusal:
        job.fuse("fit", memory_budget=budget).forward(2, 512)
    enough, length = map(int, re.search(r"of (\d+) bytes would do, or at most 2 x (\d+)", str(refusal.value)).groups())
    assert job.peak(2, length) <= budget
    with pytest.raises(MemoryError):
        job.forward(2, length + 1)
    assert job.fuse("fit", memory_budget=enough).peak(2, 512) <= enough
    with pytest.raises(MemoryError, match="no shorter batch"):
        job.fuse("fit", memory_budget=job.state).forward(1, 2)


@pytest.mark.parametrize(
    ("make", "slots"),
    [(torch.optim.AdamW, 2), (torch.optim.SGD, 0), (lambda p: torch.optim.SGD(p, momentum=0.9), 1), (list, 2)],
)
@pytest.mark.parametrize("frozen", [False, True], ids=["", "after gc.freeze"])
def test_state_that_does_not_exist_yet_is_counted(make, slots, frozen):
    model = pair(options={"activations": "fit"})[1]
    optimizer = make(model.parameters())
    if frozen:
        gc.freeze()
    model(**batch())
    assert fit_of(model)._survey.footprint.optimizer == slots * sum(p.nbytes for p in model.parameters())
    del optimizer


def test_the_buckets_of_ddp_are_counted():
    model = pair(options={"activations": "fit"})[1]
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapper = torch.nn.parallel.DistributedDataParallel(model)
        wrapper(**batch()).loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert fit_of(model)._survey.footprint.standing_gradients == sum(p.nbytes for p in model.parameters())


def test_fit_notices_frozen_weights_and_a_call_without_labels():
    model = pair(options={"activations": "fit"})[1]
    model(**batch())
    assert fit_of(model)._survey.outline.head.fused
    model.model.layers.requires_grad_(False)
    model(batch()["input_ids"])
    outline = fit_of(model)._survey.outline
    assert not outline.head.fused and outline.parameters.layer_trained == 0
    for use, is_fused in ((lambda logits: logits.argmax(-1), True), (torch.std, False)):
        use(model(batch()["input_ids"]).logits)
        model(batch()["input_ids"])
        assert fit_of(model)._survey.outline.head.fused == is_fused


def test_a_copy_of_a_model_plans_for_itself():
    stock, fused, _ = pair(options={"activations": "fit"})
    fused(**batch())
    twin = copy.deepcopy(fused)
    assert_same_step(stock, twin, **batch())
    assert fit_of(twin).model() is twin


def test_a_vision_tower_and_the_text_share_one_budget():
    vision = {"model_type": "clip_vision_model", "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 4}
    vision |= {"num_attention_heads": 4, "image_size": 32, "patch_size": 4}
    text = tiny(**SMALL | {"num_hidden_layers": 6}).config
    config = LlavaConfig(vision_config=vision, text_config=text, image_token_index=0, vision_feature_layer=-1)
    model, inputs = LlavaForConditionalGeneration(config).train(), batch(2, 96)
    inputs["input_ids"][:, :64], inputs["pixel_values"] = 0, torch.randn(2, 3, 32, 32)

    def peak():
        model.zero_grad()
        with Meter() as meter:
            model(**inputs, use_cache=False).loss.backward()
        return meter.peak + 3 * sum(p.nbytes for p in model.parameters())

    liger_dist.apply(model, OPTIONS)
    budget = int(0.8 * peak())
    liger_dist.apply(model, OPTIONS, activations="fit", memory_budget=budget)
    assert peak() <= budget and peak() <= budget
    assert len(fit_of(model)._thread.running) == 2


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama_config(LLAMA_8B).save_pretrained(folder)
    return folder


def plan(folder, flags):
    result = CliRunner().invoke(app, ["plan", "--model", str(folder), *flags.split()])
    rows = {line[:17].strip(): line[17:].split() for line in result.stdout.splitlines()}
    return result, rows


def entry(result):
    return json.loads("{" + result.stdout.splitlines()[-1] + "}")["liger_dist"]


def test_plan_prints_the_shared_arithmetic_and_an_entry_to_paste(llama_8b):
    result, rows = plan(llama_8b, "--seq-len 2048 --micro-batch-size 4 --gpu-memory 79GiB --optimizer adamw-bf16")
    assert result.exit_code == 0 and entry(result) == {"activations": "lean"}
    assert rows["peak"][1] == f"{predicted_peak(hollow(LLAMA_8B), 4, 2048, 'lean') / GIB:.2f}"
    keep, lean, mlp, _, offload, fit = rows["with CUDA graphs"]  # which the card has no room for in three columns
    assert (keep, lean, fit, offload) == ("-", "-", "-", rows["peak"][4])
    assert mlp == f"{predicted_peak(hollow(LLAMA_8B), 4, 2048, 'mlp', replayed=True) / GIB:.2f}" != rows["peak"][2]
    assert rows["weights"][0] == f"{8_030_261_248 * 2 / GIB:.2f}" and rows["fits"][:2] == ["no", "yes"]


@pytest.mark.parametrize(
    ("engine", "weights", "optimizer"),
    [("zero2", 2, 12 / 8), ("zero3", 2 / 8, 12 / 8), ("fsdp1", 4 / 8, 8 / 8), ("fsdp2", 4 / 8, 8 / 8)],
)
def test_plan_shards_as_each_engine_does_and_its_longest_sequence_is_the_limit(llama_8b, engine, weights, optimizer):
    result, rows = plan(llama_8b, f"--seq-len 65536 --gpus 8 --engine {engine}")
    assert Config.parse(entry(result)).activations == "fit"
    found = [float(rows[part][0]) * GIB / 8_030_261_248 for part in ("weights", "optimizer")]
    assert found == pytest.approx([weights, optimizer], rel=0.01)
    most = int(rows["longest sequence"][-1])
    results = [plan(llama_8b, f"--seq-len {n} --gpus 8 --engine {engine}")[0] for n in (most, most + 1)]
    assert [each.exit_code for each in results] == [0, 1] and "too much" in results[1].stdout


def test_plan_prices_what_train_holds_without_an_engine_and_under_fsdp1(llama_8b):
    def of(flags, part):
        return float(plan(llama_8b, f"--seq-len 4096 --gpu-memory 400GiB {flags}")[1][part][0]) * GIB

    assert [of("", part) / 8_030_261_248 for part in ("weights", "optimizer")] == pytest.approx([4, 8], abs=0.01)
    longer = "--seq-len 65536"  # autocast leaves the hidden states in fp32
    assert of(longer, "activations") > of(f"{longer} --engine fsdp2", "activations")
    assert of("--lora --engine fsdp2", "peak") == of("--lora --engine none", "peak")
    assert of("--lora --engine fsdp1 --gpus 8", "optimizer") == of("--lora", "optimizer")
    assert of("--lora --engine fsdp1 --gpus 8", "weights") == pytest.approx(2 * 8.03e9 / 8 + 4 * 41.9e6, rel=0.01)


def planned(folder, tmp_path, flags="--gpus 8", zero=None, **config):
    config |= {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3, **(zero or {})}}
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    result, rows = plan(folder, f"--seq-len 32768 --config {path} {flags}")
    return result, {name: row[0] for name, row in rows.items() if row}


def test_plan_counts_each_setting_that_moves_memory(llama_8b, tmp_path):
    def of(part, **settings):
        return float(planned(llama_8b, tmp_path, **settings)[1][part])

    whole = 8_030_261_248 / GIB
    assert of("weights", zero={"zero_hpz_partition_size": 4}) == pytest.approx(whole * 2 * (1 / 8 + 1 / 4), rel=0.01)
    offloaded = {"offload_optimizer": {"device": "cpu", "ratio": 0.25}}
    assert of("optimizer", zero=offloaded) == pytest.approx(whole * 12 / 8 * 0.75, rel=0.01)
    quarter = of("activations", flags="--gpus 8 --seq-len 8192")
    exchanged = 32 * 8192 * 4096 * 2 / GIB  # attention's output is kept as it is before and after its all-to-all
    assert of("activations", sequence_parallel_size=4) == pytest.approx(quarter + exchanged, abs=0.01)
    assert of("activations", flags="--gpus 8 --sequence-parallel 4") == of("activations", sequence_parallel_size=4)
    layers, ends = whole - 2 * 128256 * 4096 / GIB, 2 * 128256 * 4096 / GIB
    split = {"tensor_parallel": {"autotp_size": 8}, "zero": {"stage": 0}}
    assert of("weights", **split) == pytest.approx(2 * (layers / 8 + ends), rel=0.01)
    assert "no multiple of 3" in str(planned(llama_8b, tmp_path, sequence_parallel_size=3)[0].exception)
    assert "Under no_sync" in plan(llama_8b, "--seq-len 512 --gpus 8 --engine fsdp2 --accumulate")[0].stdout


def test_plan_reads_a_deepspeed_config_and_adapters(llama_8b, tmp_path):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"}
    config = {"bf16": {"enabled": "auto"}, "zero_optimization": zero, "train_micro_batch_size_per_gpu": 3}
    (path := tmp_path / "ds.json").write_text(json.dumps(config | {"liger_dist": {"mlp_tile_tokens": 512}}))
    result, rows = plan(llama_8b, f"--seq-len 512 --config {path} --lora --lora-rank 8")
    assert "20,971,520 trained" in result.stdout and "3 x 512 tokens" in result.stdout
    assert rows["optimizer"][0] == "0.00" and "host memory" in result.stdout
    assert entry(result) == {"activations": "lean", "mlp_tile_tokens": 512}
    assert "asks for ZeRO stage 2" in str(plan(llama_8b, f"--seq-len 8 --config {path} --engine zero3")[0].exception)


@pytest.mark.parametrize(
    ("optimizer", "stage", "state"),
    [
        ({"type": "Lion"}, 3, 4),
        ({"type": "AdamW", "params": {"amsgrad": True, "torch_adam": True}}, 3, 12),
        ({"type": "SGD", "params": {"lr": "auto"}}, 3, 0),
        ({"type": "RMSprop", "params": {"momentum": 0.9, "centered": True}}, 3, 12),
        # An eighth of this model is its embedding and its head, which get Adam. The rest has a momentum in bf16.
        ({"type": "Muon"}, 3, 0.1309 * 8 + 0.8691 * 2),
        ({"type": "Muon"}, 2, 0.1309 * 8 + 0.8691 * 4),
    ],
)
def test_plan_prices_the_optimizer_that_the_config_names(llama_8b, tmp_path, optimizer, stage, state):
    found = float(planned(llama_8b, tmp_path, zero={"stage": stage}, optimizer=optimizer)[1]["optimizer"])
    assert found == pytest.approx(8_030_261_248 / 8 * (4 + state) / GIB, abs=0.01)


def test_plan_refuses_an_optimizer_that_it_cannot_price(llama_8b, tmp_path):
    assert 'optimizer "Shampoo" cannot' in str(planned(llama_8b, tmp_path, optimizer={"type": "Shampoo"})[0].exception)


def test_plan_counts_the_parameters_of_a_4_bit_model_and_advises_only_what_is_not_done(tmp_path):
    config = llama_config(LLAMA_8B)
    config.quantization_config = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    config.save_pretrained(tmp_path)
    result, rows = plan(tmp_path, "--seq-len 512 --lora --gpu-memory 4GiB")
    assert f"{8_030_261_248 + 41_943_040:,} parameters, 41,943,040 trained" in result.stdout
    assert float(rows["weights"][0]) == pytest.approx(5.47, abs=0.05)
    advice = result.stdout.splitlines()[-1]
    assert "No shorter batch" in advice and "--lora" not in advice and "optimizer" not in advice
    llama_config(LLAMA_8B).save_pretrained(tmp_path)
    offloaded = {"offload_optimizer": {"device": "cpu"}}
    advice = planned(tmp_path, tmp_path, "--gpu-memory 4GiB", offloaded)[0].stdout.splitlines()[-1]
    assert "--lora" in advice and "offload the weights" in advice and "optimizer" not in advice


@pytest.mark.parametrize(
    "stored",
    [
        {"quant_method": "fp8", "modules_to_not_convert": ["o_proj"]},
        {"quant_method": "compressed-tensors", "format": "float-quantized", "ignore": ["lm_head", "re:.*o_proj"]},
    ],
    ids=["transformers", "compressed-tensors"],
)
def test_plan_counts_a_checkpoint_in_fp8_as_train_holds_it(tmp_path, stored):
    def weights(flags):
        result, rows = plan(tmp_path, f"--seq-len 8 --lora-rank 1 {flags}")
        assert ("counted in FP8" in result.stdout) != ("counted dequantised" in result.stdout)
        return float(rows["weights"][0]) * GIB

    AutoConfig.for_model("llama", num_hidden_layers=4, vocab_size=8, quantization_config=stored).save_pretrained(
        tmp_path
    )
    kept, quantised = 4 * 4096 * 4096, 4 * 3 * 4096 * (4096 + 11008)
    found = weights("--lora --fp8"), weights("--lora --fp8 --gpus 2 --engine fsdp2"), weights("--lora")
    assert found == pytest.approx([quantised + 2 * kept, quantised / 2 + kept, 2 * (quantised + kept)], rel=0.02)
    AutoConfig.for_model("qwen3_moe", num_hidden_layers=1, quantization_config=stored).save_pretrained(tmp_path)
    assert weights("--lora --fp8") == weights("--lora")


def test_plan_counts_experts_in_4_bits_whole_on_each_rank(tmp_path):
    def weights(flags):
        return float(plan(tmp_path, f"--seq-len 2048 --lora-rank 1 {flags}")[1]["weights"][0]) * GIB

    AutoConfig.for_model("qwen3_moe", num_hidden_layers=4, vocab_size=1024).save_pretrained(tmp_path)
    experts = 4 * 128 * 3 * 2048 * 768
    assert [weights("--qlora"), weights("--qlora --gpus 8")] == pytest.approx([experts * 0.53] * 2, rel=0.025)
    assert "ZeRO-3 cannot" in str(plan(tmp_path, "--seq-len 8 --qlora --engine zero3")[0].exception)
    sizes = {"num_hidden_layers": 2, "vocab_size": 1024, "quantization_config": {"quant_method": "mxfp4"}}
    AutoConfig.for_model("gpt_oss", **sizes).save_pretrained(tmp_path)
    experts = 2 * 128 * 3 * 2880 * 2880
    found = weights("--lora"), weights("--lora --gpus 8 --engine fsdp2")
    assert found == pytest.approx([experts * 0.55, experts * 2 / 8], rel=0.025)


def test_with_split_experts_a_rank_stores_as_much_and_gathers_less(tmp_path):
    AutoConfig.for_model("qwen3_moe", num_hidden_layers=4, vocab_size=1024).save_pretrained(tmp_path)
    flags = "--seq-len 2048 --gpus 8 --engine fsdp2 --accumulate"
    (first, whole), (second, split) = (plan(tmp_path, f"{flags} --expert-parallel {parts}") for parts in (1, 4))
    assert first.stdout.splitlines()[0] == second.stdout.splitlines()[0]
    assert all(split[part] == whole[part] for part in ("weights", "optimizer"))
    buffers, activations = (float(split[it][0]) / float(whole[it][0]) for it in ("engine's buffers", "activations"))
    assert 0.25 < buffers < 0.3 and activations > 1.5
    assert "must divide the 128 experts" in str(plan(tmp_path, "--seq-len 8 --gpus 3 --expert-parallel 3")[0].exception)


def test_plan_builds_the_class_that_was_saved_and_the_adapters_that_train_would(tmp_path):
    config = llama_config(LLAMA_8B)
    config.architectures, config.num_labels = ["LlamaForSequenceClassification"], 1
    config.save_pretrained(tmp_path)
    assert f"{8_030_261_248 - 128255 * 4096:,} parameters" in plan(tmp_path, "--seq-len 8 --gpus 8")[0].stdout
    tiny("gpt_oss", head_dim=8, num_local_experts=4).config.save_pretrained(tmp_path)
    attention, experts = 2 * (32 + 32) + 2 * (32 + 8), 4 * ((32 + 256) + (128 + 32))
    assert f" {2 * 16 * (attention + experts):,} trained" in plan(tmp_path, "--seq-len 8 --lora")[0].stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu-memory 80", "--gpu-memory: '80' is not a size"),
        ("--engine none --gpus 2", "runs on one GPU"),
        ("--engine zero2 --optimizer adamw-bf16", "state in fp32"),
        ("--gpus 2 --expert-parallel 2", "no stacked experts"),
        ("--gpus 2 --expert-parallel 2 --qlora", "in place of --qlora"),
        ("--lora-rank 4", "without --lora"),
        ("--config absent.json", "does not exist"),
    ],
)
def test_plan_names_a_bad_flag(llama_8b, flags, message):
    assert message in str(plan(llama_8b, f"--seq-len 8 {flags}")[0].exception)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["llama", "padded", "autocast", "lora with dropout", "qwen3", "mixtral"])
def test_the_estimate_is_what_the_gpu_allocates(case):
    job, shape = Job(device="cuda", **LARGE | CASES[case]), (4, 2048, 2046 * (case == "padded"))
    estimate, ratios = job.estimate(*shape), {}
    for level in CHOICES:
        job.fuse(level).step(*shape)
        ratios[level] = estimate.peak([level] * 6).total / job.peak(*shape)
    assert ratios == pytest.approx(dict.fromkeys(CHOICES, 1), abs=0.1)


@pytest.mark.gpu
def test_fit_stays_within_three_budgets_on_the_gpu():
    job = Job(device="cuda", **LARGE)
    job.fuse("lean").step(8, 2048)
    for budget in budgets(job, 8, 2048):
        job.fuse("mlp").peak(8, 2048)
        allowed = budget + job.beside + 2**26  # which `fit` sets aside for cuBLAS
        assert 0.8 * allowed < job.fuse("fit", memory_budget=allowed).peak(8, 2048) + job.beside <= allowed
