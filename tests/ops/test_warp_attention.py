"""Hopper's own attention against float64. The interpreter cannot run it, and `test_cards.py` only compiles it."""

import itertools
import random

import numpy as np
import pytest
import torch

import liger_dist
from liger_dist import ops
from liger_dist.ops import _attention
from liger_dist.ops._attention import Pattern, attend
from liger_dist.ops._dispatch import kernels
from liger_dist.ops._documents import Documents, KeyRanges
from tests.compare import assert_close
from tests.graphs.support import gradients, replay_everything
from tests.ops.test_attention import check, dense_reference
from tests.ops.test_hopper import on_hopper
from tests.support import padded, tiny, with_lora
from tests.tokens.test_prefixes import check_attention

pytestmark = on_hopper


@pytest.fixture
def calls(monkeypatch):
    """Every size takes these kernels, and a test fails unless their backward has run."""
    seen, backward = [], (module := kernels("warp_attention")).backward
    monkeypatch.setattr(module, "backward", lambda *args: (seen.append(len(args[1])), backward(*args))[1])
    monkeypatch.setattr(_attention, "HOPPER_TOKENS", 1)
    monkeypatch.setattr(_attention, "HOPPER_LENGTH", 1)
    yield seen
    assert max(seen) > 1


@pytest.mark.parametrize("seed", range(24))
def test_short_documents_with_any_strides_windows_and_sinks(seed, calls):
    check(seed, "cuda", torch.bfloat16, (64, 128), 1e-2)


@pytest.mark.parametrize("seed", range(12))
def test_long_documents_in_several_rounds_of_tiles_and_the_same_bits_each_time(seed, calls):
    draw, size = random.Random(seed), (64, 128)[seed % 2]
    bounds = [0, *itertools.accumulate(draw.choice((1, 127, 128, 515, 700)) for _ in range(3)), 2309]
    documents = Documents.of(bounds, torch.device("cuda"))
    causal, window, ranges = seed % 6 < 4, draw.choice((None, None, 300)), None
    if seed % 3 == 0:  # the last 200 tokens are an image
        usual, is_image = documents.ranges(True, None), np.arange(2309) >= 2109
        ranges = KeyRanges(usual.firsts, np.where(is_image, 2309, usual.ends), usual.device)
    pattern = Pattern(documents, draw.choice((size**-0.5, 0.2)), causal, window, own_ranges=ranges)
    shared, group = ((1, 4), (7, 4), (13, 1), (14, 3), (5, 6))[seed % 5]
    joint = torch.randn(2309, shared * (group + 2), size, device="cuda").bfloat16()
    tensors = *joint.split((shared * group, shared, shared), 1), torch.randn(shared * group, device="cuda")
    ours, exact = [x.detach().requires_grad_() for x in tensors], [x.double().requires_grad_() for x in tensors]
    grad, found = torch.randn_like(tensors[0]), []
    for _ in range(3):
        out = attend(*ours, pattern)[0]
        found.append((out, *torch.autograd.grad(out, ours[:3], grad)))
    rights = []
    for *inputs, incoming in zip(*(x.chunk(shared, min(x.ndim - 1, 1)) for x in (*exact, grad.double())), strict=True):
        rights.append(dense_reference(*inputs, pattern))  # for one head of keys at a time, to spare memory
        rights[-1].backward(incoming)
    for wanted, first, *again in zip((torch.cat(rights, 1), *(x.grad for x in exact[:3])), *found, strict=True):
        assert_close(first, wanted, 1e-2)
        assert all(torch.equal(first, it) for it in again)


@pytest.mark.parametrize("seed", range(8))
def test_queries_that_share_a_prefix(seed, calls):
    """An odd seed would bring a softcap."""
    check_attention(2 * seed, torch.device("cuda"), torch.bfloat16, (64, 128)[seed % 2], 1e-2, (0, 1, 17, 130, 300))


@pytest.mark.parametrize("shift", [-40.0, 40.0])
def test_scores_far_from_zero_stay_finite(shift, calls):
    q, k, v = (torch.randn(300, 2, 64, device="cuda").bfloat16() for _ in range(3))
    q[..., 0], k[..., 0] = shift, 40
    ours, exact = [x.requires_grad_() for x in (q, k, v)], [x.detach().double().requires_grad_() for x in (q, k, v)]
    pattern = Pattern(Documents.of([0, 70, 300], q.device), 0.125)
    out, right = attend(*ours, None, pattern)[0], dense_reference(*exact, exact[0].new_full((2,), -torch.inf), pattern)
    out.backward(grad := torch.randn_like(out)), right.backward(grad.double())
    assert_close(out, right, 1e-2), assert_close(v.grad, exact[2].grad, 1e-2)
    assert_close(q.grad[..., 1:], exact[0].grad[..., 1:], 1e-2), assert_close(k.grad, exact[1].grad, 1e-2)


@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("size", [64, 128])
def test_a_model_with_lora_on_padded_rows_equals_stock(size, replayed, calls, monkeypatch):
    counts = replay_everything(monkeypatch.setattr) if replayed else None
    stock, fused = (tiny(head_dim=size, max_position_embeddings=512).cuda() for _ in range(2))
    stock, fused = with_lora(stock), with_lora(fused)
    liger_dist.apply(fused, graphs=replayed)
    for seed in range(8):
        inputs = padded([300 - 3 * seed, 7, 130 + seed], 300, seed=seed, device="cuda")
        if seed > 3:  # two rows begin alike
            inputs["input_ids"][2, :120] = inputs["input_ids"][0, :120]
        for model in (stock, fused):
            model.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(**inputs).loss
            loss.backward()
        assert_close(*(torch.cat([*map(torch.flatten, gradients(it).values())]) for it in (fused, stock)), 0.03)
    assert not replayed or counts.replays


def test_long_documents_take_these_kernels_and_short_ones_do_not(monkeypatch):
    seen, forward = [], (module := kernels("warp_attention")).forward
    monkeypatch.setattr(module, "forward", lambda *args: (seen.append(len(args[0])), forward(*args))[1])
    for bounds in ([0, 100], [0, 2048, 8192], range(0, 8193, 64)):
        q = torch.randn(bounds[-1], 2, 64, device="cuda").bfloat16()
        ops.attention(q, q, q, cu_seqlens=[*bounds])
    assert seen == [8192]
