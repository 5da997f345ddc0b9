"""Check and time each engine over NCCL, on all the GPUs of this machine. With none, two CPU ranks run the check.

The check trains a small model in fp32, and holds its losses against those of one stock process. The timing is the 1B
model's step with 4 × 2048 tokens for each rank. One rank has the engines' own work, and no traffic.

python -m benchmarks.sharded [--quick] [part of an engine's name ...]
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.engines import DATA_PARALLEL, PAIRED, Sharded
from benchmarks.models import build
from benchmarks.timing import elapsed, interleaved, is_chosen, kernels_ms, peak_bytes, show

STEPS, TOLERANCE = 4, 1e-3  # the largest error of a loss, as a share of what the steps take off it
TARGETS = {"zero3": 1.15, "fsdp2, fp32 shards": 1.10}  # on one rank, as a multiple of the kernels' time
_SGD, _ADAM = partial(torch.optim.SGD, lr=0.5), partial(torch.optim.AdamW, lr=0.0, fused=True)


def _small(device: torch.device) -> tuple[Any, torch.Tensor]:
    torch.manual_seed(0)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
    model = AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=2, **heads)
    )
    return model.to(device), torch.randint(512, (4 * dist.get_world_size(), 32)).to(device)


def _stock_losses(device: torch.device) -> torch.Tensor:
    (model, rows), losses = _small(device), []
    optimizer = _SGD(model.parameters())
    for _ in range(STEPS):
        losses.append(model(rows, labels=rows).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def _check(name: str, right: torch.Tensor) -> dict[str, Any]:
    model, rows = _small(right.device)
    step, found = Sharded(name, "lean", model, _SGD), torch.zeros_like(right)
    for index in range(STEPS):
        step(rows)
        found[index] = step.loss * (1 + ("Ulysses" in name)) / dist.get_world_size()
    dist.all_reduce(found)
    error = float((found - right).abs().max() / (right[0] - right[-1]))
    return {"error": error, "right": "yes" if error <= TOLERANCE else "NO"}


def _time(name: str, quick: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    rows = torch.randint(128256, (4 * dist.get_world_size(), 2048), device="cuda")
    variants = ["lean", *["Liger"] * bool(find_spec("liger_kernel") and not quick and name not in PAIRED)]
    steps = {it: partial(Sharded(name, it, build("Llama 3.2 1B"), _ADAM), rows) for it in variants}
    for step in [*steps.values()] * 3:  # an engine takes four or five steps to settle
        step()
    times, ours = interleaved(dict(steps)), steps["lean"]
    in_a_row = elapsed(lambda: [ours() for _ in range(8)]) / 8
    kernels = kernels_ms(ours)
    row = {"ms from idle": times["lean"], "in a row": in_a_row, "kernels": kernels, "÷ kernels": in_a_row / kernels}
    row |= {"at most": TARGETS.get(name, "") if dist.get_world_size() == 1 else "", "GiB": peak_bytes(ours) / 2**30}
    if "Liger" in steps:
        row |= {"Liger, ms from idle": times["Liger"], "Liger, GiB": peak_bytes(steps["Liger"]) / 2**30}
    return row


def _rank(output: str, quick: bool, names: list[str]) -> None:
    gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
    torch.cuda.set_device(device) if gpu else None
    dist.init_process_group("nccl" if gpu else "gloo")
    right, rows = _stock_losses(device), []
    for name in names:
        rows.append({"engine": name} | _check(name, right) | (_time(name, quick) if gpu else {}))
        gc.collect()
    if dist.get_rank() == 0:
        Path(output).write_text(json.dumps(rows))
    dist.destroy_process_group()


def run(quick: bool, names: list[str] | None = None) -> list[dict[str, Any]]:
    """`quick` leaves Liger out."""
    ranks = torch.cuda.device_count() or 2
    names = [it for it in DATA_PARALLEL + PAIRED * (ranks % 2 == 0) if is_chosen(it, names)]
    # DeepSpeed's engines are never quite freed, so on GPUs none follows another in one launch.
    later = [name for name in names if name.startswith("zero") and torch.cuda.is_available()][1:]
    launcher, rows = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"], []
    for group in ([name for name in names if name not in later], *([name] for name in later)):
        with tempfile.NamedTemporaryFile() as output:
            own = ["--rank", output.name, *["--quick"] * quick, *group]
            subprocess.run([*launcher, "-m", "benchmarks.sharded", *own], check=True)
            rows += json.load(output)
    show(f"Engines on {ranks} ranks", rows)
    if wrong := [row["engine"] for row in rows if row["right"] != "yes"]:
        sys.exit(f"the losses are not those of one stock process under {'; '.join(wrong)}")
    return rows


if __name__ == "__main__":
    given = [word for word in sys.argv[1:] if word != "--quick"]
    if given[:1] == ["--rank"]:
        _rank(given[1], "--quick" in sys.argv, given[2:])
    else:
        run("--quick" in sys.argv, given)
