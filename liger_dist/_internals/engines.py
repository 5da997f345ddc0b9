"""What FSDP and DeepSpeed know of a model, and show through no public call."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist._internals import Private
from liger_dist._internals.modules import hook_home
from liger_dist._internals.parallel import local_shape

_UNSEEN = '"fit" takes the weights for unsharded'
_FLAT = "torch.distributed.fsdp._flat_param:"
_FSDP1 = [
    Private("torch.distributed.fsdp._init_utils:_init_param_handle_from_params", _UNSEEN, uses="_handle"),
    *(
        Private(f"{_FLAT}FlatParameter._init_metadata", _UNSEEN, uses=name)
        for name in ("_param_infos", "_shapes", "_shared_param_infos", "_params")
    ),
    *(
        Private(f"{_FLAT}FlatParamHandle.{method}", _UNSEEN, uses=name)
        for method, names in (
            ("__init__", ("_sharding_strategy", "_offload_params", "_orig_param_dtype")),
            ("_init_param_reduce_dtypes", ("_fwd_bwd_param_dtype", "_reduce_dtype")),
        )
        for name in names
    ),
]
_SHARD = "torch.distributed.fsdp._fully_shard."
_FSDP2 = [
    Private("torch.distributed.fsdp:FSDPModule._get_fsdp_state", _UNSEEN),
    Private(f"{_SHARD}_fsdp_param:FSDPParam.__init__", _UNSEEN, uses="_module_info"),
]
_NO_SYNC = '"fit" does not see `no_sync`'
_SYNCS = Private("torch.distributed.fsdp:FullyShardedDataParallel.no_sync", _NO_SYNC, uses="_sync_gradients")
FSDP2_STATE = Private(f"{_SHARD}_fsdp_state:FSDPState", "`--fuse` waits for a model's first step under FSDP2")
_ZERO3_HOOKS = ("deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx")
ZERO3_LINEAR = "deepspeed.runtime.zero.linear"


class Sharded(NamedTuple):
    """One parameter of FSDP's."""

    users: list[tuple[nn.Module, str]]
    shape: tuple[int, ...]
    stored: torch.dtype
    trained: bool


class Unit(NamedTuple):
    """The parameters that FSDP gathers together."""

    version: int
    parameters: list[Sharded]
    stepped: list[Tensor]  # what an optimizer is given. During a forward, other tensors stand in their place.
    group: Any
    ranks: int  # that share one copy of the weights
    gathered: torch.dtype | None  # under mixed precision
    reduced: torch.dtype | None
    reshard: bool  # after forward
    offload: bool


def is_fsdp(module: nn.Module, class_name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), class_name, ()))


def fsdp_units(root: nn.Module) -> Iterator[Unit]:
    for module in root.modules():
        if is_fsdp(module, "FullyShardedDataParallel") and all(_FSDP1) and vars(module).get("_handle") is not None:
            yield _fsdp1_unit(vars(module)["_handle"])
        elif is_fsdp(module, "FSDPModule") and all(_FSDP2):
            yield from map(_fsdp2_unit, _fsdp2_groups(module))


def under_no_sync(root: nn.Module) -> bool:
    """Whether FSDP has been told to leave the gradients of the coming backward unreduced."""
    for module in root.modules():
        if is_fsdp(module, "FullyShardedDataParallel"):
            return bool(_SYNCS) and not vars(module).get(_SYNCS.uses, True)
        if is_fsdp(module, "FSDPModule") and all(_FSDP2) and (groups := _fsdp2_groups(module)):
            return not groups[0].reduce_grads
    return False


def _fsdp2_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return list(filter(None, groups))


def _fsdp1_unit(handle: Any) -> Unit:
    flat, stored, used = handle.flat_param, handle._orig_param_dtype, handle._fwd_bwd_param_dtype
    found = {
        (info.module, info.param_name): Sharded(
            [(info.module, info.param_name)],
            tuple(shape),
            stored,
            (flat._params[i] if flat._params else flat).requires_grad,
        )
        for i, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True))
    }
    for tied in flat._shared_param_infos:
        found[tied.prim_module, tied.prim_param_name].users.append((tied.module, tied.param_name))
    ranks = handle.world_size if handle.uses_sharded_strategy else 1
    reshard = handle._sharding_strategy.name in ("FULL_SHARD", "HYBRID_SHARD")
    settings = ranks, None if used == stored else used, handle._reduce_dtype, reshard, handle._offload_params
    return Unit(1, list(found.values()), [flat, *(flat._params or ())], handle.process_group, *settings)


def _fsdp2_unit(group: Any) -> Unit:
    found, shards = [], [each.sharded_param for each in group.fsdp_params]
    for info, shard in zip((each._module_info for each in group.fsdp_params), shards, strict=True):
        users = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
        found.append(Sharded(users, local_shape(shard), shard.dtype, shard.requires_grad))
    mesh, policy = group.mesh_info, group.mp_policy
    ranks = getattr(mesh, "shard_process_group", None), getattr(mesh, "shard_mesh_size", 1)
    memory = group.post_forward_mesh_info is not None, type(group.offload_policy).__name__ == "CPUOffloadPolicy"
    return Unit(2, found, shards, *ranks, policy.param_dtype, policy.reduce_dtype, *memory)


def has_gradient(tensor: Tensor) -> bool:
    """FSDP1 puts an earlier batch's aside for the length of a forward."""
    return tensor.grad is not None or getattr(tensor, "_saved_grad_shard", None) is not None


def known_to_zero3(module_or_parameter: Any) -> bool:
    return "ds_id" in module_or_parameter.__dict__


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 puts other tensors in the place of its weights for each forward and backward."""
    return "_is_fsdp_managed_module" in module.__dict__


def fsdp1_takes_a_mixture() -> bool:
    """In a wrap policy: whether a unit may have trained and frozen weights. Only the constructor's frame knows."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    return next((bool(it.f_locals["use_orig_params"]) for it in frames if "use_orig_params" in it.f_locals), False)


def is_flat_view(value: object) -> bool:
    """Whether it is one of the views that FSDP1 gives a module in place of a weight."""
    return isinstance(value, Tensor) and hasattr(value._base, "_is_flat_param")


def is_zero3_hook(hook: Any) -> bool:
    return hook_home(hook) in _ZERO3_HOOKS


def skip_cpu_all_reduce(deepspeed: Any) -> None:
    """Without a GPU DeepSpeed would compile a C++ all-reduce on first use. Gloo's needs no compiler."""
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
