"""`ops.experts`: the sort, both grouped GEMMs, the gate and the weighted sum of a mixture of experts, as one node."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist._internals.tracing import is_traced, outside_compiler
from liger_dist.ops._dispatch import autocast_dtype, kernels, math_dtype, on_triton, plain_numbers, without_autocast
from liger_dist.ops._glu import Activation
from liger_dist.ops._layer import Node, check_device, check_input, differentiate
from liger_dist.ops._packed import Packed
from liger_dist.ops._routing import Gate, Routing, Unsorted
from liger_dist.ops._sink import delivered, set_gradient_order

# `grouped_mm` is a few percent faster than the GEMMs that sort as they go. With larger experts that outweighs the
# passes that these spare, and with fewer rows for each expert, so do their half-empty tiles.
UNSORTED_INNER, UNSORTED_ROWS = 2048, 1024


@dataclass(frozen=True)
class Form:
    """All but the tensors. Those are x, the scores, gate_up, down, their biases, and then the adapters' factors."""

    gate: Gate
    dtype: torch.dtype  # of the GEMMs
    transposed: bool = False  # whether the weights are (experts, inputs, outputs)
    # For each pair of factors, (experts, inputs, rank) and (experts, rank, outputs): 0 or 1.
    adapted: tuple[int, ...] = ()
    keeps: bool = True  # the gate-up product, which backward otherwise computes again
    # Whether each token is one row, and they are sorted by expert. Their scores are then 1, there are no biases, and
    # rows of no expert get any values. gate_up is the gate's half, and the other half is the last tensor.
    in_order: bool = False
    unsorted: bool = False  # whether x and the result pass to and from the GEMMs as they are. `begin` decides that.


@outside_compiler
@plain_numbers
def experts(
    x: Tensor,
    chosen: Tensor,
    scores: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation = "silu",
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """For each token, the sum over its `chosen` experts of `score * down(activation(gate) * up)`.

    x: (tokens, width). chosen, scores: (tokens, k). An id at or past the number of experts adds nothing.
    gate_up: (experts, 2 * inner, width), with gate and up as its halves, or `interleaved`.
    down: (experts, width, inner). Either may be a transposed view.
    activation: "silu", "gelu" or "gelu_tanh". In full, the gate is
    `activation(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + up_offset)`; gpt-oss has 7, 1.702 and 1.
    Keeps x and the gate-up product.
    """
    if activation not in ("silu", "gelu", "gelu_tanh"):
        raise ValueError(f'activation must be "silu", "gelu_tanh" or "gelu", not {activation!r}')
    if not (0 < alpha < math.inf and math.isfinite(up_offset) and (limit is None or limit > 0)):
        raise ValueError(
            f"alpha and limit must be positive, and up_offset finite, not {alpha}, {limit} and {up_offset}"
        )
    form = Form(Gate(activation, interleaved, limit, alpha, up_offset), compute_dtype(x, gate_up))
    tensors = x, scores, gate_up, down, gate_up_bias, down_bias
    check(form, chosen, *tensors)
    if is_traced(x):
        with without_autocast(x):
            return formula(form, chosen, *tensors)
    out, finish = begin(form, chosen, *tensors)
    finish()
    return out


def compute_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    return weight.dtype if weight.dtype == torch.float64 else autocast_dtype(x) or weight.dtype


def check(form: Form, chosen: Tensor, x: Tensor, scores: Tensor, *weights: Any) -> None:
    check_input("x", x)
    if chosen.is_floating_point() or chosen.dtype == torch.bool:
        raise TypeError(f"chosen must hold the ids of experts, not {chosen.dtype}; it comes before the scores")
    if x.ndim != 2 or chosen.ndim != 2 or chosen.shape != scores.shape or len(chosen) != len(x):
        found = ", ".join(str(tuple(it.shape)) for it in (x, chosen, scores))
        raise ValueError(
            f"x must be (tokens, width), and chosen and scores (tokens, k), not {found}; flatten the batch"
        )
    if weights[1].ndim != 3 or not weights[1].numel():
        raise ValueError(f"down must be (experts, width, inner), not {tuple(weights[1].shape)}; is it sharded?")
    count, width, inner = len(weights[1]), x.shape[1], weights[1].shape[1 if form.transposed else 2]
    shapes: list[Any] = [(inner if form.in_order else form.gate.parts * inner, width), (width, inner)]
    shapes = [shape[:: -1 if form.transposed else 1] for shape in shapes] + [(form.gate.parts * inner,), (width,)]
    for name, tensor, shape in zip(("gate_up", "down", "gate_up_bias", "down_bias"), weights, shapes, strict=True):
        if tensor is not None:
            check_input(name, tensor)
            check_device(name, tensor, x)
            if tensor.shape != (count, *shape):
                raise ValueError(f"{name} must be {(count, *shape)} for x and down, not {tuple(tensor.shape)}")
    check_input("scores", scores)
    check_device("scores", scores, x)
    check_device("chosen", chosen, x)
    if weights[0].dtype != weights[1].dtype and autocast_dtype(x) is None:
        raise TypeError(f"gate_up is {weights[0].dtype} and down {weights[1].dtype}; cast them to one type")
    # On a GPU that would be a wait, and they add nothing.
    if chosen.is_cpu and not is_traced(chosen) and chosen.numel() and chosen.min() < 0:
        raise ValueError(f"chosen has the id {chosen.min().item()}; mark an absent expert with {count}")


def begin(form: Form, chosen: Tensor, *tensors: Any) -> tuple[Tensor, Callable[[], None]]:
    """The result, not yet computed, and what computes it. A recompute that has saved all it needs can stop between."""
    waiting: list[Callable[[Tensor], None]] = []  # which stays empty if the rows are in order
    recording = torch.is_grad_enabled() and any(it is not None and it.requires_grad for it in tensors)
    if chosen.shape[1] == 1 and _may_stay_unsorted(form, *tensors[:6]):
        form = replace(form, unsorted=True)
    out = _Experts.apply(form, recording, waiting, chosen, *tensors)
    set_gradient_order((tensors[3], tensors[5], tensors[-1] if form.in_order else None, tensors[2], tensors[4]), out)

    def finish() -> None:
        with torch.no_grad(), without_autocast(out):
            while waiting:
                waiting.pop()(out.data)

    return out, finish


def _may_stay_unsorted(form: Form, x: Tensor, _: Tensor, gate_up: Any, down: Any, *biases: Tensor | None) -> bool:
    """For tokens with one choice each, as an engine delivers them to the rank of their expert."""
    if (
        form.in_order
        or form.adapted
        or biases[1] is not None
        or isinstance(gate_up, Packed)
        or isinstance(down, Packed)
    ):
        return False
    inner = down.shape[1 if form.transposed else 2]
    pays = inner <= UNSORTED_INNER and len(x) >= UNSORTED_ROWS * len(down)
    if not (pays and on_triton(x) and x.dtype == form.dtype == torch.bfloat16):
        return False
    step = kernels("grouped_gemm").LARGE["STEP"]
    return not (inner % step or x.shape[1] % step) and (x.is_cpu or kernels("card").generation(x.device) == 9)


class _Stack:
    """One linear map for each expert, with its adapters. `index` says which of the two it is."""

    def __init__(self, form: Form, routing: Routing, tensors: Sequence[Any], index: int) -> None:
        self._routing, self._tensors, self._form, self._place = routing, tensors, form, 2 + index
        self._pairs = [6 + 2 * pair for pair, which in enumerate(form.adapted) if which == index]
        self._places = (self._place, len(tensors) - 1) if form.in_order and not index else (self._place,)
        self._low_grads: dict[int, Tensor] = {}

    def _matrices(self) -> Tensor:
        halves = [self._tensors[at].to(self._form.dtype) for at in self._places]
        weight = halves[0] if len(halves) == 1 else torch.cat(halves, 1)
        return weight if self._form.transposed else weight.mT

    def forward(self, rows: Tensor) -> Tensor:
        routing, tensors = self._routing, self._tensors
        out = routing.product(rows, self._matrices())
        for at in self._pairs:
            routing.narrow_product(routing.narrow_product(rows, tensors[at]), tensors[at + 1], out)
        return out

    def forward_into(self, rows: Tensor, scores: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """`out` has a row for each token."""
        if self._form.unsorted:
            self._routing.product_into(rows, self._matrices(), scores, out)
        else:
            rows = self.forward(rows)  # which frees the argument
            self._routing.combine(rows, scores, bias, out)

    def input_grad_into(self, grad: Tensor, out: Tensor) -> None:
        if self._form.unsorted:
            self._routing.product_into(grad, self._matrices().mT, None, out)
        else:
            self._routing.combine(self.input_grad(grad), None, None, out)

    def _low_grad(self, grad: Tensor, at: int) -> Tensor:
        """The gradient between an adapter's two factors. A stack gets only one `grad`, and needs this twice."""
        if at not in self._low_grads:
            self._low_grads[at] = self._routing.narrow_product(grad, self._tensors[at + 1].mT)
        return self._low_grads[at]

    def input_grad(self, grad: Tensor) -> Tensor:
        out = self._routing.product(grad, self._matrices().mT)
        for at in self._pairs:
            self._routing.narrow_product(self._low_grad(grad, at), self._tensors[at].mT, out)
        return out

    def trained(self, needs: Sequence[bool]) -> bool:
        return any(needs[at] for at in self._places) or any(needs[at] or needs[at + 1] for at in self._pairs)

    def add_gradients(self, rows: Tensor, grad: Tensor, needs: Sequence[bool], found: list[Any]) -> None:
        routing, tensors = self._routing, self._tensors
        if any(needs[at] for at in self._places):
            weight = tensors[self._place]
            flipped = weight.stride(2) != 1  # a gradient of another layout than its weight would be copied
            outer = routing.outer(rows, grad) if self._form.transposed != flipped else routing.outer(grad, rows)
            for at, half in zip(
                self._places, (outer.mT if flipped else outer).chunk(len(self._places), 1), strict=True
            ):
                found[at] = half
        for at in self._pairs:
            if needs[at]:
                found[at] = routing.narrow_outer(rows, self._low_grad(grad, at))
            if needs[at + 1]:
                found[at + 1] = routing.narrow_outer(routing.narrow_product(rows, tensors[at]), grad)


class _Experts(Node):
    """The scores' gradient comes from the gated product, so the result of `down` is never kept."""

    @staticmethod
    def forward(ctx: Context, form: Form, recording: bool, waiting: list[Any], chosen: Tensor, *tensors: Any) -> Tensor:
        x, scores, _, down, gate_up_bias, down_bias = tensors[:6]
        routing = Routing.of(chosen, len(down))

        def project() -> Tensor:
            return _Stack(form, routing, tensors, 0).forward(_rows(form, routing, x))

        def inner() -> Tensor:
            return routing.gated(form.gate, project() if projected is None else projected, gate_up_bias)

        second = _Stack(form, routing, tensors, 1)
        with without_autocast(x):
            projected = project() if form.keeps and recording else None
            out = second.forward(inner()).to(x.dtype) if form.in_order else x.new_empty(x.shape)
        # Without the product, the routing is this run's own, whatever a recompute's would be.
        ctx.form, ctx.routing = form, routing if projected is None else None
        ctx.save_for_backward(projected, *(routing if ctx.routing is None else [None] * 4), *tensors)
        if not form.in_order:
            waiting.append(lambda into: second.forward_into(inner(), scores.contiguous(), down_bias, into))
        return out

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (projected, *saved), form, needs = ctx.saved_tensors, ctx.form, ctx.needs_input_grad[4:]
        routing, tensors = ctx.routing or Routing(*saved[:4]), saved[4:]
        if torch.is_grad_enabled():
            chosen = routing.ids[routing.places].long()
            return None, None, None, None, *differentiate(partial(formula, form, chosen), tensors, needs, grad)
        with without_autocast(grad):
            found = _backward(form, routing, tensors, projected, grad, needs)
        for index in (2, 3):  # the two stacks of weights. The node has `chosen` as an input before these.
            found[index] = delivered(ctx.next_functions[index + 1][0], found[index])
        return None, None, None, None, *found


def _rows(form: Form, routing: Routing, x: Tensor) -> Any:
    if form.unsorted:
        return Unsorted(x.contiguous())
    return x.to(form.dtype).contiguous() if form.in_order else routing.rows(x, form.dtype)


def _backward(
    form: Form, routing: Routing, tensors: Sequence[Any], kept: Tensor | None, grad: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    """Each large tensor is dropped before the next is made."""
    x, scores, _, _, gate_up_bias, down_bias = tensors[:6]
    found: list[Any] = [None] * len(tensors)
    first, second = (_Stack(form, routing, tensors, index) for index in range(2))
    scores, projected = scores.contiguous(), first.forward(_rows(form, routing, x)) if kept is None else kept
    incoming, passes_gate = _rows(form, routing, grad), needs[0] or needs[1] or needs[4] or first.trained(needs)
    if passes_gate:
        inner, of_projected = second.input_grad(incoming), projected if kept is None else torch.empty_like(projected)
        found[1] = routing.gated_backward(
            form.gate, projected, gate_up_bias, scores, inner, of_projected, second.trained(needs)
        )
    else:
        inner = routing.gated(form.gate, projected, gate_up_bias, scores)
    second.add_gradients(inner, incoming, needs, found)
    if needs[5]:
        found[5] = routing.sums(incoming, scores)
    del inner, incoming, projected
    if needs[1] and down_bias is not None:
        along = torch.nn.functional.pad(grad.to(form.dtype) @ down_bias.to(form.dtype).T, (0, 1))
        found[1] += along.gather(1, routing.ids[routing.places].long())
    if needs[4]:
        found[4] = routing.sums(of_projected, None)
    if first.trained(needs):
        first.add_gradients(_rows(form, routing, x), of_projected, needs, found)
    if needs[0] and form.in_order:
        found[0] = first.input_grad(of_projected)
    elif needs[0]:
        found[0] = x.new_empty(x.shape)
        first.input_grad_into(of_projected, found[0])
    return [each if need else None for each, need in zip(found, needs, strict=True)]


def formula(form: Form, chosen: Tensor, x: Tensor, scores: Tensor, *weights: Any) -> Tensor:
    """The same in plain PyTorch, an expert at a time."""

    def linear(rows: Tensor, index: int, expert: int) -> Tensor:
        weight, bias = weights[index][expert].to(form.dtype), weights[2 + index]
        out = rows @ (weight if form.transposed else weight.T)
        for at in (4 + 2 * pair for pair, which in enumerate(form.adapted) if which == index):
            out = out + rows @ weights[at][expert] @ weights[at + 1][expert]
        return out if bias is None else out + bias[expert].to(form.dtype)

    weights = tuple(it.dequantised() if isinstance(it, Packed) else it for it in weights)
    weights = (torch.cat((weights[0], weights[-1]), 1), *weights[1:]) if form.in_order else weights
    total = x.new_zeros(x.shape, dtype=math_dtype(x))
    for expert in range(len(weights[0])):
        if is_traced(x):  # no shape may depend on the choices, so each expert gets every token
            own = chosen == expert
            rows = x.where(own.any(1, keepdim=True), 0).to(form.dtype)
            result = linear(form.gate(linear(rows, 0, expert)), 1, expert)
            total = total + (result * scores.where(own, 0).sum(1, keepdim=True)).to(total.dtype)
            continue
        token, choice = torch.where(chosen == expert)
        result = linear(form.gate(linear(x[token].to(form.dtype), 0, expert)), 1, expert)
        total = total.index_add(0, token, (result * scores[token, choice, None]).to(total.dtype))
    return total.to(x.dtype)
