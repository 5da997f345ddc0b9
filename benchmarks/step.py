"""A whole training step on one GPU: fused AdamW, SDPA, bf16. Memory is the peak above weights and optimizer state.

python -m benchmarks.step [--quick] [part of a name ...]
"""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from benchmarks.models import build, prepare
from benchmarks.timing import interleaved, peak_bytes, show
from liger_dist.config import LEVELS
from liger_dist.patch.planned import predicted_peak

GIB = 2**30
LIGER_GC, LIGER_ALL = "Liger + GC", "Liger + tiled MLP + GC + offload"


@dataclass(frozen=True)
class Work:
    model: str
    rows: int
    length: int
    variants: tuple[str, ...]
    # Our variant, the peer, the least speed and the most memory, as multiples of the peer's.
    targets: tuple[tuple[str, str, float, float | None], ...]
    repeats: int = 7

    def __str__(self) -> str:
        return f"{self.model}, {self.rows} × {self.length}"


WORKS = [
    Work(
        "Llama 3.2 1B",
        *(4, 2048),
        (
            "stock",
            "Liger",
            LIGER_GC,
            "compile",
            "compile + head",
            *LEVELS,
            "lean + compile",
            "fit 14GiB",
            "fit 12GiB",
            "fit 10.5GiB",
        ),
        (("lean", "Liger", 1.10, 0.78), ("mlp", "Liger", 0.98, 0.40), ("lean", "compile", 1.0, 0.6)),
    ),
    Work(
        "Qwen3 0.6B",
        *(4, 2048),
        ("stock", "Liger", LIGER_GC, "compile", "compile + head", "lean", "mlp", "layer"),
        (("lean", "Liger", 1.9, None), ("lean", "compile", 1.0, None)),
    ),
    Work("Llama 3 8B", 4, 2048, (LIGER_GC, "fit", "mlp"), (("fit", LIGER_GC, 1.20, None),), repeats=3),
    Work(
        "Llama 3.2 1B",
        *(1, 32768),
        (LIGER_GC, LIGER_ALL, "layer", "offload"),
        (("layer", LIGER_GC, 1.13, None), ("offload", LIGER_ALL, 1.25, 1.0)),
        repeats=3,
    ),
]


def steps_of(work: Work, variants: list[str]) -> tuple[dict[str, Callable[[], None]], torch.nn.Module]:
    """One function a variant that takes a whole step, and the model whose weights they share."""
    base = build(work.model)
    # With no learning rate the weights stay random, and so does the power that the card draws.
    optimizer = torch.optim.AdamW(base.parameters(), lr=0.0, fused=True)
    for parameter in base.parameters():  # so that even the first step finds the optimizer's state
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    ids = torch.randint(base.config.vocab_size, (work.rows, work.length), device="cuda")

    def step(run: Callable[[torch.Tensor], None]) -> None:
        run(ids)
        optimizer.step()
        optimizer.zero_grad()

    return {variant: partial(step, prepare(variant, build(work.model, base))) for variant in variants}, base


def measure(work: Work, quick: bool) -> list[dict[str, Any]]:
    absent = ["compile"] * quick + ["Liger"] * (not find_spec("liger_kernel"))
    steps, base = steps_of(work, [variant for variant in work.variants if not any(w in variant for w in absent)])
    times, rows = interleaved(steps, work.repeats), []
    for variant, step in steps.items():
        peak = peak_bytes(step)
        row = {"work": str(work), "variant": variant, "ms": times[variant], "GiB": peak / GIB}
        row["tokens"] = work.rows * work.length
        row["GiB in all"] = torch.cuda.max_memory_allocated() / GIB
        if variant in LEVELS:
            row["planned"] = predicted_peak(base, work.rows, work.length, variant) / GIB
        rows.append(row)
    return rows


def verdicts(work: Work, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    found, table = {row["variant"]: row for row in rows}, []
    for ours, peer, least_speed, most_memory in work.targets:
        if peer in found:
            speed, memory = found[peer]["ms"] / found[ours]["ms"], found[ours]["GiB"] / found[peer]["GiB"]
            met = speed >= least_speed and memory <= (most_memory or memory)
            row = {"work": str(work), "ours": ours, "against": peer, "speed": speed, "at least": least_speed}
            table.append(row | {"memory": memory, "at most": most_memory or "", "met": "yes" if met else "NO"})
    return table


def run(quick: bool, names: list[str] | None = None) -> list[dict[str, Any]]:
    """`quick` leaves torch.compile out."""
    rows, targets = [], []
    for work in WORKS:
        if not names or any(name in str(work) for name in names):
            found = measure(work, quick)
            show(
                str(work),
                [{key: value for key, value in row.items() if key not in ("work", "tokens")} for row in found],
            )
            rows += found
            targets += verdicts(work, found)
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    show("Targets", targets)
    return rows


if __name__ == "__main__":
    run("--quick" in sys.argv, [word for word in sys.argv[1:] if word != "--quick"])
