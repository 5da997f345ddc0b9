"""The process that the user started: it checks the job, runs torchrun's agent, and says how the run ended."""

import json
import logging
import os
import shutil
import signal
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from liger_dist.commands.train import outcome, resume
from liger_dist.commands.train.data.examples import SIDES
from liger_dist.commands.train.data.preview import described, show
from liger_dist.commands.train.folder import Folder
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.options import Options
from liger_dist.commands.train.peers import STOP_SIGNALS
from liger_dist.commands.train.prepare import Inputs, prepare
from liger_dist.commands.train.recipe import local_ranks
from liger_dist.report import say


def launch(options: Options) -> int:
    """Run the job, and return the exit status."""
    if options.preview:
        return _preview(options)
    if options.dry_run:
        return _dry_run(options)
    folder = Folder(options.output)
    owner = options.node_rank == 0
    with ExitStack() as stack:
        if owner:
            stack.enter_context(folder.locked())
            folder.check_free(options)
        # Beside the output and not in /tmp, which is often small, or memory. A killed run leaves one behind.
        scratch = folder.path / f".node-{options.node_rank}"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        job, _, _ = prepare(options, scratch)
        if owner:
            job = resume.resumed(job, folder)
            folder.sweep()
        failures = _run_ranks(job)
        if owner:
            folder.sweep()
            _plot(folder)
        return outcome.report(job, folder, failures)


def _dry_run(options: Options) -> int:
    with TemporaryDirectory() as scratch:
        job, data, tokenizer = prepare(options, Path(scratch))
    print(f"{job.steps:,} steps with a batch of {job.recipe.batch_size}")
    for label, tokens in zip(SIDES if options.pairs else ("sequence",), data.first, strict=True):
        print(f"first {label}, with [[ ]] round what is trained on:\n{show(tokens, tokenizer)}")
    return 0


def _preview(options: Options) -> int:
    """Reads little more of the data than it shows."""
    inputs = Inputs(options, resume.earlier_run(options).origin)
    encoder, tokenizer = inputs.encoding.encoder(inputs.encoding), inputs.encoding.tokenizer
    for index, tokens in enumerate(islice(encoder.sequences(inputs.source(options.data)), options.preview)):
        if options.json:
            print(json.dumps(described(tokens, tokenizer)))
        else:
            label = f"pair {index // 2 + 1}, {SIDES[index % 2]}" if options.pairs else f"example {index + 1}"
            print(f"{label}, with [[ ]] round what is trained on:\n{show(tokens, tokenizer)}\n")
    if encoder.summary.notes:
        say("\n".join([f"in the first {encoder.summary.rows:,} rows:", *str(encoder.summary).splitlines()[1:]]))
    return 0


def _run_ranks(job: Job) -> dict[int, int]:
    """Returns the exit codes of the ranks that failed."""
    options, ranks = job.options, local_ranks(job.options)
    if options.nnodes == 1:
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    else:
        meeting = [f"--{flag}={getattr(options, flag)}" for flag in ("node_rank", "master_addr", "master_port")]
    arguments = [
        *meeting,
        f"--nnodes={options.nnodes}",
        f"--nproc-per-node={ranks}",
        f"--log-dir={job.scratch}/torchrun",
        # The agent kills ranks 30 s after a signal that it handles, and a large checkpoint takes longer than that.
        "--signals-to-handle=SIGQUIT",
        *("--module", "liger_dist.commands.train.rank", str(job.write()), str(os.getpid())),
    ]
    threads = max(1, torch.get_num_threads() // ranks)
    os.environ.setdefault("OMP_NUM_THREADS", str(min(threads, 8) if torch.cuda.is_available() else threads))
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    _forward_signals()
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except ChildFailedError as error:
        return {rank: failure.exitcode for rank, failure in error.failures.items()}
    except torch.distributed.DistError as error:
        cause = str(error).partition("\n")[0]
        raise OSError(f"the ranks could not meet; check --master-addr and --master-port: {cause}") from error
    return {}


def _forward_signals() -> None:
    interrupted = False

    def forward(number: int, frame: object) -> None:
        nonlocal interrupted
        ranks = []
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                ranks += [child] if "liger_dist.commands.train.rank" in child.cmdline() else []
        at_once, interrupted = not ranks or (interrupted and number == signal.SIGINT), True
        for rank in ranks:
            with suppress(psutil.Error):
                rank.send_signal(signal.SIGKILL if at_once else number)
        if at_once:
            raise SystemExit(128 + number)
        with suppress(OSError, RuntimeError):  # the terminal has gone, or this interrupts a write to it
            say("liger-dist: stopping after this step, with a checkpoint (Ctrl-C stops at once)")

    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # under nohup, for one
            signal.signal(number, forward)


def _plot(folder: Folder) -> None:
    from liger_dist.commands.train.plot import plot

    try:
        plot({"": folder.metrics}, folder.plot)
    except OSError as error:  # a full disk must not hide how the run ended
        say(f"note: no loss plot: {error}")
