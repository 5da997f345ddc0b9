"""Code that calls the 1B model without labels and reads its logits: verl's update, and TRL's ORPO and GKD trainers.

verl's update trains all weights on 16,384 packed tokens. The trainers come as they are, with gradient checkpointing and
LoRA, on 16 and 4 uneven rows of at most 1024 tokens. GKD trains on the data's answers, so it generates nothing.
The first steps don't count, and ours get more of those, in which they capture their CUDA graphs.

python -m benchmarks.rl [verl] [ORPO] [GKD]
"""

import gc
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from transformers import PrinterCallback

import liger_dist
from benchmarks.batches import PROMPT, Batch, batches, lengths
from benchmarks.models import LORA, build, word_tokenizer
from benchmarks.timing import bytes_of_graphs, interleaved, peak_bytes, show
from benchmarks.trainers import CAPTURING, TIMED, WARM, _Clock

MODEL, GIB, TEMPERATURE = "Llama 3.2 1B", 2**30, 0.8
LONGEST = 1024
EXAMPLES = {"ORPO": 8, "GKD": 4}  # with 8, stock's GKD does not fit in 80 GB
ALWAYS, KEPT_CACHE = 'ours, "unpad": "always"', "ours, without TRL's empty_cache"
OURS: dict[str, dict[str, Any]] = {"ours": {}, ALWAYS: {"unpad": "always"}, KEPT_CACHE: {}}
VARIANTS = {"ORPO": ("stock", "ours", ALWAYS), "GKD": ("stock", "ours", KEPT_CACHE)}


def _by_log_softmax(logits: Tensor, target: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, target[:, None])[:, 0]


def _by_logsumexp(logits: Tensor, target: Tensor) -> Tensor:
    logits = logits.float()
    return logits.gather(-1, target[:, None])[:, 0] - logits.logsumexp(-1)


def _from_logits(model: Any, batch: Batch, read: Callable[..., Tensor], entropy: bool, **more: Any) -> Tensor:
    logits = model(**batch, use_cache=False, **more).logits.squeeze(0)
    logits = logits / logits.new_full((len(logits), 1), TEMPERATURE)
    if entropy:  # which it only logs
        (logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)).detach().mean()
    return read(logits, batch["input_ids"].roll(-1, 1)[0])


def _through_logprobs(model: Any, batch: Batch, entropy: bool) -> Tensor:
    shifted = batch["input_ids"].roll(-1, 1)
    found = liger_dist.logprobs(model, **batch, shift_labels=shifted, temperature=TEMPERATURE, entropy=entropy)
    return found[0] if entropy else found


def verl() -> Iterator[dict[str, Any]]:
    liger_dist.apply(model := build(MODEL))
    batch = next(batches(["packed"], 1, 0, model))[0]
    advantages = torch.randn(batch.pop("labels").shape[1], device=model.device)

    def update(logprobs_of: Callable[[], Tensor]) -> None:
        with torch.autocast(model.device.type, torch.bfloat16):
            logprobs = logprobs_of()
        ((logprobs - logprobs.detach()).exp() * advantages).mean().backward()
        model.zero_grad()

    for entropy in (False, True):
        reads = {
            "logprobs": partial(_through_logprobs, model, batch, entropy),
            "log_softmax, gather": partial(_from_logits, model, batch, _by_log_softmax, entropy),
            "gather, logsumexp": partial(_from_logits, model, batch, _by_logsumexp, entropy),
        }
        if not entropy:
            reads["skip_logits=False"] = partial(reads["log_softmax, gather"], skip_logits=False)
        runs: dict[str, Any] = {name: partial(update, it) for name, it in reads.items()}
        times, peaks = interleaved(runs, 3), {name: peak_bytes(it) / GIB for name, it in runs.items()}
        for name in runs:
            row = {"job": "verl" + ", with entropy" * entropy, "variant": name, "ms": times[name], "GiB": peaks[name]}
            ratios = {"time ÷": times[name] / times["logprobs"], "peak ÷": peaks[name] / peaks["logprobs"]}
            yield row | ratios | ({"target": "both ≤ 1.1"} if "gather" in name else {})


def _examples(job: str, vocabulary: int, more_steps: int) -> list[dict[str, Any]]:
    """The first steps are the same, and the last have the same lengths, however many more come between them."""
    draw, found, a_step = np.random.default_rng(0), [], 2 * EXAMPLES[job]
    every = lengths(a_step * (WARM + TIMED), 0)
    every[a_step * WARM : a_step * WARM] = lengths(a_step * more_steps, 1)

    def text(tokens: float) -> str:
        return "".join(f" w{word}" for word in draw.integers(3, vocabulary, int(tokens)))

    for sizes in np.reshape(every, (-1, 2)).clip(max=LONGEST - 8):
        prompt = PROMPT * sizes.min()
        question, chosen, rejected = text(prompt), *(text(size - prompt) for size in sizes)
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": chosen}]
        found.append(
            {"messages": messages} if job == "GKD" else {"prompt": question, "chosen": chosen, "rejected": rejected}
        )
    return found


def _train(job: str, variant: str, base: Any, tokenizer: Any) -> dict[str, Any]:
    import datasets
    import peft

    home, clock = import_module(f"trl.experimental.{job.lower()}"), _Clock()
    options = {"max_length": LONGEST, "per_device_train_batch_size": EXAMPLES[job], "num_train_epochs": 1}
    options |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}  # type: ignore[dict-item]
    options |= {"train_sampling_strategy": "sequential"}  # type: ignore[dict-item]
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as output:
        trainer = getattr(home, f"{job}Trainer")(
            build(MODEL, base),
            args=getattr(home, f"{job}Config")(output, **options, **{"lmbda": 0.0} if job == "GKD" else {}),
            train_dataset=datasets.Dataset.from_list(
                _examples(job, base.config.vocab_size, CAPTURING * (variant in OURS))
            ),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(**LORA),
            callbacks=[clock],
            **{"teacher_model": build(MODEL)} if job == "GKD" else {},
        )
        if variant in OURS:
            liger_dist.apply(trainer.model, OURS[variant])
        trainer.remove_callback(PrinterCallback)
        torch.cuda.reset_peak_memory_stats()
        # GKD frees the allocator's cache in every step, and then has to ask the driver for that memory again.
        with mock.patch(f"{type(trainer).__module__}.empty_cache") if variant == KEPT_CACHE else nullcontext():
            trainer.train()
    figures = {"ms": 1000 * (clock.times[-1] - clock.times[-1 - TIMED]) / TIMED}
    figures |= {"GiB": (torch.cuda.max_memory_allocated() + bytes_of_graphs()) / GIB}
    return {"job": job, "variant": variant, **figures, "first loss": f"{trainer.state.log_history[0]['loss']:.4f}"}


def trainer(job: str) -> Iterator[dict[str, Any]]:
    """ORPO logs the mean of all logits, the padding's too, and so keeps its padding unless it is told otherwise."""
    if not find_spec("trl"):
        return
    base, stock = build(MODEL), None
    tokenizer = word_tokenizer(base.config.vocab_size)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} </s>{% endfor %}"
    for variant in VARIANTS[job]:
        gc.collect()
        row = _train(job, variant, base, tokenizer)
        stock = stock or row
        ratios = {"speed ÷": stock["ms"] / row["ms"], "peak ÷": row["GiB"] / stock["GiB"], "target": "≥ 2, ≤ 0.5"}
        yield row if row is stock else row | ratios


def run(quick: bool, names: list[str] | None = None) -> list[dict[str, Any]]:
    rows = []
    for name, part in {"verl": verl, "ORPO": partial(trainer, "ORPO"), "GKD": partial(trainer, "GKD")}.items():
        if not names or name in names:
            show("Lazy logits", found := [*part()])
            rows += found
            gc.collect()
            torch.cuda.empty_cache()
    return rows


if __name__ == "__main__":
    run(False, sys.argv[1:])
