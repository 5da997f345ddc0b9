"""`liger_dist.install` in a worker that a pool has started, as Ray starts its own."""

import multiprocessing

import pytest
import torch

import liger_dist
from liger_dist.fuse.apply import report_of
from tests.support import padded, step, tiny


def work():
    """The hooks last for good, so all of this runs in the one worker."""
    liger_dist.install(activations="mlp")
    with pytest.raises(ValueError, match=r"already fuses .*mlp"):
        liger_dist.install(activations="keep")
    with pytest.raises(ValueError, match="unknown key"):
        liger_dist.install(level="mlp")
    found = step(model := tiny(), **padded([11, 4]))[1]
    return {name: it.tolist() for name, it in found.items()}, report_of(model).activations, report_of(model).fused


def test_a_workers_model_is_fused_at_its_first_step():
    with multiprocessing.get_context("spawn").Pool(1, liger_dist.install, ({"activations": "mlp"},)) as pool:
        found, level, fused = pool.apply(work)
    assert level == "mlp" and fused["lm_head"] == "loss"
    for name, right in step(tiny(), **padded([11, 4]))[1].items():
        torch.testing.assert_close(torch.tensor(found[name]), right)
