"""Liger's `monkey_patch`: its function for each model type, with that type's order of flags."""

from collections.abc import Callable
from functools import cache
from inspect import Parameter, Signature, signature
from typing import Any

from torch import nn

from liger_dist._types import Kwargs
from liger_dist.compat._flags import FLAGS
from liger_dist.compat._models import fuse, fuse_when_built

PREFIX = "apply_liger_kernel_to_"
_LOSSES = "cross_entropy fused_linear_cross_entropy"
_USUAL = f"rope {_LOSSES} rms_norm swiglu model"
_TYPES = {
    _USUAL: (
        "deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 glm4 glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense "
        "hunyuan_v1_moe llama ministral mistral mixtral olmo2 olmo3 phi3 qwen2 qwen2_5_vl qwen3 qwen3_5 qwen3_5_moe "
        "qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe smollm3"
    ),
    f"rope {_LOSSES} rms_norm swiglu model layer_norm": "llama4",
    f"rope {_LOSSES} rms_norm geglu model": "gemma gemma2 gemma3_text gemma4_text",
    f"rope {_LOSSES} rms_norm layer_norm swiglu model": "qwen2_vl",
    f"rope {_LOSSES} layer_norm rms_norm swiglu model": "mllama muse_glimmer",
    f"rope {_LOSSES} layer_norm rms_norm geglu model": "gemma3 gemma4 paligemma",
    f"{_LOSSES} model": "llava",
    f"{_LOSSES} rms_norm layer_norm model": "internvl smolvlm",
    f"relu_squared {_LOSSES} model": "nemotron",
    "rope rms_norm swiglu model": "pixtral",
}
ORDERS = {PREFIX + kind: tuple(order.split()) for order, kinds in _TYPES.items() for kind in kinds.split()}


def _model_types() -> list[str]:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return list(CONFIG_MAPPING_NAMES)


@cache
def patch_function(name: str) -> Callable[..., None] | None:
    """`apply_liger_kernel_to_<type>`, for any model type that Liger or transformers has."""
    kind, order = name.removeprefix(PREFIX), ORDERS.get(name, _USUAL.split())
    if kind == name or not (name in ORDERS or any(known.replace("-", "_") == kind for known in _model_types())):
        return None

    def patch(*args: Any, **flags: Any) -> None:
        """Fuse `model` or, without one, every model of this type that is built from now on."""
        positional = dict(zip(order, args, strict=False))
        if len(args) > len(order) or positional.keys() & flags.keys():
            raise TypeError(f"{name} takes {', '.join(order)}, each once; pass them by name")
        flags |= positional
        if (model := flags.pop("model", None)) is not None:
            fuse(model, flags)
        else:
            fuse_when_built(kind, flags)

    patch.__name__ = patch.__qualname__ = name
    # Axolotl passes the flags that the signature names.
    defaults = {"cross_entropy": False, "model": None}
    named = [Parameter(it, Parameter.POSITIONAL_OR_KEYWORD, default=defaults.get(it, True)) for it in order]
    patch.__signature__ = Signature([*named, Parameter("kwargs", Parameter.VAR_KEYWORD)])  # type: ignore[attr-defined]
    return patch


@cache
def patch_functions() -> dict[str, Any]:
    """`MODEL_TYPE_TO_APPLY_LIGER_FN`."""
    return {kind: patch_function(PREFIX + kind.replace("-", "_")) for kind in _model_types()}


def _apply_liger_kernel(model_type: str, **kwargs: Any) -> None:
    """As in Liger, an unknown type and keywords that are no flags are ignored."""
    if (patch := patch_functions().get(model_type)) is not None:
        patch(**_taken_by(patch, kwargs))


def _apply_liger_kernel_to_instance(model: nn.Module, **kwargs: Any) -> None:
    """A model of a type that is not known is fused all the same."""
    if (patch := patch_functions().get(getattr(getattr(model, "config", None), "model_type", ""))) is not None:
        patch(model=model, **_taken_by(patch, kwargs))
    else:
        fuse(model, {name: value for name, value in kwargs.items() if name in FLAGS})


def _taken_by(patch: Callable[..., None], kwargs: Kwargs) -> dict[str, Any]:
    """Return the keywords that `patch` takes. It may be a function that a user has put into the table."""
    named = signature(patch).parameters
    others = FLAGS if any(it.kind is it.VAR_KEYWORD for it in named.values()) else ()
    return {name: value for name, value in kwargs.items() if name in named or name in others}
