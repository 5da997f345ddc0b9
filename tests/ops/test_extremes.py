"""The kernels at the ends of the ranges of fp32 and of 32-bit integers."""

import pytest
import torch
import torch.nn.functional as F

from liger_dist import ops
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._rare import simplex
from tests.compare import assert_close

LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("project", "width"), [(simplex.sparsemax, 40), (simplex.softmax, 40), (simplex.softmax, 16400)]
)
def test_a_row_that_is_all_masked_is_uniform(project, width, dtype, device):
    x = torch.full((1, width), torch.finfo(dtype).min, dtype=dtype, device=device)
    assert_close(project(x), torch.full((1, width), 1 / width))


def test_cross_entropy_of_a_row_that_is_all_masked(device):
    logits, target = torch.full((2, 40), LOWEST, device=device), torch.tensor([3, 39], device=device)
    exact = torch.zeros_like(logits, dtype=torch.float64, requires_grad=True)
    loss, right = ops.cross_entropy(logits.requires_grad_(), target), F.cross_entropy(exact, target)
    assert_close(loss, right)
    assert_close(*torch.autograd.grad(loss, logits), *torch.autograd.grad(right, exact))


@pytest.mark.parametrize("mask", [-torch.inf, LOWEST, -1e38, -1e35])
def test_the_entropy_after_whole_blocks_of_masked_logits(mask, triton_device):
    logits, target = torch.randn(1, 16500, device=triton_device), torch.tensor([16499], device=triton_device)
    logits[:, :16384] = mask
    right = torch.distributions.Categorical(logits=logits[:, 16384:].double()).entropy()
    plain = dict.fromkeys(("by_probability", "accuracy", "moments", "predict"), False)
    plain |= {"class_weight": None, "label_smoothing": 0.0, "z_loss": 0.0, "scale": 1.0, "softcap": None}
    assert_close(kernels("cross_entropy").rows(logits, target, None, None, entropy=True, **plain)[1], right)
    statistics = kernels("vocabulary_shard").statistics
    assert_close(statistics(logits, target, None, None, None, (1.0, None), smooth=False, everything=True)[3], right)


@pytest.mark.gpu
def test_a_size_just_under_32_bits():
    values = torch.ones(2**31 - 16, dtype=torch.bfloat16, device="cuda")
    kernels("rescale").scale(values, torch.tensor(2.0, device="cuda"))
    assert values.min() == values.max() == 2
    sums = kernels("divergence").forward(values[None], torch.zeros_like(values)[None], "variation", 0.0, None)
    assert sums.double().sum() == len(values)


@pytest.mark.gpu
def test_one_row_beyond_32_bits():
    x = torch.randn(2**31 + 4096, dtype=torch.bfloat16, device="cuda")
    last = x[-8192:].double()
    assert_close(ops.swiglu(x, x)[-8192:], F.silu(last) * last)


@pytest.mark.gpu
def test_so_many_rows_of_logits_that_their_statistics_pass_32_bits():
    logits = torch.randn(2**31 // 6 + 1000, 2, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    target, exact = torch.randint(2, (len(logits),), device="cuda"), logits[-64:].detach().double().requires_grad_()
    ops.cross_entropy(logits, target, reduction="sum", label_smoothing=0.1).backward()
    F.cross_entropy(exact, target[-64:], reduction="sum", label_smoothing=0.1).backward()
    assert_close(logits.grad[-64:], exact.grad)
