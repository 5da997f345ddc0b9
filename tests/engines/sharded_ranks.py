"""One of two CPU ranks: `apply` on models whose weights an engine has already taken apart."""

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_grad
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import liger_dist
from scripts.sweep.compare import reached
from tests.compare import assert_close
from tests.engines.support import finish
from tests.families import batch, build

OPTIONS = {"loss": False, "activations": "keep"}


def fsdp1(model, use_orig_params):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)


def fsdp2(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        for unit in (layer.input_layernorm, layer.self_attn, layer.mlp, layer):
            fully_shard(unit, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def losses(model, inputs):
    """Each loss after the first depends on every gradient before it."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    found = []
    for _ in range(3):
        found.append(model(**inputs, use_cache=False).loss)
        found[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(found)


def check_fsdp(wrap):
    stock = build("qwen3")
    count = len(liger_dist.apply(build("qwen3"), **OPTIONS).fused)
    model = wrap(build("qwen3"))
    report = liger_dist.apply(model, **OPTIONS)
    assert (len(report.fused), report.skipped) == (count, {})
    with reached() as ran:
        assert_close(losses(model, batch(stock)), losses(stock, batch(stock)))
    assert ran == {"norm", "mlp", "rope"}


def check_zero3():
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
        "optimizer": {"type": "Adam", "params": {"torch_adam": True}},
    }
    stock = build("gemma2", pad_token_id=None)
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = type(stock)(stock.config)
        assert not model.model.norm.weight.numel()
        assert not liger_dist.apply(model, **OPTIONS).skipped
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(stock.state_dict())
    engine = deepspeed.initialize(model=model, config=config)[0]
    stock(**batch(stock)).loss.backward()
    assert not liger_dist.apply(model, **OPTIONS).skipped  # again, now that every module has the engine's hooks
    with reached() as ran:
        engine.backward(engine(**batch(stock)).loss)
    assert ran == {"norm", "mlp", "rope", "attention"}, ran  # ours takes the softcap
    for parameter, wanted in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(safe_get_full_grad(parameter), wanted.grad, 1e-4)


def check_dtensors():
    mesh = init_device_mesh("cpu", (2,))
    stock, layer = (build("llama").model.layers[0] for _ in range(2))
    columns = ColwiseParallel(use_local_output=False)
    parallelize_module(layer.mlp, mesh, {"gate_proj": columns, "up_proj": columns, "down_proj": RowwiseParallel()})
    parallelize_module(layer.input_layernorm, mesh, SequenceParallel())
    liger_dist.apply(layer, **OPTIONS)
    x = torch.randn(2, 6, 64)
    with reached() as ran:
        assert_close(layer.mlp(x) + 0, stock.mlp(x))
        assert_close(layer.input_layernorm(x).to_local(), stock.input_layernorm(x))
    assert not ran


if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    dist.init_process_group("gloo")
    check_zero3()
    check_fsdp(lambda model: fsdp1(model, use_orig_params=True))
    check_fsdp(lambda model: fsdp1(model, use_orig_params=False))
    check_fsdp(fsdp2)
    check_dtensors()
    finish()
