"""Each test starts two ranks, which make their own checks: see `sharded_ranks.py` and `differing.py`."""

from tests.engines.support import launch


def test_apply_after_zero3_fsdp_and_tensor_parallelism(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    launch("tests.engines.sharded_ranks")  # asserts that both ranks pass their checks


def test_ranks_that_call_different_modules_or_read_the_padding(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    launch("tests.engines.differing")
