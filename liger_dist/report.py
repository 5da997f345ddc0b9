"""What `apply` fused, what ran, and why the rest did not."""

import re
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch.distributed as dist

announced: list[bool] = []  # an item for each table that this process has printed, or would have on rank 0


@dataclass
class Report:
    """`fused` maps a module's name to its part, such as `"loss"` or `"norm"`; `skipped` maps it to the reason.

    `notes` has a sentence for each fast path, level or option that did not take effect, with the reason and the remedy.
    What shows only when the model runs is added then, and printed once on rank 0.
    """

    fused: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    activations: str = "keep"
    notes: list[str] = field(default_factory=list, compare=False)
    # By layer: whether its last training call took the whole-layer path, or before that, whether it is expected to.
    _whole: dict[str, bool] = field(default_factory=dict, repr=False, compare=False)
    _said: set[str] = field(default_factory=set, repr=False, compare=False)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(Report()), **state)  # an older release's has fewer fields

    def __str__(self) -> str:
        lines = [f"liger-dist: {len(self.fused)} fused, {len(self.skipped)} skipped, activations: {self.activations}"]
        lines += [f"  fused    {part:<5}{count:>4} x {name}" for (name, part), count in _grouped(self.fused)]
        lines += [f"  skipped  {count:>9} x {name}: {reason}" for (name, reason), count in _grouped(self.skipped)]
        lines += [f"  {whole_layers(self)}"] * bool(self._whole)
        return "\n".join([*lines, *(f"  note: {text}" for text in self.notes)])


def whole_layers(report: Report) -> str:
    return f"{sum(report._whole.values())} of {len(report._whole)} layers take the whole-layer path"


def starred(name: str) -> str:
    """One name for a module and its like in the other layers."""
    return re.sub(r"\b\d+\b", "*", name) or "(model)"


def _grouped(entries: dict[str, str]) -> list[tuple[tuple[str, str], int]]:
    return list(Counter((starred(name), value) for name, value in entries.items()).items())


def say(message: object) -> None:
    """Print on rank 0 alone."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(message, file=sys.stderr, flush=True)


def announce(report: Report) -> None:
    """Print the table, once."""
    if "table" not in report._said:
        report._said.add("table")
        announced.append(True)
        say(report)


def note(report: Report, sentence: str, *, aloud: bool = True) -> None:
    """Add a note, once. One that `apply` makes is not said aloud, since the table shows it."""
    if sentence not in report.notes:
        report.notes.append(sentence)
        if aloud:
            say(f"liger-dist: {sentence}")
