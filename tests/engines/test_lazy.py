import json

from tests.engines.lazy import CASES, FOLLOWED
from tests.engines.support import launch


def test_scripts_that_read_the_logits_end_with_the_weights_of_one_stock_process(tmp_path):
    launch("tests.engines.lazy", tmp_path / "result.json")
    result = json.loads((tmp_path / "result.json").read_text())
    assert len(result["errors"]) == len(CASES) + 3
    assert {case: error for case, error in result["errors"].items() if not error <= 1e-4} == {}
    assert result["lazy"] == [True] * len(CASES) * len(FOLLOWED)
    weight, padding = result["refusals"]
    assert "skip_logits=False" in weight and '"unpad": false' in padding
