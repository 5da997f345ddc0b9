import json

from tests.engines.post_training import CASES
from tests.engines.support import launch


def test_dpo_and_distillation_end_with_the_weights_of_one_stock_process(tmp_path):
    launch("tests.engines.post_training", tmp_path / "errors.json")
    errors = json.loads((tmp_path / "errors.json").read_text())
    assert len(errors) == len(CASES)
    assert {case: error for case, error in errors.items() if not error <= 1e-4} == {}
