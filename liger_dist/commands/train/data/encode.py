"""Tokenise a source: documents are joined end to end and cut into sequences, and every other row is one of its own."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from liger_dist.commands.train.data import store
from liger_dist.commands.train.data.examples import Example, RowReader
from liger_dist.commands.train.data.lines import MAX_ROW, NOT_TEXT, too_long
from liger_dist.commands.train.data.rows import Layout, Notice, Passage, Row
from liger_dist.commands.train.data.sources import Source
from liger_dist.commands.train.data.store import Tokens
from liger_dist.commands.train.data.template import Template

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase

_BATCH_CHARACTERS = 1 << 18
_BATCH_ROWS = 512
_LONG_TOKEN = 32  # characters; no text averages more
_MOST_NOTES = 100  # each row may have columns of its own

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
    first: list[list[int]] = field(default_factory=list)
    stops: list[int] = field(default_factory=list)  # the tokens that answers and documents are trained to end with
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # for each note: its count, and the first row

    def note(self, what: str, where: str) -> None:
        if what not in self.notes and '"' in what and len(self.notes) >= _MOST_NOTES:
            what = "further columns and fields that are not used"
        count, first = self.notes.get(what, (0, where))
        self.notes[what] = count + 1, first

    def __str__(self) -> str:
        head = f"{self.rows:,} rows, {self.sequences:,} sequences, {self.tokens:,} tokens, {self.trained:,} trained on"
        notes = (f"  {count:,} {what} (first: {where})" for what, (count, where) in self.notes.items())
        return "\n".join([head, *notes])


@dataclass(frozen=True)
class Encoding:
    """All that turns a source into tokens."""

    layout: Layout
    tokenizer: "PreTrainedTokenizerBase"
    template: Template
    seq_len: int
    encoder: "type[Encoder]"


def encode(source: Source, encoding: Encoding, folder: Path | None) -> Summary:
    encoder = encoding.encoder(encoding)
    encoder.summary.digest = store.write(folder, encoder.sequences(source))
    return encoder.summary


class Encoder:
    def __init__(self, encoding: Encoding) -> None:
        self.summary = Summary()
        self._layout, self._template, self._seq_len = encoding.layout, encoding.template, encoding.seq_len
        self._horizon = _LONG_TOKEN * encoding.seq_len  # characters, past which a row is surely cut
        self._tokenizer = tokenizer = encoding.tokenizer
        start, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._start = [start] if tokenizer("a")["input_ids"][:1] == [start] else []
        self._end = [] if end is None else [end]
        self._unknown = None if tokenizer.unk_token_id in (start, end) else tokenizer.unk_token_id
        self._rest: Tokens = np.empty(0, np.int32)

    def sequences(self, source: Source) -> Iterator[Tokens]:
        for batch in _batched(self._entries(source)):
            tokenised = iter(self._tokenise([example for _, found in batch for example in found]))
            for where, found in batch:
                sides = [next(tokenised) for _ in found]
                if self._unknown is not None and any((store.ids(side) == self._unknown).any() for side in sides):
                    self.summary.note("kept with text that the tokenizer does not know", where)
                yield from self._join(sides[0]) if found[0].answers is None else self._fit(sides, where)
        if len(self._rest) > 1:
            yield self._count(self._rest)
        if not self.summary.sequences:
            raise ValueError(f"{source.name}: nothing to train on: {self.summary}")

    def _entries(self, source: Source) -> Iterator[_Entry]:
        for row in source.read(self._layout):
            if isinstance(row, Notice):
                self.summary.note(row.what, row.where)
                continue
            self.summary.rows += row.first if isinstance(row, Passage) else 1
            if found := self._passage(row) if isinstance(row, Passage) else self._row(row):
                self._note_oddities(found[0], row.where)
                yield row.where, found
            else:
                self.summary.note("dropped as empty", row.where)

    def _passage(self, passage: Passage) -> tuple[Example, ...]:
        if self._layout.pairs:
            remedy = "use JSON Lines, CSV or Parquet"
            raise ValueError(f'{passage.where}: plain text has no "chosen" and "rejected"; {remedy}')
        return (Example(passage.text, None, passage.first, passage.last),)

    def _row(self, row: Row) -> tuple[Example, ...]:
        """One example, or chosen and rejected, or none for an empty row."""
        values, others = self._layout.select(row)
        reader = RowReader(values, self._template, self._horizon)
        try:
            found = reader.pair() if self._layout.pairs else reader.single()
        except ValueError as error:
            raise ValueError(f"{row.where}: {error}") from None
        except RecursionError:
            raise ValueError(f"{row.where}: this row is nested too deeply; flatten it") from None
        for example in found:
            if len(example.text) > MAX_ROW:
                raise too_long(row.where)
            if (bad := NOT_TEXT.search(example.text.replace("\0", ""))) is not None:
                raise ValueError(f"{row.where}: {bad[0]!r} is half of a character; remove it or complete the pair")
        others |= {self._layout.names[role]: value for role, value in reader.values.items() if value is not None}
        for name, value in others.items() if found else ():
            # Many data sets repeat the question or the system prompt in a column of its own.
            if not (isinstance(value, str) and " " in value.strip() and value.strip() in found[0].text):
                self.summary.note(f'with a column "{name[:40]}" that is not used', row.where)
        for notice in sorted(reader.notices):
            self.summary.note(notice, row.where)
        self._add_stops(self._tokenizer.convert_tokens_to_ids(sorted(reader.stops)))
        return found

    def _add_stops(self, ids: list[int]) -> None:
        self.summary.stops += [token for token in ids if token not in self.summary.stops]

    def _note_oddities(self, example: Example, where: str) -> None:
        """Note text that is seldom meant and hard to see. The text itself is never altered."""
        if example.answers and example.answers[0][0] == 0:
            self.summary.note("kept with an empty prompt", where)
        if not unicodedata.is_normalized("NFC", example.text):
            self.summary.note("kept with text that is not in Unicode's usual form, NFC", where)

    def _tokenise(self, batch: list[Example]) -> Iterator[Tokens]:
        # A prompt and its answer are tokenised as one text: apart, many tokenizers would put a space between them.
        located = self._tokenizer.is_fast and any(example.answers for example in batch)
        encoded = self._ids([example.text for example in batch], return_offsets_mapping=located)
        self._add_stops(self._end * any(example.closes for example in batch))
        for index, example in enumerate(batch):
            tokens = np.array(encoded["input_ids"][index], np.int32)
            start = self._start if example.opens and tokens[:1].tolist() != self._start else []
            end = self._end if example.closes and tokens[-1:].tolist() != self._end else []
            if example.answers is not None:
                offsets = encoded["offset_mapping"][index] if located else None
                tokens = np.where(self._trained(example, len(tokens), offsets), tokens, ~tokens)
                start = [~token for token in start]
            yield np.concatenate([np.array(start, np.int32), tokens, np.array(end, np.int32)])

    def _ids(self, texts: list[str], **options: bool) -> "BatchEncoding":
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options)

    def _trained(self, example: Example, count: int, offsets: list[tuple[int, int]] | None) -> NDArray[np.bool_]:
        trained = np.zeros(count, bool)
        starts, ends = np.array(offsets or [], np.int64).reshape(-1, 2).T
        for start, end in example.answers or ():
            if offsets is None:
                first, last = map(len, self._ids([example.text[:start], example.text[:end]])["input_ids"])
                trained[first:last] = True
            else:
                trained |= (ends > start) & (starts < end)
        return trained

    def _join(self, tokens: Tokens) -> Iterator[Tokens]:
        tokens = np.concatenate([self._rest, tokens])
        whole = len(tokens) - len(tokens) % self._seq_len
        self._rest = tokens[whole:]
        yield from map(self._count, tokens[:whole].reshape(-1, self._seq_len))

    def _fit(self, sides: list[Tokens], where: str) -> Iterator[Tokens]:
        cut, limit = [side[: self._seq_len] for side in sides], f"--seq-len {self._seq_len}"
        long = any(len(side) > self._seq_len for side in sides)
        if any((side[1:] < 0).all() for side in sides):
            self.summary.note("dropped for having no answer", where)
        elif any((side[1:] < 0).all() for side in cut):
            self.summary.note(f"dropped because the prompt fills {limit}", where)
        elif self._alike(cut):
            self.summary.note("dropped because chosen and rejected are the same" + f" within {limit}" * long, where)
        else:
            if long:
                self.summary.note(f"cut at {limit}", where)
            yield from map(self._count, cut)

    def _alike(self, sides: list[Tokens]) -> bool:
        """Whether these are a pair whose chosen and rejected tokens are the same."""
        return len(sides) == 2 and np.array_equal(sides[0], sides[1])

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
            summary.first.append(tokens.tolist())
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
