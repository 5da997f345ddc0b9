"""The 1B model's first step in a new process: with empty kernel caches, and then with what that process left in them.

python -m benchmarks.cold
"""

import statistics
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from benchmarks.step import WORKS
from benchmarks.timing import elapsed, in_processes, show, waits_its_turn
from benchmarks.works import steps_of

TARGET = 1.2  # as a multiple of Liger's
RUNS = 3  # the very first also reads libraries from the disk


def run(quick: bool) -> list[dict[str, Any]]:
    variants = ["lean", *["Liger"] * bool(find_spec("liger_kernel") and not quick)]
    with tempfile.TemporaryDirectory() as cache:
        jobs = [
            (["benchmarks.cold", "--time", it], {"TRITON_CACHE_DIR": f"{cache}/{it}-{turn}"})
            for turn in (*range(RUNS), 0)
            for it in variants
        ]
        seconds = list(in_processes(jobs))
    rows: list[dict[str, Any]] = []
    for index, variant in enumerate(variants):
        *cold, warm = seconds[index :: len(variants)]
        each = ", ".join(f"{it:.2f}" for it in cold)
        rows.append({"variant": variant, "cold": statistics.median(cold), "the median of": each, "warm": warm})
    if len(rows) > 1:
        rows[0] |= {"÷ Liger": rows[0]["cold"] / rows[1]["cold"], "at most": TARGET}
    show(f"{WORKS[0]}: seconds for the first step", rows)
    return rows


if __name__ == "__main__":
    if "--time" in sys.argv:
        import_module("transformers.models.llama.modeling_llama")
        waits_its_turn()
        print(elapsed(steps_of(WORKS[0], sys.argv[-1:])[sys.argv[-1]]) / 1000)
    else:
        run("--quick" in sys.argv)
