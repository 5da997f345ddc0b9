import pytest

from tests.engines.support import launch
from tests.graphs.support import GPU

# ZeRO-3 comes last, since it replaces `F.linear` for good.
ENGINES = ("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.gpu)], ids=["gloo", "nccl"])
def test_each_engine(ranks):
    engines = [it for it in ENGINES if not (GPU and ranks == 2 and it == "fsdp2")]  # gloo lacks its CUDA collectives
    output = launch("tests.graphs.ranks", *engines, ranks=ranks)
    assert all(output.count(f"{name} holds") == ranks for name in engines)
