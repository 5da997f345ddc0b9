"""A model under each engine, as a user would set it up. The last two split the work among pairs of ranks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy

import liger_dist
from benchmarks.models import prepare

# DeepSpeed's engines come last, since ZeRO-3 replaces `F.linear` for good, and Ulysses SDPA.
DATA_PARALLEL = ("fsdp2", "fsdp2, fp32 shards", "fsdp1, fp32 shards", "zero2", "zero3")
PAIRED = ("zero2, AutoTP", "zero3, Ulysses")


class Sharded:
    """A call is one step on all `rows`, of which this rank takes its share. `loss` is then this rank's mean."""

    def __init__(self, name: str, variant: str, model: Any, optimizer: Callable[[Iterable[Tensor]], Any]) -> None:
        self._name, self._engine = name, list[Any]()
        liger_dist.apply(model, enabled=False)  # so that the engine leaves the choice to `prepare`
        self._run = prepare(variant, model, self._engine, autocast=False)
        model.register_forward_hook(lambda _, __, output: setattr(self, "loss", output.loss.detach()))
        if name.startswith("zero"):
            self._optimizer = _deepspeed(name, model, optimizer)
            self._engine.append(self._optimizer)
            return
        dtype, device = model.dtype, model.device
        model = model.float() if "fp32 shards" in name else model
        if name.startswith("fsdp2"):
            model = liger_dist.fsdp.shard(model, mp_policy=MixedPrecisionPolicy(dtype))
        else:
            options = {"auto_wrap_policy": liger_dist.fsdp.auto_wrap_policy(model), "device_id": device}
            model = FullyShardedDataParallel(model, mixed_precision=MixedPrecision(dtype), **options)
            self._engine.append(model)
        self._optimizer = optimizer(model.parameters())

    def __call__(self, rows: Tensor) -> None:
        sharing = 1 + (self._name in PAIRED)
        ids = rows.chunk(dist.get_world_size() // sharing)[dist.get_rank() // sharing]
        batch = {"input_ids": ids, "labels": ids}
        if "Ulysses" in self._name:
            places = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
            shifted = F.pad(ids[:, 1:], (0, 1), value=-100)
            batch |= {"position_ids": places, "labels": shifted, "shift_labels": shifted}
            batch = {key: it.chunk(2, 1)[dist.get_rank() % 2].contiguous() for key, it in batch.items()}
            batch["num_items_in_batch"] = ids[:, 1:].numel()  # the engine sums over the pair
        self._run(batch)
        self._optimizer.step()
        self._optimizer.zero_grad()


def _deepspeed(name: str, model: Any, optimizer: Any) -> Any:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    config: dict[str, Any] = {"zero_optimization": {"stage": int(name[4])}, "zero_allow_untested_optimizer": True}
    config |= {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": model.dtype == torch.bfloat16}}
    config["gradient_clipping"], mpu = 0.0, None
    if "AutoTP" in name:
        config["tensor_parallel"] = {"autotp_size": 2}
    elif "Ulysses" in name:
        config["sequence_parallel_size"] = 2
        mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, micro_batch_size=8)
    return liger_dist.deepspeed.initialize(model=model, optimizer=optimizer, config=config, mpu=mpu)[0]
