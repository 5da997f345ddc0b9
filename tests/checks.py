"""How a patched model or module is held against stock."""

import torch

from liger_dist.patches.patch import Patch
from liger_dist.report import Declined
from tests.compare import assert_close
from tests.conftest import GPU
from tests.families import batch

DEVICE = torch.device("cuda" if GPU else "cpu")


def step(model, inputs=None, autocast=None):
    """The loss and the gradients, with the same dropout at each call."""
    inputs = batch(model) if inputs is None else inputs
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(inputs["input_ids"].device.type, autocast, enabled=autocast is not None):
        loss = model(**inputs, use_cache=False).loss
    loss.backward()
    return loss.detach(), {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(found, stock):
    assert_close(found[0], stock[0], what="loss")
    assert found[1].keys() == stock[1].keys()
    # A gradient that is zero on paper, such as that of a key's bias, is all rounding error.
    floor = 1e-6 * max(gradient.norm() for gradient in stock[1].values())
    for name, wanted in stock[1].items():
        assert (found[1][name] - wanted).norm() <= 1e-4 * wanted.norm() + floor, name


def flat(gradients):
    return torch.cat([gradient.double().flatten() for gradient in gradients.values()])


def fused_nodes(tensor):
    """The names of our autograd functions in the graph of `tensor`."""
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    functions = [getattr(node, "_forward_cls", None) for node in seen]
    return [each.__name__ for each in functions if each and each.__module__.startswith("liger_dist.")]


def recognise(kind, module):
    """The patch, None, or the reason why there is none."""
    try:
        return kind.of(module)
    except Declined as reason:
        return str(reason)


def install(kind, module):
    """Fuse `module` alone, and return it."""
    patch = recognise(kind, module)
    assert isinstance(patch, Patch), patch
    patch.install()
    return module


def assert_same_module(module, stock, *args, fused=True):
    """The same result, and the same gradients for the first input and the weights. `fused`: through our ops."""
    found = []
    for each in (module, stock):
        x = args[0].detach().requires_grad_()
        torch.manual_seed(1)
        y = each(x, *args[1:])
        assert bool(fused_nodes(y)) == (fused and each is module)
        found.append([y, *torch.autograd.grad(y, [x, *each.parameters()], torch.randn(y.shape, device=y.device))])
    for actual, wanted in zip(*found, strict=True):
        assert actual.dtype == wanted.dtype
        assert_close(actual, wanted, 1e-4)
