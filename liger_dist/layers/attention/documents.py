"""Attention within documents, in place of the function that a module takes from transformers' attention interface."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from types import BuiltinFunctionType
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_dist._home import home
from liger_dist._internals.attention import has_flash
from liger_dist._internals.modules import clone_with, parameters
from liger_dist._internals.transformers import attention_implementation, has_foreign_flash
from liger_dist._types import Args, Kwargs, ModelConfig
from liger_dist.layers.call import CallForm, MaskKind
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.ops._attention import LARGEST_FLASH_HEAD, Pattern, attend, attention_forward, flash_bounds
from liger_dist.ops._copies import Copies
from liger_dist.ops._dispatch import autocast_dtype
from liger_dist.ops._documents import Documents
from liger_dist.ops._low_rank import draw_seed
from liger_dist.probe.code import settings_key
from liger_dist.probe.samples import Comparison, judge, sample
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined, declining_errors
from liger_dist.state.guard import Guard
from liger_dist.tokens.masks import Mask

AttentionFunction = Callable[..., Any]  # of (module, q, k, v, attention_mask, **options), heads before positions
SINKS = "s_aux"  # transformers' keyword for them
FLASH_BOUNDS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"  # and those for the documents
# No clamp, tanh, top-k or position is among these, so a few samples can vouch for a function that uses no others.
_SMOOTH = frozenset(
    """matmul mul add sub softmax max cat to float reshape view expand transpose contiguous getitem get
    dropout div truediv logsumexp sigmoid unsqueeze""".split()  # noqa: SIM905
)


def within_documents(
    policy: CheckpointPolicy,
    function: AttentionFunction,
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    attention_mask: Mask,
    **options: Any,
) -> tuple[Tensor, None]:
    """What `function` would give with the dense mask, for a call that `check_within_documents` has passed."""
    mask, documents = attention_mask, cast(Documents, attention_mask.documents)
    if mask.silent is not None:
        v = v.index_fill(2, mask.silent.to(v.device), 0)
    if mask.backend == "flash":
        if documents.copies is not None:
            k, v = (_repeated(policy, documents.copies, x) for x in (k, v))
        bounds = dict(zip(FLASH_BOUNDS, flash_bounds(documents, q.device), strict=True))
        return function(module, q, k, v, None, **options | bounds | {"position_ids": None})
    (rows, _, _, size), value_size, dtype = q.shape, v.shape[3], autocast_dtype(v) or v.dtype
    if value_size < size:  # as in latent attention. FlashAttention takes one size for all three.
        v = F.pad(v, (0, size - value_size))
    q, k, v = [x.to(dtype).transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    out = attend_by_token(policy, q, k, v, mask, **options)
    return (out if value_size == size else out[..., :value_size].contiguous()).unflatten(0, (rows, -1)), None


def attend_by_token(
    policy: CheckpointPolicy, q: Tensor, k: Tensor, v: Tensor, /, attention_mask: Mask, **options: Any
) -> Tensor:
    """The same in our own op, on tensors of one type that are (tokens, heads, size), as the result is."""
    mask, is_eager = attention_mask, attention_mask.backend == "eager"
    sinks = options.get(SINKS) if is_eager else None  # transformers' SDPA ignores them, and a softcap
    softcap, dropout = options.get("softcap") if is_eager else None, float(options.get("dropout") or 0)
    scale = q.shape[2] ** -0.5 if options.get("scaling") is None else float(options["scaling"])
    documents: Any = mask.documents
    with policy.no_attention():
        seed = draw_seed(q.device) if dropout else 0
        pattern = Pattern(documents, scale, mask.causal, mask.window, softcap, dropout, seed, mask.ranges)
        known = _rebuildable(policy, pattern, q, k, v, sinks) if policy.rebuilds_all else policy.replayed()
        out, lse = attend(q, k, v, sinks, pattern, known)
        policy.record(out, lse)
    return out


def _repeated(policy: CheckpointPolicy, copies: Copies, x: Tensor) -> Tensor:
    """Keys or values for whole documents, with a recipe: the function that is given them would keep them."""
    whole = copies.repeated(tokens := x[0].transpose(0, 1))
    policy.rebuildable(whole, copies.repeated, tokens)
    return whole.transpose(0, 1)[None]


def _rebuildable(policy: CheckpointPolicy, pattern: Pattern, *inputs: Any) -> tuple[Tensor, Tensor]:
    """Attention's two results, with recipes that share one more run."""
    made: dict[int, Tensor] = {}

    def result(index: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if index not in made:
            made.update(enumerate(attention_forward(q, k, v, sinks, pattern)))
        return made.pop(index)

    with torch.no_grad():
        results = result(0, *inputs), result(1, *inputs)
    for index, output in enumerate(results):
        policy.rebuildable(output, partial(result, index), *inputs)
    return results


class MaskStandIn:
    """What a probe gives a module as its mask. It is asked to attend."""

    def attend(self, function: AttentionFunction, /, *args: Any, **options: Any) -> tuple[Tensor, None]:
        raise NotImplementedError


class Registry:
    """Stands for transformers' attention interface in a copy of a module's forward."""

    def __init__(self, registry: Any) -> None:
        self._registry = registry

    def __getattr__(self, name: str) -> Any:
        return getattr(self._registry, name)

    def __contains__(self, name: str) -> bool:
        return name in self._registry

    def __getitem__(self, name: str) -> AttentionFunction:
        return _Dispatch(self._registry[name])

    def get_interface(self, *args: object, **kwargs: object) -> AttentionFunction:
        return _Dispatch(self._registry.get_interface(*args, **kwargs))


class _Dispatch:
    """An attention function that also takes our masks. It is equal to the one that it wraps."""

    def __init__(self, function: AttentionFunction) -> None:
        self._function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __eq__(self, other: object) -> bool:
        return self._function == other

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        mask = args[4] if len(args) > 4 else options.get("attention_mask")
        if type(mask) is Mask:
            return within_documents(current_policy() or CheckpointPolicy("keep", 0), self._function, *args, **options)
        if issubclass(type(mask), MaskStandIn):
            return mask.attend(self._function, *args, **options)  # type: ignore[union-attr]
        return self._function(*args, **options)


def check_within_documents(
    function: AttentionFunction, module: nn.Module, options: Kwargs, size: int, sinks: str | None, form: CallForm
) -> None:
    """Raises `Declined` unless `within_documents` equals this call, on heads of `size`. `sinks` names an attribute."""
    mask, dtype = cast(MaskKind, form.mask), form.autocast or form.dtype
    _check_function(function, mask.backend, mask.has_choice)
    if form.shares_prefixes and options.get("dropout"):
        raise Declined("attention has dropout", "set that to 0")
    if mask.backend == "flash":
        return
    check_options(options)
    needs_flash = form.device.type == "cuda" and dtype.itemsize == 2 and size <= LARGEST_FLASH_HEAD
    if mask.backend == "eager":
        check_eager(function, module, options, sinks)
        if options.get(SINKS) is None and mask.has_blind_tokens:
            raise Declined("a label counts that is predicted from padding", "set each row's first label to -100")
    elif options.get("softcap") is not None and "softcap" in getattr(
        getattr(function, "__code__", None), "co_consts", ()
    ):
        raise Declined(
            "attention has a softcap, which transformers' SDPA refuses", 'load with attn_implementation="eager"'
        )
    elif needs_flash and not has_flash(form.device, dtype, size):
        raise Declined("torch has no FlashAttention for this card and this size of head")


def _check_function(function: AttentionFunction, backend: str, has_choice: bool) -> None:
    """It must be transformers' SDPA, its call of a FlashAttention, or a model's own where that has no other."""
    if backend == "sdpa" and type(F.scaled_dot_product_attention) is not BuiltinFunctionType:
        raise Declined("something has replaced F.scaled_dot_product_attention", "undo that")
    if home(function) != f"transformers.integrations.{backend}_attention" and (backend != "eager" or has_choice):
        raise Declined(
            "attention runs in a function that you chose, which stays", 'load with attn_implementation="sdpa"'
        )
    if backend == "flash" and has_foreign_flash(function):
        raise Declined("something has replaced transformers' call of FlashAttention, as sequence parallelism does")


def check_stock_attention(config: ModelConfig) -> None:
    """Raises `Declined` unless a clone may attend on a CPU. Another function may call a kernel, or other ranks."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if (name := attention_implementation(config)) != "eager" or name in ALL_ATTENTION_FUNCTIONS:
        _check_function(ALL_ATTENTION_FUNCTIONS[name], "sdpa", has_choice=True)


def is_plain_sdpa(function: AttentionFunction, args: Args, options: Kwargs) -> bool:
    """Whether this call is transformers' of torch's own SDPA, with no mask, bias or dropout."""
    get = options.get
    bare = (not args or (len(args) == 1 and args[0] is None)) and get("attention_mask") is get("position_bias") is None
    theirs = home(function) == "transformers.integrations.sdpa_attention"
    return bare and theirs and not get("dropout") and type(F.scaled_dot_product_attention) is BuiltinFunctionType


def check_options(options: Kwargs) -> None:
    """Raises `Declined` for a keyword of the call that `ops.attention` has no equal of."""
    if not all(isinstance(options.get(name) or 0, Real) for name in ("dropout", "softcap", "scaling")):
        raise Declined("attention has a dropout, a softcap or a scale that is no plain number")
    if (options.get("dropout") or 0) >= 1:
        raise Declined("attention's dropout drops everything")
    if options.get("position_bias") is not None:
        raise Declined("attention has a bias")
    if options.get("output_attentions"):
        raise Declined("the attention weights are returned", "pass output_attentions=False")


def check_eager(function: AttentionFunction, module: nn.Module, options: Kwargs, sinks: str | None) -> None:
    """`sinks` names the attribute that holds them. Raises `Declined` unless the function is `ops.attention`."""
    plain: Kwargs = {key: value for key, value in options.items() if isinstance(value, Real | str | None)}
    softcap, dropout = plain.get("softcap"), plain.get("dropout")

    def decide() -> None:
        groups = getattr(module, "num_key_value_groups", 1)
        for size in (0.3, 3.0, *([softcap] if softcap else ())):
            q, k, v = (sample((1, heads, 9, 8), seed) for seed, heads in enumerate((2 * groups, 2, 2)))
            inputs = (q, k, v, sample((2 * groups,), 4))[: 4 if sinks else 3]
            copy = clone_with(module, dict.fromkeys(parameters(module)) | {sinks or "": inputs[-1]}, module.training)
            mask = torch.full((1, 1, 9, 9), torch.finfo(torch.float32).min).triu(1)
            with declining_errors("its attention fails on a sample input"), _Smooth(softcap is not None) as smooth:
                out = function(copy, q * size, k, v, mask, **plain | ({SINKS: inputs[-1]} if sinks else {}))[0]

            def formula(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, size: float = size) -> Tensor:
                q, k, v = (x[0].transpose(0, 1) for x in (q * size, k, v))
                pattern = Pattern(Documents.of([0, 9], q.device), plain.get("scaling") or 8**-0.5, softcap=softcap)
                return attend(q, k, v, sinks, pattern)[0][None]

            if smooth.dropouts != ([(dropout, (2 * groups, 9, 9))] if dropout else []):
                raise Declined("its attention has another dropout than that of its weights")
            if not Comparison(inputs, (out,), Trace(())).equals(formula):
                raise Declined("its attention is not the plain formula")

    judge(
        Guard((), function),
        lambda: ("eager", function, settings_key(module), module.training, sinks, *plain.items()),
        decide,
    )


class _Smooth(TorchFunctionMode):
    """Dropout is only noted, with its probability and the shape that it is given."""

    def __init__(self, has_softcap: bool) -> None:
        super().__init__()
        self._allowed, self.dropouts = _SMOOTH | ({"tanh"} if has_softcap else set()), list[tuple[float, object]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func.__name__.strip("_")) not in self._allowed:
            raise Declined(f"its attention uses `{name}`")
        if name == "dropout":
            self.dropouts += [(kwargs["p"], args[0].shape[1:])] * bool(kwargs["p"] and kwargs["training"])
            return args[0]
        return func(*args, **(kwargs or {}))
