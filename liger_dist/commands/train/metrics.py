"""Rank 0's record of the steps: metrics.jsonl, TensorBoard and the progress bar."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from liger_dist.commands.train.folder import Folder
from liger_dist.config import JsonObject

Line = JsonObject


def read_lines(path: Path) -> Iterator[tuple[Line, int]]:
    """Each whole line with the offset of its end. A kill can leave half a line last."""
    if not path.is_file():
        return
    with open(path, "rb") as file:
        while (text := file.readline()).endswith(b"\n"):
            try:
                line = json.loads(text)
            except ValueError:
                return
            yield line, file.tell()


class Log(ExitStack):
    """Does nothing without `track`, which only rank 0 has."""

    def __init__(
        self, folder: Folder, start: int, steps: int, track: Callable[[int, dict[str, float]], object] | None
    ) -> None:
        super().__init__()
        self._folder, self._start, self._steps, self._track = folder, start, steps, track

    def __enter__(self) -> Self:
        if self._track is None:
            return self
        from torch.utils.tensorboard import SummaryWriter

        # Steps after the checkpoint are about to be made again.
        kept = max((end for line, end in read_lines(self._folder.metrics) if line["step"] <= self._start), default=0)
        self._file = self.enter_context(open(self._folder.metrics, "a"))
        self._file.truncate(kept)
        self._board = self.enter_context(SummaryWriter(self._folder.tensorboard, purge_step=self._start + 1))
        console = Console(stderr=True)
        columns = (MofNCompleteColumn(), BarColumn(20), TextColumn("{task.description}"), TimeRemainingColumn())
        self._bar = Progress(*columns, console=console) if console.is_interactive else None
        if self._bar:
            self._task = self.enter_context(self._bar).add_task("", total=self._steps, completed=self._start)
        return self

    def write(self, line: Line) -> None:
        if self._track is None:
            return
        self._file.write(json.dumps(line) + "\n")
        self._file.flush()
        values = {name: value for name, value in line.items() if name != "step" and value is not None}
        for name, value in values.items():
            self._board.add_scalar(name, value, line["step"])
        self._track(line["step"], values)
        text = f"loss {line['loss']:.4f}  {line['tokens_per_second']:,.0f} tokens/s  "
        text += f"peak {line['peak_memory_bytes'] / 2**30:.2f} GiB"
        evaluation = "" if line.get("eval_loss") is None else f"  eval loss {line['eval_loss']:.4f}"
        if self._bar:
            self._bar.update(self._task, completed=line["step"], description=text)
        if evaluation or not self._bar:
            with suppress(OSError):  # a closed terminal is no reason to lose the run
                print(f"step {line['step']}/{self._steps}  {text}{evaluation}", flush=True)

    def sync(self) -> None:
        if self._track is not None:
            os.fsync(self._file.fileno())
            self._board.flush()
