"""The held-out loss that SmolLM2-135M reaches with each optimizer, or with FP8, on a GPU or the CPU.

python -m benchmarks.convergence STEPS              a fine-tune on Python's help topics
python -m benchmarks.convergence STEPS --scratch    from random weights, on the source of Python's standard library

With --fp8 the runs are bf16, our FP8 and torchao's, and the fine-tune is one of LoRA. On a GPU each run has a process
of its own, and our FP8 takes GEMMs of every size, as it does on a CPU. `--only torchao`, say, makes one run alone.
"""

import argparse
import multiprocessing
import statistics
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import liger_dist
from benchmarks.models import LORA, with_torchao
from benchmarks.optimizer import COMPACT, EXACT, PURE, WAYS
from liger_dist.layers.linear import float8

BF16, FP8, PEER = "bf16", "FP8", "torchao's FP8"
# The runs by their names for --only: the baseline, ours, and a peer.
PRECISIONS = {"bf16": BF16, "fp8": FP8, "torchao": PEER}
OPTIMIZERS = {"fp32-adamw": EXACT, "compact": COMPACT, "bf16-adamw": PURE}
MOST_GAPS = {COMPACT: 0.01, FP8: 0.02}


def rows_of(model: str, scratch: bool) -> Tensor:
    """In a random order."""
    if scratch:
        library = Path(sysconfig.get_path("stdlib"))
        files = sorted([*library.glob("*.py"), *(it for it in library.glob("*/*.py") if "test" not in it.parent.name)])
        texts = [it.read_text("utf-8") for it in files if "-" not in it.parent.name and it.parent.name != "encodings"]
    else:
        paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
        texts = ["\n\n".join(dict.fromkeys(paragraphs))]  # each once, since many repeat
    ids = torch.tensor([token for ids in AutoTokenizer.from_pretrained(model)(texts).input_ids for token in ids])
    length = 256 if scratch else 128
    rows = ids[: len(ids) // length * length].view(-1, length)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def losses(name: str, source: str, rows: Tensor, steps: int, scratch: bool) -> Iterator[tuple[int, float]]:
    """At some steps, and last with no FP8. The runs have the same first weights and batches, and compute in bf16."""
    (dtype, kind), rows = WAYS.get(name, WAYS[EXACT]), rows.cuda() if torch.cuda.is_available() else rows
    torch.manual_seed(0)
    if scratch:
        with rows.device:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    for weight in model.to(rows.device).parameters():
        weight.data = weight.data.to(dtype)
    rate, warm_up, batch, held, looks = (3e-4, 50, 8, 256, 10) if scratch else (2e-5, 1, 2, 16, 4)
    if name == PEER:
        with_torchao(model.model.layers)
        for layer in model.model.layers if rows.is_cuda else ():  # as it is meant to be used
            layer.compile(dynamic=False)
    if name not in WAYS and not scratch:
        model, rate = peft.get_peft_model(model, peft.LoraConfig(**LORA)), 5e-4
    liger_dist.apply(model, fp8=name == FP8)
    optimizer = kind([it for it in model.parameters() if it.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / warm_up, 1 - step / steps))
    batches = torch.randint(held, len(rows), (steps, batch), generator=torch.Generator().manual_seed(0))

    def loss_of(ids: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, torch.bfloat16):
            return model(input_ids=ids, labels=ids, use_cache=False).loss

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def held_out() -> float:
        model.eval()
        loss = statistics.mean(loss_of(ids).item() for ids in rows[:held].split(4))
        model.train()
        return loss

    for step in range(steps + 1):
        if step in {steps * part // looks for part in range(looks + 1)}:
            yield step, held_out()
        if step < steps:
            loss_of(rows[batches[step]]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    for linear in (it for it in model.modules() if type(it).__name__ == "Float8Linear"):
        linear.__class__ = torch.nn.Linear
    liger_dist.apply(model)
    yield steps, held_out()


@float8.at_any_size()
def curve(name: str, source: str, rows: Tensor, steps: int, scratch: bool) -> list[tuple[int, float]]:
    """Each point is printed as it comes, so that a run which is cut short still leaves them."""
    points = []
    for step, loss in losses(name, source, rows, steps, scratch):
        print(f"{name}, step {step}: {loss:.4f}", flush=True)
        points.append((step, loss))
    return points


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convergence", description=__doc__)
    parser.add_argument("steps", type=int)
    parser.add_argument("--scratch", action="store_true", help="start from random weights")
    parser.add_argument("--fp8", action="store_true", help="compare precisions, and not optimizers")
    parser.add_argument("--only", choices=[*PRECISIONS, *OPTIMIZERS], help="make this run alone")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="its name, or a copy's folder")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks/held-out-loss.png"))
    options = parser.parse_args()
    runs = PRECISIONS if options.fp8 or options.only in PRECISIONS else OPTIMIZERS
    if options.only not in (None, *runs):
        parser.error(f"--only {options.only} is an optimizer, and --fp8 compares precisions; leave out --fp8")
    baseline, ours, _ = runs.values()
    rows, names = rows_of(options.model, options.scratch), [runs[options.only]] if options.only else [*runs.values()]
    print(f"{rows.numel()} tokens", flush=True)
    run = partial(curve, source=options.model, rows=rows, steps=options.steps, scratch=options.scratch)
    with multiprocessing.get_context("spawn").Pool(len(names) if torch.cuda.is_available() else 1) as pool:
        curves = dict(zip(names, pool.map(run, names), strict=True))

    def with_gap(loss: float) -> str:
        return f"{loss:.4f}" + ("" if options.only else f", {loss - curves[baseline][-1][1]:+.4f} from {baseline}")

    axes = (figure := Figure((6, 3.5), layout="constrained")).subplots()
    for (name, (*points, (_, unrounded))), style in zip(curves.items(), ("-", "--", ":"), strict=False):
        axes.plot(*zip(*points[options.scratch :], strict=True), style, label=name)  # random weights are off the scale
        print(f"{name}: from {points[0][1]:.4f} to {with_gap(points[-1][1])}")
        if runs is PRECISIONS:
            print(f"    with these weights in bf16: {with_gap(unrounded)}")
    print(f"The target for {ours} is within {MOST_GAPS[ours]} of {baseline}")
    axes.set(xlabel="Step", ylabel="Held-out loss", title="SmolLM2-135M" + " from scratch" * options.scratch)
    axes.legend()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
