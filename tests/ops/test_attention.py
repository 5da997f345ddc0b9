"""`ops.attention` against the formula with a dense mask, in float64."""

import random

import pytest
import torch

from liger_dist import ops
from scripts.sweep.meter import Meter
from tests.compare import assert_close


def formula(q, k, v, sinks, lengths, causal, window, scale):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(q.device)
    behind = torch.arange(len(q), device=q.device)[:, None] - torch.arange(len(q), device=q.device)
    seen = (document[:, None] == document) & (behind >= 0 if causal else True) & (behind.abs() < (window or 2**30))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)).masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].expand(-1, len(q), 1)), -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v)


def check(seed, device, dtype, sizes, tolerance):
    draw = random.Random(seed)
    lengths = [draw.choice((0, 1, 2, 17, 130, 300)) for _ in range(draw.randint(1, 4))] + [3]
    heads, groups, size = draw.choice((1, 2)), draw.choice((1, 3)), draw.choice(sizes)
    options = {
        "causal": draw.random() < 0.7,
        "window": draw.choice((None, 1, 5, 140)),
        "scale": draw.choice((None, 0.2)),
    }
    joint = torch.randn(sum(lengths), heads * (groups + 2), size + draw.choice((0, 1, 8)), device=device).to(dtype)
    tensors = [*joint[..., :size].split((heads * groups, heads, heads), 1)]
    tensors.append(torch.randn(heads * groups, device=device).to(dtype) if seed % 2 else None)
    ours = [None if x is None else x.detach().requires_grad_() for x in tensors]
    exact = [None if x is None else x.double().requires_grad_() for x in tensors]
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    bounds = draw.choice((bounds, bounds.int().to(device), bounds.tolist()))
    out = ops.attention(*ours[:3], cu_seqlens=bounds, sinks=ours[3], **options)
    right = formula(*exact, lengths, **options)
    grad = torch.randn_like(out) + out.detach()  # or a sink's gradient, one sum over all tokens, may all but cancel
    out.backward(grad)
    right.backward(grad.double())
    assert_close(out, right, tolerance)
    for name, found, wanted in zip(("q", "k", "v", "sinks"), ours, exact, strict=True):
        if found is not None and wanted.grad.norm() > 1e-9:  # alone in its window, a token's score has no gradient
            assert_close(found.grad, wanted.grad, tolerance * (1 + (name == "sinks")), name)


@pytest.mark.parametrize("seed", range(24))
def test_it_is_the_formula(seed):
    check(seed, "cpu", *((torch.float64, (1, 6, 16), 1e-11), (torch.float32, (6, 16), 1e-5))[seed % 3 > 0])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(30))
def test_it_is_the_formula_on_flash_attention(seed):
    dtype, tolerance = ((torch.bfloat16, 1e-2), (torch.float16, 2e-3), (torch.float32, 1e-5))[seed % 3]
    check(seed, "cuda", dtype, (12, 16, 64, 96, 128, 256), tolerance)


def test_no_tokens():
    q = torch.randn(0, 2, 8, requires_grad=True)
    ops.attention(q, q, q).sum().backward()
    assert q.grad.shape == q.shape


def test_nothing_grows_with_the_square_of_the_batch():
    q = torch.randn(4096, 1, 8, requires_grad=True)
    with Meter() as meter:
        ops.attention(q, q, q).sum().backward()
    assert meter.peak < 4096 * 4096


def test_autocast_chooses_the_type():
    q = torch.randn(5, 2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.attention(q, q, q).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"q": torch.zeros(1, 6, 4, 8)}, "flatten the batch"),
        ({"q": torch.zeros(6, 3, 8)}, "multiple"),
        ({"v": torch.zeros(6, 2, 8).half()}, "one type"),
        ({"sinks": torch.zeros(2)}, "one for each head"),
        ({"window": 0}, "positive integer"),
        ({"scale": torch.ones(())}, "finite number"),
        ({"cu_seqlens": [0, 4, 3, 6]}, "running sum"),
        ({"cu_seqlens": [0, 7]}, "running sum"),
        ({"cu_seqlens": [0.0, 6.0]}, "integers"),
    ],
)
def test_bad_input_is_named(change, words):
    with pytest.raises((ValueError, TypeError), match=words):
        ops.attention(**{"q": torch.zeros(6, 4, 8), "k": torch.zeros(6, 2, 8), "v": torch.zeros(6, 2, 8)} | change)
