"""Turn modules that take one input into a projection, or give the reason why not."""

from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from liger_dist._internals.engines import is_fsdp
from liger_dist._internals.modules import children, own_tensor, unwrapped
from liger_dist._internals.parallel import is_tensor_parallel
from liger_dist._internals.peft import FOUR_BIT, LORA, kind_name
from liger_dist._shadow import shadowed
from liger_dist.blocks.four_bit import FourBit
from liger_dist.blocks.lora import Adapted, Adapter
from liger_dist.blocks.projection import Dense, Projection
from liger_dist.memory.cost import Precision
from liger_dist.ops._linear import linear_is_plain
from liger_dist.patches.fused import check_bypass, check_own_code
from liger_dist.patches.patch import Fusion
from liger_dist.probe.mlp import features
from liger_dist.report import Declined


def projection_of(modules: Sequence[nn.Module], dtype: torch.dtype) -> Projection:
    """Raises `Declined` unless calling each module would do just what the projection does."""
    if not linear_is_plain():
        raise Declined("nn.Linear.forward or F.linear has been replaced", "undo that, if it should be fused")
    linears: list[Any] = []
    adapters, states = list[Adapter](), []
    for index, module in enumerate(modules):
        if is_tensor_parallel(module):
            raise Declined("its weights are split among ranks", "its norms, gate and RoPE are fused one by one")
        check_bypass(module)
        if type(module) is not nn.Linear and kind_name(module) in LORA:
            adapters += adapters_of(module, index)
            check_bypass(module := children(module)["base_layer"])
        states.append(None if type(module) is nn.Linear else _quant_state(module, dtype))
        linears.append(module)
    weights, biases = ([own_tensor(linear, name) for linear in linears] for name in ("weight", "bias"))
    dense = weights, biases, int(linears[0].in_features), [int(it.out_features) for it in linears], dtype
    base = Dense(*dense) if all(state is None for state in states) else FourBit(states, *dense)
    return Adapted(base, adapters) if adapters else base


def _quant_state(module: Any, dtype: torch.dtype) -> Any:
    if (name := kind_name(module)) != FOUR_BIT:
        raise Declined(f"a projection is a {name}, with code of its own")
    # FSDP takes the state off the weight, and the module has it too for that reason.
    state = getattr(own_tensor(module, "weight"), "quant_state", None) or module.quant_state
    if state is None:
        raise Declined("a 4-bit projection has not been quantised yet", "move the model to its device")
    if module.compute_dtype not in (None, dtype):
        remedy = "set bnb_4bit_compute_dtype to the type that you train in"
        raise Declined(f"a 4-bit projection computes in {module.compute_dtype}", remedy)
    return state


def active_adapters(module: Any) -> list[str]:
    """Those that a call of one of PEFT's LoRA layers adds. Raises `Declined` unless they are plain LoRA."""
    disabled, merged = module.disable_adapters, module.merged
    if disabled and merged:
        raise Declined("its adapters are both merged and disabled, which PEFT undoes in its forward", "unmerge them")
    known = children(children(module)["lora_A"])
    names = [] if disabled or merged else [it for it in module.active_adapters if it in known]
    for name in names:
        if name in module.lora_variant:
            raise Declined(f"its adapter is a {type(module.lora_variant[name]).__name__}", "plain LoRA is fused")
        if type(scale := module.scaling[name]) is not float and not isinstance(scale, Real):
            raise Declined("its adapter's scale is no plain number")
    return names


def adapters_of(module: Any, output: int) -> Iterator[Adapter]:
    inside = children(module)
    for name in active_adapters(module):
        a, b = children(inside["lora_A"])[name], children(inside["lora_B"])[name]
        dropout = children(inside["lora_dropout"])[name]
        check_bypass(dropout)
        probability = dropout.p * dropout.training if type(dropout) is nn.Dropout else 0
        if type(dropout) not in (nn.Dropout, nn.Identity) or probability >= 1:
            raise Declined("its adapter's dropout is of another kind, or drops everything")
        apart = type(a) is not nn.Linear or type(b) is not nn.Linear
        for linear in map(unwrapped, (a, b)) if apart else (a, b):
            sharded = is_fsdp(linear, "FSDPModule") and type(linear).__bases__[-1] is nn.Linear
            if not (sharded or type(linear) is nn.Linear) or own_tensor(linear, "bias") is not None:
                raise Declined("its adapter has a bias, or is no pair of matrices", "plain LoRA is fused")
            check_own_code([linear], Fusion()) if sharded else check_bypass(linear)  # FSDP2's hooks will run
        of_a, of_b = (None, None) if apart else (own_tensor(a, "weight"), own_tensor(b, "weight"))
        fetch = partial(_fetch, a, b) if apart else None
        yield Adapter(output, a.out_features, of_a, of_b, float(module.scaling[name]), probability, fetch)


def _fetch(a: nn.Module, b: nn.Module, needs_input_grad: bool) -> tuple[Tensor, Tensor]:
    first = weight_by_call(a, needs_input_grad)
    return first, weight_by_call(b, first.requires_grad)


def weight_by_call(module: nn.Module, needs_input_grad: bool = True) -> Tensor:
    """A differentiable copy of a Linear's weight, which an engine may have whole only inside that module's call.

    FSDP2 reduces a unit's gradients when that of its input is ready, or else last of all. Another rank may run the
    module's own code, so the call gets an input that needs a gradient whenever the real one would.
    """
    linear: Any = unwrapped(module)
    inputs = []
    if needs_input_grad and is_fsdp(module, "FSDPModule"):
        inputs.append(torch.zeros((), device=own_tensor(linear, "weight").device, requires_grad=True))
    with shadowed(linear, "forward", lambda *zero: linear.weight + zero[0] if zero else linear.weight.clone()):
        return module(*inputs)


class LinearCost(NamedTuple):
    """Of a linear map that runs its own code, with its adapter if it has one. The last three are bytes a token."""

    inputs: int
    outputs: int
    kept: float = 0  # the adapter's
    copy: float = 0  # of the input, in the adapter's type
    working: float = 0


def linear_costs(module: nn.Module, precision: Precision) -> list[LinearCost]:
    """Of all the linear maps in `module`. LoRA casts its input to the adapter's type, and drops out of that copy."""
    module = unwrapped(module)
    if (sizes := features(module)) is None:
        return [cost for child in module.children() for cost in linear_costs(child, precision)]
    adapters = [it for it in list(module.modules())[1:] if (own := features(it)) and min(own) < min(sizes)]
    if not adapters:
        return [LinearCost(*sizes)]
    stored = getattr(own_tensor(unwrapped(adapters[0]), "weight"), "dtype", precision.dtype).itemsize
    size = precision.compute if precision.autocast else stored
    kept, working = min(features(adapters[0]) or ()) * size, 2 * max(sizes) * stored
    if any(isinstance(each, nn.Dropout) and each.p for each in module.modules()):
        return [LinearCost(*sizes, kept + sizes[0] * (size + (1 if precision.cuda else stored)), 0, working)]
    return [LinearCost(*sizes, kept, sizes[0] * size * (stored != precision.compute), working)]
