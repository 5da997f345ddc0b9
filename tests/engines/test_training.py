"""Real ranks under real engines end with the weights of one unpatched process."""

import json

import pytest

from tests.engines.support import ENGINES, launch
from tests.engines.training import CASES


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.gpu)], ids=["gloo", "nccl"])
@pytest.mark.parametrize("engine", ENGINES)
def test_weights_end_as_in_one_stock_process(engine, ranks, tmp_path):
    output = launch("tests.engines.training", tmp_path / "errors.json", engine, ranks=ranks)
    errors = json.loads((tmp_path / "errors.json").read_text())
    assert len(errors) == len(CASES)
    assert {case: error for case, (error, bound) in errors.items() if not error <= bound} == {}
    assert output.count("fused    loss") == len(CASES)  # the report, from rank 0 alone
