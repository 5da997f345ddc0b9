"""What `--data` can name: a file, a folder, a data set on the Hub, or nothing."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from liger_dist.commands.train.data import csv_rows, json_rows
from liger_dist.commands.train.data.lines import COMPRESSED, lines
from liger_dist.commands.train.data.rows import Layout, Notice, Passage, Row
from liger_dist.commands.train.files import checksums

_PASSAGE = 1 << 15  # characters; a tokenizer needs some hundred bytes for each
_HELD_OUT = re.compile(r"(?<![a-z])(?:test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(?:/(?P<subset>[\w.-]+))?(?::(?P<split>\w+))?")


@dataclass(frozen=True)
class Source:
    """`name` is as the user gave it. If it is a folder, what lies in `others` is no part of it."""

    name: str | None
    others: tuple[Path, ...] = ()

    def files(self) -> tuple[list[Path], list[Notice]]:
        """Those to read, which are none unless it is on this machine, and what became of a folder's others."""
        if self.name is None:
            return [], []
        path = Path(self.name).expanduser()
        if not self.name:
            raise ValueError("the name of the data is empty; name a file, a folder or a data set")
        if path.is_dir():
            return _in_folder(path, self.others)
        if path.exists() and _suffix(path) not in _READERS:
            raise ValueError(f"{path}: cannot tell the format; the name must end in one of {', '.join(_READERS)}")
        if not path.exists() and (_suffix(path) in _READERS or not _HUB_NAME.fullmatch(self.name)):
            hub = "a data set on the Hub is OWNER/NAME[/SUBSET][:SPLIT]"
            raise ValueError(f"{self.name}: no such file or folder ({hub})")
        return [path] * path.exists(), []

    def read(self, layout: Layout) -> Iterator[Row | Passage | Notice]:
        files, notices = self.files()
        yield from notices
        for file in files:
            yield from _READERS[_suffix(file)](file, layout)
        if self.name is None:
            from pydoc_data.topics import topics

            yield from (Row(f"pydoc_data.topics[{name!r}]", {"text": topics[name]}) for name in sorted(topics))
        elif not files and (match := _HUB_NAME.fullmatch(self.name)):
            yield from _hub(self.name, layout, **match.groupdict())

    def version(self) -> object:
        """Something that changes whenever the rows may have, or None if there is no telling."""
        files, notices = self.files()
        if self.name is None:
            return sys.version
        if files:
            return list(map(str, files)), checksums(files), notices
        from huggingface_hub import dataset_info

        try:
            return self.name, dataset_info("/".join(self.name.partition(":")[0].split("/")[:2])).sha
        except Exception:  # the Hub's and its HTTP client's kinds; reading the rows will say what is wrong
            return None


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def _in_folder(folder: Path, others: tuple[Path, ...]) -> tuple[list[Path], list[Notice]]:
    files, notices = [], []
    inner = [other for other in others if not folder.resolve().is_relative_to(other)]
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        if path.is_dir() or any(part.startswith((".", "__MACOSX", "~$")) for part in parts):
            continue
        if other := next(filter(path.resolve().is_relative_to, inner), None):
            # Named by what holds it: a run's own folder gains files as it goes.
            notice = Notice(str(other), "left out of the folder, being named by another flag")
            notices += [notice] * (notice not in notices)
        elif _suffix(path) not in _READERS or path.name.lower().partition(".")[0] in ("readme", "license"):
            notices.append(Notice(str(path), "files passed over as not data"))
        else:
            files.append(path)
    if not files:
        raise ValueError(f"{folder}: no file in this folder ends in one of {', '.join(_READERS)}")
    held_out = [path for path in files if _HELD_OUT.search(str(path.relative_to(folder)))]
    if len(held_out) < len(files):
        notices += [Notice(str(path), "files read with the rest, though named as held out") for path in held_out]
    return files, notices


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
            maps = None if layout.format1 else "strict"
            batches = (batch.to_pylist(maps_as_pydicts=maps) for batch in file.iter_batches(256))
            yield from _numbered(path, layout, chain.from_iterable(batches))
    except (pyarrow.ArrowException, OSError, UnicodeError, KeyError) as error:
        raise ValueError(f"{path}: cannot be read as Parquet: {error}") from error


def _hub(source: str, layout: Layout, name: str, subset: str | None, split: str | None) -> Iterator[Row]:
    _require("datasets", f"{source} is no file or folder, and reading from the Hub")
    import datasets

    try:
        rows = datasets.load_dataset(name, subset, split=split or "train", streaming=True)
        yield from _numbered(source, layout, rows)
    except Exception as error:  # the library's, its HTTP client's and each file format's own kinds
        raise ValueError(f"{source} is no file or folder, and cannot be read from the Hub: {error}") from error


def _numbered(source: object, layout: Layout, rows: Iterable[dict[str, Any]]) -> Iterator[Row]:
    for number, fields in enumerate(rows, start=1):
        cleaned = fields if layout.format1 else {name: _without_nulls(value) for name, value in fields.items()}
        yield Row(f"{source}, row {number}", cleaned)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object all the keys that any object of its column has, with null for those that it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(it) for key, it in value.items() if it is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise ValueError(f"{purpose} needs {package}: pip install 'liger-dist[data]'")


_READERS: dict[str, Callable[[Path, Layout], Iterator[Row | Passage | Notice]]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), _text),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_rows.read),
    **dict.fromkeys((".csv", ".tsv"), csv_rows.read),
    ".parquet": _parquet,
}
