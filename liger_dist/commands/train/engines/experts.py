"""`--expert-parallel`: transformers splits the experts and sends them their tokens, and FSDP2 shards each share."""

import re
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from liger_dist._internals.expert_parallel import dispatchers


def mesh_of(device_type: str, ranks: int, parts: int) -> DeviceMesh:
    """Neighbours, which are likely to be on one node, exchange tokens. No two ranks have the same batch."""
    return init_device_mesh(device_type, (ranks // parts, parts, 1), mesh_dim_names=("efsdp", "ep", "tp"))


def split(model: Any, mesh: DeviceMesh) -> None:
    """Split the experts by the model's own `ep_plan`. The names in that plan lack PEFT's wrappers."""
    from transformers.distributed.expert_parallel import apply_expert_parallelism

    base = model.get_base_model() if hasattr(model, "peft_config") else model
    names = [name for name, _ in (*base.named_parameters(), *base.named_modules())]  # the weights must come first
    styles = {name: base.ep_plan.get(re.sub(r"\.\d+(?=\.)", ".*", name).replace(".base_layer", "")) for name in names}
    plan = {name: style for name, style in styles.items() if style and f"{name}.base_layer" not in styles}
    apply_expert_parallelism(base, mesh["ep"], mesh["tp"], plan)


def shard(model: nn.Module, mesh: DeviceMesh, policy: MixedPrecisionPolicy) -> None:
    """Call this before the layers are sharded. An expert gets all ranks' tokens, so all ranks count in its mean."""

    def along(weight: Tensor) -> Shard:
        return Shard(0 if len(weight) % mesh.size() == 0 else 1)  # which is for fewer experts than ranks

    for module in filter(dispatchers, model.modules()):
        unit: Any = fully_shard(
            module, mesh=mesh["efsdp"], mp_policy=policy, reshard_after_forward=True, shard_placement_fn=along
        )
        unit.set_gradient_divide_factor(float(mesh.size()))
        if mesh["efsdp"].size() > 1:  # the reduction that would also divide is NCCL's alone
            unit.set_force_sum_reduction_for_comms(True)
