"""What `apply` fused, and what it left alone."""

import re
import sys
from collections import defaultdict
from dataclasses import dataclass, field

import torch.distributed as dist


@dataclass
class Report:
    """`fused` maps a module's name to `"loss"`, `"norm"`, `"mlp"` or `"rope"`; `skipped` maps it to the reason.

    Some reasons show only when the model runs. They are added here then, and printed once.
    """

    fused: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    activations: str = "keep"
    _said: set[str] = field(default_factory=set, repr=False, compare=False)

    def __str__(self) -> str:
        lines = [f"liger-dist: {len(self.fused)} fused, {len(self.skipped)} skipped, activations: {self.activations}"]
        lines += [f"  fused    {part:<5}{count:>4} x {name}" for (name, part), count in _grouped(self.fused)]
        lines += [f"  skipped  {count:>9} x {name}: {reason}" for (name, reason), count in _grouped(self.skipped)]
        return "\n".join(lines)


def _grouped(entries: dict[str, str]) -> list[tuple[tuple[str, str], int]]:
    counts: dict[tuple[str, str], int] = defaultdict(int)
    for name, value in entries.items():
        counts[re.sub(r"\b\d+\b", "*", name) or "(model)", value] += 1
    return list(counts.items())


def say(message: object) -> None:
    """Print on rank 0 alone."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(message, file=sys.stderr, flush=True)


def announce(report: Report) -> None:
    """Print the table, once."""
    if "table" not in report._said:
        report._said.add("table")
        say(report)


def note(report: Report, message: str) -> None:
    """Print something that showed while the model ran, once."""
    if message not in report._said:
        report._said.add(message)
        say(f"liger-dist: {message}")
