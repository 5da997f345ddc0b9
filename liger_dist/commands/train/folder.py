"""The output folder. A part that has its final name is complete, since it was written through `files.py`."""

import errno
import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from liger_dist.commands.train.files import discard
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.options import Options, flag
from liger_dist.commands.train.records import write_record


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().resolve()
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.plot = self.path / "loss.png"
        self.tensorboard = self.path / "tensorboard"
        self.final = self.path / "final"
        self.unmerged = self.path / "unmerged-adapter"  # from the last step until the final model is whole
        self.checkpoints = self.path / "checkpoints"
        self.tokens = self.path / ".tokens"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def saved_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def has_progress(self) -> bool:
        return bool(self.saved_steps()) or self.final.exists() or self.unmerged.exists()

    def prune(self, keep: int) -> None:
        for step in self.saved_steps()[:-keep]:
            discard(self.checkpoint(step))

    def sweep(self) -> None:
        """Remove what a stopped run left half written."""
        parts = (path for part in self.parts() for path in self.path.glob(f"{part.name}*.partial"))
        for path in (*parts, *self.checkpoints.glob("step-*.partial")):
            shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One launcher at a time. The kernel drops the lock when its holder dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / ".lock", "w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.EACCES):  # any other: this file system has no locks
                    raise ValueError(f"another run is writing to {self.path}; stop it, or change --output") from None
            yield

    def check_free(self, options: Options) -> None:
        held = [path.name for path in self.parts() if path.exists()]
        if held and not (options.overwrite or (options.resume and self.record.exists())):
            resume = "--resume to go on with it, " if self.record.exists() else ""
            raise ValueError(
                f"{self.path} holds a run ({', '.join(held)}); give {resume}--overwrite to delete it, "
                "or another --output"
            )
        for name in ("model", "teacher", "data", "eval_data", "config", "chat_template"):
            self.check_not_overwritten(flag(name), getattr(options, name))

    def check_not_overwritten(self, what: str, source: str | None) -> None:
        if source and any(Path(source).expanduser().resolve().is_relative_to(part) for part in self.parts()):
            raise ValueError(f"{what} {source} would be overwritten; choose another --output")

    def begin(self, job: Job) -> None:
        """Take the folder over for a run that has made its first step. Until then, nothing of the last one is lost."""
        if job.options.overwrite:
            # The record goes last: whatever a kill leaves behind is still known as a run.
            for path in reversed(self.parts()):
                discard(path)
        for step in self.saved_steps():
            if step > job.start:  # it was passed over, and its step will be saved anew
                discard(aside := self.checkpoint(step).with_suffix(".damaged"))
                self.checkpoint(step).rename(aside)
        self.sweep()
        write_record(self.record, job, job.finished)

    def parts(self) -> tuple[Path, ...]:
        return self.record, self.metrics, self.plot, self.tensorboard, self.final, self.unmerged, self.checkpoints
