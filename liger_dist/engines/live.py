"""Read what surrounds a live model: its engine, its optimizer, and the true shapes of its weights."""

import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist.engines import engine as footprint
from liger_dist.engines.engine import Footprint, Fsdp, Optimizer, Parameters


class Weight(NamedTuple):
    shape: tuple[int, ...]  # of the whole tensor
    stored: torch.dtype
    used: torch.dtype  # in forward
    trained: bool
    key: int  # the same for tied weights

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


Weights = dict[nn.Module, dict[str, Weight]]


def weights_of(root: nn.Module) -> Weights:
    """By the module that uses them, however an engine has flattened, sharded or gathered them."""
    found: Weights = defaultdict(dict)
    for module in root.modules():
        for name, tensor in module._parameters.items():
            if tensor is not None and name != "_flat_param":
                shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
                found[module][name] = Weight(shape, tensor.dtype, tensor.dtype, tensor.requires_grad, id(tensor))
    for handle in _fsdp1_handles(root):
        flat, dtypes = handle.flat_param, (handle._orig_param_dtype, handle._fwd_bwd_param_dtype)
        for index, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
            trained = (flat if flat._params is None else flat._params[index]).requires_grad
            found[info.module][info.param_name] = Weight(tuple(shape), *dtypes, trained, id(info))
        for tied in flat._shared_param_infos:
            found[tied.module][tied.param_name] = found[tied.prim_module][tied.prim_param_name]
    for group in _fsdp2_groups(root):
        for each in group.fsdp_params:
            shard, info = each.sharded_param, each._module_info
            used = group.mp_policy.param_dtype or shard.dtype
            weight = Weight(tuple(shard.shape), shard.dtype, used, shard.requires_grad, id(each))
            users = zip(info.shared_modules, info.shared_param_names, strict=True)
            for module, name in ((info.module, info.param_name), *users):
                found[module][name] = weight
    return found


def shard_group(layer: nn.Module) -> Any:
    """The process group of an FSDP unit that lies inside `layer`, which a repeat would gather again. Else None."""
    for child in layer.children():
        for handle in _fsdp1_handles(child):
            return handle.process_group
        for group in _fsdp2_groups(child):
            return getattr(group.mesh_info, "shard_process_group", None)
    return None


def _modules_and_optimizers(model: nn.Module) -> list[Any]:
    def listed() -> list[Any]:
        return [found for found in gc.get_objects() if issubclass(type(found), (nn.Module, torch.optim.Optimizer))]

    live = listed()
    if any(each is model for each in live):
        return live
    # `gc.freeze` has hidden the model, and perhaps what was built round it.
    gc.unfreeze()
    try:
        return listed()
    finally:
        gc.freeze()


class Surroundings:
    """A model holds no reference to its wrappers or its optimizer, so they are looked for among the live objects."""

    def __init__(self, model: nn.Module) -> None:
        live = _modules_and_optimizers(model)
        parents = {id(child): each for each in live for child in vars(each).get("_modules", {}).values()}
        root = model
        while (parent := parents.pop(id(root), None)) is not None:
            root = parent
        self._root = weakref.ref(root)
        self.weights = weights_of(root)
        self._stepped = list(_stepped_tensors(root))
        own = {id(tensor) for tensor in self._stepped}
        optimizers = [each for each in live if not isinstance(each, nn.Module) and "state" in vars(each)]
        optimizers = [each for each in optimizers if any(id(p) in own for g in each.param_groups for p in g["params"])]
        if (engine := _first(root, "DeepSpeedEngine")) is not None:
            inner = getattr(engine, "basic_optimizer", None)
            optimizers = [inner] if isinstance(inner, torch.optim.Optimizer) else []
        self._optimizers = [weakref.ref(each) for each in optimizers]

    def fingerprint(self) -> tuple[Any, ...]:
        """Changes when all this must be read again: weights are frozen or thawed, or an optimizer has stepped."""
        states = [None if (each := ref()) is None else bool(each.state) for ref in self._optimizers]
        return self._root() is None, sum(tensor.requires_grad for tensor in self._stepped), *states

    def accumulating(self) -> bool:
        """Whether the gradients of an earlier batch are there."""
        root: Any = self._root()
        if root is not None and "micro_steps" in vars(root):  # DeepSpeed takes them off the parameters
            return root.gradient_accumulation_steps() > 1
        return any(t.grad is not None or getattr(t, "_saved_grad_shard", None) is not None for t in self._stepped)

    def footprint(self, parameters: Parameters, device: torch.device) -> Footprint:
        root, optimizer = self._root(), self._optimizer(device)
        assert root is not None
        if (engine := _first(root, "DeepSpeedEngine")) is not None:
            return footprint.zero(parameters, optimizer, engine.dp_world_size, engine._config._param_dict)
        for handle in _fsdp1_handles(root):
            strategy = handle._sharding_strategy.name
            ranks = handle.world_size if handle.uses_sharded_strategy else 1
            mixed = handle._fwd_bwd_param_dtype != handle._orig_param_dtype
            sizes = handle._fwd_bwd_param_dtype.itemsize if mixed else None, handle._reduce_dtype.itemsize
            reshard = strategy in ("FULL_SHARD", "HYBRID_SHARD")
            return footprint.fsdp(parameters, optimizer, Fsdp(1, ranks, *sizes, reshard, handle._offload_params))
        if groups := list(_fsdp2_groups(root)):
            policy, ranks = groups[-1].mp_policy, getattr(groups[-1].mesh_info, "shard_mesh_size", 1)
            sizes = (
                policy.param_dtype and policy.param_dtype.itemsize,
                policy.reduce_dtype and policy.reduce_dtype.itemsize,
            )
            reshard = any(group.post_forward_mesh_info is not None for group in groups)
            offload = type(groups[-1].offload_policy).__name__ == "CPUOffloadPolicy"
            return footprint.fsdp(parameters, optimizer, Fsdp(2, ranks, *sizes, reshard, offload))
        if (wrapper := _first(root, "DistributedDataParallel")) is not None:
            return footprint.ddp(parameters, optimizer, wrapper.gradient_as_bucket_view)
        return footprint.unsharded(parameters, optimizer)

    def _optimizer(self, device: torch.device) -> Optimizer:
        """Without one, PyTorch's Adam as it comes: its state has the weights' type."""
        found = [each for ref in self._optimizers if (each := ref()) is not None]
        optimizer = max(found, key=lambda each: len(each.state), default=None)
        options = {} if optimizer is None else optimizer.defaults
        slots: float = 2
        if optimizer is not None and optimizer.state:
            # The median, because a few parameters are gathered just now, and larger than their state was made for.
            states = [(tensor, state) for tensor, state in optimizer.state.items() if _bytes(tensor)]
            slots = median([sum(map(_bytes, state.values())) / _bytes(tensor) for tensor, state in states] or [slots])
        elif isinstance(optimizer, torch.optim.SGD):
            slots = bool(options["momentum"])
        elif optimizer is not None:
            slots += bool(options.get("amsgrad"))
        own_kernel = optimizer is not None and "foreach" not in options
        if options.get("fused") or own_kernel or isinstance(optimizer, torch.optim.SGD):
            return Optimizer(slots)
        together = options.get("foreach") or (options.get("foreach") is None and device.type == "cuda")
        return Optimizer(slots, "all" if together else "one by one")


def _bytes(value: Any) -> int:
    """Of a tensor. A step count, or anything else, has none."""
    return value.numel() * value.element_size() if isinstance(value, Tensor) and value.ndim else 0


def _first(root: nn.Module, class_name: str) -> Any:
    """By name, so that DeepSpeed is not imported."""
    return next((each for each in root.modules() if any(c.__name__ == class_name for c in type(each).__mro__)), None)


def _fsdp1_handles(root: nn.Module) -> Iterator[Any]:
    for module in root.modules():
        if "_fsdp_wrapped_module" in module._modules and (handle := vars(module).get("_handle")) is not None:
            yield handle


def _fsdp2_groups(root: nn.Module) -> Iterator[Any]:
    for module in root.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            several = getattr(state, "_fsdp_param_groups", None)
            yield from filter(None, [state._fsdp_param_group] if several is None else several)


def _stepped_tensors(root: nn.Module) -> Iterator[Tensor]:
    """What an optimizer would be given. During a forward, FSDP has put other tensors in their place."""
    handles, groups = list(_fsdp1_handles(root)), list(_fsdp2_groups(root))
    for handle in handles:
        yield from (handle.flat_param, *(handle.flat_param._params or ()))
    yield from (each.sharded_param for group in groups for each in group.fsdp_params)
    if not handles and not groups:
        yield from root.parameters()
