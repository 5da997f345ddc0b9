"""`ops.experts` against a loop over tokens' experts in float64."""

import gc
import random

import pytest
import torch
import torch.nn.functional as F

from liger_dist import ops
from liger_dist.layers.mlp import ACTIVATIONS
from liger_dist.ops._dispatch import runs_kernels
from scripts.sweep.meter import Meter
from tests.compare import assert_close
from tests.conftest import GPU

GPT_OSS = {"interleaved": True, "limit": 1.5, "alpha": 1.702, "up_offset": 1.0}
NAMES = ("x", "scores", "gate_up", "down", "gate_up_bias", "down_bias")


def formula(chosen, x, scores, gate_up, down, gate_up_bias=None, down_bias=None, **form):
    out = 0 * x
    for expert in range(len(down)):
        projected = F.linear(x, gate_up[expert], None if gate_up_bias is None else gate_up_bias[expert])
        if "limit" in form:
            gate, up = projected[:, ::2].clamp(max=1.5), projected[:, 1::2].clamp(-1.5, 1.5)
            inner = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        else:
            inner = ACTIVATIONS[form["activation"]](projected.chunk(2, 1)[0]) * projected.chunk(2, 1)[1]
        share = (scores * (chosen == expert)).sum(1, keepdim=True)
        out = out + share * F.linear(inner, down[expert], None if down_bias is None else down_bias[expert])
    return out


def problem(tokens, width, inner, count, k, device="cpu", dtype=torch.float32, biases=False, transposed=False):
    shapes = [(tokens, width), (tokens, k), (count, 2 * inner, width), (count, width, inner)]
    shapes += [(count, 2 * inner), (count, width)] * biases
    tensors = [torch.randn(shape, device=device) * (shape[2] ** -0.5 if len(shape) == 3 else 1) for shape in shapes]
    tensors = [it.mT.contiguous().mT if transposed and it.ndim == 3 else it for it in tensors]
    return torch.randint(count, (tokens, k), device=device), {
        n: it.to(dtype) for n, it in zip(NAMES, tensors, strict=False)
    }


def check(seed, device, dtype, tokens, sizes, tolerance):
    draw = random.Random(seed)
    count, k = draw.choice((1, 3, 8, 256)), draw.choice((1, 2, 5))
    form = GPT_OSS if seed % 4 == 0 and dtype.itemsize > 2 else {"activation": list(ACTIVATIONS)[seed % 3]}
    shape = draw.choice(tokens), draw.choice(sizes), draw.choice(sizes), count, k
    chosen, tensors = problem(*shape, device, dtype, biases=seed % 2 == 0, transposed=draw.random() < 0.5)
    chosen = draw.choice((chosen, chosen, chosen * 0 + count // 2, chosen * 2 + 1 - (chosen == 0).long(), chosen.int()))
    compare(chosen, tensors, [name for name in tensors if draw.random() < 0.75] or ["down"], form, tolerance)


def compare(chosen, tensors, trained, form, tolerance):
    ours = {name: it.requires_grad_(name in trained) for name, it in tensors.items()}
    exact = {name: it.detach().double().requires_grad_(name in trained) for name, it in tensors.items()}
    out, right = ops.experts(chosen=chosen, **ours, **form), formula(chosen, **exact, **form)
    grad = torch.randn_like(out)
    out.backward(grad), right.backward(grad.double())
    assert_close(out, right, tolerance)
    for name in tensors:
        assert (ours[name].grad is None) == (name not in trained)
        if name in trained:
            assert_close(ours[name].grad, exact[name].grad, tolerance, name)


@pytest.mark.parametrize("seed", range(24))
def test_it_is_the_formula(seed, device):
    check(seed, device, torch.float32, (1, 7, 19), (1, 5, 16, 300), 1e-5)


@pytest.mark.parametrize("seed", range(24 if GPU else 3))
def test_it_is_the_formula_in_bf16(seed, triton_device):
    tokens, sizes = ((33, 500, 4099), (8, 72, 264, 1544)) if GPU else ((19,), (8, 72))
    check(seed, triton_device, torch.bfloat16, tokens, sizes, 1.2e-2)


@pytest.mark.parametrize("seed", range(16 if GPU else 8))
def test_tokens_with_one_choice_are_never_sorted(seed, device, monkeypatch):
    if not runs_kernels(torch.empty(0, device=device)) or (GPU and torch.cuda.get_device_capability()[0] != 9):
        pytest.skip("it needs Hopper or the interpreter")
    monkeypatch.setattr("liger_dist.ops._experts.UNSORTED_ROWS", 1)
    for name in ("rows", "combine"):
        monkeypatch.setattr(f"liger_dist.ops._routing.Routing.{name}", None)
    draw, sizes = random.Random(seed), (64, 320, 768) if GPU else (64, 128)
    shape = draw.choice((128, 4099) if GPU else (128, 300)), draw.choice(sizes), draw.choice(sizes), 1 + seed % 4, 1
    chosen, tensors = problem(*shape, device, torch.bfloat16, biases=seed % 2, transposed=draw.random() < 0.5)
    tensors.pop("down_bias", None)
    chosen = (chosen, chosen * 2, chosen * 0 + seed % 4)[seed % 3]  # some have no expert, or some experts no rows
    trained = [name for name in tensors if seed < 4 or draw.random() < 0.6] or ["x"]
    compare(chosen, tensors, trained, {"activation": "silu"}, 1.2e-2)


def test_no_tokens_and_no_expert_here(device):
    for tokens in (0, 4):
        chosen, tensors = problem(tokens, 8, 8, 3, 2, device, torch.bfloat16, biases=True)
        out = ops.experts(chosen=chosen + 3, **{name: it.requires_grad_() for name, it in tensors.items()})
        out.sum().backward()
        assert not out.any() and not any(it.grad.any() for it in tensors.values())


def test_it_keeps_the_gate_up_product_and_the_routing(device):
    chosen, tensors = problem(64, 32, 16, 4, 2, device)
    with Meter() as meter:
        out = ops.experts(chosen=chosen, **{name: it.requires_grad_() for name, it in tensors.items()})
        gc.collect()  # Triton's interpreter leaves cycles
        assert meter.live - out.nbytes <= 64 * 2 * (2 * 16 * 4 + 20)


def test_second_derivatives():
    chosen, tensors = problem(3, 2, 2, 2, 2, dtype=torch.float64)
    given = [it.requires_grad_() for it in tensors.values()]
    assert torch.autograd.gradgradcheck(lambda x, *rest: ops.experts(x, chosen, *rest), given)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": torch.zeros(1, 4, 8)}, "flatten the batch"),
        ({"scores": torch.zeros(4, 3)}, r"\(tokens, k\)"),
        ({"chosen": torch.zeros(4, 2)}, "ids of experts"),
        ({"chosen": torch.full((4, 2), -1)}, "absent expert"),
        ({"gate_up": torch.zeros(3, 8, 12)}, r"gate_up must be \(3, 12, 8\)"),
        ({"down": torch.zeros(0)}, "sharded"),
        ({"down_bias": torch.zeros(8)}, "down_bias must be"),
        ({"down": torch.zeros(3, 8, 6).half()}, "one type"),
        ({"activation": "relu"}, "silu"),
        ({"limit": 0}, "positive"),
    ],
)
def test_bad_input_is_named(change, words):
    chosen, tensors = problem(4, 8, 6, 3, 2)
    with pytest.raises((ValueError, TypeError), match=words):
        ops.experts(**{"chosen": chosen} | tensors | change)


@pytest.mark.gpu
def test_no_wait_the_same_bits_and_negative_ids_add_nothing():
    chosen, tensors = problem(3000, 256, 136, 16, 4, "cuda", torch.bfloat16, biases=True)
    given, runs = [it.requires_grad_() for it in tensors.values()], []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for absent in (16, 16, -5):
            out = ops.experts(chosen=chosen.masked_fill(chosen % 5 == 0, absent), **tensors, **GPT_OSS)
            runs.append((out, *torch.autograd.grad(out, given, out)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))


@pytest.mark.gpu
def test_rows_beyond_32_bits():
    chosen, tensors = problem(70000, 4096, 8, 4, 8, "cuda", torch.bfloat16)
    last = {name: it[-64:] if name in ("x", "scores") else it for name, it in tensors.items()}
    exact = {name: it.double().requires_grad_(name == "x") for name, it in last.items()}
    tensors["x"].requires_grad_()
    out, right = ops.experts(chosen=chosen, **tensors), formula(chosen[-64:], **exact, activation="silu")
    out.backward(torch.ones_like(out)), right.sum().backward()
    assert_close(out[-64:], right, 1.2e-2)
    assert_close(tensors["x"].grad[-64:], exact["x"].grad, 1.2e-2)
