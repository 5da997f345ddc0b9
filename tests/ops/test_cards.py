"""Every kernel fits every card, and the smaller settings that some cards get give the same results."""

import ast
import json
import pkgutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import triton

import liger_dist_kernels
from liger_dist import ops
from liger_dist._internals import attention
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._low_rank import LowRankForm, LowRankJob, draw_seed
from liger_dist.ops._rare import hyper_connections, ternary
from liger_dist_kernels import card, hopper, runtime
from tests.compare import assert_close
from tests.engines.support import ROOT, environment
from tests.ops import test_adapted_experts, test_low_rank
from tests.ops.offline import SHARED_KIB

GLUON = {"exp_warps.gemm", "glu_gemm._project", "glu_gemm._input_gradient", "float8_gemm._product"}
GLUON |= {f"warp_attention._{it}" for it in ("forward", "backward_queries", "backward_keys")}
HOPPERS = GLUON | {"exp_tiles.gemm", "exp_gemm._targets", "exp_gemm._finish", "grouped_gemm._unsorted_product"}
NOT_ON_TURING = {"rare.ternary._matmul", *(f"recurrence._{it}" for it in ("prepare", "scan", "scan_back", "gradients"))}
FLOAT8 = {"float8._cast", "float8._rows", "float8._column_maxima", "float8._transposed"}
MOST_INSTRUCTIONS = 8192  # 128 KiB; with 10,300 the GEMM back through the gate takes over twice as long
TAKES_GLUON = triton.__version__.startswith(hopper.RELEASES)


def every_kernel():
    """The functions under `jit` that no other such function names, in its own module or by an import."""
    defined, named = set(), set()
    for module in pkgutil.walk_packages(liger_dist_kernels.__path__, "liger_dist_kernels."):
        tree = ast.parse(Path(find_spec(module.name).origin).read_text())
        imports = [node for node in tree.body if isinstance(node, ast.ImportFrom)]
        homes = {each.name: node.module for node in imports for each in node.names}
        for function in tree.body:
            if any("jit" in ast.unparse(each) for each in getattr(function, "decorator_list", ())):
                defined.add(f"{module.name}.{function.name}")
                for node in ast.walk(function):
                    if isinstance(node, ast.Name | ast.Attribute):
                        name = ast.unparse(node)
                        named.add(f"{homes.get(name.split('.')[0], module.name)}.{name}")
    return {name.removeprefix("liger_dist_kernels.") for name in defined - named}


@pytest.fixture(scope="module")
def compiled():
    """For each card, what `tests.ops.offline` compiled. Only what was then launched has a grid."""
    found, variables = {name: [] for name in SHARED_KIB}, environment(CUDA_VISIBLE_DEVICES="")
    variables.pop("TRITON_INTERPRET", None)
    for maker in ("sm", "gfx"):
        command = [sys.executable, "-m", "tests.ops.offline", *(name for name in found if name.startswith(maker))]
        done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-6000:]
        for each in map(json.loads, done.stdout.splitlines()):
            found[each["card"]].append(each | {"kernel": each["kernel"].removeprefix("liger_dist_kernels.")})
    return found


@pytest.mark.parametrize("name", SHARED_KIB)
def test_every_kernel_that_a_card_takes_compiles_within_its_limits(name, compiled):
    launched = [each for each in compiled[name] if "grid" in each]
    never = (set() if TAKES_GLUON else GLUON) if name == "sm90" else HOPPERS
    never = never | NOT_ON_TURING if name == "sm75" else never
    never = never | FLOAT8 if name in ("sm75", "sm80", "sm86", "gfx942") else never
    assert {each["kernel"] for each in launched} == every_kernel() - never, "see tests/ops/launches.py"
    for each in launched:
        assert each["shared"] <= SHARED_KIB[name] * 1024, each
        assert each["threads"] <= 1024 and each["tensor_memory"] <= 512 and max(each["grid"][1:]) < 2**16, each


def test_an_h100_compiles_only_the_tuned_settings(compiled):
    assert [each for each in compiled["sm90"] if "grid" not in each] == []
    assert max(each["threads"] for each in compiled["sm90"]) == 1024


@pytest.mark.skipif(not TAKES_GLUON, reason="this Triton takes the plain form")
def test_hoppers_kernels_fit_the_instruction_cache(compiled):
    counts = [each["instructions"] for each in compiled["sm90"] if each["kernel"] in GLUON]
    assert len(counts) == 16 and all(1000 < count <= MOST_INSTRUCTIONS for count in counts), counts


def test_stages_go_first_but_for_the_second_and_the_tile_stays():
    found = list(card.candidates({"ROWS": 64, "STEP": 64, "num_stages": 4}))
    steps = [(64, 4), (64, 3), (64, 2), (32, 2), (32, 1), (16, 1), (8, 1)]
    assert found == [{"ROWS": 64, "STEP": step, "num_stages": stages} for step, stages in steps]
    assert list(card.candidates({"STAGES": 3})) == [{"STAGES": 3}, {"STAGES": 2}, {"STAGES": 1}]
    assert [each["num_warps"] for each in card.candidates({"num_warps": 16})] == [16, 8, 4]


def adapters(device):
    for dtype in (torch.bfloat16, torch.float32):
        for kind in ("shrink", "collect"):
            wide, low = (torch.randn(272, width, device=device).to(dtype) for width in (528, 64))
            matrix, form = torch.randn(64, 528, device=device), LowRankForm(528, 64, 0, False, 2**27)
            test_low_rank.check(kind, [LowRankJob(wide, low, matrix, draw_seed(wide.device), 0.7, form)], 0)


def adapters_on_experts(device):
    for dtype in (torch.float16, torch.float32):
        test_adapted_experts.check_products(device, dtype, [70, 0, 3, 90], 5, 144, 64)


def two_bit_weights(device):
    a = torch.randint(-128, 128, (130, 4 * 208), dtype=torch.int8, device=device)
    packed = torch.randint(256, (208, 144), dtype=torch.uint8, device=device)
    assert torch.equal(ternary.matmul(a, packed).double(), a.double() @ ternary.unpack_weights(packed).double())


def same_as_in_float64(ours, formula, *inputs):
    exact = [each.double().requires_grad_() for each in inputs]
    out, right = ours(*(each.requires_grad_() for each in inputs)), formula(*exact)
    grad = torch.randn_like(out)
    found, expected = torch.autograd.grad(out, inputs, grad), torch.autograd.grad(right, exact, grad.double())
    for pair in zip((out, *found), (right, *expected), strict=True):
        assert_close(*pair)


def projected_streams(device):
    def logits(x, phi):
        bias, alphas = x.new_zeros(phi.shape[1]), x.new_ones(3).unbind()
        return torch.cat(hyper_connections.coefficient_logits(x, phi, bias, alphas, 1e-6), -1)

    def formula(x, phi):
        return F.rms_norm(x.flatten(1), [len(phi)], eps=1e-6) @ phi

    for streams, width in ((4, 68), (16, 5)):
        shapes = (40, streams, width), (streams * width, streams * (streams + 2))
        same_as_in_float64(logits, formula, *(torch.randn(shape, device=device) for shape in shapes))


def wide_norm(device):
    x, weight = torch.randn(600, 8192, device=device), torch.randn(8192, device=device)
    same_as_in_float64(lambda x, w: ops.rms_norm(x, w, 1e-6), lambda x, w: F.rms_norm(x, [8192], w, 1e-6), x, weight)


@pytest.fixture
def cut_down(monkeypatch):
    """Gives `card.fit` another rule. Returns a list, which gets the settings that then differ from the tuned ones."""

    def forget():
        for each in (kernels("low_rank")._launches, kernels("norm")._backward_launch):
            each.cache_clear()

    def cut_down(rule):
        def fit(kernel, device, args, tuned):
            if (settings := rule(kernel, device, args, tuned)) != tuned:
                changed.append(settings)
            return settings

        changed = []
        for name in ("_fitted", "_compiled"):
            monkeypatch.setattr(runtime, name, {})
        monkeypatch.setattr(card, "fit", fit)
        return changed

    forget()
    yield cut_down
    forget()


@pytest.mark.skipif(not runtime.INTERPRETED, reason="a GPU's products need longer steps")
@pytest.mark.parametrize("check", [adapters_on_experts, two_bit_weights, projected_streams])
def test_the_shortest_steps_equal_float64(check, cut_down, triton_device):
    changed = cut_down(lambda kernel, device, args, tuned: [*card.candidates(tuned)][-1])
    check(triton_device)
    assert {settings["STEP"] for settings in changed} == {8}


# The last limits are below any card's, so that the steps are halved too.
LIMITS = [(adapters, 99), (adapters, 64), (two_bit_weights, 64), (wide_norm, 48)]
LIMITS += [(adapters_on_experts, 20), (projected_streams, 56)]


@pytest.mark.gpu
@pytest.mark.parametrize(("check", "kib"), LIMITS)
def test_a_small_cards_settings_equal_float64(check, kib, cut_down, monkeypatch):
    monkeypatch.setattr(card, "shared_memory", lambda device: kib * 1024)
    changed = cut_down(card.fit)
    for _ in range(2):  # the second time, the compiled kernels are launched directly
        check(torch.device("cuda"))
    assert changed


def test_without_the_kernel_two_bit_weights_are_exact_at_any_depth_and_under_autocast():
    a, weights = torch.full((2, 2**18), 127, dtype=torch.int8), torch.full((2**18, 3), 2)
    weights[0] = 1
    with torch.autocast("cpu"):
        assert ternary.matmul(a, ternary.pack_weights(weights)).eq(127 * (2**19 - 1)).all()
    with pytest.raises(ValueError, match="round them"):
        ternary.pack_weights(torch.tensor([0.5, 1.0]))


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0), (12, 1)])
def test_flash_attention_takes_the_heads_that_torch_takes(capability, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(attention, "_built_for", attention._built_for.__wrapped__)
    sizes = [192, 200, 224, 232, 256, 264]
    taken = [size for size in sizes if attention.has_flash(torch.device("cuda"), torch.float16, size)]
    assert taken == {(7, 5): [], (8, 0): sizes[:5], (9, 0): sizes[:5], (10, 0): sizes[:5]}.get(
        capability, [192, 232, 256]
    )
