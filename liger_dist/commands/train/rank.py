"""What torchrun starts: `python -m liger_dist.commands.train.rank JOB LAUNCHER_PID`."""

import atexit
import os
import signal
import sys
import threading
import warnings
from pathlib import Path

import torch.distributed as dist

from liger_dist.commands.train import outcome
from liger_dist.commands.train.job import Job
from liger_dist.commands.train.peers import Peers, exit_with_launcher


def main(path: str, launcher: str) -> int:
    exit_with_launcher(int(launcher))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training starts there is nothing to save
    warnings.simplefilter("ignore", FutureWarning)  # what the libraries tell each other, once for each rank
    job, finished = Job.read(Path(path)), threading.Event()
    # This runs after the exit handlers of the engines and trackers. While Python itself shuts down, a thread of gloo's
    # that still lets go of a tensor would abort a rank whose work is done.
    atexit.register(lambda: _leave(0) if finished.is_set() else None)
    try:
        peers = Peers()
        with peers.watched():
            from liger_dist.commands.train.loop import run  # slow to import, so only now that failures are noticed

            if stopped_by := run(job, peers):
                outcome.note_stop(job, stopped_by)
        dist.destroy_process_group()
    except BaseException as error:  # torch's CheckpointException is no Exception
        # An orderly exit would wait for collectives that will never finish.
        _leave(outcome.note_failure(job, int(os.environ["RANK"]), error))
    finished.set()
    return 0


def _leave(status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
