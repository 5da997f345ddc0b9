import pytest

from tests.graphs.support import replay_everything


@pytest.fixture
def counts(monkeypatch):
    return replay_everything(monkeypatch.setattr)
