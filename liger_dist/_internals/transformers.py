"""Where transformers keeps a model's loss, its checkpointing, its choice of implementations, and its hub kernels."""

import sys
from collections.abc import Collection, Iterator
from typing import Any

from packaging.version import Version
from torch import nn

from liger_dist._home import home
from liger_dist._internals import Private
from liger_dist._types import ModelConfig

_MODEL = "transformers.modeling_utils:PreTrainedModel."
LOSS_FUNCTION = Private(
    f"{_MODEL}loss_function.fget", "labels are counted later, which costs time", uses="_loss_function"
)
CHECKPOINT = Private(
    f"{_MODEL}_set_gradient_checkpointing",
    "no level takes the place of transformers' gradient checkpointing",
    uses="_gradient_checkpointing_func",
)
FROM_CONFIG = Private(f"{_MODEL}_from_config", "Liger's patchers fuse a model before its type is set")
PACKED_ROWS = Private(
    "transformers.masking_utils:find_packed_sequence_indices", "positions that skip begin a document where no cache is"
)
_HUB = "transformers.integrations.hub_kernels"
_MOE = "transformers.integrations.moe"
GATE = "_apply_gate"  # of experts. Under another name it is simply not fused.


def _release() -> tuple[int, ...]:
    return Version(sys.modules["transformers"].__version__).release


def mixers_heed_masks() -> bool:
    """Whether a document can run as a row of its own. Before 5.15 a mixer ignores the mask of a single row."""
    return "transformers" not in sys.modules or _release() >= (5, 15)


def attention_implementation(config: ModelConfig) -> str:
    return getattr(config, "_attn_implementation", None) or "sdpa"


def has_foreign_flash(function: Any) -> bool:
    """Whether somebody has replaced the kernel call beneath transformers' `function`. It may talk to other ranks.

    verl always puts its own there, which only passes the call on unless sequences are split.
    """
    inner = home(function.__globals__.get("_flash_attention_forward"))
    if inner.startswith("verl."):
        return sys.modules["verl.utils.ulysses"].get_ulysses_sequence_parallel_world_size() > 1
    return inner != "transformers.modeling_flash_attention_utils"


def supports_sdpa(model: nn.Module) -> bool:
    return bool(getattr(model, "_supports_sdpa", True))


def experts_implementation(config: ModelConfig) -> str:
    return getattr(config, "_experts_implementation", None) or "eager"


def behind_experts_interface(module: nn.Module) -> bool:
    """Whether its forward is the one that looks up the implementation that its config names."""
    return home(type(module).forward) == _MOE and hasattr(type(module), GATE)


def default_experts() -> Any:
    """Return transformers' default implementation. From 5.27 on that is "auto", which differs only for few tokens."""
    return sys.modules[_MOE].ALL_EXPERTS_FUNCTIONS["grouped_mm"]


def chosen_experts(module: nn.Module) -> str | None:
    """Return the name of the experts' implementation, or None if it is transformers' own default."""
    if not behind_experts_interface(module):
        return None
    name, known = experts_implementation(vars(module).get("config")), sys.modules[_MOE].ALL_EXPERTS_FUNCTIONS
    return None if name == ("auto" if "auto" in known else "grouped_mm") and home(known[name]) == _MOE else name


def has_foreign_experts(config: ModelConfig) -> bool:
    """Whether it names an implementation of experts that somebody else has registered."""
    known = sys.modules[_MOE].ALL_EXPERTS_FUNCTIONS if _MOE in sys.modules else {}
    return (name := experts_implementation(config)) in known and not home(known[name]).startswith("transformers.")


def kernel_functions(module: nn.Module) -> Iterator[nn.Module]:
    """The functions of its forward that `kernels` can replace, each as a module."""
    yield from vars(module).get("_kernel_funcs", {}).values()


def named_kernels(model: nn.Module) -> Collection[str]:
    """The kinds of layer for which a model's `kernel_config` names a kernel."""
    return getattr(vars(model).get("kernel_config"), "kernel_mapping", ())


def runs_default_kernel(module: nn.Module, named: Collection[str]) -> bool:
    """Whether its forward is a hub kernel that `from_pretrained` puts there unasked, as it does from 5.27 on."""
    repository, kind = vars(module).get("_kernel_repo"), getattr(type(module), "kernel_layer_name", None)
    if repository is None or kind in named or _HUB not in sys.modules or _release() < (5, 27):
        return False
    mapping: Any = getattr(sys.modules[_HUB], "get_kernel_mapping_transformers", dict)()
    choices = (each.values() if isinstance(each, dict) else [each] for each in mapping.get(kind, {}).values())
    return any(repository in choice for choice in choices)
