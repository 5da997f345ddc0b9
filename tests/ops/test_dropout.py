"""The three products of an adapter's dropout agree on one mask, on both paths, and that mask is a fair draw."""

import random

import pytest
import torch

from liger_dist.ops._dropout import Dropout
from tests.compare import assert_close


@pytest.mark.parametrize("seed", range(9))
def test_each_product_uses_the_mask(seed, device):
    draw, dtype = random.Random(seed), (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    rows, width, rank = draw.choice((1, 33, 130)), draw.choice((5, 64, 300)), draw.choice((1, 8, 16, 70))
    dropout = Dropout.draw(draw.choice((0.05, 0.6)), torch.empty(0, device=device).device).after(draw.choice((0, 77)))
    x = torch.randn(rows, width + seed % 2 * 3, device=device).to(dtype)[:, :width]
    a, low = (torch.randn(shape, device=device).to(dtype) for shape in ((rank, width), (rows, rank + 8)))
    mask, low, out = dropout(torch.ones_like(x)).double() * dropout.gain, low[:, 8:], x.clone()
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}[dtype]
    assert_close(dropout.collect(x, low), low.double().T @ (x * mask), 1e-5)
    dropout.spread(out, a, low, add=seed < 5)
    assert_close(out, mask * (low.double() @ a.double()) + x.double() * (seed < 5), tolerance)
    dropout.project(x, a, low)
    assert_close(low, (x * mask) @ a.double().T, tolerance)


@pytest.mark.parametrize("probability", [0.05, 0.5])
def test_elements_are_dropped_independently(probability):
    masks = [Dropout.draw(probability, torch.device("cpu"))(torch.ones(1024, 1024)).double() for _ in range(2)]
    first, second = ((mask - 1 + probability) / (probability * (1 - probability)) ** 0.5 for mask in masks)
    corners = first * first.roll(1, 0) * first.roll(1, 1) * first.roll((1, 1), (0, 1))
    for product in (first, first * second, first * first.roll(1, 0), first * first.roll(1, 1), corners):
        assert product.mean().abs() < 5 / 1024
    for dim in (0, 1):
        assert 0.85 < first.sum(dim).var() / 1024 < 1.15


def test_a_draw_follows_the_generator(triton_device):
    def two():
        torch.manual_seed(3)
        return [Dropout.draw(0.1, torch.empty(0, device=triton_device).device) for _ in range(2)]

    assert two() == two() and two()[0] != two()[1]
