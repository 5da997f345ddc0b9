"""What `--data` can name: a file, a folder, a data set on the Hub, or nothing."""

import re
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path

from liger_dist.commands.train.data import csv_rows, json_rows
from liger_dist.commands.train.data.lines import COMPRESSED, lines
from liger_dist.commands.train.data.rows import Layout, Passage, Row, plain
from liger_dist.report import say

_PASSAGE = 1 << 15  # characters; a tokenizer needs some hundred bytes for each
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(?:/(?P<subset>[\w.-]+))?(?::(?P<split>\w+))?")


def read(source: str | None, layout: Layout) -> Iterator[Row | Passage]:
    if source is None:
        from pydoc_data.topics import topics

        yield from (Row(f"pydoc_data.topics[{name!r}]", {"text": topics[name]}) for name in sorted(topics))
        return
    path = Path(source).expanduser()
    if not source:
        raise ValueError("the name of the data is empty; name a file, a folder or a data set")
    if path.is_dir():
        for file in _files(path):
            yield from _READERS[_suffix(file)](file, layout)
    elif path.exists():
        if _suffix(path) not in _READERS:
            raise ValueError(f"{path}: cannot tell the format; the name must end in one of {', '.join(_READERS)}")
        yield from _READERS[_suffix(path)](path, layout)
    elif (match := _HUB_NAME.fullmatch(source)) and _suffix(path) not in _READERS:
        yield from _hub(source, **match.groupdict())
    else:
        raise ValueError(f"{source}: no such file or folder (a data set on the Hub is OWNER/NAME[/SUBSET][:SPLIT])")


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def _files(folder: Path) -> list[Path]:
    files, others = [], []
    for path in sorted(folder.rglob("*")):
        if path.is_dir() or any(part.startswith((".", "__MACOSX", "~$")) for part in path.relative_to(folder).parts):
            continue
        if _suffix(path) in _READERS and path.name.lower().partition(".")[0] not in ("readme", "license"):
            files.append(path)
        else:
            others.append(path.name)
    if not files:
        raise ValueError(f"{folder}: no file in this folder ends in one of {', '.join(_READERS)}")
    if others:
        say(f"{folder}: passed over {len(others)} that are not data: {', '.join(others[:5])}")
    return files


def _text(path: Path, layout: Layout) -> Iterator[Passage]:
    """One document, without the blank lines at its ends. Those inside it are part of the text."""
    held: list[str] = []
    size, written, start, first = 0, 0, 1, True  # `written` counts the held lines up to the last that is not blank
    for number, line in enumerate(lines(path, layout.encoding), start=1):
        blank = line.isspace()
        if blank and (not held or (size >= 2 * _PASSAGE and len(held) - written >= _PASSAGE)):
            continue
        if not blank and size >= _PASSAGE:
            yield Passage(f"{path}, line {start}", "".join(held), first, False)
            held, size, start, first = [], 0, number, False
        held.append(line)
        size += len(line)
        written = written if blank else len(held)
    if held:
        yield Passage(f"{path}, line {start}", "".join(held[:written]).removesuffix("\n"), first, True)


def _parquet(path: Path, layout: Layout) -> Iterator[Row]:
    _require("pyarrow", f"{path}: reading Parquet")
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            if not layout.forms(names):
                raise ValueError(f"{path}: {layout.missing(names)}")
            batches = file.iter_batches(256, columns=[name for name in names if plain(name) in layout.names.values()])
            yield from _numbered(path, (fields for batch in batches for fields in batch.to_pylist()))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ValueError(f"{path}: cannot be read as Parquet: {error}") from error


def _hub(source: str, name: str, subset: str | None, split: str | None) -> Iterator[Row]:
    _require("datasets", f"{source} is no file or folder, and reading from the Hub")
    import datasets

    try:
        yield from _numbered(source, datasets.load_dataset(name, subset, split=split or "train", streaming=True))
    except Exception as error:  # the library's, its HTTP client's and each file format's own kinds
        raise ValueError(f"{source} is no file or folder, and cannot be read from the Hub: {error}") from error


def _numbered(source: object, rows: Iterable[dict[str, object]]) -> Iterator[Row]:
    return (Row(f"{source}, row {number}", fields) for number, fields in enumerate(rows, start=1))


def _require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise ValueError(f"{purpose} needs {package}: pip install 'liger-dist[data]'")


_READERS: dict[str, Callable[[Path, Layout], Iterator[Row | Passage]]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), _text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_rows.read),
    **dict.fromkeys((".csv", ".tsv"), csv_rows.read),
    ".parquet": _parquet,
}
