"""Real ranks under real engines end with the weights of one unpatched process."""

import json

import pytest

from tests.conftest import GPU
from tests.engines.support import ENGINES, launch
from tests.engines.training import CASES

# ZeRO-3 comes last, since it replaces `F.linear` for good. A machine with a GPU has the cores to run them side by side.
LAUNCHES = [[name] for name in ENGINES] if GPU else [sorted(ENGINES)]


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.gpu)], ids=["gloo", "nccl"])
@pytest.mark.parametrize("engines", LAUNCHES, ids=" ".join)
def test_weights_end_as_in_one_stock_process(ranks, engines, tmp_path):
    output = launch("tests.engines.training", tmp_path / "errors.json", *engines, ranks=ranks, timeout=1400)
    errors = json.loads((tmp_path / "errors.json").read_text())
    assert len(errors) == len(engines) * len(CASES)
    assert {case: error for case, (error, bound) in errors.items() if not error <= bound} == {}
    assert output.count("fused    loss") == len(errors)  # the report, from rank 0 alone
