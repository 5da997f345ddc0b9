"""RMSNorm with a gate, and with a mean for each group of features."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from liger_dist.layers.mixers.norm import FusedGatedNorm
from liger_dist.layers.norm import FusedNorm
from liger_dist.ops._glu import glu
from liger_dist.ops._norm import grouped_rms_norm
from liger_dist.ops._ungated import activated
from scripts.sweep.shrink import randomise
from tests.checks import assert_same_module, install, recognise
from tests.ops.layers import DTYPES, check, randn

qwen4 = pytest.importorskip("transformers.models.qwen4.modeling_qwen4")


@DTYPES
@pytest.mark.parametrize(
    ("groups", "size", "layout"), [(3, 20, "contiguous"), (4, 16, "transposed"), (5, 1, "padded"), (2, 16400, "padded")]
)
def test_each_group_has_a_mean_and_weights_of_its_own(device, dtype, groups, size, layout):
    def reference(x, weight):
        return F.rms_norm(x.unflatten(-1, (groups, size)), (size,), eps=0.5).flatten(-2) * (1 + weight)

    x = randn((2, 7 if size < 100 else 1, groups * size), device, dtype, layout)
    tensors = x, randn((groups * size,), device, dtype)
    check(lambda x, w: grouped_rms_norm(x, groups, w, 0.5, 1.0, "after"), reference, *tensors, grad_layout=layout)


@DTYPES
def test_a_sigmoid_as_a_gate_and_quick_gelu_equal_float64(device, dtype):
    gate, up = (3 * randn((5, 37), device, dtype) for _ in range(2))
    gate[0, :2] = torch.tensor([-1e4, 1e4])
    check(lambda gate, up: glu(gate, up, "sigmoid"), lambda gate, up: gate.sigmoid() * up, gate, up)
    check(lambda x: activated("quick_gelu", x), lambda x: x * (1.702 * x).sigmoid(), gate)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (FusedNorm, lambda: qwen4.Qwen4TextRMSNorm(24, 8)),
        (FusedGatedNorm, lambda: qwen4.Qwen4TextRMSNormGated(24, activation="sigmoid")),
        (FusedGatedNorm, lambda: qwen4.Qwen4TextRMSNormGated(24, activation="silu")),
        (FusedGatedNorm, lambda: Zamba2RMSNormGated(24, 8)),
    ],
)
def test_they_are_recognised_and_equal_stock(device, kind, make):
    randomise(stock := make().to(device))
    inputs = [randn((2, 5, 24), device) for _ in range(1 + (kind is FusedGatedNorm))]
    assert_same_module(install(kind, deepcopy(stock)), stock, *inputs)


def test_another_gate_is_left_alone():
    assert "as its gate" in recognise(FusedGatedNorm, qwen4.Qwen4TextRMSNormGated(24, activation="tanh"))
