"""Liger's module paths, and `import liger_kernel` after `install`."""

import subprocess
import sys
from importlib.machinery import PathFinder
from inspect import signature

import pytest

from liger_dist.compat import transformers as liger
from tests.engines.support import ROOT, environment

INSTALLED = PathFinder.find_spec("liger_kernel") is not None
SERVED = """
from liger_dist import compat
compat.install()
import liger_kernel.transformers.rms_norm
from liger_kernel.chunked_loss.dpo_loss import LigerFusedLinearDPOFunction
from liger_kernel.ops.experimental.mm_int8int2 import matmul
from liger_kernel.transformers import *
from liger_kernel.transformers.experimental.embedding import LigerEmbedding
from liger_kernel.transformers.functional import liger_softmax
from liger_dist.compat.transformers.jsd import LigerJSDFunction

assert liger_kernel.transformers.rms_norm.LigerRMSNorm is LigerRMSNorm is compat.LigerRMSNorm
assert LigerCrossEntropyLoss is compat.transformers.LigerCrossEntropyLoss is not compat.LigerCrossEntropyLoss
"""
ALONE = f"""
import importlib.util, sys
assert {INSTALLED} or not {{"triton", "transformers"}} & set(sys.modules)  # Liger's own package imports Triton
assert importlib.util.find_spec("liger_kernel.nothing") is None
from transformers.utils import is_liger_kernel_available
assert is_liger_kernel_available()
"""
BESIDE = """
from liger_kernel.transformers.rms_norm import _helper
from liger_kernel.transformers import extra
assert (_helper, extra.NAME, liger_kernel.NAME) == ("theirs",) * 3
import liger_kernel.transformers.dyt as dyt
for value in ("before its first use", "after"):
    dyt._setting = value
    assert dyt._read() == value
"""


def run(script, folder):
    subprocess.run([sys.executable, "-c", script], check=True, cwd=folder, env=environment())


def test_install_serves_imports_of_liger(tmp_path):
    run(SERVED + ALONE, tmp_path)


def test_what_we_lack_is_still_an_installed_ligers(tmp_path):
    package = tmp_path / "liger_kernel" / "transformers"
    package.mkdir(parents=True)
    for path in (package.parent / "__init__.py", package / "__init__.py", package / "extra.py"):
        path.write_text("NAME = 'theirs'")
    (package / "rms_norm.py").write_text("LigerRMSNorm = _helper = 'theirs'")
    (package / "dyt.py").write_text("_setting = 'theirs'\ndef _read(): return _setting")
    run("import liger_kernel.transformers.rms_norm" + SERVED + BESIDE, tmp_path)


def test_each_type_has_its_own_order_of_flags():
    assert list(signature(liger.apply_liger_kernel_to_gemma3).parameters)[3:6] == ["layer_norm", "rms_norm", "geglu"]
    assert liger.monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN["llama"] is liger.apply_liger_kernel_to_llama


@pytest.mark.skipif(not INSTALLED, reason="Liger is not installed")
def test_no_name_or_argument_of_an_installed_liger_is_missing():
    subprocess.run([sys.executable, "-m", "scripts.liger_names"], check=True, cwd=ROOT, env=environment())


def test_env_prints_the_versions():
    import torch
    from typer.testing import CliRunner

    from liger_dist.commands.cli import app

    lines = dict(line.split(": ", 1) for line in CliRunner().invoke(app, ["env"]).output.splitlines())
    assert torch.__version__.startswith(lines["torch"])
    assert (
        lines["GPU 0"].startswith(torch.cuda.get_device_name(0))
        if torch.cuda.is_available()
        else lines["GPU"] == "none"
    )


def test_the_rare_kernels_compile_for_hopper():
    """The interpreter accepts much that the compiler refuses."""
    command, variables = [sys.executable, "-m", "tests.compat.offline", "rare"], environment()
    variables.pop("TRITON_INTERPRET", None)
    output = subprocess.run(command, check=True, cwd=ROOT, env=variables, stdout=subprocess.PIPE, text=True).stdout
    compiled = [line.split() for line in output.splitlines() if line.startswith("liger_dist_kernels.rare.")]
    modules = {path.stem for path in (ROOT / "kernels/liger_dist_kernels/rare").glob("*.py")} - {"__init__", "plans"}
    assert {name.split(".")[2] for name, _ in compiled} == modules
    assert max(int(shared) for _, shared in compiled) <= 227 * 1024
