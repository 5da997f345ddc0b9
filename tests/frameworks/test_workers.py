"""Ray runs a worker's set-up hook first, and only then tells the worker which GPUs it has."""

import subprocess
import sys

from tests.engines.support import environment

SCRIPT = """
import sys, torch

def refuse(*_):
    raise SystemExit("CUDA was asked for its devices, and would keep that answer")

torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = refuse
import liger_dist
liger_dist.install()
assert not {"deepspeed", "transformers", "triton"} & set(sys.modules)
"""


def test_install_leaves_cuda_alone():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, env=environment())
