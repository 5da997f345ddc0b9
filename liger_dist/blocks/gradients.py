"""The parameters of one autograd node, and the sums of their gradients."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from liger_dist._internals.autograd import version
from liger_dist.ops._accumulation import may_accumulate
from liger_dist.ops._dispatch import math_dtype
from liger_dist.ops._head import add_product
from liger_dist.ops._layer import differentiate

# Gives what a formula must use in place of a parameter.
Alias = Callable[[Tensor], Tensor]
_IS_TRAINED = attrgetter("requires_grad")


def distinct(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [*{id(tensor): tensor for tensor in tensors if tensor is not None}.values()]


def any_trained(tensors: Iterable[Tensor | None]) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


class Parameters:
    """The blocks hold them, and only the trained ones are inputs of the node.

    None is saved through autograd: a pack hook costs the host time, and somebody's offload would copy the weights.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """`tensors` are `distinct`."""
        self._all = tensors if torch.is_grad_enabled() else ()
        self.trained, self._versions = [*filter(_IS_TRAINED, self._all)], [*map(version, self._all)]

    def gradients(self, node: Any = None) -> "Gradients":
        """In the backward of `node`, whose last inputs are the trained parameters."""
        if [*map(version, self._all)] != self._versions:
            raise RuntimeError(
                "a weight that is needed for gradient computation has been modified by an inplace operation; "
                "change it after backward, or clone it first"
            )
        return Gradients(self.trained, node)

    def by_formula(
        self, formula: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The gradients of the inputs and the trained parameters, with a graph, from `formula(alias, *inputs)`."""
        self.gradients()

        def total(*tensors: Tensor) -> Tensor:
            aliases = dict(zip(map(id, self.trained), tensors[len(inputs) :], strict=True))
            outputs = formula(lambda tensor: aliases.get(id(tensor), tensor), *tensors[: len(inputs)])
            return torch.stack([(out * grad).sum().double() for out, grad in zip(outputs, grads, strict=True)]).sum()

        tensors = (*inputs, *self.trained)
        needs = [tensor is not None and tensor.requires_grad for tensor in tensors]
        return differentiate(total, tensors, needs, grads[0].new_ones((), dtype=torch.float64))


class Gradients:
    """A parameter that is not trained gets no buffer, and no GEMM."""

    def __init__(self, trained: Sequence[Tensor], node: Any = None) -> None:
        self._sums: dict[int, Tensor | None] = dict.fromkeys(map(id, trained))
        self._node = node
        self.wide = False  # whether sums that start now are in fp32, because many terms will follow

    def wants(self, *parameters: Tensor | None) -> bool:
        return not self._sums.keys().isdisjoint(map(id, parameters))

    def add_product(self, parameter: Tensor, a: Tensor, b: Tensor, factor: float = 1) -> None:
        """`+= factor * a @ b`, straight into an earlier batch's gradient if that may be done."""
        total = self._sums[id(parameter)]
        if total is None and not self.wide:
            if parameter.is_leaf and parameter.grad is not None and may_accumulate(self._accumulator(parameter)):
                add_product(parameter.grad, a, b, False, factor)
                return
            if a.dtype == parameter.dtype and factor == 1:
                self._sums[id(parameter)] = torch.mm(a, b)
                return
        if first := total is None:
            dtype = math_dtype(parameter) if self.wide else parameter.dtype
            total = self._sums[id(parameter)] = a.new_empty(a.shape[0], b.shape[1], dtype=dtype)
        add_product(total, a, b, first, factor)  # type: ignore[arg-type]

    def _accumulator(self, parameter: Tensor) -> Any:
        return self._node and self._node.next_functions[[*self._sums].index(id(parameter)) - len(self._sums)][0]

    def add(self, parameter: Tensor | None, term: Tensor | None) -> None:
        if term is not None:
            total = self._sums[id(parameter)]
            self._sums[id(parameter)] = (term.float() if self.wide else term) if total is None else total.add_(term)

    def all(self) -> list[Tensor | None]:
        """In the order of the trained parameters. Autograd casts them to their types."""
        return list(self._sums.values())
