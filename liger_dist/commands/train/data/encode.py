"""Tokenise a source into the store: documents packed end to end, every other row a sequence of its own."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from liger_dist.commands.train.data import sources, store
from liger_dist.commands.train.data.examples import Example, examples
from liger_dist.commands.train.data.rows import Layout, Passage
from liger_dist.commands.train.data.store import Tokens

_BATCH_CHARACTERS = 1 << 18
_BATCH_ROWS = 512

_Entry = tuple[str, tuple[Example, ...]]


@dataclass
class Summary:
    rows: int = 0
    sequences: int = 0
    tokens: int = 0
    trained: int = 0
    longest: int = 0
    largest_id: int = 0
    digest: str = ""
    first: list[Tokens] = field(default_factory=list)
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # what befell rows: how many, and the first

    def note(self, what: str, where: str) -> None:
        count, first = self.notes.get(what, (0, where))
        self.notes[what] = count + 1, first

    def __str__(self) -> str:
        head = f"{self.rows:,} rows, {self.sequences:,} sequences, {self.tokens:,} tokens, {self.trained:,} trained on"
        notes = (f"  {count:,} {what} (first: {where})" for what, (count, where) in self.notes.items())
        return "\n".join([head, *notes])


def encode(source: str | None, layout: Layout, tokenizer: Any, seq_len: int, folder: Path | None) -> Summary:
    encoder = _Encoder(layout, tokenizer, seq_len)
    summary = encoder.summary
    summary.digest = store.write(folder, encoder.sequences(source))
    if not summary.sequences:
        raise ValueError(f"{source}: nothing to train on: {summary}")
    return summary


def show(tokens: Tokens, tokenizer: Any) -> str:
    """The text of a sequence, with [[ and ]] round what is trained on."""
    runs = np.split(tokens, np.flatnonzero(np.diff(tokens < 0)) + 1)
    return "".join(("{}" if run[0] < 0 else "[[{}]]").format(tokenizer.decode(store.ids(run).tolist())) for run in runs)


class _Encoder:
    def __init__(self, layout: Layout, tokenizer: Any, seq_len: int) -> None:
        self.summary = Summary()
        self._layout, self._tokenizer, self._seq_len = layout, tokenizer, seq_len
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._start = [start] if tokenizer("a")["input_ids"][:1] == [start] else []
        self._end = [] if end is None else [end]
        self._unpacked: Tokens = np.empty(0, np.int32)

    def sequences(self, source: str | None) -> Iterator[Tokens]:
        for batch in _batched(self._entries(source)):
            tokenised = iter(self._tokenise([example for _, found in batch for example in found]))
            for where, found in batch:
                sides = [next(tokenised) for _ in found]
                yield from self._pack(sides[0]) if found[0].answers is None else self._fit(sides, where)
        if len(self._unpacked) > 1:
            yield self._count(self._unpacked)

    def _entries(self, source: str | None) -> Iterator[_Entry]:
        for row in sources.read(source, self._layout):
            self.summary.rows += row.first if isinstance(row, Passage) else 1
            if found := examples(row, self._layout, self._tokenizer, self._seq_len):
                self._remark(found[0], row.where)
                yield row.where, found
            else:
                self.summary.note("dropped as empty", row.where)

    def _remark(self, example: Example, where: str) -> None:
        """Text is never altered, but these are seldom meant, and nobody would see them."""
        if example.answers and example.answers[0][0] == 0:
            self.summary.note("kept with an empty prompt", where)
        if not unicodedata.is_normalized("NFC", example.text):
            self.summary.note("kept with text that is not in Unicode's usual form, NFC", where)

    def _tokenise(self, batch: list[Example]) -> Iterator[Tokens]:
        # A prompt and its answer are tokenised as one text: apart, many tokenizers would put a space between them.
        located = self._tokenizer.is_fast and any(example.answers for example in batch)
        encoded = self._ids([example.text for example in batch], return_offsets_mapping=located)
        for index, example in enumerate(batch):
            tokens = np.array(encoded["input_ids"][index], np.int32)
            start = self._start if example.opens and tokens[:1].tolist() != self._start else []
            end = self._end if example.closes and tokens[-1:].tolist() != self._end else []
            if example.answers is not None:
                offsets = encoded["offset_mapping"][index] if located else None
                tokens = np.where(self._trained(example, len(tokens), offsets), tokens, ~tokens)
                start = [~token for token in start]
            yield np.concatenate([np.array(start, np.int32), tokens, np.array(end, np.int32)])

    def _ids(self, texts: list[str], **options: bool) -> Any:
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _trained(self, example: Example, count: int, offsets: list[tuple[int, int]] | None) -> Any:
        trained = np.zeros(count, bool)
        starts, ends = np.array(offsets or [], np.int64).reshape(-1, 2).T
        for start, end in example.answers or ():
            if offsets is None:
                first, last = map(len, self._ids([example.text[:start], example.text[:end]])["input_ids"])
                trained[first:last] = True
            else:
                trained |= (ends > start) & (starts < end)
        return trained

    def _pack(self, tokens: Tokens) -> Iterator[Tokens]:
        tokens = np.concatenate([self._unpacked, tokens])
        whole = len(tokens) - len(tokens) % self._seq_len
        self._unpacked = tokens[whole:]
        yield from map(self._count, tokens[:whole].reshape(-1, self._seq_len))

    def _fit(self, sides: list[Tokens], where: str) -> Iterator[Tokens]:
        if any((side[1:] < 0).all() for side in sides):
            self.summary.note("dropped for having no answer", where)
        elif any((side[1 : self._seq_len] < 0).all() for side in sides):
            self.summary.note(f"dropped because the prompt fills --seq-len {self._seq_len}", where)
        else:
            if any(len(side) > self._seq_len for side in sides):
                self.summary.note(f"cut at --seq-len {self._seq_len}", where)
            yield from (self._count(side[: self._seq_len]) for side in sides)

    def _count(self, tokens: Tokens) -> Tokens:
        tokens = tokens.copy()
        tokens[0] = min(tokens[0], ~tokens[0])  # nothing predicts the first token
        summary = self.summary
        summary.sequences += 1
        summary.tokens += len(tokens)
        summary.trained += int((tokens >= 0).sum())
        summary.longest = max(summary.longest, len(tokens))
        summary.largest_id = max(summary.largest_id, int(tokens.max()), ~int(tokens.min()))
        if len(summary.first) <= self._layout.pairs:
            summary.first.append(tokens)
        return tokens


def _batched(entries: Iterable[_Entry]) -> Iterator[list[_Entry]]:
    batch, size = [], 0
    for entry in entries:
        batch.append(entry)
        size += sum(len(example.text) for example in entry[1])
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
