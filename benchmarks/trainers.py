"""TRL's trainers as they come, with gradient checkpointing and LoRA, on the 1B model through `from_pretrained`.

SFT takes batches of 16 uneven rows, and DPO of 8 pairs. The small job takes batches of 2, four to a step. Each variant
has a process of its own, since Liger patches classes for good. The first steps don't count, and ours get more of those,
in which they capture their CUDA graphs.

python -m benchmarks.trainers
"""

import math
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

import liger_dist
from benchmarks.batches import PADDED_ROWS, PROMPT, lengths
from benchmarks.models import LORA, build, save, word_tokenizer
from benchmarks.timing import GIB, gib_in_all, hands_back, in_processes, is_chosen, show, waits_its_turn

WARM, CAPTURING, TIMED = 3, 30, 10
SMALL = "SFT, batches of 2"
TARGETS = {"SFT": 4.0, "DPO": 2.5, SMALL: 6.0}  # as a multiple of the faster peer
SORTED = "Liger + group_by_length"  # which leaves little padding, and is the best that it can do without flash-attn
OURS = {
    "ours": {},
    "no share_prefixes": {"share_prefixes": False},
    "lean": {"activations": "lean"},
    "no graphs": {"graphs": False},
}
VARIANTS = {
    "SFT": ("stock", "Liger", SORTED, "ours", "lean"),
    "DPO": ("Liger", "ours"),
    SMALL: ("Liger", "ours", "no graphs"),
}


def _rows(job: str, vocabulary: int, more_steps: int) -> list[dict[str, str]]:
    """The last steps have the same lengths, however many more come before them."""
    draw, answers = np.random.default_rng(0), ("chosen", "rejected") if job == "DPO" else ("completion",)
    rows = PADDED_ROWS // (2 if job == SMALL else 1)
    sizes = np.reshape(lengths(rows * more_steps, 1) + lengths(rows * (WARM + TIMED), 0), (-1, len(answers)))

    def text(tokens: float) -> str:
        return "".join(f" w{word}" for word in draw.integers(3, vocabulary, int(tokens)))

    return [
        {"prompt": text(PROMPT * own[0])}
        | {name: text((1 - PROMPT) * n - 1) for name, n in zip(answers, own, strict=True)}
        for own in sizes
    ]


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def train(job: str, variant: str, folder: str) -> dict[str, Any]:
    import datasets
    import peft
    import trl

    model, clock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16), _Clock()
    vocabulary, options = model.config.vocab_size, {"max_length": 2048, "logging_steps": 1, "num_train_epochs": 1}
    options |= {"per_device_train_batch_size": {"SFT": PADDED_ROWS, "DPO": PADDED_ROWS // 2, SMALL: 2}[job]}
    options |= {"gradient_accumulation_steps": 4 if job == SMALL else 1, "train_sampling_strategy": "sequential"}
    kind, is_ours = job[:3], variant in OURS
    if variant == SORTED:  # all batches are then timed, in a second epoch, since the longest come first
        options |= {"train_sampling_strategy": "group_by_length", "num_train_epochs": 2}
    with tempfile.TemporaryDirectory() as output:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        trainer = getattr(trl, f"{kind}Trainer")(
            model,
            args=getattr(trl, f"{kind}Config")(output, use_liger_kernel="Liger" in variant, **options, **quiet),
            train_dataset=datasets.Dataset.from_list(_rows(job, vocabulary, CAPTURING * is_ours)),
            processing_class=word_tokenizer(vocabulary),
            peft_config=peft.LoraConfig(**LORA),
            callbacks=[clock],
        )
        if is_ours:
            liger_dist.apply(trainer.model, OURS[variant])
        trainer.train()
    logs, last = trainer.state.log_history, len(clock.times) - 1
    first = last // 2 if variant == SORTED else last - TIMED
    tokens, seconds = logs[last]["num_tokens"] - logs[first]["num_tokens"], clock.times[last] - clock.times[first]
    figures = {"tokens a second": tokens / seconds, "GiB in all": gib_in_all()}
    figures |= {"GiB reserved": torch.cuda.max_memory_reserved() / GIB}
    figures |= {"s from step 2 on": clock.times[last] - clock.times[0]} if is_ours else {}  # with the captures
    return {"job": job, "variant": variant, **figures, "first loss": f"{logs[0]['loss']:.4f}"}


def run(quick: bool, names: list[str] | None = None) -> list[dict[str, Any]]:
    """`quick` leaves Liger out."""
    if not find_spec("trl"):
        return []
    save(model := build("Llama 3.2 1B").cpu())
    torch.cuda.empty_cache()
    peer = find_spec("liger_kernel") and not quick
    runs = [(job, it) for job in VARIANTS if is_chosen(job, names) for it in VARIANTS[job] if peer or "Liger" not in it]
    rows = list(in_processes([(["benchmarks.trainers", "--train", *it, model.saved.name], {}) for it in runs]))
    for row in (row for row in rows if row["variant"] == "ours"):
        peers = [it for it in rows if it["job"] == row["job"] and it["variant"] in ("stock", "Liger")]
        best = max((it["tokens a second"] for it in peers), default=math.nan)
        row |= {"÷ peer": row["tokens a second"] / best, "at least": TARGETS[row["job"]]}
    show("TRL as it comes", rows)
    return rows


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        import_module(f"trl.trainer.{sys.argv[2][:3].lower()}_trainer")
        waits_its_turn()
        hands_back(train(*sys.argv[2:]))
    else:
        run("--quick" in sys.argv)
