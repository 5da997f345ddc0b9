"""What is inside an `nn.Module`: its tables of children, weights and hooks, and what Accelerate adds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from operator import attrgetter, is_not, itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist._internals import Private
from liger_dist._internals.autograd import VERSIONS

State = Mapping[str, Any]  # a module's `__dict__`
Hook = Callable[..., object]
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_NOTHING = "nothing is fused"
_GLOBAL_HOOKS = [Private(f"torch.nn.modules.module:_global{table}", _NOTHING, {}) for table in _HOOK_TABLES]
_GLOBAL_TABLES = [table.value for table in _GLOBAL_HOOKS]
REPLICATE, REDUCE = "_replicate_for_data_parallel", "__reduce_ex__"  # through which a module is copied
PATCHES = "_liger_dist_patches"  # the list of ours in a module's `__dict__`, innermost first
_ESSENTIAL = [
    *(Private("torch:nn.Module.__init__", _NOTHING, uses=name) for name in ("_modules", "_parameters", "_buffers")),
    *(Private("torch:nn.Module.__init__", _NOTHING, uses=name) for name in _HOOK_TABLES),
    *_GLOBAL_HOOKS,
    Private(f"torch:nn.Module.{REPLICATE}", _NOTHING),
    VERSIONS,
]
# What a module's `__call__` runs in place of its hooks and its forward, where the instance has one.
CALL = Private(
    "torch:nn.Module.__call__", "a head that an engine has hooks on is not fused", uses="_compiled_call_impl"
)
_HOOKED_CALL = Private("torch:nn.Module._call_impl", CALL.cost)

# These hooks gather and release weights. They never read what a module returns as activations or logits.
ENGINE_PACKAGES = ("deepspeed.", "torch.distributed.fsdp.", "torch.distributed._composable", "liger_dist.")
_TRL = "trl.models.activation_offloading"  # its hooks on the head read no tensor, and only pause the offloading
# Accelerate parks the forward that it wraps under these names: for a `device_map`, and for autocast.
PARKED = ("_old_forward", "_original_forward")


# Attributes that decide what a call does, though no model's code names them.
READ_BY_PLANS = ("_hf_hook", CALL.uses, "output_attentions", "is_causal")


def readable() -> bool:
    """Whether this release of torch has all the private names that fusing needs."""
    return all(_ESSENTIAL)


def call_can_be_replaced() -> bool:
    return bool(CALL and _HOOKED_CALL)


def hooked_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def descendants(module: nn.Module) -> list[nn.Module]:
    """Return what `module.modules()` does, several times faster and in another order."""
    found = [module]
    for each in found:
        if each is not None:
            found += each.__dict__["_modules"].values()
    return [each for each in found if each is not None]


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def table_with(module: nn.Module, name: str) -> Callable[[nn.Module], dict[str, Any]]:
    """Return a getter of the table that holds the tensor `name`. FSDP1 keeps weights as plain attributes."""
    state = module.__dict__
    if state["_parameters"].get(name) is None and (name in state or name in state["_buffers"]):
        return vars if name in state else attrgetter("_buffers")
    return attrgetter("_parameters")


def own_tensor(module: nn.Module, name: str) -> Any:
    """Return the tensor `name`, or None. Reading the attribute would make ZeRO-3 hold it gathered in every step."""
    return table_with(module, name)(module).get(name)


def blank(module: nn.Module) -> nn.Module:
    """Return an empty instance of the module's class, with no finaliser to release what a copy would share."""
    kind: Any = type(module)
    return object.__new__(_without_finaliser(kind) if hasattr(kind, "__del__") else kind)


@cache
def _without_finaliser(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__del__": lambda _: None, "__module__": kind.__module__})


def clone_with(module: nn.Module, stand_ins: Mapping[str, Any], training: bool) -> nn.Module:
    """A module with the same class and settings, no hooks, and `stand_ins` for the attributes of those names."""
    copy = blank(module)
    state = copy.__dict__
    for name, value in vars(module).items():
        state[name] = dict(value.items()) if isinstance(value, dict) else value[:] if type(value) is list else value
        if name.startswith(("_forward_", "_backward_")) and isinstance(value, dict):
            state[name] = type(value)()
    for name in ("forward", REDUCE, CALL.uses, *(patch.slot for patch in state.pop(PATCHES, ()))):
        state.pop(name, None)
    state["_modules"] = {
        name: None if child is None else clone_with(child, {}, training)
        for name, child in module._modules.items()
        if name not in stand_ins
    }
    state.update(stand_ins, training=training)
    return copy


def forward_slot(module: nn.Module) -> str:
    """Return the name of the attribute that holds the real forward. A `device_map`'s hook moves it to another."""
    outer = getattr(module.__dict__.get("forward"), "func", None)
    return PARKED[0] if getattr(outer, "__module__", None) == "accelerate.hooks" else "forward"


def execution_device(module: nn.Module) -> torch.device | None:
    """Where a `device_map` runs this module. None if it has no hook that says so."""
    device = getattr(vars(module).get("_hf_hook"), "execution_device", None)
    return None if device is None else torch.device(device)


def modules_on(device: torch.device, root: nn.Module, outer: torch.device | None = None) -> Iterator[nn.Module]:
    """Yield the modules that run on `device`. One with no hook, such as an adapter, runs where its parent does."""
    own = execution_device(root) or outer
    if own == device:
        yield root
    for child in root.children():
        yield from modules_on(device, child, own)


def only_moved(module: nn.Module) -> bool:
    """Whether Accelerate's hook, if there is one, does no more than move tensors."""
    hook = vars(module).get("_hf_hook")
    return hook is None or (type(hook).__name__ == "AlignDevicesHook" and not hook.no_grad)


def only_moves_inputs(module: nn.Module) -> bool:
    """Whether Accelerate's hook, if there is one, moves inputs and no weights."""
    return only_moved(module) and not getattr(vars(module).get("_hf_hook"), "offload", False)


def only_autocasts(module: nn.Module, forward: object) -> bool:
    """Whether `forward` is the class's own, inside Accelerate's autocast or its hook that moves tensors."""
    parked = [vars(module)[name] for name in PARKED if name in vars(module)]
    stock = parked and getattr(parked[0], "__func__", None) is type(module).forward and only_moved(module)
    code = getattr(getattr(forward, "__func__", getattr(forward, "func", forward)), "__globals__", {})
    return bool(stock) and code.get("__name__", "").startswith("accelerate.")


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Hook], dict[int, Hook]]:
    return module._forward_pre_hooks, module._forward_hooks


def outline_of_modules(states: Iterable[State], called: Sequence[State] = ()) -> Iterator[object]:
    """Yield the ids of some modules' children, and the hooks and weights' classes of the `called` among them.

    This and the next three functions take the `__dict__`s of the modules, and run no Python for each.
    """
    inside = chain.from_iterable(map(dict.values, filter(None, map(_CHILDREN, states))))
    # Torch gives no two hooks one number.
    hook_tables = chain(chain.from_iterable(map(_HOOKS, called)), _GLOBAL_TABLES if called else ())
    weights = chain.from_iterable(map(_VALUES, filter(None, map(_WEIGHTS, called))))
    return chain(map(id, inside), chain.from_iterable(filter(None, hook_tables)), map(type, weights))


def weights_in(states: Iterable[State]) -> Iterator[Tensor]:
    return filter(partial(is_not, None), chain.from_iterable(map(_VALUES, map(_WEIGHTS, states))))


def buffers_in(states: Iterable[State]) -> Iterator[Tensor | None]:
    return chain.from_iterable(map(_VALUES, filter(None, map(itemgetter("_buffers"), states))))


def inner_tables(states: Iterable[State]) -> Iterator[dict[Any, Any]]:
    """Yield the modules' tables of children, buffers and forward hooks, and the tables of global hooks."""
    return chain(chain.from_iterable(map(_INNER, states)), _GLOBAL_TABLES)


_CHILDREN, _WEIGHTS, _HOOKS = itemgetter("_modules"), itemgetter("_parameters"), itemgetter(*_HOOK_TABLES)
_VALUES = methodcaller("values")  # compressed-tensors keeps weights in mappings that are no dicts
_INNER = itemgetter("_modules", "_buffers", *(name for name in vars(nn.Module()) if name.startswith("_forward_")))


def muted_hook(*_: object) -> None:
    """Holds the place of an engine's hook that is not needed just now."""


def hooks(module: nn.Module) -> Iterator[Hook]:
    """Yield all that a call of `module` runs beside its forward. Torch's global hooks only count, and are left out."""
    own = (hook for table in _HOOK_TABLES for hook in module.__dict__[table].values())
    yield from (hook for hook in own if hook is not muted_hook and _captured(hook) != "attentions")
    yield from (hook for table in _GLOBAL_TABLES for hook in table.values() if not hook_home(hook).startswith("torch."))
    if type(module).__call__ is not nn.Module.__call__ and not hook_home(type(module).__call__).startswith(_LAYERS):
        yield type(module).__call__


# In these Python modules, a class's own `__call__` only checkpoints or raises.
_LAYERS = "transformers.modeling_layers", "torch.nn.modules.container", "peft.tuners._buffer_dict"


def _captured(hook: Any) -> str | None:
    """Return the key that one of transformers' hooks captures, such as "attentions". None for any other hook.

    Once any such output is asked for, transformers installs the hooks of all for good. Each does nothing in a call that
    does not ask for its key.
    """
    if hook_home(hook) != "transformers.utils.output_capturing" or "key" not in (names := hook.__code__.co_freevars):
        return None
    return hook.__closure__[names.index("key")].cell_contents


def may_have_hooks(module: nn.Module) -> bool:
    """A quick test, which is False only if `hooks` would yield nothing."""
    state = module.__dict__
    own = state["_forward_hooks"] or state["_forward_pre_hooks"] or state["_backward_hooks"]
    return bool(own or state["_backward_pre_hooks"] or any(_GLOBAL_TABLES)) or type(module).__call__ is not _CALL


_CALL = nn.Module.__call__


def any_hook(module: nn.Module) -> str | None:
    """Return the name of something that a call of `module` runs beside its forward, or None."""
    return next(map(_name, hooks(module)), None) if may_have_hooks(module) else None


def foreign_hook(module: nn.Module, captures: bool = True) -> str | None:
    """The same as `any_hook`, but an engine's hooks and TRL's do not count.

    Without `captures`, neither do transformers' hooks for hidden states and router logits.
    """
    if not may_have_hooks(module):
        return None
    found = (it for it in _foreign_hooks(module) if captures or _captured(it) not in ("hidden_states", "router_logits"))
    return next(map(_name, found), None)


def may_change_modules(module: nn.Module) -> bool:
    """Whether a hook on it might change a module. Checkpointing's hook on the embeddings does not."""
    return may_have_hooks(module) and any(_name(hook) != _FOR_GRADIENTS for hook in _foreign_hooks(module))


_FOR_GRADIENTS = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"


def _foreign_hooks(module: nn.Module) -> Iterator[Hook]:
    return (hook for hook in hooks(module) if not hook_home(hook).startswith((*ENGINE_PACKAGES, _TRL)))


def hook_home(hook: object) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _name(hook: object) -> str:
    return getattr(getattr(hook, "func", hook), "__qualname__", type(hook).__name__)


def is_wrapper_name(name: str) -> bool:
    """Whether FSDP1's or torch's checkpointing wrapper holds its module under this name."""
    return name.endswith("_wrapped_module")


def unwrapped(module: nn.Module) -> nn.Module:
    inside = children(module)
    return unwrapped(*inside.values()) if len(inside) == 1 and is_wrapper_name(*inside) else module


def whole_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape, also of a parameter that ZeRO-3 has emptied."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def contents(root: nn.Module) -> list[object]:
    """Every attribute, child and weight inside a module, and the items of its containers."""
    values = [value for module in descendants(root) for value in vars(module).values()]
    containers = [it.values() if isinstance(it, dict) else it for it in values if isinstance(it, dict | list | set)]
    return [*values, *chain.from_iterable(containers)]
