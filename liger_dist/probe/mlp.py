"""Recognise MLPs: SwiGLU and GeGLU, with two projections going in or a joint one, and the ungated squared ReLU."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from liger_dist._internals.modules import children, clone_with, own_tensor
from liger_dist._internals.parallel import is_tensor_parallel, local_shape
from liger_dist.ops._glu import Activation
from liger_dist.probe.code import class_names, settings_key
from liger_dist.probe.samples import CASES, Case, Run, call, judge, sample, takes_one_tensor
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard

_NAMED_AN_MLP = re.compile(r"mlp|feedforward|ffn|glu|gated|expert", re.IGNORECASE)
_NAMED_GATED = re.compile(r"(moe|glu|gatedact)$", re.IGNORECASE)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
}


class MlpForm(NamedTuple):
    """`down(activation(gate(x)) * up(x))`, or with no activation `down(relu(up(x))²)`, by the children's names."""

    in_proj: tuple[str, ...]  # gate and up in the order of their calls, or the one whose halves they are
    down: str
    activation: Activation | None
    gate_first: bool
    bypassed: tuple[str, ...]


def recognise_mlp(module: nn.Module) -> MlpForm | None:
    """None for a module of another kind."""
    if not 2 <= len(children(module)) <= 8:
        return None
    widths = {name: found for name, child in children(module).items() if (found := features(child))}
    gated = _could_be_gated(list(widths.values()))
    try:
        probe = _Probe(module, widths, gated) if gated or _could_be_squared_relu(module, widths) else None
        if probe is None:
            return None
        guard = Guard([module, *(it for child in probe.others.values() for it in child.modules())], calls=False)
        return judge(guard, probe.key, probe.decide)._replace(bypassed=tuple(probe.others))
    except Declined:
        # The name decides only whether a refusal is worth a line in the report.
        if gated and _NAMED_AN_MLP.search(type(module).__name__):
            raise
        return None


def unknown_form(module: nn.Module) -> str | None:
    """For a module that no recogniser has claimed: a line for the report, if it looks like a gated MLP or experts."""
    if _NAMED_GATED.search(type(module).__name__) and any(map(_is_activation, module.children())):
        return "its activation stands in no form of gated MLP or experts that we recognise"
    return None


def _is_activation(child: nn.Module) -> bool:
    return next(child.parameters(), None) is None and bool(class_names(type(child)) & {"silu", "gelu"})


def features(child: nn.Module | None) -> tuple[int, int] | None:
    """The features in and out of a Linear, of an adapter or quantised layer that stands for one, or of a Conv1D."""
    if child is not None and is_tensor_parallel(child) and isinstance(own_tensor(child, "weight"), Tensor):
        return local_shape(own_tensor(child, "weight"))[::-1][:2]  # type: ignore[return-value]
    for names in (("in_features", "out_features"), ("nx", "nf")):
        inner, outer = (getattr(child, name, None) for name in names)
        if isinstance(inner, Integral) and isinstance(outer, Integral):
            return int(inner), int(outer)
    return None


def _could_be_gated(widths: list[tuple[int, int]]) -> bool:
    if len(widths) == 2:
        return widths[0][1] == 2 * widths[1][0] or widths[1][1] == 2 * widths[0][0]
    return len(widths) == 3 and any(
        widths[i - 1] == widths[i - 2] and widths[i - 1][1] == widths[i][0] for i in range(3)
    )


def _could_be_squared_relu(module: nn.Module, widths: dict[str, tuple[int, int]]) -> bool:
    pairs = list(widths.values())
    if len(pairs) != 2 or pairs[0] != pairs[1][::-1]:
        return False
    others = [child for name, child in children(module).items() if name not in widths and child is not None]
    return any("relu" in class_names(type(part)) for part in (module, *others))


class _Probe:
    """Each projection is replaced by a function that notes its input and returns a random tensor."""

    def __init__(self, module: nn.Module, widths: dict[str, tuple[int, int]], gated: bool) -> None:
        if not takes_one_tensor(type(module).forward):
            raise Declined("it takes more than one input")
        self.module, self.widths, self.gated = module, widths, gated
        self.others = {
            name: child for name, child in children(module).items() if name not in widths and child is not None
        }
        for name, child in self.others.items():
            if next(child.parameters(), None) is not None:
                raise Declined(f"its child `{name}` has weights, and is no projection")
        self.order: list[str] = []

    def run(self, case: Case, x_dtype: torch.dtype | None = None, *, rows: bool = True) -> Run:
        """Inputs: x, then what each projection returned. Outputs: what each was given, then the module's result."""

        def draw(width: int, seed: int, dtype: torch.dtype) -> Tensor:
            return sample(case.shape(width) if rows else (1, 1, width), seed, dtype, spread=True)

        def project(name: str, x: Tensor) -> Tensor:
            trace.note(name, x)
            calls.append((name, x))
            return results[name]

        calls: list[tuple[str, Tensor]] = []
        x = draw(self.input_width(), 0, x_dtype or case.dtype)
        results = {name: draw(self.widths[name][1], seed, case.dtype) for seed, name in enumerate(self.widths, 1)}
        copy = clone_with(self.module, {name: partial(project, name) for name in results}, case.training)
        with torch.set_grad_enabled(case.grad):
            visible = {width for pair in self.widths.values() for width in pair}
            trace = Trace((x, *results.values()), visible, relu=not self.gated)
            y = call(trace, copy, "forward", x)
        order = [name for name, _ in calls]
        if sorted(order) != sorted(results) or order != (self.order or order):
            raise Declined("it does not call each of its projections once")
        self.order = order
        return Run((x, *(results[name] for name in order)), (*(given for _, given in calls), y), trace)

    def input_width(self) -> int:
        pairs = list(self.widths.values())
        if not self.gated:
            return min(pairs[0])
        if len(pairs) == 3:
            return max(pairs, key=pairs.count)[0]
        return pairs[0][0] if pairs[0][1] == 2 * pairs[1][0] else pairs[1][0]

    def key(self) -> tuple[object, ...]:
        steps = [tuple(self.run(Case(training=mode), rows=False).trace.steps) for mode in (True, False)]
        return "mlp", settings_key(self.module, *self.others.values()), tuple(self.widths.items()), *steps

    def decide(self) -> MlpForm:
        first = self.run(Case())
        *ins, down = self.order
        fits = len({self.widths[name] for name in ins}) == 1 and self.widths[ins[0]][1] * len(ins) % 2 == 0
        forms: Iterable[tuple[Activation | None, bool]] = product(ACTIVATIONS, (True, False)) if fits else ()
        for activation, gate_first in forms if self.gated else [(None, True)]:
            formula = partial(_exact, activation, gate_first)
            if not first.equals(formula):
                continue
            if not all(self.run(case).equals(formula, case.dtype) for case in CASES):
                raise Declined("its formula changes with the mode, or with the rank or type of its input")
            # As under autocast: the projections return a narrower type than they were given.
            mixed = self.run(Case(dtype=torch.bfloat16), torch.float32)
            if [y.dtype for y in mixed.outputs] != [torch.float32] * len(ins) + [torch.bfloat16] * 2:
                raise Declined("it casts what goes into or comes out of a projection")
            return MlpForm(tuple(ins), down, activation, gate_first, ())
        raise Declined("it computes neither SwiGLU nor GeGLU")


def _exact(activation: Activation | None, gate_first: bool, x: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
    *ins, y = results
    if activation is None:
        return x, ins[0].relu().square(), y
    halves = ins if len(ins) == 2 else ins[0].chunk(2, dim=-1)
    gate, up = halves if gate_first else reversed(halves)
    return (*(x for _ in ins), ACTIVATIONS[activation](gate) * up, y)
