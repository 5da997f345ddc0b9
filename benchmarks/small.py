"""Small batches with LoRA, with and without CUDA graphs, through `from_pretrained`.

Each job has a process of its own, and every step has new rows. "Kernels" are those of the eager step on the same rows.
A step starts with the card idle, unless the steps run "in a row".
The captures are paid for if a run's first 100 steps take no longer with graphs than without.

python -m benchmarks.small [part of a name ...]
"""

import statistics
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import liger_dist
from benchmarks.timing import elapsed, hands_back, in_processes, is_chosen, kernels_ms, show, waits_its_turn
from benchmarks.works import Work, steps_of

STEPS, TIMED, MOST_MEMORY = 100, 9, 1.15
TWO_ROWS, SHARDED = "two rows", "FSDP2"


def _small(model: str) -> Work:
    return Work(model, 1, 1024, (), (), STEPS - 2, "LoRA")


# The work, more words of the variant, and the most time as a multiple of the kernels'.
JOBS = {
    "Llama 3.2 1B, 1 × 1024": (_small("Llama 3.2 1B"), "", 1.4),
    "Llama 3 8B, 1 × 1024": (_small("Llama 3 8B"), "", 1.1),
    "Llama 3.2 1B, 1 × 1024, FSDP2": (_small("Llama 3.2 1B"), SHARDED, None),
    "Qwen3 0.6B, 4 × 2048, all weights": (Work("Qwen3 0.6B", 4, 2048, (), (), STEPS - 2), "", None),
    **{
        f"{it}, two rows": (_small(it), TWO_ROWS, 1.5)
        for it in ("Llama 3.2 1B", "Qwen3 0.6B", "Qwen3 4B", "Qwen3.5 2B")
    },
}


def measure(name: str) -> dict[str, Any]:
    work, words, most = JOBS[name]
    if words == SHARDED:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    (step,) = steps_of(work, [f"default + from_pretrained + {words}"]).values()
    runs = [partial(step, batch) for batch, _ in step.batches]
    liger_dist.apply(step.model, graphs=False)
    torch.cuda.empty_cache()
    for run in runs if TWO_ROWS in words else runs[:3]:
        run()
    eager_bytes = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    waits_its_turn()
    for run in runs[-TIMED:][::4]:
        run()
    eager = [*map(elapsed, runs[-TIMED:])]
    liger_dist.apply(step.model)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    first = [*map(elapsed, runs + 4 * runs[-TIMED:])][:STEPS]  # a rare size is captured when it has come again
    replayed = statistics.mean(map(elapsed, runs[-TIMED:]))
    in_a_row = elapsed(lambda: [run() for run in runs[-TIMED:]]) / TIMED
    most_bytes = torch.cuda.max_memory_reserved()
    liger_dist.apply(step.model, graphs=False)
    runs[-1]()
    # This comes last, because the profiler slows all later launches.
    kernels = kernels_ms(lambda: [run() for run in runs[-TIMED:]]) / TIMED
    row = {"job": name, "kernels": kernels, "eager": statistics.mean(eager), "graphs": replayed, "in a row": in_a_row}
    row |= {"÷ kernels": replayed / kernels, "in a row ÷ kernels": in_a_row / kernels, "at most": most or ""}
    row |= {"reserved ÷ eager's": most_bytes / eager_bytes, "memory at most": MOST_MEMORY}
    return row | {"steps 2 to 100 ÷ eager's": statistics.mean(first[1:]) / statistics.mean(eager)}


def run(quick: bool, names: list[str] | None = None) -> list[dict[str, Any]]:
    rows = list(in_processes([(["benchmarks.small", "--time", name], {}) for name in JOBS if is_chosen(name, names)]))
    show("Small batches: ms", rows)
    return rows


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        hands_back(measure(sys.argv[2]))
    else:
        run(False, sys.argv[1:])
