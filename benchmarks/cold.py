"""The 1B model's first step in a new process whose kernel caches are empty.

python -m benchmarks.cold [--quick]
"""

import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from typing import Any

from benchmarks.step import WORKS, steps_of
from benchmarks.timing import elapsed, show


def first_step(variant: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        environment = {**os.environ, "TRITON_CACHE_DIR": empty, "TORCHINDUCTOR_CACHE_DIR": empty}
        command = [sys.executable, "-m", "benchmarks.cold", "--time", variant]
        return float(subprocess.check_output(command, env=environment, text=True).split()[-1])


def run(quick: bool) -> list[dict[str, Any]]:
    variants = ["lean"] if quick else ["lean", *["Liger"] * bool(find_spec("liger_kernel")), "compile"]
    rows = [{"variant": variant, "seconds": first_step(variant)} for variant in variants]
    show(f"{WORKS[0]}: the first step, with cold caches", rows)
    return rows


if __name__ == "__main__":
    if "--time" in sys.argv:
        print(elapsed(steps_of(WORKS[0], sys.argv[-1:])[0][sys.argv[-1]]) / 1000)
    else:
        run("--quick" in sys.argv)
