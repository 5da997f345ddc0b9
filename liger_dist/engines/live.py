"""Find a live model's engine and optimizer. A model refers to neither, so each is recorded when it is built."""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim.optimizer import register_optimizer_step_pre_hook

from liger_dist._imports import when_imported
from liger_dist._internals.engines import fsdp_units, has_gradient, under_no_sync
from liger_dist._internals.expert_parallel import expert_ranks
from liger_dist._internals.modules import parameters
from liger_dist._internals.parallel import local_shape
from liger_dist.engines.deepspeed_json import DeepSpeedJson
from liger_dist.engines.engine import Ddp, Engine, Fsdp, Zero
from liger_dist.engines.optimizers import described
from liger_dist.ops._packed import Packed

_wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


@functools.cache
def watch_engines() -> None:
    """Take note of the engines and optimizers that are built from now on, and of older optimizers when they step."""

    def watch(cls: Any, seen: weakref.WeakSet[Any]) -> None:
        build: Callable[..., None] = cls.__init__

        @functools.wraps(build)
        def build_and_record(self: object, *args: Any, **kwargs: Any) -> None:
            build(self, *args, **kwargs)
            seen.add(self)

        cls.__init__ = build_and_record

    watch(torch.optim.Optimizer, _optimizers)
    watch(nn.parallel.DistributedDataParallel, _wrappers)
    when_imported("torch.distributed.fsdp", lambda fsdp: watch(fsdp.FullyShardedDataParallel, _wrappers))
    when_imported("deepspeed", lambda deepspeed: watch(deepspeed.DeepSpeedEngine, _wrappers))
    register_optimizer_step_pre_hook(lambda optimizer, *_: _optimizers.add(optimizer))


class Weight(NamedTuple):
    shape: tuple[int, ...]  # of the whole tensor, or of this rank's part under tensor or expert parallelism
    stored: torch.dtype
    used: torch.dtype  # in forward
    trained: bool
    key: int  # the same for tied weights
    packed: int = 0  # its bytes, if each rank holds all of it in 4 bits
    shares: int = 1  # the ranks that each have other experts of this shape

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


Weights = dict[nn.Module, dict[str, Weight]]


def weights_of(root: nn.Module) -> Weights:
    """The weights by the module that uses them, even if an engine has flattened, sharded or gathered them."""
    found: Weights = defaultdict(dict)
    for module in root.modules():
        for name, tensor in parameters(module).items():
            if tensor is not None and type(tensor).__name__ != "FlatParameter" and not name.endswith("flat_param"):
                shape, packed = local_shape(tensor), tensor.stored_bytes if isinstance(tensor, Packed) else 0
                found[module][name] = Weight(
                    shape, tensor.dtype, tensor.dtype, tensor.requires_grad, id(tensor), packed
                )
    for unit in fsdp_units(root):
        for users, shape, stored, trained in unit.parameters:
            for module, name in users:
                found[module][name] = Weight(shape, stored, unit.gathered or stored, trained, hash(users[0]))
    for module, own in found.items():
        if (shares := expert_ranks(module)) > 1:
            own.update({name: weight._replace(shares=shares) for name, weight in own.items()})
    return found


def group_inside(layer: nn.Module) -> ProcessGroup | None:
    """The process group that a part of `layer` talks to, and would again when it is recomputed. Else None."""
    return next((unit.group for child in layer.children() for unit in fsdp_units(child)), None)


class LiveEngine:
    """The `Engine` that runs `model`, and what changes about it from call to call. It keeps no model alive."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        outer = [wrapper for wrapper in list(_wrappers) if any(part is model for part in wrapper.modules())]
        root = max(outer, key=lambda wrapper: len(list(wrapper.modules())), default=model)
        units = list(fsdp_units(root))
        stepped = [tensor for unit in units for tensor in unit.stepped] or list(root.parameters())
        own = set(map(id, stepped))
        optimizers = [it for it in list(_optimizers) if any(id(p) in own for g in it.param_groups for p in g["params"])]
        # By name, so that DeepSpeed is not imported.
        zero: Any = next(
            (m for m in root.modules() if "DeepSpeedEngine" in (c.__name__ for c in type(m).__mro__)), None
        )
        if zero is not None:
            optimizers = [
                it for it in [getattr(zero, "basic_optimizer", None)] if isinstance(it, torch.optim.Optimizer)
            ]
        optimizer = described(optimizers, device)
        ddp = next((m for m in root.modules() if isinstance(m, nn.parallel.DistributedDataParallel)), None)
        self.engine = Engine(optimizer=optimizer)
        if zero is not None:
            self.engine = Zero(DeepSpeedJson(zero.config), optimizer=optimizer, ranks=zero.seq_dp_world_size)
        elif units:
            # Experts that are split among ranks are sharded among fewer.
            unit = units[0] if units[0].version == 1 else max(reversed(units), key=lambda it: it.ranks)
            sizes = (dtype and dtype.itemsize for dtype in (unit.gathered, unit.reduced))
            settings: Any = *sizes, any(each.reshard for each in units), unit.offload, under_no_sync(root)
            self.engine = Fsdp(unit.version, *settings, optimizer=optimizer, ranks=unit.ranks)
        elif ddp is not None:
            self.engine = Ddp(ddp.gradient_as_bucket_view, optimizer=optimizer)
        self.root, self.knows_optimizer = weakref.ref(root), bool(optimizers)
        self._zero_accumulates = None if zero is None else zero.gradient_accumulation_steps() > 1
        self._stepped, self._optimizers = [*map(weakref.ref, stepped)], [*map(weakref.ref, optimizers)]

    def fingerprint(self) -> tuple[object, ...]:
        """Changes when all this must be read again: weights are frozen or thawed, or an optimizer comes or steps."""
        states = [None if (each := ref()) is None else bool(each.state) for ref in self._optimizers]
        trained = sum(tensor.requires_grad for tensor in self._tensors())
        root, engine = self.root(), self.engine
        # Once is enough: the last batch of such a step is reduced, and meets the whole gradients of the others.
        no_sync = isinstance(engine, Fsdp) and root is not None and (engine.no_sync or under_no_sync(root))
        return root is None, trained, no_sync, *states, not states and len(_optimizers), len(_wrappers)

    def accumulating(self) -> bool:
        """Whether the gradients of an earlier batch are there. DeepSpeed takes them off the parameters."""
        return any(map(has_gradient, self._tensors())) if self._zero_accumulates is None else self._zero_accumulates

    def _tensors(self) -> list[Tensor]:
        return [tensor for ref in self._stepped if (tensor := ref()) is not None]
