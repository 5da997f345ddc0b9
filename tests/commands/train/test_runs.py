"""The command as a user starts it, and what happens to it: kills, signals, full disks, several nodes."""

import json
import re
import resource
import shutil
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.commands.train import support
from tests.commands.train.support import finish, metrics, start, weights
from tests.compare import assert_close

STEPS = 40


@pytest.fixture(scope="module")
def job(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("inputs")
    return {
        "model": support.save_model(folder / "model", tokenizer),
        "data": support.write_rows(folder / "a.jsonl", support.sample_rows(["prompt", "completion"], 50)),
        "steps": STEPS,
        "batch_size": 4,
        "micro_batch_size": 1,
        "lr": 1e-3,
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, job):
    folder = tmp_path_factory.mktemp("unbroken")
    jobs = [job | {"engine": engine, "output": str(folder / engine)} for engine in ("zero3", "fsdp2")]
    support.run_jobs(folder, jobs, ranks=2)
    return folder


def wait_for(condition, process, pause=0.001):
    deadline = time.monotonic() + 400
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(pause)


def saved(output):
    return sorted(int(path.name[5:]) for path in Path(output).glob("checkpoints/step-" + "[0-9]" * 8))


def training(output, **options):
    """Start or resume a run, and return its launcher and ranks once it has saved a new checkpoint."""
    before = saved(output)
    process = start(**options, output=output, resume=True, save_every=1, nproc_per_node=2)
    wait_for(lambda: saved(output)[-1:] > before[-1:], process, pause=0.05)
    ranks = [
        child for child in psutil.Process(process.pid).children() if "liger_dist.commands.train.rank" in child.cmdline()
    ]
    assert len(ranks) == 2
    return process, ranks


def kill_during_a_save(output, **options):
    process, ranks = training(output, **options)

    def frozen_in_a_save():
        for rank in ranks:
            rank.suspend()
        time.sleep(0.01)
        if any(path.is_file() for path in output.glob("checkpoints/step-????????.partial/**/*")):
            return True
        for rank in ranks:
            rank.resume()
        return False

    wait_for(frozen_in_a_save, process)
    for victim in (process, *ranks):
        victim.kill()
    finish(process, -signal.SIGKILL)


def fill_the_disk(output, **options):
    """Resume with a limit on the size of files that a checkpoint is past."""

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    before = saved(output)
    # Under the limit Python would leave cut-off bytecode in the environment, which breaks every later import.
    env = support.environment(PYTHONDONTWRITEBYTECODE="1")
    said = finish(start(env, small_disk, **options, output=output, resume=True, save_every=1), 1)
    assert re.search(r"error: cannot write to \S+\.(pt|distcp): a file is larger than", said), said
    assert saved(output) == before and not list(output.rglob("*.partial"))


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_same_run(output, expected, exactly=True):
    lines, reference = metrics(output), metrics(expected)
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    losses = [line["loss"] for line in reference]
    assert [line["loss"] for line in lines] == (losses if exactly else pytest.approx(losses, rel=1e-5))
    actual = weights(output / "final")
    for name, tensor in weights(expected / "final").items():
        assert_close(actual[name], tensor, 0 if exactly else 1e-5, name)


def test_zero3_killed_in_a_save_orphaned_and_out_of_disk_ends_as_an_unbroken_run(tmp_path, job, unbroken):
    kill_during_a_save(tmp_path, **job)

    process, ranks = training(tmp_path, **job)
    process.kill()
    finish(process, -signal.SIGKILL)  # this waits for the ranks too, which share its pipe
    time.sleep(0.5)
    assert not any(map(running, ranks)) and saved(tmp_path)[-1] < STEPS

    fill_the_disk(tmp_path, **job, nproc_per_node=2)
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 9')  # as a kill in mid-write leaves it
    output = finish(start(**job, output=tmp_path, resume=True, save_every=10, nproc_per_node=2))
    assert_same_run(tmp_path, unbroken / "zero3")
    assert saved(tmp_path) == [STEPS - 10, STEPS] and f"step {STEPS}/{STEPS}" in output and "tokens/s" in output
    assert not list(tmp_path.rglob("*.partial")) and not list(tmp_path.glob(".node*"))
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_fsdp2_survives_a_kill_a_dead_rank_sigterm_and_a_full_disk_and_resumes_on_fewer_ranks(tmp_path, job, unbroken):
    job, two, one = job | {"engine": "fsdp2"}, tmp_path / "two", tmp_path / "one"
    kill_during_a_save(two, **job)

    process, ranks = training(two, **job)
    killed = time.monotonic()
    ranks[1].kill()
    assert "was killed by signal 9" in finish(process, 128 + signal.SIGKILL)
    assert time.monotonic() - killed < 25 and not running(ranks[0])  # torchrun alone would wait 30 s

    process = start(**job, output=two, resume=True, nproc_per_node=2)
    wait_for(lambda: "step" in process.stdout.readline().partition(" ")[0], process)
    process.terminate()
    assert "--resume goes on from step" in finish(process, 128 + signal.SIGTERM)
    assert saved(two)[-1] == metrics(two)[-1]["step"] < STEPS

    shutil.copytree(two, one)
    finish(start(**job, output=two, resume=True, nproc_per_node=2))
    assert_same_run(two, unbroken / "fsdp2")

    fill_the_disk(one, **job)
    finish(start(**job, output=one, resume=True))
    assert_same_run(one, unbroken / "fsdp2", exactly=False)


def test_two_nodes_equal_one(tmp_path, job, unbroken):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = job | {"output": tmp_path, "nnodes": 2, "master_addr": "127.0.0.1", "master_port": port, "save_every": 20}
    nodes = [start(**options, node_rank=node) for node in (0, 1)]
    try:
        for node in nodes:
            finish(node)
    finally:
        nodes[1].kill()
    assert_same_run(tmp_path, unbroken / "zero3")
    record = json.loads((tmp_path / "checkpoints" / f"step-{STEPS:08}" / "checkpoint.json").read_text())
    assert (record["format"], record["step"], record["ranks"]) == (4, STEPS, 2)


@pytest.mark.gpu
def test_the_command_trains_a_new_model_on_the_gpu(tmp_path, job):
    flags = {"model": job["model"], "random_init": True, "seq_len": 128, "steps": 20, "lr": 3e-3, "nproc_per_node": 1}
    finish(start(support.environment(gpu=True), **flags, output=tmp_path))
    lines = metrics(tmp_path)
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.5
    assert 0 < lines[-1]["peak_memory_bytes"] < torch.cuda.get_device_properties(0).total_memory
