"""Causal attention within long documents, forward and backward, against cuDNN on full rows of the same length.

python -m benchmarks.attention
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import attention as backends

from benchmarks.timing import interleaved, show
from liger_dist.ops import _attention
from liger_dist.ops._attention import Pattern, attend
from liger_dist.ops._documents import whole_rows

TOKENS, HEADS, SHARED_HEADS = 16384, 32, 8
LENGTHS, SIZES, TARGET = (2048, 4096, 16384), (64, 128), 1.15
FULL_ROWS, OURS = "cuDNN on full rows", "liger-dist"

Attention = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # of (tokens, heads, size), and the documents' length


def on_full_rows(q: Tensor, k: Tensor, v: Tensor, length: int) -> Tensor:
    rows = (it.unflatten(0, (-1, length)).transpose(1, 2) for it in (q, k, v))
    with backends.sdpa_kernel(backends.SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(*rows, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(0, 1)


def each_document(q: Tensor, k: Tensor, v: Tensor, length: int) -> Tensor:
    documents = zip(*(it.split(length) for it in (q, k, v)), strict=True)
    return torch.cat([on_full_rows(*it, length) for it in documents])


def ours(q: Tensor, k: Tensor, v: Tensor, length: int) -> Tensor:
    return attend(q, k, v, None, Pattern(whole_rows(len(q) // length, length, q.device), q.shape[2] ** -0.5))[0]


@contextmanager
def _activated(name: str) -> Iterator[None]:
    backends.activate_flash_attention_impl(name)
    try:
        yield
    finally:
        backends.restore_flash_attention_impl()


def _step(attention: Attention, inputs: list[Tensor], grad: Tensor, length: int) -> tuple[Tensor, ...]:
    """The result and the three gradients."""
    out = attention(*inputs, length)
    return out.detach(), *torch.autograd.grad(out, inputs, grad)


def measure(name: str, attention: Attention, length: int, size: int) -> dict[str, Any]:
    torch.manual_seed(0)
    shapes = [(TOKENS, heads, size) for heads in (HEADS, SHARED_HEADS, SHARED_HEADS, HEADS)]
    *inputs, grad = (torch.randn(it, device="cuda", dtype=torch.bfloat16, requires_grad=True) for it in shapes)
    steps = {FULL_ROWS: on_full_rows, name: attention}
    steps = {key: partial(_step, it, inputs, grad.detach(), length) for key, it in steps.items()}
    pairs = zip(steps[name](), steps[FULL_ROWS](), strict=True)
    distance = max(((found - wanted).float().norm() / wanted.float().norm()).item() for found, wanted in pairs)
    times = interleaved(steps, head_start=True)
    row = {"attention": name, "length": length, "head": size, "ms": times[name], "full rows": times[FULL_ROWS]}
    return row | {"ratio": times[name] / times[FULL_ROWS], "at most": TARGET if name == OURS else "", "apart": distance}


def _rows(name: str, attention: Attention) -> list[dict[str, Any]]:
    rows = [measure(name, attention, length, size) for size in SIZES for length in LENGTHS]
    show(f"Attention on {TOKENS} tokens: {name}", rows)
    return rows


def _with_flash(name: str) -> list[dict[str, Any]]:
    """FA2 is torch's own, which other cards and shorter documents take."""
    with patch.object(_attention, "HOPPER_TOKENS", TOKENS + 1) if name == "FA2" else _activated(name):
        return _rows(f"{OURS} with {name}", ours)


def run(quick: bool) -> list[dict[str, Any]]:
    others = [partial(_with_flash, name) for name in ("FA2", "FA3", "FA4")]
    others.append(partial(_rows, "cuDNN for each document", each_document))
    rows = _rows(OURS, ours)
    for other in () if quick else others:
        try:
            rows += other()
        except (AttributeError, ImportError, RuntimeError) as error:  # it is not installed, or not in this torch
            print(f"\n{other.args[0]} is left out: {str(error).splitlines()[0]}")
    return rows


if __name__ == "__main__":
    run("--quick" in sys.argv)
