"""The way of one call's masks from a trunk to its layers, and what each of those layers needs of the padding."""

import weakref
from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, cast

from torch import Tensor, nn

from liger_dist._internals.modules import any_hook, foreign_hook, may_change_modules, only_moved, unwrapped
from liger_dist._types import Kwargs
from liger_dist.fuse.dry_run import SampleCall, SampleMask, attends_causally, passes_masks_on, passes_states_on
from liger_dist.fuse.layer import LayerPatch
from liger_dist.fuse.observers import along, check_forward, check_uncompiled
from liger_dist.fuse.sample_batch import form_of
from liger_dist.layers.attention.documents import check_stock_attention
from liger_dist.layers.call import ArgumentKind, CallForm, MaskKind
from liger_dist.layers.rows import NeedsRows
from liger_dist.layers.trial import is_shared
from liger_dist.patches.fused import check_no_hook
from liger_dist.patches.patch import Patch, patch_of
from liger_dist.report import Declined
from liger_dist.state.guard import Guard, outcome_of
from liger_dist.tokens.cache import is_cache
from liger_dist.tokens.layout import TokenLayout
from liger_dist.tokens.masks import RECURRENT, Mask
from liger_dist.tokens.recurrent import deferring_forward

_Needs = dict[LayerPatch, list[NeedsRows]]


class _Found(NamedTuple):
    """What a dry run has shown. It serves every call of that form."""

    layers: list[LayerPatch]
    around: "list[weakref.ref[nn.Module]]"  # the containers and the wrappers on the way to them
    first_call: SampleCall
    calls: list[SampleCall | None]  # of each layer, where it differs from the first's


class Route:
    """Raises `Declined` unless nobody but our layers would see what stands in for a mask.

    `asked` has the masks that the trunk asks for, in their order. `first` is the form of the first layer's real call.
    """

    def __init__(self, patch: Patch, layers: Sequence[nn.Module], arguments: Kwargs, asked: list[Mask]) -> None:
        if not layers:
            raise Declined("no layers were found", "keep them in an nn.ModuleList")
        check_forward(patch.module)
        if patch.previous is not None and deferring_forward(patch.module):
            raise Declined("something had wrapped the forward of the trunk before `apply`", "call `apply` first")
        check_no_hook(layers[-1])  # first, or a hook on all modules would see the dry run
        self._patch, self._layers, self._arguments, self._asked = patch, layers, arguments, asked
        self.guard = own = patch.guard()
        self._found = own.remember(form_of(arguments), _find, own, layers, arguments)
        for module in self._around():
            check_uncompiled(module)
            check_no_hook(module)
        # Whether the layers' guards hold until they run, since no code but the libraries' runs before them.
        self.guards_last = not own.foreign and not any(map(may_change_modules, own.modules()))
        self.guards: dict[LayerPatch, Guard] = {}
        self.forms: dict[LayerPatch, CallForm] = {}  # of the layers' calls, as they were foreseen
        for layer in self._found.layers:
            guard = self.guards[layer] = layer.guard()
            self.guards_last &= guard.remember("mask", _check_takes_masks, layer, guard)

    def _around(self) -> list[nn.Module]:
        return cast("list[nn.Module]", [it() for it in self._found.around])

    def is_causal(self) -> bool:
        """Whether attention is causal where it is given no mask."""
        return all(it.remember("causal", _is_causal, it) for it in self.guards.values())

    def passed_on(self) -> Collection[Patch]:
        """The layers whose results go to the next layer, with no code on the way that could see them."""
        layers, own = self._found.layers, self.guard
        if not self.guards_last or not all(self.guards[it].remember("bare", _is_called_bare, it) for it in layers):
            return ()
        if any(unwrapped(module) is not module for module in self._around()):
            return ()
        key = "passed on", *form_of(self._arguments)
        if outcome_of(own.remember, key, passes_states_on, own, self._layers, self._arguments, len(layers)):
            return ()
        return {*layers} - {layers[-1]}

    def check_recurrent(self, first: CallForm) -> None:
        """Raises `Declined` unless every recurrent layer can keep the documents of a packed row apart."""
        found = self._found
        for layer, sample_call in zip(found.layers, found.calls, strict=True):
            form = _form_like(first, found.first_call, sample_call or found.first_call, self._asked)
            if form.has_recurrent_mask:
                guard = self.guards[layer] if self.guards_last else layer.guard()
                for need in filter(None, layer.rows_needed(guard, form, self._patch.module)):
                    raise need.reason.within()

    def check_joined(self, layout: TokenLayout, first: CallForm) -> list[NeedsRows]:
        """Raises `Declined` unless the layers can take the joined tokens. Returns the parts that get their rows back.

        Only the model's config can have asked for a cache here, so the layers go without one if that helps.
        """
        has_cache = takes_cache(first)
        layout.without_cache = has_cache and any(mask.backend == RECURRENT for mask in layout.masks)
        needs = self._needs(layout, first)
        if needs and has_cache and not layout.without_cache:
            layout.without_cache = True
            if len(fewer := self._needs(layout, first)) == len(needs):
                layout.without_cache = False
            needs = fewer if layout.without_cache else self._needs(layout, first)
        if needs and (layout.shares_prefixes or not layout.has_padding):
            raise next(iter(needs.values()))[0].reason.within()
        if layout.without_cache and not layout.has_padding:
            raise Declined("it keeps a state in a cache", "pass use_cache=False")
        if needs:
            self._check_putting_back(layout, needs)
        return [*chain(*needs.values())]

    def _needs(self, layout: TokenLayout, first: CallForm) -> _Needs:
        route, trunk, needs = self._found, self._patch.module, _Needs()
        if layout.without_cache:
            first = first._replace(kinds=tuple(None if _is_cache(it) else it for it in first.kinds))
        for layer, sample_call in zip(route.layers, route.calls, strict=True):
            form = first if sample_call is None else _form_like(first, route.first_call, sample_call, self._asked)
            guard = self.guards[layer] if self.guards_last else layer.guard()
            found, self.guards[layer], self.forms[layer] = layer.rows_needed(guard, form, trunk), guard, form
            layout.with_rows[layer.name] = (*map(bool, found),)
            if any(found):
                needs[layer] = [*filter(None, found)]
        return needs

    def _check_putting_back(self, layout: TokenLayout, needs: _Needs) -> None:
        """What will stand at the padding is not stock's. Code that may read it must be causal, with it on the right."""
        nothing_gained = all(chain(*layout.with_rows.values()))
        has_no_mask = any(MaskKind not in map(type, self.forms[layer].kinds) for layer in needs)
        shares_keys = any(map(is_shared, chain(*(form.kinds for form in self.forms.values()))))
        # No CPU can probe a FlashAttention.
        if nothing_gained or has_no_mask or shares_keys or any(mask.backend == "flash" for mask in layout.masks):
            raise next(iter(needs.values()))[0].reason.within()
        check_stock_attention(self._patch.module.config)
        if reading := {layer: it for layer, found in needs.items() for it in found if it.may_read_padding}:
            own, layers, form = self.guard, [layer.module for layer in reading], self.forms[next(iter(reading))]
            caches: SampleCall = {at: it for at, it in _by_name(form).items() if _is_cache(it)}
            key = "causal", *map(self.guards.get, reading), *caches.items(), *form_of(self._arguments)
            check = partial(attends_causally, own, self._layers, layers, caches, self._arguments)
            own.remember(key, check)
            if not layout.is_padded_on_the_right:
                # A model that makes a recurrent mask has been written to hide its padding from all that mixes tokens.
                hides, blind = any(it.backend == RECURRENT for it in layout.masks), len(layout.silent) > 0
                if not hides or outcome_of(own.remember, (*key, blind), check, "blind" if blind else "real"):
                    raise Declined(str(next(iter(reading.values())).reason), "pad on the right")


def takes_cache(form: CallForm) -> bool:
    return any(map(_is_cache, form.kinds))


def _is_cache(kind: ArgumentKind) -> bool:
    return isinstance(kind, type) and is_cache(kind)


def _find(guard: Guard, layers: Sequence[nn.Module], arguments: Kwargs) -> _Found:
    trunk, calls = guard.modules()[0], passes_masks_on(guard, layers, arguments)
    ways = [[*along(trunk, path)] for path, _ in calls]
    found = [patch_of(way[-1], LayerPatch) for way in ways]
    if None in found:
        raise Declined("something has replaced a layer", "call `apply` again")
    around, first = {module for way in ways for module in way[:-1]}, calls[0][1]
    return _Found(
        [*filter(None, found)], [*map(weakref.ref, around)], first, [None if it == first else it for _, it in calls]
    )


def _check_takes_masks(layer: LayerPatch, guard: Guard) -> bool:
    """Returns whether its call runs nothing of a user's."""
    if layer.removed or not layer.ensure_installed() or not only_moved(layer.module):
        raise Declined("something has replaced a layer, or its forward", "undo that")
    check_uncompiled(layer.module)
    check_no_hook(layer.module)
    return not guard.foreign and not any(map(foreign_hook, guard.modules()))


def _is_causal(guard: Guard) -> bool:
    return all(getattr(module, "is_causal", True) for module in guard.modules())


def _is_called_bare(layer: LayerPatch) -> bool:
    """With no engine's hook, and none of Accelerate's."""
    return layer.previous is None and "_hf_hook" not in vars(layer.module) and not any_hook(layer.module)


def _by_name(form: CallForm) -> SampleCall:
    return dict(zip((*range(len(form.kinds) - len(form.keywords)), *form.keywords), form.kinds, strict=True))


def _form_like(first: CallForm, first_sample: SampleCall, sample_call: SampleCall, asked: list[Mask]) -> CallForm:
    """That of a layer whose call in the dry run differs from the first layer's."""

    def real_kind(name: int | str, kind: ArgumentKind) -> ArgumentKind:
        if type(kind) is SampleMask:
            if kind.number >= len(asked):
                raise Declined("the model makes other masks than in a dry run")
            return Tensor if asked[kind.number].documents is None else MaskKind.of(asked[kind.number])
        return real[name] if name in real and first_sample.get(name) == kind else kind

    real = _by_name(first)
    kinds = tuple(real_kind(name, kind) for name, kind in sample_call.items())
    if MaskKind not in map(type, kinds):  # then it gets the joined tokens, and its other arguments as they are
        kinds = tuple(it if it is None or type(it) in (bool, int, str) else object for it in kinds)
    return first._replace(keywords=tuple(name for name in sample_call if type(name) is str), kinds=kinds)
