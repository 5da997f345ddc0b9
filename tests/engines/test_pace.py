"""DeepSpeed's settings are chosen for a layer only where the config leaves them open."""

from types import SimpleNamespace

import pytest
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.utils import nvtx

from liger_dist.engines import pace
from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.report import Report

LAYER = 600_000_000


@pytest.mark.parametrize(
    ("given", "prefetched", "noted"),
    [
        ({}, LAYER, []),
        ({"stage3_prefetch_bucket_size": 2 * LAYER, "reduce_bucket_size": LAYER}, 2 * LAYER, []),
        ({"stage3_prefetch_bucket_size": 1000}, 1000, ["stage3_prefetch_bucket_size"]),
        ({"reduce_bucket_size": 1000}, LAYER, ["reduce_bucket_size"]),
    ],
)
def test_a_layer_is_prefetched_whole_and_a_given_size_stays(given, prefetched, noted):
    values, report = {"train_batch_size": 1, "zero_optimization": {"stage": 3, **given}}, Report()
    pace.before_build(parsed := DeepSpeedConfig(values), DeepSpeedJson(values), LAYER, report)
    assert parsed.zero_config.prefetch_bucket_size == prefetched
    assert [note.split('"')[1] for note in report.notes] == noted


@pytest.mark.parametrize("given", [{}, {"steps_per_print": 10}, {"timers": {"throughput": {"synchronized": True}}}])
@pytest.mark.parametrize("profiled", [False, True])
def test_the_timer_waits_and_ranges_open_only_for_somebody_who_looks(given, profiled, monkeypatch):
    engine = SimpleNamespace(tput_timer=SimpleNamespace(config=SimpleNamespace(synchronized=True)))
    monkeypatch.setattr(nvtx, "enable_nvtx", True)
    monkeypatch.setenv("NVTX_INJECTION64_PATH" if profiled else "UNRELATED", "1")
    pace.after_build(engine, DeepSpeedJson(given))
    assert engine.tput_timer.config.synchronized == bool(given) and nvtx.enable_nvtx == profiled
