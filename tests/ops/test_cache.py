"""Many ranks, one Triton cache."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from triton import knobs

from liger_dist_kernels import cache
from tests.engines.support import environment

# Each process waits until all have imported, so that they meet the cold cache in the same moment.
TOGETHER = """
import sys
print("ready", flush=True)
sys.stdin.readline()
"""
OFFLINE = f"""
import hashlib, triton
from triton.backends.compiler import GPUTarget
from liger_dist_kernels.rescale import _scale
{TOGETHER}
signature = dict(values="*bf16", factor="*fp32", size="i32", BLOCK="constexpr")
digest = hashlib.sha256()
for block in (128, 256):
    source = triton.compiler.ASTSource(_scale, signature, dict(BLOCK=block))
    cubin = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
    assert cubin.startswith(b"\\x7fELF")
    digest.update(cubin)
print(digest.hexdigest())
"""
LAUNCHES = f"""
import torch, torch.nn.functional as F
from liger_dist import ops
torch.manual_seed(0)
x, weight = torch.randn(64, 128, device="cuda", requires_grad=True), torch.randn(500, 128, device="cuda") / 8
target = torch.randint(500, (64,), device="cuda")
{TOGETHER}
ours = ops.linear_cross_entropy(ops.rms_norm(x, None, 1e-6), weight, target)
stock = F.cross_entropy(F.rms_norm(x, (128,), eps=1e-6) @ weight.T, target)
torch.testing.assert_close((ours, *torch.autograd.grad(ours, x)), (stock, *torch.autograd.grad(stock, x)))
print("same")
"""


def together(script, ranks, **more):
    """What each process printed, on both streams."""
    env = {name: value for name, value in environment().items() if not name.startswith("TRITON_")} | more
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [
        subprocess.Popen([sys.executable, "-c", script], env=env | {"LOCAL_RANK": str(rank)}, text=True, **pipes)
        for rank in range(ranks)
    ]
    for process in processes:
        assert process.stdout.readline() == "ready\n", process.communicate()[1]
    for process in processes:
        print(file=process.stdin, flush=True)
    printed = [process.communicate(timeout=600) for process in processes]
    assert [process.returncode for process in processes] == [0] * ranks, printed
    return zip(*printed, strict=True)


def unwritable(folder):
    """Nobody can make a folder inside a file, not even root."""
    (folder / "file").touch()
    return folder / "file/home"


SCRIPTS = [pytest.param(OFFLINE, id="offline"), pytest.param(LAUNCHES, id="launches", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("script", SCRIPTS)
def test_ranks_fill_a_cold_cache_together(script, tmp_path):
    results, said = together(script, 3, TRITON_CACHE_DIR=str(tmp_path / "cache"))
    assert len(set(results)) == 1 and "liger-dist" not in "".join(said)
    assert len(list(tmp_path.glob("cache/*/*.cubin"))) >= 2 and not list(tmp_path.glob("cache/*/tmp.*"))


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_unwritable_home_falls_back_and_says_so_once(script, tmp_path):
    results, said = together(script, 2, HOME=str(unwritable(tmp_path)), TMPDIR=str(tmp_path))
    assert len(set(results)) == 1 and "".join(said).count("Set TRITON_CACHE_DIR") == 1
    assert len(list(tmp_path.glob(f"liger-dist-triton-{os.getuid()}/*/*.cubin"))) >= 2


@pytest.fixture
def chosen_folder(monkeypatch, tmp_path):
    def chosen_folder(folder, temporary=tmp_path):
        monkeypatch.setattr(tempfile, "tempdir", str(temporary))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
        cache.choose_folder()
        return Path(knobs.cache.dir)

    return chosen_folder


def test_hosts_keep_apart_on_a_network_file_system(chosen_folder, monkeypatch, tmp_path):
    kinds = [("/", "ext4"), (tmp_path / "home", "autofs"), (tmp_path / "home", "nfs4"), (tmp_path / "home/ssd", "xfs")]
    mounts = [SimpleNamespace(mountpoint=str(place), fstype=kind) for place, kind in kinds]
    monkeypatch.setattr(cache.psutil, "disk_partitions", lambda all: mounts)
    own = tmp_path / "home/cache" / socket.gethostname()
    assert chosen_folder(tmp_path / "home/cache") == chosen_folder(own) == own
    for local in (tmp_path / "home/ssd/cache", tmp_path / "homely"):
        assert chosen_folder(local) == local


@pytest.mark.parametrize("kind", ["open", "link", "file"])
def test_a_fallback_that_others_could_write_to_is_not_used(kind, chosen_folder, tmp_path):
    usual = tmp_path / f"liger-dist-triton-{os.getuid()}"
    {"open": usual.mkdir, "link": lambda: usual.symlink_to(tmp_path), "file": usual.touch}[kind]()
    if kind == "open":
        usual.chmod(0o777)
    folder = chosen_folder(unwritable(tmp_path))
    assert folder != usual and folder.is_dir() and folder.stat().st_mode & 0o077 == 0


def test_nowhere_to_write_names_the_remedy(chosen_folder, tmp_path):
    with pytest.raises(OSError, match=r"file/home cannot be used.*set TRITON_CACHE_DIR"):
        chosen_folder(unwritable(tmp_path), temporary=unwritable(tmp_path))
