"""What the layer ops share. Each is defined by a plain formula, which also gives its PyTorch path."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import Context
from liger_dist._internals.tracing import is_traced
from liger_dist.ops._dispatch import on_triton
from liger_dist.ops._node import Node as Node

Formula = Callable[..., Tensor]

# A subclass (a `DTensor`, a fake or a quantised tensor) has operations of its own, and may have no memory to read.
ORDINARY = (Tensor, torch.nn.Parameter)


def needs_formula() -> bool:
    """Whether a compiler, a tracer or a transform must see the op's bare formula."""
    return torch.compiler.is_compiling() or is_traced()


def fusable(*tensors: Tensor | None) -> bool:
    """Whether the kernels take these."""
    if needs_formula():
        return False
    for tensor in tensors:  # noqa: SIM110 (a generator costs the host a microsecond)
        if tensor is not None and not (type(tensor) in ORDINARY and on_triton(tensor)):
            return False
    return True


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` with no Python round it, for a caller that has ruled out `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,attr-defined]


def check_parameter(name: str, parameter: Tensor | None, x: Tensor, size: int) -> None:
    if parameter is None:
        return
    if parameter.shape != (size,):
        remedy = "; if it is sharded, call the op inside its module's forward" if parameter.numel() < size else ""
        raise ValueError(
            f"{name} must have shape ({size},) for x of shape {tuple(x.shape)}, not {tuple(parameter.shape)}{remedy}"
        )
    check_device(name, parameter, x)


def check_device(name: str, tensor: Tensor, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device} and the input on {first.device}; move them to one device")


def check_input(name: str, x: Tensor, dims: int = 1) -> None:
    if not x.is_floating_point():
        raise TypeError(f"{name} must be a floating-point tensor, not {x.dtype}")
    if x.dim() < dims:
        raise ValueError(f"{name} must have {dims} or more dimensions, but has shape {tuple(x.shape)}")


def affine(wide: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    """`wide * weight + bias` in the type of `wide`."""
    if weight is not None:
        wide = wide * weight.to(wide.dtype)
    return wide if bias is None else wide + bias.to(wide.dtype)


def evaluate(formula: Formula, *inputs: Tensor | None) -> Tensor:
    """The PyTorch path: like the kernels it keeps only the inputs. A compiler gets the bare formula, to fuse it."""
    return formula(*inputs) if needs_formula() else _Recomputed.apply(formula, *inputs)


def differentiate(
    formula: Formula, inputs: Sequence[Tensor | None], needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `formula`, from a second evaluation. Under `create_graph` they are differentiable in turn."""
    graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, or the hooks on the caller's tensors would fire twice.
        aliases = [_alias(tensor, need, graph) for tensor, need in zip(inputs, needs, strict=True)]
        wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need and alias is not None]
        found = iter(torch.autograd.grad(formula(*aliases), wanted, grad, create_graph=graph))
    return [next(found) if need else None for need in needs]


def _alias(tensor: Tensor | None, need: bool, graph: bool) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.view_as(tensor) if graph else tensor.detach().requires_grad_(need)


class _Recomputed(Node):
    @staticmethod
    def forward(ctx: Context, formula: Formula, *inputs: Tensor | None) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        # Autograd forbids in-place changes to a result that it takes for a view.
        return formula(*inputs).detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *differentiate(ctx.formula, ctx.saved_tensors, ctx.needs_input_grad[1:], grad)
