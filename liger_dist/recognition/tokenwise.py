"""Establish that a module treats each token alone, so that it may be given the real tokens of all rows as one row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_dist._home import home
from liger_dist._internals.modules import parameters
from liger_dist._internals.peft import DORA, LORA_ON_PARAMETER, kind_name
from liger_dist._internals.transformers import behind_experts_interface
from liger_dist.engines.live import Weights
from liger_dist.recognition.attention import AttentionForm
from liger_dist.recognition.code import settings, settings_key
from liger_dist.recognition.dataflow import Argument
from liger_dist.recognition.followed import Followed
from liger_dist.recognition.hollow import Stub, hollow, overlapping
from liger_dist.recognition.layer import Call, HalfForm
from liger_dist.recognition.mlp import features
from liger_dist.recognition.probe import judge, sample
from liger_dist.recognition.trace import Declined

_MIXES = "it mixes tokens outside attention, or depends on their places"
# What counts or places tokens may have a threshold, such as an expert's capacity, that no small sample reaches.
_COUNTING = frozenset(("cumsum", "cummax", "cumprod", "arange", "bincount", "histc", "conv1d", "roll", "unfold"))


def check_tokenwise(half: HalfForm, width: int, weights: Callable[[], Weights]) -> None:
    """Raises `Declined` unless each module of a half takes one tensor and mixes no tokens. Attention's children do."""
    calls = [(call, width) for call in half.calls]
    if isinstance(form := half.attention, AttentionForm):
        sizes = {module: features(module) or (width, width) for module in (*form.inward, form.outward)}
        widths = (form.cuts[0], form.cuts[1] - form.cuts[0]) if form.cuts else [sizes[it][1] for it in form.inward]
        shapes = [(module, size[0]) for module, size in sizes.items()]
        shapes += [
            (it, form.size if form.norms_per_head else size) for it, size in zip(form.norms, widths, strict=False)
        ]
        calls[half.body : half.body + 1] = [(Call(it, (Argument(-1),), {}, None), shape) for it, shape in shapes]
    for call, size in calls:
        if (*call.args, *call.kwargs.values()) != (Argument(-1),):
            raise Declined(f"its {type(call.module).__name__} takes more than the hidden states")
        _check_call(call, size, weights)


def check_projection(module: nn.Module, weights: Callable[[], Weights]) -> None:
    """Raises `Declined` unless what stands for a Linear mixes no tokens, as a scale over its whole input would."""
    _check_call(Call(module, (Argument(-1),), {}, None), (features(module) or (0, 0))[0], weights)


def _check_call(call: Call, width: int, weights: Callable[[], Weights]) -> None:
    key = "tokenwise", width, call.part, call.module.training
    try:
        judge(partial(_key, key, call.module), partial(_probe, call, width, weights))
    except Declined as reason:
        raise Declined(f"of its {type(call.module).__name__}, {reason}", reason.remedy) from None


def _key(start: tuple[Any, ...], module: nn.Module) -> tuple[Any, ...]:
    """No trace is in it, so it names the functions that the modules hold."""
    functions = (value for each in module.modules() for value in settings(each).values() if callable(value))
    return *start, settings_key(*module.modules()), *((id(it), getattr(it, "__code__", None)) for it in functions)


def _probe(call: Call, width: int, weights: Callable[[], Weights]) -> None:
    def forward(x: Tensor) -> Tensor:
        result = copy(*[x] * len(call.args), **dict.fromkeys(call.kwargs, x))
        return result if call.part is None else result[call.part]

    copy = _twin(weights(), call.module)
    x, picked = sample((3, 20, width), 0).detach(), torch.arange(60).view(3, 20) % 3 == 2
    with _NoCounting():
        whole = _run(copy, forward, x, picked)
        part = _run(copy, forward, x[picked][None], picked[picked][None])
    if not all(torch.allclose(a, b, 1e-3, 1e-4 * a.abs().max().item()) for a, b in zip(whole, part, strict=True)):
        raise Declined(_MIXES)


def check_causal(layer: nn.Module, weights: Weights, x: Tensor, real: Tensor, args: Any, kwargs: Any) -> None:
    """Raises `Declined` unless nothing in this call depends on what follows the last `real` position of a row."""

    def forward(x: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]):  # the same dropout each time
            return copy(x, *args, **kwargs)

    copy, counts = _twin(weights, layer), real.flip(1).cumsum(1).flip(1) > 0
    vars(copy)["gradient_checkpointing"] = False
    first, second = (sample(x.shape, seed).detach() for seed in range(2))
    runs = [_run(copy, forward, first.where(counts[..., None], rest), counts) for rest in (first, second)]
    if not all(map(torch.equal, *runs)):
        raise Declined(_MIXES)


def _run(copy: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
    """The result at the `picked` positions, and the gradient that it gives `x` there. It must give none elsewhere."""
    try:
        with Followed(copy) as followed:
            out, gradient = followed.finish([forward(followed.start(x))[picked]])
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"it fails on a sample input ({type(error).__name__})") from None
    followed.check()
    if gradient[~picked].any():
        raise Declined(_MIXES)
    return out, gradient[picked]


def _twin(weights: Weights, module: nn.Module) -> nn.Module:
    return hollow(module, weights, overlapping, "cpu", partial(_stub, weights))


def _stub(weights: Weights, module: Any) -> nn.Module | None:
    """Linear maps, with adapters or quantised, and the experts of transformers' interface are known to mix none."""
    inner = module.get_base_layer() if kind_name(module) == LORA_ON_PARAMETER else module
    if behind_experts_interface(inner):
        return Stub(inner, lambda x, chosen, scores: x * (scores * (1 + chosen)).sum(-1, keepdim=True).to(x.dtype))
    forward, sizes = type(module).forward, features(module)
    for variant in vars(module).get("lora_variant", {}).values():  # VeLoRA's gradients depend on all tokens together
        if (name := type(variant).__name__) != DORA:
            raise Declined(f"its adapter is a {name}, which may not treat each token alone", "plain LoRA and DoRA do")
    if sizes and home(forward) == "peft.tuners.lora.layer" and inner is module:  # it wraps any subclass of Linear
        return _twin(weights, module.get_base_layer())
    known = forward is nn.Linear.forward or home(forward).startswith(("peft.tuners.lora.", "bitsandbytes."))
    if sizes and known and inner is module:
        columns = torch.arange(sizes[1]) % sizes[0]  # as an index, its gradient's sum would vary from run to run
        stub = Stub(module, lambda x: x.index_select(-1, columns) + x.mean(-1, keepdim=True))
        own = {name: overlapping(weight) for name, weight in weights[module].items()}
        vars(stub).update(dict.fromkeys(parameters(module)) | own)  # for an adapter that reads them
        return stub
    return None


class _NoCounting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _COUNTING:
            raise Declined(_MIXES)
        if "rand" in name or name in ("uniform_", "normal_", "exponential_", "bernoulli", "multinomial"):
            raise Declined("it draws random numbers", "turn its noise off")
        if name == "dropout" and (kwargs or {}).get("p", (*args, 0.5)[1]) and (kwargs or {}).get("training", True):
            raise Declined("it has dropout", "set that to 0")
        result: Tensor = func(*args, **(kwargs or {}))
        return result
