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

MAX_ROW = 10_000_000  # characters
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
NOT_TEXT = re.compile("[\0\ud800-\udfff]")

_BLOCK = 1 << 16
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)

# The decoder works ahead of the reader. Bad bytes become a marker, so that we meet them knowing the line.
codecs.register_error("liger_dist.mark", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]


def too_long(where: str) -> ValueError:
    return ValueError(f"{where}: this row is longer than the limit of {MAX_ROW:,} characters; split it")


def blocks(path: Path, encoding: str | None) -> Iterator[str]:
    """The file's text in short blocks, with "\\n" for every line end."""
    line = 1
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as raw:
            encoding = _encoding(raw.peek(1024)[:1024], encoding)
            text = io.TextIOWrapper(raw, encoding, errors="liger_dist.mark")
            while block := text.read(_BLOCK):
                if bad := NOT_TEXT.search(block):
                    line += block.count("\n", 0, bad.start())
                    raise ValueError(f"{path}, line {line}: {_complaint(bad[0], encoding)}")
                line += block.count("\n")
                yield block
    except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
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


def _complaint(character: str, encoding: str) -> str:
    if character == "\0":
        return "there is a NUL character; remove it, or if the file is UTF-16 give --encoding utf-16-le"
    name = encoding.removesuffix("-sig").upper()
    return f"this is not {name} text; save the file as UTF-8, or name its encoding, such as --encoding cp1252"


def _encoding(start: bytes, named: str | None) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if named:
        return named
    # Without a mark, UTF-16 shows in the zero halves of its ASCII characters.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) // 16, 8 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
