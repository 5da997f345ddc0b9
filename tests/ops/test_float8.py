"""The casts to FP8 against their definition, and each product against float64 on the same rounded operands."""

import random

import pytest
import torch

from liger_dist.ops._float8 import E4M3, by_columns, by_rows, has_float8, product
from tests.compare import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _only_with_fp8(device):
    if not has_float8(torch.device(device)):
        pytest.skip("this card has no FP8")


def exact(scaled):
    return scaled.values.cpu().double() * scaled.scales.cpu().double()[:, None]


def rounded(x):
    """With the least power of two for each row that brings it within 448."""
    x = x.cpu().double()
    scales = 2 ** (x.abs().amax(1, True) / 448).log2().ceil().clamp(min=-126)
    return (x / scales).float().to(E4M3).double() * scales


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


def test_every_bf16_number_rounds_to_the_nearest(device):
    every = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16)
    x = torch.cat((every[every.abs() <= 448], torch.tensor([448.0], dtype=torch.bfloat16)))[None].to(device)
    assert torch.equal(exact(by_rows(x)), x.cpu().to(E4M3).double())


def test_nothing_overflows(device):
    x = torch.tensor([[448.0, 1], [450, 1], [-480, 1], [1e38, 1e38], [2e-38, 0]], dtype=torch.bfloat16, device=device)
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
    for index, (a, b) in enumerate(pairs):
        found = product(a, b, x.new_empty(len(a.values), len(b.values)), is_forward=not index)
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
