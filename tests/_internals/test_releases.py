"""What holds on every release that we support, the oldest too."""

import pytest

import liger_dist
from liger_dist._internals.transformers import mixers_heed_masks
from tests.checks import assert_same_step, step
from tests.engines.support import launch
from tests.families import build
from tests.support import noted, padded


@pytest.mark.parametrize("kind", ["mamba2", "qwen3_5_text"])
def test_recurrent_layers_give_stocks_step_and_a_release_that_is_too_old_for_them_is_noted(kind):
    stock, fused = build(kind), build(kind)
    report = liger_dist.apply(fused)
    for inputs in (padded([11, 6], side="left"), padded([6], side="left"), padded([11, 6])):
        assert_same_step(step(fused, inputs), step(stock, inputs))
    assert bool(noted(report, "not kept apart", "5.15")) != mixers_heed_masks()


def test_deepspeed_scales_each_kind_of_loss_once_for_accumulation():
    launch("tests._internals.accumulating", ranks=1)
