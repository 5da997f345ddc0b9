"""The forward of a recognised MLP."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from liger_dist import ops
from liger_dist._internals.autograd import keeps_order
from liger_dist._internals.engines import known_to_zero3
from liger_dist._internals.modules import children
from liger_dist._internals.parallel import is_tensor_parallel
from liger_dist.blocks.halves import Half, run_halves
from liger_dist.blocks.mlp import GatedMlp, Mlp, SquaredReluMlp
from liger_dist.engines.live import weights_of
from liger_dist.engines.zero3 import children_muted, is_sharding_unit, under_zero3
from liger_dist.memory.cost import Part, Precision
from liger_dist.memory.pending import expect_recompute
from liger_dist.memory.policy import current_policy
from liger_dist.modules.projection import linear_costs, projection_of
from liger_dist.ops._dispatch import KERNEL_DTYPES, autocast_dtype
from liger_dist.ops._glu import Activation
from liger_dist.ops._linear import native_linear
from liger_dist.ops._order import set_gradient_order
from liger_dist.ops._relu_squared import relu_squared
from liger_dist.patches.fused import FusedModule, check_own_code
from liger_dist.probe.mlp import ACTIVATIONS, MlpForm, recognise_mlp
from liger_dist.probe.samples import RANKS
from liger_dist.probe.tokenwise import check_projection
from liger_dist.report import Declined
from liger_dist.state.guard import Guard
from liger_dist.state.saved import as_in_first_run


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


class FusedMlp(FusedModule):
    part = "mlp"

    def __init__(self, module: nn.Module, form: MlpForm) -> None:
        super().__init__(module, form.bypassed)
        self.form = form

    @classmethod
    def of(cls, module: nn.Module) -> "FusedMlp | None":
        form = recognise_mlp(module)
        return None if form is None else cls(module, form)

    def recognised(self) -> object:
        return self.form[:-1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.applies():
            return self.stock(*args, **kwargs)
        if kwargs or len(args) != 1 or type(x := args[0]) is not Tensor or x.dim() not in RANKS:
            return self.unusual(*args, **kwargs)
        policy = current_policy()
        if policy is None:
            return self.by_children(x)
        if (body := self._body_for(x)) is not None:
            output = run_halves(policy, [Half(None, body)], None, x)
            set_gradient_order(body.gradient_order(), output)
            return output
        if policy.level != "mlp":
            return self.by_children(x)
        policy.reach("mlp")
        return self._recomputed(x, policy.tile_tokens)

    def _recomputed(self, x: Tensor, tile_tokens: int) -> Tensor:
        guard = self.guard(exact=False)
        if self._has_collectives():
            return _in_tiles(guard, self.by_children, x, None)
        muted = children_muted(self.module)(self.by_children)
        if x.shape[:-1].numel() > tile_tokens and (obstacle := self._tile_obstacle()):
            self.fall_short("mlp_tile_tokens", "is recomputed whole, and not in tiles", str(obstacle), obstacle.remedy)
            return _in_tiles(guard, muted, x, None)
        return _in_tiles(guard, muted, x, tile_tokens)

    def _has_collectives(self) -> bool:
        """A child with one of its own is called once, whatever the length on this rank."""
        return any(map(_gathered_apart, list(self.module.modules())[1:]))

    def _tile_obstacle(self) -> Declined | None:
        """Why the children, which run their own code, must get all tokens at once."""
        try:
            check_own_code(list(self.module.modules())[1:], self.fusion)
            for name in (*self.form.in_proj, self.form.down):
                check_projection(children(self.module)[name], partial(weights_of, self.module))
        except Declined as reason:
            return reason.with_traceback(None)
        return None

    def body(self, dtype: torch.dtype) -> Mlp:
        """Raises `Declined` unless the children are projections."""
        form, inside = self.form, children(self.module)
        in_proj = projection_of([inside[name] for name in form.in_proj], dtype)
        out_proj = projection_of([inside[form.down]], dtype)
        if form.activation is None:
            return SquaredReluMlp(in_proj, out_proj)
        return GatedMlp(in_proj, out_proj, form.activation, form.gate_first)

    def _body_for(self, x: Tensor) -> Mlp | None:
        autocast = autocast_dtype(x)
        if x.dtype not in KERNEL_DTYPES or not x.numel() or not keeps_order():
            return None
        try:
            body = self.body(autocast or x.dtype)
        except Declined:
            return None
        # Under no_grad the children run, and a reentrant checkpoint needs the same dropout in its recompute.
        fits = x.shape[-1] == body.in_proj.inputs and not (body.in_proj.random or body.out_proj.random)
        return (
            body if fits and not any(it.obstacle(x, bool(autocast)) for it in (body.in_proj, body.out_proj)) else None
        )

    def by_children(self, x: Tensor) -> Tensor:
        """The children are called as modules, so any adapter, quantised layer or hook of an engine runs."""
        inside = children(self.module)
        projected = [inside[name](x) for name in self.form.in_proj]
        product = _product(self.form, *projected)
        if (policy := current_policy()) is not None:
            policy.rebuildable(product, partial(_product, self.form), *projected)
        return inside[self.form.down](product)

    def cost(self, width: int, precision: Precision) -> Part | None:
        try:
            return self.body(precision.dtype).cost(precision)
        except Declined:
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
        return replace(part, tiles="whole" if self._has_collectives() or self._tile_obstacle() else "children")


def glu_temporaries(inner: int, precision: Precision) -> int:
    """Bytes a token. Without kernels, the PyTorch path's backward holds five fp32 tensors at once."""
    return 0 if precision.kernels else 4 * 5 * inner


def _product(form: MlpForm, *projected: Tensor) -> Tensor:
    if form.activation is None:
        return relu_squared(projected[0]) if _is_plain(projected[0]) else projected[0].relu().square()
    if len(projected) == 1 and not form.gate_first:
        projected = projected[0].chunk(2, dim=-1)
    return gated_product(form.activation, *(projected if form.gate_first else projected[::-1]))


def _in_tiles(guard: Guard, function: Callable[[Tensor], Tensor], x: Tensor, tile_tokens: int | None) -> Tensor:
    """`function(x)` for one that treats each token alone, with one checkpoint a tile, or one in all without a size."""

    def tile(rows: Tensor) -> Tensor:
        expect_recompute()
        with native_linear():
            return function(rows.clone() if guard.raw else rows)  # or a change to its memory would be made twice

    def checkpointed(rows: Tensor) -> Tensor:
        return checkpoint(as_in_first_run(guard, tile), rows, use_reentrant=False)

    rows = x.reshape(-1, x.shape[-1])
    if tile_tokens is None or len(rows) <= tile_tokens:
        return checkpointed(x)
    tiles = [*map(checkpointed, rows.split(tile_tokens))]
    return torch.cat(tiles).unflatten(0, x.shape[:-1])


def _gathered_apart(child: nn.Module) -> bool:
    return is_tensor_parallel(child) or (under_zero3(child) if known_to_zero3(child) else is_sharding_unit(child))
