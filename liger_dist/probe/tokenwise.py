"""Establish that a module treats each token alone, so that it may be given the real tokens of all rows as one row."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_dist._home import home, is_library
from liger_dist._internals.modules import parameters
from liger_dist._internals.peft import DORA, LORA_ON_PARAMETER, kind_name, special_kind
from liger_dist._internals.transformers import behind_experts_interface
from liger_dist.engines.live import Weights
from liger_dist.probe.attention import AttentionForm
from liger_dist.probe.clone import Stub, overlapping, weightless_clone
from liger_dist.probe.code import settings, settings_key
from liger_dist.probe.dataflow import Argument
from liger_dist.probe.followed import Followed
from liger_dist.probe.layer import ChildCall, SublayerForm
from liger_dist.probe.mlp import features
from liger_dist.probe.samples import isolated, judge, probing, sample
from liger_dist.report import Declined
from liger_dist.state.guard import Guard

_MIXES = "it mixes tokens outside attention, or depends on their places"
# What counts or places tokens may have a threshold, such as an expert's capacity, that no small sample reaches.
_COUNTING = frozenset(("cumsum", "cummax", "cumprod", "arange", "bincount", "histc", "conv1d", "roll", "unfold"))


def check_tokenwise(half: SublayerForm, width: int, weights: Callable[[], Weights]) -> None:
    """Raises `Declined` unless each module of a half takes one tensor and mixes no tokens. Attention's children do."""
    calls = [(call, width) for call in half.calls]
    if isinstance(form := half.attention, AttentionForm):
        sizes = {module: features(module) or (width, width) for module in (*form.in_proj, form.out_proj)}
        widths = (form.cuts[0], form.cuts[1] - form.cuts[0]) if form.cuts else [sizes[it][1] for it in form.in_proj]
        shapes = [(module, size[0]) for module, size in sizes.items()]
        shapes += [
            (it, form.size if form.norms_per_head else size) for it, size in zip(form.norms, widths, strict=False)
        ]
        calls[half.body : half.body + 1] = [(ChildCall(it, (Argument(-1),), {}, None), shape) for it, shape in shapes]
    for call, size in calls:
        if (*call.args, *call.kwargs.values()) != (Argument(-1),):
            raise Declined(f"its {type(call.module).__name__} takes more than the hidden states")
        _check_call(call, size, weights)


def check_projection(module: nn.Module, weights: Callable[[], Weights]) -> None:
    """Raises `Declined` unless what stands for a Linear mixes no tokens, as a scale over its whole input would."""
    check_weights(module.modules())
    _check_call(ChildCall(module, (Argument(-1),), {}, None), (features(module) or (0, 0))[0], weights)


def check_weights(modules: Iterable[nn.Module]) -> None:
    """Raises `Declined` if a quantised weight's own product makes one token's result depend on the others."""
    for module in modules:
        if getattr(vars(module).get("state"), "threshold", 0):
            raise Declined("its 8-bit weights pick their outliers from all tokens together", "set llm_int8_threshold=0")
        for weight in parameters(module).values():
            if (
                weight is not None
                and (kind := special_kind(weight))
                and not isolated(_multiplies_alone, module, weight)
            ):
                raise Declined(f"a weight is a {kind}, whose product for one token may depend on the others")


def _multiplies_alone(module: nn.Module, weight: Tensor) -> bool:
    """No stand-in has such a product, so the weight itself is tried. A trained one's gradient could not be held so."""
    if not isinstance(module, nn.Linear) or weight.requires_grad or hasattr(weight, "to_local"):
        return False
    results = []
    for others in (1.0, 1000.0):
        factors = torch.tensor([1.0, others], device="cpu").repeat(16)[:, None]
        x, grad = ((sample((32, size), 0) * factors).to(weight.device, weight.dtype) for size in weight.shape[::-1])
        try:
            out = F.linear(x, weight)
            results.append(torch.cat((out, *torch.autograd.grad(out, x, grad)), 1)[::2])
        except Exception:  # the product is anybody's code
            return False
    return torch.equal(*results)


def _check_call(call: ChildCall, width: int, weights: Callable[[], Weights]) -> None:
    """The libraries' modules share a verdict where their settings are equal. A user's code may read much else."""
    guard, module = Guard(call.module.modules(), calls=False), call.module
    key, probe = ("tokenwise", width, call.part, module.training), partial(_probe, call, width, weights, guard.foreign)
    try:
        if guard.foreign:
            with probing(guard):
                isolated(probe)
        else:
            judge(guard, lambda: (*key, settings_key(*module.modules()), *_functions(module)), probe)
    except Declined as reason:
        cause = str(reason)
        if cause == _MIXES and any(
            isinstance(it, nn.Linear) and not is_library(home(type(it).forward)) for it in module.modules()
        ):
            cause = "a token's result depends on the others, as where a projection has one scale for all its input"
        raise Declined(f"of its {type(module).__name__}, {cause}", reason.remedy) from None


def _functions(module: nn.Module) -> list[int]:
    return [id(value) for each in module.modules() for value in settings(each).values() if callable(value)]


def _probe(call: ChildCall, width: int, weights: Callable[[], Weights], foreign: bool) -> None:
    def forward(x: Tensor) -> Tensor:
        result = copy(*[x] * len(call.args), **dict.fromkeys(call.kwargs, x))
        return result if call.part is None else result[call.part]

    # The counts are primes, so that no grouping of tokens comes out even by accident.
    copy = _clone(weights(), call.module)
    x, picked = sample((3, 19, width), 0).detach(), torch.arange(57).view(3, 19) % 5 % 3 == 1
    with _NoCounting():
        whole = _run(Followed(copy, foreign), forward, x, picked)
        part = _run(Followed(copy, foreign), forward, x[picked][None], picked[picked][None])
        # A weak dependence would pass for rounding above. With the same shapes there is none to hide behind.
        other = (
            _run(Followed(copy, foreign), forward, x.where(picked[..., None], 100 * x), picked) if foreign else whole
        )
    close = (torch.allclose(a, b, 1e-3, 1e-4 * a.abs().max().item()) for a, b in zip(whole, part, strict=True))
    if not all(close) or not all(
        torch.allclose(a, b, 0, 2e-6 * a.abs().max().item()) for a, b in zip(whole, other, strict=True)
    ):
        raise Declined(_MIXES)


def check_causal(layer: nn.Module, weights: Weights, x: Tensor, real: Tensor, args: Any, kwargs: Any) -> None:
    """Raises `Declined` unless nothing in this call depends on what follows the last `real` position of a row."""

    def forward(x: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]):  # the same dropout each time
            return copy(x, *args, **kwargs)

    copy, counts = _clone(weights, layer), real.flip(1).cumsum(1).flip(1) > 0
    vars(copy)["gradient_checkpointing"] = False
    first, second = (sample(x.shape, seed).detach() for seed in range(2))
    with probing(guard := Guard(layer.modules(), calls=False)):
        inputs = (first.where(counts[..., None], rest) for rest in (first, second))
        runs = [_run(Followed(copy, guard.foreign), forward, each, counts) for each in inputs]
    if not all(map(torch.equal, *runs)):
        raise Declined(_MIXES)


def _run(followed: Followed, forward: Callable[[Tensor], Tensor], x: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:
    """The result at the `picked` positions, and the gradient that it gives `x` there. It must give none elsewhere."""
    try:
        with followed:
            out, gradient = followed.finish([forward(followed.start(x))[picked]])
    except Declined:
        raise
    except Exception as error:
        raise Declined(f"it fails on a sample input ({type(error).__name__})") from None
    followed.check()
    if gradient[~picked].any():
        raise Declined(_MIXES)
    return out, gradient[picked]


def _clone(weights: Weights, module: nn.Module) -> nn.Module:
    return weightless_clone(module, weights, overlapping, "cpu", partial(_stub, weights))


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
        return _clone(weights, module.get_base_layer())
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
