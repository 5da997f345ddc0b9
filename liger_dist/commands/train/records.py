"""`run.json` and `checkpoint.json`, in each format that has been released.

1: "step", "ranks" and "identity". The identity knows a model by its name.
2: also "origin" and, in a checkpoint, "checksums". The identity knows a model by its files.
3: the same keys. New adapters reach experts, a head of its own stays apart under ZeRO-3, and a router's balancing loss
   is that of the whole step. An adapter that waits to be merged has a record too.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from liger_dist.commands.train.files import partial, publish, sync
from liger_dist.commands.train.job import Job

FORMAT = 3
_KEYS = {1: ("step", "ranks", "identity"), 2: ("step", "ranks", "identity", "origin")}
_KEYS[3] = _KEYS[2]

Record = dict[str, Any]


class Damaged(ValueError):
    """A file is not as it was written."""


def write_record(path: Path, job: Job, step: int | None, **more: Any) -> None:
    """`step` is that of the weights beside the record: the checkpoint's, or the final model's once there is one."""
    record = {"format": FORMAT, "step": step, "ranks": job.recipe.ranks, "identity": job.identity}
    partial(path).write_text(json.dumps(record | {"origin": asdict(job.origin)} | more, indent=2) + "\n")
    sync(partial(path))
    publish(path)


def read_record(path: Path) -> Record:
    try:
        record = json.loads(path.read_text())
        if absent := [key for key in _KEYS.get(record["format"], ()) if key not in record]:
            raise KeyError(absent[0])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is missing or damaged ({error!r}); restore it, or move its folder away") from error
    if record["format"] not in _KEYS:
        raise ValueError(
            f"{path} has format {record['format']}, and this liger-dist reads up to {FORMAT}; use the one that wrote it"
        )
    return record
