"""Trainer, Accelerate, PEFT, TRL and the examples give the same under `liger-dist run` as under plain torchrun."""

import fcntl
import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.commands.train.support import build_tokenizer, save_model
from tests.compare import assert_close
from tests.engines.support import ROOT, environment, free_port
from tests.integrations.cases import EXAMPLES, TRAINER, TRL, available

RANKS = 1 if torch.cuda.is_available() else 2  # NCCL on a GPU, gloo without
CASES = list(filter(available, TRAINER + TRL + EXAMPLES))
LAUNCHERS = {"stock": ["torch.distributed.run"], "fused": ["liger_dist", "run", "--fuse"]}


def run(*command, **more):
    env = environment(HF_HUB_OFFLINE="1", **more)
    done = subprocess.run([sys.executable, *map(str, command)], env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One launch with us and one without hold all cases. pytest's workers share them."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trainers"
    with open(folder.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            model = save_model(folder / "model", build_tokenizer())
            for name, launcher in LAUNCHERS.items():
                (folder / name).mkdir()
                ranks = ["--nproc-per-node", RANKS, "--master-port", free_port()]
                run("-m", *launcher, *ranks, "-m", "tests.integrations.cases", model, folder / name, *CASES)
    return folder


def result(folder, name, case, rank=0):
    found = json.loads((folder / name / f"rank{rank}.json").read_text())[case]
    assert "error" not in found, found["error"]
    return found


def in_bf16(case):
    return "bf16" in case or "with_deepspeed" in case


def reference(case):
    """Under FSDP2 Trainer itself no longer knows the model to be causal, and smooths labels that it has not shifted."""
    return "fsdp1 smoothing" if case == "fsdp2 smoothing" else case


@pytest.mark.parametrize("case", CASES)
def test_logs_what_it_logs_without_us(folder, case):
    stock, fused = result(folder, "stock", reference(case)), result(folder, "fused", case)
    assert fused["numbers"].keys() == stock["numbers"].keys() and len(fused["numbers"]["loss"]) == 3
    for key, values in stock["numbers"].items():
        tolerance = 2e-2 if in_bf16(case) and "loss" not in key else 8e-3 if in_bf16(case) else 1e-4
        assert fused["numbers"][key] == pytest.approx(values, rel=tolerance), key
    if not in_bf16(case) and reference(case) == case:
        assert fused.get("generated") == stock.get("generated")


@pytest.mark.parametrize("case", CASES)
def test_rank_0_reports_once(folder, case):
    said = result(folder, "fused", case)["said"]
    assert said.count("fused    norm    1 x") == 1 and "fused    mlp" in said and "fused    rope" in said
    assert "liger-dist" not in result(folder, "stock", case)["said"]
    if RANKS > 1:
        assert "liger-dist" not in result(folder, "fused", case, rank=1)["said"]
    if case.startswith("zero") and "with_" not in case:
        assert "activations: mlp" in said  # the entry, and not the launcher's default


@pytest.mark.parametrize("case", [case for case in CASES if "with_" not in case])
def test_builds_logits_only_for_metrics(folder, case):
    fused = result(folder, "fused", case)
    is_read = any(word in case for word in ("loss_func", "reader", "trl+smoothing"))  # in evaluation too
    assert fused["logits"] == {"training": False, "loss only": is_read, "metrics": True}
    # What Trainer makes of "auto" for ZeRO-3's two buckets is less than a layer.
    assert fused["said"].count("which is less than a layer") == 2 * case.startswith("zero3")
    said = [line for line in fused["said"].splitlines() if "liger-dist:" in line]
    assert len(said) == 1 + 2 * case.startswith("zero3") or (is_read and "Padding is not dropped" in said[-1]), said
    assert "fused    loss" in fused["said"]


@pytest.mark.parametrize("case", [case for case in CASES if "with_" not in case and not in_bf16(case)])
def test_saves_the_weights_that_it_saves_without_us(folder, case):
    name = "adapter_model" if "lora" in case else "model"
    stock, fused = (
        load_file(folder / it / f"{name}.safetensors") for it in (f"stock/{reference(case)}", f"fused/{case}")
    )
    assert fused.keys() == stock.keys()
    for key, weight in stock.items():
        assert_close(fused[key], weight, 2e-4, key)
    if "lora" not in case:
        trained, start = (AutoModelForCausalLM.from_pretrained(folder / path) for path in (f"fused/{case}", "model"))
        assert (trained.lm_head.weight - start.lm_head.weight).norm() > 0.02 * start.lm_head.weight.norm()


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_accelerate_launches_us_with_its_files(folder, engine):
    launch = ["-m", "accelerate.commands.launch", "--config_file", f"configs/accelerate_{engine}.yaml"]
    launch += ["--num_processes", RANKS, "--main_process_port", free_port()]
    ours = ["-m", "liger_dist", "run", "--in-place", *["--fuse"] * (engine == "fsdp2"), "tests/integrations/shim.py"]
    done = run(*launch, *ours, "examples/with_accelerate.py", "--model", folder / "model", "--steps", 3)
    assert done.stderr.count("fused    loss") == 1
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("step ")]
    assert losses == pytest.approx(result(folder, "stock", f"{engine} with_accelerate")["numbers"]["loss"], rel=8e-3)


def test_the_examples_never_import_us():
    scripts = [*ROOT.glob("examples/with_*.py"), ROOT / "examples/text.py"]
    assert len(scripts) == 7
    for script in scripts:
        assert not any("import" in line and "liger" in line for line in script.read_text().splitlines())
