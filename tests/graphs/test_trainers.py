import pytest

from tests.integrations.test_trl import logs_of
from tests.support import noted


@pytest.mark.parametrize("job", ["sft", "sft, packing", "dpo", "dpo, full, weighted", "kto", "grpo"])
def test_trl_logs_what_it_does_without_us(counts, job, tmp_path):
    right, (found, report) = logs_of(job, tmp_path, steps=4)[0], logs_of(job, tmp_path, "before", steps=4)
    assert found == pytest.approx(right, rel=2e-4, abs=2e-5, nan_ok=True)
    assert counts.replays and not noted(report, "CUDA graph")
