"""One autograd node for every op that is a formula and a module of `liger_dist_kernels.rare`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist.ops._dispatch import kernels, without_autocast
from liger_dist.ops._donation import aliases, donated, with_those_of_aliases
from liger_dist.ops._layer import Formula, Node, check_device, differentiate, evaluate, fusable

WIDEST_ROW = 65536  # of the kernels that hold a row in registers


def fused(
    name: str,
    formula: Formula,
    inputs: tuple[Any, ...],
    options: tuple[Any, ...] = (),
    fits: bool = True,
    donates: int = 0,
) -> Any:
    """`formula(*inputs, *options)`, by the kernels where they take the inputs. Autocast changes nothing.

    The kernels' backward is told, of so many first inputs as it `donates`, which it may overwrite.
    """
    for tensor in inputs[1:]:
        if tensor is not None:
            check_device("one of the tensors", tensor, inputs[0])
    bound = partial(_bound, formula, options)
    if fits and inputs[0].numel() and fusable(*(it for it in inputs if it is not None and it.is_floating_point())):
        return _Fused.apply(name, bound, options, donates, *(None if it is None else it.contiguous() for it in inputs))[
            0
        ]
    return evaluate(bound, *inputs)


def _bound(formula: Formula, options: tuple[Any, ...], *inputs: Any) -> Tensor:
    with without_autocast(inputs[0]):
        return formula(*inputs, *options)


class _Fused(Node):
    @staticmethod
    def forward(ctx: Context, name: str, formula: Formula, options: tuple[Any, ...], donates: int, *inputs: Any) -> Any:
        ctx.kernels, ctx.formula, ctx.options = kernels(f"rare.{name}"), formula, options
        out, *more = ctx.kernels.forward(*inputs, *options)
        own = aliases(ctx, *inputs[:donates])
        ctx.save_for_backward(*own, *inputs[donates:], *more)
        return out, *own

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None, *of_aliases: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, saved = ctx.needs_input_grad[4:], ctx.saved_tensors
        if grad is None:
            grads: Any = [None] * len(needs)
        elif torch.is_grad_enabled():
            grads = differentiate(ctx.formula, saved[: len(needs)], needs, grad)
        else:
            over = [donated(ctx, it) is not None for it in saved[: len(of_aliases)]]
            grads = ctx.kernels.backward(grad.contiguous(), needs, *saved, *ctx.options, *over)
        grads = with_those_of_aliases(grads, of_aliases)
        return None, None, None, None, *(it if need else None for it, need in zip(grads, needs, strict=True))
