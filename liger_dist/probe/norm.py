"""Recognise RMSNorm, LayerNorm, GroupNorm and DyT."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from numbers import Integral
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from liger_dist import ops
from liger_dist._internals.modules import buffers, children, clone_with, parameters, whole_shape
from liger_dist.probe.code import class_names, settings_key
from liger_dist.probe.samples import CASES, Case, Run, call, judge, sample, takes_one_tensor
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard

_TELLTALES = frozenset(("rsqrt", "sqrt", "pow", "norm", "layer_norm", "rms_norm", "group_norm", "tanh"))
_NAMED_A_NORM = re.compile(r"(Norm(Gated|1P)?|DyT|DynamicTanh)$")
_OTHER_WIDTHS = (37, 48)
_MAX_WIDTH = 1 << 17


@dataclass(frozen=True)
class NormFormula:
    """A pure function of its tensors, autocast or not: `(x, weight, bias)`, and for DyT `(x, weight, bias, alpha)`.

    A norm that has no bias, or neither weight nor bias, leaves them out.
    """

    kind: Literal["rms", "layer", "group", "dyt"]
    eps: float = 0.0
    offset: float = 0.0
    cast: Literal["before", "after"] = "after"
    groups: int = 1
    dtype: torch.dtype | None = None  # of the result

    def __call__(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, alpha: Tensor | None = None
    ) -> Tensor:
        if self.cast == "after" and self.dtype == torch.float32:
            x = x.float()  # as autocast does for PyTorch's own norms
        if self.kind == "rms":
            y = ops.rms_norm(x, weight, self.eps, offset=self.offset, cast=self.cast)
        elif self.kind == "layer":
            y = ops.layer_norm(x, weight, bias, self.eps)
        elif self.kind == "group":
            y = ops.group_norm(x, self.groups, weight, bias, self.eps)
        else:
            assert alpha is not None and weight is not None
            y = ops.dyt(x, alpha, weight, bias)
        return y if self.dtype in (None, y.dtype) else y.to(self.dtype)


def may_be_norm(module: nn.Module) -> bool:
    return not children(module) and bool(_TELLTALES & class_names(type(module)))


def recognise_norm(module: nn.Module) -> tuple[NormFormula, tuple[str, ...], int | None] | None:
    """Its formula, the attributes that hold its parameters, and its only width. None for a module of another kind."""
    # The name decides only whether a refusal is worth a line in the report.
    named = not children(module) and _NAMED_A_NORM.search(type(module).__name__)
    try:
        probe = _Probe(module) if named or may_be_norm(module) else None
        return None if probe is None else judge(Guard([module], calls=False), probe.key, probe.decide)
    except Declined:
        if named:
            raise
        return None


class _Probe:
    def __init__(self, module: nn.Module) -> None:
        if not takes_one_tensor(type(module).forward):
            raise Declined("it takes more than one input")
        self.module = module
        state = {**parameters(module), **buffers(module), **vars(module)}  # FSDP1 keeps weights as plain attributes
        self.shapes = {
            name: whole_shape(tensor)
            for name in sorted(class_names(type(module)) & state.keys())
            if isinstance(tensor := state[name], Tensor)
        }
        declared = state.get("normalized_shape", state.get("num_channels", ()))
        declared = tuple(declared) if isinstance(declared, tuple | list) else (declared,)
        if len(self.shapes) > 3 or any(len(shape) > 1 for shape in (declared, *self.shapes.values())):
            raise Declined("its weights are not one value for each feature")
        widths = declared or [shape[0] for shape in self.shapes.values() if shape]
        # A shard of FSDP1's can have any length. Only a norm that takes every width is then matched.
        self.width = int(max(widths)) if widths and 1 < max(widths) <= _MAX_WIDTH else _OTHER_WIDTHS[0]
        self.groups = int(state["num_groups"]) if isinstance(state.get("num_groups"), Integral) else None

    def run(self, case: Case, width: int, names: tuple[str, ...]) -> Run:
        x = sample(case.shape(width), 0, case.dtype, spread=True)
        given = x.movedim(-1, 1).contiguous() if self.groups else x  # results are compared with the features last
        tensors = {
            name: sample(shape if shape in ((), (1,)) and len(self.shapes) == 3 else (width,), seed, case.dtype)
            for seed, (name, shape) in enumerate(self.shapes.items(), start=1)
        }
        with torch.set_grad_enabled(case.grad):
            trace = Trace((given, *tensors.values()))
            y = call(trace, clone_with(self.module, tensors, case.training), "forward", given)
        y = y.movedim(1, -1) if self.groups and isinstance(y, Tensor) and y.dim() > 1 else y
        return Run((x, *(tensors[name] for name in names)), (y,), trace)

    def key(self) -> tuple[object, ...]:
        steps = [tuple(self.run(Case(training=mode), self.width, ()).trace.steps) for mode in (True, False)]
        return "norm", settings_key(self.module), self.width, tuple(self.shapes.items()), *steps

    def decide(self) -> tuple[NormFormula, tuple[str, ...], int | None]:
        for names in permutations(self.shapes):
            first = self.run(Case(), self.width, names)
            for formula in self.formulas(first):
                if first.equals(partial(_exact, formula)):
                    if not all(self.holds(formula, names, case, self.width) for case in CASES):
                        raise Declined("its formula changes with the mode, or with the rank or type of its input")
                    return self.with_cast(formula, names), names, self.only_width(formula, names)
        raise Declined("it computes none of RMSNorm, LayerNorm, GroupNorm and DyT")

    def formulas(self, run: Run) -> Iterator[NormFormula]:
        count = len(self.shapes)
        if count == 3:
            if run.inputs[1].shape == run.inputs[2].shape and run.inputs[3].numel() == 1:
                yield NormFormula("dyt")
            return
        # Largest first, or 0 would pass for a tiny eps. The last is what `nn.RMSNorm(eps=None)` means.
        for eps in (
            *sorted((c for c in run.trace.constants if 0 <= c < 1), reverse=True),
            torch.finfo(torch.float32).eps,
        ):
            if self.groups and self.width % self.groups == 0:
                yield NormFormula("group", eps, groups=self.groups)
            elif not self.groups:
                yield NormFormula("layer", eps)
                yield from (NormFormula("rms", eps, offset) for offset in (0.0, 1.0)[: count + 1] if count < 2)

    def holds(self, formula: NormFormula, names: tuple[str, ...], case: Case, width: int) -> bool:
        if formula.kind == "group" and case.rank == 2:  # groups of one or two values are all rounding error
            return True
        return self.run(case, width, names).equals(partial(_exact, formula), case.dtype)

    def only_width(self, formula: NormFormula, names: tuple[str, ...]) -> int | None:
        try:
            if not self.groups and all(self.holds(formula, names, Case(), width) for width in _OTHER_WIDTHS):
                return None
        except Declined:
            pass
        return self.width

    def with_cast(self, formula: NormFormula, names: tuple[str, ...]) -> NormFormula:
        """Llama rounds before it multiplies by the weight and Gemma after. Take the order that is closer in bf16."""
        if formula.kind != "rms" or not names:
            return formula
        run = self.run(Case(dtype=torch.bfloat16), self.width, names)
        x, weight = (tensor.float() for tensor in run.inputs)
        unit, scale = _exact(formula, x), formula.offset + weight
        before, after = ((y.bfloat16() != run.outputs[0]).sum() for y in (unit.bfloat16() * scale, unit * scale))
        return replace(formula, cast="before" if before < after else "after")


def _exact(
    formula: NormFormula,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: Tensor | None = None,
) -> Tensor:
    if formula.kind == "group":
        return F.group_norm(x.movedim(-1, 1), formula.groups, weight, bias, formula.eps).movedim(1, -1)
    if alpha is not None:
        y = torch.tanh(alpha * x)
    else:
        x = x - x.mean(-1, keepdim=True) if formula.kind == "layer" else x
        y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + formula.eps)
    y = y if weight is None else y * (formula.offset + weight)
    return y if bias is None else y + bias
