"""How DeepSpeed, transformers and torch split a sequence or a weight among ranks. None of them offers a way to ask."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._home import home
from liger_dist._internals import Private
from liger_dist._internals.autograd import Operator
from liger_dist._internals.modules import own_tensor, whole_shape
from liger_dist._internals.transformers import attention_implementation
from liger_dist._types import Args

_AUTOTP = "deepspeed.module_inject.layers"
_SIZES = "_partition_sizes"  # DeepSpeed 0.18 has none. A split head without it is left alone, and the report says so.
_BY_NAME = Private(
    "torch.distributed.distributed_c10d:_resolve_process_group",
    '"fit" does not see the collectives of a DTensor',
    lambda _: None,
)


def _closure(function: Any, package: str) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if home(function).startswith(package) else {}


def ulysses(model: nn.Module) -> Any:
    """The `UlyssesSPAttentionHF` that a model's attention goes through, or None."""
    if (package := "deepspeed.runtime.sequence_parallel.ulysses_sp") not in sys.modules:
        return None
    config, registry = vars(model).get("config"), sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    found = _closure(registry.get(attention_implementation(config)), package).values() if config else ()
    return next((it for it in found if isinstance(it, sys.modules[package].UlyssesSPAttentionHF)), None)


def context_parallel_group() -> dist.ProcessGroup | None:
    """The ranks that share a sequence, inside torch's `context_parallel`. Else None."""
    mesh = _closure(F.scaled_dot_product_attention, "torch.distributed.").get("device_mesh")
    return None if mesh is None else mesh.get_group()


def local_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of the largest part that tensor or expert parallelism gives a rank, before any sharding."""
    shape, mesh = list(whole_shape(tensor)), cast(Any, getattr(tensor, "device_mesh", None))
    for index, name in enumerate(getattr(mesh, "mesh_dim_names", None) or ()):
        placement = tensor.placements[index]  # type: ignore[attr-defined]
        if name in ("tp", "ep") and hasattr(placement, "dim"):
            shape[placement.dim] = -(-shape[placement.dim] // mesh.size(index))
    return tuple(shape)


def is_tensor_parallel(module: nn.Module) -> bool:
    """Whether a call of this very module talks to the ranks that have the other parts of its weight."""
    state = vars(module)
    return state.get("mp_group") is not None or ".tensor_parallel" in home(state.get("forward"))


def split_rows(linear: nn.Module, forward: object) -> tuple[dist.ProcessGroup, list[int], bool] | None:
    """Describe a linear map that is split by rows: its group, each rank's rows, and whether it gathers its result.

    `forward` is the one in the instance, or None. The result is None if a call of the map does anything more.
    """
    kind, state = type(linear), vars(linear)
    if kind.__module__ == home(kind.forward) == _AUTOTP and forward is None and _SIZES in state:
        gathers = kind.__name__ == "LinearLayer" and state.get("gather_output", False)
        theirs = state.get("fused_loss_capture") is not None or getattr(linear, "defer_collectives_to_compiler", False)
        known = (gathers or kind.__name__ == "VocabParallelLinear") and not theirs and state["mp_group"] is not None
        return (state["mp_group"], list(state[_SIZES]), gathers) if known else None
    held, weight = _closure(forward, "transformers.distributed.tensor_parallel"), own_tensor(linear, "weight")
    style, mesh = held.get("self", ()), held.get("mesh", ())
    if type(style).__name__ != "ColwiseParallel" or not style.use_local_output or mesh.ndim != 1:
        return None
    plain = getattr(held.get("original_forward"), "__func__", None) is nn.Linear.forward
    if not (plain and style.input_layouts.is_replicate() and style.output_layouts.is_replicate()):
        return None
    if not hasattr(weight, "placements") or not weight.placements[-1].is_shard(0):
        return None
    most = -(-len(weight) // mesh.size())
    return mesh.get_group(), [max(min(most, len(weight) - rank * most), 0) for rank in range(mesh.size())], True


def is_autotp_loss(function: Any) -> bool:
    """Whether it is DeepSpeed's causal loss over a split vocabulary, as AutoTP sets that up by default."""
    kind = type(function)
    if home(kind.__call__) != "deepspeed.sequence.cross_entropy" or kind.__name__ != "VocabParallelCausalLMLoss":
        return False
    return (function.sp_group, function.ignore_index, function.backend) == (None, -100, "torch")


def groups_of(operator: Operator, args: Args) -> Iterator[dist.ProcessGroup]:
    """Yield the process group, if `operator` is a collective."""
    for value in args if "c10d" in operator.namespace else ():
        if isinstance(value, torch.ScriptObject) and "ProcessGroup" in str(value._type()):
            yield dist.ProcessGroup.unbox(value)
        elif isinstance(value, dist.ProcessGroup):
            yield value
    if "c10d_functional" in operator.namespace and isinstance(args[-1], str):
        yield from filter(None, [_BY_NAME.value(args[-1])])
