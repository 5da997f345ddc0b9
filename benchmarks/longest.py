"""The longest sequence on which the 1B model trains on this card.

Attention is slow at such lengths, so the limit is extrapolated from the peaks at two shorter ones, and one real step is
then taken at 262144 tokens. For `offload` the host's memory is a second limit.

python -m benchmarks.longest [--quick]
"""

import sys
from importlib.util import find_spec
from typing import Any

import psutil
import torch

from benchmarks.step import LIGER_GC
from benchmarks.timing import GIB, elapsed, peak_bytes, show
from benchmarks.works import Work, steps_of
from liger_dist.fuse.estimate import predicted_peak

# Both lengths are long enough for the activations, and not the gradients or the loss's scratch, to set the peak.
LENGTHS = {"stock": (4096, 8192), LIGER_GC: (32768, 49152), "layer": (32768, 49152), "offload": (32768, 49152)}
CONFIRMED = 262144


def one_step(variant: str, length: int, model: str = "Llama 3.2 1B") -> tuple[float, int, Any]:
    """Milliseconds, the peak in bytes with weights and optimizer state, and the model."""
    step, time = steps_of(Work(model, 1, length, (), ()), [variant])[variant], list[float]()
    peak_bytes(lambda: time.append(elapsed(step)))
    return time[0], torch.cuda.max_memory_allocated(), step.model


def against_the_planner(level: str, length: int = 131072, name: str = "Llama 3 8B, 4 layers") -> dict[str, Any]:
    _, peak, model = one_step(level, length, name)
    planned = predicted_peak(model, 1, length, level)
    return {"model": name, "tokens": length, "level": level, "GiB": peak / GIB, "planned": planned / GIB}


def run(quick: bool) -> list[dict[str, Any]]:
    """`quick` leaves the real step out."""
    torch.cuda.empty_cache()
    room, rows = torch.cuda.mem_get_info()[0], []
    for variant, (short, long) in LENGTHS.items():
        if "Liger" in variant and not find_spec("liger_kernel"):
            continue
        low, high = one_step(variant, short)[1], one_step(variant, long)[1]
        slope = (high - low) / (long - short)
        rows.append({"variant": variant, "KiB a token": slope / 1024, "longest": int(long + (room - high) / slope)})
        rows[-1][f"GiB at {CONFIRMED}, extrapolated"] = (high + slope * (CONFIRMED - long)) / GIB
    if not quick:
        time, peak = one_step("layer", CONFIRMED)[:2]
        next(row for row in rows if row["variant"] == "layer").update({"measured": peak / GIB, "seconds": time / 1000})
    host = psutil.virtual_memory().total / GIB
    show(f"Longest sequence in {room / GIB:.1f} GiB of device memory, extrapolated (the host has {host:.0f} GiB)", rows)
    show("The planner's estimate of a long step", checks := [against_the_planner(it) for it in ("layer", "offload")])
    return rows + checks


if __name__ == "__main__":
    run("--quick" in sys.argv)
