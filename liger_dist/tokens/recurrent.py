"""Defer the mask that a model makes for its recurrent layers, which does not come from transformers' mask interface."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from liger_dist._home import home
from liger_dist._internals.transformers import PACKED_ROWS, mixers_heed_masks
from liger_dist._types import Kwargs
from liger_dist.patches.rebind import Rebinding
from liger_dist.report import Declined
from liger_dist.state.guard import outcome_of
from liger_dist.tokens.cache import is_cache
from liger_dist.tokens.masks import RECURRENT, Mask, thread

_MAKER = "create_recurrent_attention_mask"


class _Deferring(Rebinding):
    def __init__(self, stock: FunctionType) -> None:
        super().__init__(stock)
        self.forward: Callable[..., Any] | None = None
        if not (PACKED_ROWS and mixers_heed_masks()):
            return
        if _MAKER in self.names and home(make := self.scope[_MAKER]) == "transformers.masking_utils":
            copy = outcome_of(self.copy, {_MAKER: partial(_make_or_defer, make)})
            self.forward = None if isinstance(copy, Declined) else copy
        elif self._only_has_recurrent_layers():
            self.forward = partial(_with_deferred_argument, forward=stock)

    def _only_has_recurrent_layers(self) -> bool:
        """Such a trunk makes no mask at all, and hands its layers the one that it is given."""
        takes_mask = "attention_mask" in inspect.signature(self.chain[-1]).parameters
        is_recurrent = "causal_conv1d_fn" in self.scope and "ALL_ATTENTION_FUNCTIONS" not in self.scope
        return takes_mask and is_recurrent and _is_of_a_trunk(self.chain[-1])


def _is_of_a_trunk(forward: Callable[..., Any]) -> bool:
    """Whether it is the forward of one of transformers' models that has no head."""
    return "labels" not in inspect.signature(forward).parameters and home(forward).startswith("transformers.")


def deferring_forward(model: nn.Module) -> Callable[..., Any] | None:
    """A copy of its class's forward that defers such a mask. None if it makes none."""
    return _Deferring.of(forward).forward if isinstance(forward := type(model).forward, FunctionType) else None


def takes_no_mask(layer: nn.Module) -> bool:
    return not any("mask" in name for name in inspect.signature(type(layer).forward).parameters)


def recurs_without_mask(model: nn.Module, layers: Sequence[nn.Module]) -> bool:
    """Whether it is the trunk of a causal LM whose layers carry a state along a row, and get no mask for that.

    Such a layer has a convolution along the tokens, or else its model has neither masks nor positions.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    forward = inspect.unwrap(type(model).forward)
    names = inspect.signature(forward).parameters
    if not layers or "input_ids" not in names or not _is_of_a_trunk(forward) or deferring_forward(model):
        return False
    convolves = mixers_heed_masks() and any(isinstance(it, nn.Conv1d) for layer in layers for it in layer.modules())
    recurs = convolves or ("position_ids" not in names and all(map(takes_no_mask, layers)))
    has_towers = bool(getattr(model.config, "sub_configs", None))  # whose convolutions are along other things
    return recurs and not has_towers and type(model.config) in MODEL_FOR_CAUSAL_LM_MAPPING


def _with_deferred_argument(self: nn.Module, /, *args: Any, forward: Callable[..., Any], **kwargs: Any) -> Any:
    tokens = next(
        (it for it in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if it is not None), None
    )
    if len(args) < 2 and isinstance(tokens, Tensor) and tokens.ndim > 1:
        given = kwargs | {"inputs_embeds": tokens}
        kwargs["attention_mask"] = _make_or_defer(lambda **given: given.get("attention_mask"), **given)
    return forward(self, *args, **kwargs)


def _make_or_defer(make: Callable[..., Any], *args: Any, **arguments: Any) -> Any:
    if args or thread.maker is None or not isinstance(arguments.get("attention_mask"), Tensor | None):
        return make(*args, **arguments)
    positions = arguments.get("position_ids", getattr(thread.maker, "positions_without_attention", None))
    return thread.maker.defer(_recurrent_mask(make, arguments, positions))


def _recurrent_mask(make: Callable[..., Any], given: Kwargs, positions: Tensor | None) -> Mask:
    """In stock it only hides the padding. Here it also has the documents, wherever attention's mask would have them."""
    from transformers import masking_utils as masks

    embeddings, padding = given["inputs_embeds"], given.get("attention_mask")
    (rows, length), function = embeddings.shape[:2], masks.causal_mask_function
    if positions is not None and padding is None and not any(is_cache(type(it)) for it in given.values()):
        documents = masks.find_packed_sequence_indices(positions.expand(rows, -1))
        if documents is not None:
            function = masks.and_masks(function, masks.packed_sequence_mask_function(documents))
    sizes = {"batch_size": rows, "q_length": length, "kv_length": length, "device": embeddings.device}
    mask = Mask(lambda **_: make(**given), sizes | {"mask_function": function, "attention_mask": padding})
    mask.backend = RECURRENT
    return mask
