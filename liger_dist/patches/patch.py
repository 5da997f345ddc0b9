"""Stand in for the forward of one module instance, stay there, and go again.

A patch holds nothing of a call, and its module only weakly: threads share it, and `del model` frees the weights.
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
from types import CodeType
from typing import Any, ClassVar, Self, SupportsIndex, TypeVar, cast

import torch
from torch import nn

from liger_dist._internals.modules import PARKED, READ_BY_PLANS, REPLICATE, forward_slot
from liger_dist._internals.trainers import bare_forward
from liger_dist._internals.transformers import runs_default_kernel
from liger_dist.config import Config, entry_for
from liger_dist.patches.strict import Failure, is_enforced, refusal
from liger_dist.probe.stacks import outside_layers
from liger_dist.report import Report, explain, note, starred, withdraw
from liger_dist.state.guard import Guard, Watch

_Patch = TypeVar("_Patch", bound="Patch")
_UNDO = "undo that, if it should be"
installing = threading.RLock()  # for the patches that a call installs
_LIST, _REDUCE = "_liger_dist_patches", "__reduce_ex__"


@dataclass(eq=False)
class Fusion:
    """What the patches of one `apply` share."""

    config: Config = field(default_factory=Config)
    report: Report = field(default_factory=Report)
    named_kernels: frozenset[str] = frozenset()  # the kinds of layer for which the user has chosen a hub kernel
    is_applied: bool = False  # or else a patch is only lent, or waits for a first step
    liger_flags: Mapping[str, object] | None = None  # if it was applied under Liger's names
    patches: "list[weakref.ref[Patch]]" = field(default_factory=list)
    failures: dict[str, list[Failure]] | None = None  # by module, while `apply` runs, which raises them all at once
    warmed_up: set[object] = field(default_factory=set)  # the parts whose kernels have been compiled ahead
    replays: bool = False  # whether CUDA graphs have been found to pay, for which full rows are joined too
    key: str = field(default_factory=lambda: uuid.uuid4().hex)  # for the compiler, which passes on only constants
    by_key: ClassVar[weakref.WeakValueDictionary[str, Any]] = weakref.WeakValueDictionary()

    def __post_init__(self) -> None:
        self.by_key[self.key] = self

    def options(self) -> dict[str, object]:
        """All that a pickle holds of it, as plain data. `_pickles.reopen` reads that."""
        flags = None if self.liger_flags is None else dict(self.liger_flags)
        return {"format": 1, "options": entry_for(self.config), "liger_flags": flags}

    def displaced(self) -> "list[Patch]":
        """The patches that are not what their module's slot holds. This runs in each call, so it calls nothing."""
        found = []
        for reference in self.patches:
            if (patch := reference()) is not None and not patch.removed and (module := patch.reference()) is not None:
                entry = module.__dict__.get(patch.slot)
                if entry is not patch and getattr(entry, "__self__", None) is not patch:
                    found.append(patch)
        return found

    def fail(self, failure: Failure, module: str = "", with_gradients: bool | None = None) -> None:
        """An option cannot be carried out. Under `strict` that is an error, unless the model only evaluates.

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

    def _is_training(self) -> bool:
        """A script may leave only some modules in training mode, to be rid of dropout."""
        patches = (reference() for reference in self.patches)
        return any(patch is not None and patch.has_module() and patch.module.training for patch in patches)

    def __reduce__(self) -> tuple[Any, ...]:
        # For `deepcopy`. The copies of the patches enlist themselves.
        return Fusion, (self.config, self.report, self.named_kernels, self.is_applied, self.liger_flags)


class Patch:
    """A function that lives in one module's `__dict__`, under the name `slot`, where it shadows the class's.

    It is an object and no closure, so that `deepcopy` binds the copy's forward to the copy.
    """

    slot = "forward"
    part: ClassVar[str | None] = None  # the option that it carries out
    label: ClassVar[str | None] = None  # what the report's line for a layer calls it
    of_model: ClassVar[bool] = False
    unreached: ClassVar[str] = "something else has replaced its forward"
    fusion: Fusion
    name = ""
    previous: Any = None  # what stood in the slot before
    removed = reached = False
    wraps_anything = True  # what it finds when it is installed

    def __init__(self, module: nn.Module) -> None:
        self.reference, self._token = weakref.ref(module), uuid.uuid4()
        self._watch, self._recompute_watch = Watch(), Watch()

    def _state(self) -> dict[str, Any]:
        """What a copy takes over."""
        return vars(self) | {"reference": self.module, "_watch": None, "_recompute_watch": None}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        memo[id(self)] = other = object.__new__(type(self))
        return other._restore(copy.deepcopy(self._state(), memo))

    def _restore(self, state: dict[str, Any]) -> Self:
        vars(self).update(state, reference=weakref.ref(state["reference"]), _watch=Watch(), _recompute_watch=Watch())
        self.fusion.patches.append(weakref.ref(self))
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A pickle meets a patch only inside somebody's wrapper round it, which then gets what the patch covered."""
        return (
            (partial, (self.previous,))
            if self.previous
            else (partial, (getattr(type(self.module), self.slot), self.module))
        )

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
        """What stands in the module. torch.compile compiles each layer anew unless the forwards inside it are methods.

        A whole model's only looks like one, since Accelerate binds its function to the model.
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
        """Of all that the module's code may read, and of which hooks there are. Its plans last while this holds."""
        return self._watch.current(self._new_guard)

    def recompute_guard(self) -> Guard:
        """Of all that a call may read or change, in its hooks too, for a recompute to put back."""
        return self._recompute_watch.current(lambda: Guard(self.module.modules()), exact=False)

    def _new_guard(self) -> Guard:
        """A whole model's leaves out the layers, which have their own, and the hooks, which no dry run has."""
        if self.of_model:
            return Guard(outside_layers(self.module), calls=False)
        return Guard(self.module.modules(), *READ_BY_PLANS, follows_hooks=False)

    def install(self: _Patch, fusion: Fusion | None = None, name: str = "") -> _Patch:
        self.fusion, self.name = fusion or Fusion(), name
        self.fusion.patches.append(weakref.ref(self))
        state = vars(self.module)
        state.setdefault(_LIST, []).append(self)
        state.setdefault(REPLICATE, self._stock_replica)
        state.setdefault(_REDUCE, self._reduce_module)
        if self.wraps_anything:
            self._take(self._place())
        self.ensure_installed()
        return self

    def ensure_installed(self) -> bool:
        """Return to the slot if it was emptied or reset, as hub kernels do at each `train()` and `eval()`.

        False if somebody else's function is there, which may or may not call this one.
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
        """Whether what it has taken the place of was chosen by nobody."""
        return is_stock(self.module, self.previous, self.fusion)

    def _replaces(self, found: Any) -> bool:
        return found is None or (self.slot == "forward" and is_stock(self.module, found, self.fusion))

    def _place(self) -> str:
        return forward_slot(self.module) if self.slot == "forward" and not self.of_model else self.slot

    def _take(self, place: str) -> None:
        state = vars(self.module)
        if (found := state.get(place)) != self.entry:  # which another thread may have put there just now
            self.previous, state[place] = None if is_bound_stock(self.module, found) else found, self.entry

    def note(self, what: str, reason: str, remedy: str, *, aloud: bool = True) -> None:
        """It is withdrawn when a training call does not make it again."""
        note(self.fusion.report, explain(f"{starred(self.name)} {what}", reason, remedy), aloud=aloud, topic=self.name)

    def fall_short(self, option: str | None, what: str, reason: str, remedy: str) -> None:
        """A `note` that `option` is not carried out in this module, or under `strict` an error."""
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

    def _stock_replica(self) -> nn.Module:
        """`nn.DataParallel` copies a module's `__dict__`, and a patch in it would use the original's weights."""
        replica = getattr(type(self.module), REPLICATE)(self.module)
        _make_stock(replica, vars(replica), keeps_forward=False)
        return replica

    def _reduce_module(self, protocol: int) -> tuple[Any, ...]:
        """A copy gets patches of its own. A pickle gets the stock module and, of a whole model, its options."""
        module = self.module
        make, arguments, state, *rest = cast(tuple[Any, ...], type(module).__reduce_ex__(module, protocol))
        caller = cast(Any, inspect.currentframe()).f_back
        if caller.f_globals.get("__name__") == "copy":  # `copy.copy` has no other way to an instance
            return _blank_copy, (make, arguments), state, *rest
        options = [it.fusion.options() for it in patches(module) if it.of_model and it.fusion.is_applied]
        _make_stock(module, state := dict(state), keeps_forward=True)
        if not options:
            return make, arguments, state, *rest
        return make, arguments, (state, options[0]), None, None, import_module("liger_dist._pickles").reopen


def _not_fused(name: str, reason: str) -> str:
    return f"{name} is not fused: {reason}; {_UNDO}."


def _blank_copy(make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    module = make(*arguments)
    vars(module)["__setstate__"] = partial(_fill_copy, module)
    return module


def _fill_copy(module: nn.Module, state: dict[str, Any]) -> None:
    """A deep copy comes with patches of its own. A shallow one is given copies."""
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    shared, own = (
        [patch for patch in patches(module) if vars(patch).get("reference", lambda: module)() is not module],
        vars(module),
    )
    if not shared:
        return
    copies = [object.__new__(type(patch))._restore(patch._state() | {"reference": module}) for patch in shared]

    def rebound(entry: object) -> object:
        return next((new.entry for old, new in zip(shared, copies, strict=True) if entry == old.entry), entry)

    for patch in copies:
        patch.previous = rebound(patch.previous)
    own.update({place: rebound(own[place]) for place in {*PARKED, *(patch.slot for patch in shared)} & own.keys()})
    own.update({_LIST: copies, REPLICATE: copies[0]._stock_replica, _REDUCE: copies[0]._reduce_module})


class _Unbound:
    """A patch as the function of a method. Accelerate wraps that and binds it anew, to a copy of the model too."""

    def __init__(self, patch: Patch) -> None:
        self._patch, self._class = patch, type(patch.module)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        patch = self._patch
        own = (
            patch
            if module is patch.reference()
            else next((s for s in patches(module) if s._token == patch._token), None)
        )
        return type(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._class.forward)


def is_bound_stock(module: nn.Module, forward: Any) -> bool:
    """Whether `forward` is the class's own, bound to `module`."""
    forward = bare_forward(module, forward)
    return inspect.ismethod(forward) and forward.__func__ is type(module).forward and forward.__self__ is module


def is_stock(module: nn.Module, forward: Any, fusion: Fusion) -> bool:
    """Whether nobody chose `forward`: it is the class's, or a hub kernel that transformers has put there unasked."""
    if forward is None or is_bound_stock(module, forward):
        return True
    return _is_borrowed(forward) and runs_default_kernel(module, fusion.named_kernels)


def own_forward(module: nn.Module, fusion: Fusion) -> str | None:
    """What somebody has made this instance run in place of its class's forward, if anything."""
    if "forward" not in module.__dict__ or is_stock(module, vars(module).get(forward_slot(module)), fusion):
        return None
    if hasattr(type(module), "kernel_layer_name") and _is_borrowed(vars(module).get(forward_slot(module))):
        return "it runs a hub kernel that was asked for"
    return Patch.unreached


def _is_borrowed(forward: Any) -> bool:
    """As `kernels` does it: the forward of a layer of its own, bound to the module."""
    return inspect.ismethod(forward) and getattr(forward, "__qualname__", "").endswith(".forward")


def patches(module: nn.Module) -> list[Patch]:
    """What is installed on `module`, innermost first."""
    return module.__dict__.get(_LIST, [])


def patch_of(module: nn.Module, kind: type[_Patch]) -> _Patch | None:
    for patch in module.__dict__.get(_LIST, ()):
        if isinstance(patch, kind):
            return patch
    return None


def patches_in(model: nn.Module, kind: type[_Patch]) -> Iterator[_Patch]:
    return (patch for module in model.modules() for patch in patches(module) if isinstance(patch, kind))


def uninstall(patch: Patch) -> None:
    """One that somebody has wrapped since stays in their chain, marked `removed`."""
    module, state = patch.module, vars(patch.module)
    patch.removed = True
    state[_LIST] = [other for other in patches(module) if other is not patch]
    if not state[_LIST]:
        del state[_LIST]
        state.pop(REPLICATE, None)
        state.pop(_REDUCE, None)
    _vacate(module, state, patch, patch.previous)


def _make_stock(module: nn.Module, state: dict[str, Any], keeps_forward: bool) -> None:
    """Take the patches out of a copy of a module's `__dict__`. A forward that they cover is bound to the original."""
    del state[REPLICATE], state[_REDUCE]
    for patch in state.pop(_LIST)[::-1]:
        _vacate(module, state, patch, patch.previous if keeps_forward or patch.slot != "forward" else None)


def _vacate(module: nn.Module, state: dict[str, Any], patch: Patch, previous: object) -> None:
    for place in (patch.slot, *PARKED):
        if state.get(place) != patch.entry:
            continue
        if previous is not None:
            state[place] = previous
        elif place == patch.slot:
            del state[place]
        else:
            state[place] = type(module).forward.__get__(module)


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
    """A context, and a decorator, in which the modules of `model` run what they run now, even after `remove`."""
    present = [patch for module in model.modules() for patch in patches(module)]
    names = {_LIST, "forward", *PARKED, *(patch.slot for patch in present)}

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
