"""Text files as people save them: any Unicode encoding, any line end, compressed or not."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import chardet

MAX_ROW = 10_000_000  # characters
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
NOT_TEXT = re.compile("[\0\ud800-\udfff]")

_BLOCK = 1 << 16
# A legacy encoding is never guessed: the wrong one reads without an error.
_UNICODE = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")

# The decoder works ahead of the reader. Bad bytes become a marker, so that we meet them knowing the line.
codecs.register_error("liger_dist.mark", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


def too_long(where: str) -> ValueError:
    return ValueError(f"{where}: this row is longer than the limit of {MAX_ROW:,} characters; split it")


def blocks(path: Path, encoding: str | None, flag: bool = True) -> Iterator[str]:
    """The file's text in short blocks, with "\\n" for every line end. `flag` says whether --encoding applies to it."""
    line = 1
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as raw:
            start = raw.peek(4096)[: 4 if encoding else 4096]  # only a byte-order mark overrules the user
            found = chardet.detect(start, include_encodings=_UNICODE, no_match_encoding=None, empty_input_encoding=None)
            encoding = found["encoding"] or encoding or "utf-8"
            text = io.TextIOWrapper(raw, encoding, errors="liger_dist.mark")
            while block := text.read(_BLOCK):
                if bad := NOT_TEXT.search(block):
                    line += block.count("\n", 0, bad.start())
                    raise ValueError(f"{path}, line {line}: {_complaint(bad[0], encoding, flag)}")
                line += block.count("\n")
                yield block
    except (EOFError, OSError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path}, line {line}: cannot read on: {error}") from error


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's lines, each with its end. An overlong one is refused before all of it has been read."""
    number, rest = 1, ""
    for block in blocks(path, encoding):
        first, *others = block.split("\n")
        rest += first
        if len(rest) > MAX_ROW:
            raise too_long(f"{path}, line {number}")
        for other in others:
            yield rest.lstrip("\ufeff") + "\n"  # joining files leaves their byte-order marks in the middle
            number, rest = number + 1, other
    if rest := rest.removesuffix("\x1a"):  # the end mark that Windows' `copy a+b` appends
        yield rest.lstrip("\ufeff") + "\n"


def _complaint(character: str, encoding: str, flag: bool) -> str:
    if character == "\0":
        other = "give --encoding utf-16-le" if flag else "save it as UTF-8"
        return f"there is a NUL character; remove it, or if the file is UTF-16 {other}"
    other = ", or name its encoding, such as --encoding cp1252" if flag else ""
    return f"this is not {encoding.upper().removesuffix('-SIG')} text; save the file as UTF-8{other}"
