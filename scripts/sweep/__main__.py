"""Hold `liger_dist.apply` against stock on a tiny version of each model of the installed transformers.

    python -m scripts.sweep --jobs 4     # all types: checks the counts, and writes docs/models.md
    python -m scripts.sweep llama phi3   # these causal LMs alone
    python -m scripts.sweep llava/image-text bert/classifier

Exits with 1 if a model differs from stock, or if the whole sweep fuses fewer types than `FLOORS`.
"""

import argparse
import multiprocessing
import resource
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, suppress
from functools import partial
from io import StringIO
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import liger_dist
from scripts.sweep.compare import Result, check
from scripts.sweep.page import page
from scripts.sweep.shrink import NAMES

FLOORS = {
    "loss": 189,
    "norm": 189,
    "mlp": 135,
    "experts": 60,
    "rope": 134,
    "right": 157,
    "left": 154,
    "packed": 160,
}  # with the newest transformers
APPLY_SECONDS = 2.0
WORKER_SECONDS = 300
WORKER_BYTES = 6 << 30
DOCS = Path(__file__).resolve().parents[2] / "docs" / "models.md"


def _work(task: Callable[[], Any], pipe: Connection) -> None:
    limit = psutil.Process().memory_info().vms + WORKER_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with redirect_stderr(StringIO()):  # the notes
        pipe.send(task())


def sweep(model_types: list[str], jobs: int) -> Iterator[Result]:
    """Each type in a process of its own. One that dies or hangs counts as different: nothing says that it isn't."""
    context = multiprocessing.get_context("fork")
    waiting = model_types[::-1]
    running: dict[Any, tuple[str, Any, float]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(partial(check, waiting[-1]), writer), daemon=True)
            process.start()
            writer.close()
            running[reader] = waiting.pop(), process, time.monotonic() + WORKER_SECONDS
        ready = wait(list(running), timeout=1)
        for reader, (model_type, process, deadline) in list(running.items()):
            if reader not in ready and time.monotonic() < deadline:
                continue
            result = Result(model_type, "differs", "its process died, or ran out of time")
            if reader in ready:
                with suppress(EOFError):
                    result = reader.recv()
            process.kill()
            process.join()
            reader.close()
            del running[reader]
            yield result


def apply_seconds() -> float:
    """The processor time of the first `apply` of this process, on the 80 layers of Llama 3 70B on `meta`."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=80, **sizes))
    start = time.process_time()
    liger_dist.apply(model)
    return time.process_time() - start


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m scripts.sweep", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("types", nargs="*", help="model types; default: all")
    parser.add_argument("--jobs", type=int, default=1, help="processes at a time")
    arguments = parser.parse_args()
    if unknown := set(arguments.types) - set(NAMES):
        parser.error(f"transformers {transformers.__version__} has no model of type {', '.join(sorted(unknown))}")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    seconds = apply_seconds()  # this also imports, once, what all workers need
    print(f"apply on 80 layers on meta: {seconds:.2f} s", flush=True)

    results = []
    for result in sweep(arguments.types or NAMES, arguments.jobs):
        print(
            f"{result.model_type:<39} {result.status:<10}{result.detail or ' '.join(result.fused + result.uneven)}",
            result.whole,
            result.dense,
            flush=True,
        )
        results.append(result)
    results.sort(key=lambda result: result.model_type)
    parts = ((result.model_type.partition("/")[2], part) for result in results for part in result.fused + result.uneven)
    counts = Counter(f"{end} {part}".strip() for end, part in parts)
    print(dict(Counter(result.status for result in results)), dict(counts))

    faults = [f"{result.model_type}: {result.detail}" for result in results if result.status == "differs"]
    if arguments.types:
        faults += [f"{result.model_type} was not tested" for result in results if result.status == "untested"]
    else:
        if not faults:
            DOCS.write_text(page(results, counts, seconds))
        faults += [f"{part}: {counts[part]} types, not {n}" for part, n in FLOORS.items() if counts[part] < n]
        faults += [f"apply took {seconds:.1f} s, not under {APPLY_SECONDS:g}"] if seconds >= APPLY_SECONDS else []
    for fault in faults:
        print(f"FAILED {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
