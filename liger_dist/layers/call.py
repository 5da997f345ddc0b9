"""One call of a layer, and its form, which is all of it that a plan may depend on."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._internals.autograd import needs_order
from liger_dist._types import Args, Kwargs
from liger_dist.layers.weights import WeightList
from liger_dist.memory.policy import CheckpointPolicy
from liger_dist.ops._dispatch import autocast_dtype
from liger_dist.probe.dataflow import Argument, Attribute
from liger_dist.state.guard import Guard
from liger_dist.tokens.masks import RECURRENT, Mask

ArgumentKind = (
    Hashable  # of an argument: a `PerToken`, a `MaskKind`, None, a plain constant, a tuple of kinds, or else a type
)
Values = tuple[Any, ...]  # a call's arguments, the positional ones first. None stands for the hidden states.
Template: TypeAlias = Any  # an `Argument`, an `Attribute`, a constant, or a container of templates


class PerToken(NamedTuple):
    """A tensor with an entry for each position, such as a table of RoPE's."""

    shape: tuple[int, ...]  # of an entry
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    rows_share_it: bool


class MaskKind(NamedTuple):
    backend: str
    has_choice: bool
    has_blind_tokens: bool
    after_padding: bool = False  # of a recurrent mask: whether any row has padding before its tokens

    @classmethod
    def of(cls, mask: Mask) -> "MaskKind":
        layout = mask.layout
        after_padding = mask.backend == RECURRENT and layout.has_padding and not layout.is_padded_on_the_right
        return cls(mask.backend, mask.has_choice, mask.silent is not None, after_padding)


class CallForm(NamedTuple):
    keywords: tuple[str, ...]  # of the last values
    kinds: tuple[ArgumentKind, ...]
    dtype: torch.dtype  # this and the next two are of the hidden states
    device: torch.device
    width: int | None  # None unless they are (batch, length, width), and not empty
    autocast: torch.dtype | None
    drops_padding: bool = False
    # What no guard of a layer sees: the SDPA that is in place, whether it may use FlashAttention, and other ranks.
    surroundings: Hashable = ()
    shares_prefixes: bool = False  # only to ask whether a layer allows that. Its plan is the same.

    @property
    def mask(self) -> MaskKind | None:
        """That of attention."""
        return next((kind for kind in self.kinds if type(kind) is MaskKind and kind.backend != RECURRENT), None)

    @property
    def has_recurrent_mask(self) -> bool:
        return any(type(kind) is MaskKind and kind.backend == RECURRENT for kind in self.kinds)


def kinds_of(values: Sequence[object], shape: Sequence[int], keywords: int = 0) -> tuple[ArgumentKind, ...]:
    """`shape` is (rows, length). The last few values are `keywords`, where an integer may count tokens."""
    kinds: list[ArgumentKind] = []
    for value in values:
        if type(value) is Tensor and (size := value.shape)[:2] in (shape, (1, *shape[1:])):
            kinds.append(PerToken(size[2:], value.dtype, value.device, value.requires_grad, size[0] == 1))
        elif type(value) is Mask:
            kinds.append(MaskKind.of(value))
        elif type(value) is tuple:
            kinds.append(kinds_of(value, shape, len(value)))
        elif type(value) is int and len(kinds) < len(values) - keywords:
            kinds.append(value)
        else:
            kinds.append(value if value is None or type(value) in (bool, str) else type(value))
    return tuple(kinds)


class LayerCall:
    """It holds all that a recompute needs but the hidden states, or offloading those would free nothing."""

    mask: Mask | None = None
    guard: Guard  # of the layer
    kinds: tuple[ArgumentKind, ...]  # of its form
    weights: WeightList
    modules: list[nn.Module | None]  # a plan holds them weakly
    with_rows: "LayerCall"  # the same call with stock's arguments, if a step has its padding put back

    def __init__(self, forward: Callable[..., Any], values: Values, keywords: tuple[str, ...]) -> None:
        self.forward, self.values, self.keywords = forward, values, keywords
        for value in values:
            if type(value) is Mask:
                self.mask = value

    def form(self, x: Tensor) -> CallForm:
        layout = self.mask and self.mask.layout
        kinds = kinds_of(self.values, layout.shape if layout else x.shape[:2], len(self.keywords))
        width, drops = x.shape[2] if x.ndim == 3 and x.numel() else None, bool(layout and layout.index is not None)
        surroundings = F.scaled_dot_product_attention, torch.backends.cuda.flash_sdp_enabled(), needs_order()
        return CallForm(self.keywords, kinds, x.dtype, x.device, width, autocast_dtype(x), drops, surroundings)

    def with_dense_mask(self, device: torch.device) -> "LayerCall":
        """With the arguments that stock would have passed."""
        return self.changed(lambda value: value.dense_on(device) if type(value) is Mask else value)

    def changed(self, change: Callable[[Any], object]) -> "LayerCall":
        return LayerCall(self.forward, (*map(change, self.values),), self.keywords)

    def run_own_code(self, x: Tensor) -> Any:
        args, kwargs = as_arguments((x, *self.values[1:]), self.keywords)
        return self.forward(*args, **kwargs)


def as_arguments(values: Values, keywords: Sequence[str]) -> tuple[Args, Kwargs]:
    """The last of the values are passed by the `keywords`."""
    positional = len(values) - len(keywords)
    return values[:positional], dict(zip(keywords, values[positional:], strict=True))


def fill(template: Template, values: Values) -> Any:
    """A tuple, a list or a dict of templates, with one call's values."""
    items = [*template.values()] if type(template) is dict else [*template]
    for index, item in enumerate(items):
        if (kind := type(item)) is Argument:
            items[index] = values[item.position] if item.item is None else values[item.position][item.item]
        elif kind is Attribute:
            items[index] = getattr(item.owner(), item.name)
        elif kind in (tuple, list, dict) and item:
            items[index] = fill(item, values)
    return dict(zip(template, items, strict=True)) if type(template) is dict else type(template)(items)


class Step:
    """A stretch of a layer, from hidden states to hidden states."""

    # Whether it calls no module, and its attention keeps no more than its inputs and results.
    needs_no_checkpoint = False

    def run(self, call: LayerCall, policy: CheckpointPolicy, x: Tensor) -> Tensor:
        raise NotImplementedError

    def followed_by(self, step: "Step") -> "Step | None":
        """One step in place of both, if they can share an autograd node."""
        return None

    def for_warm_up(self) -> "Step | None":
        """A step that launches the same kernels of ours and has no other effect, if there is one."""
        return None
