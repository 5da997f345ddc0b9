"""Sequence and tensor parallelism on real ranks."""

import subprocess
import sys

import pytest
import torch

from tests.engines.support import ROOT, environment, launch


def test_the_loss_over_a_split_vocabulary_is_that_over_the_whole():
    launch("tests.engines.split_loss", ranks=3)


def test_two_ranks_that_split_the_sequence_or_the_weights_update_as_one_process_does():
    launch("tests.engines.parallel", "Zero3", "Fsdp2", "TpPlan", "Context", "AutoTp", "Ulysses")


def test_four_ranks_that_also_split_the_data_update_as_one_process_does():
    launch("tests.engines.parallel", "TpPlan", "Context", "AutoTp", "Ulysses", ranks=4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="gloo has no all-to-all on a GPU")
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_that_split_the_experts_update_as_one_process_does(ranks):
    pytest.importorskip("transformers.distributed.expert_parallel")
    pytest.importorskip("deepspeed.module_inject.auto_ep_layer")
    launch("tests.engines.split_experts", ranks=ranks)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on GPUs it goes on to time the 1B model")
def test_the_benchmark_of_the_engines_finds_each_right():
    command = [sys.executable, "-m", "benchmarks.sharded"]
    done = subprocess.run(command, env=environment(), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("| yes") == 7, done.stdout + done.stderr[-6000:]
