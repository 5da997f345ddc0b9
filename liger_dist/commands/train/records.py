"""`run.json` and `checkpoint.json`. An adapter that waits to be merged has a record too."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from liger_dist.commands.train.files import checksums, partial, publish, sync
from liger_dist.commands.train.job import Job, Origin

FORMAT = 4


class Damaged(ValueError):
    """A file is not as it was written."""


@dataclass(frozen=True)
class Record:
    step: int | None  # of the weights beside it: the checkpoint's, or the final model's once there is one
    ranks: int
    identity: dict[str, object]
    origin: Origin
    checksums: dict[str, str] | None = None  # of a checkpoint's files

    @classmethod
    def of(cls, values: dict) -> "Record":
        origin = Origin(**values["origin"])
        if origin.format not in range(1, FORMAT + 1):
            raise ValueError(f"no run began in format {origin.format}")
        return cls(values["step"], values["ranks"], dict(values["identity"]), origin, values.get("checksums"))

    def identity_of(self, job: Job) -> dict[str, object]:
        """What to compare `identity` with."""
        return job.identity

    def verify(self, checkpoint: Path) -> None:
        """Raise `Damaged`, or `OSError`, unless the checkpoint's files are as they were written."""
        if self.checksums is None:
            raise Damaged(f"{checkpoint / 'checkpoint.json'} is damaged: it has no checksums")
        expected = {checkpoint / name: checksum for name, checksum in self.checksums.items()}
        for path, checksum in zip(expected, checksums(expected), strict=True):
            if checksum != expected[path]:
                raise Damaged(f"{path} is damaged: its checksum is not the one that it was written with")


def write_record(path: Path, job: Job, step: int | None, checksums: dict[str, str] | None = None) -> None:
    record = asdict(Record(step, job.recipe.ranks, job.identity, job.origin, checksums))
    partial(path).write_text(json.dumps({"format": FORMAT} | record, indent=2) + "\n")
    sync(partial(path))
    publish(path)


def read_record(path: Path) -> Record:
    try:
        values = json.loads(path.read_bytes())
        if values["format"] == FORMAT:
            return Record.of(values)
        if values["format"] < FORMAT:
            from liger_dist.commands.train import migration

            return migration.record_of(values, path)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is missing or damaged ({error!r}); restore it, or move its folder away") from error
    raise ValueError(
        f"{path} has format {values['format']}, and this liger-dist reads up to {FORMAT}; use the one that wrote it"
    )
