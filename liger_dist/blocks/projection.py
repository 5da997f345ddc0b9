"""A projection: a linear map outside autograd. Attention and the MLP use nothing else."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._head import add_product
from liger_dist.ops._layer import ORDINARY
from liger_dist.ops._linear import linear_order
from liger_dist.ops._low_rank import Dropout


class Matrices(NamedTuple):
    """Each output is `rows @ weight.T`, and with `low_rank`, `+ low @ that.T`."""

    weights: Sequence[Tensor]
    low_rank: Sequence[Tensor] = ()


class Transposed(NamedTuple):
    """The rows' gradient is `factor * grad @ weight`, and with `low_rank`, `+` the product of those two."""

    weight: Tensor
    factor: float
    low_rank: Sequence[Tensor] = ()
    dropout: Dropout | None = None  # of that product


class Projection:
    """Maps rows of `inputs` features to one result for each of `outputs`: q, k and v are one projection.

    Rows and results are matrices of `dtype`. `low` is what `prepare` made of the same rows. Where the rows are a tile,
    `first` is the number of its first one.
    """

    inputs: int
    outputs: Sequence[int]
    dtype: torch.dtype
    kept = 0  # bytes a token of `low`
    temporary = 0  # bytes that it allocates for the length of one GEMM
    random = False  # whether it has dropout
    fetches = False  # whether `begin` makes an engine gather weights
    lasting = (
        False  # whether its modules' attributes are all that it depends on, so that it may serve the next call too
    )

    def unshared(self) -> "Projection":
        """For one call: a copy, if it is `random`, since a backward needs the seeds of its own forward."""
        return self

    def begin(self, device: torch.device, needs_input_grad: bool) -> None:
        """Called once in each run of the layer, before all below but `obstacle`, and in the order of the model."""

    def parameters(self) -> Sequence[Tensor | None]:
        raise NotImplementedError

    def gradient_order(self) -> Iterator[Tensor | None]:
        """The parameters as their gradients arrive in stock code, if that calls the outputs' modules in turn."""
        for index in reversed(range(len(self.outputs))):
            yield from self.order_of(index)

    def order_of(self, index: int) -> Iterator[Tensor | None]:
        """The same for one output."""
        raise NotImplementedError

    def obstacle(self, x: Tensor, autocast: bool) -> str | None:
        """Why its tensors, as they are in this call, cannot be multiplied by rows on the device of `x`."""
        raise NotImplementedError

    def prepare(self, rows: Tensor, first: int = 0) -> Tensor | None:
        """Whatever is small, and needed again in backward."""
        return None

    def forward(self, rows: Tensor, low: Tensor | None, outs: Sequence[Tensor] = ()) -> list[Tensor]:
        """Into `outs`, if they are given."""
        raise NotImplementedError

    def backward(
        self, grads: Sequence[Tensor], rows: Any, low: Any, sums: Gradients, out: Tensor | None, first: int = 0
    ) -> None:
        """With `rows`, add to the parameters' gradients. With `out`, which may be `rows`, write the rows' there."""
        raise NotImplementedError

    def matrices(self) -> Matrices | None:
        """For a GEMM with an epilogue, if the map is nothing more."""
        return None

    def matrices_back(self, grad: Tensor, sums: Gradients, first: int) -> Transposed | None:
        """The same in place of `backward` without rows, for a projection with one output."""
        return None

    def formula(self, alias: Alias, x: Tensor) -> list[Tensor]:
        """The same map under autograd, for second derivatives."""
        raise NotImplementedError


class Dense(Projection):
    """Weights of shape (outputs, inputs), each with a bias or None. Under autocast they are cast for each GEMM."""

    lasting = True
    factor: float = 1  # of the result, which the GEMMs apply. Only without biases.

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        inputs: int,
        outputs: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        self.weights, self.biases, self.inputs, self.outputs, self.dtype = weights, biases, inputs, outputs, dtype

    @property
    def temporary(self) -> int:  # type: ignore[override]
        cast = [size for size, weight in zip(self.outputs, self.weights, strict=True) if weight.dtype != self.dtype]
        return max(cast, default=0) * self.inputs * self.dtype.itemsize

    def matrix(self, index: int) -> Tensor:
        weight = self.weights[index]
        return weight if weight.dtype == self.dtype else weight.to(self.dtype)

    def parameters(self) -> Sequence[Tensor | None]:
        return (*self.weights, *self.biases)

    def order_of(self, index: int) -> Iterator[Tensor | None]:
        return linear_order(self.weights[index], self.biases[index], self.dtype)

    def obstacle(self, x: Tensor, autocast: bool) -> str | None:
        dtype = None if autocast else self.dtype
        for index, bias in enumerate(self.biases):
            if reason := self.unfit_weight(index, x, dtype):
                return reason
            if bias is not None and (reason := unfit(bias, (self.outputs[index],), x, dtype)):
                return reason
        return None

    def unfit_weight(self, index: int, x: Tensor, dtype: torch.dtype | None) -> str | None:
        return unfit(self.weights[index], (self.outputs[index], self.inputs), x, dtype)

    def forward(self, rows: Tensor, low: Tensor | None, outs: Sequence[Tensor] = ()) -> list[Tensor]:
        return list(map(self.product, range(len(self.outputs)), repeat(rows), outs or repeat(None)))

    def product(self, index: int, rows: Tensor, out: Any, add: bool = False) -> Tensor:
        """One output, into `out` unless that is None, or added to it."""
        bias, matrix = self.biases[index], self.matrix(index).t()
        if self.factor != 1:
            return out.addmm_(rows, matrix, beta=0, alpha=self.factor)
        if add:
            return (out if bias is None else out.add_(bias)).addmm_(rows, matrix)
        if bias is None:
            return torch.mm(rows, matrix, out=out)
        return torch.addmm(bias.to(self.dtype), rows, matrix, out=out)

    def backward(
        self, grads: Sequence[Tensor], rows: Any, low: Any, sums: Gradients, out: Tensor | None, first: int = 0
    ) -> None:
        for grad, weight, bias in zip(grads, self.weights, self.biases, strict=True) if rows is not None else ():
            if sums.wants(weight):
                sums.add_product(weight, grad.t(), rows, self.factor)
            if bias is not None and sums.wants(bias):
                sums.add(bias, grad.sum(0))
        if out is not None:
            self.input_grad(grads, out)

    def input_grad(self, grads: Sequence[Tensor], out: Tensor, add: bool = False) -> None:
        for index, grad in enumerate(grads):
            add_product(out, grad, self.matrix(index), index == 0 and not add, self.factor)

    def matrices(self) -> Matrices | None:
        plain = all(bias is None for bias in self.biases)
        return Matrices([self.matrix(index) for index in range(len(self.weights))]) if plain else None

    def matrices_back(self, grad: Tensor, sums: Gradients, first: int) -> Transposed | None:
        return Transposed(self.matrix(0), self.factor)

    def formula(self, alias: Alias, x: Tensor) -> list[Tensor]:
        biases = [None if bias is None else alias(bias).to(self.dtype) for bias in self.biases]
        weights = [
            alias(it).to(self.dtype) if it.requires_grad else self.matrix(i) for i, it in enumerate(self.weights)
        ]
        x = x if self.factor == 1 else x * self.factor
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def unfit(tensor: Tensor, shape: tuple[int, ...], x: Tensor, dtype: torch.dtype | None) -> str | None:
    """Why the blocks cannot read a parameter. Without a `dtype`, any that the kernels take will do."""
    if type(tensor) not in ORDINARY:
        return f"a weight is a {type(tensor).__name__}, with operations of its own"
    if tensor.shape != shape or tensor.device != x.device:
        return "a weight is sharded, or on another device, while the layer runs"
    if tensor.dtype not in KERNEL_DTYPES or dtype not in (None, tensor.dtype):
        return "its weights and its input differ in type, with no autocast"
    return None
