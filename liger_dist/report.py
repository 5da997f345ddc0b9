"""What `apply` fused, what ran, and why the rest did not."""

import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch.distributed as dist

announced: list[bool] = []  # an item for each table that this process has printed, or would have on rank 0


@dataclass
class Report:
    """`fused` maps a module's name to its part, such as `"loss"` or `"norm"`; `skipped` maps it to the reason.

    `notes` has a sentence for each fast path, level or option that did not take effect, with the reason and the remedy.
    What shows only when the model runs is added then, printed once on rank 0, and withdrawn when it no longer holds.
    """

    fused: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    activations: str = "keep"
    notes: list[str] = field(default_factory=list, compare=False)
    # By layer: whether its last training call took the whole-layer path, or before that, whether it is expected to.
    _whole: dict[str, bool] = field(default_factory=dict, repr=False, compare=False)
    _with_experts: set[str] = field(
        default_factory=set, repr=False, compare=False
    )  # the layers that are whole but for them
    _topics: dict[str, str] = field(
        default_factory=dict, repr=False, compare=False
    )  # of the notes that may be withdrawn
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
    sentence = f"{sum(report._whole.values())} of {len(report._whole)} layers take the whole-layer path"
    if count := len(report._with_experts):
        sentence += f"; {count} take it for attention, and run their router's own code and fused experts"
    return sentence


def set_path(report: Report, layer: str, whole: bool, but_for_experts: bool = False) -> None:
    """Record whether a layer takes the whole-layer path."""
    report._whole[layer] = whole and not but_for_experts
    (report._with_experts.add if whole and but_for_experts else report._with_experts.discard)(layer)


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


def note(report: Report, sentence: str, *, aloud: bool = True, topic: str | None = None) -> None:
    """Add a note, once. One that `apply` makes is not said aloud, since the table shows it.

    With a `topic` it lasts only until a training call has looked at that topic without making it again. A topic is the
    name of a module, "" for the whole model, or an option in quotes.
    """
    _call.notes.add(sentence)
    if sentence in report.notes:
        return
    report.notes.append(sentence)
    if topic is not None:
        report._topics[sentence] = topic
    if aloud and sentence not in report._said:
        say(f"liger-dist: {sentence}")
    report._said.add(sentence)


def withdraw(report: Report, sentence: str) -> None:
    report._topics.pop(sentence, None)
    report.notes[:] = [text for text in report.notes if text != sentence]


class _Call(threading.local):
    """The outermost call of a fused model in this thread."""

    def __init__(self) -> None:
        self.open, self.notes, self.topics = False, set[str](), set[str]()


_call = _Call()


def looked_at(topic: str) -> None:
    """This call runs the layer of that name, or has a batch on which that option could act."""
    _call.topics.add(topic)


@contextmanager
def reviewing(report: Report) -> Iterator[None]:
    """Round a training call: withdraw the notes that it has had the occasion to make again, and has not."""
    if _call.open:
        yield
        return
    _call.open, _call.notes, _call.topics = True, set(), {""}
    try:
        yield
    finally:
        _call.open = False
    for sentence, topic in list(report._topics.items()):
        if sentence not in _call.notes and _scope_of(report, topic) in _call.topics:
            withdraw(report, sentence)


def _scope_of(report: Report, topic: str) -> str:
    """A vision tower's layers, for one, run in some calls only."""
    layers = (name for name in report._whole if f"{topic}.".startswith(f"{name}."))
    return topic if topic.startswith('"') else next(layers, "")


NO_REMEDY = "nothing is wrong, and no option changes that"


class Declined(Exception):
    """Why a module is left alone, and what would change that. Both go into the report."""

    def __init__(self, reason: str, remedy: str = NO_REMEDY) -> None:
        super().__init__(reason)
        self.remedy = remedy
