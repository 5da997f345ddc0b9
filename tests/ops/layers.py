"""What the tests of the layer ops share."""

import pytest
import torch

from tests.compare import TOLERANCE, assert_close

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
LAYOUTS = ("contiguous", "padded", "transposed", "reversed", "stepped", "expanded")


def randn(shape, device, dtype=torch.float32, layout="contiguous"):
    """Random values with the strides that `layout` names. "transposed" swaps the two dimensions before the last."""
    if not shape:
        return torch.randn(()).to(device, dtype)
    *lead, width = shape

    def fresh(*size):
        return torch.randn(size).to(device, dtype)  # The same values on every device.

    if layout == "padded":
        return fresh(*lead, width + 3)[..., 1 : width + 1]
    if layout == "stepped":
        return fresh(*lead, 2 * width)[..., ::2]
    if layout == "reversed":
        return fresh(*shape[::-1]).permute(*range(len(shape))[::-1])
    if layout == "expanded" and lead:
        return fresh(1, *shape[1:]).expand(shape)
    if layout == "transposed" and len(lead) > 1:
        return fresh(*lead[:-2], lead[-1], lead[-2], width).transpose(-2, -3)
    return fresh(*shape)


def as_tuple(result):
    return tuple(part for part in result if part is not None) if isinstance(result, tuple) else (result,)


def check(op, reference, *tensors, frozen=(), grad_layout="contiguous"):
    """Hold `op` and its gradients against `reference` in float64, and see that it overwrote nothing. Gives its results.

    The tolerance is that of the coarsest dtype among the tensors.
    """
    inputs = [None if t is None else t.detach().requires_grad_(i not in frozen) for i, t in enumerate(tensors)]
    exact = [None if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in inputs]
    tolerance = max(TOLERANCE[t.dtype] for t in inputs if t is not None)
    results, expected = as_tuple(op(*inputs)), as_tuple(reference(*exact))
    for result, wanted in zip(results, expected, strict=True):
        assert result.requires_grad == wanted.requires_grad
        assert_close(result, wanted, tolerance)

    live = [(result, wanted) for result, wanted in zip(results, expected, strict=True) if wanted.requires_grad]
    grads = [randn(result.shape, result.device, result.dtype, grad_layout) for result, _ in live]
    copies = [grad.double().clone() for grad in grads]
    torch.autograd.backward([result for result, _ in live], grads)
    torch.autograd.backward([wanted for _, wanted in live], [copy.clone() for copy in copies])
    for index, (tensor, twin) in enumerate(zip(inputs, exact, strict=True)):
        if tensor is not None:
            assert torch.equal(tensor.double(), twin)
            if tensor.requires_grad:
                assert_close(tensor.grad, twin.grad, tolerance, f"gradient of input {index}")
    assert all(torch.equal(grad.double(), copy) for grad, copy in zip(grads, copies, strict=True))
    return results


def check_last_rows(op, reference, *tensors):
    """For inputs too large for a reference: the results and gradients at the end of the first dimension."""
    assert tensors[0].numel() > 2**31
    inputs = [tensor.requires_grad_() for tensor in tensors]
    result = op(*inputs)
    grad = torch.randn_like(result)
    found = torch.autograd.grad(result, inputs, grad)
    exact = [tensor[-2:].detach().double().requires_grad_() for tensor in tensors]
    expected = reference(*exact)
    assert_close(result[-2:], expected)
    for actual, wanted in zip(found, torch.autograd.grad(expected, exact, grad[-2:].double()), strict=True):
        assert_close(actual[-2:], wanted)


def huge(*shape):
    torch.cuda.empty_cache()
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)
