import sys

import pytest

from liger_dist.commands import cli


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ("--local_rank=1 train --steps 2", "train --steps 2"),
        ("train --local_rank=0 --steps 2", "train --steps 2"),
        ("--local_rank=1 run script.py --local_rank=1", "run script.py --local_rank=1"),
    ],
)
def test_the_flag_of_deepspeeds_launcher_is_dropped_but_for_a_scripts_own(given, read, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "argv", ["liger-dist", *given.split()])
    monkeypatch.setattr(cli, "app", lambda **_: seen.extend(sys.argv[1:]))
    cli.main()
    assert seen == read.split()
