"""The aten op behind `torch.nn.functional.scaled_mm`, and how two libraries hold the weights of an FP8 checkpoint."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from liger_dist._internals import Private
from liger_dist._internals.modules import parameters

SCALED_MM = Private("torch:_scaled_mm", '"fp8" has no effect on a GPU')  # the public call writes to no given tensor
_FINE_GRAINED = "transformers.integrations.finegrained_fp8.FP8Linear"
_ROW_WISE = "transformers.integrations.compressed_tensors.CompressedTensorsFP8Linear"
_UNKNOWN = {"weight_g_idx", "weight_global_scale"}  # tensors of schemes that do more than scale


def scale_blocks(linear: Any) -> tuple[str, tuple[int, int]] | None:
    """Return the name of a Linear's scales, and the block that each covers. None unless it only scales its weight."""
    kind, table = f"{type(linear).__module__}.{type(linear).__name__}", parameters(linear)
    if kind == _FINE_GRAINED:
        return "weight_scale_inv", tuple(linear.block_size or (linear.out_features, linear.in_features))
    if kind == _ROW_WISE:
        return "weight_scale", (1, linear.in_features)
    if type(linear) is not nn.Linear or not is_compressed(linear):
        return None
    scheme, scales = vars(linear)["quantization_scheme"], table.get("weight_scale")
    plain = scheme.weights and scheme.weights.symmetric and not scheme.output_activations
    if not (plain and isinstance(scales, Tensor) and scales.is_floating_point()) or table.keys() & _UNKNOWN:
        return None
    height = linear.out_features if scheme.weights.strategy == "tensor" else 1
    size = scheme.weights.block_structure or (height, scheme.weights.group_size or linear.in_features)
    return "weight_scale", (size[0], size[1] if size[1] > 0 else linear.in_features)


def is_compressed(module: nn.Module) -> bool:
    """Whether compressed-tensors has yet to decompress its weight."""
    return vars(module).get("quantization_status") == "compressed"


def forget_compression(module: nn.Module) -> None:
    """compressed-tensors will leave this module alone from now on."""
    for name in ("quantization_status", "quantization_scheme"):
        vars(module).pop(name, None)


def is_quantised_forward(forward: object) -> bool:
    """Whether it is the forward that compressed-tensors gives each Linear."""
    return getattr(getattr(forward, "__code__", None), "co_name", None) == "quantized_forward"


def decompress_unless(model: nn.Module, is_needless: Callable[[nn.Module], bool]) -> None:
    """Decompress the model now, or else at the first call for which `is_needless` is False.

    compressed-tensors has a hook that turns all weights into 16 bits at the model's first call. It may then bind each
    forward anew, which no patch survives.
    """
    if (handle := vars(model).get("ct_decompress_hook")) is not None:
        hooks = handle.hooks_dict_ref()
        if not isinstance(hooks[handle.id], partial):
            hooks[handle.id] = partial(_unless, is_needless, hooks[handle.id])
        hooks[handle.id](model, ())


def _unless(
    is_needless: Callable[[nn.Module], bool], hook: Callable[..., None], model: nn.Module, args: object
) -> None:
    if not is_needless(model):
        hook(model, args)
