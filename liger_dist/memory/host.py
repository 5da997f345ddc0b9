"""How much of the host's memory a rank may take."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

# The limit, the usage, and the prefix of the file cache's statistics.
_V1, _V2 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"), ("memory.max", "memory.current", "")


def local_ranks() -> int:
    """Return the number of ranks on this node, as torchrun or DeepSpeed's launcher gives it."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def host_memory_available(root: Path = Path("/")) -> int:
    """Return the machine's available bytes, or fewer if a control group of this process has a limit."""
    return min([psutil.virtual_memory().available, *_room_in_groups(root)])


def _room_in_groups(root: Path) -> Iterator[int]:
    lines = listing.read_text().splitlines() if (listing := root / "proc/self/cgroup").exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        (limit, usage, prefix), own = _V1 if controllers else _V2, Path(path.lstrip("/"))
        for group in (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents)):
            try:
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                cached = sum(int(statistics[f"{prefix}{kind}_file"]) for kind in ("active", "inactive"))
                yield int((group / limit).read_text()) - int((group / usage).read_text()) + cached
            except (OSError, ValueError, KeyError):  # a container does not show that group, or its limit is "max"
                continue
