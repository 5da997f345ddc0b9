"""The process group of a rank, requests to stop, and its exit when another process has died."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from liger_dist._internals.engines import skip_cpu_all_reduce
from liger_dist.commands.train.outcome import LOST_PEER

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_HEARTBEAT = 0.25  # seconds
_HEARTBEAT_TIMEOUT = timedelta(minutes=5)  # after which a node that neither answers nor hangs up counts as dead
_COLLECTIVE_TIMEOUT = timedelta(
    hours=2
)  # ranks wait this long for one that is alive: downloading, or writing the model


def exit_with_launcher(launcher: int) -> None:
    """Exit when the launcher dies. torchrun gives each rank its own session, so the ranks would go on training."""

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(_HEARTBEAT)
        os._exit(LOST_PEER)

    threading.Thread(target=watch, daemon=True).start()


def join_deepspeed() -> None:
    """Make DeepSpeed use the process group that this rank already has."""
    import deepspeed

    skip_cpu_all_reduce(deepspeed)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)


class Peers:
    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.signal = 0  # the one that asked this rank to stop
        if torch.cuda.is_available():
            self.device = torch.device("cuda", self.local_rank)
            torch.cuda.set_device(self.device)
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()

    def defer_signals(self) -> None:
        """From now on a signal is a request, which the ranks answer together between steps."""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, frame: setattr(self, "signal", number))

    def reduce(self, values: list[float], op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, op)
        return tensor.tolist()

    def barrier(self) -> None:
        self.reduce([0])

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.ranks
        dist.all_gather_object(values, value)
        return values

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Leave as soon as any rank has died, on any node.

        NCCL waits for a dead peer until its timeout, and gloo notices the closed socket at once. So a thread keeps up a
        heartbeat over gloo, until every rank has said that it is done.
        """
        if self.ranks == 1:
            yield
            return
        group, done = dist.new_group(backend="gloo", timeout=_HEARTBEAT_TIMEOUT), threading.Event()

        def heartbeat() -> None:
            everyone = torch.zeros(1)
            while not everyone.item():
                time.sleep(_HEARTBEAT)
                try:
                    dist.all_reduce(everyone.fill_(done.is_set()), dist.ReduceOp.MIN, group)
                except RuntimeError:
                    os._exit(LOST_PEER)

        thread = threading.Thread(target=heartbeat, daemon=True)
        thread.start()
        yield
        done.set()
        thread.join()
