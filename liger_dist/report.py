"""What `apply` fused, what ran, and why the rest did not."""

import re
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch.distributed as dist

announced: list[bool] = []  # an item for each table that this process has printed, or would have on rank 0


class Declined(Exception):
    """Why a module is left alone, and what would change that, if anything would. Both go into the report."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.remedy = remedy

    def within(self, place: str = "") -> "Declined":
        """The same, after a phrase that says where. It has no traceback, which would keep the modules alive."""
        return Declined(f"{place}, {self}" if place else str(self), self.remedy)


@contextmanager
def declining_errors(reason: str = "it fails on a sample input") -> Iterator[None]:
    """A context for a trial run of somebody's code. It raises `Declined` in place of any other error."""
    try:
        yield
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"{reason} ({type(error).__name__})") from None


def explain(what: str, reason: object, remedy: str = "") -> str:
    return f"{what}: {reason}; {remedy}." if remedy else f"{what}: {reason}."


class LayerSummary(NamedTuple):
    """How one layer runs."""

    line: str  # of the table
    is_fused: bool = False  # whether none of its modules runs its own code
    notes: tuple[str, ...] = ()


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
    # By layer: how it ran in its last training call, or before that, how it is expected to run.
    _layers: dict[str, LayerSummary] = field(default_factory=dict, repr=False, compare=False)
    # Of the notes that may be withdrawn.
    _topics: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    _said: set[str] = field(default_factory=set, repr=False, compare=False)

    def __str__(self) -> str:
        lines = [f"liger-dist: {len(self.fused)} fused, {len(self.skipped)} skipped, activations: {self.activations}"]
        lines += [f"  fused    {part:<5}{count:>4} x {name}" for (name, part), count in _grouped(self.fused)]
        lines += [f"  skipped  {count:>9} x {name}: {reason}" for (name, reason), count in _grouped(self.skipped)]
        lines += [f"  layers   {count:>9} x {line}" for line, count in _kinds_of_layer(self)]
        return "\n".join([*lines, *(f"  note: {text}" for text in self.notes)])


def _kinds_of_layer(report: Report) -> list[tuple[str, int]]:
    return list(Counter(summary.line for summary in report._layers.values()).items())


def describe_layers(report: Report) -> list[str]:
    """One line for each kind of layer."""
    return [f"{count} x {line}" for line, count in _kinds_of_layer(report)]


def fused_layers(report: Report) -> tuple[int, int]:
    """How many layers run none of their own code, and how many there are."""
    return sum(summary.is_fused for summary in report._layers.values()), len(report._layers)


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


class _ThisCall(threading.local):
    """The outermost call of a fused model in this thread."""

    def __init__(self) -> None:
        self.open, self.notes, self.topics = False, set[str](), set[str]()


_call = _ThisCall()


def looked_at(option: str) -> None:
    """This call has a batch on which that option could act."""
    _call.topics.add(f'"{option}"')


@contextmanager
def notes_made(found: set[str]) -> Iterator[None]:
    """Collect those that are made inside, for `repeat_notes`."""
    before, _call.notes = _call.notes, found
    try:
        yield
    finally:
        _call.notes = before | found


def repeat_notes(sentences: set[str]) -> None:
    """They still hold, though the code that makes them has not run in this call."""
    _call.notes |= sentences


def record_layer(report: Report, name: str, summary: LayerSummary, *, aloud: bool = True) -> None:
    """The layer of that name runs in this call."""
    report._layers[name] = summary
    _call.topics.add(name)
    for sentence in summary.notes:
        note(report, sentence, aloud=aloud, topic=name)


def record_own_code(report: Report, name: str) -> None:
    """Nothing of ours runs in the layer of that name."""
    kind = report._layers[name].line.partition(" ")[0]
    report._layers[name] = LayerSummary(f"{kind} runs its own code")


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
    layers = (name for name in report._layers if f"{topic}.".startswith(f"{name}."))
    return topic if topic.startswith('"') else next(layers, "")
