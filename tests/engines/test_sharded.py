"""Recognition needs no weights: see `sharded_ranks.py`."""

from tests.engines.support import launch


def test_apply_after_zero3_fsdp_and_tensor_parallelism(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    launch("tests.engines.sharded_ranks")  # asserts that both ranks pass their checks
