"""Fuse the gate activation of MoE experts. Their routing and their matrix products stay as they are.

transformers' batched and grouped implementations call the experts' `_apply_gate(gate_up)`. A forward that loops over
the experts, or Llama 4's, spells out `self.act_fn(gate) * up`. Each is shadowed while the module runs.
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
from torch.utils.checkpoint import checkpoint

from liger_dist.modules.guard import Guarded, class_names, settings_key
from liger_dist.modules.mlp import ACTIVATIONS, gated_product
from liger_dist.modules.swap import Swap
from liger_dist.ops._glu import Activation
from liger_dist.recognition.probe import CASES, Case, Run, call, judge, sample, twin
from liger_dist.recognition.trace import Declined, Trace
from liger_dist.recompute.scope import current

_GATE = "_apply_gate"
_NAMED_EXPERTS = re.compile(r"Experts$")


def recognise(module: nn.Module) -> Swap | str | None:
    """The forward of gated experts, the reason why they are left alone, or None for a module of another kind."""
    cls = type(module)
    has_method = hasattr(cls, _GATE)
    if not (has_method or _NAMED_EXPERTS.search(cls.__name__)) or not getattr(module, "has_gate", True):
        return None
    children = {name: child for name, child in module._modules.items() if child is not None}
    weightless = [name for name, child in children.items() if next(child.parameters(), None) is None]
    inline = next((name for name in weightless if _only_multiplied(getattr(cls, "forward", None), name)), None)
    if not has_method and inline is None:
        return None
    try:
        if _GATE in vars(module):
            raise Declined(f"something else has replaced its `{_GATE}`")
        used = [name for name in weightless if name in class_names(cls)]
        found = {_activation(module, _GATE, used)} if has_method else set()
        found |= {_activation(children[inline], "forward", [])} if inline else set()
        if len(found) > 1:
            raise Declined("its implementations use different activations")
        return FusedExperts(module, found.pop(), inline, used)
    except Declined as reason:
        return str(reason)


class FusedExperts(Guarded):
    """`inline` names the activation child, if forward does nothing but multiply its result."""

    part = "mlp"

    def __init__(self, module: nn.Module, activation: Activation, inline: str | None, bypassed: list[str]) -> None:
        super().__init__(module, bypassed)
        self.activation = activation
        self.inline = inline

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies() or _GATE in vars(self.module):
            return self.stock(*args, **kwargs)
        if (scope := current()) is not None and scope.level == "mlp":
            # In one piece: nothing has shown that these experts treat each token alone.
            return checkpoint(partial(self._gated, **kwargs), *args, use_reentrant=False)
        return self._gated(*args, **kwargs)

    def _gated(self, *args: Any, **kwargs: Any) -> Any:
        state, shadows = vars(self.module), dict[str, Any]()
        own_code = True
        if hasattr(type(self.module), _GATE):
            shadows[_GATE] = partial(gated_product, self.activation)
            own_code = getattr(state.get("config"), "_experts_implementation", None) in (None, "eager")
        if self.inline and own_code:
            shadows[self.inline] = partial(_Activated, self.activation)
        state.update(shadows)
        try:
            return self.stock(*args, **kwargs)
        finally:
            for name in shadows:
                state.pop(name, None)


class _Activated:
    """`activation(gate)`, put off until it is multiplied."""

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
        name: partial(_gated, function) if method == _GATE else function for name, function in ACTIVATIONS.items()
    }

    def run(case: Case, width: int = 48) -> Run:
        x = sample(case.shape(width), 0, case.dtype, spread=True)
        with torch.set_grad_enabled(case.grad):
            trace = Trace((x,))
            return Run((x,), (call(trace, twin(module, {}, case.training), method, x),), trace)

    def key() -> tuple[object, ...]:
        steps = [tuple(run(Case(training=mode)).trace.steps) for mode in (True, False)]
        return method, settings_key(module, *map(module.get_submodule, children)), *steps

    def decide() -> Activation:
        runs = [(run(case, width), case.dtype) for case in CASES for width in (48, 74)]
        for name, formula in formulas.items():
            if all(each.equals(formula, dtype) and each.outputs[0].dtype == dtype for each, dtype in runs):
                return name
        raise Declined("its gate is neither SwiGLU nor GeGLU")

    return judge(key, decide)


def _gated(activation: Callable[[Tensor], Tensor], gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return activation(gate) * up
