import itertools
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger_dist.ops import geglu, swiglu
from liger_dist.ops._glu import glu_backward, glu_forward
from tests.compare import assert_close
from tests.ops.layers import DTYPES, LAYOUTS, check, check_last_rows, huge, randn

OPS = {"silu": swiglu, "gelu_tanh": geglu, "gelu": partial(geglu, approximate="none")}
STOCK = {"silu": F.silu, "gelu_tanh": partial(F.gelu, approximate="tanh"), "gelu": F.gelu}
ACTIVATIONS = pytest.mark.parametrize("activation", OPS)


def reference(activation, gate, up=None):
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return STOCK[activation](gate) * up


@DTYPES
@ACTIVATIONS
@pytest.mark.filterwarnings("ignore:overflow")
def test_matches_float64(device, dtype, activation):
    check(OPS[activation], partial(reference, activation), *3 * randn((2, 3, 1200), device, dtype))
    check(OPS[activation], partial(reference, activation), 3 * randn((2, 3, 2400), device, dtype))


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_strides_and_dtypes(device, seed):
    pick = random.Random(seed).choice
    shape, activation = (*pick([(), (5,), (2, 7), (2, 3, 5)]), pick([2, 14, 96])), pick(list(OPS))
    gate, up = (
        randn(shape, device, pick([torch.float32, torch.bfloat16]), layout)
        for layout in (LAYOUTS[seed % 6], pick(LAYOUTS))
    )
    (out,) = check(OPS[activation], partial(reference, activation), gate, up, grad_layout=pick(LAYOUTS))
    assert out.dtype == (gate * up).dtype
    check(OPS[activation], partial(reference, activation), gate, grad_layout=pick(LAYOUTS))


@ACTIVATIONS
@pytest.mark.filterwarnings("ignore:overflow")
def test_extreme_gates_stay_finite(device, activation):
    gate = torch.tensor([-1e4, -100, -20, 0, 20, 100, 1e4], device=device)
    check(OPS[activation], partial(reference, activation), gate, randn((7,), device))


@ACTIVATIONS
@pytest.mark.filterwarnings("ignore:overflow")
def test_every_value_and_slope_is_right_to_a_few_fp32_steps(device, activation):
    sizes = torch.cat((torch.linspace(0, 12, 6001), torch.logspace(-30, 6, 2000))).to(device)
    gate = torch.cat((sizes, -sizes))
    exact, ones, value = gate.double().requires_grad_(), torch.ones_like(gate), torch.empty_like(gate)
    slope, _ = glu_backward(ones, gate, ones, activation, product=value)
    right = STOCK[activation](exact)
    assert ((value - right).abs() <= 5e-7 * gate.abs()).all()
    assert ((slope - torch.autograd.grad(right.sum(), exact)[0]).abs() <= 3e-6).all()


@ACTIVATIONS
@pytest.mark.parametrize("layout", ["contiguous", "padded", "reversed"])
def test_outputs_may_be_any_of_the_inputs(device, activation, layout):
    for order in itertools.permutations(range(3)):
        grad, gate, up = inputs = [randn((5, 48), device, layout=layout) for _ in range(3)]
        exact = [tensor.double().requires_grad_() for tensor in (gate, up)]
        product = reference(activation, *exact)
        expected = (*torch.autograd.grad(product, exact, grad.double()), product)
        outputs = dict(zip(("grad_gate", "grad_up", "product"), (inputs[i] for i in order), strict=True))
        glu_backward(grad, gate, up, activation, **outputs)
        for actual, wanted in zip(outputs.values(), expected, strict=True):
            assert_close(actual, wanted)
    product = reference(activation, gate.double(), up.double())
    assert glu_forward(gate, up, activation, out=up) is up
    assert_close(up, product)


@ACTIVATIONS
def test_backward_rebuilds_the_product_bit_for_bit(device, activation):
    grad, gate, up = randn((3, 5, 48), device, torch.bfloat16).requires_grad_()
    product = torch.empty_like(gate)
    grads = glu_backward(grad, gate, up, activation, product=product)
    out = OPS[activation](gate, up)
    assert torch.equal(product, out)
    assert torch.equal(product, glu_forward(gate, up, activation))
    for actual, wanted in zip(grads, torch.autograd.grad(out, (gate, up), grad), strict=True):
        assert not actual.requires_grad
        assert_close(actual, wanted)


def test_bad_input_is_named():
    x = torch.randn(2, 7)
    with pytest.raises(ValueError, match="no two halves"):
        swiglu(x)
    with pytest.raises(ValueError, match="up must have gate's shape"):
        swiglu(x, x[:1])
    with pytest.raises(ValueError, match="approximate must be"):
        geglu(x, x, approximate="erf")
    with pytest.raises(ValueError, match="activation must be"):
        glu_forward(x, x, "relu")
    with pytest.raises(ValueError, match="gate's shape"):
        glu_backward(x, x, x, "silu", product=x[:1])


@pytest.mark.gpu
def test_huge_input():
    check_last_rows(swiglu, partial(reference, "silu"), huge(2**18 + 3, 8192))
