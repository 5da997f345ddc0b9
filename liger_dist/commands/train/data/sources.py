"""What `--data` can name: a file, a folder, a data set on the Hub, or nothing."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from liger_dist.commands.train.data import json_rows
from liger_dist.commands.train.data.arrow_rows import ArrowReader
from liger_dist.commands.train.data.csv_rows import CsvReader
from liger_dist.commands.train.data.lines import COMPRESSED, lines
from liger_dist.commands.train.data.rows import Layout, Notice, Passage, Row
from liger_dist.commands.train.files import checksums

_TEXT, _JSON, _CSV = (".txt", ".text", ".md", ".rst"), (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_SUFFIXES = (*_TEXT, *_JSON, *_CSV, ".parquet")
_PASSAGE = 1 << 15  # characters; a tokenizer needs some hundred bytes for each
_HELD_OUT = re.compile(r"(?<![a-z])(?:test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(?:/(?P<subset>[\w.-]+))?(?::(?P<split>\w+))?")


@dataclass(frozen=True)
class Source:
    """`name` is as the user gave it. If it is a folder, what lies in `others` is no part of it."""

    name: str | None
    others: tuple[Path, ...] = ()

    csv: ClassVar[type[CsvReader]] = CsvReader
    arrow: ClassVar[type[ArrowReader]] = ArrowReader

    def files(self) -> tuple[list[Path], list[Notice]]:
        """The local files to read, and notices about the other files in a folder."""
        if self.name is None:
            return [], []
        path = Path(self.name).expanduser()
        if not self.name:
            raise ValueError("the name of the data is empty; name a file, a folder or a data set")
        if path.is_dir():
            return _in_folder(path, self.others)
        if path.exists() and _suffix(path) not in _SUFFIXES:
            raise ValueError(f"{path}: cannot tell the format; the name must end in one of {', '.join(_SUFFIXES)}")
        if not path.exists() and (_suffix(path) in _SUFFIXES or not _HUB_NAME.fullmatch(self.name)):
            hub = "a data set on the Hub is OWNER/NAME[/SUBSET][:SPLIT]"
            raise ValueError(f"{self.name}: no such file or folder ({hub})")
        return [path] * path.exists(), []

    def read(self, layout: Layout) -> Iterator[Row | Passage | Notice]:
        files, notices = self.files()
        yield from notices
        for file in files:
            yield from self._read_file(file, layout)
        if self.name is None:
            from pydoc_data.topics import topics

            yield from (Row(f"pydoc_data.topics[{name!r}]", {"text": topics[name]}) for name in sorted(topics))
        elif not files and (match := _HUB_NAME.fullmatch(self.name)):
            yield from self.arrow().hub(self.name, **match.groupdict())

    def _read_file(self, path: Path, layout: Layout) -> Iterator[Row | Passage | Notice]:
        if (suffix := _suffix(path)) in _TEXT:
            return _text(path, layout)
        if suffix in _JSON:
            return json_rows.read(path, layout)
        return self.csv(path, layout).rows() if suffix in _CSV else self.arrow().parquet(path, layout)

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
        elif _suffix(path) not in _SUFFIXES or path.name.lower().partition(".")[0] in ("readme", "license"):
            notices.append(Notice(str(path), "files passed over as not data"))
        else:
            files.append(path)
    if not files:
        raise ValueError(f"{folder}: no file in this folder ends in one of {', '.join(_SUFFIXES)}")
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
