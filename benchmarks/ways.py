"""`liger-dist train --lora` on rows of log-normal length, against the bare LoRA step on the same rows.

The trainer's own checks and loop run in this process, as one rank. A step's time runs from one line of its log to the
next, so it has all that the loop does. The bare step gets its batches padded, and on the card beforehand.

USE_HUB_KERNELS=0 python -m benchmarks.train [--tiny]

--tiny tries the script on a CPU, and its figures mean nothing.
"""

import gc
import json
import os
import socket
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks import models
from benchmarks.batches import PADDED_ROWS, PROMPT, lengths
from benchmarks.timing import show
from liger_dist.commands.train import loop
from liger_dist.commands.train.data.batches import Size, collate
from liger_dist.commands.train.data.samples import samples_of
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.peers import Peers
from liger_dist.commands.train.prepare import prepare

MODEL, TARGET = "Llama 3.2 1B", 0.85
WORDS, WARMUP = 1000, 4


def write_inputs(folder: Path, model: Any, rows: int, shorter: int) -> None:
    models.word_tokenizer(WORDS).save_pretrained(folder / "model")
    model.save_pretrained(folder / "model")
    generator = np.random.default_rng(0)
    with open(folder / "rows.jsonl", "w") as file:
        for length in lengths(rows, 0):
            words = [f"w{it} " for it in generator.integers(3, WORDS, length // shorter - 1)]
            cut = round(PROMPT * len(words))
            print(json.dumps({"prompt": "".join(words[:cut]), "completion": "".join(words[cut:])}), file=file)


def trainer_seconds(job: Job) -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    with patch.object(loop.saving, "final"):  # which would take longer than the steps
        loop.run(job, Peers())
    dist.destroy_process_group()
    events = EventAccumulator(str(Path(job.options.output, "tensorboard"))).Reload().Scalars("loss")
    return np.diff([event.wall_time for event in events])[WARMUP - 1 :].tolist()


def bare_seconds(job: Job, model: Any) -> tuple[list[float], list[int]]:
    """And the real tokens of each step."""
    data, device, batches, tokens, seconds = loop.datasets(job)[0], model.device, [], [], []
    for step in range(1, job.steps + 1):
        samples = [data[index] for index in samples_of(step, PADDED_ROWS, len(data), job.options.seed)]
        batch = collate(samples, samples[0], Size.of(samples), device, as_documents=False)
        batches.append({"input_ids": batch.input_ids, "labels": batch.labels, "attention_mask": batch.real().long()})
        tokens.append(sum(batch.lengths))
    model = models.adapted(model, [])
    forward_and_backward = models.prepare("lean", model)
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=0.0, fused=True)
    wait = torch.get_device_module(device).synchronize
    for inputs in batches:
        wait()
        began = time.perf_counter()
        forward_and_backward(inputs)
        optimizer.step()
        optimizer.zero_grad()
        wait()
        seconds.append(time.perf_counter() - began)
    return seconds[WARMUP:], tokens[WARMUP:]


def run(quick: bool = False, tiny: bool = False) -> list[dict[str, Any]]:
    steps = WARMUP + (3 if tiny else 20)
    if tiny:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes))
    else:
        model = models.build(MODEL)
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, model, steps * PADDED_ROWS, 8 if tiny else 1)
        paths: dict[str, Any] = {"data": str(folder / "rows.jsonl"), "output": str(folder / "run")}
        options = Options(
            str(folder / "model"), **paths, lora=True, batch_size=PADDED_ROWS, seq_len=2048, nproc_per_node=1
        )
        job = prepare(options, folder)[0]
        bare, tokens = bare_seconds(job, model)
        del model
        gc.collect()
        times = {"bare step": bare, "train --lora": trainer_seconds(job)}
    rows = []
    for variant, seconds in times.items():
        speeds = [count / each for count, each in zip(tokens, seconds, strict=True)]
        row = {"variant": variant, "median ms": 1000 * statistics.median(seconds)}
        rows.append(row | {"tokens/s": sum(tokens) / sum(seconds), "median tokens/s": statistics.median(speeds)})
    show(f"{'A tiny model' if tiny else MODEL}, LoRA, {len(tokens)} steps of {PADDED_ROWS} rows", rows)
    ratio = sum(bare) / sum(times["train --lora"])
    show("Target", [{"speed": ratio, "at least": TARGET, "met": "yes" if ratio >= TARGET else "NO"}])
    return rows


if __name__ == "__main__":
    if "--tiny" not in sys.argv and not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU; --tiny tries it without one")
    run(tiny="--tiny" in sys.argv)
