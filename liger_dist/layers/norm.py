"""Norms: RMSNorm and LayerNorm as a block, and those, GroupNorm and DyT as a patch of their own."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations, product
from numbers import Integral
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from liger_dist import ops
from liger_dist._internals.autograd import keeps_order
from liger_dist._internals.modules import buffers, children, clone_with, own_tensor, parameters, whole_shape
from liger_dist.layers.weights import BackwardRun, Block, Planning, Run, Slot
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import current_policy
from liger_dist.ops._dispatch import KERNEL_DTYPES, autocast_dtype
from liger_dist.ops._layer import ORDINARY
from liger_dist.ops._norm import NormSettings, grouped_rms_norm, norm_backward, norm_formula, norm_forward
from liger_dist.ops._sink import set_gradient_order
from liger_dist.patches.fused import FusedModule, fused_patch
from liger_dist.probe.code import class_names, settings, settings_key
from liger_dist.probe.samples import (
    CASES,
    RANKS,
    Case,
    Comparison,
    call_traced,
    isolated,
    judge,
    matching,
    sample,
    steps_of,
    takes_one_tensor,
)
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard, outcome_of

# Without kernels: the fp32 tensors that the PyTorch path's backward holds at once, for RMSNorm and for LayerNorm.
_TEMPORARIES = 7, 5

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
    bias_first: bool = False  # whether in stock the bias gets its gradient before the weight

    def __call__(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, alpha: Tensor | None = None
    ) -> Tensor:
        if self.cast == "after" and self.dtype == torch.float32:
            x = x.float()  # as autocast does for PyTorch's own norms
        if self.kind == "rms" and self.groups > 1:
            y = grouped_rms_norm(x, self.groups, weight, self.eps, self.offset, self.cast)
        elif self.kind == "rms":
            y = ops.rms_norm(x, weight, self.eps, offset=self.offset, cast=self.cast)
        elif self.kind == "layer":
            y = ops.layer_norm(x, weight, bias, self.eps)
        elif self.kind == "group":
            y = ops.group_norm(x, self.groups, weight, bias, self.eps)
        else:
            assert alpha is not None and weight is not None
            y = ops.dyt(x, alpha, weight, bias)
        if self.bias_first:
            set_gradient_order((bias, weight), y)
        return y if self.dtype in (None, y.dtype) else y.to(self.dtype)

    def exact(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, alpha: Tensor | None = None
    ) -> Tensor:
        """In plain PyTorch, with the features last."""
        if self.kind == "group":
            return F.group_norm(x.movedim(-1, 1), self.groups, weight, bias, self.eps).movedim(1, -1)
        if alpha is not None:
            y = torch.tanh(alpha * x)
        else:
            x = x - x.mean(-1, keepdim=True) if self.kind == "layer" else x
            parts = x.unflatten(-1, (self.groups, -1))
            y = (parts * torch.rsqrt(parts.square().mean(-1, keepdim=True) + self.eps)).flatten(-2)
        y = y if weight is None else y * (self.offset + weight)
        return y if bias is None else y + bias


class Norm(Block):
    """RMSNorm or LayerNorm on rows, outside autograd."""

    def __init__(self, weight: Slot, bias: Slot, settings: NormSettings, bias_first: bool = False) -> None:
        self.weight, self.bias, self.settings = weight, bias, settings
        self.slots = (bias, weight) if bias_first else (weight, bias)

    def forward(
        self, run: Run, x: Tensor, dtype: torch.dtype, residual: Tensor | None = None, casts: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual` in `dtype`, and that sum. With `casts` the first goes to a GEMM in FP8."""
        weight, bias = run.weights[self.weight], run.weights[self.bias]
        out, total = norm_forward(x, weight, bias, residual, self.settings, dtype, casts)
        return out, x if total is None else total

    def backward(
        self,
        run: BackwardRun,
        grad: Tensor,
        x: Tensor,
        needs_input_grad: bool,
        residual_grad: Tensor | None = None,
        casts: bool = False,
    ) -> Any:
        """The gradient of `x`, with `residual_grad` added, if that is needed."""
        needs = needs_input_grad, run.trained[self.weight], run.trained[self.bias]
        if not any(needs):
            return None
        weight, bias = run.weights[self.weight], run.weights[self.bias]
        residual_grad = residual_grad if needs_input_grad else None
        of_x, of_weight, of_bias = norm_backward(grad, residual_grad, x, weight, bias, needs, self.settings, casts)
        run.sink.add(weight, of_weight)
        run.sink.add(bias, of_bias)
        return of_x

    def formula(self, run: Run, x: Tensor) -> Tensor:
        return norm_formula(self.settings, x, run.weights[self.weight], run.weights[self.bias])


def norm_cost(width: int, size: int, output: int, precision: Precision, centred: bool) -> Part:
    """It keeps its input, of `size` bytes an element. `output` bytes a token are rebuilt for whoever saves them."""
    return Part(width * size, output, 0 if precision.kernels else 4 * _TEMPORARIES[centred] * width)


class FusedNorm(FusedModule):
    """`names` are the attributes that hold the formula's parameters. `width` is None if the module takes any."""

    part, label = "norm", "norms"

    def __init__(self, module: nn.Module, formula: NormFormula, names: tuple[str, ...], width: int | None) -> None:
        super().__init__(module)
        self.form = self.formula, self.names, self.width = formula, names, width
        self._forms: dict[tuple[Any, ...], NormFormula | None] = {}

    @classmethod
    def of(cls, module: nn.Module) -> "FusedNorm | None":
        # The name decides only whether a refusal is worth a line in the report.
        named = not children(module) and _NAMED_A_NORM.search(type(module).__name__)
        if takes_gate(module) or not (named or may_be_norm(module)):
            return None
        try:
            probe = _Probe(module)
            found = judge(Guard([module], calls=False), probe.key, probe.decide)
        except Declined:
            if named:
                raise
            return None
        return cls(module, *found)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies() or (self.formula.kind == "dyt" and not keeps_order()):
            return self.stock(*args, **kwargs)
        if kwargs or len(args) != 1 or type(x := args[0]) is not Tensor or x.dim() not in RANKS:
            return self.unusual(*args, **kwargs)
        parameters: list[Any] = [getattr(self.module, name, None) for name in self.names]
        formula = self.formula_for(x, parameters)
        if formula is None:
            return self.unusual(x) if x.numel() else self.stock(x)
        output = formula(x, *parameters)
        if (policy := current_policy()) is not None and x.dim() < 4:  # a per-head norm feeds RoPE, which saves nothing
            if policy.level != "layer" and dist.is_initialized():  # an engine may free the weights before the rebuild
                parameters = [parameter.detach().clone() for parameter in parameters]
            policy.rebuildable(output, formula, x, *parameters)
        return output

    def formula_for(self, x: Tensor, parameters: list[Any]) -> NormFormula | None:
        """The formula with stock's result type for these tensors, or None if stock has to run."""
        if any(type(parameter) not in ORDINARY for parameter in parameters):  # a DTensor, say
            return None
        if not (x.is_cuda or x.is_cpu) or x.is_nested or not x.numel():
            return None
        width = x.shape[1 if self.formula.kind == "group" else -1]
        form = (x.device, x.dtype, width, autocast_dtype(x), *[(p.device, p.dtype, p.shape) for p in parameters])
        if form not in self._forms:
            self._forms[form] = isolated(self._learn, x, width, parameters, form[3])
        return self._forms[form]

    def _learn(
        self, x: Tensor, width: int, parameters: list[Tensor], autocast: torch.dtype | None
    ) -> NormFormula | None:
        if self.width not in (None, width) or any(parameter.shape != (width,) for parameter in parameters[:2]):
            return None
        if any(tensor.dtype not in KERNEL_DTYPES or tensor.device != x.device for tensor in (x, *parameters)):
            return None
        # Autocast's rules differ by device and by release, so stock is asked, on the device and on two rows.
        with torch.no_grad(), torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            dtype = type(self.module).forward(self.module, x.new_ones(2, width)).dtype
        return replace(self.formula, dtype=dtype, bias_first=self.bias_first(parameters, width))

    def bias_first(self, parameters: list[Tensor], width: int) -> bool:
        return len(parameters) == 2 and isolated(self._try_order, parameters[0].dtype, width)

    def _try_order(self, dtype: torch.dtype, width: int) -> bool:
        """Stock is asked on the CPU, since a GPU's one thread for backward may be waiting for the answer."""
        ones = partial(torch.ones, dtype=dtype, device="cpu", requires_grad=True)
        weight, bias = ones(width), ones(width)
        bias_is_done: list[bool] = []
        weight.register_post_accumulate_grad_hook(lambda _: bias_is_done.append(bias.grad is not None))
        copy = clone_with(self.module, dict(zip(self.names, (weight, bias), strict=True)), True)
        type(copy).forward(copy, ones(2, width)).sum().backward()
        return bias_is_done[0]

    def cost(self, width: int, precision: Precision) -> Part:
        return norm_cost(width, precision.stream, width * precision.stream, precision, self.formula.kind == "layer")


def norm_of(module: nn.Module, planning: Planning, width: int, keeps_type: bool = False) -> Norm:
    """Raises `Declined` unless calling `module` does just what the block does, and with `keeps_type` widens nothing."""
    patch, x = fused_patch(module, FusedNorm, planning.config), planning.x
    formula, tensors = patch.formula, [own_tensor(module, name) for name in patch.names]
    if formula.kind not in ("rms", "layer") or formula.groups > 1:
        raise Declined("a norm is neither RMSNorm nor LayerNorm of whole rows")
    weight, bias = (planning.weight(module, name, (width,), casts=True) for name in (*patch.names, "", "")[:2])
    if tensors and tensors[0] is None:
        raise Declined("a norm has lost its weight since `apply`", "call `apply` again")
    if patch.width not in (None, width):
        raise Declined("a norm is made for another width")
    present = [tensor for tensor in tensors if tensor is not None]
    if keeps_type and x is not None and x.dtype != torch.float32:
        found = patch.formula_for(x, present)
        if found is None or found.dtype != x.dtype:
            raise Declined("its last norm widens the stream's type")
    of_kernel = formula.eps, formula.offset, formula.kind == "layer", formula.cast == "before"
    return Norm(weight, bias, of_kernel, x is not None and patch.bias_first(present, width))


def may_be_norm(module: nn.Module) -> bool:
    return not children(module) and bool(_TELLTALES & class_names(type(module)))


def group_counts(module: nn.Module, width: int) -> list[int]:
    """The numbers of groups into which it may divide a row: a setting may be that number, or a group's size."""
    numbers = [it for it in settings(module).values() if type(it) is int and it > 0 and width % it == 0]
    return sorted({1, *numbers, *(width // it for it in numbers)})


def takes_gate(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(getattr(type(module), "forward", takes_gate)), "__code__", None)
    return code is not None and code.co_varnames[: code.co_argcount][2:] == ("gate",)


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

    def run(self, case: Case, width: int, names: tuple[str, ...]) -> Comparison:
        x = sample(case.shape(width), 0, case.dtype, spread=True)
        given = x.movedim(-1, 1).contiguous() if self.groups else x  # results are compared with the features last
        tensors = {
            name: sample(shape if shape in ((), (1,)) and len(self.shapes) == 3 else (width,), seed, case.dtype)
            for seed, (name, shape) in enumerate(self.shapes.items(), start=1)
        }
        with torch.set_grad_enabled(case.grad):
            trace = Trace((given, *tensors.values()))
            y = call_traced(trace, clone_with(self.module, tensors, case.training), "forward", given)
        y = y.movedim(1, -1) if self.groups and isinstance(y, Tensor) and y.dim() > 1 else y
        return Comparison((x, *(tensors[name] for name in names)), (y,), trace)

    def key(self) -> tuple[object, ...]:
        steps = steps_of(partial(self.run, width=self.width, names=()))
        return "norm", settings_key(self.module), self.width, tuple(self.shapes.items()), steps

    def decide(self) -> tuple[NormFormula, tuple[str, ...], int | None]:
        # At rank 2 GroupNorm's groups may have one or two values, which are all rounding error.
        cases = [case for case in CASES if case.rank > 2 or not self.groups]
        for names in permutations(self.shapes):
            run = partial(self.run, width=self.width, names=names)
            if formula := matching(run, self.formulas(run(Case())), NormFormula.exact, cases):
                return self.with_cast(formula, names), names, self.only_width(formula, names)
        raise Declined("it computes none of RMSNorm, LayerNorm, GroupNorm and DyT")

    def formulas(self, run: Comparison) -> Iterator[NormFormula]:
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
                offsets = (0.0, 1.0)[: count + 1] if count < 2 else ()
                for groups, offset in product(group_counts(self.module, self.width), offsets):
                    yield NormFormula("rms", eps, offset, groups=groups)

    def only_width(self, formula: NormFormula, names: tuple[str, ...]) -> int | None:
        runs = (outcome_of(self.run, Case(), width, names) for width in _OTHER_WIDTHS)
        has_groups = self.groups or formula.groups > 1
        takes_any = not has_groups and all(type(it) is Comparison and it.equals(formula.exact) for it in runs)
        return None if takes_any else self.width

    def with_cast(self, formula: NormFormula, names: tuple[str, ...]) -> NormFormula:
        """Llama rounds before it multiplies by the weight and Gemma after. Take the order that is closer in bf16."""
        if formula.kind != "rms" or not names:
            return formula
        run = self.run(Case(dtype=torch.bfloat16), self.width, names)
        x, weight = (tensor.float() for tensor in run.inputs)
        unit, scale = formula.exact(x), formula.offset + weight
        before, after = ((y.bfloat16() != run.outputs[0]).sum() for y in (unit.bfloat16() * scale, unit * scale))
        return replace(formula, cast="before" if before < after else "after")
