"""Establish that a module treats each token alone, so that it may be given the real tokens of all rows as one row."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from liger_dist._home import home, is_library
from liger_dist._internals.expert_parallel import is_autoep_block
from liger_dist._internals.modules import own_tensor, parameters
from liger_dist._internals.peft import DORA, LORA_ON_PARAMETER, kind_name, special_kind
from liger_dist._internals.transformers import behind_experts_interface
from liger_dist._types import Args, Kwargs
from liger_dist.engines.live import Weights
from liger_dist.probe.clone import Stub, overlapping, weightless_clone
from liger_dist.probe.code import features, settings, settings_key
from liger_dist.probe.followed import Followed
from liger_dist.probe.samples import isolated, judge, probing, sample
from liger_dist.probe.trace import TorchFunction
from liger_dist.report import Declined, declining_errors
from liger_dist.state.guard import Guard

_T = TypeVar("_T")
MIXES = "it mixes tokens outside attention, or depends on their places"
# What counts or places tokens may have a threshold, such as an expert's capacity, that no small sample reaches.
_COUNTING = frozenset(("cumsum", "cummax", "cumprod", "bincount", "histc"))
_PLACING = frozenset(("arange", "conv1d", "roll", "unfold"))
SAMPLE_SHAPE = 3, 19  # primes, so that no grouping of tokens comes out even by accident
PICKED = torch.arange(57, device="cpu").view(SAMPLE_SHAPE) % 5 % 3 == 1


class Trial:
    """How a module is called on sample tokens. This base class passes the hidden states alone."""

    key: Hashable = ()  # all that the call depends on
    attends = False
    allows_dropout = True
    in_rows = False  # whether the tokens will stay at their places, on which a library's code may then depend

    def prepare(self, clone: nn.Module) -> None:
        """Change the weightless clone, before it first runs."""

    def run(self, clone: nn.Module, x: Tensor, arrange: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Return the results, each as (rows, length, ...). `arrange` lays out a tensor of `SAMPLE_SHAPE` as `x` is."""
        return [clone(x)]

    def check(self) -> None:
        """Raises `Declined` for anything else that the runs have shown."""


def check_tokenwise(module: nn.Module, width: int, weights: Callable[[], Weights], trial: Trial | None = None) -> None:
    """Raises `Declined` unless `module` mixes no tokens, but in the functions that the `trial` stands in for."""
    trial = trial or Trial()
    probed(module, ("tokenwise", width, trial.key, trial.in_rows), partial(_probe, module, width, weights, trial))


def probed(module: nn.Module, key: tuple[Hashable, ...], probe: Callable[[Guard], _T]) -> _T:
    """Return the result of `probe`.

    The libraries' modules share one verdict where their settings are equal. A user's code may read much else, so it is
    probed each time.
    """
    guard = Guard(module.modules(), calls=False)
    try:
        if guard.foreign:
            with probing(guard):
                return isolated(probe, guard)
        return judge(guard, lambda: (*key, *_form_of(module)), partial(probe, guard))
    except Declined as reason:
        cause = str(reason)
        if cause == MIXES and any(
            isinstance(it, nn.Linear) and not is_library(home(type(it).forward)) for it in module.modules()
        ):
            cause = "a token's result depends on the others, as where a projection has one scale for all its input"
        raise Declined(f"of its {type(module).__name__}, {cause}", reason.remedy) from None


def check_weights(modules: Iterable[nn.Module]) -> None:
    """Raises `Declined` if a quantised weight's own product makes one token's result depend on the others."""
    for module in modules:
        if getattr(vars(module).get("state"), "threshold", 0):
            raise Declined("its 8-bit weights pick their outliers from all tokens together", "set llm_int8_threshold=0")
        for weight in parameters(module).values():
            kind = None if weight is None else special_kind(weight)
            if kind and not isolated(_multiplies_alone, module, weight):
                raise Declined(f"a weight is a {kind}, whose product for one token may depend on the others")


def _multiplies_alone(module: nn.Module, weight: Tensor) -> bool:
    """Whether the weight's own product treats each token alone.

    No stand-in has such a product, so the weight itself is tried. A trained weight fails, since its gradient cannot be
    checked in this way.
    """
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


def _form_of(module: nn.Module) -> tuple[Hashable, ...]:
    """Return all that a library's code in the module may read, except for the values of its weights."""
    inside = [*module.modules()]
    functions = [id(value) for each in inside for value in settings(each).values() if callable(value)]
    return module.training, settings_key(*inside), *functions, *map(_has_bias, inside)


def _has_bias(module: nn.Module) -> bool:
    return own_tensor(module, "bias") is not None


def _probe(module: nn.Module, width: int, weights: Callable[[], Weights], trial: Trial, guard: Guard) -> None:
    def run(x: Tensor, arrange: Callable[[Tensor], Tensor]) -> list[Tensor]:
        followed = Followed(clone, guard.foreign, trial.attends)
        refused = _COUNTING | _PLACING - ({"arange"} if is_lenient else set())
        with torch.random.fork_rng(devices=[]), _Without(refused, not is_lenient, dropout=trial.allows_dropout):
            return results_at(followed, partial(trial.run, clone, arrange=arrange), arrange(x), arrange(PICKED))

    clone, x = tokenwise_clone(weights(), module), sample((*SAMPLE_SHAPE, width), 0).detach()
    is_lenient = trial.in_rows and not guard.foreign
    trial.prepare(clone)
    whole = run(x, lambda it: it)
    joined = whole if is_lenient else run(x, lambda it: it[PICKED][None])
    # A weak dependence would pass for rounding above. This run has the same shapes, and so rounds in the same way.
    other = run(x.where(PICKED[..., None], 100 * x), lambda it: it) if guard.foreign or is_lenient else whole
    for found, tolerance, floor in ((joined, 1e-3, 1e-4), (other, 0, 2e-6)):
        pairs = zip(whole, found, strict=False)
        if len(found) != len(whole) or not all(
            a.allclose(b, tolerance, floor * a.abs().max().item()) for a, b in pairs
        ):
            raise Declined(MIXES)
    if not trial.in_rows:
        trial.check()


def check_causal(
    layer: nn.Module, weights: Weights, x: Tensor, real: Tensor, args: Args, kwargs: Kwargs, kept: Tensor | None
) -> None:
    """Raises `Declined` unless nothing in this call depends on what follows the last `real` position of a row.

    The `kept` positions, if they are given, must depend on no others at all.
    """

    def forward(x: Tensor) -> list[Tensor]:
        # Each run draws the same dropout.
        with torch.random.fork_rng(devices=[]), _Without(_COUNTING, noise=False, along=real.shape):
            result = copy(x, *args, **kwargs)
        return [result[0] if type(result) is tuple else result]

    # A maximum over all tokens may lie among those that count. So one run has few of them, and spikes in the others.
    copy, to_the_last, few = tokenwise_clone(weights, layer), real.flip(1).cumsum(1).flip(1) > 0, torch.zeros_like(real)
    few[0, :2], (first, second) = True, (sample(x.shape, seed).detach() for seed in range(2))
    with probing(guard := Guard(layer.modules(), calls=False)):
        # A short sample could miss a leak from far to the left. transformers tests its own layers on padded batches.
        if kept is not None and guard.foreign:
            raise Declined(MIXES)
        for counts, rest in ((to_the_last, second), (few, second**5)) if kept is None else [(kept, second**5)]:
            inputs = first, first.where(counts[..., None], rest)
            runs = [results_at(Followed(copy, guard.foreign), forward, each, counts) for each in inputs]
            if not all(map(torch.equal, *runs)):
                raise Declined(MIXES)


def results_at(
    followed: Followed, forward: Callable[[Tensor], list[Tensor]], x: Tensor, picked: Tensor
) -> list[Tensor]:
    """Return the results at the `picked` positions, and their gradient for `x` there. Elsewhere it must be 0."""
    with declining_errors(), followed:
        *results, gradient = followed.finish([it[picked] for it in forward(followed.start(x))])
    followed.check()
    if gradient[~picked].any():
        raise Declined(MIXES)
    return [*results, gradient[picked]]


def tokenwise_clone(weights: Weights, module: nn.Module) -> nn.Module:
    clone = weightless_clone(module, weights, overlapping, "cpu", partial(_stub, weights))
    vars(clone)["gradient_checkpointing"] = False
    return clone


def _stub(weights: Weights, module: Any) -> nn.Module | None:
    """Return a stub for a module that is known to mix no tokens: a linear map, or experts behind their interface."""
    inner = module.get_base_layer() if kind_name(module) == LORA_ON_PARAMETER else module
    if behind_experts_interface(inner):
        return Stub(inner, lambda x, chosen, scores: x * (scores * (1 + chosen)).sum(-1, keepdim=True).to(x.dtype))
    if is_autoep_block(module):
        return _autoep_stub(weights, module)
    forward, sizes = type(module).forward, features(module)
    for variant in vars(module).get("lora_variant", {}).values():  # VeLoRA's gradients depend on all tokens together
        if (name := type(variant).__name__) != DORA:
            raise Declined(f"its adapter is a {name}, which may not treat each token alone", "plain LoRA and DoRA do")
    if sizes and home(forward) == "peft.tuners.lora.layer" and inner is module:  # it wraps any subclass of Linear
        return tokenwise_clone(weights, module.get_base_layer())
    homes = "peft.tuners.lora.", "bitsandbytes.", "liger_dist.layers.linear."
    known = forward is nn.Linear.forward or home(forward).startswith(homes)
    if sizes and known and inner is module:
        columns = torch.arange(sizes[1]) % sizes[0]  # as an index, its gradient's sum would vary from run to run
        bias = any(map(_has_bias, module.modules()))
        stub = Stub(module, lambda x: x.index_select(-1, columns) + x.mean(-1, keepdim=True) + int(bias))
        own = {name: overlapping(weight) for name, weight in weights[module].items()}
        vars(stub).update(dict.fromkeys(parameters(module)) | own)  # for an adapter that reads them
        return stub
    return None


def _autoep_stub(weights: Weights, block: Any) -> nn.Module:
    """AutoEP's own code would wait for the other ranks. It routes each token alone, so only shared experts run."""
    if block.expert_bias is not None:
        raise Declined("it balances its experts by their counts of tokens", "set load_balance_coeff to null")
    shared = [tokenwise_clone(weights, it) for it in (block.shared_experts, block.shared_experts_gate) if it]

    def forward(x: Tensor) -> Tensor | tuple[Tensor, None]:
        out = x.sin() + sum(it(x) for it in shared)
        out = out.flatten(0, 1) if block.moe_output_shape == "flat" else out
        return (out, None) if block.return_router_logits else out

    return Stub(block, forward)


class _Without(TorchFunctionMode):
    """Refuses the functions of these `names` and, with `noise`, all that draw random numbers.

    A running sum may go `along` each row of a batch of that shape, where it sees only what has come before.
    """

    def __init__(self, names: frozenset[str], noise: bool, along: Sequence[int] = (), dropout: bool = True) -> None:
        super().__init__()
        self._names, self._noise, self._along, self._dropout = names, noise, tuple(along), dropout

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        dim = kwargs.get("dim", args[1] if len(args) > 1 else None) if name.startswith("cum") else None
        in_rows = type(dim) is int and dim % args[0].ndim > 0 and (len(args[0]), args[0].shape[dim]) == self._along
        if name in self._names and not in_rows:
            raise Declined(MIXES)
        if not self._noise:
            return func(*args, **kwargs)
        if "rand" in name or name in ("uniform_", "normal_", "exponential_", "bernoulli", "multinomial"):
            raise Declined("it draws random numbers", "turn its noise off")
        if name == "dropout" and kwargs.get("p", (*args, 0.5)[1]) and kwargs.get("training", True):
            if not self._dropout:
                raise Declined("it has dropout", "set that to 0")
            if not args[0].requires_grad:
                raise Declined("it has dropout of something that its tokens share", "set that to 0")
            return args[0]  # it treats each element alone
        return func(*args, **kwargs)
