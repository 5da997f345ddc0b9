import random

import pytest
import torch
import torch.nn.functional as F

from liger_dist.ops import group_norm
from tests.ops.layers import DTYPES, LAYOUTS, check, check_last_rows, huge, randn


def pair(groups):
    def op(x, weight=None, bias=None):
        return group_norm(x, groups, weight, bias, 1e-5)

    def reference(x, weight=None, bias=None):
        # Stock's own backward cancels far from zero, and a shift changes nothing.
        out = F.group_norm(x - x.detach().mean(), groups, None, None, 1e-5).movedim(1, -1)
        return (out * (1 if weight is None else weight) + (0 if bias is None else bias)).movedim(-1, 1)

    return op, reference


@DTYPES
@pytest.mark.parametrize("shape", [(2, 20, 24, 24), (2, 20, 531)], ids=str)
def test_matches_float64(device, dtype, shape):
    check(*pair(2), randn(shape, device, dtype), *randn((2, 20), device, dtype))


@pytest.mark.parametrize("seed", range(6))
def test_any_shape_strides_and_parameters(device, seed):
    pick = random.Random(seed).choice
    groups, shape = pick([(1, (3, 12)), (2, (1, 12, 5)), (4, (2, 12, 2, 4)), (12, (1, 12, 2, 3, 4))])
    dtype = pick([torch.float32, torch.bfloat16])
    weight, bias = (pick([None, randn((12,), device, dtype, "stepped"), randn((12,), device)]) for _ in range(2))
    (out,) = check(*pair(groups), randn(shape, device, dtype, LAYOUTS[seed]), weight, bias, grad_layout=pick(LAYOUTS))
    assert out.dtype == dtype


def test_groups_far_from_zero(device):
    check(*pair(2), randn((2, 6, 1500), device) + 1e5, *randn((2, 6), device))


def test_groups_of_one_element(device):
    def reference(x, weight, bias):
        return 0 * x * weight + bias

    check(pair(3)[0], reference, randn((2, 3), device), *randn((2, 3), device))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="groups must divide the 6 channels"):
        group_norm(torch.randn(2, 6, 4), 4, None, None, 1e-5)
    with pytest.raises(ValueError, match=r"weight must have shape \(6,\)"):
        group_norm(torch.randn(2, 6, 4), 2, torch.ones(4), None, 1e-5)
    with pytest.raises(ValueError, match="2 or more dimensions"):
        group_norm(torch.randn(6), 2, None, None, 1e-5)


@pytest.mark.gpu
def test_huge_input():
    check_last_rows(*pair(8), huge(2**13 + 3, 64, 4096))
