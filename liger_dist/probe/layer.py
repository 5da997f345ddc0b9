"""Describe a layer, for one form of call, as residual halves: each `x + scale * post(body(pre(x)))`."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from liger_dist._internals.modules import children
from liger_dist.config import plain
from liger_dist.probe.attention import AttentionForm, calls_attention, describe_attention
from liger_dist.probe.dataflow import ABSENT, Argument, Attribute, Dataflow, Symbol, template
from liger_dist.report import Declined

_NO_HALVES = "it is no chain of residual halves, `x + body(norm(x))`"


class ChildCall(NamedTuple):
    """Of a child, with templates for its arguments."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    part: int | None  # of its result, if that is a tuple


class SublayerForm(NamedTuple):
    calls: tuple[ChildCall, ...]  # each takes the result of the one before
    body: int  # which of them is the body. Those round it are norms and dropouts.
    scale: float
    attention: Any  # None, an `AttentionForm`, or the reason why the body, which attends, has none


class LayerForm(NamedTuple):
    halves: tuple[SublayerForm, ...]
    refusal: str | None  # why there are none
    # Each is (owner, name, value). The layer itself stands as None, so that this keeps no layer alive.
    children: tuple[tuple[Any, str, Any], ...]
    reads: tuple[tuple[Any, str, Any], ...]

    def outdated(self, layer: nn.Module) -> bool:
        for owner, name, value in self.children:  # as attributes they would take ten times as long
            if children(layer if owner is None else owner).get(name) is not value:
                return True
        for owner, name, value in self.reads:
            now = getattr(layer if owner is None else owner, name, ABSENT)
            if now is not value and (type(now) is not type(value) or isinstance(now, Tensor) or now != value):
                return True
        return False


def kind_of(value: Any) -> Any:
    """All that a description may depend on, of an argument."""
    kind = type(value)
    if kind is tuple:
        return tuple(map(type, value))
    return value if kind is bool or kind is str else kind


def describe(layer: nn.Module, values: tuple[Any, ...], keywords: tuple[str, ...]) -> LayerForm:
    """`values` are the hidden states and the other arguments, of which the last are passed by `keywords`."""
    flow, positional = Dataflow(), len(values) - len(keywords)
    halves, refusal = tuple[SublayerForm, ...](), None
    try:
        symbols = [_symbol(flow, value, position) for position, value in enumerate(values)]
        out = flow.run(layer, tuple(symbols[:positional]), dict(zip(keywords, symbols[positional:], strict=True)))
        halves = _halves(flow, layer, out, symbols[0])
    except Declined as reason:
        refusal = str(reason)
    parts, reads = list[Any](), list[Any]()
    for owner, name, value in flow.reads.values():
        is_child = isinstance(owner, nn.Module) and children(owner).get(name, flow) is value
        (parts if is_child else reads).append((None if owner is layer else owner, name, value))
    flow.close()
    return LayerForm(halves, refusal, tuple(parts), tuple(reads))


def _symbol(flow: Dataflow, value: Any, position: int) -> Any:
    if type(value) is tuple and all(type(item) is Tensor for item in value):
        return tuple(Symbol(flow, "input", Argument(position, item)) for item in range(len(value)))
    return value if value is None or type(value) in (bool, str) else Symbol(flow, "input", Argument(position))


def _halves(flow: Dataflow, layer: nn.Module, out: Any, x: Symbol) -> tuple[SublayerForm, ...]:
    """The calls must be those of the halves, in their order, and no others."""
    steps, stream, chain, scale, found = flow.calls, x, list[tuple[Symbol, Symbol]](), 1.0, []
    if flow.measured or any(step.target.owner is layer for step in _tensors(steps)):
        raise Declined(_NO_HALVES)
    for step in steps:
        last = chain[-1][0] if chain else stream
        given = [each for each in (*step.args, *step.kwargs.values()) if _whole(each) is last]
        if len(given) != 1 or (not chain and given[0] is not stream):
            raise Declined(_NO_HALVES)
        if step.kind == "module" and scale == 1 and last.kind != "scale":
            chain.append((step, given[0]))
        elif step.kind == "scale" and chain and last.kind != "scale" and type(plain(step.target)) in (int, float):
            scale = plain(step.target)
            chain.append((step, given[0]))
        elif step.kind == "add" and chain and any(term is stream for term in step.args):
            results = [taken for _, taken in chain[1:]] + given
            calls = [(call, taken, result) for (call, taken), result in zip(chain, results, strict=True)]
            found.append(([each for each in calls if each[0].kind == "module"], scale))
            stream, chain, scale = step, [], 1.0
        else:
            raise Declined(_NO_HALVES)
    if out is not stream or chain or not found:
        raise Declined(_NO_HALVES)
    return tuple(_half(flow, calls, scale, x) for calls, scale in found)


def _half(flow: Dataflow, chain: list[tuple[Symbol, Symbol, Symbol]], scale: float, x: Symbol) -> SublayerForm:
    """`chain` has each call, what it takes from the one before, and what the next takes from it."""
    calls = []
    for call, taken, result in chain:
        if taken is not x and any(each is x for each in (*call.args, *call.kwargs.values())):
            raise Declined(_NO_HALVES)
        part = None if result is call else result.target
        calls.append(ChildCall(call.target, template(call.args, taken), template(call.kwargs, taken), part))
    sizes = [(len(call.args) + len(call.kwargs), len(list(call.module.modules()))) for call in calls]
    body = sizes.index(max(sizes))
    attention: AttentionForm | str | None = None
    if calls_attention(calls[body].module):
        try:
            attention = describe_attention(flow, *chain[body][:2], calls[body].part)
        except Declined as reason:
            attention = str(reason)
    return SublayerForm(tuple(calls), body, scale, attention)


def _whole(value: Any) -> Any:
    """The call whose result `value` is, or is an item of."""
    is_item = isinstance(value, Symbol) and value.kind == "part" and type(value.target) is int
    return value.args[0] if is_item and value.args[0].kind == "module" else value


def _tensors(steps: list[Symbol]) -> list[Symbol]:
    given = (each for step in steps for each in (*step.args, *step.kwargs.values()))
    return [each for each in given if isinstance(each, Symbol) and isinstance(each.target, Attribute)]
