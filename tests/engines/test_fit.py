"""`fit` on real ranks, of which one has a batch that needs dear levels and the other a batch that needs none."""

import json

import pytest

from tests.engines.support import ENGINES, launch


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pytest.importorskip("peft")
    path = tmp_path_factory.mktemp("fit") / "rank"
    output = launch("tests.engines.fitting", path, *ENGINES, timeout=400)
    return [json.loads(path.with_name(f"rank{rank}").read_text()) for rank in range(2)], output


def test_ranks_end_with_stocks_weights_and_differ_only_where_no_collective_does(ranks):
    (first, second), output = ranks
    for case in (f"{engine} {variant}" for engine in ENGINES for variant in ("plain", "lora")):
        assert first[case]["error"] < 1e-4, case
        assert first[case]["share of the weights"] == pytest.approx(1 if "zero2" in case else 0.5, rel=0.01), case
        if case == "fsdp1 lora":  # each adapter is a unit, which a repeat gathers again
            assert first[case]["dearest"] == second[case]["dearest"] and 0 not in first[case]["dearest"]
        else:
            assert first[case]["dearest"][0] > second[case]["dearest"][0], case
            assert first[case]["dearest"][1] < second[case]["dearest"][1], case
    assert output.count("fit runs") == 2 * len(ENGINES)  # once a model, and on rank 0 alone
    assert "short for 2 x 96 tokens" in first["refusal"] and "another rank" in second["refusal"]
