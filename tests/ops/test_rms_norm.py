import random
from functools import partial

import pytest
import torch

from liger_dist.ops import add_rms_norm, rms_norm
from tests.compare import assert_close
from tests.ops.layers import DTYPES, LAYOUTS, check, check_last_rows, huge, randn


def reference(x, weight=None, eps=1e-6, offset=0.0):
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normed if weight is None else normed * (offset + weight)


def add_reference(x, residual, weight, offset=0.0):
    return reference(x + residual, weight, offset=offset), x + residual


@DTYPES
@pytest.mark.parametrize(("cast", "offset"), [("before", 0.0), ("after", 1.0)])
@pytest.mark.parametrize("shape", [(3, 70, 128), (9, 2304)], ids=str)
def test_matches_float64(device, dtype, cast, offset, shape):
    x, weight = randn(shape, device, dtype), randn(shape[-1:], device, dtype)
    check(partial(rms_norm, eps=1e-6, offset=offset, cast=cast), partial(reference, offset=offset), x, weight)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_strides_and_options(device, seed):
    pick = random.Random(seed).choice
    shape = (*pick([(), (5,), (2, 7), (2, 3, 5)]), pick([7, 48, 100]))
    dtype, offset = pick([torch.float32, torch.bfloat16]), pick([0.0, 1.0])
    options = {"eps": 1e-6, "offset": offset, "cast": pick(["before", "after"])}
    x, residual = randn(shape, device, dtype, LAYOUTS[seed % 6]), randn(shape, device, dtype, pick(LAYOUTS))
    weight = pick([None, randn(shape[-1:], device, dtype, "stepped"), randn(shape[-1:], device)])
    check(partial(rms_norm, **options), partial(reference, offset=offset), x, weight, grad_layout=pick(LAYOUTS))
    op = partial(add_rms_norm, **options)
    check(op, partial(add_reference, offset=offset), x, residual, weight, grad_layout=pick(LAYOUTS))


@pytest.mark.parametrize("shape", [(9, 3, 48), (2, 5, 4, 7), (3, 2, 16400)], ids=str)
def test_heads_that_are_split_off_a_wider_projection(device, shape):
    x, weight = randn((*shape[:-2], 3 * shape[-2], shape[-1]), device), randn(shape[-1:], device)
    part = slice(shape[-2], 2 * shape[-2])
    check(lambda x, w: rms_norm(x[..., part, :], w, 1e-6), lambda x, w: reference(x[..., part, :], w), x, weight)


@pytest.mark.parametrize("width", [8192, 16400])
def test_very_wide_rows(device, width):
    x, residual, weight = randn((2, width), device), randn((2, width), device), randn((width,), device)
    check(partial(rms_norm, eps=1e-6, offset=1.0), partial(reference, offset=1.0), x, weight)
    check(partial(add_rms_norm, eps=1e-6), add_reference, x, residual, weight)


def test_width_one(device):
    check(partial(rms_norm, eps=0.5), partial(reference, eps=0.5), randn((9, 1), device), randn((1,), device))


@pytest.mark.parametrize("eps", [0.0, 1e-6])
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_rows_as_small_as_eps(device, eps):
    check(partial(rms_norm, eps=eps), partial(reference, eps=eps), randn((3, 48), device) / 1e3, randn((48,), device))


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("cast", ["before", "after"])
def test_rounds_where_the_cast_says(device, cast, weight_dtype):
    x, weight = randn((16, 128), device, torch.bfloat16), randn((128,), device, weight_dtype)
    normed = reference(x.float())
    stock = weight * normed.bfloat16() if cast == "before" else (normed * weight.float()).bfloat16()
    out = rms_norm(x, weight, 1e-6, cast=cast)
    assert out.dtype == stock.dtype
    assert (out != stock).float().mean() < 0.005  # The other order changes a quarter of them.


def test_transposed_heads_stay_transposed(device):
    x = randn((2, 3, 5, 48), device, layout="transposed")
    assert rms_norm(x, None, 1e-6).stride() == x.stride()


@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_add_is_the_two_ops_in_turn(device, residual_dtype):
    x, weight = randn((9, 128), device, torch.bfloat16), randn((128,), device, torch.bfloat16)
    residual = randn((9, 128), device, residual_dtype)
    normed, total = check(partial(add_rms_norm, eps=1e-6), add_reference, x, residual, weight)
    assert total.dtype == normed.dtype == residual_dtype
    assert torch.equal(total, x + residual)
    assert_close(normed, rms_norm(total, weight, 1e-6), 3e-4)


@pytest.mark.parametrize("used", [0, 1])
def test_add_with_one_result_unused(device, used):
    def op(x, residual):
        return add_rms_norm(x, residual, None, 1e-6)[used]

    check(op, lambda x, residual: add_reference(x, residual, None)[used], *randn((2, 5, 48), device))


def test_bad_input_is_named():
    x = torch.randn(2, 8)
    with pytest.raises(ValueError, match=r"weight must have shape \(8,\).*sharded"):
        rms_norm(x, torch.ones(0), 1e-6)
    with pytest.raises(ValueError, match="weight is on meta"):
        rms_norm(x, torch.ones(8, device="meta"), 1e-6)
    with pytest.raises(ValueError, match="cast must be"):
        rms_norm(x, None, 1e-6, cast="llama")
    with pytest.raises(TypeError, match="floating-point"):
        rms_norm(x.long(), None, 1e-6)
    with pytest.raises(ValueError, match="residual must have"):
        add_rms_norm(x, x[:1], None, 1e-6)


@pytest.mark.gpu
def test_huge_input():
    weight = huge(4096)
    op = partial(rms_norm, weight=weight.clone().requires_grad_(), eps=1e-6)
    check_last_rows(op, partial(reference, weight=weight), huge(2**19 + 3, 4096))
