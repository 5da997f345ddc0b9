"""CompactAdamW beside AdamW and FlashOptim: the step alone, the bytes under each engine, and whole steps of `train`.

In training the host prepares a step while the card runs backward, so only "from idle" counts the host's time.

python -m benchmarks optimizer
"""

import gc
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import liger_dist
from benchmarks.models import build, config_of, word_tokenizer
from benchmarks.timing import elapsed, hands_back, in_processes, show, waits_its_turn
from liger_dist.optim import CompactAdamW

SMALL, LARGE, WORDS = "Llama 3.2 1B", "Llama 3 8B", 1000
MOST_MS, MOST_BYTES, LEAST_GAIN, LEAST_TOKENS = 6.5, 7.2, 2.0, 11_500
EXACT, COMPACT, PURE, PEER = "fp32 AdamW", "CompactAdamW", "bf16 AdamW", "FlashOptim"
# The weights' type, and the optimizer.
WAYS: dict[str, tuple[torch.dtype, Callable[..., torch.optim.Optimizer]]] = {
    EXACT: (torch.float32, partial(torch.optim.AdamW, fused=True)),
    COMPACT: (torch.bfloat16, CompactAdamW),
    PURE: (torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    PEER: (torch.bfloat16, lambda *args: import_module("flashoptim").FlashAdamW(*args)),
}
HELD = {"none": MOST_BYTES, "ddp": MOST_BYTES, "fsdp2": MOST_BYTES, "zero2": 9.5, "zero3": 9.5}
# The model, the engine, and whether the optimizer is the compact one.
RUNS = [
    *((SMALL, engine, compact) for engine in ("zero3", "fsdp2") for compact in (False, True)),
    (LARGE, "none", True),
]


def step_of(name: str) -> dict[str, Any]:
    dtype, kind = WAYS[name]
    with torch.device("meta"):
        shapes = [it.shape for it in AutoModelForCausalLM.from_config(config_of(SMALL)).parameters()]
    gc.collect()
    before = torch.cuda.memory_allocated()
    weights = [torch.empty(shape, dtype=dtype, device="cuda").normal_(0, 0.02).requires_grad_() for shape in shapes]
    for weight in weights:
        weight.grad = torch.empty_like(weight).normal_(0, 1e-4)
    optimizer = kind(weights, 1e-5)
    ms, from_idle = (statistics.median(elapsed(optimizer.step, busy) for _ in range(11)) for busy in (True, False))
    size = (torch.cuda.memory_allocated() - before) / sum(it.numel() for it in weights)
    return {"optimizer": name, "ms": ms, "ms from idle": from_idle, "bytes a parameter": size}


def steps(quick: bool) -> list[dict[str, Any]]:
    rows = {name: step_of(name) for name in WAYS if name != PEER or (find_spec("flashoptim") and not quick)}
    rows[COMPACT] |= {"ms at most": MOST_MS, "bytes at most": MOST_BYTES}
    if PEER in rows:
        rows[COMPACT] |= {f"{PEER} ÷ it": rows[PEER]["ms"] / rows[COMPACT]["ms"], "at least": LEAST_GAIN}
    show(f"The optimizer's step on {SMALL}", [*rows.values()])
    return [*rows.values()]


def held_under(engine: str) -> dict[str, Any]:
    """What one rank has allocated after its second backward. ZeRO's buckets are tiny, and DDP's are the gradients."""
    os.environ["LOCAL_RANK"] = "0"
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model, ids = build(SMALL), torch.zeros(1, 16, dtype=torch.long, device="cuda")
    count, entry = model.num_parameters(), {"compact_optimizer": True}
    if engine.startswith("zero"):
        zero = {"stage": int(engine[-1]), "reduce_bucket_size": 2**20, "stage3_max_reuse_distance": 0}
        config = {"liger_dist": entry, "zero_optimization": zero, "train_micro_batch_size_per_gpu": 1}
        config |= {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
        model = optimizer = liger_dist.deepspeed.initialize(model=model, config=config)[0]
    else:
        liger_dist.fsdp.shard(model) if engine == "fsdp2" else liger_dist.apply(model)
        model = (
            torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if engine == "ddp" else model
        )
        optimizer = CompactAdamW(model.parameters())
    for turn in range(2):
        if turn:
            optimizer.step()
        getattr(model, "backward", torch.Tensor.backward)(model(input_ids=ids, labels=ids).loss)
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    return {"engine": engine, "bytes a parameter": torch.cuda.memory_allocated() / count, "at most": HELD[engine]}


def held() -> list[dict[str, Any]]:
    rows = list(in_processes([(["benchmarks.optimizer", engine], {}) for engine in HELD]))
    show(f"Weights, gradients and state of {SMALL}", rows)
    return rows


def train_command(folder: Path, model: str, engine: str, compact: bool) -> list[str]:
    """It trains random weights on random words, and logs to `folder / "run"`."""
    config_of(model).save_pretrained(folder / "model")
    word_tokenizer(WORDS).save_pretrained(folder / "model")
    words = np.random.default_rng(0).integers(3, WORDS, (200, 2047))
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"text": " ".join(f"w{it}" for it in row)}) + "\n" for row in words)
    )
    paths = f"--model={folder / 'model'}", f"--data={folder / 'rows.jsonl'}", f"--output={folder / 'run'}"
    sizes = "--seq-len=2048", "--batch-size=4", "--micro-batch-size=4", "--steps=20", "--nproc-per-node=1"
    others = "--random-init", f"--engine={engine}", *["--compact-optimizer"] * compact
    return [sys.executable, "-m", "liger_dist", "train", *paths, *sizes, *others]


def whole_step(model: str, engine: str, compact: bool) -> dict[str, Any]:
    with TemporaryDirectory() as name:
        subprocess.run(train_command(Path(name), model, engine, compact), check=True, stdout=subprocess.DEVNULL)
        lines = [*map(json.loads, Path(name, "run", "metrics.jsonl").read_text().splitlines())][8:]
    row = {"model": model, "engine": engine, "optimizer": COMPACT if compact else EXACT}
    speed, peak = statistics.median(it["tokens_per_second"] for it in lines), lines[-1]["peak_memory_bytes"] / 2**30
    return row | {"tokens a second": speed, "at least": LEAST_TOKENS if model == LARGE else "", "GiB": peak}


def run(quick: bool) -> list[dict[str, Any]]:
    alone = steps(quick)
    torch.cuda.empty_cache()
    show("Whole steps of `liger-dist train`", rows := [whole_step(*it) for it in RUNS])
    return alone + rows + held()


if __name__ == "__main__":
    waits_its_turn()
    hands_back(held_under(sys.argv[1]))
