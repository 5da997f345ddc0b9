"""LoRA steps beside Unsloth's, with the same weights, rows, adapters and optimizer. Each has a process of its own.

Unsloth needs older releases of transformers and TRL. UNSLOTH_SITE names a folder that holds those of `unsloth.txt`:

pip install --no-deps --target FOLDER -r benchmarks/unsloth.txt
UNSLOTH_SITE=FOLDER python -m benchmarks.unsloth [part of a name ...]
"""

import os
import sys

if __name__ == "__main__" and sys.argv[-1].startswith("Unsloth + "):
    import unsloth  # before transformers and PEFT, which it patches

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks import models
from benchmarks.timing import hands_back, in_processes, is_chosen, show, waits_its_turn
from benchmarks.works import Step, Work, measure

OURS, PEER, FULL = "default", "Unsloth", "full rows"
# Their variants are the words that both sides get. Loaded models wait on the card, so the largest jobs come last.
WORKS = {
    str(work): work
    for work in (
        Work("Llama 3.2 1B", 1, 1024, (FULL, "two rows"), (), 9, "LoRA"),
        Work("Llama 3.2 1B", 4, 2048, ("padded + GC", FULL), (), 9, "LoRA"),
        Work("Qwen3.5 2B", 4, 2048, ("padded + GC", FULL), (), 9, "LoRA"),
    )
}


def _with_unsloth(folder: str, checkpointing: bool) -> Any:
    """It is given the names of the layers, since it reads "all-linear" in a way of its own."""
    own = {"use_gradient_checkpointing": "unsloth" if checkpointing else False}
    fast = unsloth.FastLanguageModel
    model, _ = fast.from_pretrained(folder, dtype=torch.bfloat16, load_in_4bit=False, load_in_16bit=True, **own)
    linears = {name.rpartition(".")[2] for name, it in model.named_modules() if isinstance(it, torch.nn.Linear)}
    lora = models.LORA | {"target_modules": sorted(linears - {"lm_head"})}
    return models.with_random_b(fast.get_peft_model(model, **lora, **own))


def timed(folder: str, work: Work, variant: str) -> dict[str, Any]:
    if variant.startswith(PEER):
        # The word "GC" would put transformers' checkpointing in place of its own.
        step = Step(work, variant.removesuffix(" + GC"), _with_unsloth(folder, variant.endswith("GC")))
    else:
        step = Step(work, variant, models.adapted(models.load(folder), []))
    waits_its_turn()
    (row,) = measure(work, {variant: step})
    return row | {"trained": sum(it.numel() for it in step.model.parameters() if it.requires_grad)}


def run(quick: bool, names: list[str] | None = None) -> list[dict[str, Any]]:
    """`quick` leaves it all out."""
    if quick or not (site := os.environ.get("UNSLOTH_SITE")):
        print("Unsloth is left out" + ("" if quick else ": set UNSLOTH_SITE, as `make bench` does"))
        return []
    if not Path(site, "unsloth").is_dir():
        sys.exit(f"UNSLOTH_SITE is {site}, which has no Unsloth; install benchmarks/unsloth.txt there")
    jobs = [(work, words) for work in WORKS.values() for words in work.variants if is_chosen(f"{work}, {words}", names)]
    rows, ratios = [], []
    with TemporaryDirectory() as folder:
        for model in {work.model for work, _ in jobs}:
            models.write(model, Path(folder, model))
        path = os.pathsep.join(filter(None, (os.path.abspath(site), os.environ.get("PYTHONPATH"))))
        of_peer = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}
        processes = [
            (["benchmarks.unsloth", "--time", f"{folder}/{work.model}", str(work), f"{side} + {words}"], variables)
            for index, (work, words) in enumerate(jobs)
            for side, variables in ((OURS, {}), (PEER, of_peer | {"UNSLOTH_COMPILE_LOCATION": f"{folder}/{index}"}))
        ]
        found = in_processes(processes, may_fail=True)
        for work, words in jobs:
            job, ours, peer = {"job": f"{work}, {words}"}, next(found), next(found)
            show(job["job"], measured := [it for it in (ours, peer) if it])
            rows += [job | it for it in measured]
            ratios.append(job | _ratios(ours, peer))
    show("Ours ÷ Unsloth", ratios)
    return rows


def _ratios(ours: dict[str, Any] | None, peer: dict[str, Any] | None) -> dict[str, Any]:
    if not (ours and peer):
        return {"speed": "failed"}
    if ours["trained"] != peer["trained"]:
        return {"speed": "the adapters differ"}
    return {"speed": peer["ms"] / ours["ms"], "memory": ours["GiB"] / peer["GiB"]}


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        hands_back(timed(sys.argv[2], WORKS[sys.argv[3]], sys.argv[4]))
    else:
        run(False, sys.argv[1:])
