"""TRL's trainers repeat each prompt, and run it once."""

import pytest

from liger_dist.fuse.trunk import SHARED
from tests.integrations.test_trl import logs_of


@pytest.mark.parametrize("job", ["dpo", "dpo, full, weighted", "grpo"])
def test_a_trainer_shares_its_prompts_and_logs_the_same(job, tmp_path):
    right, (found, report) = logs_of(job, tmp_path)[0], logs_of(job, tmp_path, "after")
    assert found == pytest.approx(right, rel=2e-4, abs=2e-5, nan_ok=True) and SHARED in report.notes
