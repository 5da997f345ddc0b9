"""Rows that come through Arrow: Parquet files, and data sets on the Hub."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from liger_dist.commands.train.data.rows import Layout, Row


class ArrowReader:
    maps: str | None = "strict"  # what pyarrow makes of a map: a dict, in which no key may occur twice

    def parquet(self, path: Path, layout: Layout) -> Iterator[Row]:
        _require("pyarrow", f"{path}: reading Parquet")
        import pyarrow
        from pyarrow import parquet

        try:
            with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                names = file.schema_arrow.names
                if not layout.forms(names):
                    raise ValueError(f"{path}: {layout.missing(names)}")
                batches = (batch.to_pylist(maps_as_pydicts=self.maps) for batch in file.iter_batches(256))
                yield from self._numbered(path, chain.from_iterable(batches))
        except (pyarrow.ArrowException, OSError, UnicodeError, KeyError) as error:
            raise ValueError(f"{path}: cannot be read as Parquet: {error}") from error

    def hub(self, source: str, name: str, subset: str | None, split: str | None) -> Iterator[Row]:
        _require("datasets", f"{source} is no file or folder, and reading from the Hub")
        import datasets

        try:
            yield from self._numbered(
                source, datasets.load_dataset(name, subset, split=split or "train", streaming=True)
            )
        except Exception as error:  # the library's, its HTTP client's and each file format's own kinds
            raise ValueError(f"{source} is no file or folder, and cannot be read from the Hub: {error}") from error

    def _numbered(self, source: object, rows: Iterable[dict[str, object]]) -> Iterator[Row]:
        for number, fields in enumerate(rows, start=1):
            yield Row(f"{source}, row {number}", {name: self._cleaned(value) for name, value in fields.items()})

    def _cleaned(self, value: object) -> object:
        """Arrow gives each object all the keys that any object of its column has, with null for those that it lacks."""
        if isinstance(value, dict):
            return {key: self._cleaned(it) for key, it in value.items() if it is not None}
        return list(map(self._cleaned, value)) if isinstance(value, list) else value


def _require(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise ValueError(f"{purpose} needs {package}: pip install 'liger-dist[data]'")
