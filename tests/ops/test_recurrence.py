"""The gated delta rule, Mamba-2's scan and the short convolution against a loop over tokens, in float64."""

import random
from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from liger_dist.ops import _recurrence
from liger_dist.ops._convolution import convolution
from liger_dist.ops._documents import Documents
from liger_dist.ops._recurrence import Recurrence, linear_attention
from tests.compare import TOLERANCE, assert_close

# The recurrence rounds to 16 bits before each of four products in a row, and its backward before four more.
CHAINED = {torch.float32: 2e-5, torch.bfloat16: 1.6e-2, torch.float16: 2e-3}


def by_tokens(q, k, v, decay, beta, initial, form):
    q, k = (x.repeat_interleave(v.shape[1] // k.shape[1], 1) for x in (q, k))
    outs, finals = [], []
    for document, (start, end) in enumerate(pairwise(form.documents.bounds)):
        state = v.new_zeros(*k.shape[1:], v.shape[2]) if initial is None else initial[document]
        for t in range(start, end):
            state = state * decay[t, :, None, None].exp()
            value = v[t] - form.delta * (k[t, :, :, None] * state).sum(1)
            state = state + beta[t, :, None, None] * k[t, :, :, None] * value[:, None]
            outs.append(form.scale * (q[t, :, :, None] * state).sum(1))
        finals.append(state)
    return torch.stack(outs), torch.stack(finals) if form.gives_final else None


def compare(function, reference, tensors, tolerance):
    ours = [None if x is None else x.detach().requires_grad_() for x in tensors]
    exact = [None if x is None else x.double().requires_grad_() for x in tensors]
    pairs = [(a, b) for a, b in zip(function(*ours), reference(*exact), strict=True) if b is not None]
    grads = [torch.randn_like(a) for a, _ in pairs]
    torch.autograd.backward([a for a, _ in pairs], grads)
    torch.autograd.backward([b for _, b in pairs], [it.double() for it in grads])
    for found, right in pairs:
        assert_close(found, right, tolerance)
    for index, (found, right) in enumerate(zip(ours, exact, strict=True)):
        if found is not None:
            assert_close(found.grad, right.grad, tolerance, f"the gradient of input {index}")


def documents_of(draw, device, lengths):
    return Documents.of([0, *accumulate(draw.choice(lengths) for _ in range(draw.randint(1, 3)))], device)


def check(seed, device, dtype, sizes, decays=(0.02, 0.5)):
    draw = random.Random(seed)
    documents = Documents.of([0, *accumulate(draw.sample((1, 2, 63, 64, 65), 2)), 270], device)
    shared, group, key, value = draw.choice((1, 2)), draw.choice((1, 2)), draw.choice(sizes), draw.choice(sizes)
    form, heads = Recurrence(documents, 0.3, seed % 2 == 0, draw.random() < 0.5), shared * group
    q, k = F.normalize(torch.randn(270, 2 * shared, key, device=device), dim=-1).to(dtype).chunk(2, 1)
    v = torch.randn(270, heads, value + draw.choice((0, 3)), device=device).to(dtype)[..., :value]
    decay, beta = torch.rand(2, 270, heads, device=device)
    initial = torch.randn(3, heads, key, value, device=device) if draw.random() < 0.5 else None
    tensors = q, k, v, -draw.choice(decays) * decay, (draw.choice((1, 2)) * beta).to(dtype), initial
    compare(lambda *x: linear_attention(*x, form), lambda *x: by_tokens(*x, form), tensors, CHAINED[dtype])


@pytest.mark.parametrize("seed", range(12))
def test_the_recurrence_is_the_loop_over_tokens(seed, device):
    check(seed, device, [*CHAINED][seed % 3], (5, 16, 24, 72))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_so_it_is_at_the_sizes_of_real_heads(seed):
    check(seed, torch.device("cuda"), [*CHAINED][seed % 3], (64, 96, 128, 256))


@pytest.mark.parametrize("seed", range(2))
def test_a_decay_that_forgets_all_at_once_overflows_nowhere(seed, device):
    form = Recurrence(Documents.of([0, 100], device), 1.0, seed == 0)
    q, k, v = (F.normalize(torch.randn(100, 1, 8, device=device), dim=-1).requires_grad_() for _ in range(3))
    decay, beta = torch.full((100, 1), -200.0, device=device, requires_grad=True), torch.rand(100, 1, device=device)
    out, _ = linear_attention(q, k, v, decay, beta, None, form)
    assert_close(out, (q * k).sum(-1, keepdim=True) * beta[..., None] * v)
    assert all(it.isfinite().all() for it in torch.autograd.grad(out.sum(), (q, k, v, decay)))


def test_equal_keys_with_no_decay_leave_the_inverse_stable(device):
    form, v = Recurrence(Documents.of([0, 128], device), 1.0, True), torch.randn(128, 1, 16, device=device)
    k, ones = torch.full((128, 1, 16), 0.25, device=device), torch.ones(128, 1, device=device)
    assert_close(linear_attention(k, k, v, 0 * ones, ones, None, form)[0], v)


@pytest.mark.parametrize("delta", [False, True])
def test_the_trial_of_the_compiled_kernels_passes_them_and_notices_a_wrong_gradient(delta, triton_device, monkeypatch):
    trial = triton_device, (torch.bfloat16, torch.float32, torch.bfloat16), (1, 32), (2, 32), delta
    assert _recurrence._compiles_right.__wrapped__(*trial)
    right = _recurrence._kernel_backward
    monkeypatch.setattr(_recurrence, "_kernel_backward", lambda *it: (right(*it)[0].flip(0), *right(*it)[1:]))
    with pytest.warns(UserWarning, match="runs in plain PyTorch"):
        assert not _recurrence._compiles_right.__wrapped__(*trial)


def test_second_derivatives():
    form = Recurrence(Documents.of([0, 2, 5], torch.device("cpu")), 0.5, True)
    q, k, v = (torch.randn(5, 1, 2, dtype=torch.float64, requires_grad=True) for _ in range(3))
    decay, beta = (torch.rand(5, 1, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradgradcheck(
        lambda q, k, v, decay, beta: linear_attention(q, k, v, -decay, beta, None, form)[0], (q, k, v, decay, beta)
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_convolution_is_torchs_on_each_document(seed, device):
    draw, dtype = random.Random(seed), [*CHAINED][seed % 3]
    documents, silu = documents_of(draw, device, (1, 2, 3, 17, 70)), seed % 4 > 0
    tokens, width, taps = documents.bounds[-1], draw.choice((1, 7, 130)), draw.choice((1, 3, 4, 9))
    x = torch.randn(tokens, 2 * width + 3, device=device).to(dtype)[:, 3 :: draw.choice((1, 2))][:, :width]
    weight = torch.randn(taps, width, device=device).to(draw.choice((dtype, torch.float32))).T
    bias = torch.randn(width, device=device).to(weight.dtype) if draw.random() < 0.5 else None

    def reference(x, weight, bias):
        parts = (F.pad(x[start:end].T, (taps - 1, 0)) for start, end in pairwise(documents.bounds))
        out = torch.cat([F.conv1d(part, weight[:, None], bias, groups=width).T for part in parts])
        return [F.silu(out) if silu else out]

    compare(lambda *it: [convolution(*it, documents, silu)], reference, (x, weight, bias), TOLERANCE[dtype])
