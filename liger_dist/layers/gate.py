"""The gate of MoE experts, fused while their routing and their matrix products stay as they are.

transformers' batched and grouped implementations call the experts' `_apply_gate(gate_up)`. A forward that loops over
the experts, or Llama 4's, spells out `self.act_fn(gate) * up`.
"""

import ast
import inspect
import re
from collections.abc import Callable
from functools import lru_cache, partial
from textwrap import dedent
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.checkpoint import checkpoint

from liger_dist._internals.expert_parallel import dispatchers
from liger_dist._internals.modules import blank, clone_with
from liger_dist._internals.transformers import GATE, experts_implementation
from liger_dist.layers.mlp import ACTIVATIONS, gated_product
from liger_dist.memory.policy import current_policy
from liger_dist.ops._glu import Activation
from liger_dist.patches.fused import FusedModule
from liger_dist.probe.code import class_names, settings_key
from liger_dist.probe.samples import CASES, Case, Comparison, call_traced, judge, sample, steps_of
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard
from liger_dist.state.saved import as_in_first_run

_NAMED_EXPERTS = re.compile(r"Experts$")


class GatedExperts(FusedModule):
    """Their gate is a method, which the code of transformers' experts interface calls."""

    def _new_probe_guard(self, *more: object) -> Guard | None:
        return super()._new_probe_guard(GATE)

    def is_as_probed(self) -> bool:
        """PEFT's adapters are parametrizations for the length of one call, during which no probe finds the weights."""
        return self._is_as_probed if is_parametrized(self.module) else super().is_as_probed()


class FusedGate(GatedExperts):
    """`inline` names the activation child, if forward does nothing but multiply its result."""

    part, label = "mlp", "experts' gate"

    def __init__(self, module: nn.Module, activation: Activation, inline: str | None, bypassed: list[str]) -> None:
        super().__init__(module, bypassed)
        self.form = self.activation, self.inline = activation, inline

    @classmethod
    def of(cls, module: nn.Module) -> "FusedGate | None":
        kind, has_method = type(module), hasattr(type(module), GATE)
        if dispatchers(module):  # whose forward is an exchange of tokens
            return None
        if not (has_method or _NAMED_EXPERTS.search(kind.__name__)) or not getattr(module, "has_gate", True):
            return None
        inside = dict(module.named_children())
        weightless = [name for name, child in inside.items() if next(child.parameters(), None) is None]
        inline = next((name for name in weightless if _only_multiplied(getattr(kind, "forward", None), name)), None)
        if not has_method and inline is None:
            return None
        if GATE in vars(module):
            raise Declined(f"something else has replaced its `{GATE}`")
        used = [name for name in weightless if name in class_names(kind)]
        found = {_activation(module, GATE, used)} if has_method else set()
        found |= {_activation(inside[inline], "forward", [])} if inline else set()
        if len(found) > 1:
            raise Declined("its implementations use different activations")
        return cls(module, found.pop(), inline, used)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if not self.applies() or GATE in vars(module):
            return self.stock(*args, **kwargs)
        # PEFT's adapters are parametrizations for the length of one call, so a recompute would not find them.
        if (policy := current_policy()) is not None and policy.level == "mlp" and not is_parametrized(module):
            policy.reach("mlp")
            # In one piece: nothing has shown that these experts treat each token alone.
            gated = as_in_first_run(self.recompute_guard(), partial(self._gated, module, **kwargs))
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
    """`activation(gate)`, deferred until it is multiplied."""

    def __init__(self, activation: Activation, gate: Tensor) -> None:
        self.activation, self.gate = activation, gate

    def __mul__(self, up: Any) -> Tensor:
        if up is None:  # to `gated_product`, that would mean halves
            return NotImplemented
        return gated_product(self.activation, self.gate, up)

    __rmul__ = __mul__


@lru_cache(maxsize=256)
def _only_multiplied(forward: Any, name: str) -> bool:
    """Whether `forward` uses the child `name` only as in `self.name(gate) * up`, and calls no method of its own."""
    try:
        nodes = list(ast.walk(ast.parse(dedent(inspect.getsource(forward)))))
    except (OSError, TypeError, SyntaxError):
        return False

    def is_child(node: ast.AST) -> bool:
        return isinstance(node, ast.Attribute) and node.attr == name and ast.unparse(node.value) == "self"

    def is_call(node: ast.AST) -> bool:
        return isinstance(node, ast.Call) and is_child(node.func) and len(node.args) == 1 and not node.keywords

    products = [node for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)]
    multiplied = sum(is_call(node.left) != is_call(node.right) for node in products)
    methods = [node.func for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)]
    calls_more = any(ast.unparse(node.value) in ("self", "super()") and node.attr != name for node in methods)
    return 0 < multiplied == sum(map(is_child, nodes)) and not calls_more


def _activation(module: nn.Module, method: str, children: list[str]) -> Activation:
    """The activation with which `_apply_gate` gates one half by the other, or that an activation's `forward` is."""
    formulas = {
        name: partial(_gated, function) if method == GATE else function for name, function in ACTIVATIONS.items()
    }

    def run(case: Case, width: int = 48) -> Comparison:
        x = sample(case.shape(width), 0, case.dtype, spread=True)
        with torch.set_grad_enabled(case.grad):
            trace = Trace((x,))
            return Comparison((x,), (call_traced(trace, clone_with(module, {}, case.training), method, x),), trace)

    def key() -> tuple[object, ...]:
        return method, settings_key(module, *map(module.get_submodule, children)), *steps_of(run)

    def decide() -> Activation:
        runs = [(run(case, width), case.dtype) for case in CASES for width in (48, 74)]
        for name, formula in formulas.items():
            if all(each.equals(formula, dtype) and each.outputs[0].dtype == dtype for each, dtype in runs):
                return name
        raise Declined("its gate is neither SwiGLU nor GeGLU")

    return judge(Guard(module.modules(), method, calls=False), key, decide)


def _gated(activation: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return activation(gate) * up
