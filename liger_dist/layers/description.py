"""Describe a layer, for one form of call, as residual sublayers: each `x + scale * post(body(pre(x)))`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from liger_dist.config import plain
from liger_dist.layers.attention.form import AttentionForm, calls_attention, describe_attention
from liger_dist.layers.call import ArgumentKind, PerToken, Template, as_arguments
from liger_dist.probe.dataflow import Argument, Attribute, Dataflow, Symbol, template
from liger_dist.report import Declined
from liger_dist.state.guard import outcome_of

_NO_CHAIN = "its forward is no chain of `x + body(norm(x))`"


class ChildCall(NamedTuple):
    """Of a child, with templates for its arguments."""

    module: nn.Module
    args: Template
    kwargs: Template
    part: int | None  # of its result, if that is a tuple


class SublayerForm(NamedTuple):
    calls: tuple[ChildCall, ...]  # each takes the result of the one before
    body: int  # which of them is the body. Those round it are norms and dropouts.
    scale: float
    attention: AttentionForm | Declined | None  # the reason if the body attends, and has no form


def describe(layer: nn.Module, keywords: tuple[str, ...], kinds: Sequence[ArgumentKind]) -> tuple[SublayerForm, ...]:
    """Raises `Declined` if it is no such chain. The last of the call's arguments are passed by `keywords`."""
    flow = Dataflow()
    try:
        x, *others = (_symbol(flow, kind, position) for position, kind in enumerate((Tensor, *kinds[1:])))
        out = flow.run(layer, *as_arguments((x, *others), keywords), {})
        return _sublayers(flow, out, x)
    finally:
        flow.close()


def _symbol(flow: Dataflow, kind: ArgumentKind, position: int) -> Any:
    if type(kind) is tuple and all(item is Tensor or type(item) is PerToken for item in kind):
        return tuple(Symbol(flow, "input", Argument(position, item)) for item in range(len(kind)))
    return kind if kind is None or type(kind) in (bool, int, str) else Symbol(flow, "input", Argument(position))


def _sublayers(flow: Dataflow, out: Any, x: Symbol) -> tuple[SublayerForm, ...]:
    """The calls must be those of the sublayers, in their order, and no others."""
    steps, stream, chain, scale, found = flow.calls, x, list[tuple[Symbol, Symbol]](), 1.0, []
    if flow.measured or _tensors(steps):
        raise Declined(_NO_CHAIN)
    for step in steps:
        last = chain[-1][0] if chain else stream
        given = [each for each in (*step.args, *step.kwargs.values()) if _whole(each) is last]
        if len(given) != 1 or (not chain and given[0] is not stream):
            raise Declined(_NO_CHAIN)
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
            raise Declined(_NO_CHAIN)
    if out is not stream or chain or not found:
        raise Declined(_NO_CHAIN)
    return tuple(_sublayer(flow, calls, scale, x) for calls, scale in found)


def _sublayer(flow: Dataflow, chain: list[tuple[Symbol, Symbol, Symbol]], scale: float, x: Symbol) -> SublayerForm:
    """`chain` has each call, what it takes from the one before, and what the next takes from it."""
    calls = []
    for call, taken, result in chain:
        if taken is not x and any(each is x for each in (*call.args, *call.kwargs.values())):
            raise Declined(_NO_CHAIN)
        part = None if result is call else result.target
        calls.append(ChildCall(call.target, template(call.args, taken), template(call.kwargs, taken), part))
    sizes = [(len(call.args) + len(call.kwargs), len(list(call.module.modules()))) for call in calls]
    body = sizes.index(max(sizes))
    attends = calls_attention(calls[body].module)
    attention = outcome_of(describe_attention, flow, *chain[body][:2], calls[body].part) if attends else None
    return SublayerForm(tuple(calls), body, scale, attention)


def _whole(value: Any) -> Any:
    """The call whose result `value` is, or is an item of."""
    is_item = isinstance(value, Symbol) and value.kind == "part" and type(value.target) is int
    return value.args[0] if is_item and value.args[0].kind == "module" else value


def _tensors(steps: list[Symbol]) -> list[Symbol]:
    given = (each for step in steps for each in (*step.args, *step.kwargs.values()))
    return [each for each in given if isinstance(each, Symbol) and isinstance(each.target, Attribute)]
