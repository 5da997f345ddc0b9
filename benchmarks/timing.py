"""How the benchmarks time, weigh and print."""

import gc
import json
import os
import random
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

GIB = 2**30
_READY, _RESULT = "ready", "result: "


def interleaved(
    candidates: dict[str, Callable[[], object]], repeats: int = 7, head_start: bool = False
) -> dict[str, float]:
    """Median milliseconds of each candidate."""
    return {name: statistics.median(found) for name, found in rounds(candidates, repeats, head_start).items()}


def rounds(
    candidates: dict[str, Callable[[], object]], repeats: int, head_start: bool = False
) -> dict[str, list[float]]:
    """Milliseconds of each candidate, after two rounds that don't count. They take turns: a card slows as it heats.

    The order is shuffled for each round: whoever follows a light candidate finds the card cool, and gains up to 3%.
    With `head_start` the card is kept busy for 10 ms beforehand, so that the host's time doesn't count.
    """
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for turn in range(2 + repeats):
        for name, run in random.Random(turn).sample(list(candidates.items()), len(candidates)):
            times[name].append(elapsed(run, head_start))
    return {name: found[2:] for name, found in times.items()}


def elapsed(run: Callable[[], object], head_start: bool = False) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    if head_start:
        torch.cuda._sleep(2 * 10**7)
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that `run` holds at once, above what was allocated before it."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def bytes_of_graphs() -> int:
    """What the pools of all CUDA graphs hold. Torch's peak of allocated memory leaves most of that out."""
    return sum(it["total_size"] for it in torch.cuda.memory_snapshot() if any(it["segment_pool_id"]))


def gib_in_all() -> float:
    """The peak of allocated memory, with the graphs' pools."""
    return (torch.cuda.max_memory_allocated() + bytes_of_graphs()) / GIB


def free() -> None:
    """Give the card back what earlier jobs held, with the pools of their graphs."""
    gc.collect()
    torch.cuda.empty_cache()


def kernels_ms(run: Callable[[], object]) -> float:
    """The sum of the kernels' times."""
    with profile(activities=[ProfilerActivity.CUDA]) as seen:
        elapsed(run)
    return sum(event.self_device_time_total for event in seen.key_averages()) / 1000


def in_processes(jobs: list[tuple[list[str], dict[str, str]]], may_fail: bool = False) -> Iterator[Any]:
    """What each `python -m arguments` `hands_back`, with more variables in its environment.

    They import side by side, and then each `waits_its_turn`. With `may_fail`, one that fails gives None.
    """
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        started: list[Any] = []
        for arguments, more in jobs:
            started.append(subprocess.Popen([sys.executable, "-m", *arguments], env=os.environ | more, **pipes))
            stack.callback(started[-1].kill)
        for process in started:
            next((line for line in process.stdout if line.strip() == _READY), None)
        for process in started:
            output = process.communicate("\n")[0]
            if not process.returncode:
                yield json.loads(output.rpartition(f"\n{_RESULT}")[2].partition("\n")[0])
            elif may_fail:
                print(f"{' '.join(process.args)} failed with status {process.returncode}", file=sys.stderr)
                yield None
            else:
                raise subprocess.CalledProcessError(process.returncode, process.args, output)


def waits_its_turn() -> None:
    print(f"\n{_READY}", flush=True)
    input()


def hands_back(result: object) -> None:
    print(f"\n{_RESULT}{json.dumps(result)}", flush=True)


def is_chosen(job: object, names: Sequence[str] | None) -> bool:
    """Whether its name has any of `names` in it. With none, all jobs are chosen."""
    return not names or any(name in str(job) for name in names)


def show(title: str, rows: list[dict[str, Any]]) -> None:
    """Print a Markdown table."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = [columns, *([_cell(row.get(column, "")) for column in columns] for row in rows)]
    widths = [max(len(line[i]) for line in table) for i in range(len(columns))]
    table.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in table:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |", flush=True)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if value >= 100 else f"{value:.1e}" if 0 < value < 0.01 else f"{value:.3g}"
