"""Which of PEFT's and bitsandbytes' classes a module is, with the forward that its library wrote."""

from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any

from torch import Tensor, nn

from liger_dist._home import home
from liger_dist._imports import when_imported

LORA = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")
LORA_ON_PARAMETER = "peft.tuners.lora.layer.ParamWrapper"
SAVED = "peft.utils.other.ModulesToSaveWrapper"
TOKENS = "peft.utils.other.TrainableTokensWrapper"
DORA = "DoraLinearVariant"
FOUR_BIT = "bitsandbytes.nn.modules.Linear4bit"


def kind_name(module: nn.Module) -> str:
    """Return the full name of the module's class. If somebody has replaced its forward, the name matches none above."""
    kind: Any = type(module)
    return _name(kind, kind.forward)


@lru_cache(maxsize=256)
def _name(kind: type, forward: object) -> str:
    name = f"{kind.__module__}.{kind.__name__}"
    own = home(forward).partition(".")[0] == name.partition(".")[0]
    return name if own or not name.startswith(("peft.", "bitsandbytes.")) else f"{name} with another forward"


def special_kind(weight: Tensor) -> str | None:
    """Return the name of the weight's class, or its shard's, if that has a matrix product of its own."""
    kind = type(getattr(weight, "_local_tensor", weight))
    plain = kind in (Tensor, nn.Parameter) or kind.__module__.startswith(("bitsandbytes.", "liger_dist.", "torch."))
    return None if plain else kind.__name__


def acts_on_columns(wrapper: nn.Module) -> bool:
    """For LoRA on a stack of matrices: whether A has the size of their last dimension, and not of the one before."""
    return bool(getattr(wrapper, "_did_swap_in_out_features", False))


@cache
def before_merging(check: Callable[[nn.Module], object]) -> None:
    """From now on, `check` may refuse a model before PEFT merges the first of its adapters and removes it."""

    def hook(tuners: Any) -> None:
        if allowed := getattr(tuners.BaseTuner, "_check_merge_allowed", None):
            tuners.BaseTuner._check_merge_allowed = wraps(allowed)(lambda tuner: check(tuner) or allowed(tuner))

    when_imported("peft.tuners.tuners_utils", hook)
