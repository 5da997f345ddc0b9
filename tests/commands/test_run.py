"""`liger-dist run`, the scripts in launch/, and the hooks that they install."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from liger_dist.commands import run as launcher
from tests.engines.support import ROOT, environment, free_port, launch

TORCHRUN = ROOT / "launch/torchrun.sh"
SCRIPT = """
import json, os, signal, sys, time
from pathlib import Path

import neighbour

rank, action = os.environ.get("RANK", "0"), sys.argv[1]
facts = {"argv": sys.argv[1:], "name": __name__, "world": os.environ.get("WORLD_SIZE"), "pid": os.getpid()}
facts["heavy"] = [name for name in ("deepspeed", "transformers", "triton") if name in sys.modules]
if action == "sum":
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(int(rank) + 1))
    facts["sum"] = total.item()
    dist.destroy_process_group()
if action == "fuse":
    import torch
    from liger_dist.fuse.apply import report_of

    class Classifier(torch.nn.Linear):
        def forward(self, x, labels): ...

    torch.distributed.init_process_group("gloo")
    model = Classifier(2, 2)
    model.norm = torch.nn.LayerNorm(2)
    model.other = torch.nn.RMSNorm(2)
    torch.nn.parallel.DistributedDataParallel(model)
    facts["fused"] = report_of(model).fused
    torch.distributed.destroy_process_group()


def leave(*_):
    Path(f"stopped{rank}").touch()
    sys.exit(0)


signal.signal(signal.SIGTERM, leave)
Path(f"part{rank}").write_text(json.dumps(facts))
os.rename(f"part{rank}", f"rank{rank}.json")
if action == "fail" and rank == "1":
    sys.exit(7)
if action == "raise":
    raise ValueError("the script's own")
if action in ("fail", "wait"):
    time.sleep(600)
"""


@pytest.fixture
def start(tmp_path):
    """Starts a command in a folder that has `job/script.py`."""
    (tmp_path / "job").mkdir()
    (tmp_path / "job/script.py").write_text(SCRIPT)
    (tmp_path / "job/neighbour.py").touch()
    processes = []

    def start(*command, **more):
        env = environment(PYTHON=sys.executable, **more)
        processes.append(subprocess.Popen(map(str, command), env=env, cwd=tmp_path, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()


def finish(process, status=0):
    said = process.communicate(timeout=300)[1]
    assert process.returncode == status, said
    return said


def facts(folder, rank=0):
    return json.loads((folder / f"rank{rank}.json").read_text())


def test_two_nodes_meet_and_the_script_gets_its_arguments(start, tmp_path):
    arguments = ["sum", "two words", "", "--fuse", "--nproc-per-node", "9", "--help", "--", "-m", "*"]
    place = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    for node in [start(TORCHRUN, *place, "--node-rank", node, "job/script.py", *arguments) for node in range(2)]:
        finish(node)
    for rank in range(2):
        expected = {"argv": arguments, "name": "__main__", "world": "2", "sum": 3, "heavy": []}
        assert facts(tmp_path, rank).items() >= expected.items()


def test_it_ends_with_the_status_of_the_rank_that_failed(start):
    process = start(TORCHRUN, "--nproc-per-node", 2, "--master-port", free_port(), "job/script.py", "fail")
    assert "rank 1 ended with: status 7" in finish(process, 7)


def test_sigterm_reaches_every_rank(start, tmp_path):
    process = start(TORCHRUN, "--nproc-per-node", 2, "--master-port", free_port(), "job/script.py", "wait")
    while len(list(tmp_path.glob("rank*.json"))) < 2:
        assert process.poll() is None
        time.sleep(0.1)
    process.terminate()
    finish(process, 128 + signal.SIGTERM)
    for rank in range(2):
        assert (tmp_path / f"stopped{rank}").exists() and not psutil.pid_exists(facts(tmp_path, rank)["pid"])


def test_the_slurm_example_starts_a_launcher_on_each_node(start, tmp_path):
    stubs = {
        "scontrol": '[ "$*" = "show hostnames node[1-2]" ] && printf "127.0.0.1\\nsecond\\n"',
        "srun": 'while [[ $1 == -* ]]; do shift; done; "$@" & "$@" && wait $!',
    }
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_NODELIST": "node[1-2]", "JOB_NUM_NODES": "2", "GPUS_ON_NODE": "1", "JOB_ID": "42"}
    env = {f"SLURM_{name}": value for name, value in slurm.items()}
    env |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": str(free_port())}
    finish(start("bash", ROOT / "launch/slurm.sbatch", "--local-addr", "127.0.0.1", "job/script.py", "sum", **env))
    assert [facts(tmp_path, rank)["sum"] for rank in range(2)] == [3, 3]


@pytest.mark.parametrize("norm", [True, False])
def test_in_place_runs_a_module_with_the_options(start, tmp_path, norm):
    rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    (tmp_path / "neighbour.py").touch()
    options = ["--in-place", "--fuse-options", json.dumps({"norm": norm})]
    process = start(TORCHRUN, *options, "-m", "job.script", "fuse", **rank)
    finish(process)
    assert facts(tmp_path)["pid"] == process.pid and bool(facts(tmp_path)["fused"]) == norm


def test_in_place_keeps_the_traceback_of_the_script(start):
    assert "Traceback" in finish(start(TORCHRUN, "--in-place", "job/script.py", "raise"), 1)


def test_a_bad_config_is_one_error_before_any_rank_starts(start, tmp_path):
    (tmp_path / "ds.json").write_text('{"liger_dist": {"activations": "laer"}}')
    said = finish(start(TORCHRUN, "--nproc-per-node", 2, "job/script.py", "sum", "--deepspeed=ds.json"), 2)
    assert said.count("ds.json: bad liger_dist options") == 1 and '"layer"?' in said and "Traceback" not in said
    assert not list(tmp_path.glob("rank*"))


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["--fuse-options", '{"los": true}', __file__], 'did you mean "loss"'),
        (["--fuse-options", '{"train_batch_size": 1, "zero_optimization": {}}', __file__], "unknown key"),
        (["--fuse-options", "missing.json", __file__], "does not exist"),
        (["--no-python", "true"], "starts no Python"),
        (["--in-place", "--nproc-per-node", "2", __file__], "--nproc-per-node would do nothing"),
        (["missing.py"], "missing.py does not exist"),
    ],
)
def test_bad_flags_start_nothing(arguments, cause):
    with pytest.raises((ValueError, OSError), match=cause):
        launcher.run(arguments)


@pytest.mark.parametrize("order, ranks", [("before", 1), ("after", 2)])
def test_install_before_or_after_importing_deepspeed(order, ranks, tmp_path):
    launch("tests.engines.hooks", tmp_path, order, ranks=ranks)
    expected = {
        "entry": ("mlp", "fused    loss"),
        "off": (None, "0 fused"),
        "no entry": (None, 'add "liger_dist": true'),
        "misspelt": ("error", 'did you mean "activations"'),
        "nothing to fuse": (None, "no loss to fuse"),
        "strict": ("error", '"strict" is set'),
        "applied": ("layer", "fused    loss"),
        "fsdp": (None, "pass --fuse"),
    }
    if order == "after":
        expected |= {"initialize": ("lean", "fused    loss"), "hjson": ("layer", "fused    loss")}
        assert facts(tmp_path)["not installed"][0] is None
    for rank in range(ranks):
        for case, (level, words) in expected.items():
            found, said = facts(tmp_path, rank)[case]
            assert (found, said.count(words)) == (level, int(rank == 0 or level == "error")), (case, rank, said)
