"""Give Triton a cache folder that all ranks can fill at once.

Triton writes each file aside and renames it into place, which is safe among the processes of one host. On a network
file system a rename by one host takes the file from under another that is reading it, or has loaded it as a library.
"""

import os
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from triton import knobs

_NETWORKED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "glusterfs", "fuse.")


def choose_folder() -> None:
    """Leave the folder as it is, unless it is shared between hosts or can't be used."""
    given = folder = Path(knobs.cache.dir)
    if _networked(given) and given.name != socket.gethostname():
        folder = given / socket.gethostname()
    if fault := _fault(folder):
        folder = _fallback(f"Triton's cache folder {folder} cannot be used ({fault})")
    if folder != given:
        del knobs.cache.dir  # a value that was set in Python would hide the variable
        os.environ["TRITON_CACHE_DIR"] = str(folder)


def _networked(folder: Path) -> bool:
    real = Path(os.path.realpath(folder))
    with suppress(OSError):
        mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
        # Of mounts in one place the last is on top: NFS on its automounter, say.
        mounts.sort(key=lambda mount: len(mount.mountpoint))
        return bool(mounts) and mounts[-1].fstype.startswith(_NETWORKED)
    return False


def _fault(folder: Path) -> str | None:
    """Found by writing: permission bits say nothing of read-only mounts, quotas or root."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"?")
        return "it is mounted noexec" if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0) else None
    except OSError as error:
        return error.strerror or str(error)


def _fallback(cause: str) -> Path:
    try:
        folder = Path(tempfile.gettempdir(), f"liger-dist-triton-{os.getuid()}")
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700)
        # Triton loads libraries from it, so nobody else may have made it, or be able to write to it.
        status = folder.lstat()
        if folder.is_symlink() or not folder.is_dir() or status.st_uid != os.getuid() or status.st_mode & 0o022:
            folder = Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
        fault = _fault(folder)
    except OSError as error:
        fault = error.strerror or str(error)
    if fault:
        raise OSError(f"{cause}, nor can the temporary folder ({fault}); set TRITON_CACHE_DIR to a writable folder")
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"liger-dist: {cause}; using {folder}. Set TRITON_CACHE_DIR to choose another.", file=sys.stderr)
    return folder
