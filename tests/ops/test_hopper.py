"""The GEMMs whose warps run apart. The interpreter cannot run them, and `test_cards.py` only compiles them."""

import copy
import random

import pytest
import torch

import liger_dist
from liger_dist import ops
from liger_dist.layers.linear import float8
from liger_dist.layers.mlp import ACTIVATIONS
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._float8 import by_rows
from liger_dist.ops._glu import glu_forward, glu_input_gradient, may_project, projected_glu
from liger_dist.ops._low_rank import DeviceSeed, Dropout, draw_seed, dropped
from liger_dist_kernels import hopper
from tests.compare import assert_close, error
from tests.conftest import GPU
from tests.ops.test_cross_entropy import check, problem
from tests.ops.test_float8 import exact
from tests.support import batch, step, tiny, with_lora

on_hopper = pytest.mark.skipif(
    not (GPU and hopper.WARPS_APART and torch.cuda.get_device_capability()[0] == 9), reason="needs a Hopper GPU"
)


def sizes(rng):
    """Rows, depth and columns: less than a tile, ragged, or several rounds of tiles."""
    return rng.choice([1, 63, 65, 129, 1000, 4099]), rng.choice([8, 64, 72, 264, 1024]), rng.choice([8, 136, 640, 5000])


def inside(rows, columns):
    """A matrix in the middle of a buffer of NaN, and a test that nothing round it was written."""
    buffer = torch.full((rows + 130, columns + 144), torch.nan, device="cuda", dtype=torch.bfloat16)
    return buffer[1 : rows + 1, 8 : columns + 8], lambda: (~buffer.isnan()).sum() == rows * columns


@on_hopper
@pytest.mark.parametrize("seed", range(24))
def test_the_gated_gemm_equals_float64_and_keeps_within_its_matrices(seed):
    count, depth, width = sizes(random.Random(seed))
    activation, keeps = list(ACTIVATIONS)[seed % 3], seed % 2
    tokens = inside(count, depth)[0].normal_()
    weights = [inside(width, depth)[0].normal_(std=depth**-0.5) for _ in range(2)]
    (out, *kept), untouched = zip(*(inside(count, width) for _ in range(1 + 2 * keeps)), strict=True)
    rank = (0, 0, 8, 32, 136)[seed % 5]
    more = [inside(rows, rank)[0].normal_(std=0.3) for rows in (count, width, width)] if rank else []
    kernels("glu_gemm").project(tokens, weights, kept, out, activation, more)
    gate, up = (tokens.double() @ weight.double().T for weight in weights)
    if more:
        gate, up = gate + more[0].double() @ more[1].double().T, up + more[0].double() @ more[2].double().T
    for found, right in zip((out, *kept), (ACTIVATIONS[activation](gate) * up, gate, up), strict=False):
        assert_close(found, right)
    assert all(test() for test in untouched)
    if kept:  # what backward computes again
        assert torch.equal(out, glu_forward(*kept, activation))


@on_hopper
@pytest.mark.parametrize("seed", range(24))
def test_the_gemm_back_through_the_gate_equals_float64_and_keeps_within_its_matrices(seed):
    count, depth, width = sizes(random.Random(seed))
    activation, rank, factor = list(ACTIVATIONS)[seed // 2 % 3], (0, 0, 8, 32, 136)[seed % 5], (1, 0.22)[seed % 7 > 4]
    grad, weight = inside(count, depth)[0].normal_(), inside(depth, width)[0].normal_(std=depth**-0.5)
    more = [inside(*shape)[0].normal_(std=0.3) for shape in ((count, rank), (rank, width))] if rank else []
    results, untouched = zip(*(inside(count, width) for _ in range(2 + seed % 2)), strict=True)
    projected = [(it if seed % 4 > 1 else inside(count, width)[0]).normal_() for it in results[:2]]
    gate, up = (it.double().requires_grad_() for it in projected)
    product = ACTIVATIONS[activation](gate) * up
    adapted = more[0].double() @ more[1].double() if more else 0
    drawn = draw_seed(grad.device)
    drawn = DeviceSeed(5, torch.tensor(drawn, device=grad.device)) if seed % 4 > 1 else drawn
    dropout = Dropout(8193 * (seed > 11), drawn, 2**29) if rank and seed % 6 < 2 else None
    adapted = adapted if dropout is None else dropped(adapted, *dropout)
    incoming = factor * (grad.double() @ weight.double() + adapted)
    assert glu_input_gradient(grad, weight, factor, more, projected, (*results, None)[:3], activation, dropout)
    for found, right in zip(results, (*torch.autograd.grad(product, (gate, up), incoming), product), strict=False):
        assert_close(found, right.detach())
    assert all(test() for test in untouched)


@on_hopper
@pytest.mark.parametrize("seed", range(12))
def test_the_gemms_in_fp8_equal_float64_on_the_rounded_operands(seed):
    count, depth, width = sizes(random.Random(seed))
    depth, rank = 2 * depth, (0, 8, 136)[seed % 3]
    x = torch.randn(count, depth, device="cuda") * torch.rand(count, 1, device="cuda")
    x[count // 2] = 0
    weights = [
        torch.randn(width, depth, device="cuda") * torch.rand(width, 1, device="cuda") / depth**0.5 for _ in range(2)
    ]
    casts, more = (
        [*map(by_rows, (x, *weights))],
        [inside(it, rank)[0].normal_(std=0.1) for it in (count, width, width) if rank],
    )
    pairs, scales = [it.as_pairs() for it in casts], [it.scales for it in casts]
    gate, up = (
        (exact(casts[0]) @ exact(casts[it]).T).cuda() + (more[0].double() @ more[it].double().T if more else 0)
        for it in (1, 2)
    )
    (alone, out, *kept, of_gate, of_up), untouched = zip(*(inside(count, width) for _ in range(6)), strict=True)
    kernels("float8_gemm").product(*pairs[:2], scales[:2], more[:2], alone)
    kernels("glu_gemm").project(pairs[0], pairs[1:], kept, out, "silu", more, scales)
    assert glu_input_gradient(*pairs[:2], 1, more[:2], kept, (of_gate, of_up, None), "silu", None, scales[:2])
    given = [it.double().requires_grad_() for it in kept]
    product = ACTIVATIONS["silu"](given[0]) * given[1]
    rights = gate, product.detach(), gate, up, *torch.autograd.grad(product, given, gate)
    for found, right in zip((alone, out, *kept, of_gate, of_up), rights, strict=True):
        assert_close(found, right)
    assert all(test() for test in untouched)


@on_hopper
@pytest.mark.parametrize("level", ["keep", "lean", "mlp"])
@pytest.mark.parametrize("lora", [False, True])
@float8.at_any_size()
def test_a_model_in_fp8_is_the_same_with_these_gemms_and_without(lora, level, monkeypatch):
    found = []
    for taken in (True, False):
        for name in ("glu_gemm", "float8_gemm"):
            monkeypatch.setattr(kernels(name), "pays", lambda *_, taken=taken: taken)
        model = tiny(hidden_size=64, intermediate_size=272, num_hidden_layers=1)
        model = (with_lora(model, r=8) if lora else model).to("cuda", torch.bfloat16)
        liger_dist.apply(model, fp8=True, activations=level, mlp_tile_tokens=72)
        found.append(step(model, **batch(4, 40, device="cuda"))[1])
    for name, right in found[1].items():
        assert error(found[0][name], right) < 0.1, name  # some values round the other way; a wrong term gives 1


@on_hopper
@pytest.mark.parametrize("level", ["lean", "mlp"])
def test_a_model_has_the_same_dropout_in_the_gemm_back_through_the_gate(level, monkeypatch):
    stock = with_lora(tiny(intermediate_size=264), r=8, lora_alpha=8, lora_dropout=0.4).to("cuda", torch.bfloat16)
    fused, module, firsts = copy.deepcopy(stock), kernels("glu_gemm"), set()
    for model in (stock, fused):
        liger_dist.apply(model, {"activations": level, "mlp_tile_tokens": 72})
    inputs, input_grad = batch(4, 40, device="cuda"), module.input_gradient
    right = step(stock, **inputs)[1]
    monkeypatch.setattr(module, "pays", lambda tokens, width, backward: backward)
    monkeypatch.setattr(module, "input_gradient", lambda *args: (firsts.add(args[-2].first), input_grad(*args)))
    for name, found in step(fused, **inputs)[1].items():
        assert error(found, right[name]) < 0.03, name  # of two runs in bf16; another mask gives 0.3
    assert firsts == ({0} if level == "lean" else {0, 72, 144})


@on_hopper
def test_the_gated_gemm_declines_what_it_cannot_read_or_would_slow():
    def taken(count, depth, width, dtype=torch.bfloat16, offset=0):
        tokens, weight = (torch.ones(n * depth + offset, device="cuda", dtype=dtype)[offset:] for n in (count, width))
        tokens, weights = tokens.view(count, depth), [weight.view(width, depth)] * 2
        return may_project(tokens, width) and projected_glu(tokens, weights, [], "silu") is not None

    assert taken(8192, 1024, 8192)
    assert not any((taken(256, 1024, 8192), taken(8192, 1020, 8192), taken(8192, 1024, 8188)))
    assert not any((taken(8192, 1024, 8192, torch.float16), taken(8192, 1024, 8192, offset=1)))


@on_hopper
@pytest.mark.parametrize("apart", [True, False], ids=["warps apart", "plain Triton"])
@pytest.mark.parametrize("seed", range(16))
def test_both_forms_of_the_loss_equal_float64(seed, apart, monkeypatch):
    monkeypatch.setattr(hopper, "WARPS_APART", apart)
    rng = random.Random(seed)
    count, depth, vocabulary = sizes(rng)
    tensors = problem("cuda", torch.bfloat16, (count + 8,), depth, vocabulary + seed % 3, bias=seed % 2)
    check(*tensors, softcap=30.0 if seed % 4 > 1 else None, reduction="none" if seed % 8 > 5 else "mean")


@on_hopper
def test_many_runs_beside_other_work_give_the_same_bits():
    hidden, weight, _, target = problem("cuda", torch.bfloat16, (4096,), 328, 32768, bias=False)
    noise, side = torch.empty(2**27, device="cuda"), torch.cuda.Stream()

    def results():
        with torch.cuda.stream(side):
            noise.normal_()
        loss = ops.linear_cross_entropy(hidden, weight, target)
        kept = [hidden.new_empty(4096, 16384) for _ in range(2)]
        product = projected_glu(hidden.detach(), weight.detach().chunk(2), kept, "silu")
        back = [torch.empty_like(product) for _ in range(3)]
        grad, down = hidden.detach(), weight.detach().view(656, -1)[:328]
        assert glu_input_gradient(grad, down, 1, (), kept, back, "silu")
        more, adapted = (grad[:, :16], down[:16]), [torch.empty_like(product) for _ in range(3)]
        assert glu_input_gradient(grad, down, 1, more, kept, adapted, "silu", Dropout(0, 2**62 + 12345, 2**30))
        return loss, *torch.autograd.grad(loss, (hidden, weight)), product, *kept, *back, *adapted

    first = results()
    assert all(all(map(torch.equal, first, results())) for _ in range(100))
    side.synchronize()
