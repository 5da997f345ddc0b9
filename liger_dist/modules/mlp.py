"""The forward of a recognised gated MLP."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from liger_dist import ops
from liger_dist.blocks.mlp import in_tiles, whole_mlp
from liger_dist.engines.zero3 import children_muted, under_zero3
from liger_dist.modules.guard import Guarded
from liger_dist.modules.swap import has_hooks, is_sharding_unit
from liger_dist.ops._glu import Activation
from liger_dist.ops._layer import ORDINARY
from liger_dist.ops._linear import linear_is_plain
from liger_dist.ops._order import hand_over
from liger_dist.recognition.probe import DTYPES, RANKS
from liger_dist.recompute.scope import current

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
}


def gated_product(activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`activation(gate) * up`. Without `up`, `gate` holds both, as its halves."""
    plain = type(gate) is Tensor and gate.dtype in DTYPES and not gate.is_nested and (gate.is_cuda or gate.is_cpu)
    if plain and (up is None or (type(up) is Tensor and up.dtype == gate.dtype and up.shape == gate.shape)):
        if activation == "silu":
            return ops.swiglu(gate, up)
        return ops.geglu(gate, up, approximate="tanh" if activation == "gelu_tanh" else "none")
    if up is None:
        gate, up = gate.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


class FusedMlp(Guarded):
    """`down(activation(gate(x)) * up(x))`, where `gate`, `up` and `down` name children.

    `up` is None for a joint projection, and `gate_first` then says that the gate is its first half. With two
    projections it says that stock calls `gate` first, which decides who gets which of LoRA's dropout masks.
    """

    part = "mlp"

    def __init__(
        self,
        module: nn.Module,
        gate: str,
        up: str | None,
        down: str,
        activation: Activation,
        gate_first: bool,
        bypassed: Sequence[str],
    ) -> None:
        super().__init__(module, bypassed)
        self.gate, self.up, self.down = gate, up, down
        self.activation = activation
        self.gate_first = gate_first

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies() or kwargs or len(args) != 1 or type(x := args[0]) is not Tensor or x.dim() not in RANKS:
            return self.stock(*args, **kwargs)
        scope = current()
        if scope is None:
            return self.general(x)
        if (weights := self.bare_weights(x)) is not None:
            output = whole_mlp(scope, x, weights, self.activation, self.gate_first)
            hand_over(self.backward_order(weights), output)
            return output
        if scope.level != "mlp":
            return self.general(x)
        # A child that an engine gathers apart must be called equally often on all ranks, whatever their lengths.
        if any(map(_gathered_apart, list(self.module.modules())[1:])):
            return in_tiles(self.general, x, None)
        return in_tiles(children_muted(self.module)(self.general), x, scope.tile_tokens)

    def bare_weights(self, x: Tensor) -> list[Tensor] | None:
        """The projections' weights, `down` last, if calling the projections would do nothing but multiply by them."""
        weights, autocast = [], torch.is_autocast_enabled(x.device.type)
        for name in (self.gate, self.down) if self.up is None else (self.gate, self.up, self.down):
            child: Any = self.module._modules[name]
            if not bare_linear(child) or child.bias is not None:
                return None
            weight = child.weight
            if type(weight) not in ORDINARY or weight.ndim != 2 or weight.device != x.device:
                return None
            if x.dtype not in DTYPES or not (weight.dtype == x.dtype or (autocast and weight.dtype in DTYPES)):
                return None
            weights.append(weight)
        return weights

    def backward_order(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """`bare_weights` in the reverse of the order in which stock calls the projections."""
        *inward, down = weights
        return [down, *(inward[::-1] if self.gate_first else inward)]

    def general(self, x: Tensor) -> Tensor:
        """The children are called as modules, so adapters, quantised layers and the engines' hooks all run."""
        children: dict[str, Any] = self.module._modules
        if self.up is None:
            gate, up = children[self.gate](x), None
        elif self.gate_first:
            gate, up = children[self.gate](x), children[self.up](x)
        else:
            up, gate = children[self.up](x), children[self.gate](x)
        product = self.product(gate, up)
        if (scope := current()) is not None:
            scope.rebuildable(product, self.product, gate, up)
        return children[self.down](product)

    def product(self, gate: Tensor, up: Tensor | None) -> Tensor:
        """The input of `down`, from the outputs of the projections. A pure function of the two."""
        if up is None and not self.gate_first:
            up, gate = gate.chunk(2, dim=-1)
        return gated_product(self.activation, gate, up)


def bare_linear(module: nn.Module) -> bool:
    """Whether a call of `module` is a matrix product and nothing more."""
    return (
        type(module) is nn.Linear and "forward" not in module.__dict__ and not has_hooks(module) and linear_is_plain()
    )


def _gathered_apart(child: nn.Module) -> bool:
    return under_zero3(child) if "ds_id" in vars(child) else is_sharding_unit(child)
