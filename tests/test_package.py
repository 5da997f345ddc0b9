"""The package as users get it."""

import shutil
import subprocess
import sys

import pytest

from tests.engines.support import ROOT, environment

USE = """
import os, sys, torch, liger_dist
assert not {"triton", "deepspeed", "datasets", "transformers"} & set(sys.modules)
os.environ["TRITON_INTERPRET"] = "1"
x = torch.randn(2, 8)
torch.testing.assert_close(liger_dist.ops.swiglu(x, x), torch.nn.functional.silu(x) * x)
for name in ("liger_dist", "liger_dist_kernels"):
    assert sys.modules[name].__file__.startswith(sys.argv[1]), sys.modules[name].__file__
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_outside_the_checkout_and_imports_little(source, tmp_path):
    pytest.importorskip("hatchling")
    if source == "git" and not ((ROOT / ".git").exists() and shutil.which("git")):
        pytest.skip("not a git checkout")
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip", "-q"]
    options = ["--no-deps", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *options, "-w", tmp_path, ROOT], check=True)
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([*pip, "install", *options, "--target", site, requirement], check=True)
    assert not (site / "kernels").exists()

    elsewhere = {"cwd": tmp_path, "env": environment(ours=[site]), "check": True}
    subprocess.run([sys.executable, "-c", USE, site], **elsewhere)
    assert b"train" in subprocess.run([site / "bin/liger-dist", "--help"], capture_output=True, **elsewhere).stdout
