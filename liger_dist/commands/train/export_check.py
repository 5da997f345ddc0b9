"""Refuse a run whose model could not be saved, before its first step. No weight is gathered or written for that."""

import shutil

import psutil

from liger_dist.commands.train.engines import Engine
from liger_dist.commands.train.export import Export
from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.gathering import adapter_entries, entries, meta_copies
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.outcome import Refusal, explain
from liger_dist.commands.train.peers import Peers


def checked_export(job: Job, folder: Folder, engine: Engine, peers: Peers) -> Export | None:
    """Every rank calls this, and rank 0 gets the export."""
    export = cause = None
    try:
        if peers.rank == 0:
            export = Export(job)
            adapter, weights = meta_copies(adapter_entries(job, engine), engine), meta_copies(entries(engine), engine)
            size = export.try_without_weights(adapter, weights)
            cause = _lack_of_room(job, folder, size)
    except Exception as error:  # whatever transformers or PEFT would have raised after the last step
        remedy = "train all weights, or other adapters" if job.options.adapted else "choose another --model"
        cause = explain(job, error) or f"the trained model could not be saved: {error}; {remedy}"
    if cause := peers.gather(cause)[0]:
        raise Refusal(cause)
    return export


def _lack_of_room(job: Job, folder: Folder, size: int) -> str | None:
    disk, takes = shutil.disk_usage(folder.path), f"the final model takes {size / 2**30:.2f} GiB"
    old = [it for part in folder.parts() for it in part.rglob("*") if it.is_file()] if job.options.overwrite else []
    if disk.total and size > disk.free + sum(it.stat().st_size for it in old):  # some file systems tell no size
        return f"{takes}, and {folder.path} has {disk.free / 2**30:.2f} GiB free; make room, or change --output"
    # An adapter is saved first, and can be merged on another machine.
    if size > psutil.virtual_memory().total + psutil.swap_memory().total and not job.options.adapted:
        return f"{takes}, and the node of rank 0 has less memory to hold it in; use a larger node, or --lora"
    return None
