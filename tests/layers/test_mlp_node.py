"""The whole MLP as one node, in bf16."""

import pytest
import torch

from liger_dist.config import Config
from liger_dist.layers.linear.projection import Dense
from liger_dist.layers.mlp import ACTIVATIONS, Mlp
from liger_dist.layers.sublayers import Sublayer, Sublayers
from liger_dist.layers.weights import Planning
from liger_dist.memory.policy import CheckpointPolicy
from tests.compare import assert_close


def dense(weights, planning):
    linears = [torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta") for weight in weights]
    for linear, weight in zip(linears, weights, strict=True):
        del linear.weight
        linear.weight = weight
    return Dense(linears, planning), linears


def check(device, sizes, level, tile_tokens, activation, trained, joint=False):
    tokens, width, inner = sizes
    shapes = (1, tokens, width), (inner, width), (inner, width), (width, inner)
    tensors = [torch.randn(shape, device=device) / (shape[1] ** 0.5 if len(shape) == 2 else 1) for shape in shapes]
    tensors = [tensor.bfloat16().requires_grad_(bool(on)) for tensor, on in zip(tensors, trained, strict=True)]
    x, gate, up, down = wide = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]
    weights = [torch.cat((tensors[2], tensors[1])), tensors[3]] if joint else tensors[1:]
    planning = Planning(Config(), torch.bfloat16, tensors[0])
    (in_proj, _first), (out_proj, _last) = dense(weights[:-1], planning), dense(weights[-1:], planning)
    node = Sublayers(Sublayer(None, Mlp(in_proj, out_proj, activation, not joint)))
    found = node.apply(planning.slots.read(), CheckpointPolicy(level, tile_tokens), None, tensors[0])
    right = (ACTIVATIONS[activation](x @ gate.T) * (x @ up.T)) @ down.T
    assert_close(found, right)
    seed = torch.randn_like(found)
    found.backward(seed), right.backward(seed.double())
    for tensor, exact in zip(tensors, wide, strict=True):
        if exact.requires_grad:
            assert_close(tensor.grad, exact.grad)


@pytest.mark.parametrize(("level", "tile_tokens"), [("lean", 1), ("mlp", 100), ("mlp", 20)])
@pytest.mark.parametrize(
    ("sizes", "activation", "trained"),
    [
        ((130, 72, 264), "silu", (1, 1, 1, 1)),
        ((9, 16, 40), "gelu_tanh", (1, 0, 1, 0)),
        ((30, 7, 13), "gelu", (0, 1, 1, 1)),
    ],
)
def test_it_equals_float64(device, sizes, level, tile_tokens, activation, trained):
    check(device, sizes, level, tile_tokens, activation, trained)


@pytest.mark.gpu
@pytest.mark.parametrize(("level", "activation"), [("lean", "silu"), ("mlp", "silu"), ("lean", "gelu_tanh")])
@pytest.mark.parametrize("joint", [False, True], ids=["apart", "joint, up first"])
def test_real_sizes(level, activation, joint):
    check("cuda", (12001, 1032, 5640), level, 6100, activation, (1, 1, 1, 1), joint)
