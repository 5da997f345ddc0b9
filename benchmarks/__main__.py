"""Run the benchmarks, print their tables, and keep the figures and the plot."""

import argparse
import inspect
import json
import sys
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.plot import draw
from benchmarks.timing import free, is_chosen

PARTS = (
    "loss",
    "layers",
    "attention",
    "post_training",
    "step",
    "uneven",
    "lora",
    "today",
    "small",
    "trainers",
    "prefixes",
    "rl",
    "ways",
    "unsloth",
    "optimizer",
    "fp8",
    "experts",
    "large_experts",
    "longest",
    "cold",
    "sharded",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="leave out the peers that are slow to start")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="in a part with several jobs, just those so named")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"), help="a folder for the results")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        sys.exit("the benchmarks need a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    options.output.mkdir(parents=True, exist_ok=True)
    kept = options.output / "results.json"
    results = json.loads(kept.read_text()) if options.parts and kept.exists() else {}  # the other parts stay
    for part in options.parts or PARTS:
        run = import_module(f"benchmarks.{part}").run
        if options.only and "names" in inspect.signature(run).parameters:
            # A row starts with the name of its job.
            others = [it for it in results.get(part, ()) if not is_chosen(next(iter(it.values())), options.only)]
            results[part] = others + run(options.quick, options.only)
        else:
            results[part] = run(options.quick)
        kept.write_text(json.dumps(results, indent=1))
        free()
    draw(results, options.output / "speed-memory.png")


main()
