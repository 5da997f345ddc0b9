"""`liger_dist.compat` against Liger, name by name: values and gradients, then the time and the peak of both passes.

    python -m benchmarks.compat [--only Softmax DPO] [--check-only] [--shard 0/4]
    TRITON_INTERPRET=1 python -m benchmarks.compat --tiny

The shards compile side by side, and then measure one at a time. A call is timed as it would run in a model: its inputs
are fresh copies, which it may overwrite, and a next layer keeps its result and allocates the incoming gradient. Those
copies are in both libraries' figures.
"""

import argparse
import contextlib
import fcntl
import gc
import multiprocessing
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.compat_cases import CASES, Maker
from benchmarks.timing import interleaved, peak_bytes

OURS, THEIRS = "liger_dist.compat", "liger_kernel"
TOLERANCE = {torch.bfloat16: 2e-2, torch.float32: 1e-4}  # relative, between two results that each have an error


class NextLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, seed: Tensor) -> Tensor:
        ctx.save_for_backward(result, seed)
        return result.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[1].clone(), None


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict) or hasattr(value, "__dataclass_fields__"):
        yield from tensors_in(list((value if isinstance(value, dict) else vars(value)).values()))
    elif isinstance(value, tuple | list):
        for part in value:
            yield from tensors_in(part)


class Call:
    def __init__(self, name: str, maker: Maker) -> None:
        torch.manual_seed(0)
        self.function, *self.arguments = CASES[name](maker)
        owned = self.function.parameters() if isinstance(self.function, nn.Module) else ()
        self.leaves = [it for it in (*tensors_in(self.arguments), *owned) if it.requires_grad]
        self.seeds: list[Tensor] = []

    def __call__(self, keep: bool = False) -> list[Tensor]:
        """With `keep`, the results and then the gradients."""
        fresh = (it.clone() if type(it) is Tensor and it.requires_grad else it for it in self.arguments)
        results = list(tensors_in(self.function(*fresh)))
        kept = [it.detach().clone() for it in results] if keep else []
        # What follows a scalar loss is metrics.
        results = [it for it in (results if results[0].ndim else results[:1]) if it.requires_grad]
        if not self.seeds:
            torch.manual_seed(3)
            self.seeds = [torch.randn(it.shape, device=it.device).to(it.dtype) for it in results]
        ends = [NextLayer.apply(it, seed) if it.ndim else it for it, seed in zip(results, self.seeds, strict=True)]
        del results
        grads = torch.autograd.grad(ends, self.leaves) if ends else ()
        return [*kept, *grads] if keep else []


def compared(ours: list[Tensor], theirs: list[Tensor], tolerance: float) -> str:
    errors, faults = [], []
    for index, (found, right) in enumerate(zip(ours, theirs, strict=True)):
        scale = max(right.float().norm().item(), 0 if right.ndim else 0.01)  # a mean of logits is near 0
        errors.append((found.float() - right).norm().item() / (scale or 1))
        if (found.dtype, found.shape) != (right.dtype, right.shape):
            faults.append(f"#{index} is {found.dtype} {tuple(found.shape)}, not {right.dtype} {tuple(right.shape)}")
        elif not errors[-1] <= tolerance:
            faults.append(f"#{index} by {errors[-1]:.0e}")
    return f"DIFFERS of {len(ours)}: {', '.join(faults)}" if faults else f"{max(errors):.0e}"


def measure(name: str, options: argparse.Namespace, timed: bool) -> str:
    tiny = {"dtype": torch.float32, "length": 8, "width": 32, "vocabulary": 50} if options.tiny else {}
    maker = partial(Maker, device="cpu" if options.tiny else "cuda", **tiny)
    calls, results = {}, []
    try:
        for root in (OURS, THEIRS):
            calls[root] = Call(name, maker(root))
            results.append(calls[root](keep=True))
        root = "the comparison"
        line = compared(results.pop(0), results.pop(), TOLERANCE[maker(OURS).dtype])
        if timed:
            ms, mib = interleaved(calls, repeats=9), {it: peak_bytes(call) / 2**20 for it, call in calls.items()}
            verdict = " SLOWER" * (ms[OURS] > 1.03 * ms[THEIRS]) + " LARGER" * (mib[OURS] > 1.01 * mib[THEIRS] + 1)
            line += f" | {ms[OURS]:.3g} / {ms[THEIRS]:.3g} | {mib[OURS]:.0f} / {mib[THEIRS]:.0f}{verdict}"
    except Exception as error:
        line = f"FAILED in {root}: {type(error).__name__}: {' '.join(str(error).split())[-160:]}"
    return f"{name} | {line}"


def shard(names: list[str], options: argparse.Namespace, compiled: Any = None, turn: str = os.devnull) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if compiled is not None:
        for name in names:
            measure(name, options, timed=False)
            torch.cuda.empty_cache()
        with contextlib.suppress(threading.BrokenBarrierError):
            compiled.wait()
    gc.collect()
    gc.freeze()  # or each peak's collection walks all that the compilers have built
    with open(turn) as lock:
        if compiled is not None:
            fcntl.flock(lock, fcntl.LOCK_EX)
        for name in names:
            print(measure(name, options, timed=not (options.check_only or options.tiny)), flush=True)
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(CASES), default=list(CASES), metavar="NAME")
    parser.add_argument("--check-only", action="store_true", help="compare, and time nothing")
    parser.add_argument("--shard", metavar="I/N", help="run every N-th case from the I-th on, in this process")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 15), help="shards side by side")
    parser.add_argument("--seconds", type=float, default=170, help="after which unfinished shards are stopped")
    parser.add_argument("--tiny", action="store_true", help="compare small fp32 tensors on the CPU")
    options = parser.parse_args()
    print("name | largest relative difference | ms, ours / Liger's | peak MiB, ours / Liger's", flush=True)
    if options.shard:
        index, count = map(int, options.shard.split("/"))
        shard(options.only[index::count], options)
        return
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context, jobs, start = multiprocessing.get_context("spawn"), min(options.jobs, len(options.only)), time.monotonic()
    compiled, parts = context.Barrier(jobs), [options.only[index::jobs] for index in range(jobs)]
    with tempfile.NamedTemporaryFile() as turn:
        workers = [context.Process(target=shard, args=(names, options, compiled, turn.name)) for names in parts]
        for worker in workers:
            worker.start()
        # A shard that has died, or is still compiling, must not keep the others from their turn.
        for share in (0.65, 1):
            for worker in workers:
                worker.join(max(start + share * options.seconds - time.monotonic(), 0))
            if share < 1:
                compiled.abort()
        for worker, names in zip(workers, parts, strict=True):
            if worker.exitcode != 0:
                worker.kill()
                print(f"UNFINISHED ({worker.exitcode}): the shard of {', '.join(names)}")
    print(f"{time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
