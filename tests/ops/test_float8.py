"""The casts to FP8 against their definition, and each product against float64 on the same rounded operands."""

import random

import pytest
import torch

from liger_dist.ops._dispatch import kernels
from liger_dist.ops._float8 import E4M3, Blocks, Scaled, by_columns, by_rows, each_by_rows, has_float8, product
from liger_dist.ops._glu import glu_backward, glu_forward
from liger_dist.ops._norm import norm_backward, norm_forward
from liger_dist.ops._rope import rotate_into
from tests.compare import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _only_with_fp8():
    if torch.cuda.is_available() and not has_float8(torch.device("cuda")):
        pytest.skip("this card has no FP8")


def exact(scaled):
    return scaled.values.cpu().double() * scaled.scales.cpu().double()[:, None]


def rounded(x):
    """Each row's largest value goes to 448. The factors there and back are in fp32."""
    x = x.cpu().double()
    most = x.abs().amax(1, True).clamp(min=2**-100)
    return (x * (448 / most).float()).float().to(E4M3).double() * (most.float() * (1 / 448))


def awkward(rows, width, device, dtype=torch.bfloat16):
    """Rows of very different sizes, one of zeros, a column of outliers, and a stride."""
    x = torch.randn(rows, width + 16) * 10 ** (12 * torch.rand(rows, 1) - 8)
    x[rows // 2], x[:, 3] = 0, 300 * x[:, 3]
    return x.to(device, dtype)[:, :width]


@pytest.mark.parametrize("seed", range(6))
def test_a_cast_is_its_definition(seed, device):
    draw = random.Random(seed)
    dtype, size = draw.choice([torch.bfloat16, torch.float32]), draw.randint(4, 150)
    others = [draw.choice([16, 48, 600 if seed else 4112]) for _ in range(1 + seed % 3)]
    beside, above = (
        [awkward(size // 8 + 1, it, device, dtype) for it in others],
        [awkward(it + seed, size, device, dtype) for it in others],
    )
    assert torch.equal(exact(by_rows(*beside)), rounded(torch.cat(beside, 1)))
    found, count = exact(by_columns(*above)), sum(map(len, above))
    assert torch.equal(found[:, :count], rounded(torch.cat(above).T))
    assert found.shape[1] % 16 == 0 and not found[:, count:].any()


@pytest.mark.parametrize("size", [(1, 160), (70, 160), (16, 32), (32, 128), (1, 16)])
def test_a_stored_matrix_is_cast_as_its_values_are(size, device):
    values = (100 * torch.randn(70, 160)).clamp(-448, 448).mul(torch.rand(70, 160) ** 8).to(E4M3)
    scales = torch.rand(-(-70 // size[0]), -(-160 // size[1])) + 0.01
    right = values.float() * scales[torch.arange(70)[:, None] // size[0], torch.arange(160) // size[1]]
    stored = Blocks(values.to(device), scales.to(device), size)
    assert torch.equal(stored.dequantised(torch.float32).cpu(), right)
    assert torch.equal(
        torch.cat([*map(exact, each_by_rows(stored, right[:5].to(device), stored))]),
        rounded(torch.cat((right, right[:5], right))),
    )
    assert torch.equal(exact(by_columns(stored, right.to(device)))[:, :140], rounded(torch.cat((right, right)).T))


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_the_norm_the_gate_and_rope_cast_what_they_write(seed, triton_device, monkeypatch):
    draw, dtype = random.Random(seed), (torch.bfloat16, torch.float32)[seed % 2]
    rows, heads = draw.randint(3, 20), draw.choice([1, 3, 6]) * (1 if triton_device == "cpu" else 20)
    x, y, z = (awkward(rows, 48 * heads, triton_device, dtype).clamp(-30, 30).contiguous() for _ in range(3))
    settings, table = (1e-6, 0.0, False, True), torch.randn(1, rows, 48, device=triton_device)
    grads, turned = (
        [torch.empty_like(x) for _ in range(2)],
        [torch.empty_like(x), torch.empty_like(x[:, :48]), z[:, :48].contiguous()],
    )
    glu_backward(x, y, z, "silu", grad_gate=grads[0], grad_up=grads[1], cast_for=grads[0])
    given, outs = ([it.unflatten(1, (-1, 48))[None] for it in pair] for pair in ((x, y[:, :48]), turned[:2]))
    rotate_into(given, outs, table, table + 1, (False, 2, None), True, turned)
    written = [
        [norm_forward(x, y[0], None, z, settings, dtype, True)[0]],
        [norm_backward(x, y, z, y[0], None, (True, True, False), settings, True)[0]],
        [glu_forward(x, y, "gelu_tanh", None, True)],
        grads,
        turned,
    ]
    monkeypatch.setattr(kernels("float8"), "_launch", None)
    for parts in written:
        assert torch.equal(exact(by_rows(*parts)), rounded(torch.cat(parts, 1)))


def test_a_cast_can_be_packed_into_one_tensor(device):
    cast = by_columns(awkward(21, 48, device))
    assert torch.equal(exact(Scaled.unpacked(cast.packed())), exact(cast))


def test_every_bf16_number_rounds_to_the_nearest(device):
    every = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16)
    x = torch.cat((every[every.abs() <= 448], torch.tensor([448.0], dtype=torch.bfloat16)))[None].to(device)
    assert torch.equal(exact(by_rows(x)), x.cpu().to(E4M3).double())


def test_nothing_overflows(device):
    x = torch.tensor([[448.0, 1], [450, 1], [-480, 1], [1e38, 1e38], [2e-30, 0]], dtype=torch.bfloat16, device=device)
    for found in (exact(by_rows(x)), exact(by_columns(x.T))[:, :2]):
        assert_close(
            found / x.cpu().double().abs().amax(1, True),
            x.cpu().double() / x.cpu().double().abs().amax(1, True),
            1 / 16,
        )


@pytest.mark.parametrize("tokens", [1, 37, 256])
def test_each_product(tokens, device):
    x, weight, grad = awkward(tokens, 96, device), awkward(48, 96, device), awkward(tokens, 48, device)
    pairs = (by_rows(x), by_rows(weight)), (by_rows(grad), by_columns(weight)), (by_columns(grad), by_columns(x))
    for a, b in pairs:
        found = product(a, b, x.new_empty(len(a.values), len(b.values)))
        # The result is rounded to bf16, and a card's FP8 sums keep about 13 bits of their largest term.
        error, right = found.cpu().double() - exact(a) @ exact(b).T, exact(a).abs() @ exact(b).abs().T
        assert (error.abs() <= right * 2**-7).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_shows_in_every_result_that_it_takes_part_in(bad, device):
    x, zeros = torch.ones(32, 32, dtype=torch.bfloat16, device=device), torch.zeros(32, 32, device=device).bfloat16()
    x[5, 7] = bad
    for cast, row in ((by_rows, 5), (by_columns, 7)):
        found = product(cast(x), cast(zeros), torch.empty_like(x)).isnan().cpu()
        assert torch.equal(found, (torch.arange(32) == row)[:, None].expand(32, 32))
