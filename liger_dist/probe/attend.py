"""Learn whether the function that an attention module calls computes what `ops.attention` does."""

from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_dist import ops
from liger_dist._home import home
from liger_dist._internals.modules import clone_with, parameters
from liger_dist._internals.transformers import attention_implementation
from liger_dist.probe.code import settings_key
from liger_dist.probe.samples import Run, judge, sample
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard

Backend = Literal["sdpa", "eager", "flash"]
SINKS = "s_aux"  # transformers' keyword for them
# No clamp, tanh, top-k or position is among these, so a few samples can vouch for a function that uses no others.
_SMOOTH = frozenset(
    [
        "matmul",
        "mul",
        "add",
        "sub",
        "softmax",
        "max",
        "cat",
        "to",
        "float",
        "reshape",
        "view",
        "expand",
        "transpose",
        "contiguous",
        "getitem",
        "get",
        "dropout",
    ]
)


def backend_of(function: Callable[..., Any], masked_for: str, has_choice: bool) -> Backend:
    """transformers' SDPA, its call of a FlashAttention that the user chose, or a model's own where it has no other."""
    name = home(function).removeprefix("transformers.integrations.")
    if masked_for == "sdpa" and type(F.scaled_dot_product_attention) is not BuiltinFunctionType:
        raise Declined("something has replaced F.scaled_dot_product_attention", "undo that")
    if name == f"{masked_for}_attention":
        return "sdpa" if masked_for == "sdpa" else "flash"
    if masked_for == "eager" and not has_choice:
        return "eager"
    raise Declined("attention runs in a function that you chose, which stays", 'load with attn_implementation="sdpa"')


def check_stock_attention(config: Any) -> None:
    """Raises `Declined` unless a twin may attend on a CPU. Another function may call a kernel, or other ranks."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if (name := attention_implementation(config)) != "eager" or name in ALL_ATTENTION_FUNCTIONS:
        backend_of(ALL_ATTENTION_FUNCTIONS[name], "sdpa", has_choice=True)


def is_plain_sdpa(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether this call is transformers' of torch's own SDPA, with no mask, bias or dropout."""
    get = options.get
    bare = (not args or (len(args) == 1 and args[0] is None)) and get("attention_mask") is get("position_bias") is None
    theirs = home(function) == "transformers.integrations.sdpa_attention"
    return bare and theirs and not get("dropout") and type(F.scaled_dot_product_attention) is BuiltinFunctionType


def check_options(options: dict[str, Any]) -> None:
    """Raises `Declined` for a keyword of the call that `ops.attention` has no equal of."""
    if options.get("dropout"):
        raise Declined("attention has dropout", "set that to 0")
    if options.get("softcap") is not None:
        raise Declined("attention has a softcap")
    if options.get("position_bias") is not None or options.get("is_causal") is False:
        raise Declined("attention has a bias, or is not causal")
    if options.get("output_attentions"):
        raise Declined("the attention weights are returned", "pass output_attentions=False")


def check_eager(function: Callable[..., Any], module: nn.Module, options: dict[str, Any], sinks: str | None) -> None:
    """`sinks` names the attribute that holds them. Raises `Declined` unless the function is `ops.attention`."""
    plain = {key: value for key, value in options.items() if key in ("scaling", "dropout", "sliding_window")}

    def decide() -> None:
        groups = getattr(module, "num_key_value_groups", 1)
        for size in (0.3, 3.0):
            q, k, v = (sample((1, heads, 9, 8), seed) for seed, heads in enumerate((2 * groups, 2, 2)))
            inputs = (q, k, v, sample((2 * groups,), 4))[: 4 if sinks else 3]
            copy = clone_with(module, dict.fromkeys(parameters(module)) | {sinks or "": inputs[-1]}, module.training)
            mask = torch.full((1, 1, 9, 9), torch.finfo(torch.float32).min).triu(1)
            try:
                with _Smooth():
                    out = function(copy, q * size, k, v, mask, **plain, **{SINKS: inputs[-1]} if sinks else {})[0]
            except Declined:
                raise
            except Exception as error:
                raise Declined(f"its attention fails on a sample input ({type(error).__name__})") from None

            def formula(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, size: float = size) -> Tensor:
                heads = (x[0].transpose(0, 1) for x in (q * size, k, v))
                return ops.attention(*heads, sinks=sinks, scale=plain.get("scaling"))[None]

            if not Run(inputs, (out,), Trace(())).equals(formula):
                raise Declined("its attention is not the plain formula")

    judge(Guard((), function), lambda: ("eager", function, settings_key(module), sinks, *plain.items()), decide)


class _Smooth(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func.__name__.strip("_")) not in _SMOOTH:
            raise Declined(f"its attention uses `{name}`")
        return func(*args, **(kwargs or {}))
