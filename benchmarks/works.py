"""Time and weigh whole training steps on one GPU, with fused AdamW. Memory is the peak above weights and state."""

import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from typing import Any

import torch

import liger_dist
from benchmarks.batches import Batch, batches
from benchmarks.models import adapted, build, optimizer_of, prepare, save
from benchmarks.timing import GIB, bytes_of_graphs, free, is_chosen, peak_bytes, rounds, show
from liger_dist.config import LEVELS, Config

_PEERS = {"Liger": "liger_kernel", "4-bit": "bitsandbytes", "torchao": "torchao"}


@dataclass(frozen=True)
class Work:
    model: str
    rows: int
    length: int
    variants: tuple[str, ...]
    # Our variant, the peer, the least tokens a second as a multiple of the peer's, and the most memory: such a multiple
    # too, or a size in GiB.
    targets: tuple[tuple[str, str, float, float | str | None], ...]
    repeats: int = 7
    kind: str = ""  # "LoRA", "fp32 weights", or a word that only tells works apart

    def __str__(self) -> str:
        return ", ".join(filter(None, (self.model, f"{self.rows} × {self.length}", self.kind)))


class Step:
    """Each call takes the next of its batches, which are on the card beforehand."""

    def __init__(self, work: Work, variant: str, model: Any, optimizer: torch.optim.Optimizer | None = None) -> None:
        words, self.model, self._run = variant.split(" + "), model, prepare(variant, model)
        if "FSDP2" in words:
            liger_dist.fsdp.shard(model)
        self._optimizer = optimizer or optimizer_of(model)
        self._is_ours = words[0].partition(" ")[0] in (*LEVELS, "fit", "default")
        made = batches(words, work.rows, work.length, model)
        self.batches: list[tuple[Batch, int]] = list(islice(made, work.repeats + 2))
        self._next: Iterator[tuple[Batch, int]] = iter(self.batches)

    def __call__(self, batch: Batch | None = None) -> None:
        self._run(batch or next(self._next, self.batches[0])[0])
        if self._optimizer is not None:
            self._optimizer.step()
            self._optimizer.zero_grad()

    def settle(self) -> None:
        """Ours capture their CUDA graphs, as they would have early in a run. A peer gets no row twice."""
        before, is_uneven = bytes_of_graphs(), len({tokens for _, tokens in self.batches}) > 1
        batches = self.batches[:3] + 4 * self.batches[2:] if is_uneven else self.batches[:1] * 7
        for batch, _ in batches if self._is_ours else ():
            self(batch)
        self.pool = bytes_of_graphs() - before


def steps_of(work: Work, variants: list[str]) -> dict[str, Step]:
    base = build(work.model, dtype=torch.float32 if work.kind == "fp32 weights" else torch.bfloat16)
    optimizer = optimizer_of(base.requires_grad_(work.kind != "LoRA"))
    if any("from_pretrained" in variant for variant in variants):
        save(base)
    steps = {}
    for variant in variants:
        words = variant.split(" + ")
        model = build(work.model, base, base.dtype, loaded="from_pretrained" in words)
        model = adapted(model, words) if work.kind == "LoRA" and "floor" not in words else model
        steps[variant] = Step(work, variant, model, optimizer)
    return steps


def measure(work: Work, steps: dict[str, Step]) -> list[dict[str, Any]]:
    """Of uneven rows, the speed is the median over the batches, and the memory that of the median batch."""
    for step in steps.values():
        step.settle()
    times, rows = rounds(dict(steps), work.repeats), []
    for variant, step in steps.items():
        timed = step.batches[2:]
        speed = statistics.median(tokens / ms for (_, tokens), ms in zip(timed, times[variant], strict=True))
        batch, tokens = sorted(timed, key=lambda each: each[1])[len(timed) // 2]
        row = {"work": str(work), "variant": variant, "tokens": tokens, "ms": tokens / speed}
        row["GiB"] = (peak_bytes(lambda: step(batch)) + step.pool) / GIB  # noqa: B023
        row["GiB in all"] = torch.cuda.max_memory_allocated() / GIB
        level = variant.removesuffix(" + from_pretrained").replace("default", Config().activations)
        if level in LEVELS and work.kind in ("", "LoRA"):
            from liger_dist.fuse.estimate import predicted_peak  # which another checkout may have elsewhere

            held = sum(it.nbytes * (1 + 2 * it.requires_grad) for it in step.model.parameters())
            row["GiB alone"] = row["GiB"] + held / GIB  # without the other variants' adapters and batches
            row["planned"] = predicted_peak(step.model, work.rows, work.length, level, replayed=step.pool > 0) / GIB
        rows.append(row)
    return rows


def verdicts(work: Work, rows: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    found = {row["variant"]: row for row in rows}
    for name, against, least_speed, most in work.targets:
        if (ours := found.get(name)) and (peer := found.get(against)):
            speed = ours["tokens"] / ours["ms"] * peer["ms"] / peer["tokens"]
            memory = ours["GiB"] / (1 if isinstance(most, str) else peer["GiB"])
            met = speed >= least_speed and memory <= float(str(most or memory).removesuffix(" GiB"))
            row = {"work": str(work), "ours": name, "against": against, "speed": speed, "at least": least_speed}
            yield row | {"memory": memory, "at most": most or "", "met": "yes" if met else "NO"}


def run_works(works: list[Work], quick: bool, names: list[str] | None = None) -> list[dict[str, Any]]:
    """`quick` leaves torch.compile out."""
    absent = ["compile"] * quick + [word for word, package in _PEERS.items() if not find_spec(package)]
    rows, targets = [], []
    for work in works:
        if is_chosen(work, names):
            variants = [variant for variant in work.variants if not any(word in variant for word in absent)]
            found = measure(work, steps_of(work, variants))
            show(str(work), [{key: value for key, value in row.items() if key != "work"} for row in found])
            rows += found
            targets += verdicts(work, found)
            torch.compiler.reset()
            free()
    show("Targets", targets)
    return rows


def main(works: list[Work]) -> None:
    run_works(works, "--quick" in sys.argv, [word for word in sys.argv[1:] if word != "--quick"])
