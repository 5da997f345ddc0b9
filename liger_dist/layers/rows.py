"""Which parts of a layer need stock's padded rows and dense mask, and which can do with documents and real tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from liger_dist._home import home, is_library
from liger_dist._internals.autograd import needs_order
from liger_dist._internals.modules import descendants
from liger_dist._internals.parallel import is_tensor_parallel
from liger_dist.engines.live import Weights
from liger_dist.engines.zero3 import children_muted
from liger_dist.layers.attention.block import check_described_call
from liger_dist.layers.attention.form import AttentionForm
from liger_dist.layers.attention.patch import check_takes_documents
from liger_dist.layers.call import CallForm, PerToken, as_arguments, fill
from liger_dist.layers.description import ChildCall, SublayerForm
from liger_dist.layers.plan import blocks_in_any, sublayers_of
from liger_dist.layers.trial import check_own_call, masks_of
from liger_dist.patches.fused import check_own_code
from liger_dist.patches.patch import Fusion, Patch
from liger_dist.probe.code import features
from liger_dist.probe.dataflow import Argument
from liger_dist.probe.tokenwise import check_tokenwise, check_weights
from liger_dist.report import Declined, starred
from liger_dist.state.guard import outcome_of


class NeedsRows(NamedTuple):
    reason: Declined
    takes_mask: bool  # that of attention
    may_read_padding: bool


def rows_needed(patch: Patch, form: CallForm, weights: Callable[[], Weights]) -> tuple[NeedsRows | None, ...]:
    """For each sublayer, or for the layer as one if it has none. Raises `Declined` if all of it needs the padding.

    It reads no weight, since an engine may have them only inside the layer's call: `weights()` gives their shapes.
    """
    layer, place = patch.module, f"in {starred(patch.name)}"

    def need(calls: Sequence[ChildCall], check: Callable[[], None]) -> NeedsRows | None:
        reason = outcome_of(check)
        if reason and form.drops_padding and (refusal := outcome_of(_check_projections, calls, weights)):
            raise refusal.within(place)
        if not reason:
            return None
        takes_mask, in_rows = any(form.mask in masks_of(it, form) for it in calls), partial(outcome_of, check_own_call)
        # Eager attention gives a position that sees nothing the mean of all values.
        averages = takes_mask and form.mask is not None and form.mask.backend != "sdpa" and form.mask.has_blind_tokens
        reads = (
            averages or not form.drops_padding or any(in_rows(it, form, patch.fusion, weights, True) for it in calls)
        )
        return NeedsRows(reason.within(place), takes_mask, reads)

    with children_muted(layer):
        if form.drops_padding and (reason := outcome_of(_check_unobserved, patch)):
            raise reason.within(place)
        described = outcome_of(sublayers_of, patch, form.keywords, form.kinds)
        if not isinstance(described, Declined):
            return tuple(need(it.calls, partial(_check_sublayer, it, form, patch.fusion, weights)) for it in described)
        given = Argument(-1), *map(Argument, range(1, len(form.kinds)))
        whole = ChildCall(layer, *as_arguments(given, form.keywords), None)
        return (need([whole], partial(check_own_call, whole, form, patch.fusion, weights)),)


def _check_unobserved(patch: Patch) -> None:
    inside = descendants(patch.module)
    if needs_order() and any(map(is_tensor_parallel, inside)):  # one rank may have a hook, say
        raise Declined("its weights are split among ranks, which would all have to drop it", "pack the rows")
    check_own_code(inside, patch.fusion)
    check_weights(inside)


def _check_projections(calls: Sequence[ChildCall], weights: Callable[[], Weights]) -> None:
    """One of a user's own may have a scale for its whole input, which would then see what stands at the padding."""
    for module in (module for child in calls for module in descendants(child.module)):
        if (sizes := features(module)) and not is_library(home(type(module).forward)):
            check_tokenwise(module, sizes[0], weights)


def _check_sublayer(sublayer: SublayerForm, form: CallForm, fusion: Fusion, weights: Callable[[], Weights]) -> None:
    """What the blocks can run treats each token alone. Anything else is probed."""
    must_probe = form.drops_padding and isinstance(blocks_in_any(sublayer, fusion.config), Declined)
    for index, child in enumerate(sublayer.calls):
        if index == sublayer.body and isinstance(attention := sublayer.attention, AttentionForm):
            if form.mask is None:
                raise Declined("its attention gets no mask of transformers' own making")
            check_takes_documents(attention.module, fusion)
            check_described_call(attention, form)
            tables = () if attention.rope is None else fill(attention.rope.args, form.kinds)
            if must_probe or (form.drops_padding and not all(type(table) is PerToken for table in tables)):
                check_own_call(child, form, fusion, weights)
        elif must_probe or masks_of(child, form):
            check_own_call(child, form, fusion, weights)
