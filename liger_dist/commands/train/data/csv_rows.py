"""CSV as spreadsheets save it. The header is known by its names, and it shows the delimiter."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from liger_dist.commands.train.data.lines import MAX_ROW, lines, too_long
from liger_dist.commands.train.data.rows import Layout, Notice, Row, plain

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # in a file of one column, a comma is text
_TITLE_LINES = 50
_FENCE = "```"  # round a table that was copied from a chat or a page
_KEPT_SPACE = "\udcfe"  # no text holds this


class CsvReader:
    def __init__(self, path: Path, layout: Layout) -> None:
        self._path, self._layout = path, layout

    def rows(self) -> Iterator[Row | Notice]:
        csv.field_size_limit(MAX_ROW)
        source = lines(self._path, self._layout.encoding)
        top = list(islice(source, _TITLE_LINES))
        if not any(map(str.strip, top)):
            return
        skipped, delimiter = self._find_header(top)
        for number, line in enumerate(top[:skipped], start=1):
            if line.strip(f"{_DELIMITERS} \n"):
                yield Notice(self._where(number), "lines above the header, passed over")
        header: list[str] = []
        is_fenced = any(line.startswith(_FENCE) for line in top[:skipped])
        for where, cells, raw in self._records(chain(top[skipped:], source), skipped, delimiter):
            if not header:
                header, written = _header(where, cells, self._layout), cells
            elif self._repeats(cells, written, header):
                yield Notice(where, "dropped for repeating the header, as joined files do")
            elif is_fenced and "".join(raw).strip() == _FENCE:
                yield Notice(where, "dropped for closing a Markdown code block")
            elif any(map(str.strip, cells)):
                if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                    raise ValueError(
                        f"{where}: {len(cells)} cells under a header of {len(header)}; fill in or remove this row, "
                        f"and put quotes round a cell that holds {delimiter!r} or a line end"
                    )
                if delimiter == "\t":
                    yield from self._check_quotes(where, cells, raw)
                yield Row(where, dict(zip(header, cells, strict=False)))

    def _where(self, line: int) -> str:
        return f"{self._path}, line {line}"

    def _repeats(self, cells: list[str], written: list[str], header: list[str]) -> bool:
        """Whether the cells are the header again, which is given both as it was written and by its plain names."""
        return cells == written

    def _records(
        self, source: Iterator[str], skipped: int, delimiter: str
    ) -> Iterator[tuple[str, list[str], list[str]]]:
        """Where each record starts, its cells, and its lines."""
        first, raw = next(source), list[str]()
        spaced = f"{delimiter} " in first

        def feed() -> Iterator[str]:
            for line in chain([first], source):
                raw.append(line)
                yield self._keep_spaces(line, delimiter) if spaced else line

        reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
        while True:
            where = self._where(skipped + reader.line_num + 1)
            raw.clear()
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_long(where) from None
                if delimiter != "\t" or len(raw) > 1:
                    remedy = 'close the quote, and write " in a cell as ""'
                    raise ValueError(f"{where}: broken CSV ({error}); {remedy}") from None
                cells = raw[0].removesuffix("\n").split("\t")  # many writers of tabs know no quoting
            if cells is None:
                return
            yield where, [cell.replace(_KEPT_SPACE, " ") for cell in cells], raw

    def _keep_spaces(self, line: str, delimiter: str) -> str:
        """If the header has a space after each delimiter, so may a row. Any more than that one are text."""
        return re.sub(f'(?:^|(?<={re.escape(delimiter)} )) ++(?!")', lambda it: _KEPT_SPACE * len(it[0]), line)

    def _check_quotes(self, where: str, cells: list[str], raw: list[str]) -> Iterable[Notice]:
        """Between tabs, a quote may be CSV's or the text's own."""
        if len(raw) > 1 and all(line.count("\t") == len(cells) - 1 for line in raw if line.strip()):
            raise ValueError(
                f"{where}: a quote joins this line to the {len(raw) - 1} after it, though each could be a row; "
                'if the quote is text, put the cell in quotes and write the inner one as "", or use JSON Lines'
            )
        if any(f'"{cell}"' in raw[0] and not re.search('["\t\n]', cell) for cell in cells if cell):
            yield Notice(where, "read without the quotes round a cell")

    def _find_header(self, top: list[str]) -> tuple[int, str]:
        """The number of lines above the header, and the delimiter."""
        layout = self._layout
        splits = {
            (number, delimiter): next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            for number, line in enumerate(top)
            for delimiter in _DELIMITERS
        }
        for number in range(len(top)):
            for delimiter in _DELIMITERS:
                if layout.forms(cells := splits[number, delimiter]):
                    return number, delimiter if len(cells) > 1 else _NO_DELIMITER
            for delimiter in _DELIMITERS:
                if self._starts_table(cells := splits[number, delimiter], splits.get((number + 1, delimiter), [])):
                    raise ValueError(f"{self._where(number + 1)}: {layout.missing(cells)}")
        known = set(layout.names.values())
        (number, _), cells = max(
            splits.items(), key=lambda it: (len(known & set(map(plain, it[1]))), bool(it[1]), -it[0][0], len(it[1]))
        )
        raise ValueError(f"{self._where(number + 1)}: {layout.missing(cells)}")

    def _starts_table(self, cells: list[str], below: list[str]) -> bool:
        """Such a line is no title, and a cell further down that reads "text" is then no header."""
        table = len(cells) == len(below) > 1 and all(map(str.strip, cells[1:])) and any(map(str.strip, below))
        return table and not _is_plain_header(below, self._layout)


def _is_plain_header(cells: list[str], layout: Layout) -> bool:
    """One cell of a row may happen to be a column's name. Two that make a kind of row together are no accident."""
    return any(len(form) > 1 for form in layout.forms(cells))


def _header(where: str, cells: list[str], layout: Layout) -> list[str]:
    header = list(map(plain, cells))
    while not header[-1]:
        header.pop()
    for name in layout.names.values():
        if header.count(name) > 1:
            raise ValueError(f'{where}: there are two columns called "{name}"; remove one')
    return header
