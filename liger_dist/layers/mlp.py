"""MLPs: SwiGLU and GeGLU, with two projections going in or a joint one, and those with no gate."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product, repeat, starmap
from typing import Any, NamedTuple, cast, get_args

import torch
from torch import Tensor, nn

from liger_dist import ops
from liger_dist._internals.engines import known_to_zero3
from liger_dist._internals.modules import children, clone_with, descendants
from liger_dist._internals.parallel import is_tensor_parallel
from liger_dist.engines.live import weights_of
from liger_dist.engines.zero3 import children_muted, is_sharding_unit, under_zero3
from liger_dist.layers.body import FusedBody
from liger_dist.layers.linear.cost import linear_costs
from liger_dist.layers.linear.modules import projection_of
from liger_dist.layers.linear.projection import Projection
from liger_dist.layers.sublayers import Body, ForBackward, Started
from liger_dist.layers.weights import BackwardRun, Planning, Run
from liger_dist.memory.checkpoint import recomputed_in_tiles
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.policy import CheckpointPolicy, current_policy
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._glu import (
    FUNCTIONS,
    Activation,
    glu_backward,
    glu_formula,
    glu_forward,
    glu_input_gradient,
    may_project,
    projected_glu,
)
from liger_dist.ops._head import MOST_16_BIT_SUMMANDS
from liger_dist.ops._ungated import Ungated, activated, activated_backward, activated_forward
from liger_dist.ops._ungated import formula as ungated_formula
from liger_dist.patches.fused import check_own_code
from liger_dist.probe.code import class_names, features, settings_key
from liger_dist.probe.samples import Case, Comparison, call_traced, judge, matching, sample, steps_of, takes_one_tensor
from liger_dist.probe.tokenwise import check_tokenwise, check_weights
from liger_dist.probe.trace import Trace
from liger_dist.report import Declined
from liger_dist.state.guard import Guard, outcome_of

# Without kernels: the fp32 tensors that the PyTorch path's backward holds at once, and its copies of 16-bit inputs.
_TEMPORARIES, _WIDENED, _UNGATED_TEMPORARIES = 4, 3, 3

_NAMED_AN_MLP = re.compile(r"mlp|feedforward|ffn|glu|gated|expert", re.IGNORECASE)
_NAMED_GATED = re.compile(r"(moe|glu|gatedact)$", re.IGNORECASE)


ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {name: FUNCTIONS[name] for name in get_args(Activation)}


class MlpForm(NamedTuple):
    """`down(activation(gate(x)) * up(x))`, or with no activation `down(ungated(up(x)))`, by the children's names."""

    in_proj: tuple[str, ...]  # gate and up in the order of their calls, or the one whose halves they are
    down: str
    activation: Activation | None
    gate_first: bool
    ungated: Ungated
    bypassed: tuple[str, ...]

    def projections(self, module: nn.Module, planning: Planning) -> tuple[Projection, Projection]:
        inside = children(module)
        in_proj = projection_of([inside[name] for name in self.in_proj], planning)
        return in_proj, projection_of([inside[self.down]], planning)


class Mlp(Body):
    """`out_proj` of `activation(gate) * up`, or with no activation of `ungated(up)`, from the results of `in_proj`.

    Up to `lean` those are kept. From `mlp` on they are computed a tile at a time, and again in backward.
    """

    is_expensive = True

    def __init__(
        self,
        in_proj: Projection,
        out_proj: Projection,
        activation: Activation | None,
        gate_first: bool,
        ungated: Ungated = "relu_squared",
    ) -> None:
        super().__init__(out_proj, in_proj)
        self.in_proj, self.activation, self.gate_first, self.ungated = in_proj, activation, gate_first, ungated

    def start(
        self, run: Run, policy: CheckpointPolicy, rows: Tensor, needs_input_grad: bool
    ) -> tuple[ForBackward, Started]:
        # Where no gradient passes the product, stock keeps that alone, which is less than its two factors.
        if policy.level not in ("keep", "lean") or not (needs_input_grad or run.trains(self.in_proj.slots)):
            policy.reach("mlp")
            return (), None
        lora = self.in_proj.prepare(run, rows)
        kept = [*map(rows.new_empty, repeat(rows.shape[0]), self.in_proj.outputs)]
        product = self._product(run, rows, lora, kept)
        last = self.out_proj.prepare(run, product)
        whole = self.out_proj.for_backward(run, product) if policy.level == "keep" else None
        return (lora, last, whole, *kept), (product, last)

    def for_backward(self, run: Run, rows: Tensor, saved: ForBackward) -> Tensor:
        return self.in_proj.for_backward(run, rows) if saved else rows

    def finish(self, run: Run, policy: CheckpointPolicy, rows: Tensor, started: Started, out: Tensor) -> None:
        if started is not None:
            self.out_proj.forward(run, started[0], started[1], (out,))
            return
        for first, tokens, part in _tiles(policy, rows, out):
            product = self._product(run, tokens, self.in_proj.prepare(run, tokens, first), ())
            self.out_proj.forward(run, product, self.out_proj.prepare(run, product, first), (part,))

    def _product(self, run: Run, rows: Tensor, lora: Tensor | None, kept: Sequence[Tensor]) -> Tensor:
        """What goes into `out_proj`. `kept`, unless it is empty, receives the results of `in_proj`."""
        if self.activation is None:
            (up,) = self.in_proj.forward(run, rows, lora, kept)
            return activated_forward(self.ungated, up, torch.empty_like(up) if kept else up)
        if may_project(rows, self.out_proj.inputs) and (matrices := self.in_proj.matrices(run, rows)):
            halves = self._gate_and_up(matrices.weights, 0), kept and self._gate_and_up(kept)
            more: Any = matrices.low_rank and [lora, *self._gate_and_up(matrices.low_rank, 0)]
            scales: Any = matrices.scales and [matrices.scales[0], *self._gate_and_up(matrices.scales[1:], 0)]
            if (product := projected_glu(matrices.rows, *halves, self.activation, more, scales)) is not None:
                return product
        gate, up = self._gate_and_up(self.in_proj.forward(run, rows, lora, kept))
        return glu_forward(gate, up, self.activation, None if kept else gate, rows.shape[0] >= self.out_proj.casts_from)

    def _gate_and_up(self, parts: Sequence[Tensor], dim: int = -1) -> Sequence[Tensor]:
        return (parts if len(parts) == 2 else parts[0].chunk(2, dim))[:: 1 if self.gate_first else -1]

    def needs_rows(self, run: Run, saved: ForBackward) -> bool:
        return not saved or run.trains(self.in_proj.slots)

    def backward(
        self,
        run: BackwardRun,
        policy: CheckpointPolicy,
        rows: Any,
        grad: Tensor,
        saved: ForBackward,
        out: Tensor | None,
    ) -> None:
        if saved:
            lora, last, product, *kept = saved
            grads = [*map(torch.empty_like, kept)]
            self._back_to_projected(run, grad, kept, grads, last, product)
            self.in_proj.backward(run, grads, rows, lora, out)
            return
        tiles = _tiles(policy, rows, grad, rows if out is None else out)
        run.sink.wide = len(tiles) > MOST_16_BIT_SUMMANDS
        for first, tokens, incoming, outgoing in tiles:
            lora = self.in_proj.prepare(run, tokens, first)
            projected = self.in_proj.forward(run, tokens, lora)  # which their gradients then replace
            self._back_to_projected(run, incoming, projected, projected, None, None, first)
            self.in_proj.backward(run, projected, tokens, lora, None if out is None else outgoing, first)
            del projected
        run.sink.wide = False

    def _back_to_projected(
        self,
        run: BackwardRun,
        grad: Tensor,
        projected: Sequence[Tensor],
        grads: Sequence[Tensor],
        last: Tensor | None,
        product: Tensor | None,
        first: int = 0,
    ) -> None:
        """Go back through `out_proj` and the activation, and leave the gradients of `projected` in `grads`."""
        out_proj = self.out_proj
        inner, trained = grad.new_empty(grad.shape[0], out_proj.inputs), run.trains(out_proj.slots)
        rebuilt = inner if product is None and trained else None
        if self._back_in_one_gemm(run, grad, projected, grads, rebuilt, first):
            rebuilt = product if rebuilt is None and trained else rebuilt
        else:
            out_proj.backward(run, (grad,), product, last, inner, first)
            self._back_through_activation(inner, projected, grads, rebuilt)
        if rebuilt is not None:
            out_proj.backward(run, (grad,), rebuilt, last, None, first)

    def _back_through_activation(
        self, grad: Tensor, projected: Sequence[Tensor], grads: Sequence[Tensor], product: Tensor | None
    ) -> None:
        """`product` is None, or it is `grad`, which then receives the product again."""
        if self.activation is None:
            activated_backward(self.ungated, grad, projected[0], grads[0], product)
            return
        (gate, up), (of_gate, of_up) = self._gate_and_up(projected), self._gate_and_up(grads)
        casts = grads[0] if self.gate_first and grad.shape[0] >= self.in_proj.casts_from else None
        glu_backward(grad, gate, up, self.activation, grad_gate=of_gate, grad_up=of_up, product=product, cast_for=casts)

    def _back_in_one_gemm(
        self,
        run: BackwardRun,
        grad: Tensor,
        projected: Sequence[Tensor],
        grads: Sequence[Tensor],
        product: Tensor | None,
        first: int,
    ) -> bool:
        """With the activation's backward in the epilogue of the GEMM for `out_proj`'s input, if there is one."""
        out_proj, activation = self.out_proj, self.activation
        if activation is None or (out_proj.is_random and activation != "silu"):  # GELU leaves dropout no room
            return False
        if not may_project(grad, out_proj.inputs, True) or not (back := out_proj.matrices_back(run, grad, first)):
            return False
        projected, results = self._gate_and_up(projected), (*self._gate_and_up(grads), product)
        return glu_input_gradient(*back[:4], projected, results, activation, back.dropout, back.scales)

    def formula(self, run: Run, rows: Tensor) -> Tensor:
        projected = self.in_proj.formula(run, rows)
        if self.activation is None:
            return self.out_proj.formula(run, ungated_formula(self.ungated, projected[0]))[0]
        return self.out_proj.formula(run, glu_formula(self.activation, *self._gate_and_up(projected)))[0]

    def cost(self, precision: Precision) -> Part:
        in_proj, out_proj = self.in_proj, self.out_proj
        inner, projected = out_proj.inputs * precision.compute, sum(in_proj.outputs) * precision.compute
        # The gradients of the product and of its factors.
        temporaries = 0 if precision.kernels else _TEMPORARIES + _WIDENED * (precision.compute < 4)
        temporaries = min(temporaries, _UNGATED_TEMPORARIES) if self.activation is None else temporaries
        working = inner + projected + 4 * temporaries * out_proj.inputs
        return Part(
            kept=projected + in_proj.kept + out_proj.kept,
            rebuilt=inner,
            working=working,
            temporary=max(in_proj.temporary, out_proj.temporary),
            multiplied=in_proj.inputs * sum(in_proj.outputs),
            tiles="node",
        )


def _tiles(policy: CheckpointPolicy, *matrices: Tensor) -> list[tuple[Any, ...]]:
    """The number of each tile's first row, and its part of each matrix."""
    count, step = len(matrices[0]), policy.tile_tokens
    if count <= step:
        return [(0, *matrices)]
    return list(zip(range(0, count, step), *(matrix.split(step) for matrix in matrices), strict=True))


class FusedMlp(FusedBody):
    def __init__(self, module: nn.Module, form: MlpForm) -> None:
        super().__init__(module, form.bypassed)
        self.form: MlpForm = form

    @classmethod
    def of(cls, module: nn.Module) -> "FusedMlp | None":
        form = None if clamps(module) else probe_mlp(module, MlpProbe)
        return None if form is None else cls(module, form)

    def recognised(self) -> object:
        return self.form[:-1]

    def body(self, planning: Planning) -> Mlp:
        form = self.form
        return Mlp(*form.projections(self.module, planning), form.activation, form.gate_first, form.ungated)

    def by_children(self, x: Tensor) -> Tensor:
        if (policy := current_policy()) is None or policy.level != "mlp":
            return self._forward(x)
        policy.reach("mlp")
        guard = self.recompute_guard()
        if self._has_collectives():
            return recomputed_in_tiles(guard, self._forward, x, None)
        tiled = x.shape[:-1].numel() > policy.tile_tokens
        if tiled and (obstacle := outcome_of(self._check_tiles)):
            self.fall_short("mlp_tile_tokens", "is recomputed whole, and not in tiles", str(obstacle), obstacle.remedy)
            tiled = False
        muted = children_muted(self.module)(self._forward)
        return recomputed_in_tiles(guard, muted, x, policy.tile_tokens if tiled else None)

    def _forward(self, x: Tensor) -> Tensor:
        inside = children(self.module)
        projected = [inside[name](x) for name in self.form.in_proj]
        product = _product(self.form, *projected)
        if (policy := current_policy()) is not None:
            policy.rebuildable(product, partial(_product, self.form), *projected)
        return inside[self.form.down](product)

    def _has_collectives(self) -> bool:
        """A child with one of its own is called once, whatever the length on this rank."""
        return any(map(_gathered_apart, list(self.module.modules())[1:]))

    def _check_tiles(self) -> None:
        """Raises `Declined` if the children, which run their own code, must get all tokens at once."""
        check_own_code(descendants(self.module)[1:], self.fusion)
        check_weights(descendants(self.module))
        for child in (children(self.module)[name] for name in (*self.form.in_proj, self.form.down)):
            check_tokenwise(child, (features(child) or (0, 0))[0], partial(weights_of, self.module))

    def cost(self, width: int, precision: Precision) -> Part | None:
        if (fused := super().cost(width, precision)) is not None:
            return fused
        inside = children(self.module)
        *in_proj, down = everything = [
            linear_costs(inside[name], precision)[0] for name in (*self.form.in_proj, self.form.down)
        ]
        inner, projected = down.inputs * precision.compute, sum(it.outputs for it in in_proj) * precision.compute
        # The gradients of the product and of its factors.
        working = inner + max(projected, *(it.working for it in everything))
        working = max(working, glu_temporaries(down.inputs, precision))
        kept, copies = sum(it.kept for it in everything), sum(it.copy for it in everything)
        multiplied = sum(it.inputs * it.outputs for it in in_proj)
        part = Part(projected + kept, copies + inner * (not down.kept), working, multiplied=multiplied)
        whole = self._has_collectives() or outcome_of(self._check_tiles) is not None
        return replace(part, tiles="whole" if whole else "children")


def gated_product(activation: Activation, gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`activation(gate) * up`. Without `up`, `gate` holds both, as its halves."""
    if _is_plain(gate) and (up is None or (type(up) is Tensor and up.dtype == gate.dtype and up.shape == gate.shape)):
        if activation == "silu":
            return ops.swiglu(gate, up)
        return ops.geglu(gate, up, approximate="tanh" if activation == "gelu_tanh" else "none")
    if up is None:
        gate, up = gate.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def _is_plain(x: Tensor) -> bool:
    return type(x) is Tensor and x.dtype in KERNEL_DTYPES and not x.is_nested and (x.is_cuda or x.is_cpu)


def glu_temporaries(inner: int, precision: Precision) -> int:
    """Bytes a token. Without kernels, the PyTorch path's backward holds five fp32 tensors at once."""
    return 0 if precision.kernels else 4 * 5 * inner


def _product(form: MlpForm, *projected: Tensor) -> Tensor:
    if form.activation is None:
        return (activated if _is_plain(projected[0]) else ungated_formula)(form.ungated, projected[0])
    if len(projected) == 1 and not form.gate_first:
        projected = projected[0].chunk(2, dim=-1)
    return gated_product(form.activation, *(projected if form.gate_first else projected[::-1]))


def _gathered_apart(child: nn.Module) -> bool:
    return is_tensor_parallel(child) or (under_zero3(child) if known_to_zero3(child) else is_sharding_unit(child))


def clamps(module: nn.Module) -> bool:
    """Whether it may be of the kind in `clamped.py`."""
    return "clamp" in class_names(type(module))


def probe_mlp(module: nn.Module, kind: "type[MlpProbe]") -> Any:
    """What the probe decides. None for a module of another kind."""
    if not 2 <= len(children(module)) <= 8:
        return None
    widths = {name: found for name, child in children(module).items() if (found := features(child))}
    gated = _could_be_gated(list(widths.values()))
    if not (gated or _could_be_ungated(module, widths)):
        return None
    try:
        probe = kind(module, widths, gated)
        guard = Guard([module, *(it for child in probe.others.values() for it in child.modules())], calls=False)
        return judge(guard, probe.key, probe.decide)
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


def _could_be_gated(widths: list[tuple[int, int]]) -> bool:
    if len(widths) == 2:
        return widths[0][1] == 2 * widths[1][0] or widths[1][1] == 2 * widths[0][0]
    return len(widths) == 3 and any(
        widths[i - 1] == widths[i - 2] and widths[i - 1][1] == widths[i][0] for i in range(3)
    )


def _could_be_ungated(module: nn.Module, widths: dict[str, tuple[int, int]]) -> bool:
    pairs = list(widths.values())
    if len(pairs) != 2 or pairs[0] != pairs[1][::-1]:
        return False
    others = [child for name, child in children(module).items() if name not in widths and child is not None]
    return any(
        class_names(type(part)) & {"relu", "gelu", "silu", "tanh", "sigmoid"} or "act" in vars(part)
        for part in (module, *others)
    )


class MlpProbe:
    """Each projection is replaced by a function that notes its input and returns a random tensor."""

    clamps = False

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

    def run(self, case: Case, x_dtype: torch.dtype | None = None, *, rows: bool = True) -> Comparison:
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
            trace = Trace((x, *results.values()), visible, self.clamps, relu=not self.gated)
            y = call_traced(trace, copy, "forward", x)
        order = [name for name, _ in calls]
        if sorted(order) != sorted(results) or order != (self.order or order):
            raise Declined("it does not call each of its projections once")
        self.order = order
        return Comparison((x, *(results[name] for name in order)), (*(given for _, given in calls), y), trace)

    def input_width(self) -> int:
        pairs = list(self.widths.values())
        if not self.gated:
            return min(pairs[0])
        if len(pairs) == 3:
            return max(pairs, key=pairs.count)[0]
        return pairs[0][0] if pairs[0][1] == 2 * pairs[1][0] else pairs[1][0]

    def key(self) -> tuple[object, ...]:
        steps = steps_of(partial(self.run, rows=False))
        return "mlp", settings_key(self.module, *self.others.values()), tuple(self.widths.items()), *self.others, steps

    def check_types(self) -> None:
        """As under autocast, where the projections return a narrower type than they were given."""
        mixed = self.run(Case(dtype=torch.bfloat16), torch.float32)
        if [y.dtype for y in mixed.outputs] != [torch.float32] * (len(self.order) - 1) + [torch.bfloat16] * 2:
            raise Declined("it casts what goes into or comes out of a projection")

    def form(
        self, activation: Activation | None, gate_first: bool = True, ungated: Ungated = "relu_squared"
    ) -> MlpForm:
        """After a run, which has shown the order of the projections."""
        return MlpForm(tuple(self.order[:-1]), self.order[-1], activation, gate_first, ungated, tuple(self.others))

    def decide(self) -> MlpForm:
        self.run(Case())
        ins = [self.widths[name] for name in self.order[:-1]]
        if not self.gated:
            forms = [self.form(None, True, it) for it in cast("list[Ungated]", ["relu_squared", *FUNCTIONS])]
        else:
            fits = len(set(ins)) == 1 and ins[0][1] * len(ins) % 2 == 0
            forms = [*starmap(self.form, product(ACTIVATIONS, (True, False)))] if fits else []
        if (form := matching(self.run, forms, _exact)) is None:
            raise Declined("it computes neither SwiGLU nor GeGLU")
        self.check_types()
        return form


def _exact(form: MlpForm, x: Tensor, *results: Tensor) -> tuple[Tensor, ...]:
    """In float64 the product is its plain formula."""
    *ins, y = results
    return (*(x for _ in ins), _product(form, *ins), y)
