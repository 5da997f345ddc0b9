"""Describe an attention module by its dataflow. The norms, RoPE and the key-value cache are each optional.

q, k, v = heads(project(x))       # three projections, or slices of one
q, k = rope(norm(q), norm(k))     # norms of each head, or over all heads
k, v = cache.update(k, v)
return project(attend(q, k, v))   # through transformers' attention interface
"""

from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from liger_dist._types import Args, Kwargs
from liger_dist.layers.attention.rebound import rebound
from liger_dist.probe.code import class_names
from liger_dist.probe.dataflow import Dataflow, Symbol, Watched, template
from liger_dist.report import Declined


class CallTemplate(NamedTuple):
    target: Any
    args: Args
    kwargs: Kwargs


class AttentionForm(NamedTuple):
    module: nn.Module
    in_proj: tuple[nn.Module, ...]  # the projections of q, k and v, or the joint one
    cuts: tuple[int, ...]  # where k and v start in a joint one's result, and where v ends if that is said
    size: int  # of a head
    norms: tuple[nn.Module, ...]  # of q and k
    norms_per_head: bool
    rope: CallTemplate | None  # a `RopeCall`, and what it is given after q and k
    update: CallTemplate | None  # the cache, and what it is given after k and v
    attend: CallTemplate  # the registry with what it is asked for, and what the function is given after q, k and v
    out_proj: nn.Module
    order: tuple[nn.Module, ...]  # of the calls before attention


def calls_attention(module: nn.Module) -> bool:
    """A whole model names the interface only to check its config."""
    return "ALL_ATTENTION_FUNCTIONS" in class_names(type(module)) and not hasattr(type(module), "config_class")


def describe_attention(flow: Dataflow, call: Symbol, x: Symbol, part: int | None) -> AttentionForm:
    """`call` gives the module `x`, and the layer goes on with that `part` of the result."""
    ropes = rebound(forward).calls if isinstance(forward := type(call.target).forward, FunctionType) else {}
    out = flow.run(call.target, call.args, call.kwargs, ropes)
    _need(part is None or (type(out) is tuple and -len(out) <= part < len(out)))
    return _Matcher(flow, x).form(call.target, out if part is None else out[part])


def _need(condition: object) -> None:
    if not condition:
        raise Declined("it does more than project, normalise, rotate and attend")


def _kind(value: Any) -> str | None:
    return value.kind if isinstance(value, Symbol) else None


class _Matcher:
    """Walks back from the result. Every call that the forward made must be met on the way."""

    def __init__(self, flow: Dataflow, x: Symbol) -> None:
        self._flow, self._x, self._unmet = flow, x, set(flow.calls)

    def form(self, module: nn.Module, out: Any) -> AttentionForm:
        out_proj, merged = self._module(out)
        merged, shape = self._reshaped(self._optional(merged, "contiguous"))
        attend = self._part(merged, 0, "attend")
        _need(shape == (-1,) and len(attend.args) >= 4)
        own, q, k, v = attend.args[:4]
        _need(isinstance(own, Watched) and own._owner is module)
        update = rope = None
        if _kind(v) == "part" and _kind(v.args[0]) == "update":
            call = self._part(v, 1, "update")
            _need(self._part(k, 0, "update") is call and len(call.args) >= 3)
            update = CallTemplate(template(call.args[0]), template(call.args[3:]), template(call.kwargs))
            k, v = call.args[1:3]
        if _kind(q) == "part":
            call = self._part(q, 0, "rope")
            _need(self._part(k, 1, "rope") is call and len(call.args) == 4)
            rope = CallTemplate(call.target, template(call.args[2:]), template(call.kwargs))
            q, k = call.args[:2]
        in_proj, slices, sizes, norms, per_head = zip(*map(self._heads, (q, k, v)), strict=True)
        _need(len(set(sizes)) == 1 and norms[2] is None and (norms[0] is None) == (norms[1] is None))
        _need(per_head[0] == per_head[1] and not self._unmet and all(it is self._x for it in self._flow.measured))
        cuts = self._cuts(in_proj, slices)
        order = tuple(call.target for call in self._flow.calls if call.kind == "module" and call.target is not out_proj)
        _need(len(order) == len(set(order)) == (1 if cuts else 3) + 2 * (norms[0] is not None))
        registry, choice = attend.target
        return AttentionForm(
            module,
            in_proj[:1] if cuts else in_proj,
            cuts,
            sizes[0],
            () if norms[0] is None else norms[:2],
            per_head[0],
            rope,
            update,
            CallTemplate((registry, template(choice)), template(attend.args[4:]), template(attend.kwargs)),
            out_proj,
            order,
        )

    @staticmethod
    def _cuts(in_proj: tuple[nn.Module, ...], slices: tuple[Any, ...]) -> tuple[int, ...]:
        if slices == (None,) * 3:
            return ()
        _need(len(set(in_proj)) == 1 and None not in slices)
        q, k, v = slices
        _need(q.start in (None, 0) and q.stop == k.start and k.stop == v.start and {q.step, k.step, v.step} == {None})
        cuts = (k.start, v.start) if v.stop is None else (k.start, v.start, v.stop)
        _need(all(type(cut) is int for cut in cuts) and 0 < k.start < v.start)
        return cuts

    def _heads(self, symbol: Any) -> tuple[nn.Module, slice | None, int, nn.Module | None, bool]:
        """The projection, the slice of its result, the size of a head, the norm, and whether that is of each head."""
        norm, symbol = self._module(symbol) if _kind(symbol) == "module" else (None, symbol)
        symbol, *dims = self._take(symbol, "transpose").args
        _need(dims in ([1, 2], [2, 1]))
        if norm is None and _kind(symbol) == "module":
            norm, symbol = self._module(symbol)
        (symbol, shape), per_head = self._reshaped(symbol), norm is not None
        _need(len(shape) == 2 and shape[1] > 0)
        if norm is None and _kind(symbol) == "module" and not any(it is self._x for it in symbol.args):
            norm, symbol = self._module(symbol)
        cut = None
        if _kind(symbol) == "part":
            index = symbol.target
            _need(type(index) is tuple and len(index) == 2 and index[0] is ... and type(index[1]) is slice)
            symbol, cut = symbol.args[0], index[1]
        projection, source = self._module(symbol)
        _need(source is self._x)
        return projection, cut, shape[1], norm, per_head

    def _take(self, symbol: Any, *kinds: str) -> Symbol:
        _need(_kind(symbol) in kinds and symbol is not self._x)
        self._unmet.discard(symbol)
        return symbol

    def _part(self, symbol: Any, index: int, kind: str) -> Symbol:
        _need(type(self._take(symbol, "part").target) is int and symbol.target == index)
        return self._take(symbol.args[0], kind)

    def _module(self, symbol: Any) -> tuple[nn.Module, Any]:
        _need(len(self._take(symbol, "module").args) == 1 and not symbol.kwargs)
        return symbol.target, symbol.args[0]

    def _optional(self, symbol: Any, kind: str) -> Any:
        if _kind(symbol) != kind:
            return symbol
        _need(len(self._take(symbol, kind).args) == 1 and not symbol.kwargs)
        return symbol.args[0]

    def _reshaped(self, symbol: Any) -> tuple[Any, tuple[int, ...]]:
        """What was reshaped, and the sizes after the batch and the length."""
        source, *shape = self._take(symbol, "view", "reshape").args
        shape = list(shape[0]) if len(shape) == 1 and type(shape[0]) is tuple else shape
        _need(len(shape) > 2 and all(_kind(shape[i]) == "size" and shape[i].target == i for i in range(2)))
        _need(all(type(size) is int for size in shape[2:]) and not symbol.kwargs)
        return source, tuple(shape[2:])
