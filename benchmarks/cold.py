"""The 1B model's first step in a new process: with empty kernel caches, and then with what that process left in them.

python -m benchmarks.cold [--quick] [part of a name ...]
"""

import statistics
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from benchmarks import lora, step
from benchmarks.timing import elapsed, hands_back, in_processes, is_chosen, show, waits_its_turn
from benchmarks.works import Work, steps_of

WORKS = {str(work): work for work in (step.WORKS[0], lora.WORKS[0])}
TARGET = 1.2  # as a multiple of Liger's
RUNS = 3  # the very first also reads libraries from the disk


def measure(work: Work, variants: list[str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as cache:
        jobs = [
            (["benchmarks.cold", "--time", str(work), it], {"TRITON_CACHE_DIR": f"{cache}/{it}-{turn}"})
            for turn in (*range(RUNS), 0)
            for it in variants
        ]
        seconds = list(in_processes(jobs))
    rows: list[dict[str, Any]] = []
    for index, variant in enumerate(variants):
        *cold, warm = seconds[index :: len(variants)]
        row = {"work": str(work), "variant": variant, "cold": statistics.median(cold)}
        rows.append(row | {"the median of": ", ".join(f"{it:.2f}" for it in cold), "warm": warm})
    if len(rows) > 1:
        rows[0] |= {"÷ Liger": rows[0]["cold"] / rows[1]["cold"], "at most": TARGET}
    return rows


def run(quick: bool, names: list[str] | None = None) -> list[dict[str, Any]]:
    variants = ["lean", *["Liger"] * bool(find_spec("liger_kernel") and not quick)]
    rows = [row for work in WORKS.values() if is_chosen(work, names) for row in measure(work, variants)]
    show("Seconds for the first step", rows)
    return rows


if __name__ == "__main__":
    if "--time" in sys.argv:
        import_module("transformers.models.llama.modeling_llama")
        waits_its_turn()
        (first,) = steps_of(WORKS[sys.argv[-2]], [f"{sys.argv[-1]} + from_pretrained"]).values()
        hands_back(elapsed(first) / 1000)
    else:
        run("--quick" in sys.argv, [word for word in sys.argv[1:] if word != "--quick"])
