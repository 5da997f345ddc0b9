"""PEFT's other methods run their own code, and have the gradients that they have without us."""

import gc

import peft
import pytest
import torch

import liger_dist
from tests.support import assert_same_step, noted, padded, tiny

_TARGETS = {"target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"]}
# Each one's config, and whether padding is dropped.
METHODS = {
    "DoRA": (lambda: peft.LoraConfig(use_dora=True, **_TARGETS), True),
    "aLoRA": (lambda: peft.LoraConfig(alora_invocation_tokens=[7, 8], task_type="CAUSAL_LM", **_TARGETS), False),
    "VeLoRA": (lambda: peft.LoraConfig(velora_config=peft.VeloraConfig(), **_TARGETS), False),
    "OSF": (lambda: peft.OSFConfig(**_TARGETS), True),  # whose finaliser removes its hooks on the gradients
    "IA3": (lambda: peft.IA3Config(feedforward_modules=["down_proj"], **_TARGETS), True),
    "HRA": (lambda: peft.HRAConfig(**_TARGETS), True),  # which reads its base layer's weight
    "prompt": (lambda: peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"), True),
    "prefix": (lambda: peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"), False),
}


def adapted(method):
    model = peft.get_peft_model(tiny(), METHODS[method][0]()).train()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    return model


@pytest.mark.parametrize("level", ["lean", "mlp", "layer"])
@pytest.mark.parametrize("method", METHODS)
def test_gradients_are_pefts(method, level):
    if method == "VeLoRA" and not hasattr(peft, "VeloraConfig"):
        pytest.skip("this release of PEFT has no VeLoRA")
    stock, fused, inputs = adapted(method), adapted(method), padded([11, 3, 6])
    report = liger_dist.apply(fused, activations=level, mlp_tile_tokens=8)
    inputs["input_ids"][0, 4:6] = torch.tensor([7, 8])
    for _ in range(2):
        assert_same_step(stock, fused, 2e-5, **inputs)
        gc.collect(1)
    assert bool(noted(report, '"unpad" has no effect')) != METHODS[method][1]
