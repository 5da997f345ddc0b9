"""What `fit` and `plan` count for each optimizer, against the bytes that it holds."""

import pytest
import torch
import transformers

from liger_dist.engines.optimizers import described
from liger_dist.optim import CompactAdamW
from tests.planner.test_plan import GIB, LLAMA_8B, entry, llama_config, plan

CPU, PARAMETERS = torch.device("cpu"), 8_030_261_248


def eight_bit(matrices, vectors):
    return [pytest.importorskip("bitsandbytes").optim.AdamW8bit(matrices + vectors)]


OPTIMIZERS = {
    "compact": lambda matrices, vectors: [CompactAdamW(matrices + vectors)],
    "torch's Adafactor": lambda matrices, vectors: [torch.optim.Adafactor(matrices + vectors)],
    "transformers' Adafactor": lambda matrices, vectors: [transformers.Adafactor(matrices + vectors, beta1=0.9)],
    "Muon beside AdamW": lambda matrices, vectors: [
        torch.optim.Muon(matrices[1:]),
        torch.optim.AdamW(matrices[:1] + vectors),
    ],
    "8-bit Adam": eight_bit,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fit_knows_the_state_before_the_first_step_and_after_it(name):
    matrices, vectors = ([torch.randn(shape, dtype=torch.bfloat16) for _ in range(3)] for shape in ((256, 256), 256))
    for weight in matrices + vectors:
        weight.grad = torch.randn_like(weight)
    optimizers = OPTIMIZERS[name](matrices, vectors)
    before = described(optimizers, CPU).slots
    for optimizer in optimizers:
        optimizer.step()
    states = [it for optimizer in optimizers for state in optimizer.state.values() for it in state.values()]
    held = sum(it.nbytes for it in states if torch.is_tensor(it)) / sum(it.nbytes for it in matrices + vectors)
    assert [before, described(optimizers, CPU).slots] == pytest.approx([held, held], abs=0.04)


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    llama_config(LLAMA_8B).save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.mark.parametrize(
    ("flags", "weights", "state"),
    [
        ("--engine fsdp2 --compact-optimizer", 2, 3.125),
        ("--engine zero3 --compact-optimizer", 2, 3.125),
        ("--engine zero2 --compact-optimizer", 2, 5.125),
        ("--compact-optimizer", 2, 3.125),
        ("--engine fsdp1 --compact-optimizer", 2, 3.125),
        ("--engine fsdp2 --optimizer adamw-bf16", 2, 4),
        ("--optimizer adamw-8bit", 2, 2.03),
        ("--optimizer adafactor", 2, 0),
        ("--engine zero3 --optimizer adafactor", 2, 8),
        ("--engine fsdp2 --optimizer muon", 4, 4.52),
    ],
)
def test_plan_counts_it(llama_8b, flags, weights, state):
    result, rows = plan(llama_8b, f"--seq-len 2048 --gpu-memory 400GiB {flags}")
    found = [float(rows[part][0]) * GIB / PARAMETERS for part in ("weights", "optimizer")]
    assert found == pytest.approx([weights, state], abs=0.01)
    assert entry(result).get("compact_optimizer", False) == ("compact" in flags)


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        ("--seq-len 2048 --engine zero3", "--compact-optimizer"),
        ("--seq-len 32768 --engine zero3 --gpus 8 --micro-batch-size 32", "--micro-batch-size"),
        ("--seq-len 2048 --engine fsdp2 --gpu-memory 24GiB", "--gpus 8 --compact-optimizer"),
    ],
)
def test_when_nothing_fits_plan_names_a_change_that_does(llama_8b, flags, change):
    result, _ = plan(llama_8b, flags)
    named = result.stdout.partition("The cheapest change that fits is ")[2].partition(".\n")[0]
    assert result.exit_code == 1 and named.startswith(change), result.stdout
    assert plan(llama_8b, f"{flags} {named}")[0].exit_code == 0


@pytest.mark.parametrize(("flags", "cause"), [("--lora", "adapters have little"), ("--optimizer muon", "not of muon")])
def test_plan_refuses_a_compact_optimizer_that_would_not_run(llama_8b, flags, cause):
    assert cause in str(plan(llama_8b, f"--seq-len 64 --compact-optimizer {flags}")[0].exception)
