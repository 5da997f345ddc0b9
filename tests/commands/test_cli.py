import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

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


def test_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(cli.app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"liger-dist {project['version']}\n")
