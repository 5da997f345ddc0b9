"""The 1B model's step under ZeRO-3 and FSDP2, beside Liger. One NCCL rank: the engines' own work, with no traffic.

python -m benchmarks.sharded
"""

import gc
import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist

import liger_dist
from benchmarks.models import build, prepare
from benchmarks.timing import interleaved, peak_bytes, show


def step_under(engine: str, variant: str) -> Callable[[], None]:
    model = build("Llama 3.2 1B")
    ids = torch.randint(model.config.vocab_size, (4, 2048), device="cuda")
    liger_dist.apply(model, enabled=False)  # so that `shard` leaves the choice to `prepare`
    wrapped: list[Any] = []
    run = prepare(variant, model, wrapped)
    if engine == "fsdp2":
        optimizer = torch.optim.AdamW(liger_dist.fsdp.shard(model).parameters(), lr=0.0, fused=True)
    else:
        config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
        optimizer = liger_dist.deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        wrapped.append(optimizer)

    def step() -> None:
        run({"input_ids": ids, "labels": ids})
        optimizer.step()
        optimizer.zero_grad()

    return step


def run(quick: bool) -> list[dict[str, Any]]:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    rows = []
    # DeepSpeed's engines are never quite freed, so they come last.
    for engine in ("fsdp2", "zero3"):
        variants = ["lean", *["Liger"] * bool(find_spec("liger_kernel"))]
        steps = {variant: step_under(engine, variant) for variant in variants}
        for variant, time in interleaved(steps).items():
            rows.append({"engine": engine, "variant": variant, "ms": time, "GiB": peak_bytes(steps[variant]) / 2**30})
        del steps
        gc.collect()
    show("Llama 3.2 1B, 4 × 2048, under an engine", rows)
    dist.destroy_process_group()
    return rows


if __name__ == "__main__":
    run(quick=False)
