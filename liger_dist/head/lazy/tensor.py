"""Lazy logits as a tensor.

Autograd sees an ordinary tensor with its true strides, so views, hooks and other people's autograd functions need no
code here. Only the memory is missing. It is filled when an op that `rules` does not follow is about to read it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context, base, function_of, never_compiled, tensors_in
from liger_dist._internals.modules import ENGINE_PACKAGES
from liger_dist._internals.subclass import as_usual, natively, replaced, with_new_geometry, wrapper
from liger_dist.head.lazy.formula import (
    Applied,
    Formula,
    Given,
    Projected,
    evaluated,
    heads_of,
    padding_of,
    port_gradients,
    ports_of,
    projections,
    read_at_padding,
    selected,
    simplified,
    with_projections,
)
from liger_dist.head.lazy.gradient import PORT, HeadGradient
from liger_dist.head.lazy.partial import Partial
from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._node import Node
from liger_dist.tokens.uncomputed import Uncomputed, in_autograd_function

aten = torch.ops.aten
_READ_NOTHING = aten.new_empty.default, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default


@dataclass(eq=False)
class Memory:
    """What a lazy tensor shares with its views: contiguous rows over the vocabulary."""

    formula: Formula
    form: Tensor  # on `meta`
    device: torch.device
    stacked: tuple[Formula, ...] = ()  # if so, its rows are those of each in turn, and cannot be chosen from
    real: Tensor | None = None

    def built(self, use: str) -> Tensor:
        if self.real is None:
            for origin in dict.fromkeys(part.origin for part in projections(self.formula)):
                origin.begin_use()
                origin.on_build(use)
            with as_usual(), torch.inference_mode(False), torch.no_grad():
                self.real = self.value(self.formula).view(-1)
        return self.real

    def value(self, formula: Formula) -> Tensor:
        formula = formula if padding_of(formula) is None else read_at_padding(formula)
        with torch.autocast(self.device.type, enabled=False):
            products = {key: head.product(head.hidden) for key, head in heads_of(formula).items()}
            products = {key: it.to(torch.promote_types(it.dtype, self.form.dtype)) for key, it in products.items()}
            return evaluated(formula, products).to(self.device, self.form.dtype).contiguous().view(self.form.shape)


class Logits(Tensor):
    memory: Memory
    # Each takes the arguments of its function, and gives NotImplemented for those that it does not follow.
    rules: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(issubclass(kind, Partial | Uncomputed) for kind in types):  # which calls again, with its values
            return NotImplemented
        with natively():
            result = cls.rules[func](func, *args, **kwargs) if func in cls.rules else NotImplemented
            if result is NotImplemented:
                return func(*args, **kwargs)
        return result() if callable(result) else result

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs, name = args[0], kwargs or {}, func.overloadpacket.__name__
        if func.is_view and any(it.is_nested for it in tensors_in(args)):
            return NotImplemented  # a jagged view holds the logits, and its own ops come here with them
        with natively():
            if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result  # in inference mode `reshape` and `to` come here, and they may copy
            if func in _READ_NOTHING:
                return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
            reshapes = torch.Tag.inplace_view in func.tags
            if isinstance(first, cls) and (func.is_view or reshapes) and not tensors_in(args[1:]):
                # The function's own backward would come between this tensor and its base, where `formula_of` goes.
                if in_autograd_function() and not (func is aten.detach.default and first.is_whole_head()):
                    first.built_inside_op("an autograd function")
                with torch.inference_mode(first.is_inference()):
                    views = replaced(Tensor, first.viewed_as, func(first.on_meta(), *args[1:], **kwargs))
                return with_new_geometry(func, args, kwargs, views) if reshapes else views
            real_args, real_kwargs = replaced(cls, lambda it: it.built_inside_op(name), (args, kwargs))
            return func(*real_args, **real_kwargs)

    def built(self, use: str) -> Tensor:
        """Its values, outside autograd."""
        return self._laid_over(self.memory.built(use))

    def built_inside_op(self, use: str) -> Tensor:
        """A second run of the model needs autocast and autograd's bookkeeping, which are off in there."""
        if self.memory.real is None:
            with torch.overrides.enable_reentrant_dispatch():
                self.memory.built(use)
        return self.built(use)

    def on_meta(self) -> Tensor:
        return self._laid_over(self.memory.form.view(-1))

    def _laid_over(self, flat: Tensor) -> Tensor:
        flat = flat if flat.dtype == self.dtype else flat.view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def viewed_as(self, form: Tensor) -> "Logits":
        view = wrapper(Logits, form, self.memory.device)
        view.memory = self.memory
        return view

    def is_whole_head(self) -> bool:
        """Whether it is as a model returns it. Only then can a gradient pass through an engine's hooks on it."""
        return base(self) is self and isinstance(self.memory.formula, Projected)

    def rows(self) -> Tensor | None:
        """Which rows of the memory it shows, on the host and in its own shape. None unless it shows whole rows."""
        form, width = self.memory.form, self.memory.form.shape[-1]
        steps = [step if size > 1 else 0 for size, step in zip(self.shape[:-1], self.stride(), strict=False)]
        whole = self.ndim and self.shape[-1] == width and self.stride(-1) == 1 and self.dtype == form.dtype
        if not whole or any(step % width for step in (*steps, self.storage_offset())):
            return None
        numbers = torch.arange(form.numel() // width, device="cpu")
        return numbers.as_strided(
            self.shape[:-1], [step // width for step in steps], int(self.storage_offset()) // width
        )

    def shows_all(self) -> bool:
        """In the memory's own order."""
        return self.numel() == self.memory.form.numel() and self.is_contiguous()

    def is_differentiated(self) -> bool:
        return torch.is_grad_enabled() and self.requires_grad

    def remembered(self) -> dict[Hashable, Any]:
        """For all views of its base, as long as that is unchanged."""
        state, key = vars(base(self)), (self.memory.formula, self.is_differentiated())
        return state.setdefault("_remembered", {}).setdefault(key, {})

    def formula_of(self) -> Any:
        """That of its rows, for use in the present grad mode. None if it cannot stay lazy."""
        memory, whole = self.memory, base(self)
        if memory.real is not None or memory.stacked or in_autograd_function():
            return None
        if self.is_differentiated():
            maker, node = function_of(whole), self.grad_fn
            while node is not None and node is not whole.grad_fn:  # a view that was made under `no_grad` ends the way
                node = node.next_functions[0][0] if node.next_functions else None
            if node is None or maker is None or not maker.__module__.startswith(_PASS_GRADIENTS_ON):
                return None
        known, geometry = self.remembered(), (self.shape, self.stride(), self.storage_offset())
        if geometry not in known:
            if (rows := self.rows()) is None:
                return None
            if "all" not in known:
                known["all"] = _as_seen_through(whole, memory.formula, self.is_differentiated())
            known[geometry] = simplified(known["all"] if self.shows_all() else selected(known["all"], rows.flatten()))
        return known[geometry]


_PASS_GRADIENTS_ON = *ENGINE_PACKAGES[:-1], "torch.nn.parallel.", __name__


def _as_seen_through(whole: Tensor, formula: Formula, differentiated: bool) -> Formula:
    if not differentiated:
        return with_projections(formula, lambda part: part if part.port is None else replace(part, port=None))
    return replace(formula, port=_Port.apply(whole)) if isinstance(formula, Projected) else formula


def lazy(formula: Formula, shape: Any, dtype: torch.dtype, device: torch.device, stacked: Any = ()) -> Logits:
    memory = Memory(formula, torch.empty(shape, dtype=dtype, device="meta"), device, stacked)
    return _Lazy.apply(None, memory, *ports_of(formula))


def scale_in_place(logits: Logits, factors: Tensor | float) -> None:
    """Multiply the rows that it shows, which its base and the other views then show too."""
    formula, rows = logits.remembered()["all"], logits.rows()
    assert rows is not None
    if isinstance(formula, Projected) and not isinstance(factors, Tensor) and logits.shows_all():
        formula = formula.times(factors)
    else:
        every = torch.ones(logits.memory.form.shape[:-1].numel(), 1, dtype=math_dtype(logits), device=logits.device)
        every[rows.flatten()] = factors if not isinstance(factors, Tensor) else factors.to(every)
        formula = Applied(torch.mul, (formula, Given(every)))
    logits.memory.formula = formula
    if logits.is_differentiated():
        _Lazy.apply(base(logits), logits.memory, *ports_of(formula))


class _Lazy(Node):
    @staticmethod
    def forward(ctx: Context, changed: Logits | None, memory: Memory, *ports: Tensor) -> Tensor:
        # Not the memory itself, which would keep logits that have been built until backward.
        ctx.memory = replace(memory)
        ctx.set_materialize_grads(False)
        if changed is not None:
            ctx.mark_dirty(changed)
            return changed
        logits = wrapper(Logits, memory.form, memory.device)
        logits.memory = memory
        return logits

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        formula = ctx.memory.formula
        ports = ports_of(formula)
        found: list[Any] = [None] * len(ports)
        dense = grad.dense if isinstance(grad, HeadGradient) else grad
        if dense is not None:
            found = port_gradients(formula, ctx.memory.value, dense.to(ctx.memory.form.dtype))
            for part in projections(formula):
                part.origin.uses.trains_on_whole |= part.port is not None
        if isinstance(grad, HeadGradient):
            found = [HeadGradient.of(PORT, ports[0].device, grad.terms + ([] if dense is None else found[0].terms))]
        return None, None, *found


class _Port(torch.autograd.Function):
    """A way back through the logits as they are now, whatever is done to them in place later."""

    @staticmethod
    def forward(ctx: Context, logits: Logits) -> Tensor:
        ctx.form, ctx.device = torch.empty(logits.shape, dtype=logits.dtype, device="meta"), logits.device
        ctx.set_materialize_grads(False)
        return torch.empty_like(PORT, device=logits.device)

    @staticmethod
    def backward(ctx: Context, grad: HeadGradient | None) -> Tensor | None:
        return None if grad is None else HeadGradient.of(ctx.form, ctx.device, grad.terms)
