"""Checkpoints and the final model. Every rank calls these."""

import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from liger_dist.commands.train.engines import Engine
from liger_dist.commands.train.export import Export
from liger_dist.commands.train.files import checksums, discard, partial, publish, sync
from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.gathering import adapter_entries, entries, gathered
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.outcome import TrainingError, unwritable
from liger_dist.commands.train.peers import Peers
from liger_dist.commands.train.records import write_record


def checkpoint(job: Job, folder: Folder, engine: Engine, peers: Peers, step: int) -> None:
    path = folder.checkpoint(step)
    with _writing(partial(path)):
        partial(path).mkdir(parents=True, exist_ok=True)
        engine.save(partial(path))
        peers.barrier()
        if peers.local_rank == 0:  # each node has its own cache of what its ranks wrote
            sync(partial(path))
        peers.barrier()
        # A node may not see the others' newest files in a listing yet, so each rank tells what it sees.
        seen = [str(file.relative_to(partial(path))) for file in partial(path).rglob("*") if file.is_file()]
        mine = sorted(set().union(*peers.gather(seen)))[peers.rank :: peers.ranks]
        sums = peers.gather(list(zip(mine, checksums(partial(path) / name for name in mine), strict=True)))
        if peers.rank == 0:
            listed = dict(sorted(pair for pairs in sums for pair in pairs))
            write_record(partial(path) / "checkpoint.json", job, step, checksums=listed)
            publish(path)
            folder.prune(job.options.keep_checkpoints)
    peers.barrier()


def final(job: Job, folder: Folder, engine: Engine, peers: Peers, export: Export | None) -> None:
    """An adapter is on the disk before its base model is even gathered, so that a failed merge loses nothing."""
    adapted = job.options.adapted

    def write_adapter(path: Path) -> None:
        assert export is not None
        export.write_adapter(weights, path)
        write_record(path / "checkpoint.json", job, job.steps)

    def write_model(path: Path) -> None:
        assert export is not None
        export.write_model(model, tensors, path)
        if adapted:
            shutil.copytree(folder.unmerged, path / "adapter", ignore=shutil.ignore_patterns("checkpoint.json"))

    if adapted and not job.unmerged:
        weights = gathered(adapter_entries(job, engine), engine, export)
        if export:
            _publish(folder.unmerged, write_adapter, only_copy=not job.options.save_every)
    weights = gathered(entries(engine), engine, export)
    if export:
        model, tensors = export.merged(weights)
        _publish(folder.final, write_model, only_copy=not (job.options.save_every or adapted))
        write_record(folder.record, job, job.steps)
        discard(folder.unmerged)
    peers.barrier()


def _publish(path: Path, write: Callable[[Path], None], only_copy: bool) -> None:
    """If nothing else holds what the run has learnt and the write fails, the temporary folder's disk is tried."""
    try:
        with _writing(partial(path)):
            discard(partial(path))
            write(partial(path))
            sync(partial(path))
            discard(path)  # that of a shorter run, which this one went on from
            publish(path)
    except TrainingError as error:
        if not only_copy:
            raise
        elsewhere = Path(tempfile.gettempdir(), f"liger-dist-{uuid.uuid4().hex}")
        try:
            write(elsewhere)
        except Exception:  # the first failure is the one to tell
            shutil.rmtree(elsewhere, ignore_errors=True)
            raise error from None
        cause = str(error).rpartition("; ")[0]
        raise TrainingError(f"{cause}; what the run has trained is in {elsewhere} instead, so move it") from error


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """torch's savers drop the system's reason for a failed write. Writing on in the ruined files brings it back."""
    try:
        yield
    except BaseException as error:  # torch's CheckpointException is no Exception
        for file in sorted(folder.rglob("*")):
            try:
                if file.is_file():
                    with open(file, "ab") as ruined:
                        ruined.write(bytes(1 << 16))
            except OSError as cause:
                raise TrainingError(unwritable(file, cause)) from error
        if isinstance(error, OSError) and error.errno and Path(error.filename or folder).is_relative_to(folder.parent):
            raise TrainingError(unwritable(Path(error.filename or folder), error)) from error
        raise
