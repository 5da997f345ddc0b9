"""How transformers' `ep_size` and DeepSpeed's AutoEP split experts among ranks, and send them their tokens."""

import inspect
from typing import Any

from torch import nn

from liger_dist._home import home

_TRANSFORMERS = "transformers.distributed.expert_parallel"
_DEEPSPEED = "deepspeed.moe.ep_experts"
OWN_FORWARD = "experts_forward"  # what a dispatcher calls on the rows that it has brought


def dispatchers(module: nn.Module) -> list[Any]:
    """Return the dispatchers among which transformers' forward of these experts chooses. Most modules have none."""
    if home(forward := vars(module).get("forward")) != _TRANSFORMERS:
        return []
    outer = inspect.getclosurevars(forward).nonlocals.get("implementation")  # type: ignore[arg-type]
    found = [it for it in (outer, *getattr(outer, "__dict__", {}).values()) if hasattr(it, OWN_FORWARD)]
    return found if all(type(it).__module__ == _TRANSFORMERS for it in found) else []


def is_autoep_block(module: nn.Module) -> bool:
    """Whether it is the router, the exchange and the experts that AutoEP puts in the place of a model's own."""
    return home(type(module).forward) == "deepspeed.module_inject.auto_ep_layer" and hasattr(module, "ep_group")


def is_autoep_experts(module: nn.Module) -> bool:
    return home(type(module).forward) == _DEEPSPEED and type(module).__name__ == "GroupedExperts"


def has_own_gemms(experts: nn.Module) -> bool:
    """Whether something, such as quantisation, has replaced the grouped GEMM of AutoEP's experts."""
    leaf = getattr(experts, "grouped_mm", None)
    replaced = leaf is not None and (type(leaf).__module__ != _DEEPSPEED or leaf.operation is not None)
    return replaced or getattr(experts, "grouped_mm_fn", None) is not None


def exchanges_tokens(layer: nn.Module) -> bool:
    return any(is_autoep_block(it) or dispatchers(it) for it in layer.modules())


def expert_ranks(module: nn.Module) -> int:
    """Return the number of ranks among which these experts are split. It is 1 for any other module."""
    if found := dispatchers(module):
        return found[0].ep_mesh.size()
    group = getattr(module._parameters.get("w1"), "group_name", "") if is_autoep_experts(module) else ""
    return int(group.removeprefix("ep_size_") or 1)
