"""Checkpoints and the final model. Every rank calls these."""

from typing import Any

from torch import Tensor

from liger_dist.commands.train import models
from liger_dist.commands.train.engines import Engine
from liger_dist.commands.train.folder import Folder, discard, partial, publish, sync, write_record
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.peers import Peers


def checkpoint(job: Job, folder: Folder, engine: Engine, peers: Peers, step: int) -> None:
    path = folder.checkpoint(step)
    partial(path).mkdir(parents=True, exist_ok=True)
    engine.save(partial(path))
    peers.barrier()
    if peers.local_rank == 0:  # each node has its own cache of what its ranks wrote
        sync(partial(path))
    peers.barrier()
    if peers.rank == 0:
        write_record(partial(path) / "checkpoint.json", job, step)
        publish(path)
        folder.prune(job.options.keep_checkpoints)
    peers.barrier()


def final(job: Job, folder: Folder, engine: Engine, peers: Peers) -> None:
    # One tensor at a time, so that no device ever holds the whole model.
    weights: dict[str, Any] = {}
    seen: dict[int, Tensor | None] = {}  # tied weights stay tied
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            with engine.gathered(tensor) as whole:
                seen[id(tensor)] = whole.detach().to("cpu", copy=True) if peers.rank == 0 else None
        weights[name] = seen[id(tensor)]
    if peers.rank == 0:
        models.export(job, engine.module, weights, partial(folder.final))
        sync(partial(folder.final))
        discard(folder.final)  # that of a shorter run, which this one went on from
        publish(folder.final)
        write_record(folder.record, job, job.steps)
    peers.barrier()
