import random
from functools import partial

import pytest
import torch

from liger_dist.ops import layer_norm
from tests.ops.layers import DTYPES, LAYOUTS, check, check_last_rows, huge, randn

op = partial(layer_norm, eps=1e-5)


def reference(x, weight=None, bias=None):
    centred = x - x.mean(-1, keepdim=True)
    normed = centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return normed * (1 if weight is None else weight) + (0 if bias is None else bias)


@DTYPES
@pytest.mark.parametrize("shape", [(3, 70, 128), (9, 2304)], ids=str)
def test_matches_float64(device, dtype, shape):
    check(op, reference, randn(shape, device, dtype), *randn((2, shape[-1]), device, dtype))


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_strides_and_parameters(device, seed):
    pick = random.Random(seed).choice
    shape, dtype = (*pick([(), (5,), (2, 7), (2, 3, 5)]), pick([7, 48, 100])), pick([torch.float32, torch.bfloat16])
    weight, bias = (
        pick([None, randn(shape[-1:], device, dtype, "stepped"), randn(shape[-1:], device)]) for _ in range(2)
    )
    (out,) = check(
        op, reference, randn(shape, device, dtype, LAYOUTS[seed % 6]), weight, bias, grad_layout=pick(LAYOUTS)
    )
    assert out.dtype == dtype
    assert out.is_contiguous()


@pytest.mark.parametrize("width", [100, 8192, 16400])
def test_rows_far_from_zero_of_any_width(device, width):
    check(op, reference, randn((2, width), device) + 1e5, *randn((2, width), device))


@DTYPES
def test_constant_rows_become_zero(device, dtype):
    x = (1e3 * randn((16, 1), device, dtype)).expand(16, 1000)
    assert layer_norm(x, None, None, 1e-12).abs().max() < 1e-4


def test_width_one_gives_the_bias(device):
    weight, bias = randn((2, 1), device)
    (out,) = check(op, reference, randn((9, 1), device) * 1e3, weight, bias, frozen=[0])
    assert torch.equal(out, bias.expand(9, 1))
    check(op, reference, randn((9, 1), device), weight, bias)


def test_a_bias_of_another_width_is_named():
    with pytest.raises(ValueError, match=r"bias must have shape \(8,\)"):
        op(torch.randn(2, 8), None, torch.ones(9))


@pytest.mark.gpu
def test_huge_rows():
    check_last_rows(partial(op, weight=None, bias=None), reference, huge(2**16 + 3, 2**15))
