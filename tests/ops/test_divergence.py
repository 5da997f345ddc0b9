import math

import pytest
import torch
import torch.nn.functional as F

from liger_dist import ops
from tests.compare import TOLERANCE, assert_close
from tests.ops.test_distillation import divergence


def check(ours, theirs, *tensors):
    results = []
    for function, dtype in ((ours, None), (theirs, torch.float64)):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
        value = function(*leaves)
        torch.manual_seed(1)
        value *= torch.rand(value.shape).bfloat16().to(value) + 1
        results.append((value, *torch.autograd.grad(value.sum(), leaves)))
    for found, right in zip(*results, strict=True):
        assert_close(found, right, TOLERANCE[tensors[0].dtype])


def logprobs(device, *shape, dtype=torch.float32):
    return (2 * torch.randn(shape, device=device)).log_softmax(-1).to(dtype)


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        (((2, 3, 37), (2, 3, 37)), torch.bfloat16),
        (((2, 2100), (2100,)), torch.float32),
        (((5,), (3, 5)), torch.float64),
    ],
)
def test_kl_div_equals_pytorch(device, shapes, dtype, reduction, log_target):
    x, y = (logprobs(device, *shape, dtype=dtype) for shape in shapes)
    options = {"reduction": reduction, "log_target": log_target}
    check(lambda *t: ops.kl_div(*t, **options), lambda *t: F.kl_div(*t, **options), x, y if log_target else y.exp())


def test_kl_div_with_zeros_in_the_target(device):
    x, y = logprobs(device, 9, 4).T.requires_grad_(), F.one_hot(torch.arange(4, device=device), 9).float()
    found, right = ops.kl_div(x, y, reduction="batchmean"), F.kl_div(x, y, reduction="batchmean")
    assert_close(found, right)
    assert_close(*(torch.autograd.grad(loss, x)[0] for loss in (found, right)))
    assert_close(ops.kl_div(x, y.log(), reduction="batchmean", log_target=True), right)
    assert_close(ops.kl_div(x.masked_fill(y == 0, -math.inf), y, reduction="batchmean"), right)


def test_kl_div_takes_the_logarithm_of_every_16_bit_probability(device):
    least = 1 if device.type == "cuda" else 0x80  # Triton's interpreter misreads bf16's subnormals
    for dtype, first, one in ((torch.bfloat16, least, 0x3F80), (torch.float16, 1, 0x3C00)):
        y = torch.arange(first, one + 1, dtype=torch.int16, device=device).view(dtype)
        x = torch.ones_like(y, dtype=torch.float32)
        found, right = ops.kl_div(x, y, reduction="none"), F.kl_div(x.double(), y.double(), reduction="none")
        torch.testing.assert_close(found.double(), right, rtol=1e-6, atol=2.0**-149)


@pytest.mark.parametrize("shape", [(), (0, 4), (4, 0)])
def test_kl_div_of_a_scalar_or_of_nothing(device, shape):
    x, y = -torch.rand(shape, device=device), torch.rand(shape, device=device)
    check(lambda *t: ops.kl_div(*t, reduction="sum"), lambda *t: F.kl_div(*t, reduction="sum"), x, y)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_jsd_equals_its_formula(device, beta, reduction):
    target = torch.tensor([[1, -100, 2], [-100, 0, 0]], device=device)

    def ours(student, teacher):
        return ops.jsd(student.log_softmax(-1), teacher.log_softmax(-1), beta=beta, target=target, reduction=reduction)

    def theirs(student, teacher):
        values = divergence(student, teacher, beta) * (target != -100)
        return values if reduction == "none" else values.sum() / (4 if reduction == "mean" else 1)

    check(ours, theirs, *torch.randn(2, 2, 3, 2100, device=device))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_jsd_survives_underflow_and_whatever_an_ignored_row_holds(device, beta):
    student = torch.tensor([[0.0, -1, -500, -math.inf], [math.nan] * 4], device=device).log_softmax(1).requires_grad_()
    teacher = torch.tensor([[-2.0, 0, -700, -math.inf], [0] * 4], device=device).log_softmax(1)
    loss = ops.jsd(student, teacher, beta=beta, target=torch.tensor([0, -100]))
    assert_close(loss, divergence(student[0, :3].double(), teacher[0, :3].double(), beta))
    (grad,) = torch.autograd.grad(loss, student)
    assert grad[0, :2].all() and not grad[0, 2:].any() and not grad[1].any()
    assert ops.jsd(student, teacher, beta=beta, target=torch.tensor([-100, -100])) == 0


def test_bad_input_is_named():
    x = torch.zeros(2, 3)
    for call, message in (
        (lambda: ops.jsd(x, x, beta=2), "beta must"),
        (lambda: ops.jsd(x, x[:, :2]), "one shape"),
        (lambda: ops.jsd(x, x, target=x), "target must"),
        (lambda: ops.kl_div(x, x, reduction="avg"), "reduction must"),
        (lambda: ops.kl_div(x, x.long()), "floating-point"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    rows, width = 16800, 128256
    x, y = logprobs("cuda", 2, width, dtype=torch.bfloat16)
    student = x.repeat(rows, 1).requires_grad_()
    loss = ops.jsd(student, y.expand(rows, width), reduction="none")
    (grad,) = torch.autograd.grad(loss.sum(), student)
    assert_close(loss[-1], ops.jsd(x.cpu(), y.cpu()))
    assert grad[0].any() and torch.equal(grad[-1], grad[0])
