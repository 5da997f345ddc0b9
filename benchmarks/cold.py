"""The 1B model's first step in a new process: with empty kernel caches, and then with what that process left in them.

python -m benchmarks.cold [--quick]
"""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from typing import Any

from benchmarks.step import WORKS
from benchmarks.timing import elapsed, show
from benchmarks.works import steps_of


def first_steps(variant: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TRITON_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        command = [sys.executable, "-m", "benchmarks.cold", "--time", variant]
        return {
            state: float(subprocess.check_output(command, env=environment, text=True).split()[-1])
            for state in ("cold", "warm")
        }


def run(quick: bool) -> list[dict[str, Any]]:
    variants = ["lean"] if quick else ["lean", *["Liger"] * bool(find_spec("liger_kernel")), "compile"]
    rows = [{"variant": variant, **first_steps(variant)} for variant in variants]
    show(f"{WORKS[0]}: seconds for the first step", rows)
    return rows


if __name__ == "__main__":
    if "--time" in sys.argv:
        print(elapsed(steps_of(WORKS[0], sys.argv[-1:])[sys.argv[-1]]) / 1000)
    else:
        run("--quick" in sys.argv)
