"""A projection: a linear map outside autograd. Attention and the MLP use nothing else."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor

from liger_dist.blocks.gradients import Alias, Gradients
from liger_dist.ops._dispatch import KERNEL_DTYPES
from liger_dist.ops._head import add_product
from liger_dist.ops._layer import ORDINARY
from liger_dist.ops._linear import linear_order


class Projection:
    """Maps rows of `inputs` features to one result for each of `outputs`: q, k and v are one projection.

    Rows and results are matrices of `dtype`. `low` is what `prepare` made of the same rows.
    """

    inputs: int
    outputs: Sequence[int]
    dtype: torch.dtype
    kept = 0  # bytes a token of `low`
    temporary = 0  # bytes that it allocates for the length of one GEMM

    def parameters(self) -> Sequence[Tensor | None]:
        raise NotImplementedError

    def gradient_order(self) -> Iterator[Tensor | None]:
        """The parameters as their gradients arrive in stock code, if that calls the outputs' modules in turn."""
        raise NotImplementedError

    def obstacle(self, x: Tensor, autocast: bool) -> str | None:
        """Why its tensors, as they are in this call, cannot be multiplied by rows on the device of `x`."""
        raise NotImplementedError

    def prepare(self, rows: Tensor) -> Tensor | None:
        """Whatever is small, and needed again in backward."""
        return None

    def forward(self, rows: Tensor, low: Tensor | None, outs: Sequence[Tensor] = ()) -> list[Tensor]:
        """Into `outs`, if they are given."""
        raise NotImplementedError

    def backward(
        self, grads: Sequence[Tensor], rows: Tensor | None, low: Tensor | None, sums: Gradients, out: Tensor | None
    ) -> None:
        """With `rows`, add to the parameters' gradients. With `out`, which may be `rows`, write the rows' there."""
        raise NotImplementedError

    def matrices(self) -> Sequence[Tensor] | None:
        """If the map is nothing but `rows @ matrix.T` for each output: those, for a GEMM with an epilogue."""
        return None

    def formula(self, alias: Alias, x: Tensor) -> list[Tensor]:
        """The same map under autograd, for second derivatives."""
        raise NotImplementedError


class Dense(Projection):
    """Weights of shape (outputs, inputs), each with a bias or None. Under autocast they are cast for each GEMM."""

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

    def gradient_order(self) -> Iterator[Tensor | None]:
        for weight, bias in zip(self.weights[::-1], self.biases[::-1], strict=True):
            yield from linear_order(weight, bias, self.dtype)

    def obstacle(self, x: Tensor, autocast: bool) -> str | None:
        for weight, bias, size in zip(self.weights, self.biases, self.outputs, strict=True):
            if reason := unfit(weight, (size, self.inputs), x, None if autocast else self.dtype):
                return reason
            if bias is not None and (reason := unfit(bias, (size,), x, None if autocast else self.dtype)):
                return reason
        return None

    def forward(self, rows: Tensor, low: Tensor | None, outs: Sequence[Tensor] = ()) -> list[Tensor]:
        return [
            torch.mm(rows, self.matrix(index).T, out=out)
            if bias is None
            else torch.addmm(bias.to(self.dtype), rows, self.matrix(index).T, out=out)
            for index, (bias, out) in enumerate(zip_longest(self.biases, outs))
        ]

    def backward(
        self, grads: Sequence[Tensor], rows: Tensor | None, low: Tensor | None, sums: Gradients, out: Tensor | None
    ) -> None:
        for grad, weight, bias in zip(grads, self.weights, self.biases, strict=True) if rows is not None else ():
            if sums.wants(weight):
                sums.add_product(weight, grad.T, rows)  # type: ignore[arg-type]
            if bias is not None and sums.wants(bias):
                sums.add(bias, grad.sum(0))
        for index, grad in enumerate(grads if out is not None else ()):
            add_product(out, grad, self.matrix(index), index == 0)  # type: ignore[arg-type]

    def matrices(self) -> Sequence[Tensor] | None:
        plain = all(bias is None for bias in self.biases)
        return [self.matrix(index) for index in range(len(self.weights))] if plain else None

    def formula(self, alias: Alias, x: Tensor) -> list[Tensor]:
        cast = [None if tensor is None else alias(tensor).to(self.dtype) for tensor in self.parameters()]
        return [F.linear(x, cast[index], cast[len(self.weights) + index]) for index in range(len(self.weights))]  # type: ignore[arg-type]


def unfit(tensor: Tensor, shape: tuple[int, ...], x: Tensor, dtype: torch.dtype | None) -> str | None:
    """Why the blocks cannot read a parameter. Without a `dtype`, any that the kernels take will do."""
    if type(tensor) not in ORDINARY:
        return f"a weight is a {type(tensor).__name__}, with operations of its own"
    if tensor.shape != shape or tensor.device != x.device:
        return "a weight is sharded, or on another device, while the layer runs"
    if tensor.dtype not in KERNEL_DTYPES or dtype not in (None, tensor.dtype):
        return "its weights and its input differ in type, with no autocast"
    return None
