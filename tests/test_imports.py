"""The import hook runs once, after the real import, and leaves the module as Python would have made it."""

import importlib
import sys
from importlib import resources
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec

import pytest

from liger_dist._imports import when_imported

LAZY = """
import sys
from transformers.utils import _LazyModule
sys.modules[__name__] = _LazyModule(__name__, __file__, {"part": ["VALUE"]}, module_spec=__spec__)
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The folder of a package that nothing has imported yet."""
    folder = tmp_path / tmp_path.name
    folder.mkdir()
    (folder / "__init__.py").write_text("READY = True")
    (folder / "part.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield folder
    for name in (folder.name, f"{folder.name}.part"):
        sys.modules.pop(name, None)


def test_hooks_run_once_and_in_order_after_the_import_and_not_at_a_lookup(package):
    seen = []
    when_imported(package.name, lambda module: seen.append(("first", module.READY)))
    when_imported(package.name, lambda module: seen.append(("second", module.READY)))
    assert find_spec(package.name).origin == str(package / "__init__.py")
    assert not seen and package.name not in sys.modules
    importlib.reload(importlib.import_module(package.name))
    assert seen == [("first", True), ("second", True)]


def test_an_imported_module_is_hooked_at_once(package):
    module, seen = importlib.import_module(package.name), []
    when_imported(package.name, seen.append)
    assert seen == [module]


def test_a_hook_outlasts_a_failed_import(package):
    (package / "__init__.py").write_text("raise ImportError('not yet')")
    when_imported(package.name, (seen := []).append)
    with pytest.raises(ImportError, match="not yet"):
        importlib.import_module(package.name)
    (package / "__init__.py").write_text("")
    assert [importlib.import_module(package.name)] == seen


def test_the_module_keeps_its_own_loader_and_its_resources(package):
    when_imported(package.name, (seen := []).append)
    module = importlib.import_module(package.name)
    assert seen == [module]
    assert type(module.__loader__) is SourceFileLoader and module.__spec__.loader is module.__loader__
    assert resources.files(module).joinpath("part.py").read_text() == "VALUE = 1"


def test_a_lazy_package_stays_lazy_and_its_part_is_hooked_at_first_use(package):
    (package / "__init__.py").write_text(LAZY)
    when_imported(f"{package.name}.part", (seen := []).append)
    module = importlib.import_module(package.name)
    assert not seen
    assert module.VALUE == 1 and seen == [sys.modules[f"{package.name}.part"]]
