"""Other trainers can be installed beside us."""

import tomllib
from importlib.metadata import PackageNotFoundError, requires

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.engines.support import ROOT


def specifiers(lines, extra):
    wanted = (it for it in map(Requirement, lines) if it.marker is None or it.marker.evaluate({"extra": extra}))
    return {canonicalize_name(it.name): it.specifier for it in wanted}


def ours():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (line for name in ("data", "lora", "qlora") for line in project["optional-dependencies"][name])
    return specifiers([*project["dependencies"], *extras], "")


@pytest.mark.parametrize("trainer", ["verl", "openrlhf", "llamafactory", "lightning", "axolotl", "ms-swift"])
def test_each_library_has_a_release_that_both_allow(trainer):
    try:
        theirs = specifiers(requires(trainer), "deepspeed")
    except PackageNotFoundError:
        pytest.skip(f"needs {trainer}")
    for name, own in ours().items():
        both = own & theirs.get(name, "")
        assert not both or any(both.filter(it.version for it in both)), f"{name}{both}"


def test_the_oldest_set_is_at_the_floors():
    lines = (ROOT / "tests/sets/oldest.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    for name in ("accelerate", "datasets", "deepspeed", "peft", "transformers"):
        floor = next(it.version for it in ours()[name] if it.operator == ">=")
        assert f"{pins[name]}.".startswith(f"{floor}.")
