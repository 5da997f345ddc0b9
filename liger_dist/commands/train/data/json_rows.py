"""JSON Lines and JSON arrays, one row at a time. People give either content either suffix, so one reader takes both."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from liger_dist.commands.train.data.lines import MAX_ROW, blocks, too_long
from liger_dist.commands.train.data.rows import Layout, Row
from liger_dist.config import JsonObject

_SPACE = re.compile("[\\s\ufeff\x1a]*")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|train)"\s*:\s*(?=\[\s*\{)', re.IGNORECASE)


def read(path: Path, layout: Layout) -> Iterator[Row]:
    stream = _Stream(path, layout.encoding)
    if stream.peek() == "{" and stream.starts_with(_WRAPPER) and not _starts_with_a_row(path, layout):
        stream.skip(_WRAPPER)
        yield from _array(stream)
        stream.expect("}", 'only the list of rows may be in the outer object, so "}" was expected')
    while start := stream.peek():
        if start == "[":
            yield from _array(stream)
        else:
            yield stream.row()


def _starts_with_a_row(path: Path, layout: Layout) -> bool:
    """A row too may have a list called "data"."""
    try:
        return bool(layout.forms(_Stream(path, layout.encoding).row().fields))
    except ValueError:  # too long for a row, or broken, which the second reading will say
        return False


def _array(stream: "_Stream") -> Iterator[Row]:
    stream.expect("[", '"[" was expected')
    while stream.peek() != "]":
        yield stream.row()
        if stream.peek() != "]":
            stream.expect(",", '"," or "]" was expected after a row')
    stream.expect("]", '"]" was expected')


def _object(pairs: list[tuple[str, object]]) -> JsonObject:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f'the key "{max(keys, key=keys.count)}" is there twice; remove one')
    return fields


class _Stream:
    """A window on the file that is as large as one row needs."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._blocks = path, blocks(path, encoding)
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_object)

    @property
    def where(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while self.skip(_SPACE) and self._at == len(self._text) and self._widen():
            pass
        return self._text[self._at : self._at + 1]

    def starts_with(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._text, self._at) is not None

    def skip(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self._text, self._at):
            self._move(match.end())
        return match is not None

    def expect(self, character: str, complaint: str) -> None:
        if (found := self.peek()) != character:
            raise ValueError(f"{self.where}: broken JSON: {complaint}, not {repr(found) if found else 'the end'}")
        self._move(self._at + 1)

    def row(self) -> Row:
        if (start := self.peek()) != "{":
            found = repr(self._text[self._at : self._at + 30].partition("\n")[0]) if start else "the end of the file"
            raise ValueError(f'{self.where}: a row must be a JSON object such as {{"text": "..."}}, not {found}')
        while True:
            try:
                fields, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines: an error before the window's last line is the file's, not the window's.
                if self._text.find("\n", error.pos) < 0:
                    if len(self._text) - self._at > MAX_ROW:
                        raise too_long(self.where) from None
                    if self._widen():
                        continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                raise ValueError(
                    f"{self.where}: broken JSON in the row that starts here: {cause} (line {line})"
                ) from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{self.where}: {error}") from None
            if end - self._at > MAX_ROW:
                raise too_long(self.where)
            row = Row(self.where, fields)
            self._move(end)
            return row

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _widen(self) -> bool:
        """Double what is unread, so that a long row is parsed only a few times."""
        unread, more, size = self._text[self._at :], [], 0
        for block in self._blocks:
            more.append(block)
            if (size := size + len(block)) >= len(unread):
                break
        if more:
            self._text, self._at = "".join([unread, *more]), 0
        return bool(more)
