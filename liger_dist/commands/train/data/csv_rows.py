"""CSV as spreadsheets save it. The header is known by its names, and it shows the delimiter."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from liger_dist.commands.train.data.lines import MAX_ROW, lines, too_long
from liger_dist.commands.train.data.rows import Layout, Row, plain

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # in a file of one column, a comma is text
_TITLE_LINES = 50


def read(path: Path, layout: Layout) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW)
    source = lines(path, layout.encoding)
    top = list(islice(source, _TITLE_LINES))
    if not any(map(str.strip, top)):
        return
    skipped, delimiter = _find_header(path, top, layout)
    # A space that starts a cell is text, unless the header shows that this writer puts one after each delimiter.
    spaced = f"{delimiter} " in top[skipped]
    reader = csv.reader(chain(top[skipped:], source), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        where = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(where) from None
            raise ValueError(f'{where}: broken CSV ({error}); close the quote, and write " in a cell as ""') from None
        if cells is None:
            return
        if not header:
            header = _header(where, cells, layout)
        elif any(map(str.strip, cells)) and not _repeats(header, cells):
            if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
                raise ValueError(
                    f"{where}: {len(cells)} cells under a header of {len(header)}; "
                    f"fill in or remove this row, and put quotes round a cell that holds {delimiter!r} or a line end"
                )
            yield Row(where, dict(zip(header, cells, strict=False)))


def _find_header(path: Path, top: list[str], layout: Layout) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter."""
    splits = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(top)
        for delimiter in _DELIMITERS
    ]
    for number, delimiter, cells in splits:
        if layout.forms(cells):
            return number, delimiter if len(cells) > 1 else _NO_DELIMITER
    known = set(layout.names.values())
    number, _, cells = max(
        splits, key=lambda it: (len(known & set(map(plain, it[2]))), bool(it[2]), -it[0], len(it[2]))
    )
    raise ValueError(f"{path}, line {number + 1}: {layout.missing(cells)}")


def _header(where: str, cells: list[str], layout: Layout) -> list[str]:
    header = list(map(plain, cells))
    while not header[-1]:
        header.pop()
    for name in layout.names.values():
        if header.count(name) > 1:
            raise ValueError(f'{where}: there are two columns called "{name}"; remove one')
    return header


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Joining files leaves their headers in the middle."""
    return len(cells) >= len(header) and all(plain(cell) == name for name, cell in zip(header, cells, strict=False))
