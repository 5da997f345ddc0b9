"""The token layout of one call of a trunk: its documents, and the positions that are dropped before the layers."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from liger_dist._internals.autograd import Context, base, may_install_hooks, version
from liger_dist._internals.modes import unseen_by_selective_checkpoint
from liger_dist.ops._copies import Copies
from liger_dist.ops._documents import Documents, Indices
from liger_dist.report import Declined, looked_at
from liger_dist.state.guard import outcome_of
from liger_dist.tokens.cache import DeferredCache, Update, is_cache
from liger_dist.tokens.masks import RECURRENT, Mask
from liger_dist.tokens.prefixes import Prefixes, TokenKeys
from liger_dist.tokens.ranges import Flags, resolve_by_ranges, resolve_with_padding
from liger_dist.tokens.static import bucket

_SLICING = "SelectBackward0", "SliceBackward0", "AliasBackward0"


class Rules(Protocol):
    """What the model and the call allow."""

    def needed(self) -> Tensor | None:
        """The positions on which something that the call returns depends, if that is known."""

    def keeps_padding(self) -> bool:
        """Whether that is settled for this call and those to come, for the sake of the logits there."""

    def check(self, layout: "TokenLayout") -> None:
        """Raises `Declined` unless the layers can take the masks and the tokens as they are resolved."""

    def decline(self, padded: bool, reason: Declined) -> None:
        """Report that the padding is not dropped, or else that attention takes a dense mask."""

    def check_recurrent(self, layout: "TokenLayout") -> None:
        """Raises `Declined` unless every recurrent layer can keep the documents of a packed row apart."""

    def lets_documents_mix(self, reason: Declined) -> None:
        """Report that a recurrent layer gets a packed row whole, as in stock."""

    def avoids_sdpa(self, mask: Mask) -> bool:
        """Whether attention within documents is faster even on full rows, as it is with heads beyond 256."""

    def fills(self, tokens: int, size: Hashable, plain: Sequence[bool]) -> bool:
        """Whether so many tokens are to be joined and filled up for CUDA graphs. `plain` masks have no documents."""

    def filled(self, outcome: Declined | None) -> None:
        """That has been done, or why it has not."""

    def keys(self) -> TokenKeys | None:
        """By which to look for shared prefixes. None if none would be shared."""

    def check_sharing(self, layout: "TokenLayout") -> None:
        """As `check`, where a token runs for all that have its keys, and the same keys before them."""

    def shared(self, outcome: Declined | None) -> None:
        """There are prefixes that are worth sharing. That is done, or why it is not."""


class TokenLayout:
    def __init__(self, rules: Rules) -> None:
        self.rules: Rules | None = rules  # until the trunk returns
        self.is_resolved = self.has_padding = False
        self.joins = False  # whether the rows become one: to be rid of padding, to share prefixes, or for a CUDA graph
        self.masks: list[Mask] = []
        self.shape = (0, 0)  # (rows, length)
        self.index: Tensor | None = None  # of the positions that are kept, if any are dropped
        self._kept: Indices | None = None  # the same on the host
        # Where prefixes are shared, `index` has only the positions that run. These give all that are kept from them.
        self._copies: tuple[Copies, Tensor] | None = None
        self.silent: Indices = np.zeros(0, int)  # the numbers, among those, of the ones that see nothing
        self.is_filled = False  # whether copies of the first follow them, up to the size of a bucket
        self._taken: Tensor | None = None  # `index`, with that filler
        self.is_padded_on_the_right = False  # and nowhere else, and nothing is predicted from that padding
        self.with_rows: dict[str, tuple[bool, ...]] = {}  # by layer: which of its sublayers get the padding back
        self.obstacle: Declined | None = None  # why a mask of this call is not among `masks`
        self.pads_between_layers = False  # whether each layer returns padded rows, for the trunk's own code
        self.without_cache = False  # whether the layers get none, so that only a second run can fill it
        self.skipped: list[Mask] = []  # for which stock's SDPA gets None, so that the module says whether it is causal
        self.is_uniform = True  # whether the layers' arguments need no `resolved`
        self.updates: list[Update] = []  # of a key-value cache, which are deferred
        self._joined: dict[tuple[int, ...], tuple[Sequence[object], tuple[object, ...]]] = {}
        self._of_tensors: dict[Hashable, tuple[Tensor, Any]] = {}

    @property
    def shares_prefixes(self) -> bool:
        return self._copies is not None

    def add(self, mask: Mask) -> Mask:
        """Take a mask, to be resolved when the first layer runs."""
        if self.is_resolved or (self.masks and self.shape != mask.shape):
            raise Declined("its masks differ in shape, or are made between its layers")
        mask.layout, self.shape = self, mask.shape
        self.masks.append(mask)
        return mask

    def close(self) -> None:
        """The masks live until backward, and must not keep the model or each other alive."""
        self.rules, self.is_resolved, self.masks, self.skipped, self.updates = None, True, [], [], []
        self._joined.clear()
        self._of_tensors.clear()

    def resolve(self) -> None:
        """Decide what each mask becomes."""
        rules, self.is_resolved = self.rules, True
        assert rules is not None
        padded = any(mask.padding is not None for mask in self.masks)
        reals, needed, starts = self._read(rules.needed() if padded else None)
        padded = not all(real.all() for real in reals)
        for option in ("attention", "unpad")[: 1 + padded]:
            looked_at(option)
        try:
            if padded:
                self._resolve_padded(starts, reals, needed)
            else:
                self._resolve_unpadded(rules, starts)
            self.has_padding = self.joins = padded
            if not self._shares_prefixes(rules, starts):
                if not padded and self._joins_full_rows(rules, starts):
                    return
                if padded or any(mask.documents is not None and mask.backend != RECURRENT for mask in self.masks):
                    rules.check(self)
        except Declined as reason:
            self.index, self.pads_between_layers, self.without_cache = None, False, False
            for mask in self.masks:
                mask.documents = mask.documents if mask.backend == RECURRENT and not padded else None
            if padded or any(mask.dense is not None for mask in self.masks):  # else stock builds none either
                rules.decline(padded, reason)
            self.joins = False
            if padded and rules.keeps_padding() and not outcome_of(rules.check, self):
                for mask in self.masks if (np.stack(reals) == reals[0]).all() else ():
                    resolve_with_padding(mask, reals[0])
        if self.index is not None and rules.fills(len(self.index), bucket(len(self.index)), [False]):
            needs_rows = any(chain(*self.with_rows.values()))
            rules.filled(Declined("a layer needs the padded rows")) if needs_rows else self._fill(rules)
        recurrent = [mask for mask in self.masks if mask.backend == RECURRENT and mask.documents is not None]
        if recurrent and not padded and (reason_to_mix := outcome_of(rules.check_recurrent, self)):
            rules.lets_documents_mix(reason_to_mix)
            for mask in recurrent:
                mask.documents = None
        self.is_uniform = not self.without_cache and all(mask.documents is not None for mask in self.masks)

    def resolved(self, device: torch.device, value: object) -> object:
        """What a layer on `device` gets in place of this argument, before any padding is dropped."""
        if isinstance(value, Mask) and value.documents is None:
            return value.dense_on(device)
        return None if self.without_cache and is_cache(type(value)) else value

    def _read(self, needed: Tensor | None) -> tuple[list[Flags], Flags | None, list[Flags | None]]:
        """With one wait for the device: the real tokens by each padding, `needed`, and where the documents of each mask
        start. That is None for a mask that is more than causal, a window and documents."""
        paddings = list({id(mask.padding): mask.padding for mask in self.masks if mask.padding is not None}.values())
        tried = [mask.starts() for mask in self.masks if not (mask.is_causal or mask.has_own_pattern)]
        known = needed is not None and needed.shape == self.shape
        wanted: list[Any] = [*paddings, *[needed] * known, *(part for pair in tried for part in pair)]
        if not wanted:
            return [], None, [np.zeros(self.shape, bool) if mask.is_causal else None for mask in self.masks]
        flags = torch.cat([tensor.to(wanted[0].device).flatten() for tensor in wanted]).cpu().numpy().astype(bool)
        parts = np.split(flags, np.cumsum([tensor.numel() for tensor in wanted])[:-1])
        host = (part.reshape(tensor.shape) for part, tensor in zip(parts, wanted, strict=True))
        reals, on_host = [next(host) for _ in paddings], next(host) if known else None
        known_pairs = {True: (np.zeros(self.shape, bool), True), False: (None, False)}
        pairs = [
            known_pairs[it.is_causal] if it.is_causal or it.has_own_pattern else (next(host), next(host))
            for it in self.masks
        ]
        return reals, on_host, [starts.copy() if same and starts is not None else None for starts, same in pairs]

    def _resolve_unpadded(self, rules: Rules, starts: list[Flags | None]) -> None:
        """Full rectangles stay with SDPA, which is faster on them, and a FlashAttention finds documents by itself."""
        everything = np.ones(self.shape, bool)
        for mask, firsts in sorted(zip(self.masks, starts, strict=True), key=lambda pair: pair[1] is None):
            if firsts is None:
                if not mask.is_bidirectional:
                    resolve_by_ranges(mask, everything, ~everything)
                continue
            plain = not (firsts[:, 1:].any() or mask.cuts_rows)
            if plain and mask.backend == "sdpa":
                self.skipped.append(mask)
                plain = not rules.avoids_sdpa(mask)
            if plain and mask.backend != "eager":
                mask.is_plain()
            elif mask.backend != "flash" and not (plain and mask.has_choice):  # eager attention that the user chose
                firsts[:, 0] = True
                mask.documents = Documents.of(_bounds(firsts.ravel()), mask.device)

    def _joins_full_rows(self, rules: Rules, starts: list[Flags | None]) -> bool:
        """For CUDA graphs, as if there were padding to drop. If the call does not allow that, all stays as it is."""
        plain = [mask.documents is None for mask in self.masks]
        if not rules.fills(self.shape[0] * self.shape[1], self.shape, plain):
            return False
        try:
            with self._joined_on_trial(starts):
                rules.check(self)
        except Declined as reason:
            rules.filled(reason.within("its rows cannot be joined"))
            return False
        self._fill(rules)
        return True

    @contextmanager
    def _joined_on_trial(self, starts: list[Flags | None]) -> Iterator[None]:
        """Join the rows, even full ones. After a `Declined`, all is as it was."""
        if self.obstacle is not None:
            raise self.obstacle.within()
        before = [(it, vars(it).copy()) for it in (self, *self.masks)]
        try:
            if not self.joins:
                self.joins = True
                self._keep(starts, np.ones(self.shape, bool), np.zeros(self.shape, bool))
            yield
        except Declined:
            for owner, state in before:
                vars(owner).clear()
                vars(owner).update(state)
            raise

    def _shares_prefixes(self, rules: Rules, starts: list[Flags | None]) -> bool:
        """If that pays, and the call allows it."""
        kept = self._kept if self.has_padding else np.arange(self.shape[0] * self.shape[1])
        if kept is None or any(it.is_bidirectional for it in self.masks) or (keys := rules.keys()) is None:
            return False
        first = self.masks[0]
        if first.documents is None:
            bounds: Sequence[int] = _bounds((cast(Flags, starts[0]) | (np.arange(self.shape[1]) == 0)).ravel())
        else:
            bounds = first.documents.bounds
        on_sdpa = first.documents is None and first.backend != "flash"
        if (prefixes := keys.prefixes(kept, bounds)) is None or not prefixes.pays(on_sdpa):
            return False
        try:
            # transformers gives a FlashAttention the documents of a single row, which start at its lowest position.
            is_packed = first.backend == "flash" and not self.has_padding and len(bounds) > self.shape[0] + 1
            if is_packed and (self.shape[0] > 1 or _bounds(keys.positions == keys.positions.min()) != bounds):
                raise Declined("FlashAttention would find other documents than the mask has", "pack into one row")
            with self._joined_on_trial(starts):
                self._share(prefixes, kept)
                rules.check_sharing(self)
        except Declined as reason:
            rules.shared(reason)
            return False
        rules.shared(None)
        return True

    def _share(self, prefixes: Prefixes, kept: Indices) -> None:
        if any(mask.backend == RECURRENT for mask in self.masks):
            raise Declined("a recurrent layer cannot branch")
        if not all(mask.causal and mask.ranges is None for mask in self.masks):
            raise Declined("the mask is not plainly causal, as where the tokens of images see each other")
        if any(cast(Documents, mask.documents).bounds != prefixes.bounds for mask in self.masks):
            raise Declined("its masks cut the rows at different places")
        device, runs = self.masks[0].device, prefixes.runs
        documents = prefixes.documents(device)
        self._copies = cast(Copies, documents.copies), cast(Tensor, self.index)
        self.index = self._taken = _on_device(kept[runs], device)
        self.silent = runs.cumsum()[self.silent] - 1
        for mask in self.masks:
            mask.documents, mask.silent = documents, _on_device(self.silent, device) if len(self.silent) else None

    def _fill(self, rules: Rules) -> None:
        """The filler is one more document. Nothing reads its results, so its gradients are all zero."""
        assert self.index is not None
        count = len(self.index)
        tokens = bucket(count)
        # The layers could not tell a padded row from as many joined tokens.
        tokens = bucket(tokens + 1) if self.shape == (1, tokens) and count < tokens else tokens
        self.is_filled = True
        if tokens > count:
            self._taken = torch.cat((self.index, self.index[:1].expand(tokens - count)))
            for mask in self.masks:
                mask.documents = cast(Documents, mask.documents).extended(tokens)
                mask.ranges = mask.ranges and mask.ranges.extended(tokens)
        rules.filled(None)

    def _resolve_padded(self, starts: list[Flags | None], reals: list[Flags], needed: Flags | None) -> None:
        real = reals[0]
        if self.obstacle is not None:
            raise self.obstacle.within()
        if any(mask.padding is None for mask in self.masks) or any((other != real).any() for other in reals):
            raise Declined("its masks differ in their padding")
        if needed is None:
            return
        # Before a row's first token a position sees nothing, so attention gives it zeros: a document with no values.
        seen, blind = real.cumsum(1), needed & ~real
        if (blind & (seen > 0)).any():
            raise Declined("a label counts that is predicted from padding", "set the labels of padding to -100")
        if (~real & (seen > 0) & (seen < seen[:, -1:])).any():
            if any(mask.cuts_rows for mask in self.masks):
                raise Declined("a window would span padding inside a row", "pad at either end")
            if any(mask.backend == RECURRENT for mask in self.masks):
                raise Declined("a recurrent state would pass through padding inside a row", "pad at either end")
        self._keep(starts, real, blind)

    def _keep(self, starts: list[Flags | None], real: Flags, blind: Flags) -> None:
        device = self.masks[0].device
        self.is_padded_on_the_right = not ((real[:, 1:] > real[:, :-1]).any() or blind.any())
        blind[0, 0] |= not (real.any() or blind.any())  # every layer is still called, as on the other ranks
        self._kept = kept = np.flatnonzero(real | blind)
        self.index = self._taken = _on_device(kept, device)
        self.silent = np.flatnonzero(alone := blind.ravel()[kept])
        silent = _on_device(self.silent, device) if alone.any() else None
        for mask, firsts in zip(self.masks, starts, strict=True):
            mask.silent = silent
            if firsts is None:
                resolve_by_ranges(mask, real, blind)
                continue
            firsts[:, 0] = True
            apart = (np.diff(firsts.cumsum()[kept]) > 0) | alone[1:] | alone[:-1]
            mask.documents = Documents.of(_bounds(np.concatenate(([True], apart))), device)

    def unpadded(self, x: Tensor) -> Tensor:
        """(rows, length, ...) to (1, kept, ...). A single row stands for all."""
        assert self.index is not None and self._taken is not None
        if self._taken is self.index and x.shape[:2].numel() == len(self.index) == self.shape[0] * self.shape[1]:
            return x if len(x) == 1 else x.flatten(0, 1)[None]  # a span of graphed layers knows its states by identity
        index = self._taken if len(x) == self.shape[0] else self._taken % self.shape[1]
        return _Gather.apply(x.flatten(0, 1), index.to(x.device), len(self.index))[None]

    def padded(self, x: Tensor) -> Tensor:
        """The reverse, with zeros at the padding, and a shared token at each of its places."""
        kept, index = self._at_kept_positions(x)
        if self.has_padding:
            kept = _spread(kept, index.to(x.device), self.shape[0] * self.shape[1])
        return kept.unflatten(0, self.shape)

    def _at_kept_positions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each of them, with no filler, and their index."""
        assert self.index is not None
        run = x[0] if self._taken is self.index else x[0, : len(self.index)]
        return (run, self.index) if self._copies is None else (self._copies[0].repeated(run), self._copies[1])

    def refilled(self, x: Tensor) -> Tensor:
        """The same for a module to run on, with copies of a token: zeros may give NaN, as in a norm with no eps."""
        kept, index = self._at_kept_positions(x)
        copies = x[0, :1].detach().expand(self.shape[0] * self.shape[1], -1)
        return copies.index_put((index.to(x.device),), kept).unflatten(0, self.shape)

    def joined(self, values: Sequence[object]) -> tuple[object, ...]:
        """A layer's arguments for the kept tokens. Layers that are given the same ones share the result."""
        if (known := self._joined.get(key := (*map(id, values),))) is not None:
            return known[1]
        with unseen_by_selective_checkpoint():  # which expects the same ops in both of its runs
            joined = (*map(self._join, values),)
        items = chain.from_iterable(it if type(it) is tuple else (it,) for it in values)
        if self.rules is not None and not any(type(it) is Tensor and it.requires_grad for it in items):
            self._joined[key] = values, joined  # which keeps their ids from being given out again
        return joined

    def _join(self, value: object) -> object:
        if type(value) is tuple:
            return (*map(self._join, value),)
        if type(value) is Tensor and value.shape[:2] in (self.shape, (1, self.shape[1])):
            if not value.requires_grad:
                return self._once(value, self.unpadded)
            if torch.is_grad_enabled() and (index := _slice_number(value)) is not None:
                # Each slice's backward would otherwise fill a tensor of the size of them all.
                return self._once(base(value), lambda whole: self.unpadded(whole).unbind(2))[index]
            return self.unpadded(value)
        return self.deferred(value)

    def _once(self, tensor: Tensor, arrange: Callable[[Tensor], Any]) -> Any:
        if self.rules is None or not may_install_hooks():  # a checkpoint must save the same in both of its runs
            return arrange(tensor)
        if (key := (id(tensor), tensor.is_inference() or version(tensor))) not in self._of_tensors:
            self._of_tensors[key] = tensor, arrange(tensor)
        return self._of_tensors[key][1]

    def deferred(self, value: object) -> object:
        """What a layer gets in place of `value`, if that is a key-value cache."""
        return DeferredCache(value, self.updates) if is_cache(type(value)) else value

    @staticmethod
    def returned(result: Any, arrange: Callable[[Tensor], Tensor]) -> Any:
        """What a layer has returned, with its hidden states arranged in another way."""
        return (arrange(result[0]), *result[1:]) if type(result) is tuple else arrange(result)

    def kept(self) -> Tensor:
        """(rows, length): which positions have run."""
        assert self.index is not None
        return self.padded(torch.ones_like(self.index, dtype=torch.bool)[None])


class _Gather(torch.autograd.Function):
    """`index_select` where only the first `count` get a gradient, and those differ. So backward is no atomic sum."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, index: Tensor, count: int) -> Tensor:
        ctx.rows, ctx.count = len(x), count
        ctx.save_for_backward(index)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None, None]:
        return _spread(grad[: ctx.count], ctx.saved_tensors[0][: ctx.count], ctx.rows), None, None


def _slice_number(x: Tensor) -> int | None:
    """The `i` for which it is `whole[:, :, i]`, where `whole` is what it is a view of. So are Gemma 4's inputs."""
    whole, node = base(x), x.grad_fn
    if whole.ndim != x.ndim + 1 or not whole.is_contiguous() or whole.storage_offset() or not whole.shape[2]:
        return None
    while node is not None and node is not whole.grad_fn and node.name() in _SLICING:
        node = node.next_functions[0][0]
    index, rest = divmod(int(x.storage_offset()), whole.stride(2))
    first = whole.detach().select(2, 0)
    is_slice = not rest and (first.shape, first.stride()) == (x.shape, x.stride())
    return index if is_slice and node is whole.grad_fn is not None else None


def _spread(x: Tensor, index: Tensor, rows: int) -> Tensor:
    return x.new_zeros(rows, *x.shape[1:]).index_put_((index,), x)


def _bounds(firsts: Flags) -> list[int]:
    return [*np.flatnonzero(firsts).tolist(), len(firsts)]


def _on_device(positions: Indices, device: torch.device) -> Tensor:
    return torch.from_numpy(positions).to(device, non_blocking=True)
