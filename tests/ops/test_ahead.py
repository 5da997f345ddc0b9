"""Kernels are compiled side by side before the first step launches them."""

import errno
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from triton.runtime import build

import liger_dist
from liger_dist import ops
from liger_dist.head import warm_up as head_warm_up
from liger_dist_kernels import ahead, runtime
from tests.support import batch, step, tiny, with_lora


def test_a_launch_that_is_collected_runs_nothing(triton_device, monkeypatch):
    started, x = [], torch.ones(4, 32, device=triton_device)
    ops.swiglu(x, x)
    monkeypatch.setattr(ahead, "start", lambda kernel, *_: started.append(kernel))
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    with ahead.collecting():
        assert not ops.swiglu(x, x).any()
    assert len(started) == 1 and ops.swiglu(x, x).all()


class Kernel:
    """It notes in `events` when it is hashed and compiled, and with `until` its compilation waits."""

    params = ()

    def __init__(self, name, events, gluon=False, until=lambda: None):
        self.fn, self.events = SimpleNamespace(__module__="", __name__=name), events
        self.is_gluon, self.until = lambda: gluon, until

    @property
    def cache_key(self):
        self.events.append((self.fn.__name__, threading.current_thread()))

    def warmup(self, grid):
        self.until()
        self.events.append("compiled")
        return {(1, 1, 1): None}


@pytest.fixture
def events(monkeypatch, tmp_path):
    """What happens in a process in which Triton has not been set up, and eight threads compile."""
    events = []

    def slowly(*_):
        time.sleep(0.05)
        events.append("set up")
        return Mock()

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ahead, "_jobs", {})
    monkeypatch.setattr(ahead, "_pool", ThreadPoolExecutor(8))
    for name in ("hash_triton", "_build_driver"):
        monkeypatch.setattr(ahead, name, cache(getattr(ahead, name).__wrapped__))
    monkeypatch.setattr(ahead, "driver", Mock())
    monkeypatch.setattr(ahead.card, "fit", lambda kernel, device, args, tuned: tuned)
    monkeypatch.setattr(ahead, "make_backend", slowly)
    monkeypatch.setattr(ahead.triton_cache, "triton_key", slowly)
    return events


def test_triton_is_set_up_once_and_hashes_the_kernels_in_the_order_of_their_launches(events):
    caller = threading.current_thread()
    for name in "abcd":
        ahead.start(Kernel(name, events, gluon=name == "c"), -1, (), {})
    for job in ahead._jobs.values():
        job.result()
    assert [it for it in events if type(it) is tuple] == [(name, caller) for name in "abcd"]
    assert [it for it in events if type(it) is str] == ["set up"] * 2 + ["compiled"] * 4


def test_a_kernel_in_gluon_does_not_queue_behind_the_others(events):
    free = threading.Event()
    for name in "abcdefghijkl":
        ahead.start(Kernel(name, [], until=free.wait), -1, (), {})
    ahead.start(Kernel("gemm", events, gluon=True), -1, (), {})
    try:
        [*ahead._jobs.values()][-1].result(timeout=60)
    finally:
        free.set()
    assert events[-1] == "compiled"


FORK = multiprocessing.get_context("fork")


@pytest.fixture
def forked():
    """Runs a function in a forked process, as a data loader does, and ends it after the test."""
    children = []

    def forked(function):
        children.append(child := FORK.Process(target=function))
        child.start()
        return child

    yield forked
    for child in children:
        child.kill()
        child.join()


def compile_one(events, **options):
    ahead.start(kernel := Kernel("a", events, **options), -1, (), {})
    return kernel


def compiles_in_time(events):
    compile_one(events)
    return not wait(ahead._jobs.values(), 20).not_done and events[-1] == "compiled"


@pytest.mark.parametrize("end", ["finishes", "dies"])
def test_a_rank_waits_for_another_but_not_for_its_data_worker(end, events, forked):
    holding, release = FORK.Semaphore(0), FORK.Semaphore(0)
    worker_waits, worker_may_end = os.pipe()

    def rank():
        with ahead._one_rank_at_a_time("name"):
            if not os.fork():
                os.close(worker_may_end)
                os.read(worker_waits, 1)
                os._exit(0)
            holding.release()
            release.acquire()
            if end == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
        release.acquire()

    def take():
        with ahead._one_rank_at_a_time("name"):
            pass

    forked(rank)
    try:
        assert holding.acquire(timeout=20)
        taken = ahead._pool.submit(take)
        assert wait([taken], 0.3).not_done
        release.release()
        taken.result(20)
    finally:
        os.close(worker_may_end), os.close(worker_waits)


@pytest.mark.parametrize("error", [errno.EAGAIN, errno.EACCES, errno.ENOLCK])
def test_a_lock_that_never_comes_free_or_does_not_exist_stops_nothing(error, events, monkeypatch):
    monkeypatch.setattr(ahead, "_PATIENCE", 0.1)
    monkeypatch.setattr(ahead.fcntl, "lockf", Mock(side_effect=OSError(error, os.strerror(error))))
    assert compiles_in_time(events)


def test_a_fork_waits_for_the_compilations(events, forked):
    compile_one(events, until=lambda: time.sleep(0.2))
    forked(lambda: None)
    assert events[-1] == "compiled"


def test_a_forked_child_waits_for_none_of_its_parents_threads(events, forked, monkeypatch):
    def child():
        assert not ahead.finish(kernel, -1, (), {}) and compiles_in_time([])

    free = threading.Event()
    monkeypatch.setattr(ahead, "_PATIENCE", 0.01)
    monkeypatch.setattr(ahead, "_pool", ThreadPoolExecutor(3))
    kernel = compile_one(events, until=free.wait)
    try:
        (process := forked(child)).join(30)
        assert process.exitcode == 0
    finally:
        free.set()


@pytest.mark.parametrize(("gpu", "enabled"), [(True, True), (True, False), (False, True)])
def test_apply_starts_tritons_hash_where_a_gpu_is_in_use_and_builds_no_driver(events, gpu, enabled, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: gpu)
    for _ in range(2):
        liger_dist.apply(tiny(), enabled)
    ahead._pool.shutdown()
    assert events == ["set up"] * (gpu and enabled) and not ahead._build_driver.cache_info().currsize


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "olmo2"])
def test_going_through_the_blocks_and_the_head_beforehand_leaves_no_gradient(triton_device, kind, lora, monkeypatch):
    model = (with_lora(tiny(kind)) if lora else tiny(kind)).to(triton_device)
    inputs, runs = batch(1, 5, device=triton_device), []
    for module in ("layers.plan", "head.warm_up"):
        monkeypatch.setattr(f"liger_dist.{module}.compile_ahead", lambda run, _: runs.append(run()))
    liger_dist.apply(model)
    model(**inputs)
    head_warm_up.warm_up(model.get_output_embeddings(), inputs["labels"])
    assert len(runs) >= 2 and all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_every_kernel_of_a_step_is_foreseen(kind, monkeypatch):
    model, foreseen, finish = tiny(kind).to("cuda", torch.bfloat16), [], ahead.finish
    monkeypatch.setattr(ahead, "_jobs", {})
    monkeypatch.setattr(runtime, "_compiled", {})
    monkeypatch.setattr(
        ahead, "finish", lambda kernel, *call: foreseen.append((kernel.__name__, finish(kernel, *call)))
    )
    liger_dist.apply(model)
    step(model, **batch(2, 13, device="cuda"))
    assert all(job.exception() is None for job in ahead._jobs.values())
    # The strides of the gradients that RoPE gets are attention's choice.
    assert len(ahead._jobs) > 8 and {name for name, known in foreseen if not known} <= {"_rotate"}


@pytest.mark.gpu
def test_the_first_step_draws_the_dropout_of_any_other():
    model = with_lora(tiny().cuda(), lora_dropout=0.3)
    liger_dist.apply(model)
    (_, first), (_, second) = (step(model, **batch(device="cuda")) for _ in range(2))
    torch.testing.assert_close(first, second)


def test_launchers_of_one_name_never_share_a_module(tmp_path, monkeypatch):
    def launcher(number):
        source = f"""#include <Python.h>
        static PyObject *launch(PyObject *self, PyObject *args) {{ return PyLong_FromLong({number}); }}
        static PyMethodDef methods[] = {{{{"launch", launch, METH_VARARGS, ""}}, {{NULL}}}};
        static PyModuleDef module = {{PyModuleDef_HEAD_INIT, "__launcher", NULL, -1, methods}};
        PyMODINIT_FUNC PyInit___launcher(void) {{ return PyModule_Create(&module); }}"""
        return build.compile_module_from_src(source, "__launcher")

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    modules = [launcher(number) for number in (1, 2, 1, 2)]  # as if four threads had not yet read `launch`
    assert [it.launch() for it in modules] == [1, 2, 1, 2]
