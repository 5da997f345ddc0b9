"""MoE experts with their gate fused. Their routing and their matrix products stay as they are."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.checkpoint import checkpoint

from liger_dist._internals.modules import blank
from liger_dist._internals.transformers import GATE, experts_implementation
from liger_dist.memory.policy import current_policy
from liger_dist.modules.mlp import gated_product
from liger_dist.ops._glu import Activation
from liger_dist.patches.fused import FusedModule
from liger_dist.probe.gate import recognise_gate
from liger_dist.state.guard import Guard
from liger_dist.state.saved import as_in_first_run


class GatedExperts(FusedModule):
    """Their gate is a method, which the code of transformers' experts interface calls."""

    def _new_guard(self, *more: object) -> Guard | None:
        return super()._new_guard(GATE)

    def is_as_probed(self) -> bool:
        """PEFT's adapters are parametrizations for the length of one call, during which no probe finds the weights."""
        return self._is_as_probed if is_parametrized(self.module) else super().is_as_probed()


class FusedGate(GatedExperts):
    """`inline` names the activation child, if forward does nothing but multiply its result."""

    part = "mlp"

    def __init__(self, module: nn.Module, activation: Activation, inline: str | None, bypassed: list[str]) -> None:
        super().__init__(module, bypassed)
        self.activation, self.inline = activation, inline

    @classmethod
    def of(cls, module: nn.Module) -> "FusedGate | None":
        found = recognise_gate(module)
        return None if found is None else cls(module, *found)

    def recognised(self) -> object:
        return self.activation, self.inline

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if not self.applies() or GATE in vars(module):
            return self.stock(*args, **kwargs)
        # PEFT's adapters are parametrizations for the length of one call, so a recompute would not find them.
        if (policy := current_policy()) is not None and policy.level == "mlp" and not is_parametrized(module):
            policy.reach("mlp")
            # In one piece: nothing has shown that these experts treat each token alone.
            gated = as_in_first_run(self.guard(exact=False), partial(self._gated, module, **kwargs))
            return checkpoint(gated, *args, use_reentrant=False)
        return self._gated(module, *args, **kwargs)

    def _gated(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """The class's forward runs on a shallow copy, which has the fused gate for this call alone."""
        state, stand_ins = dict(vars(module)), dict[str, Any]()
        if hasattr(type(module), GATE):
            stand_ins[GATE] = partial(gated_product, self.activation)
        if self.inline and (not stand_ins or experts_implementation(state.get("config")) == "eager"):
            stand_ins[self.inline] = partial(_Activated, self.activation)
        copy = blank(module)
        vars(copy).update(state, **stand_ins)
        result = type(module).forward(copy, *args, **kwargs)
        written = {
            name: it for name, it in vars(copy).items() if name not in stand_ins and state.get(name, copy) is not it
        }
        vars(module).update(written)
        return result


class _Activated:
    """`activation(gate)`, put off until it is multiplied."""

    def __init__(self, activation: Activation, gate: Tensor) -> None:
        self.activation, self.gate = activation, gate

    def __mul__(self, up: Any) -> Tensor:
        if up is None:  # to `gated_product`, that would mean halves
            return NotImplemented
        return gated_product(self.activation, self.gate, up)

    __rmul__ = __mul__
