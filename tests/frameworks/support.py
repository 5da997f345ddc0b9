"""Run another trainer's code in fresh processes, with and without us, and record what its optimizer is given."""

import gc
import ipaddress
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib.machinery import PathFinder
from typing import NamedTuple
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import liger_dist
from liger_dist.ops._chunks import Loop
from tests.compare import assert_close
from tests.engines.support import free_port

_OFFLINE = {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled", "CUDA_VISIBLE_DEVICES": ""}


class Step(NamedTuple):
    gradients: list  # as arrays
    head_runs: int  # of our loop over the chunks of the logits
    fused: set[str]
    notes: list[str]


def install_as_ray_does():
    """From the name in a worker's `runtime_env`."""
    from ray._private.runtime_env.setup_hook import load_and_execute_setup_hook_module

    assert load_and_execute_setup_hook_module("liger_dist.install") is None


def stand_in():
    """With Liger hidden, since the tests' environment has it."""
    find = PathFinder.find_spec
    PathFinder.find_spec = lambda name, *rest: None if name == "liger_kernel" else find(name, *rest)
    liger_dist.compat.install()


def _refuse_other_hosts(event, arguments):
    is_internet = event == "socket.connect" and isinstance(arguments[1], tuple)
    host = arguments[1][0] if is_internet else arguments[0] if event == "socket.getaddrinfo" else None
    if host not in (None, "localhost") and not (host[0].isdigit() and ipaddress.ip_address(host).is_loopback):
        raise OSError(f"the tests do not call {host}")


def _rank(job, folder, turn_on, variables):
    os.environ |= variables
    os.chdir(folder)
    sys.addaudithook(_refuse_other_hosts)
    steps = []

    def record(optimizer, *_):
        if type(optimizer).__module__.startswith("torch."):  # and not a wrapper round that
            found = (it.grad for group in optimizer.param_groups for it in group["params"] if it.grad is not None)
            gradients = [getattr(it, "_local_tensor", it).numpy().copy() for it in found]
            reports = [it for it in gc.get_objects() if type(it) is liger_dist.Report]
            fused = {kind for it in reports for kind in it.fused.values()}
            steps.append(Step(gradients, loop.call_count, fused, [note for it in reports for note in it.notes]))
            loop.reset_mock()
            for report in reports:
                report.notes.clear()

    torch.compiler.set_stance(force_backend="eager")  # their entropy is compiled, and Inductor would take minutes
    gc.freeze()
    register_optimizer_step_post_hook(record)
    if turn_on:
        turn_on()
    with mock.patch.object(Loop, "run", autospec=True, side_effect=Loop.run) as loop:
        job(folder, liger=turn_on is stand_in)
    return steps


def run(job, folder, turn_on=None, ranks=1):
    """The steps of all ranks. Hooks and the trainers' own patches last for good, so no process is used twice."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.trainer", "datasets", "peft", __name__])
    others = set(context.active_children())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    each = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)] if ranks > 1 else [{}]
    with mock.patch.dict(os.environ, _OFFLINE, HF_HOME=str(folder)), ProcessPoolExecutor(ranks, context) as pool:
        results = [pool.submit(_rank, job, folder, turn_on, variables) for variables in each]
        try:
            for result in as_completed(results, timeout=600):
                result.result()
        finally:  # a rank that waits for one that has failed would wait for ever
            for process in set(context.active_children()) - others:
                process.kill()
        return [step for result in results for step in result.result()]


def assert_same_gradients(found, right):
    assert len(found) == len(right) > 0
    for number, (ours, stock) in enumerate(zip(found, right, strict=True)):
        assert not stock.fused and not stock.head_runs and any(it.any() for it in stock.gradients)
        for index, pair in enumerate(zip(ours.gradients, stock.gradients, strict=True)):
            assert_close(*map(torch.from_numpy, pair), 2e-5, f"gradient {index} of step {number}")
