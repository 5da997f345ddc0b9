"""Liger's module paths, and `import liger_kernel` after `install`."""

import subprocess
import sys
from inspect import signature
from pathlib import Path

import pytest

from liger_dist import compat
from liger_dist.compat import transformers as liger
from tests.engines.support import ROOT, environment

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
assert LigerCrossEntropyLoss is compat.transformers.LigerCrossEntropyLoss is compat.LigerCrossEntropyLoss
"""
ALONE = """
import importlib.metadata, importlib.util, sys
assert not {"triton", "transformers"} & set(sys.modules)
assert importlib.util.find_spec("liger_kernel.nothing") is None and not hasattr(liger_kernel.ops, "nothing")
assert importlib.metadata.version("liger-kernel") == liger_kernel.__version__
assert "liger_kernel" not in [it.name for it in importlib.metadata.distributions()]
from transformers.utils import is_liger_kernel_available
assert is_liger_kernel_available()
"""
# Each runs without Liger, and so must under the stand-in. It sets `found` to whether it got what it asked for.
AS_VERL = """
try:
    {}
    found = True
except ModuleNotFoundError as error:
    if error.name != "liger_kernel":
        raise
    found = False
"""
PROBES = (
    'import importlib.util\nfound = importlib.util.find_spec("liger_kernel") is not None',
    'import importlib.metadata as m\ntry:\n found = bool(m.version("liger-kernel"))\n'
    "except ImportError:\n found = False",
    "try:\n import liger_kernel\n found = True\nexcept ImportError:\n found = False",
)
IMPORTS = {
    "from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction": True,
    "from liger_kernel.transformers import LigerRMSNorm, functional, apply_liger_kernel_to_llama": True,
    "from liger_kernel.ops import LigerSomethingNew": False,
    "from liger_kernel.transformers.rms_norm import LigerRMSNorm, helper": False,
    "from liger_kernel.ops.grpo_loss import fused_selective_log_softmax": True,
    "from liger_kernel.transformers.model import loss_utils": True,
    "from liger_kernel.transformers.model import llama": False,
    "from liger_kernel.ops.utils import calculate_settings, is_hip": False,
    "from liger_kernel.ops.fused_linear_cross_entropy import fused_linear_cross_entropy_forward": True,
    "from liger_kernel.chunked_loss.fused_linear_distillation import LigerFusedLinearDistillationBase": True,
    "from liger_kernel.ops.backends.registry import IMPL_REGISTRY": True,
    "from liger_kernel.ops.backends.registry import register_impl": False,
    "from liger_kernel import set_impl": False,
    "import liger_kernel.utils": True,
    "import liger_kernel.megatron": False,
}
EACH = """
import sys
from liger_dist import compat
compat.install_with(None)  # as `liger-dist run` does
for script, right in {}:
    for name in [it for it in sys.modules if it.startswith("liger_kernel")]:
        del sys.modules[name]
    exec(script, scope := {{"__name__": "script"}})
    assert scope["found"] == right, script
"""
THEIR_INTERNALS = """
from liger_kernel.chunked_loss.fused_linear_distillation import LigerFusedLinearDistillationBase as base
from liger_kernel.ops.fused_linear_cross_entropy import fused_linear_cross_entropy_forward as forward
from liger_kernel.ops.utils import calculate_settings
assert all(it.__module__.startswith("liger_kernel.") for it in (base, forward, calculate_settings))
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


@pytest.fixture(scope="module")
def run_without_liger(tmp_path_factory):
    """In a process that has links to all the installed packages but Liger."""
    links = tmp_path_factory.mktemp("packages")
    for folder in (Path(it) for it in sys.path if any(Path(it).glob("*.dist-info"))):
        for entry in folder.iterdir():
            if not entry.name.startswith("liger_kernel") and not (links / entry.name).exists():
                (links / entry.name).symlink_to(entry)
    paths = ":".join(map(str, (ROOT, ROOT / "kernels", ROOT / "tests/startup", links)))
    variables = environment() | {"PYTHONPATH": paths}
    return lambda script: subprocess.run([sys.executable, "-S", "-c", script], check=True, cwd=links, env=variables)


def test_install_serves_imports_of_liger(run_without_liger):
    run_without_liger(SERVED + ALONE)


def test_code_that_runs_without_liger_runs_under_the_stand_in(run_without_liger):
    forms = AS_VERL, *(probe + "\ndef use():\n {}\nif found:\n use()" for probe in PROBES)
    run_without_liger(EACH.format([(form.format(line), served) for form in forms for line, served in IMPORTS.items()]))


def test_install_serves_imports_beside_liger_itself(tmp_path):
    run(SERVED + THEIR_INTERNALS, tmp_path)


def test_what_we_lack_is_still_an_installed_ligers(tmp_path):
    package = tmp_path / "liger_kernel" / "transformers"
    package.mkdir(parents=True)
    for path in (package.parent / "__init__.py", package / "__init__.py", package / "extra.py"):
        path.write_text("NAME = 'theirs'")
    (package / "rms_norm.py").write_text("LigerRMSNorm = _helper = 'theirs'")
    (package / "dyt.py").write_text("_setting = 'theirs'\ndef _read(): return _setting")
    run("import liger_kernel.transformers.rms_norm" + SERVED + BESIDE, tmp_path)


def test_a_name_in_the_package_itself_is_the_object_under_ligers_path():
    patches = (f"apply_liger_kernel_to_{kind}" for kind in ("llama", "gemma3", "llava", "gpt2"))
    for name in {*compat.__all__, *patches} - {"install"}:
        home = compat.chunked_loss if name in compat.chunked_loss.__all__ else liger
        assert getattr(compat, name) is getattr(home, name), name


def test_each_type_has_its_own_order_of_flags():
    assert list(signature(liger.apply_liger_kernel_to_gemma3).parameters)[3:6] == ["layer_norm", "rms_norm", "geglu"]
    assert liger.monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN["llama"] is liger.apply_liger_kernel_to_llama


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
