"""CSV as spreadsheets save it. The header is known by its names, and it shows the delimiter."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from liger_dist.commands.train.data.lines import MAX_ROW, lines, too_long
from liger_dist.commands.train.data.rows import Layout, Notice, Row, plain

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # in a file of one column, a comma is text
_TITLE_LINES = 50
_KEPT_SPACE = "\udcfe"  # no text holds this


def read(path: Path, layout: Layout) -> Iterator[Row | Notice]:
    csv.field_size_limit(MAX_ROW)
    source = lines(path, layout.encoding)
    top = list(islice(source, _TITLE_LINES))
    if not any(map(str.strip, top)):
        return
    skipped, delimiter = _find_header(path, top, layout)
    for number, line in enumerate(top[:skipped], start=1):
        if line.strip(f"{_DELIMITERS} \n"):
            yield Notice(f"{path}, line {number}", "lines above the header, passed over")
    header: list[str] = []
    for number, cells, raw in _records(path, chain(top[skipped:], source), skipped, delimiter, layout):
        where = f"{path}, line {number}"
        if not header:
            header, written = _header(where, cells, layout), cells
        elif cells == written or (layout.format1 and list(map(plain, cells[: len(header)])) == header):
            yield Notice(where, "dropped for repeating the header, as joined files do")
        elif any(map(str.strip, cells)):
            if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                raise ValueError(
                    f"{where}: {len(cells)} cells under a header of {len(header)}; "
                    f"fill in or remove this row, and put quotes round a cell that holds {delimiter!r} or a line end"
                )
            if delimiter == "\t" and not layout.format1:
                yield from _check_quotes(where, cells, raw)
            yield Row(where, dict(zip(header, cells, strict=False)))


def _records(
    path: Path, source: Iterator[str], skipped: int, delimiter: str, layout: Layout
) -> Iterator[tuple[int, list[str], list[str]]]:
    """The number of each record's first line, its cells, and its lines."""
    first, raw = next(source), list[str]()
    # If the header has a space after each delimiter, so may a row. Any more than that one are text.
    spaced, indent = f"{delimiter} " in first, re.compile(f'(?:^|(?<={re.escape(delimiter)} )) ++(?!")')

    def feed() -> Iterator[str]:
        for line in chain([first], source):
            raw.append(line)
            yield indent.sub(lambda it: _KEPT_SPACE * len(it[0]), line) if spaced and not layout.format1 else line

    reader = csv.reader(feed(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        number = skipped + reader.line_num + 1
        raw.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            where = f"{path}, line {number}"
            if "field limit" in str(error):
                raise too_long(where) from None
            if delimiter != "\t" or len(raw) > 1:
                remedy = 'close the quote, and write " in a cell as ""'
                raise ValueError(f"{where}: broken CSV ({error}); {remedy}") from None
            cells = raw[0].removesuffix("\n").split("\t")  # many writers of tabs know no quoting
        if cells is None:
            return
        yield number, [cell.replace(_KEPT_SPACE, " ") for cell in cells], raw


def _check_quotes(where: str, cells: list[str], raw: list[str]) -> Iterator[Notice]:
    """Between tabs, a quote may be CSV's or the text's own."""
    if len(raw) > 1 and all(line.count("\t") == len(cells) - 1 for line in raw if line.strip()):
        raise ValueError(
            f"{where}: a quote joins this line to the {len(raw) - 1} after it, though each could be a row; "
            'if the quote is text, put the cell in quotes and write the inner one as "", or use JSON Lines'
        )
    if any(f'"{cell}"' in raw[0] and not re.search('["\t\n]', cell) for cell in cells if cell):
        yield Notice(where, "read without the quotes round a cell")


def _find_header(path: Path, top: list[str], layout: Layout) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter."""
    splits = {
        (number, delimiter): next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        for number, line in enumerate(top)
        for delimiter in _DELIMITERS
    }
    for number in range(len(top)):
        for delimiter in _DELIMITERS:
            if layout.forms(cells := splits[number, delimiter]):
                return number, delimiter if len(cells) > 1 else _NO_DELIMITER
        for delimiter in () if layout.format1 else _DELIMITERS:
            # A table starts here, so this is no title, and a cell further down that reads "text" is no header.
            cells, below = splits[number, delimiter], splits.get((number + 1, delimiter), [])
            table = len(cells) == len(below) > 1 and all(map(str.strip, cells[1:])) and any(map(str.strip, below))
            if table and not _is_plain_header(below, layout):
                raise ValueError(f"{path}, line {number + 1}: {layout.missing(cells)}")
    known = set(layout.names.values())
    (number, _), cells = max(
        splits.items(), key=lambda it: (len(known & set(map(plain, it[1]))), bool(it[1]), -it[0][0], len(it[1]))
    )
    raise ValueError(f"{path}, line {number + 1}: {layout.missing(cells)}")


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
