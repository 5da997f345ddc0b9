"""The products of adapters agree with float64 and on one mask, on both paths, and that mask is a fair draw."""

import random

import pytest
import torch

from liger_dist.ops._low_rank import (
    DeviceSeed,
    LowRankForm,
    LowRankJob,
    Placed,
    draw_seed,
    dropped,
    multiply,
    side_by_side,
)
from tests.compare import assert_close


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("kind", ["shrink", "collect", "expand", "sum"])
def test_each_product(kind, seed, device):
    draw, dtype = random.Random(seed), (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    rows, first, jobs = draw.choice((1, 33, 130)), draw.choice((0, 77)), []
    ranks = [draw.choice((1, 8, 16, 70 if seed % 2 else 32)) for _ in range(draw.randint(1, 4))]
    low = torch.randn(rows, sum(ranks), device=device).to(dtype)
    for index, rank in enumerate(ranks):
        wide = torch.randn(rows, draw.choice((5, 64, 200)), device=device).to(dtype)
        wide = jobs[0].wide if kind == "sum" and jobs else wide
        form = LowRankForm(
            wide.shape[1], rank, sum(ranks[:index]), draw.random() < 0.5, seed % 2 * draw.choice((2**27, 2**30))
        )
        matrix = torch.randn(form[:2][:: 1 if form.tall else -1], device=device).to(dtype)
        jobs.append(
            LowRankJob(wide, low, matrix.to(draw.choice((dtype, torch.float32))), draw_seed(wide.device), 0.7, form)
        )
    check(kind, jobs, first)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["shrink", "collect", "expand", "sum"])
def test_jobs_that_share_a_launch_keep_their_own_sizes_seeds_and_factors(kind, seed, device):
    draw, rank, jobs = random.Random(seed), (16, 4)[seed % 2], []
    low = torch.randn(70, (2 + seed) * rank, device=device).bfloat16()
    for index in range(2 + seed):
        wide = torch.randn(70, draw.choice((8, 64, 200, 264)) + seed // 3, device=device).bfloat16()
        wide = jobs[0].wide if kind == "sum" and jobs else wide
        tall = bool((seed + index * (kind == "collect")) % 2)
        form = LowRankForm(wide.shape[1], rank, index * rank, tall, seed // 2 * 2**29)
        matrix = torch.randn(form[:2][:: 1 if tall else -1], device=device).bfloat16().float()
        jobs.append(LowRankJob(wide, low, matrix, draw_seed(wide.device), 1 + index, form))
    check(kind, jobs, 5)


def check(kind, jobs, first):
    low, dtype = jobs[0].low, jobs[0].low.dtype
    masks = [dropped(torch.ones_like(it.wide), first, it.seed, it.form.threshold).double() * it.factor for it in jobs]

    def operands(job):
        span = slice(job.form.offset, job.form.offset + job.form.rank)
        return (
            job.wide.double().clone(),
            low[:, span].double(),
            (job.matrix if job.form.tall else job.matrix.T).double(),
        )

    before = list(map(operands, jobs))
    multiply(kind, jobs, first)
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}[dtype]
    spread = [mask * (narrow @ matrix.T) for mask, (_, narrow, matrix) in zip(masks, before, strict=True)]
    for job, mask, (wide, narrow, matrix), own in zip(jobs, masks, before, spread, strict=True):
        if kind == "shrink":
            assert_close(operands(job)[1], (wide * mask) @ matrix, tolerance)
        elif kind == "collect":
            assert_close(operands(job)[2], (wide * mask).T @ narrow, tolerance)
        else:
            assert_close(job.wide, own if kind == "expand" else sum(spread), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rank", "threshold"), [(8, 0), (8, 2**30), (70, 0)])
def test_no_rows_collect_to_zeros(rank, threshold, dtype, device):
    wide, low, matrix = (torch.ones(shape, dtype=dtype, device=device) for shape in ((0, 48), (0, rank), (rank, 48)))
    multiply("collect", [LowRankJob(wide, low, matrix, 1, 1.0, LowRankForm(48, rank, 0, False, threshold))])
    assert not matrix.any()


@pytest.mark.parametrize("probability", [0.05, 0.5])
def test_elements_are_dropped_independently(probability):
    ones = torch.ones(1024, 1024, dtype=torch.float64)
    masks = [dropped(ones, 0, draw_seed(ones.device), int(probability * 2**31)) for _ in range(2)]
    first, second = ((mask - 1 + probability) / (probability * (1 - probability)) ** 0.5 for mask in masks)
    corners = first * first.roll(1, 0) * first.roll(1, 1) * first.roll((1, 1), (0, 1))
    for product in (first, first * second, first * first.roll(1, 0), first * first.roll(1, 1), corners):
        assert product.mean().abs() < 5 / 1024
    for dim in (0, 1):
        assert 0.85 < first.sum(dim).var() / 1024 < 1.15


@pytest.mark.parametrize("seed", range(3))
def test_no_two_rows_or_columns_have_masks_that_are_alike(seed):
    torch.manual_seed(seed)
    signs = 2 * dropped(torch.ones(4096, 4096), 0, draw_seed(torch.device("cpu")), 2**30) - 1
    for products in (signs @ signs.T, signs.T @ signs):  # the largest of 8 million fair ones is about 5.5 deviations
        assert products.fill_diagonal_(0).abs().max() < 6.5 * 4096**0.5


def test_a_repeated_launch_takes_each_calls_own_seed_and_first_row(device):
    low, matrix = torch.ones(40, 1, device=device), torch.ones(1, 48, device=device)
    for first, seed in [(0, 1), (1, draw_seed(low.device)), (2**31, draw_seed(low.device))]:
        wide = torch.empty(40, 48, device=device)
        multiply("expand", [LowRankJob(wide, low, matrix, seed, 1.0, LowRankForm(48, 1, 0, False, 2**30))], first)
        assert torch.equal(wide, dropped(torch.ones_like(wide), first, seed, 2**30))


def test_a_seed_on_the_device_drops_what_the_same_number_does(device):
    low, matrix, wide = (torch.ones(shape, device=device) for shape in ((40, 1), (1, 48), (40, 48)))
    seed = DeviceSeed(0, torch.tensor(draw_seed(low.device), device=device)) ^ 12345
    multiply("expand", [LowRankJob(wide, low, matrix, seed, 1.0, LowRankForm(48, 1, 0, False, 2**30))])
    assert torch.equal(wide, dropped(torch.ones_like(wide), 0, seed.number ^ seed.drawn.item(), 2**30))


def test_a_seed_follows_the_generator(triton_device):
    def two():
        torch.manual_seed(3)
        return [draw_seed(torch.empty(0, device=triton_device).device) for _ in range(2)]

    assert two() == two() and two()[0] != two()[1]


@pytest.mark.parametrize("count", [1, 3, 4])
def test_adapters_side_by_side_have_zeros_round_them(count, device):
    matrices = [torch.randn(40 + 7 * it, 3 + 9 * it, device=device) for it in range(count)]
    right, parts, top, offset = torch.block_diag(*(it * 0.5 for it in matrices)).bfloat16(), [], 0, 0
    for index, matrix in enumerate(matrices):
        form = LowRankForm(*matrix.shape, offset, index % 2 == 0)
        parts.append(Placed(matrix if form.tall else matrix.T.contiguous(), 0.5, top, form))
        top, offset = top + form.width, offset + form.rank
    assert torch.equal(side_by_side(parts, torch.empty_like(right)), right)
