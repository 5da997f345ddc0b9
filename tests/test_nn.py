import copy

import pytest
import torch
import torch.nn.functional as F

from liger_dist import nn
from tests.compare import assert_close
from tests.ops.layers import randn


def assert_same(module, reference, x, *arguments):
    """`reference` takes a float64 copy of the module and of x."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    module.to(x.device)
    twin, exact = copy.deepcopy(module).double(), x.double().requires_grad_()
    out, expected = module(x.requires_grad_(), *arguments), reference(twin, exact, *arguments)
    assert_close(out, expected)
    grad = torch.randn_like(out)
    found = torch.autograd.grad(out, [x, *module.parameters()], grad)
    for actual, wanted in zip(
        found, torch.autograd.grad(expected, [exact, *twin.parameters()], grad.double()), strict=True
    ):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RMSNorm", (8, 1e-5)),
        ("RMSNorm", ((6, 8), 1e-5)),
        ("RMSNorm", (8, 1e-5, False)),
        ("LayerNorm", (8,)),
        ("LayerNorm", ((6, 8), 1e-3, True, False)),
        ("LayerNorm", (8, 1e-5, False)),
        ("GroupNorm", (2, 6)),
        ("GroupNorm", (3, 6, 1e-3, False)),
    ],
    ids=str,
)
def test_norms_are_torchs(device, name, arguments):
    module, stock = getattr(nn, name)(*arguments), getattr(torch.nn, name)
    module.load_state_dict(stock(*arguments).state_dict())
    assert_same(module, stock.forward, randn((2, 6, 8), device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rms_norm_has_torchs_default_eps(device, dtype):
    x = torch.randn(4, 8, device=device, dtype=dtype) / 1e4
    ours, stock = (kind(8, device=device, dtype=dtype) for kind in (nn.RMSNorm, torch.nn.RMSNorm))
    assert_close(ours(x), stock(x))


def test_another_width_is_refused_without_a_weight_too():
    with pytest.raises(ValueError, match="normalized_shape"):
        nn.LayerNorm(8, elementwise_affine=False)(torch.randn(2, 9))


def test_dyt(device):
    module, x = nn.DyT(8, device=device), randn((3, 8), device)
    assert_close(module(x), torch.tanh(x / 2))
    assert list(nn.DyT(8, bias=False).state_dict()) == ["alpha", "weight"]
    assert_same(module, lambda m, x: m.weight * torch.tanh(m.alpha * x) + m.bias, x)


@pytest.mark.parametrize(
    ("build", "activation"),
    [
        (lambda: nn.SwiGLU(8, 24), F.silu),
        (lambda: nn.GeGLU(8, 24, bias=True), torch.nn.GELU("tanh")),
        (lambda: nn.GeGLU(8, 24, approximate="none"), F.gelu),
    ],
)
def test_gated_mlps(device, build, activation):
    x = randn((2, 3, 8), device)
    assert_same(build(), lambda m, x: m.down_proj(activation(m.gate_proj(x)) * m.up_proj(x)), x)


def test_cross_entropy_loss_is_torchs(device):
    options = {"ignore_index": 2, "label_smoothing": 0.1, "reduction": "sum"}
    module, target = nn.CrossEntropyLoss(torch.rand(11), **options), torch.tensor([0, 2, 10, 5], device=device)
    assert list(module.state_dict()) == ["weight"]
    x = randn((4, 11), device)
    assert_same(module, lambda m, x, target: F.cross_entropy(x, target, m.weight, **options), x, target)


def test_linear_cross_entropy_is_a_head_and_its_loss(device):
    def reference(m, x, target):
        return F.cross_entropy(F.linear(x, m.weight, m.bias), target, m.class_weight, label_smoothing=0.1)

    module = nn.LinearCrossEntropy(8, 11, bias=True, label_smoothing=0.1, class_weight=torch.rand(11))
    module.load_state_dict(torch.nn.Linear(8, 11).state_dict())
    x, target = randn((4, 8), device), torch.tensor([0, -100, 10, 5], device=device)
    assert_same(module, reference, x, target)
    assert_close(module(x), F.linear(x, module.weight, module.bias))
    assert module(x, target, reduction="none").shape == (4,)
