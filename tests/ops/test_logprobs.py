import random

import pytest
import torch
import torch.nn.functional as F

from liger_dist import ops
from scripts.sweep.meter import Meter
from tests.compare import TOLERANCE, assert_close
from tests.ops.test_cross_entropy import DTYPES, problem


@pytest.mark.parametrize("seed", range(9))
def test_logprobs_and_entropy_equal_float64(device, seed):
    rng, dtype, entropy = random.Random(seed), DTYPES[seed % 3], seed % 2 == 0
    *tensors, target = problem(device, dtype, vocabulary=rng.choice([33, 300]))
    temperature, scale, softcap = rng.choice([1, 0.7, 2.0]), rng.choice([1, 0.5]), rng.choice([None, 3.0])
    options = {"temperature": temperature, "scale": scale, "softcap": softcap, "entropy": entropy}
    found = ops.linear_logprobs(
        *tensors[:2], target, bias=tensors[2], loss_scratch_mib=rng.choice([1, 0.004]), **options
    )
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    logits = F.linear(*wide) * scale
    everything = ((logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature).log_softmax(-1)
    expected = [everything.gather(-1, target.clamp(min=0)[..., None])[..., 0], -(everything.exp() * everything).sum(-1)]
    found, expected = list(found) if entropy else [found], [value * (target >= 0) for value in expected[: 1 + entropy]]
    seeds = [torch.randn_like(value) for value in found]
    found += torch.autograd.grad(found, tensors, seeds)
    expected += torch.autograd.grad(expected, wide, [value.double() for value in seeds])
    for value, right in zip(found, expected, strict=True):
        assert_close(value, right, TOLERANCE[dtype])


def test_without_gradients_it_costs_one_gemm():
    hidden, weight, _, target = problem("cpu", ignored=0)
    with Meter() as meter, torch.inference_mode():
        ops.linear_logprobs(hidden, weight, target, entropy=True)
    assert meter.flops == 2 * target.numel() * weight.numel()


@pytest.mark.parametrize("temperature", [0, -1, float("nan")])
def test_a_bad_temperature_is_named(temperature):
    hidden, weight, _, target = problem("cpu")
    with pytest.raises(ValueError, match="temperature must be a positive number"):
        ops.linear_logprobs(hidden, weight, target, temperature=temperature)
