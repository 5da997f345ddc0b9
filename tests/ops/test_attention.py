"""`ops.attention` against the formula with a dense mask, in float64."""

import itertools
import random

import numpy as np
import pytest
import torch

from liger_dist import ops
from liger_dist.ops._attention import Pattern, attend
from liger_dist.ops._documents import Documents, KeyRanges
from liger_dist.ops._low_rank import DeviceSeed, draw_seed, is_dropped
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


def dense_reference(q, k, v, sinks, pattern):
    """With the pattern's own dropout mask, and each token's range of keys as a dense mask."""
    (tokens, heads, _), places = q.shape, torch.arange(len(q), device=q.device)
    firsts, ends = (
        torch.as_tensor(it, device=q.device)[:, None] for it in (pattern.ranges.firsts, pattern.ranges.ends)
    )
    k, v = (x.repeat_interleave(heads // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * pattern.scale
    scores = scores if pattern.softcap is None else (scores / pattern.softcap).tanh() * pattern.softcap
    scores = scores.masked_fill((places < firsts) | (places >= ends), -torch.inf)
    weights = torch.cat((scores, sinks[:, None, None].expand(-1, tokens, 1)), -1).softmax(-1)[..., :tokens]
    dropped = is_dropped(torch.arange(tokens * heads, device=q.device), places, pattern.seed, pattern.threshold)
    weights = weights * ~dropped.view(tokens, heads, tokens).transpose(0, 1) / (1 - pattern.dropout)
    return torch.einsum("hqk,khd->qhd", weights, v)


def check_pattern(seed, device, dtype, sizes, tolerance):
    draw = random.Random(seed)
    bounds = [0, *itertools.accumulate(draw.choice((1, 2, 17, 70)) for _ in range(draw.randint(1, 2))), 150]
    documents, causal, window = Documents.of(bounds, device), draw.random() < 0.7, draw.choice((None, 5, 66))
    usual, ranges = documents.ranges(True, window), None
    if seed % 2:  # the last nine tokens are an image
        is_image = np.arange(150) >= 141
        firsts, ends = np.minimum(usual.firsts, np.where(is_image, 141, 150)), np.where(is_image, 150, usual.ends)
        ranges = KeyRanges(firsts, ends, device)
    softcap, dropout = draw.choice(((2.0, 0), (None, 0.3), (3.0, 0.1), (None, 0) if ranges else (1.0, 0)))
    heads, groups, size = draw.choice((1, 2)), draw.choice((1, 2)), draw.choice(sizes)
    drawn = DeviceSeed(5, torch.tensor(draw_seed(device), device=device)) if seed % 4 > 1 else draw_seed(device)
    pattern = Pattern(documents, size**-0.5, causal, window, softcap, dropout, drawn, ranges)
    joint = torch.randn(150, heads * (groups + 2), size + 3, device=device).to(dtype)[..., :size]
    tensors = *joint.split((heads * groups, heads, heads), 1), torch.randn(heads * groups, device=device)
    ours, exact = [x.detach().requires_grad_() for x in tensors], [x.double().requires_grad_() for x in tensors]
    out, right = attend(*ours, pattern)[0], dense_reference(*exact, pattern)
    grad = torch.randn_like(out) + out.detach()
    out.backward(grad), right.backward(grad.double())
    assert_close(out, right, tolerance)
    for name, found, wanted in zip(("q", "k", "v", "sinks"), ours, exact, strict=True):
        assert_close(found.grad, wanted.grad, tolerance * (1 + (name == "sinks")), name)


PRECISIONS = (torch.bfloat16, 1e-2), (torch.float16, 2e-3), (torch.float32, 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_a_softcap_dropout_and_an_images_block(seed, device):
    dtype, tolerance = PRECISIONS[seed % 3]
    check_pattern(seed, device, dtype, (6, 16, 72, 272), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(18))
def test_the_same_and_plain_attention_at_the_sizes_of_real_heads(seed):
    dtype, tolerance = PRECISIONS[seed % 3]
    check_pattern(seed, torch.device("cuda"), dtype, (64, 128, 256, 512), tolerance)
    check(seed, "cuda", dtype, (512,), tolerance)


def test_dropout_keeps_the_mean_and_differs_between_heads_and_calls():
    q, v = torch.zeros(256, 2, 4), torch.ones(256, 1, 4)
    documents = Documents.of([0, 256], q.device)
    patterns = (Pattern(documents, 1.0, False, dropout=0.25, seed=draw_seed(q.device)) for _ in range(2))
    first, second = (attend(q, v, v, None, pattern)[0][..., 0] for pattern in patterns)
    assert first.mean() == pytest.approx(1, abs=0.01) and first.std() == pytest.approx((1 / 3 / 256) ** 0.5, rel=0.15)
    assert torch.stack((*first.T, *second.T)).corrcoef().triu(1).abs().max() < 0.2
