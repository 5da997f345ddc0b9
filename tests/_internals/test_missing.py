"""Each private name of another library is taken away in turn: the result is still right, and the report says so."""

import ast
import subprocess
import sys
from importlib import import_module

import pytest
from torch.distributed.fsdp import FullyShardedDataParallel

import liger_dist
from liger_dist import _internals
from scripts.sweep.compare import as_one_of_two_ranks, difference
from scripts.sweep.shrink import step, tiny_model
from tests.engines.support import ROOT, environment


@pytest.fixture(scope="module")
def subject():
    model = tiny_model("qwen2")
    return model, step(model)


@pytest.fixture
def without(monkeypatch):
    def take_away(private):
        import_module(private.path.partition(":")[0])
        monkeypatch.setattr(private, "path", private.path + "_is_gone")
        vars(private).pop("value", None)
        taken.append(private)

    taken = []
    yield take_away
    for private in taken:
        vars(private).pop("value", None)


def test_the_installed_releases_have_them_all():
    for private in _internals.ALL:
        import_module(private.path.partition(":")[0])
    assert not _internals.missing() and len(_internals.ALL) > 40


@pytest.mark.parametrize("private", _internals.ALL, ids=lambda it: it.uses or it.path.rpartition(":")[2])
def test_without_one_the_result_is_right_and_the_report_names_the_loss(private, without, subject):
    model, right = subject
    without(private)
    for level, checkpointed in (("lean", False), ("layer", False), ("fit", True)):
        model.gradient_checkpointing_enable() if checkpointed else model.gradient_checkpointing_disable()
        report = liger_dist.apply(model, activations=level)
        with as_one_of_two_ranks():
            assert difference(step(model), right) is None
        assert any(private.cost in text for text in report.notes)
    liger_dist.remove(model)


def test_fit_runs_under_an_fsdp_that_it_cannot_read(without, subject):
    without(next(private for private in _internals.ALL if private.uses == "_param_infos"))
    model = tiny_model("qwen2")
    liger_dist.apply(model, activations="fit")
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        loss, _ = step(FullyShardedDataParallel(model, device_id="cpu", use_orig_params=True))
    finally:
        dist.destroy_process_group()
    assert loss == pytest.approx(subject[1][0].item(), rel=1e-5)


REALLY_GONE = """
import torch, torch.utils._python_dispatch as modes, transformers.modeling_utils
del torch._C._autograd._top_saved_tensors_default_hooks, torch._C._is_fwd_grad_enabled, modes._pop_mode_temporarily
from tests.support import assert_same_step, batch, pair
stock, fused, report = pair(options={"activations": "layer"})
assert_same_step(stock, fused, **batch())
assert sum("This release of torch has no" in text for text in report.notes) == 3, report
"""


def test_names_that_are_gone_before_the_import():
    subprocess.run([sys.executable, "-c", REALLY_GONE], env=environment(), check=True)


AFTER_A_COMPILE = """
import torch
torch.compile(torch.nn.Linear(2, 2), backend="eager")(torch.ones(2))  # this replaces Module.__init__
from tests.support import pair
report = pair()[2]
assert not report.notes and "mlp" in report.fused.values(), report
"""


def test_a_function_that_another_library_has_wrapped_is_still_found():
    subprocess.run([sys.executable, "-c", AFTER_A_COMPILE], env=environment(), check=True)


def test_no_other_module_uses_a_private_name_of_another_library():
    trees = {path: ast.parse(path.read_text()) for path in (ROOT / "liger_dist").rglob("*.py")}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    ours = {"_replace", "_make", "_exit"}  # of named tuples and `os`, which Python documents
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            ours.add(node.id if isinstance(node, ast.Name) else node.attr)
    ours.add("_owner")
    used = set()
    for path, node in (each for each in nodes if "_internals" not in each[0].parts):
        names = [node.attr] if isinstance(node, ast.Attribute) else []
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("liger_dist"):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        used |= {(path.name, name) for name in names if name.startswith(("_", "ds_")) and not name.endswith("__")}
    assert {each for each in used if each[1] not in ours | {"_flow"}} == set()
