import json

import pytest
import torch

from tests.engines.support import launch
from tests.integrations.sharded_trl import CASES

pytest.importorskip("trl"), pytest.importorskip("datasets")


def test_trainers_that_read_logits_log_the_same_losses_and_gradient_norms_under_sharding(tmp_path):
    launch("tests.integrations.sharded_trl", tmp_path, ranks=1 if torch.cuda.is_available() else 2)
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results) == len(CASES)
    for case, runs in results.items():
        stock, fused = runs["None"], runs["before"]
        assert fused["logs"] == pytest.approx(stock["logs"], rel=2e-4, abs=2e-5), case
        assert (stock["calls"], fused["calls"]) == ([], ["run"]), case
