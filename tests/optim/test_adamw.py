"""CompactAdamW in one process, against AdamW in float64."""

import copy
import io
import random

import pytest
import torch
from torch import nn

from liger_dist.ops import _adamw
from liger_dist.optim import CompactAdamW

BF16 = torch.bfloat16


def exact(optimizer, weight):
    """The weight with its correction."""
    bits = weight.detach().float().view(torch.int32) + (optimizer.state[weight]["correction"].int() << 8)
    return bits.view(torch.float32).double()


class Twins:
    def __init__(self, weights, **settings):
        self.ours = [nn.Parameter(it) for it in weights]
        self.theirs = [nn.Parameter(it.double()) for it in weights]
        self.starts = [it.double() for it in weights]
        self.optimizer, self.adamw = CompactAdamW(self.ours, **settings), torch.optim.AdamW(self.theirs, **settings)

    def step(self, gradients):
        for ours, theirs, gradient in zip(self.ours, self.theirs, gradients, strict=True):
            ours.grad = None if gradient is None else gradient.to(ours)
            theirs.grad = None if gradient is None else ours.grad.double()
        self.optimizer.step()
        self.adamw.step()

    def moves(self, index=0):
        start = self.starts[index]
        return exact(self.optimizer, self.ours[index]) - start, self.theirs[index].detach() - start


def snapshot(optimizer):
    weights = [it.detach().cpu().clone() for group in optimizer.param_groups for it in group["params"]]
    return weights, copy.deepcopy(optimizer.state_dict()["state"])


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_any_shapes_strides_and_settings_follow_adamw(seed, device):
    draw = random.Random(seed)
    shapes = [(), (0, 3), (draw.randint(1, 70),), (draw.randint(2, 40), 33), (1024,), (draw.randint(8192, 9300),)]
    weights = [(0.02 * torch.randn(shape)).to(device, BF16) for shape in shapes]
    weights += [weights[3].clone().T, torch.cat([weights[4], weights[4]])[1:]]  # transposed, and not aligned
    betas = draw.choice([(0.9, 0.999), (0.9, 0.95), (0.0, 0.5)])
    twins = Twins(
        weights, lr=1e-3, betas=betas, eps=draw.choice([1e-8, 1e-3, 0.0]), weight_decay=draw.choice([0, 10.0])
    )
    for step in range(5):
        twins.step([None if step == index % 4 else torch.randn(it.shape) for index, it in enumerate(weights)])
    for index, weight in enumerate(weights):
        ours, theirs = twins.moves(index)
        # A moment's step is at most 1/64 of its group's largest, and an update is at most about the rate.
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.4e-3)
        assert weight.numel() < 1000 or (ours - theirs).norm() < 0.03 * theirs.norm()


def test_the_kernel_gives_what_the_pytorch_path_gives(triton_device, monkeypatch):
    """All but a few roundings fall alike, for more tensors than one launch takes, and with fp32 gradients."""
    weights = [torch.randn(size).to(triton_device, BF16) for size in [9000, *range(1, 131)]]
    gradients = [torch.randn(it.shape).to(it) for it in weights]
    gradients[0] = gradients[0] * torch.logspace(-9, 3, 9000)[torch.randperm(9000)].to(triton_device)
    found = []
    for kernel in (True, False):
        monkeypatch.setattr(_adamw, "on_triton", lambda x, kernel=kernel: kernel)
        monkeypatch.setattr(_adamw, "_CHUNK", 4096)
        parts = [(it.clone(), g, _adamw.State.zeros(it)) for it, g in zip(weights, gradients, strict=True)]
        for count in (1, 2):
            _adamw.step(parts, count, _adamw.Numbers.of(count, 1e-2, 0.9, 0.999, 1e-8, 0.1))
        found.append(
            torch.cat([it.cpu().float() for weight, _, state in parts for it in (weight, *_adamw.unpack(state))])
        )
    assert (found[0] != found[1]).float().mean() < 2e-3


@pytest.mark.parametrize("size", [0.02, 1.0])
def test_no_update_is_lost_at_a_small_rate_with_gradients_of_any_size_side_by_side(size):
    """At a weight of 1 an update is a thirtieth of the correction's own step."""
    scales = 10.0 ** -torch.arange(9)
    twins = Twins([torch.full((2048, 9), size, dtype=BF16)], lr=1e-6, weight_decay=0)
    for _ in range(200):
        twins.step([scales * (1 + 0.5 * torch.randn(2048, 9))])
    ours, theirs = twins.moves()
    torch.testing.assert_close(ours.mean(0), theirs.mean(0), rtol=0.05, atol=0)


def test_a_slow_second_moment_does_not_freeze():
    twins = Twins([torch.zeros(4096, dtype=BF16)])
    steady = torch.arange(4096) % 32 == 0  # these hold the top of each group's grid
    for step in range(1000):
        twins.step([torch.where(steady, 1.0, 0.5 if step < 100 else 0.01)])
    ours, theirs = twins.optimizer.state_dict()["state"][0]["exp_avg_sq"], twins.adamw.state[twins.theirs[0]]
    torch.testing.assert_close(ours[~steady].double().mean(), theirs["exp_avg_sq"][~steady].mean(), rtol=0.02, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -3e38])
def test_a_gradient_that_is_not_finite_damages_nothing(bad, device):
    twins = Twins([torch.randn(100).to(device, BF16), torch.randn(7).to(device)])
    twins.step([torch.randn(100), torch.randn(7)])
    weights, state = snapshot(twins.optimizer)
    gradient = torch.randn(100).index_fill(0, torch.tensor([5, 99]), bad)
    twins.step([gradient, torch.full((7,), bad)])
    now, state_now = snapshot(twins.optimizer)
    assert_same((now[1], state_now[1]), (weights[1], state[1]))
    for key in ("correction", "exp_avg_ratio", "exp_avg_sq"):
        for span in (slice(32), slice(96, None)):
            assert_same((now[0][span], state_now[0][key][span]), (weights[0][span], state[0][key][span]))
        assert state_now[0][key].isfinite().all() and (state_now[0][key] != state[0][key]).any()


def test_fp32_weights_beside_bf16_ones_get_adamw_itself_with_groups_and_a_scheduler(device):
    def run(kind, **settings):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(40).to(device, dtype)) for dtype in (torch.float32, torch.float32, BF16)]
        optimizer = kind([{"params": weights[:1], "lr": 0.1, "weight_decay": 0.3}, {"params": weights[1:]}], **settings)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=10)
        for _ in range(4):
            optimizer.zero_grad()
            optimizer.step(lambda: sum(it.float().sin().sum() for it in weights).backward())
            scheduler.step()
        return weights

    assert_same(run(CompactAdamW)[:2], run(torch.optim.AdamW, fused=True)[:2])


def test_a_saved_state_resumes_bit_for_bit(device):
    def steps(optimizer, seeds):
        for seed in seeds:
            torch.manual_seed(seed)
            for weight in optimizer.param_groups[0]["params"][1:]:
                weight.grad = (torch.randn(weight.shape) * 10 ** (-6 * torch.rand(weight.shape))).to(weight)
            optimizer.step()

    weights = [torch.randn(shape).to(device, BF16) for shape in ((3,), (50, 41), (5,))] + [torch.randn(4).to(device)]
    first, file = CompactAdamW(map(nn.Parameter, weights), lr=0.01), io.BytesIO()
    steps(first, range(3))
    torch.save(first.state_dict(), file)
    second = CompactAdamW(nn.Parameter(it.clone()) for it in weights)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu"))
    for optimizer in (first, second):
        steps(optimizer, range(3, 6))
    assert_same(snapshot(first), snapshot(second))


def test_a_weight_that_is_set_to_zero_from_outside_stays_finite(device):
    twins = Twins([torch.randn(64).to(device, BF16)])
    twins.step([torch.randn(64)])
    version = twins.ours[0].detach().zero_()._version
    twins.step([torch.randn(64)])
    assert 0 < twins.ours[0].abs().max() < 2e-3 and twins.ours[0]._version > version


def test_weights_gradients_and_state_take_7_bytes_and_an_eighth():
    twins = Twins([torch.randn(64, 64, dtype=BF16)])
    twins.step([torch.randn(64, 64)])
    state = [it for it in twins.optimizer.state[twins.ours[0]].values() if torch.is_tensor(it)]
    assert sum(it.nbytes for it in (twins.ours[0], twins.ours[0].grad, *state)) == 7.125 * 64 * 64


def test_what_it_cannot_take_is_refused_and_changes_nothing():
    twins = Twins([torch.randn(8, dtype=BF16)])
    twins.step([torch.randn(8)])
    optimizer, before, saved = twins.optimizer, snapshot(twins.optimizer), twins.optimizer.state_dict()
    newer = saved | {"param_groups": [saved["param_groups"][0] | {"compact_format": 2}]}
    for target, state, message in (
        (optimizer, twins.adamw.state_dict(), "another optimizer"),
        (optimizer, newer, "format 2"),
        (CompactAdamW([torch.zeros(9, dtype=BF16)]), saved, r"shape \(8,\)"),
        (CompactAdamW([torch.zeros(8)]), saved, "not saved for torch.float32"),
    ):
        with pytest.raises(ValueError, match=message):
            target.load_state_dict(state)
    for settings in ({"lr": -1}, {"betas": (0.9, 1)}, {"eps": float("nan")}, {"amsgrad": True}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            optimizer.add_param_group({"params": [torch.zeros(1)], **settings})
    half = torch.zeros(4, dtype=torch.float16)
    half.grad = torch.ones_like(half)
    optimizer.add_param_group({"params": [half]})
    with pytest.raises(TypeError, match="bf16 or fp32"):
        optimizer.step()
    optimizer.param_groups.pop()
    assert_same(snapshot(optimizer), before)
