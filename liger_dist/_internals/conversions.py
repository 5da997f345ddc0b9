"""How transformers renames and converts a model's tensors between its files and its modules."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def adopt_names(model: "PreTrainedModel", stored: Iterable[str]) -> dict[str, str]:
    """Return, for each stored tensor, the name in `model` that `from_pretrained` would load it into.

    From now on `as_stored` undoes just the conversions that these names need, as it does for a model that was loaded.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    conversions, own = get_model_conversion_mapping(model), model.state_dict()
    kinds = [[it for it in conversions if isinstance(it, kind)] for kind in (WeightRenaming, WeightConverter)]
    names = {}
    for key in sorted(stored, key=dot_natural_key):
        name = rename_source_key(key, *kinds, model.base_model_prefix, own)[0]
        names[key] = key if key in own and name not in own else name
    # transformers 5.5 does not record which were used, and undoes them all.
    model._weight_conversions = [it for it in conversions if not hasattr(it, "was_used") or it.was_used()]
    return names


def is_loaded(weight: Tensor) -> bool:
    """Whether `from_pretrained` has read it from the files. It makes others empty, and draws their values later."""
    return getattr(weight, "_is_hf_initialized", False) and not weight.is_meta


def as_stored(model: "PreTrainedModel", tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Entries of the model's state dict in the form of its files: stacked experts one by one, for example."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)
