"""A gradient takes the memory of its input, but only if nobody can read that any more."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from liger_dist.compat.transformers import functional as fn
from tests.compare import assert_close


def _rms(x):
    return F.rms_norm(x, (16,), eps=1e-6)


def _labels(x):
    return torch.tensor([3, -100, 0, 15, 7, 7], device=x.device)


def _ones(x):
    return x.new_ones(16)


OPS = {
    "cross-entropy": (lambda x: fn.liger_cross_entropy(x, _labels(x)), lambda x: F.cross_entropy(x, _labels(x))),
    "swiglu": (lambda x: fn.liger_swiglu(x, x.detach().sin()), lambda x: F.silu(x) * x.detach().sin()),
    "rms": (lambda x: fn.liger_rms_norm(x, None, 1e-6), _rms),
    "layer": (lambda x: fn.liger_layer_norm(x, _ones(x), None, 1e-6), lambda x: F.layer_norm(x, (16,), eps=1e-6)),
    "modulated": (lambda x: fn.liger_modulated_rms_norm(x, None, _ones(x)), lambda x: 2 * _rms(x)),
    "scale": (lambda x: fn.liger_modulated_rms_norm(x.detach() + 1, None, x), lambda x: _rms(x.detach() + 1) * (1 + x)),
}


def gradient(op, leaf, use):
    """And whether it came in the memory of the op's input."""
    x, addresses, held = leaf * 2, [], []
    x.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    address, out = x.data_ptr(), checkpoint(op, x, use_reentrant=False) if use == "checkpoint" else op(x)
    loss = (out * torch.arange(out.numel(), device=x.device).view(out.shape).cos()).sum()
    if use == "saved by an earlier node":
        loss = x.square().sum() + op(x).sum()
    held += {"held": [x], "a view is held": [x.detach()[1:]]}.get(use, [])
    before = [it.clone() for it in held]
    del x
    if use == "twice":
        torch.autograd.grad(loss, leaf, retain_graph=True)
    (grad,) = torch.autograd.grad(loss, leaf)
    assert all(map(torch.equal, held, before))
    return grad, addresses[0] == address


@pytest.mark.parametrize("use", ["alone", "held", "a view is held", "saved by an earlier node", "twice", "checkpoint"])
@pytest.mark.parametrize("name", OPS)
def test_the_input_is_overwritten_only_by_its_last_reader(triton_device, name, use):
    leaf = torch.randn(6, 16, device=triton_device, requires_grad=True)
    grad, reused = gradient(OPS[name][0], leaf, use)
    assert_close(grad, gradient(OPS[name][1], leaf.double(), use)[0], 1e-4)
    assert reused == (use == "alone")


@pytest.mark.parametrize("name", list(OPS)[1:])
def test_the_second_derivative_goes_through_the_alias(triton_device, name):
    leaf, found = torch.randn(6, 16, device=triton_device, requires_grad=True), []
    for op, x in zip(OPS[name], (leaf, leaf.double()), strict=True):
        (first,) = torch.autograd.grad(op(x * 2).sin().sum(), x, create_graph=True)
        found += torch.autograd.grad(first.square().sum(), x)
    assert_close(*found, 1e-4)


def test_a_forward_kl_keeps_only_the_target(device):
    student, target = torch.randn(2, 4, 9, device=device).log_softmax(2)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: (kept.append(it.data_ptr()), it)[1], lambda it: it):
        loss = fn.liger_kl_div(x := student.clone().requires_grad_(), target, reduction="sum", log_target=True)
    assert x.data_ptr() not in kept
    assert_close(torch.autograd.grad(loss, x)[0], -target.double().exp())


@pytest.mark.parametrize("name", list(OPS)[1:])
def test_the_compiler_gets_the_formula_in_one_graph(name):
    leaf = torch.randn(6, 16, requires_grad=True)
    compiled = torch.compile(OPS[name][0], backend="eager", fullgraph=True)
    assert_close(gradient(compiled, leaf, "alone")[0], gradient(OPS[name][1], leaf.double(), "alone")[0], 1e-4)
