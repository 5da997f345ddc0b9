"""One autograd node for every op that is a formula and a module of `liger_dist_kernels.rare`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist.ops._dispatch import kernels, without_autocast
from liger_dist.ops._layer import Formula, Node, check_device, differentiate, evaluate, fusable

WIDEST_ROW = 65536  # of the kernels that hold a row in registers


def fused(
    name: str, formula: Formula, inputs: tuple[Any, ...], options: tuple[Any, ...] = (), fits: bool = True
) -> Any:
    """`formula(*inputs, *options)`, by the kernels where they take the inputs. Autocast changes nothing."""
    for tensor in inputs[1:]:
        if tensor is not None:
            check_device("one of the tensors", tensor, inputs[0])
    bound = partial(_bound, formula, options)
    if fits and inputs[0].numel() and fusable(*(it for it in inputs if it is not None and it.is_floating_point())):
        return _Fused.apply(name, bound, options, *(None if it is None else it.contiguous() for it in inputs))
    return evaluate(bound, *inputs)


def _bound(formula: Formula, options: tuple[Any, ...], *inputs: Any) -> Tensor:
    with without_autocast(inputs[0]):
        return formula(*inputs, *options)


class _Fused(Node):
    @staticmethod
    def forward(ctx: Any, name: str, formula: Formula, options: tuple[Any, ...], *inputs: Tensor | None) -> Tensor:
        ctx.kernels, ctx.formula, ctx.options = kernels(f"rare.{name}"), formula, options
        out, *more = ctx.kernels.forward(*inputs, *options)
        ctx.save_for_backward(*inputs, *more)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs, saved = ctx.needs_input_grad[3:], ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, None, None, *differentiate(ctx.formula, saved[: len(needs)], needs, grad)
        grads = ctx.kernels.backward(grad.contiguous(), needs, *saved, *ctx.options)
        return None, None, None, *(it if need else None for it, need in zip(grads, needs, strict=True))
