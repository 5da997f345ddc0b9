"""Two jobs with checkpointing and LoRA on this checkout's liger-dist and on another's, to show what has changed.

Both sides run these benchmarks' code, so they have the same rows and steps, and both peaks have the graphs' pool.
The jobs are `SFTTrainer` as in `trainers`, and the step at 4 × 2048 as in `lora`.

python -m benchmarks.against CHECKOUT
"""

import os
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

import liger_dist
from benchmarks import lora, models, trainers
from benchmarks.timing import GIB, hands_back, in_processes, show, waits_its_turn
from benchmarks.works import measure, steps_of

HERE, WORK = Path(__file__).resolve().parents[1], lora.WORKS[0]
SFT, STEP = "SFT", "default + GC"


def timed(job: str, model: str) -> dict[str, Any]:
    import_module("trl.trainer.sft_trainer")
    waits_its_turn()
    if job == SFT:
        found = trainers.train(SFT, "ours", model)
        figures = {"tokens a second": found["tokens a second"], "GiB": found["GiB in all"]}
    else:
        (found,) = measure(WORK, steps_of(WORK, [job]))
        figures = {"tokens a second": 1000 * found["tokens"] / found["ms"], "GiB": found["GiB"]}
    row = {"job": job, "checkout": str(Path(liger_dist.__file__).resolve().parents[1]), **figures}
    return row | {"GiB reserved": torch.cuda.memory_reserved() / GIB}


def _variables(checkout: Path, folder: Path) -> dict[str, str]:
    """With which Python finds these benchmarks and that checkout's packages, whatever the working folder holds."""
    folder.mkdir()
    for package in (HERE / "benchmarks", checkout / "liger_dist", checkout / "kernels" / "liger_dist_kernels"):
        if not package.is_dir():
            sys.exit(f"{checkout} is no checkout of liger-dist: there is no {package}")
        (folder / package.name).symlink_to(package)
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}


def run(other: Path) -> None:
    with TemporaryDirectory() as folder:
        sides = _variables(other.resolve(), Path(folder, "other")), _variables(HERE, Path(folder, "this"))
        models.write(WORK.model, model := Path(folder, "model"))
        jobs = [(["benchmarks.against", "--time", job, str(model)], side) for job in (SFT, STEP) for side in sides]
        rows = list(in_processes(jobs))
    for theirs, ours in zip(rows[::2], rows[1::2], strict=True):
        ours |= {"speed": ours["tokens a second"] / theirs["tokens a second"], "memory": ours["GiB"] / theirs["GiB"]}
    show(f"{WORK.model}: the peak in all for {SFT}, and above weights and state for the step", rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        hands_back(timed(*sys.argv[2:]))
    elif len(sys.argv) == 2:
        run(Path(sys.argv[1]))
    else:
        sys.exit(__doc__)
