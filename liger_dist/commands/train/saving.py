"""Checkpoints and the final model. Every rank calls these."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from liger_dist.commands.train.engines import Engine
from liger_dist.commands.train.export import export
from liger_dist.commands.train.files import checksums, discard, partial, publish, sync
from liger_dist.commands.train.folder import Folder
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


def final(job: Job, folder: Folder, engine: Engine, peers: Peers) -> None:
    # One tensor at a time, so that no device ever holds the whole model.
    weights: dict[str, Any] = {}
    seen: dict[int, Tensor | None] = {}  # tied weights stay tied
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        if job.options.qlora and not tensor.requires_grad:
            continue
        if id(tensor) not in seen:
            with engine.gathered(tensor) as whole:
                seen[id(tensor)] = whole.detach().to("cpu", copy=True) if peers.rank == 0 else None
        weights[name] = seen[id(tensor)]
    if peers.rank == 0:
        with _writing(partial(folder.final)):
            discard(partial(folder.final))
            export(job, engine.module.config, weights, partial(folder.final))
            sync(partial(folder.final))
            discard(folder.final)  # that of a shorter run, which this one went on from
            publish(folder.final)
            write_record(folder.record, job, job.steps)
    peers.barrier()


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
