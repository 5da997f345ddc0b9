"""Install a forward of ours on one module instance, keep it installed, and remove it.

A patch holds nothing of a call, so threads may share it. It holds its module weakly, so `del model` frees the weights.
"""

import copy
import inspect
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import CodeType, FrameType
from typing import Any, ClassVar, Self, SupportsIndex, TypeVar, cast

import torch
from torch import nn

from liger_dist._internals.modules import PARKED, PATCHES, READ_BY_PLANS, REDUCE, REPLICATE, forward_slot
from liger_dist._internals.trainers import bare_forward
from liger_dist._internals.transformers import runs_default_kernel
from liger_dist.config import Config, entry_for
from liger_dist.patches.copies import Reduced, reduce_for_copy, reduce_for_pickle, stock_replica
from liger_dist.patches.strict import Failure, is_enforced, refusal
from liger_dist.probe.stacks import outside_layers
from liger_dist.report import Report, explain, note, starred, withdraw
from liger_dist.state.guard import Guard, Watch

_Patch = TypeVar("_Patch", bound="Patch")
_UNDO = "undo that, if it should be"
installing = threading.RLock()  # held by a call that installs patches, since threads may share a model


@dataclass(eq=False)
class Fusion:
    """What the patches of one `apply` share."""

    config: Config = field(default_factory=Config)
    report: Report = field(default_factory=Report)
    named_kernels: frozenset[str] = frozenset()  # the kinds of layer for which the user has chosen a hub kernel
    is_applied: bool = False  # False for a patch that serves one call only, or that waits for a first step
    liger_flags: Mapping[str, object] | None = None  # if it was applied under Liger's names
    patches: "list[weakref.ref[Patch]]" = field(default_factory=list)
    failures: dict[str, list[Failure]] | None = None  # by module, while `apply` runs; it raises them all at once
    warmed_up: set[object] = field(default_factory=set)  # the parts whose kernels have been compiled ahead
    replays: bool = False  # whether CUDA graphs have been found to pay, in which case full rows are joined too
    key: str = field(default_factory=lambda: uuid.uuid4().hex)  # names it in compiled code, which passes only constants
    by_key: ClassVar["weakref.WeakValueDictionary[str, Fusion]"] = weakref.WeakValueDictionary()

    def __post_init__(self) -> None:
        self.by_key[self.key] = self

    def options(self) -> dict[str, object]:
        """Return all that a pickle holds of this object, as plain data. `_pickles.reopen` reads it."""
        flags = None if self.liger_flags is None else dict(self.liger_flags)
        return {"format": 1, "options": entry_for(self.config), "liger_flags": flags}

    def displaced(self) -> "list[Patch]":
        """Return the patches that are not in their module's slot. This runs in each call, so it calls no Python."""
        found = []
        for reference in self.patches:
            if (patch := reference()) is not None and not patch.removed and (module := patch.reference()) is not None:
                entry = module.__dict__.get(patch.slot)
                if entry is not patch and getattr(entry, "__self__", None) is not patch:
                    found.append(patch)
        return found

    def fail(self, failure: Failure, module: str = "", with_gradients: bool | None = None) -> None:
        """Record that an option cannot be carried out. Under `strict` that is an error in a training call.

        `with_gradients` is the grad mode of the model's call, where the present one may differ from that.
        """
        if not is_enforced(self.config, failure.option):
            return
        if self.failures is not None:
            self.failures.setdefault(module, []).append(failure)
        elif (torch.is_grad_enabled() if with_gradients is None else with_gradients) and self._is_training():
            raise refusal([failure])

    def skip(self, name: str, option: str, reason: str, remedy: str = "") -> None:
        self.report.skipped[name] = reason
        self.fail(Failure(option, f"{starred(name)} is skipped", reason, remedy), name)

    def claim(self, name: str, option: str) -> None:
        """Record that a module is fused, and withdraw any earlier `skip` of it."""
        self.report.fused[name] = option
        self.report.skipped.pop(name, None)
        if self.failures and (others := [it for it in self.failures.pop(name, ()) if it.option != option]):
            self.failures[name] = others

    def _is_training(self) -> bool:
        """A script may leave only some modules in training mode, to be rid of dropout."""
        patches = (reference() for reference in self.patches)
        return any(patch is not None and patch.has_module() and patch.module.training for patch in patches)

    def __reduce__(self) -> Reduced:
        # For `deepcopy`. Each copy of a patch adds itself to `patches`.
        return Fusion, (self.config, self.report, self.named_kernels, self.is_applied, self.liger_flags)


class Patch:
    """A function that lives in one module's `__dict__`, under the name `slot`, where it shadows the class's.

    It is an object and no closure, so that `deepcopy` binds the copy's forward to the copy.
    """

    slot = "forward"
    part: ClassVar[str | None] = None  # the option that it carries out
    label: ClassVar[str | None] = None  # what the report's line for a layer calls it
    of_model: ClassVar[bool] = False  # whether its module is a whole model
    unreached: ClassVar[str] = "something else has replaced its forward"
    fusion: Fusion
    name = ""
    previous: Any = None  # the function that was in the slot before, unless that was the class's own
    removed = False
    reached = False  # whether it has ever been called
    wraps_anything = True  # whether it takes the slot even from somebody else's function, which it then calls

    def __init__(self, module: nn.Module) -> None:
        self.reference, self._token = weakref.ref(module), uuid.uuid4()
        self._watch, self._recompute_watch = Watch(), Watch()

    def _state(self) -> dict[str, Any]:
        """Return the attributes that a copy takes over."""
        return vars(self) | {"reference": self.module, "_watch": None, "_recompute_watch": None}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        memo[id(self)] = other = object.__new__(type(self))
        return other._restore(copy.deepcopy(self._state(), memo))

    def copy_for(self, module: nn.Module) -> Self:
        """Return the same patch for a shallow copy of its module."""
        return object.__new__(type(self))._restore(self._state() | {"reference": module})

    def _restore(self, state: dict[str, Any]) -> Self:
        vars(self).update(state, reference=weakref.ref(state["reference"]), _watch=Watch(), _recompute_watch=Watch())
        self.fusion.patches.append(weakref.ref(self))
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        """A pickle meets a patch only inside somebody's wrapper. That wrapper gets the function that it covered."""
        return partial, (self.previous,) if self.previous else (getattr(type(self.module), self.slot), self.module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the pickles of older releases hold patches."""
        import_module("liger_dist._old_pickles").migrate(self, state)

    @property
    def module(self) -> nn.Module:
        module = self.reference()
        if module is None:
            raise ReferenceError("the module of this fused forward is gone; keep the module, and not only its forward")
        return module

    def has_module(self) -> bool:
        return self.reference() is not None

    @property
    def entry(self) -> Callable[..., Any]:
        """The object that stands in the module's slot.

        It is a method, or torch.compile would compile each layer anew. A whole model's patch only looks like a method,
        since Accelerate binds its `__func__` to the model.
        """
        return self if self.of_model else self.__call__

    @property
    def __func__(self) -> "_Unbound":
        return _Unbound(self)

    @property
    def __code__(self) -> CodeType:
        return type(self.module).forward.__code__  # which torch.export reads

    @property
    def __signature__(self) -> inspect.Signature:
        # Trainer and `generate` choose their arguments by the signature of `forward`.
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        """Run what the module ran before. The class is looked up now, because FSDP2 patches it."""
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        module = self.module
        return type(module).forward(module, *args, **kwargs)

    def guard(self) -> Guard:
        """Return the guard on all that the module's code may read, and on its hooks. Plans last while it holds."""
        return self._watch.current(self._new_guard)

    def recompute_guard(self) -> Guard:
        """Return a guard on all that a call may read or change, in hooks too. A recompute restores that state."""
        return self._recompute_watch.current(lambda: Guard(self.module.modules()), exact=False)

    def _new_guard(self) -> Guard:
        """A model's guard leaves out the layers, which have their own, and the hooks, which no dry run calls."""
        if self.of_model:
            return Guard(outside_layers(self.module), calls=False)
        return Guard(self.module.modules(), *READ_BY_PLANS, follows_hooks=False)

    def install(self: _Patch, fusion: Fusion | None = None, name: str = "") -> _Patch:
        self.fusion, self.name = fusion or Fusion(), name
        self.fusion.patches.append(weakref.ref(self))
        state = vars(self.module)
        state.setdefault(PATCHES, []).append(self)
        for hook, function in self.copy_hooks().items():
            state.setdefault(hook, function)
        if self.wraps_anything:
            self._take(self._place())
        self.ensure_installed()
        return self

    def ensure_installed(self) -> bool:
        """Return to the slot if it was emptied or reset, as hub kernels do at each `train()` and `eval()`.

        The result is False if somebody else's function is there, which may or may not call this one.
        """
        module = self.module
        if module.__dict__.get(self.slot) == self.entry:
            return True
        place, stacked = self._place(), [patch for patch in patches(module) if patch.slot == self.slot]
        found, own = vars(module).get(place), stacked.index(self) if self in stacked else len(stacked)
        if any(found == patch.entry for patch in stacked[own:]):
            return True
        if self.removed or not (self._replaces(found) or any(found == patch.entry for patch in stacked[:own])):
            return False
        self._take(place)
        return True

    def is_in_effect(self) -> bool:
        return not self.removed and vars(self.module).get(self._place()) in [it.entry for it in patches(self.module)]

    def covers_stock(self) -> bool:
        """Whether the function that this patch has replaced is stock, in the sense of `is_stock`."""
        return is_stock(self.module, self.previous, self.fusion)

    def _replaces(self, found: object) -> bool:
        return found is None or (self.slot == "forward" and is_stock(self.module, found, self.fusion))

    def _place(self) -> str:
        return forward_slot(self.module) if self.slot == "forward" and not self.of_model else self.slot

    def _take(self, place: str) -> None:
        state = vars(self.module)
        if (found := state.get(place)) != self.entry:  # which another thread may have put there just now
            self.previous, state[place] = None if is_bound_stock(self.module, found) else found, self.entry

    def vacate(self, module: nn.Module, state: dict[str, Any], previous: object) -> None:
        """Put `previous` wherever this patch stands in `state`, which is the `__dict__` of `module` or a copy of it."""
        for place in (self.slot, *PARKED):
            if state.get(place) != self.entry:
                continue
            if previous is not None:
                state[place] = previous
            elif place == self.slot:
                del state[place]
            else:
                state[place] = type(module).forward.__get__(module)

    def note(self, what: str, reason: str, remedy: str, *, aloud: bool = True) -> None:
        """Add a note to the report. It is withdrawn when a training call does not make it again."""
        note(self.fusion.report, explain(f"{starred(self.name)} {what}", reason, remedy), aloud=aloud, topic=self.name)

    def fall_short(self, option: str | None, what: str, reason: str, remedy: str) -> None:
        """Note that `option` is not carried out in this module. Under `strict`, raise an error."""
        self.fail(option, what, reason, remedy)
        self.note(what, reason, remedy)

    def fail(self, option: str | None, what: str, reason: str, remedy: str) -> None:
        if option is not None:
            self.fusion.fail(Failure(option, f"{starred(self.name)} {what}", reason, remedy), self.name)

    def set_aside(self, reason: str | None, *, aloud: bool = True) -> None:
        """Move this module's line of the report to the skipped ones, or with None, back to the fused."""
        report, name = self.fusion.report, starred(self.name)
        if reason is not None:
            self.fail(self.part or "activations", "is not fused", reason, "undo that")  # a layer is no part
        if self.part is None:
            return None if reason is None else self.note("is not fused", reason, _UNDO, aloud=aloud)
        if (before := report.skipped.pop(self.name, None)) is not None:
            report.fused[self.name] = self.part
            if before != reason and (name, before) not in ((starred(it), why) for it, why in report.skipped.items()):
                withdraw(report, _not_fused(name, before))
        if reason is not None:
            report.fused.pop(self.name, None)
            report.skipped[self.name] = reason
            note(report, _not_fused(name, reason), aloud=aloud)

    def copy_hooks(self) -> dict[str, Callable[..., object]]:
        """Return what the module needs in its `__dict__` so that no copy of it shares this patch."""
        return {REPLICATE: self._stock_replica, REDUCE: self._reduce_module}

    def _stock_replica(self) -> nn.Module:
        """The pickles of older releases name this method."""
        return stock_replica(self.module)

    def _reduce_module(self, protocol: int) -> Reduced:
        caller = cast(FrameType, cast(FrameType, inspect.currentframe()).f_back)
        is_copy = caller.f_globals.get("__name__") == "copy"  # `copy.copy` asks an instance for nothing else
        return (reduce_for_copy if is_copy else reduce_for_pickle)(self.module, protocol)


def _not_fused(name: str, reason: str) -> str:
    return f"{name} is not fused: {reason}; {_UNDO}."


class _Unbound:
    """The `__func__` of a patch. Accelerate wraps that and binds it anew, perhaps to a copy of the model."""

    def __init__(self, patch: Patch) -> None:
        self._patch, self._class = patch, type(patch.module)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        own: Patch | None = self._patch
        if module is not self._patch.reference():  # it is a copy, whose patch has the same token
            own = next((it for it in patches(module) if it._token == self._patch._token), None)
        return type(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._class.forward)


def is_bound_stock(module: nn.Module, forward: object) -> bool:
    """Whether `forward` is the class's own, bound to `module`."""
    forward = bare_forward(module, forward)
    return inspect.ismethod(forward) and forward.__func__ is type(module).forward and forward.__self__ is module


def is_stock(module: nn.Module, forward: object, fusion: Fusion) -> bool:
    """Whether nobody chose `forward`: it is the class's, or a hub kernel that transformers has put there unasked."""
    if forward is None or is_bound_stock(module, forward):
        return True
    return _is_borrowed(forward) and runs_default_kernel(module, fusion.named_kernels)


def own_forward(module: nn.Module, fusion: Fusion) -> str | None:
    """Say what somebody has made this instance run in place of its class's forward. None if nothing."""
    if "forward" not in module.__dict__ or is_stock(module, vars(module).get(forward_slot(module)), fusion):
        return None
    if hasattr(type(module), "kernel_layer_name") and _is_borrowed(vars(module).get(forward_slot(module))):
        return "it runs a hub kernel that was asked for"
    return Patch.unreached


def _is_borrowed(forward: object) -> bool:
    """Whether it is another class's forward, bound to the module, which is how `kernels` installs a hub kernel."""
    return inspect.ismethod(forward) and getattr(forward, "__qualname__", "").endswith(".forward")


def patches(module: nn.Module) -> list[Patch]:
    """Return the patches of `module`, innermost first."""
    return module.__dict__.get(PATCHES, [])


def patch_of(module: nn.Module, kind: type[_Patch]) -> _Patch | None:
    for patch in module.__dict__.get(PATCHES, ()):
        if isinstance(patch, kind):
            return patch
    return None


def patches_in(model: nn.Module, kind: type[_Patch]) -> Iterator[_Patch]:
    return (patch for module in model.modules() for patch in patches(module) if isinstance(patch, kind))


def uninstall(patch: Patch) -> None:
    """Remove a patch. If somebody has wrapped it since, it stays inside their wrapper, and runs the stock code."""
    module, state = patch.module, vars(patch.module)
    patch.removed = True
    state[PATCHES] = [other for other in patches(module) if other is not patch]
    if not state[PATCHES]:
        del state[PATCHES]
        state.pop(REPLICATE, None)
        state.pop(REDUCE, None)
    patch.vacate(module, state, patch.previous)


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[None]:
    """If the block raises, the modules of `model` are left with the patches and the attributes that they had before."""
    before = [(module, dict(vars(module))) for module in model.modules()]
    try:
        yield
    except BaseException:
        for module, state in before:
            for patch in patches(module):
                patch.removed = True
            for name in vars(module).keys() - state.keys():
                del vars(module)[name]
            vars(module).update(state)
            for patch in patches(module):
                patch.removed = False
        raise


def as_now(model: nn.Module) -> Any:
    """Return a context, which is also a decorator, that brings back the present patches of `model` after `remove`."""
    present = [patch for module in model.modules() for patch in patches(module)]
    names = {PATCHES, "forward", *PARKED, *(patch.slot for patch in present)}

    def read() -> list[dict[str, Any]]:
        return [{name: vars(module)[name] for name in names & vars(module).keys()} for module in modules]

    def write(states: list[dict[str, Any]], removed: bool) -> None:
        for module, state in zip(modules, states, strict=True):
            for name in names - state.keys():
                vars(module).pop(name, None)
            vars(module).update(state)
        for patch in present:
            patch.removed = removed

    @contextmanager
    def reinstated() -> Iterator[None]:
        later = read()
        write(now, False)
        try:
            yield
        finally:
            write(later, True)

    modules = list(model.modules())
    now = read()
    return reinstated()
