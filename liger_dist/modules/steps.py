"""Run the halves of a layer in turn: as blocks, of which those in a row share a node, or by their own modules."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from liger_dist._internals.autograd import needs_order
from liger_dist.blocks.attention import Heads, before_attention
from liger_dist.blocks.halves import Half, run_halves
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.modules.documents import run_parts, update_cache
from liger_dist.modules.halves import Blocks
from liger_dist.ops._order import set_gradient_order
from liger_dist.probe.attention import AttentionForm
from liger_dist.probe.dataflow import fill
from liger_dist.probe.layer import SublayerForm
from liger_dist.report import Declined
from liger_dist.tokens.layout import TokenLayout


class Step(NamedTuple):
    """How one half runs in one call."""

    form: SublayerForm
    blocks: Blocks | Declined
    tables: Any  # RoPE's, for the blocks
    attend: Any  # for the blocks, or within documents
    light: bool  # whether it has blocks that call no module, and its attention is `Attend.light`


def spread(args: tuple[Any, ...] | None, kwargs: dict[str, Any], x: Tensor) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """All values of a call, and the keywords of the last of them."""
    return (x, *(args or ()), *kwargs.values()), ("hidden_states",) * (args is None) + tuple(kwargs)


def run_steps(
    _: nn.Module,
    steps: Sequence[Step],
    args: Any,
    kwargs: dict[str, Any],
    mask: Any,
    policy: CheckpointPolicy,
    x: Tensor,
) -> Tensor:
    """The first argument is the layer, which a recompute must keep alive."""
    values, attended = spread(args, kwargs, x)[0], None
    waiting: list[Half] = []
    for form, blocks, tables, attend, _light in steps:
        if waiting and (isinstance(blocks, Declined) or blocks.heads is not None):
            x, waiting, attended = _run_waiting(policy, waiting, x, attended), [], None
        if isinstance(blocks, Declined):
            body = attend and partial(run_parts, policy, form.attention, values, mask, attend)
            x = _run_own_modules(form, x, values, body)
            continue
        if blocks.heads is not None:
            with policy.no_attention():
                x, q, k, v = before_attention(policy, blocks.heads, x, *tables)
            k, v = update_cache(form.attention, values, mask, k, v)  # type: ignore[arg-type]
            attended = attend.function(policy, q, k, v)
            if needs_order():
                set_gradient_order(_order_before(form, blocks.heads), q)
            del q, k, v
        waiting.append(blocks.half)
    return _run_waiting(policy, waiting, x, attended) if waiting else x


def run_with_padded_attention(
    layer: nn.Module,
    steps: Sequence[Step],
    args: Any,
    kwargs: dict[str, Any],
    batch: TokenLayout,
    policy: CheckpointPolicy,
    x: Tensor,
) -> Tensor:
    """`x` has no padding, and the other arguments are stock's."""
    for step in steps:
        run = partial(run_steps, layer, [step], args, kwargs, None, policy)
        x = run(x) if step.form.attention is None else batch.unpadded(run(batch.refilled(x)))
    return x


def _run_own_modules(form: SublayerForm, x: Tensor, values: tuple[Any, ...], body: Any) -> Tensor:
    """`body`, if there is one, takes the place of the module of that name."""
    made = x
    for index, (module, args, kwargs, part) in enumerate(form.calls):
        if body is not None and index == form.body:
            made = body(made)
            continue
        given = (*values, made)
        made = module(*fill(args, given), **fill(kwargs, given))
        made = made if part is None else made[part]
    return x + (made if form.scale == 1 else made * form.scale)


def _run_waiting(policy: CheckpointPolicy, waiting: list[Half], x: Tensor, attended: Tensor | None) -> Tensor:
    with policy.no_attention():
        out = run_halves(policy, waiting, x, attended)
    if needs_order():
        parts = (((it.post or ())[:2], it.body.gradient_order(), (it.pre or ())[:2]) for it in reversed(waiting))
        set_gradient_order((tensor for groups in parts for group in groups for tensor in group), out)
    return out


def _order_before(form: SublayerForm, heads: Heads) -> Iterator[Tensor | None]:
    """The parameters, from the module that stock calls last to the one that it calls first."""
    attention: AttentionForm = form.attention  # type: ignore[assignment]
    for module in reversed(attention.order):
        if module in attention.norms:
            yield from heads.norms[attention.norms.index(module)][:2]
        else:
            yield from heads.projection.order_of(attention.in_proj.index(module))
    yield from (heads.pre or ())[:2]
