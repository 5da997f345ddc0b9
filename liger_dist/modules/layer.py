"""Recognise the usual pre-norm decoder layer by its dataflow, and run it as two autograd nodes round its attention.

    q, k, v = heads(project(norm(x)));  q, k = rope(norm(q), norm(k))     # these two norms are optional
    h = x + project(attention(q, k, v))                                     # as is a key-value cache
    return h + mlp(norm(h))

A small model is bound by the host's time for each call and node, and this form has a third of them. Any other layer,
or one with a hook, an adapter or mixed types, runs its own forward over the fused modules.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from liger_dist.blocks.halves import Form, after_attention, before_attention
from liger_dist.blocks.mlp import Mlp
from liger_dist.modules.mlp import FusedMlp, bare_linear
from liger_dist.modules.norm import FusedNorm
from liger_dist.modules.rope import FusedRope, rope_calls
from liger_dist.modules.swap import has_hooks
from liger_dist.ops._heads import HeadSettings
from liger_dist.ops._layer import ORDINARY
from liger_dist.ops._linear import linear_order
from liger_dist.ops._order import hand_over
from liger_dist.recognition.dataflow import ABSENT, Dataflow, Symbol, Watched
from liger_dist.recognition.probe import DTYPES
from liger_dist.recognition.trace import Declined
from liger_dist.recompute.scope import Scope

Run = Callable[[Scope], Tensor]


class Blocks:
    """The traces of one layer, one for each form of call."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._known: dict[tuple[Any, ...], _Block | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Blocks, (self._layer,)

    def match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run | None:
        """A function that gives this call's result, if the call is one of the usual layer."""
        x = args[0] if args else None
        if type(x) is not Tensor or x.ndim != 3 or x.dtype not in DTYPES or not (x.is_cuda or x.is_cpu):
            return None
        kind = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != x.dtype:
            return None
        values = (*args, *kwargs.values())
        key = (x.dtype, x.device, torch.is_autocast_enabled(kind), *kwargs, *map(_kind, values))
        block = self._known.get(key)
        if key not in self._known or (block is not None and block.outdated()):
            block = self._known[key] = self._trace(values, len(args), list(kwargs))
        return None if block is None else block.bind(values)

    def _trace(self, values: tuple[Any, ...], positional: int, names: list[str]) -> "_Block | None":
        try:
            return _Block(self._layer, values, positional, names)
        except Declined:
            return None


def _kind(value: Any) -> Any:
    kind = type(value)
    if kind is tuple:
        return tuple((item.dtype, item.ndim, item.shape[-1:]) if type(item) is Tensor else None for item in value)
    return value if kind is bool or kind is str else kind


def _need(condition: object) -> None:
    if not condition:
        raise Declined("it is not the usual layer")


class _Block:
    def __init__(self, layer: nn.Module, values: tuple[Any, ...], positional: int, names: list[str]) -> None:
        flow = self._flow = Dataflow()
        symbols = [self._symbol(value, (index,)) for index, value in enumerate(values)]
        out = flow.enter(layer, tuple(symbols[:positional]), dict(zip(names, symbols[positional:], strict=True)))
        self._unmatched = set(flow.calls)
        x = symbols[0]

        h, branch = self._sum(out, "add")
        mlp, inner = self._module(branch)
        last_norm, inner = self._module(inner)
        _need(inner is h)
        residual, branch = self._sum(h, "input")
        outward, merged = self._module(branch)
        merged, shape = self._reshaped(self._optional(merged, "contiguous"))
        _need(residual is x and shape == (-1,))
        self._attend = self._part(merged, 0, "attend")
        _need(len(self._attend.args) >= 4 and len(flow.entered) == 2)
        attention, (module, q, k, v) = flow.entered[1], self._attend.args[:4]
        _need(isinstance(module, Watched) and module._owner is attention)
        self._update = None
        if isinstance(v, Symbol) and v.kind == "part":
            self._update = self._part(v, 1, "update")
            _need(self._part(k, 0, "update") is self._update and len(self._update.args) >= 3)
            k, v = self._update.args[1:3]
        rope = self._part(q, 0, "rope")
        _need(self._part(k, 1, "rope") is rope and len(rope.args) == 4)
        heads = [self._heads(each) for each in (*rope.args[:2], v)]
        self._linears, head_norms, normed, sizes = ([*column] for column in zip(*heads, strict=True))
        first_norm, inner = self._module(normed[0])
        _need(inner is x and all(each is normed[0] for each in normed) and len(set(sizes)) == 1)
        _need(head_norms[2] is None and (head_norms[0] is None) == (head_norms[1] is None))
        _need(not self._unmatched and all(each is x or each is normed[0] for each in flow.measured))

        self._linears.append(outward)
        self._tables = rope.args[2:]
        self._attention, self._ropes = _swap(attention, FusedRope), rope_calls(type(attention).forward)
        self._mlp = _swap(mlp, FusedMlp)
        self._norms = [_swap(norm, FusedNorm) for norm in (first_norm, last_norm, *head_norms) if norm is not None]
        self._swaps = [self._attention, self._mlp, *self._norms]
        like, size = values[0].detach(), sizes[0]
        self._widths = [like.shape[-1]] * 2 + [size] * (len(self._norms) - 2)
        # All that is passed on must be a constant or one of the layer's own arguments.
        passed = self._attend.args[4:], self._attend.kwargs, self._attend.target[1], self._tables, rope.kwargs
        _fill(passed + (() if self._update is None else (self._update.args[::3], self._update.kwargs)), values)
        stand_in = like.new_empty(1, 1, 1, size)
        self._turn = rope.target.plain_settings((stand_in, stand_in, *_fill(self._tables, values)), rope.kwargs)
        self._head_size = size
        self._form: Form | None = None

    def _symbol(self, value: Any, path: tuple[int, ...]) -> Any:
        if type(value) is tuple:
            _need(all(type(item) is Tensor for item in value))
            return tuple(Symbol(self._flow, "input", (*path, index)) for index in range(len(value)))
        return value if value is None or type(value) in (bool, str) else Symbol(self._flow, "input", path)

    def _take(self, symbol: Any, *kinds: str) -> Symbol:
        _need(isinstance(symbol, Symbol) and symbol.kind in kinds)
        self._unmatched.discard(symbol)
        return symbol

    def _part(self, symbol: Any, index: int, kind: str) -> Symbol:
        _need(self._take(symbol, "part").target == index)
        return self._take(symbol.args[0], kind)

    def _sum(self, symbol: Any, first: str) -> list[Any]:
        return sorted(self._take(symbol, "add").args, key=lambda term: self._kind_of(term) != first)

    @staticmethod
    def _kind_of(value: Any) -> str | None:
        return value.kind if isinstance(value, Symbol) else None

    def _module(self, symbol: Any) -> tuple[nn.Module, Any]:
        _need(len(self._take(symbol, "module").args) == 1 and not symbol.kwargs)
        return symbol.target, symbol.args[0]

    def _optional(self, symbol: Any, kind: str) -> Any:
        if self._kind_of(symbol) != kind:
            return symbol
        _need(len(self._take(symbol, kind).args) == 1 and not symbol.kwargs)
        return symbol.args[0]

    def _reshaped(self, symbol: Any) -> tuple[Any, tuple[int, ...]]:
        """What was reshaped, and the sizes after the batch and the length."""
        source, *shape = self._take(symbol, "view", "reshape").args
        shape = list(shape[0]) if len(shape) == 1 and type(shape[0]) is tuple else shape
        _need(len(shape) > 2 and shape[0] is self._flow.sizes[0] and shape[1] is self._flow.sizes[1])
        _need(all(type(size) is int for size in shape[2:]) and not symbol.kwargs)
        return source, tuple(shape[2:])

    def _heads(self, symbol: Any) -> tuple[nn.Module, nn.Module | None, Any, int]:
        """The projection, the norm of each head, the projection's input, and the size of a head."""
        norm = None
        if self._kind_of(symbol) == "module":
            norm, symbol = self._module(symbol)
        symbol, *dims = self._take(symbol, "transpose").args
        _need(dims in ([1, 2], [2, 1]))
        if norm is None and self._kind_of(symbol) == "module":
            norm, symbol = self._module(symbol)
        symbol, shape = self._reshaped(symbol)
        _need(len(shape) == 2 and shape[1] > 0)
        linear, source = self._module(symbol)
        return linear, norm, source, shape[1]

    def outdated(self) -> bool:
        for owner, name, value in self._flow.reads.values():
            now = getattr(owner, name, ABSENT)
            if now is not value and (type(now) is not type(value) or now != value):
                return True
        return rope_calls(type(self._attention.module).forward) is not self._ropes

    def bind(self, values: tuple[Any, ...]) -> Run | None:
        """None unless calling each part would do just what the two nodes do."""
        x = values[0]
        for swap in self._swaps:
            if swap.module.__dict__.get("forward") != swap.forward or has_hooks(swap.module) or not swap.applies():
                return None
        mlp = self._mlp.bare_weights(x)
        if mlp is None or not all(map(bare_linear, self._linears)):
            return None
        linears = [tensor for linear in self._linears for tensor in (linear.weight, linear.bias)]
        norms: list[Any] = [
            getattr(swap.module, swap.names[0]) if len(swap.names) == 1 else None for swap in self._norms
        ]
        dtype, device = x.dtype, x.device
        for tensor in (*linears, *norms, *mlp):
            if tensor is not None and (
                type(tensor) not in ORDINARY or tensor.dtype != dtype or tensor.device != device
            ):
                return None
        cos, sin = _fill(self._tables, values)
        if cos.requires_grad or sin.requires_grad or cos.shape != sin.shape or cos.device != device:
            return None
        if cos.shape[0] not in (1, x.shape[0]) or cos.shape[1] != x.shape[1] or not x.numel():
            return None
        if any(weight is None or weight.shape != (width,) for weight, width in zip(norms, self._widths, strict=True)):
            return None
        form = self._form = self._form or self._learn(x, norms)
        if form is None or x.shape[-1] != self._widths[0]:
            return None

        def run(scope: Scope) -> Tensor:
            with scope.no_attention():
                residual, q, k, v = before_attention(form, x, cos, sin, norms[0], linears[:6], norms[2:])
            if (update := self._update) is not None:
                cache, *rest = _fill((update.args[0], *update.args[3:]), values)
                k, v = cache.update(k, v, *rest, **_fill(update.kwargs, values))
            registry, choice = self._attend.target
            rest, keywords = _fill(self._attend.args[4:], values), _fill(self._attend.kwargs, values)
            attended, _ = registry.get_interface(*_fill(choice, values))(
                self._attention.module, q, k, v, *rest, **keywords
            )
            gated = Mlp.at(scope, self._mlp.activation, self._mlp.gate_first, dtype)
            with scope.no_attention():
                out = after_attention(scope, form, gated, residual, attended, linears[6], linears[7], norms[1], mlp)
            hand_over(self._backward_order(norms, mlp), q, out)
            return out

        return run

    def _backward_order(self, norms: list[Tensor], mlp: list[Tensor]) -> Iterator[Tensor | None]:
        """The parameters, from the module that stock calls last to the one that it calls first."""
        owned: dict[nn.Module, Any] = {swap.module: (weight,) for swap, weight in zip(self._norms, norms, strict=True)}
        owned |= {linear: linear_order(linear.weight, linear.bias, linear.weight.dtype) for linear in self._linears}
        owned[self._mlp.module] = self._mlp.backward_order(mlp)
        for call in reversed(self._flow.calls):
            yield from owned[call.target] if call.kind == "module" else ()

    def _learn(self, x: Tensor, weights: list[Any]) -> Form | None:
        settings = []
        for swap, weight in zip(self._norms, weights, strict=True):
            formula = swap.formula_for(x.new_empty(1, len(weight)), [weight])
            if formula is None or formula.kind != "rms" or formula.dtype != x.dtype:
                return None
            settings.append((float(formula.eps), float(formula.offset), False, formula.cast == "before"))
        return Form(settings[0], settings[1], self._head_size, HeadSettings(tuple(settings[2:]), self._turn))


def _swap(module: nn.Module, kind: type) -> Any:
    swap = module.__dict__.get("_liger_dist_swaps", [None])[-1]
    _need(type(swap) is kind)
    return swap


def _fill(template: Any, values: tuple[Any, ...]) -> Any:
    """`template`, with this call's arguments in place of their symbols."""
    kind = type(template)
    if kind is Symbol:
        if template.kind == "global":
            return template.target[0][template.target[1]]
        _need(template.kind == "input")
        value = values[template.target[0]]
        return value if len(template.target) == 1 else value[template.target[1]]
    if kind is tuple or kind is list:
        return kind([_fill(item, values) for item in template])
    if kind is dict:
        return {key: _fill(item, values) for key, item in template.items()}
    _need(kind is not Watched)
    return template
