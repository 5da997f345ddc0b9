"""Safe writes and checksums. A file or folder is written as `.partial`, synced, and only then renamed."""

import errno
import hashlib
import os
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def checksums(paths: Iterable[Path]) -> list[str]:
    """The SHA-256 of each file."""

    def checksum(path: Path) -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(checksum, paths))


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
