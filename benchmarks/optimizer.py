"""CompactAdamW beside AdamW: the time and memory of its step, and the loss that it reaches.

python -m benchmarks optimizer                      the step, on Llama 3.2 1B
python -m benchmarks.optimizer STEPS [--scratch]    SmolLM2-135M on Python's help topics, on a GPU or the CPU
"""

import argparse
import gc
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import liger_dist
from benchmarks.models import build
from benchmarks.timing import elapsed, show
from liger_dist.optim import CompactAdamW

MODEL, MOST_MS, MOST_BYTES, MOST_GAP = "HuggingFaceTB/SmolLM2-135M", 6.5, 7.2, 0.01
EXACT, COMPACT = "fp32 AdamW", "CompactAdamW"
# The weights' type, and the optimizer.
WAYS: dict[str, tuple[torch.dtype, Callable[..., torch.optim.Optimizer]]] = {
    EXACT: (torch.float32, partial(torch.optim.AdamW, fused=True)),
    COMPACT: (torch.bfloat16, CompactAdamW),
    "bf16 AdamW": (torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
}


def step_of(name: str) -> dict[str, Any]:
    dtype, kind = WAYS[name]
    shapes = [it.shape for it in build("Llama 3.2 1B").parameters()]
    gc.collect()
    before = torch.cuda.memory_allocated()
    weights = [torch.empty(shape, dtype=dtype, device="cuda").normal_(0, 0.02) for shape in shapes]
    for weight in weights:
        weight.grad = torch.empty_like(weight).normal_(0, 1e-4)
    optimizer = kind(weights, 1e-5)
    ms = statistics.median(elapsed(optimizer.step) for _ in range(11))
    size = (torch.cuda.memory_allocated() - before) / sum(it.numel() for it in weights)
    targets = {"ms at most": MOST_MS, "bytes at most": MOST_BYTES} if name == COMPACT else {}
    return {"optimizer": name, "ms": ms, "bytes a parameter": size, **targets}


def run(quick: bool) -> list[dict[str, Any]]:
    show("The optimizer's step on Llama 3.2 1B", rows := [*map(step_of, WAYS)])
    return rows


def curve(name: str, rows: Tensor, steps: int, scratch: bool) -> Iterator[tuple[int, float]]:
    """The held-out loss, at five steps. Each way starts from the same weights, and computes in bf16."""
    dtype, kind = WAYS[name]
    torch.manual_seed(0)
    if scratch:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL), dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    for weight in model.to(rows.device).parameters():
        weight.data = weight.data.to(dtype)
    liger_dist.apply(model)
    optimizer = kind(model.parameters(), 3e-4 if scratch else 2e-5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    held_out, trained = rows[:16], rows[16:]
    batches = torch.randint(len(trained), (steps, 2), generator=torch.Generator().manual_seed(0))

    def loss_of(ids: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, torch.bfloat16):
            return model(input_ids=ids, labels=ids).loss

    for step in range(steps + 1):
        if step in {steps * part // 4 for part in range(5)}:
            model.eval()
            with torch.no_grad():
                loss = statistics.mean(loss_of(ids).item() for ids in held_out.split(4))
            yield step, loss
        if step < steps:
            model.train()
            loss_of(trained[batches[step]]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.optimizer", description=__doc__)
    parser.add_argument("steps", type=int)
    parser.add_argument("--scratch", action="store_true", help="start from random weights")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/compact-loss.png"))
    options = parser.parse_args()
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))  # they repeat
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)("\n\n".join(paragraphs)).input_ids)
    rows = ids[: len(ids) // 128 * 128].view(-1, 128)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    rows = rows.cuda() if torch.cuda.is_available() else rows
    axes, ends = (figure := Figure((6, 3.5), layout="constrained")).subplots(), {}
    for name, style in zip(WAYS, ("-", "--", ":"), strict=True):
        steps, losses = zip(*curve(name, rows, options.steps, options.scratch), strict=True)
        axes.plot(steps, losses, style, label=name)
        ends[name] = losses[-1]
        print(f"{name}: from {losses[0]:.4f} to {losses[-1]:.4f}", flush=True)
    print(f"{COMPACT} ends {ends[COMPACT] - ends[EXACT]:+.4f} from {EXACT}; the target is within {MOST_GAP}")
    axes.set(xlabel="Step", ylabel="Held-out loss", title=MODEL.partition("/")[2])
    axes.legend()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
