"""Copy and pickle a module that has patches. A patch is bound to one instance, so no other may share it.

`copy` and `deepcopy` give the new module patches of its own. A pickle and a replica of `nn.DataParallel` get none.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from torch import nn

from liger_dist._internals.modules import PARKED, PATCHES, REDUCE, REPLICATE
from liger_dist._types import Args

if TYPE_CHECKING:
    from liger_dist.patches.patch import Patch

Reduced = tuple[Any, ...]  # as `__reduce_ex__` returns it
_State = dict[str, Any]  # a module's `__dict__`


def stock_replica(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies a module's `__dict__`, and a patch in it would use the original's weights."""
    replica = getattr(type(module), REPLICATE)(module)
    _remove_patches(replica, vars(replica), keeps_forward=False)
    return replica


def reduce_for_copy(module: nn.Module, protocol: int) -> Reduced:
    make, arguments, *rest = cast(Reduced, type(module).__reduce_ex__(module, protocol))
    return _blank_copy, (make, arguments), *rest


def reduce_for_pickle(module: nn.Module, protocol: int) -> Reduced:
    """Return the stock module. A whole model also gets its options, and the function that applies them again."""
    make, arguments, state, *rest = cast(Reduced, type(module).__reduce_ex__(module, protocol))
    options = [it.fusion.options() for it in vars(module).get(PATCHES, ()) if it.of_model and it.fusion.is_applied]
    _remove_patches(module, state := dict(state), keeps_forward=True)
    if not options:
        return make, arguments, state, *rest
    return make, arguments, (state, options[0]), None, None, import_module("liger_dist._pickles").reopen


def _remove_patches(module: nn.Module, state: _State, keeps_forward: bool) -> None:
    """`state` is a copy of a module's `__dict__`. A forward that a patch covers is bound to the original module."""
    del state[REPLICATE], state[REDUCE]
    for patch in state.pop(PATCHES)[::-1]:
        patch.vacate(module, state, patch.previous if keeps_forward or patch.slot != "forward" else None)


def _blank_copy(make: Callable[..., nn.Module], arguments: Args) -> nn.Module:
    module = make(*arguments)
    vars(module)["__setstate__"] = partial(_fill_copy, module)
    return module


def _fill_copy(module: nn.Module, state: _State) -> None:
    """The state of a deep copy has patches of its own. That of a shallow copy has the original's, so copy them."""
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    own = vars(module)
    # In a deep copy a patch may still be waiting for its state, and then has no `reference`.
    shared: list[Patch] = [
        it for it in own.get(PATCHES, ()) if "reference" in vars(it) and it.reference() is not module
    ]
    if not shared:
        return
    copies = [patch.copy_for(module) for patch in shared]

    def rebound(entry: object) -> object:
        return next((new.entry for old, new in zip(shared, copies, strict=True) if entry == old.entry), entry)

    for patch in copies:
        patch.previous = rebound(patch.previous)
    own.update({place: rebound(own[place]) for place in {*PARKED, *(patch.slot for patch in shared)} & own.keys()})
    own.update({PATCHES: copies, **copies[0].copy_hooks()})
