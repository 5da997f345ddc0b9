"""Where a run goes on from: its newest checkpoint that is whole, if the job is still the same."""

import uuid
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import NamedTuple

from liger_dist.commands.engines import is_zero
from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.job import Job, Origin
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.records import FORMAT, Damaged, Record, read_record
from liger_dist.report import say


class EarlierRun(NamedTuple):
    """What must be known of the run in the folder before a job can be resolved."""

    origin: Origin
    engine: str | None = None


def earlier_run(options: Options) -> EarlierRun:
    folder = Folder(options.output)
    if not (options.resume and folder.record.exists() and folder.has_progress()):
        return EarlierRun(Origin(FORMAT, date.today().isoformat(), uuid.uuid4().hex))
    record = read_record(folder.record)
    return EarlierRun(record.origin, str(record.identity.get("--engine", "")) or None)


def resumed(job: Job, folder: Folder) -> Job:
    """The job with the step to go on from. Changes nothing in the folder."""
    if job.options.overwrite or not folder.record.exists():
        return job
    record, start = read_record(folder.record), 0
    finished = record.step if folder.final.exists() else None
    if finished != job.steps and folder.unmerged.exists() and (unmerged := _unmerged(job, folder)):
        return replace(unmerged, finished=finished)
    if finished != job.steps and folder.saved_steps():
        start, record = _newest_whole(folder)
    if start or finished:
        _check_same(job, folder, record)
    if finished == job.steps:
        return replace(job, finished=finished)
    if (reached := max(finished or 0, start)) > job.steps:
        raise ValueError(f"{folder.path} has reached step {reached}, which is past --steps {job.steps}")
    if finished and not start:
        raise ValueError(
            f"{folder.path} finished without a checkpoint (see --save-every), so it cannot go on; "
            f"start a run with --model {folder.final} and another --output"
        )
    if start and is_zero(job.recipe.engine) and record.ranks != job.recipe.ranks:
        raise ValueError(
            f"{folder.checkpoint(start)} was saved by {record.ranks} ranks, and DeepSpeed cannot resume it "
            f"on {job.recipe.ranks}; use {record.ranks} again (FSDP runs resume on any number)"
        )
    return replace(job, start=start, finished=finished)


def _check_same(job: Job, folder: Folder, record: Record) -> None:
    now = record.identity_of(job)
    if changed := [
        f"{name} was {it}, not {now.get(name)}" for name, it in record.identity.items() if now.get(name) != it
    ]:
        raise ValueError(f"cannot resume {folder.path} with other settings: {'; '.join(changed)}")


def _unmerged(job: Job, folder: Folder) -> Job | None:
    """The job that only merges the adapter which the last launch saved, unless this one asks for other steps."""
    record = read_record(folder.unmerged / "checkpoint.json")
    _check_same(job, folder, record)
    if record.step == job.steps:
        return replace(job, start=job.steps, unmerged=True)
    if not folder.saved_steps():
        raise ValueError(
            f"{folder.path} made its {record.step} steps without a checkpoint (see --save-every), so it cannot go "
            f"on; give --steps {record.step} to write its final model, or start a run with --model "
            f"{folder.unmerged} and another --output"
        )
    return None


def _newest_whole(folder: Folder) -> tuple[int, Record]:
    faults = []
    for step in reversed(folder.saved_steps()):
        try:
            record = _verified(folder.checkpoint(step))
        except Damaged as fault:
            faults.append(str(fault).partition("; ")[0])
        else:
            for cause in faults:
                say(f"liger-dist: {cause}; going on from step {step}")
            return step, record
    raise ValueError(f"no checkpoint is whole: {'; '.join(faults)}; restore one, or give --overwrite to start anew")


def _verified(checkpoint: Path) -> Record:
    record = read_record(checkpoint / "checkpoint.json")
    try:
        record.verify(checkpoint)
    except OSError as error:
        raise Damaged(f"{error.filename or checkpoint} cannot be read: {error.strerror}") from error
    return record
