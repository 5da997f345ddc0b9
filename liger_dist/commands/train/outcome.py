"""How a run ended. Ranks leave a note in their node's scratch folder, and the launcher reports the cause once."""

import errno
import os
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import torch

from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.job import Job
from liger_dist.config import LEVELS, Config
from liger_dist.report import say

BEGUN = "begun"  # a file in the scratch folder, once the run has made a step
TRAINED = "trained"  # and another, once it has made them all
LOST_PEER = 75  # the exit code of a rank that left only because another had
_REFUSED = 2


class TrainingError(Exception):
    """A failure whose message says it all."""


class Refusal(TrainingError):
    """A rank refuses the job before the first step, for a fault that shows only once the model has loaded."""


def note_stop(job: Job, number: int) -> None:
    Path(job.scratch, "stopped").write_text(str(number))


def note_failure(job: Job, rank: int, error: BaseException) -> int:
    """Record why this rank fails, and return its exit code."""
    cause = explain(job, error)
    if cause is None and any(words in str(error) for words in ("by peer", "Connection closed", "Broken pipe")):
        return LOST_PEER
    if cause is None:
        traceback.print_exception(error)
        cause = f"rank {rank} failed: {type(error).__name__}: {error}"
    try:
        Path(job.scratch, f"failure-{rank}").write_text(cause, errors="backslashreplace")
    except OSError:
        print(f"error: {cause}", file=sys.stderr, flush=True)
    return _REFUSED if isinstance(error, Refusal) else 1


def explain(job: Job, error: BaseException) -> str | None:
    # The planner's refusal knows better what would fit.
    if isinstance(error, TrainingError) or (isinstance(error, MemoryError) and "memory_budget" in str(error)):
        return str(error)
    # Savers wrap the system's error in their own, or keep only its text.
    story = "".join(traceback.format_exception(error))
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in story:
        if Path(job.scratch, TRAINED).exists():
            return "out of memory while the final model was put together, which rank 0 holds whole; use a larger node"
        return f"out of memory; try {_ways_to_save_memory(job)}"
    for number, words in (
        (errno.ENOSPC, "No space left"),
        (errno.EDQUOT, "quota exceeded"),
        (errno.EFBIG, "too large"),
    ):
        if f"[Errno {number}]" in story or (words in story and "os error" in story):
            return unwritable(Path(job.options.output), OSError(number, os.strerror(number)))
    return None


def unwritable(path: Path, error: OSError) -> str:
    if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"cannot write to {path}: {error.strerror}; mend that, then give --resume"
    cause = "a file is larger than this disk or user allows" if error.errno == errno.EFBIG else "the disk is full"
    with suppress(OSError):
        cause += f" ({shutil.disk_usage(path).free / 2**30:.1f} GiB free)"
    return f"cannot write to {path}: {cause}; make room, then give --resume"


def _ways_to_save_memory(job: Job) -> str:
    options, recipe, fusion = job.options, job.recipe, Config.parse(job.recipe.fusion)
    level, ways = fusion.activations, []
    if not fusion.enabled:
        ways.append("--fuse")
    elif level == "fit":
        ways.append("a lower --memory-budget")
    elif level != LEVELS[-1]:
        ways.append(f"--activations {LEVELS[LEVELS.index(level) + 1]}")
    if recipe.micro_batch_size > 1:
        ways.append(f"--micro-batch-size {recipe.micro_batch_size // 2}")
    if recipe.engine not in ("zero3", "fsdp1", "fsdp2") and recipe.ranks > 1 and not options.qlora:
        ways.append("ZeRO stage 3 in --config" if options.config else "--engine zero3")
    ways.append("a shorter --seq-len")
    if not options.adapted:
        ways.append("--lora")
    elif not (options.qlora or options.random_init or recipe.engine == "zero3"):
        ways.append("--qlora")
    more = "more ranks" + " with --engine fsdp2" * (recipe.engine == "none")
    return ", or ".join([*ways, "a smaller --lora-rank" if options.qlora and not job.model.adapter else more])


def report(job: Job, folder: Folder, failures: dict[int, int]) -> int:
    """Say how the run ended, given the exit codes of failed ranks, and return the launcher's exit status."""
    saved = folder.saved_steps()
    resume = f"--resume goes on from step {saved[-1]}" if saved else "there is no checkpoint"
    if folder.unmerged.exists():
        resume = f"the trained adapter is safe in {folder.unmerged}, and --resume merges it"
    if job.options.overwrite and not Path(job.scratch, BEGUN).exists():
        resume = "nothing in the output folder was deleted"
    scratch = Path(job.scratch)
    if not failures and not (scratch / "stopped").exists():
        say(f"liger-dist: finished; the model is in {folder.final}")
        return 0
    if not failures:
        say(f"liger-dist: stopped; {resume}")
        return 128 + int((scratch / "stopped").read_text())
    notes = [path.read_text() for path in sorted(scratch.glob("failure-*"), key=lambda path: path.stat().st_mtime)]
    # The agent ends the others with SIGTERM once one has failed, so that signal is the least telling.
    rank, code = min(failures.items(), key=lambda it: (it[1] == -signal.SIGTERM, it[1] == LOST_PEER))
    say(f"error: {next(filter(None, notes), None) or _describe_exit(rank, code)}\nliger-dist: {resume}")
    return 128 - code if code < 0 else _REFUSED if code == _REFUSED else 1


def _describe_exit(rank: int, code: int) -> str:
    if code == LOST_PEER:
        return f"rank {rank} lost contact with another rank; the cause is in the output of that rank's node"
    if code >= 0:
        return f"rank {rank} exited with status {code}"
    hint = "; the kernel does that when the node runs out of memory" if code == -signal.SIGKILL else ""
    return f"rank {rank} was killed by signal {-code} ({signal.strsignal(-code)}){hint}"
