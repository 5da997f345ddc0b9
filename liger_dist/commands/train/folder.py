"""The output folder. Whatever is named in it is whole: things are written as `.partial`, synced, and then renamed."""

import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from liger_dist.commands.train.job import Job
from liger_dist.commands.train.options import Options

FORMAT = 1


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().resolve()
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.plot = self.path / "loss.png"
        self.tensorboard = self.path / "tensorboard"
        self.final = self.path / "final"
        self.checkpoints = self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def saved_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def prune(self, keep: int) -> None:
        for step in self.saved_steps()[:-keep]:
            discard(self.checkpoint(step))

    def sweep(self) -> None:
        """Remove what a stopped run left half written."""
        parts = (path for part in self._parts() for path in self.path.glob(f"{part.name}*.partial"))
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
        held = [path.name for path in self._parts() if path.exists()]
        if held and not (options.overwrite or (options.resume and self.record.exists())):
            resume = "--resume to go on with it, " if self.record.exists() else ""
            raise ValueError(
                f"{self.path} holds a run ({', '.join(held)}); give {resume}--overwrite to delete it, "
                "or another --output"
            )
        for flag in ("model", "teacher", "data", "eval_data"):
            source = getattr(options, flag)
            if source and any(Path(source).expanduser().resolve().is_relative_to(part) for part in self._parts()):
                raise ValueError(f"--{flag.replace('_', '-')} {source} would be overwritten; choose another --output")

    def begin(self, job: Job) -> None:
        """Make the folder ready for the ranks, or say why the run in it cannot go on."""
        if job.options.overwrite:
            # The record goes last: whatever a kill leaves behind is still known as a run.
            for path in reversed(self._parts()):
                discard(path)
        finished = self._check_resumable(job) if self.record.exists() else None
        self.sweep()
        write_record(self.record, job, finished)

    def _check_resumable(self, job: Job) -> int | None:
        """Returns the step of the final model, if there is one."""
        saved, record = self.saved_steps(), read_record(self.record)
        finished = record["step"] if self.final.exists() else None
        if saved:
            record = read_record(self.checkpoint(saved[-1]) / "checkpoint.json")
        changed = [f"{flag} was {it}, not {job.identity.get(flag)}" for flag, it in record["identity"].items()
                   if job.identity.get(flag) != it]  # fmt: skip
        if changed and (saved or finished):
            raise ValueError(f"cannot resume {self.path} with other settings: {'; '.join(changed)}")
        if finished == job.steps:
            return finished
        if (reached := max([finished or 0, *saved])) > job.steps:
            raise ValueError(f"{self.path} has reached step {reached}, which is past --steps {job.steps}")
        if finished and not saved:
            raise ValueError(
                f"{self.path} finished without a checkpoint (see --save-every), so it cannot go on; "
                f"start a run with --model {self.final} and another --output"
            )
        if saved and job.recipe.engine != "fsdp2" and record["ranks"] != job.recipe.ranks:
            raise ValueError(
                f"{self.checkpoint(saved[-1])} was saved by {record['ranks']} ranks, and DeepSpeed cannot resume it "
                f"on {job.recipe.ranks}; use {record['ranks']} again (--engine fsdp2 runs resume on any number)"
            )
        return finished

    def _parts(self) -> tuple[Path, ...]:
        return self.record, self.metrics, self.plot, self.tensorboard, self.final, self.checkpoints


def write_record(path: Path, job: Job, step: int | None) -> None:
    """`step` is that of the weights beside the record: the checkpoint's, or the final model's once there is one."""
    record = {"format": FORMAT, "step": step, "ranks": job.recipe.ranks, "identity": job.identity}
    partial(path).write_text(json.dumps(record, indent=2) + "\n")
    sync(partial(path))
    publish(path)


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text())
        version = record["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is missing or damaged ({error!r}); restore it, or move its folder away") from error
    if version != FORMAT:
        raise ValueError(f"{path} has format {version}, and this liger-dist reads {FORMAT}; use the one that wrote it")
    return record


def partial(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def sync(path: Path) -> None:
    """Bring a file, or a folder and all in it, to the disk."""
    for each in (*path.rglob("*"), path):
        _fsync(each)


def publish(path: Path) -> None:
    """Give the synced `.partial` its name."""
    partial(path).replace(path)
    _fsync(path.parent)


def discard(path: Path) -> None:
    """Delete. A folder loses its name first, so that half of one is never taken for a whole."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    doomed = path.with_name(path.name + ".old.partial")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
