"""Consecutive layers that one graph replays, so that its copies, its launches and its autograd node are paid once.

All of them but the last are put off: such a layer returns its input, which the trunk is known only to pass on.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from copy import copy
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from liger_dist.graphs.arguments import Results, StaticOf, Template, flattened, run_flat
from liger_dist.graphs.capture import Job
from liger_dist.graphs.stack import Shelf
from liger_dist.graphs.weights import HeldTensors
from liger_dist.layers.call import LayerCall, Values
from liger_dist.layers.plan import Plan
from liger_dist.layers.trial import Untouchable, is_shared
from liger_dist.memory.checkpoint import Recompute
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.patches.patch import Patch
from liger_dist.tokens.cache import is_cache
from liger_dist.tokens.masks import Mask

# The pool holds a span's activations and gradients, the card waits for its last layer, and DDP for its first.
MOST_LAYERS, MOST_TOKENS, MOST_TRAINED_BYTES = 8, 4096, 2**25  # the last two of all its layers together
RunPlan = Callable[[Plan, LayerCall, CheckpointPolicy, Tensor], Any]  # eagerly


def most_layers(tokens: int, trained_bytes: int) -> int:
    """In one span, if each has so many of both."""
    return max(min(MOST_LAYERS, MOST_TOKENS // max(tokens, 1), MOST_TRAINED_BYTES // max(trained_bytes, 1)), 1)


class Member(NamedTuple):
    """One layer's call. `own` are the tensors that the layer holds."""

    layer: Patch
    eagerly: RunPlan
    plan: Plan
    call: LayerCall
    policy: CheckpointPolicy
    shelf: Shelf
    held: HeldTensors
    own: list[Tensor]

    @property
    def setting(self) -> tuple[tuple[str, int], bool]:
        """Its level with the tokens of a tile, and whether it recomputes."""
        recomputes = isinstance(self.policy, Recompute)
        return ("lean" if recomputes else self.policy.level, self.policy.tile_tokens), recomputes


class Span:
    def __init__(self, x: Tensor, first: Member) -> None:
        self.x, self.members, self.first, self.setting = x, [first], first, first.setting

    def has_room(self) -> bool:
        """For one more layer like its last."""
        return len(self.members) < most_layers(self.x.shape[:-1].numel(), self.members[-1].held.trained_bytes)

    def job(self, static_of: StaticOf) -> tuple[Job, Values, Hashable, Template]:
        """Also the layers' arguments, each once; where each layer finds its own among those; and their templates."""
        distinct: dict[int, tuple[int, object]] = {}
        known: dict[int, tuple[int, ...]] = {}  # layers with the same arguments share one tuple of them
        for member in self.members:
            if id(member.call.values) not in known:
                places = (distinct.setdefault(id(it), (len(distinct), it))[0] for it in _without_unread(member.call))
                known[id(member.call.values)] = (*places,)
        values, tensors = (*(it for _, it in distinct.values()),), [self.x]
        templates = flattened(values, tensors, static_of)
        pattern = tuple(known[id(it.call.values)] for it in self.members)
        held = [*chain.from_iterable(it.own for it in self.members)]
        own = [*dict(zip(map(id, held), held, strict=True)).values()]
        # Other arguments may come to hold the layers' results, and so the node that holds this function.
        masks = (*(it if type(it) is Mask else None for it in values),)
        function = partial(_run, [*map(_bare, self.members, pattern)], masks, templates, own)
        copied = len(tensors) + self.first.held.move * len(own)
        return Job(function, (*tensors, *own), copied, len(tensors), *self.setting), values, pattern, templates


def _without_unread(call: LayerCall) -> Values:
    """Where tokens are joined, a probe has shown that the layer only passes on what has no entry for each of them."""
    if call.mask is None:
        return call.values
    return tuple(
        Untouchable if isinstance(kind, type) and not is_shared(kind) and not is_cache(kind) else value
        for value, kind in zip(call.values, call.kinds, strict=True)
    )


class _Bare(NamedTuple):
    """A member without its arguments, which are at these `places` among the span's."""

    eagerly: Callable[[LayerCall, CheckpointPolicy, Tensor], Any]
    call: LayerCall
    held: HeldTensors
    places: tuple[int, ...]


def _bare(member: Member, places: tuple[int, ...]) -> _Bare:
    call = LayerCall(member.call.forward, (), member.call.keywords)
    call.mask, call.weights, call.modules = member.call.mask, member.call.weights, member.call.modules
    return _Bare(partial(member.eagerly, member.plan), call, member.held, places)


def _run(
    layers: Sequence[_Bare],
    masks: Values,
    templates: Template,
    own: Sequence[Tensor],
    tensors: Sequence[Tensor],
    policy: CheckpointPolicy,
    is_static: bool = True,
) -> tuple[Results, list[Tensor]]:
    """The layers on these inputs, and with the last of the `tensors` in place of their `own`.

    A second derivative cannot do with static masks.
    """

    def run(values: Values) -> Any:
        if not is_static:
            values = tuple(mask or it for mask, it in zip(masks, values, strict=True))
        x = tensors[0]
        for layer in layers:
            call = copy(layer.call)
            call.values = (*map(values.__getitem__, layer.places),)
            call.weights = [stand_ins.get(id(it), it) for it in call.weights]
            x = layer.eagerly(call, policy, x)
        return x

    count = len(tensors) - len(own)
    stand_ins = dict(zip(map(id, own), tensors[count:], strict=True))
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.held.replaced(stand_ins))
        return run_flat(run, templates, tensors[1:count])
