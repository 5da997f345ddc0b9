"""Shared prefixes on the 1B model, against `"share_prefixes": false`.

A GRPO update has groups of 8, prompts of 1024 tokens and completions of 192 to 320, and ends with fused AdamW. DPO is
the job of `benchmarks.trainers`. The other rows have only their first token in common. They train LoRA, and their steps
run in a row, so that a wait for the device would show.

python -m benchmarks.prefixes [grpo] [unrelated] [dpo]
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import liger_dist
from benchmarks.batches import Batch
from benchmarks.models import build, save
from benchmarks.timing import bytes_of_graphs, interleaved, peak_bytes, show
from benchmarks.trainers import train
from benchmarks.works import GIB, Work, steps_of
from liger_dist import losses

MODEL, ON, OFF = "Llama 3.2 1B", "default", "default + no share_prefixes"
GROUP, PROMPT, COMPLETION = 8, 1024, 256
# The words of a variant, the rows and their length, and how many steps are timed together.
UNRELATED = {
    "16 padded rows": ("padded", 0, 0, 1),
    "4 × 2048, no mask": ("", 4, 2048, 2),
    "two padded rows": ("two rows", 0, 0, 4),
    "2 × 512, no mask": ("", 2, 512, 4),
}


def _row(job: str, on: float, off: float, target: str, peaks: list[float]) -> dict[str, Any]:
    row = {"job": job, "ms": on, "ms without": off, "speed": f"{off / on:.3f}", "target": target}
    return row | dict(zip(("GiB", "GiB without"), peaks, strict=False))


def _groups(count: int, model: Any) -> Batch:
    prompts = torch.randint(model.config.vocab_size, (count, PROMPT)).repeat_interleave(GROUP, 0)
    ends = PROMPT + torch.randint(3 * COMPLETION // 4, 5 * COMPLETION // 4 + 1, (len(prompts), 1))
    places = torch.arange(int(ends.max()))
    ids = torch.cat((prompts, torch.randint(model.config.vocab_size, (len(prompts), len(places) - PROMPT))), 1)
    labels = ids.masked_fill((places < PROMPT) | (places >= ends), -100)
    batch = {"input_ids": ids, "attention_mask": (places < ends).long(), "labels": labels}
    return {name: it.to(model.device) for name, it in batch.items()}


def grpo() -> Iterator[dict[str, Any]]:
    base = build(MODEL)
    models, optimizer = (
        {it: build(MODEL, base) for it in (ON, OFF)},
        torch.optim.AdamW(base.parameters(), 0, fused=True),
    )
    for variant, model in models.items():
        liger_dist.apply(model, share_prefixes=variant == ON)

    def update(model: Any, batch: Batch) -> None:
        advantages = torch.randn(len(batch["labels"]), device=model.device)
        losses.grpo(liger_dist.logprobs(model, **batch), advantages, losses.label_mask(batch["labels"]))[0].backward()
        optimizer.step()
        optimizer.zero_grad()

    for count in (4, 1):
        batch = _groups(count, base)
        runs: dict[str, Any] = {variant: partial(update, model, batch) for variant, model in models.items()}
        for _ in range(10 * (count == 1)):  # which capture its CUDA graphs
            runs[ON]()
        times, peaks = (
            interleaved(runs, 3),
            [(peak_bytes(it) + bytes_of_graphs() * (name == ON)) / GIB for name, it in runs.items()],
        )
        yield _row(f"GRPO, {count} × {GROUP} rows", times[ON], times[OFF], "≥ 2.5", peaks)


def unrelated() -> Iterator[dict[str, Any]]:
    def in_a_row(step: Any, batches: list[Batch]) -> None:
        for batch in batches:
            step(batch)

    for job, (words, rows, length, count) in UNRELATED.items():
        steps = steps_of(Work(MODEL, rows, length, (), (), count, "LoRA"), [f"{it} + {words}" for it in (ON, OFF)])
        batches = [batch for batch, _ in next(iter(steps.values())).batches[:count]]
        for batch in batches:
            batch["input_ids"][:, 0] = 1
        runs: dict[str, Any] = {variant: partial(in_a_row, step, batches) for variant, step in steps.items()}
        for run_steps in [*runs.values()] * 3:  # which capture their CUDA graphs
            run_steps()
        on, off = interleaved(runs).values()
        yield _row(job, on / count, off / count, "≥ 0.99", [])


def dpo() -> Iterator[dict[str, Any]]:
    if not find_spec("trl"):
        return
    save(model := build(MODEL).cpu())
    found = []
    for variant in ("ours", "no share_prefixes"):
        _free()
        with redirect_stdout(None):  # its logs
            found.append(train("DPO", variant, model.saved.name))
    on, off = (1e6 / it["tokens a second"] for it in found)
    yield _row("TRL's DPO, for 1000 tokens", on, off, "≥ 1.15", [it["GiB in all"] for it in found])


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def run(quick: bool, names: list[str] | None = None) -> list[dict[str, Any]]:
    rows = []
    for part in (grpo, unrelated, dpo):
        if not names or part.__name__ in names:
            show("Shared prefixes", found := [*part()])
            rows += found
            _free()
    return rows


if __name__ == "__main__":
    run(False, sys.argv[1:])
