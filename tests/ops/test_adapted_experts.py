"""Adapters on experts: their grouped GEMMs equal float64, and add no loop over the experts on any card."""

import pytest
import torch

from liger_dist.ops._experts import Form, begin, formula
from liger_dist.ops._routing import Gate, Routing
from liger_dist_kernels import card
from tests.compare import assert_close
from tests.ops.test_experts import problem


def check_products(device, dtype, counts, absent, width, rank):
    """`counts` has each expert's rows. Those of no expert hold NaN, which must reach nothing."""
    experts, used = len(counts), sum(counts)
    chosen = torch.arange(experts + 1).repeat_interleave(torch.tensor([*counts, absent])).to(device)
    routing, own = Routing.of(chosen[:, None], experts), chosen[:used]
    wide, low = (torch.randn(used + absent, size, device=device).to(dtype) for size in (width, rank))
    wide[used:], low[used:] = torch.nan, torch.nan
    stack = torch.randn(experts, width, rank, device=device).to(dtype)
    for matrices in (stack, stack.mT.contiguous().mT):
        exact = matrices.double()[own]
        assert_close(routing.narrow_product(wide, matrices)[:used], (wide[:used, None].double() @ exact)[:, 0])
        right = wide[:used].double() + (exact @ low[:used, :, None].double())[..., 0]
        assert_close(routing.narrow_product(low, matrices.mT, wide.clone())[:used], right)
    right = torch.stack([wide[chosen == it].double().T @ low[chosen == it].double() for it in range(experts)])
    assert_close(routing.narrow_outer(wide, low), right)
    assert_close(routing.narrow_outer(low, wide), right.mT)


@pytest.mark.parametrize(
    ("dtype", "counts", "absent", "width", "rank"),
    [
        (torch.float32, [1], 0, 1, 1),
        (torch.float32, [0, 0], 3, 8, 8),
        (torch.bfloat16, [64, 64, 0, 1], 70, 72, 8),
        (torch.float16, [0, 3, 0, 0, 2, 130, 1, 0], 0, 37, 70),
    ],
)
def test_the_narrow_products_equal_float64(dtype, counts, absent, width, rank, device):
    check_products(device, dtype, counts, absent, width, rank)


@pytest.mark.parametrize("keeps", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_an_a100_only_the_experts_own_gemms_loop(dtype, keeps, triton_device, monkeypatch):
    """Stock has six loops, each after a wait: two forward, and four backward."""
    loops = []

    def counted(function):
        return lambda *args, **kwargs: (loops.append(function.__name__), function(*args, **kwargs))[1]

    monkeypatch.setattr(card, "generation", lambda device: 8)
    monkeypatch.setattr(Routing, "_spans", counted(Routing._spans))
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", counted(torch.nn.functional.grouped_mm))
    chosen, tensors = problem(19, 16, 8, 3, 2, triton_device, dtype, biases=True)
    shapes = (3, 16, 8), (3, 8, 16), (3, 8, 8), (3, 8, 16), (3, 16, 24), (3, 24, 16)
    ours = [*tensors.values(), *(torch.randn(shape, device=triton_device).to(dtype) / 6 for shape in shapes)]
    exact = [each.double() for each in ours]
    trained, references = ([each.requires_grad_() for each in (*given[:2], *given[4:])] for given in (ours, exact))
    out, finish = begin(Form(Gate(), dtype, adapted=(0, 1, 0), keeps=keeps), chosen, *ours)
    finish()
    right, grad = formula(Form(Gate(), torch.float64, adapted=(0, 1, 0)), chosen, *exact), torch.randn_like(out)
    found, expected = torch.autograd.grad(out, trained, grad), torch.autograd.grad(right, references, grad.double())
    for value, reference in zip((out, *found), (right, *expected), strict=True):
        assert_close(value.to(dtype), reference, 1e-5 if dtype == torch.float32 else 1.2e-2)
    assert len(loops) == (4 if keeps else 5)


@pytest.mark.gpu
def test_more_experts_than_grouped_mm_takes():
    check_products("cuda", torch.bfloat16, [2] * 1100, 3, 16, 8)
    routing = Routing.of(torch.arange(1100, device="cuda")[:, None], 1100)
    rows, stack = (torch.randn(shape, device="cuda").bfloat16() for shape in ((1100, 8), (1100, 8, 8)))
    assert_close(routing.product(rows, stack), (rows[:, None].double() @ stack.double())[:, 0])
