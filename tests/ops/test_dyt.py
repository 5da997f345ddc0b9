import random

import pytest
import torch

from liger_dist.ops import dyt
from tests.ops.layers import DTYPES, LAYOUTS, check, check_last_rows, huge, randn


def reference(x, alpha, weight=None, bias=None):
    return torch.tanh(alpha * x) * (1 if weight is None else weight) + (0 if bias is None else bias)


@DTYPES
@pytest.mark.parametrize("shape", [(3, 70, 128), (9, 2304)], ids=str)
def test_matches_float64(device, dtype, shape):
    alpha = torch.tensor([0.5], device=device, dtype=dtype)
    check(dyt, reference, randn(shape, device, dtype), alpha, *randn((2, shape[-1]), device, dtype))


@pytest.mark.parametrize("seed", range(6))
def test_any_shape_strides_and_parameters(device, seed):
    pick = random.Random(seed).choice
    shape, dtype = (*pick([(5,), (2, 7), (2, 3, 5)]), pick([1, 7, 48])), pick([torch.float32, torch.bfloat16])
    weight, bias = (
        pick([None, randn(shape[-1:], device, dtype, "stepped"), randn(shape[-1:], device)]) for _ in range(2)
    )
    x, alpha = randn(shape, device, dtype, LAYOUTS[seed]), torch.full(pick([(), (1,)]), 0.7, device=device)
    (out,) = check(dyt, reference, x, alpha, weight, bias, grad_layout=pick(LAYOUTS))
    assert out.dtype == dtype


def test_tiny_inputs_keep_their_precision(device):
    check(dyt, reference, randn((5, 48), device) / 1e6, torch.ones(1, device=device), None, None)


@pytest.mark.parametrize("alpha", [0.5, torch.ones(8)], ids=["float", "vector"])
def test_alpha_must_be_one_element(alpha):
    with pytest.raises(ValueError, match="alpha must be a tensor of one element"):
        dyt(torch.randn(2, 8), alpha, None, None)


@pytest.mark.gpu
def test_huge_input():
    alpha = torch.tensor([0.5], device="cuda")
    check_last_rows(lambda x: dyt(x, alpha, None, None), lambda x: reference(x, alpha), huge(2**19 + 3, 4096))
