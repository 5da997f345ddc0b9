"""A batch with shared prefixes is replayed whole where the host is the limit, and shares them elsewhere."""

import itertools
from types import SimpleNamespace

import pytest

from liger_dist.fuse.trunk import SHARED
from liger_dist.graphs import call, stack
from liger_dist.graphs.capture import LayerGraph
from liger_dist.graphs.pool import Pool
from tests.graphs.support import DEVICE, assert_same, backward_of, replay_everything, twins
from tests.support import noted
from tests.tokens.test_prefixes import batch_of


@pytest.mark.parametrize(
    ("form", "shared", "card", "replays"),
    [("right", 40, 1, True), ("full", 40, 1, True), ("right", 40, 9, False), ("right", 95, 1, False)],
)
def test_the_faster_of_the_two_is_taken(monkeypatch, form, shared, card, replays):
    """The card keeps up with each eager call. The host takes 4.8 seconds for one, and a replay takes `card`."""
    pays, counts = stack.Graphs.pays, replay_everything(monkeypatch.setattr)
    monkeypatch.setattr(stack.Graphs, "pays", pays)
    monkeypatch.setattr(call, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(Pool, "mark", staticmethod(lambda device: lambda: True))
    monkeypatch.setattr(LayerGraph, "card_seconds", lambda *_: card)
    *models, report = twins()
    inputs = batch_of([[3] * shared + [10 + it] * (100 - shared - it) for it in range(3)], form, DEVICE)
    for _ in range(9):
        before = counts.replays
        report.notes.clear()
        assert_same(models, backward_of(inputs))
    assert (counts.replays > before, SHARED in report.notes) == (replays, not replays)
    assert not noted(report, "CUDA graph")
