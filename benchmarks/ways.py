"""One LoRA job on padded rows through each way in: `apply`, the launcher, the JSON entry and `liger-dist train`.

The first three run one plain loop, whose batches are on the card beforehand. The JSON entry needs an engine, which is
ZeRO-2. A step of `train` runs from one line of its log to the next, so it has all that the command does. Each way has a
process of its own, as one rank. The first steps capture CUDA graphs, and don't count.

python -m benchmarks.ways [part of a name ...]
"""

import json
import os
import socket
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import liger_dist
from benchmarks import models
from benchmarks.batches import PADDED_ROWS, PROMPT, Batch, lengths
from benchmarks.timing import gib_in_all, hands_back, in_processes, is_chosen, show, waits_its_turn
from liger_dist.commands.train import loop
from liger_dist.commands.train.data.batches import Size, collate
from liger_dist.commands.train.data.samples import samples_of
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.peers import Peers
from liger_dist.commands.train.prepare import prepare
from liger_dist.fuse.apply import report_of

APPLY, LAUNCHER, ENTRY, TRAIN = "apply", "run --fuse", "JSON entry", "train"
_LAUNCH = "liger_dist", "run", "--standalone", "--nproc-per-node=1"
# What `python -m` gets in front of this module's name.
STARTS = {APPLY: (), LAUNCHER: (*_LAUNCH, "--fuse", "-m"), ENTRY: (*_LAUNCH, "-m"), TRAIN: ()}
WORDS, WARM, TIMED = 1000, 30, 20


class Case(NamedTuple):
    model: str
    rows: int
    ways: tuple[str, ...] = tuple(STARTS)
    least: float | None = None  # the speed of `train` as a multiple of the loop's with `apply`

    def __str__(self) -> str:
        return f"{self.model}, {self.rows} rows"


# Nothing has been tuned to the first model.
CASES = [
    Case("EXAONE 4.0 1.2B", 2),
    Case("EXAONE 4.0 1.2B", PADDED_ROWS),
    Case("Llama 3.2 1B", PADDED_ROWS, (APPLY, TRAIN), 0.85),
]


def _job(model: Path, folder: Path, rows: int, scratch: str) -> Job:
    paths: dict[str, Any] = {"data": str(folder / "rows.jsonl"), "output": str(folder / "run")}
    options = Options(str(model), **paths, lora=True, batch_size=rows, seq_len=2048, nproc_per_node=1)
    return prepare(options, Path(scratch))[0]


def write_rows(model: Path, folder: Path, rows: int) -> list[int]:
    """As text for `train`, and as the batches that it makes of them for the loop. Returns each step's real tokens."""
    folder.mkdir()
    generator, batches = np.random.default_rng(0), list[Batch]()
    with open(folder / "rows.jsonl", "w") as file:
        for length in lengths(rows * (WARM + TIMED), 0):
            words = [f"w{it} " for it in generator.integers(3, WORDS, length - 1)]
            cut = round(PROMPT * len(words))
            print(json.dumps({"prompt": "".join(words[:cut]), "completion": "".join(words[cut:])}), file=file)
    with TemporaryDirectory() as scratch:
        data = loop.datasets(job := _job(model, folder, rows, scratch))[0]
        for step in range(1, job.steps + 1):
            samples = [data[index] for index in samples_of(step, rows, len(data), job.options.seed)]
            made = collate(samples, samples[0], Size.of(samples), torch.device("cpu"), as_documents=False)
            batches.append({"input_ids": made.input_ids, "labels": made.labels, "attention_mask": made.real().long()})
    torch.save(batches, folder / "batches.pt")
    return [int(it["attention_mask"].sum()) for it in batches]


def in_train(model: Path, folder: Path, rows: int) -> list[float]:
    """The time at which each step ends."""
    with TemporaryDirectory() as scratch:
        job = _job(model, folder, rows, scratch)
        waits_its_turn()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        with patch.object(loop.saving, "final"):  # which would take longer than the steps
            loop.run(job, Peers())
    return [it.wall_time for it in EventAccumulator(str(folder / "run" / "tensorboard")).Reload().Scalars("loss")]


def in_a_loop(way: str, saved: Path, folder: Path, rows: int) -> list[float]:
    """The time at which each step ends."""
    if way == ENTRY:
        import deepspeed
    model, engine, ends = models.adapted(models.load(saved), []), [], []
    waits_its_turn()
    batches = [{name: it.cuda() for name, it in batch.items()} for batch in torch.load(folder / "batches.pt")]
    optimizer: Any = models.optimizer_of(model)
    if way == APPLY:
        liger_dist.apply(model)
    elif way == ENTRY:
        config = {"liger_dist": True, "zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}
        config |= {"train_micro_batch_size_per_gpu": rows, "gradient_clipping": 0.0}
        fresh = torch.optim.AdamW(optimizer.param_groups[0]["params"], lr=0.0, fused=True)
        engine.append(optimizer := deepspeed.initialize(model=model, optimizer=fresh, config=config)[0])
    forward_and_backward = models.prepare("as it is", model, engine)
    for batch in batches:
        forward_and_backward(batch)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
    if not ((report := report_of(model)) and report.fused):
        sys.exit(f"{way} fused nothing")
    print(*(f"{way}: {note}\n" for note in report.notes), sep="", end="", file=sys.stderr)
    return ends


def measure(case: Case, folder: Path) -> list[dict[str, Any]]:
    if not (model := folder / case.model).exists():
        models.write(case.model, model, WORDS)
    tokens = sum(write_rows(model, own := folder / str(case), case.rows)[WARM:])
    arguments = str(model), str(own), str(case.rows)
    jobs = [([*STARTS[way], "benchmarks.ways", "--time", way, *arguments], {}) for way in case.ways]
    rows: dict[str, dict[str, Any]] = {}
    for way, found in zip(case.ways, in_processes(jobs, may_fail=True), strict=True):
        rows[way] = row = {"job": str(case), "way": way, "ms": "failed"}
        if found:
            row |= {"ms": 1000 * found["seconds"] / TIMED, "tokens a second": tokens / found["seconds"]}
            row["GiB in all"] = found["GiB in all"]
        if found and "tokens a second" in rows[APPLY]:
            row[f"speed ÷ {APPLY}'s"] = rows[APPLY]["ms"] / row["ms"]
    rows[TRAIN]["at least"] = case.least or ""
    return [*rows.values()]


def run(quick: bool, names: list[str] | None = None) -> list[dict[str, Any]]:
    rows = []
    with TemporaryDirectory() as folder:
        for case in (it for it in CASES if is_chosen(it, names)):
            show(f"Each way in: LoRA, {TIMED} steps", found := measure(case, Path(folder)))
            rows += found
    return rows


def _time(way: str, model: str, folder: str, rows: str) -> None:
    job = Path(model), Path(folder), int(rows)
    ends = in_train(*job) if way == TRAIN else in_a_loop(way, *job)
    hands_back({"seconds": ends[WARM + TIMED - 1] - ends[WARM - 1], "GiB in all": gib_in_all()})
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        _time(*sys.argv[2:])
    else:
        run(False, sys.argv[1:])
