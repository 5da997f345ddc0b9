"""One call's batch: its documents, and the positions that are dropped before the layers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from liger_dist.ops._attention import Documents
from liger_dist.report import Declined
from liger_dist.tokens.masks import Mask


class Rules:
    """What the model and the call allow."""

    def needed(self) -> Tensor | None:
        """The positions on which something that the call returns depends, if that is known."""
        raise NotImplementedError

    def check(self, drop: bool, *call: Any) -> None:
        """Raises `Declined` unless the layers can take the masks as they are settled, and `drop` the padding."""
        raise NotImplementedError

    def meet(self, padded: bool) -> None:
        """The masks are about to be settled."""
        raise NotImplementedError

    def decline(self, padded: bool, reason: Declined) -> None:
        raise NotImplementedError


class TokenLayout:
    def __init__(self, rules: Rules) -> None:
        self._rules: Rules | None = rules  # until the masks are settled
        self.masks: list[Mask] = []
        self.shape: Any = None  # (rows, length)
        self.index: Tensor | None = None  # of the positions that are kept, if any are dropped
        self.updates: list[tuple[Any, ...]] = []  # of a key-value cache, which are put off
        self._tables: dict[int, tuple[Tensor, Tensor]] = {}

    def add(self, mask: Mask) -> Mask:
        """Take a mask, to be settled when the first layer runs."""
        if self._rules is None or self.shape not in (None, mask.shape):
            raise Declined("its masks differ in shape, or are made between its layers")
        mask.batch, self.shape = self, mask.shape
        self.masks.append(mask)
        return mask

    def close(self) -> None:
        """The masks live until backward, and must not keep the model or each other alive."""
        self._rules, self.masks, self.updates = None, [], []

    def resolve(self, *call: Any) -> None:
        """Decide what each mask becomes. `call` is that of the first layer, for the rules."""
        rules, self._rules = self._rules, None
        if rules is None:
            return
        padded = any(mask.padding is not None for mask in self.masks)
        reals, needed, starts = self._read(rules.needed() if padded else None)
        padded = not all(real.all() for real in reals)
        rules.meet(padded)
        try:
            if any(each is None for each in starts):
                raise Declined("the mask is more than causal, windows and documents")
            if padded:
                self._resolve_padded(starts, reals, needed)
            else:
                self._resolve_unpadded(starts)
            if self.index is not None:
                self._check_dropping(rules, reals[0], needed, call)
            elif padded or any(mask.documents is not None for mask in self.masks):
                rules.check(padded, *call)
            if padded and self.index is None:
                raise Declined("the labels have another shape than the batch")
        except Declined as reason:
            self.index = None
            for mask in self.masks:
                mask.documents = None
            if padded or any(mask.dense is not None for mask in self.masks):  # else stock builds none either
                rules.decline(padded, reason)

    def _check_dropping(self, rules: Rules, real: Any, needed: Any, call: tuple[Any, ...]) -> None:
        """Attention that cannot take documents gets the rows back, with stock's mask. What stands in their padding is
        not stock's, so that must come after all that counts."""
        try:
            rules.check(True, *call)
        except Declined as reason:
            if any(mask.backend == "flash" for mask in self.masks):  # which cannot be rehearsed on a CPU
                raise
            for mask in self.masks:
                mask.documents = None
            rules.check(True, *call)
            if (real[:, 1:] > real[:, :-1]).any() or (needed > real).any():
                raise Declined(str(reason), "pad on the right") from None
            rules.decline(False, reason)

    def _read(self, needed: Tensor | None) -> tuple[list[Any], Any, list[Any]]:
        """With one wait for the device: the real tokens by each padding, `needed`, and where the documents of each mask
        start, or None for a mask that is of another kind."""
        paddings = list({id(mask.padding): mask.padding for mask in self.masks if mask.padding is not None}.values())
        tried = [mask.starts() for mask in self.masks if not mask.is_causal]
        known = needed is not None and needed.shape == self.shape
        wanted: list[Any] = [*paddings, *[needed] * known, *(part for pair in tried for part in pair)]
        if not wanted:
            return [], None, [np.zeros(self.shape, bool) for _ in self.masks]
        flags = torch.cat([tensor.to(wanted[0].device).flatten() for tensor in wanted]).cpu().numpy().astype(bool)
        parts = np.split(flags, np.cumsum([tensor.numel() for tensor in wanted])[:-1])
        host = (part.reshape(tensor.shape) for part, tensor in zip(parts, wanted, strict=True))
        reals, on_host = [next(host) for _ in paddings], next(host) if known else None
        pairs = [(np.zeros(self.shape, bool), True) if it.is_causal else (next(host), next(host)) for it in self.masks]
        return reals, on_host, [starts if same else None for starts, same in pairs]

    def _resolve_unpadded(self, starts: list[Any]) -> None:
        """Full rectangles stay with SDPA, which is faster on them, and a FlashAttention finds documents by itself."""
        for mask, firsts in zip(self.masks, starts, strict=True):
            plain = not (firsts[:, 1:].any() or mask.cuts_rows)
            if plain and mask.backend != "eager":
                mask.is_plain()
            elif mask.backend != "flash" and not (plain and mask.has_choice):  # eager attention that the user chose
                firsts[:, 0] = True
                mask.documents = _documents(firsts.ravel(), mask.device)

    def _resolve_padded(self, starts: list[Any], reals: list[Any], needed: Any) -> None:
        real, device = reals[0], self.masks[0].device
        if any(mask.padding is None for mask in self.masks) or any((other != real).any() for other in reals):
            raise Declined("its masks differ in their padding")
        if needed is None:
            return
        # Before a row's first token a position sees nothing, so attention gives it zeros: a document with no values.
        seen, blind = real.cumsum(1), needed & ~real
        if (blind & (seen > 0)).any():
            raise Declined("a label counts that is predicted from padding", "set the labels of padding to -100")
        if (~real & (seen > 0) & (seen < seen[:, -1:])).any() and any(mask.cuts_rows for mask in self.masks):
            raise Declined("a window would span padding inside a row", "pad at either end")
        blind[0, 0] |= not (real.any() or blind.any())  # every layer is still called, as on the other ranks
        kept = np.flatnonzero(real | blind)
        self.index, alone = _on_device(kept, device), blind.ravel()[kept]
        silent = _on_device(np.flatnonzero(alone), device) if alone.any() else None
        for mask, firsts in zip(self.masks, starts, strict=True):
            firsts[:, 0] = True
            apart = (np.diff(firsts.cumsum()[kept]) > 0) | alone[1:] | alone[:-1]
            mask.documents, mask.silent = _documents(np.concatenate(([True], apart)), device), silent

    def unpadded(self, x: Tensor) -> Tensor:
        """(rows, length, ...) to (1, kept, ...). A single row stands for all."""
        assert self.index is not None
        index = self.index if len(x) == self.shape[0] else self.index % self.shape[1]
        return _Gather.apply(x.flatten(0, 1), index.to(x.device))[None]

    def padded(self, x: Tensor) -> Tensor:
        """The reverse, with zeros."""
        assert self.index is not None
        return _spread(x[0], self.index.to(x.device), self.shape[0] * self.shape[1]).unflatten(0, self.shape)

    def refilled(self, x: Tensor) -> Tensor:
        """The same for a module to run on, with copies of a token: zeros may give NaN, as in a norm with no eps."""
        assert self.index is not None
        copies = x[0, :1].detach().expand(self.shape[0] * self.shape[1], -1)
        return copies.index_put((self.index.to(x.device),), x[0]).unflatten(0, self.shape)

    def table(self, table: Tensor) -> Tensor:
        """One of RoPE's, at the original positions of the kept tokens. All layers share it."""
        if id(table) not in self._tables:
            self._tables[id(table)] = table, self.unpadded(table)
        return self._tables[id(table)][1]

    def kept(self) -> Tensor:
        """(rows, length): which positions have run."""
        assert self.index is not None
        return self.padded(torch.ones_like(self.index, dtype=torch.bool)[None])


class _Gather(torch.autograd.Function):
    """`index_select` for rows that are each picked once, so that backward is a copy and no atomic sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.rows = len(x)
        ctx.save_for_backward(index)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _spread(grad, ctx.saved_tensors[0], ctx.rows), None


def _spread(x: Tensor, index: Tensor, rows: int) -> Tensor:
    return x.new_zeros(rows, *x.shape[1:]).index_put_((index,), x)


def _documents(firsts: Any, device: torch.device) -> Documents:
    return Documents.of([*np.flatnonzero(firsts).tolist(), len(firsts)], device)


def _on_device(positions: Any, device: torch.device) -> Tensor:
    return torch.from_numpy(positions).to(device, non_blocking=True)
