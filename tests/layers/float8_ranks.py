"""On each rank: under each engine, a step in FP8 gives the weights that one process gives on all the ranks' rows."""

import gc
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard

import liger_dist
from liger_dist.fuse.apply import report_of
from liger_dist.layers.linear.eight_bit_models import pair_eight_bits
from liger_dist.layers.linear.paired import paired_weights
from liger_dist.report import fused_layers
from tests.compare import assert_close
from tests.engines.support import LEARNING_RATE, Engine, finish, start
from tests.integrations import shim
from tests.layers.test_eight_bit import FORMATS, load_in_fp8, save_in_fp8
from tests.layers.test_float8 import SIZES
from tests.support import noted, padded, tiny, with_lora

# The model, and the format of its checkpoint. Cohere's layers run their own code.
CASES = ("llama", None), ("cohere", None), ("qwen2", FORMATS[0]), ("cohere", FORMATS[-1])
BF16 = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "liger_dist": {"fp8": True}}


def build(kind, form, dtype=torch.float32):
    if form:
        return with_lora(load_in_fp8(Path(folder, kind), dtype))
    return with_lora(tiny(kind, **SIZES)) if kind == "cohere" else tiny(kind, **SIZES)


def rows(rank):
    return padded([11, 3 + rank], seed=rank)


@cache
def alone(kind, form):
    """Each trained weight, and its update."""
    liger_dist.apply(model := build(kind, form), fp8=True)
    pair_eight_bits(model)
    for rank in range(dist.get_world_size()):
        (model(**rows(rank)).loss / dist.get_world_size()).backward()
    return {name: (it.detach(), -LEARNING_RATE * it.grad) for name, it in model.named_parameters() if it.requires_grad}


def check_update(name, kind, form):
    engine = Engine(name, model := build(kind, form), device, {"fp8": True})
    engine.backward_and_step(engine.model(**rows(dist.get_rank())).loss)
    found = engine.weights()
    for key, (before, update) in alone(kind, form).items():
        assert_close(found[key] - before, update, 1e-3, f"{name} {kind} {form} {key}")  # 16 bits are 0.1 away
    assert len(paired_weights(model)) == 14 * bool(form) and not noted(report_of(model), "cast up")
    assert not noted(report_of(model), "Padding is not dropped")
    assert kind == "cohere" or fused_layers(report_of(model)) == (2, 2)


def fused(dtype=torch.float32):
    liger_dist.apply(model := build(*CASES[2], dtype), fp8=True)
    return model


def check_mixed_precision(name):
    """An engine that casts to bf16 leaves the values and their fp32 scales as they are stored."""
    model, seen = fused(), []
    linear = model.get_submodule("base_model.model.model.layers.1.mlp.down_proj.base_layer")
    right = linear.weight.float() * linear.weight_scale_inv.repeat_interleave(16, 0).repeat_interleave(16, 1)
    linear.register_forward_hook(lambda it, *_: seen.append((it.weight.nbytes, it.dequantised(it.weight, right.dtype))))
    if name.startswith("zero"):
        config = BF16 | {"zero_optimization": {"stage": int(name[-1]), "stage3_param_persistence_threshold": 0}}
        optimizer = torch.optim.AdamW(it for it in model.parameters() if it.requires_grad)
        model = liger_dist.deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    elif name == "fsdp1":
        policy = liger_dist.fsdp.auto_wrap_policy(model)
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, mixed_precision=MixedPrecision(torch.bfloat16), device_id=device
        )
    else:
        liger_dist.fsdp.shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with torch.autocast(device.type, torch.bfloat16):
        assert model(**rows(0)).loss.isfinite()
    ((size, found),) = seen
    assert size == right.numel() and torch.equal(found, right)


def check_torchs_own_calls():
    """With no helper of ours, FSDP gives the loss of one process, or is refused."""
    right = fused()(**rows(0)).loss
    assert_close(FullyShardedDataParallel(fused(), device_id=device, use_orig_params=True)(**rows(0)).loss, right)
    assert_close(fully_shard(fused())(**rows(0)).loss, right)
    with pytest.raises(RuntimeError, match=r"has been cast.*liger_dist\.fsdp\.shard"):
        fully_shard(fused(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))(**rows(0))


def check_accelerate():
    """Trainer takes this way to FSDP2. The optimizer is given the frozen weights and their scales too."""
    shim.install()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=True
    )
    accelerator, model = Accelerator(mixed_precision="bf16", fsdp_plugin=plugin), fused(torch.bfloat16)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), LEARNING_RATE))
    ours = liger_dist.fsdp.shard(fused(torch.bfloat16), mp_policy=plugin.mixed_precision_policy)
    for each, steps in ((model, optimizer), (ours, torch.optim.SGD(ours.parameters(), LEARNING_RATE))):
        with torch.autocast(device.type, torch.bfloat16):
            each(**rows(dist.get_rank())).loss.backward()
        steps.step()
    for (key, found), right in zip(model.named_parameters(), ours.parameters(), strict=True):
        assert torch.equal(found.to_local(), right.to_local()), key


def check_deepspeed_that_would_round_the_pairs():
    config = BF16 | {"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}
    with pytest.raises(ValueError, match='"zero_quantized_weights" would corrupt the weights in FP8; turn it off'):
        liger_dist.deepspeed.initialize(model=fused(torch.bfloat16), config=config)


if __name__ == "__main__":
    device, (folder, *engines) = start(), sys.argv[1:]
    for kind, form in CASES[2:] if dist.get_rank() == 0 else ():
        save_in_fp8(form, Path(folder, kind), kind)
    dist.barrier()
    check_torchs_own_calls()
    check_accelerate()
    for name in engines:
        gc.freeze()
        for case in CASES:
            check_update(name, *case)
        if name in ("fsdp1", "fsdp2", "zero2", "zero3"):
            check_mixed_precision(name)
        print(f"{name} holds")
    check_deepspeed_that_would_round_the_pairs()
    finish()
