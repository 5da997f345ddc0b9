"""A projection: a linear map outside autograd. Attention and the MLP multiply through nothing else."""

import sys
from collections.abc import Container, Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from liger_dist._internals.modules import own_tensor
from liger_dist.layers.weights import BackwardRun, Block, Planning, Run, Slot
from liger_dist.ops._float8 import Blocks
from liger_dist.ops._head import add_product
from liger_dist.ops._linear import weight_comes_first
from liger_dist.ops._low_rank import Dropout


class Matrices(NamedTuple):
    """Each output is `rows @ weight.T`, and with `low_rank`, `+ lora @ that.T`."""

    rows: Tensor
    weights: Sequence[Tensor]
    low_rank: Sequence[Tensor] = ()
    scales: Sequence[Tensor] = ()  # of the rows and of each weight, if those hold pairs of e4m3


class Transposed(NamedTuple):
    """The rows' gradient is `factor * grad @ weight`, and with `low_rank`, `+` the product of those two."""

    grad: Tensor
    weight: Tensor
    factor: float
    low_rank: Sequence[Tensor] = ()
    dropout: Dropout | None = None  # of that product
    # Those of `grad` and `weight`, if they hold pairs of e4m3. Both right operands are then transposed.
    scales: Sequence[Tensor] = ()


class Projection(Block):
    """Maps rows of `inputs` features to one result for each of `outputs`: q, k and v are one projection.

    Rows and results are matrices of `dtype`. `lora` is what `prepare` made of the same rows. Where the rows are a tile,
    `first` is the number of its first one.
    """

    inputs: int
    outputs: Sequence[int]
    dtype: torch.dtype
    orders: Sequence[Sequence[Slot]]  # for each output, its weights in the order in which stock's gradients arrive
    kept = 0  # bytes a token of `lora`
    temporary = 0  # bytes that it allocates for the length of one GEMM
    restores_type = False  # whether its module returns the type of its input, even under autocast
    casts_from = sys.maxsize  # the rows from which on it casts its operands to FP8, as their kernels may do for it

    def prepare(self, run: Run, rows: Tensor, first: int = 0) -> Tensor | None:
        """Return the LoRA activation, which is small and is kept for backward. None without adapters."""
        return None

    def forward(self, run: Run, rows: Tensor, lora: Tensor | None, outs: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """Return the results. They are written into `outs`, if that is given."""
        raise NotImplementedError

    def for_backward(self, run: Run, rows: Tensor) -> Tensor:
        """What to keep of the rows, and give to `backward` in their place."""
        return rows

    def backward(
        self,
        run: BackwardRun,
        grads: Sequence[Tensor],
        rows: Tensor | None,
        lora: Tensor | None,
        out: Tensor | None,
        first: int = 0,
    ) -> None:
        """With `rows`, add to the weights' gradients. With `out`, which may be `rows`, write the rows' there."""
        raise NotImplementedError

    def matrices(self, run: Run, rows: Tensor) -> Matrices | None:
        """The operands for a GEMM with an epilogue, or None if the map is more than such a product."""
        return None

    def matrices_back(self, run: BackwardRun, grad: Tensor, first: int) -> Transposed | None:
        """Such operands for the rows' gradient, if there is one output. They replace `backward` without rows."""
        return None

    def formula(self, run: Run, x: Tensor) -> list[Tensor]:
        """The same map under autograd, for second derivatives."""
        raise NotImplementedError


class Dense(Projection):
    """Weights of shape (outputs, inputs), each with a bias or None. Under autocast they are cast for each GEMM."""

    factor: float = 1  # of the result, which the GEMMs apply. Only without biases.
    is_float8 = False  # whether its weights are stored so

    def __init__(self, linears: Sequence[nn.Linear], planning: Planning) -> None:
        self.inputs, self.outputs = int(linears[0].in_features), [int(it.out_features) for it in linears]
        self.dtype, self.has_bias = planning.dtype, any(own_tensor(it, "bias") is not None for it in linears)
        self.weights = [self._weight_of(linear, planning) for linear in linears]
        self.biases = [planning.weight(linear, "bias", (linear.out_features,)) for linear in linears]
        triples = zip(linears, self.weights, self.biases, strict=True)
        self.orders = [
            (weight, bias)[
                :: 1 if weight_comes_first(own_tensor(it, "weight"), own_tensor(it, "bias"), self.dtype) else -1
            ]
            for it, weight, bias in triples
        ]
        self.slots = tuple(chain(*reversed(self.orders)))

    def _weight_of(self, linear: nn.Linear, planning: Planning) -> Slot:
        if own_tensor(linear, "weight").dtype != self.dtype:
            self.temporary = max(self.temporary, linear.out_features * self.inputs * self.dtype.itemsize)
        return planning.weight(linear, "weight", (linear.out_features, self.inputs))

    def matrix(self, run: Run, index: int) -> Tensor:
        weight = run.weights[self.weights[index]]
        return weight if weight.dtype == self.dtype else weight.to(self.dtype)

    def stored(self, run: Run, index: int) -> Tensor | Blocks:
        """A weight in a form from which it can be cast to FP8."""
        return self.matrix(run, index)

    def forward(
        self, run: Run, rows: Tensor, lora: Tensor | None, outs: Sequence[Tensor] = (), adds_to: Container[int] = ()
    ) -> Sequence[Tensor]:
        """`adds_to` has the indices of the `outs` to add to, and not overwrite. That needs a map with no bias."""
        results = []
        for index, slot in enumerate(self.biases):
            bias, matrix, out = run.weights[slot], self.matrix(run, index).t(), outs[index] if outs else None
            if out is not None and self.factor != 1:
                results.append(out.addmm_(rows, matrix, beta=0, alpha=self.factor))
            elif out is not None and index in adds_to:
                results.append(out.addmm_(rows, matrix))
            elif bias is None:
                results.append(torch.mm(rows, matrix, out=out))
            else:
                results.append(torch.addmm(bias.to(self.dtype), rows, matrix, out=out))
            del matrix  # which may be a copy
        return results

    def backward(
        self,
        run: BackwardRun,
        grads: Sequence[Tensor],
        rows: Tensor | None,
        lora: Tensor | None,
        out: Tensor | None,
        first: int = 0,
    ) -> None:
        if rows is not None:
            self.weight_grads(run, grads, rows)
            for grad, bias in zip(grads, self.biases, strict=True):
                if run.trained[bias]:
                    run.sink.add(run.weights[bias], grad.sum(0))
        if out is not None:
            self.input_grad(run, grads, out)

    def weight_grads(self, run: BackwardRun, grads: Sequence[Tensor], rows: Tensor) -> None:
        for grad, weight in zip(grads, self.weights, strict=True):
            if run.trained[weight]:
                run.sink.add_product(run.weights[weight], grad.t(), rows, self.factor)

    def input_grad(self, run: Run, grads: Sequence[Tensor], out: Tensor, add: bool = False) -> None:
        for index, grad in enumerate(grads):
            add_product(out, grad, self.matrix(run, index), index == 0 and not add, self.factor)

    def matrices(self, run: Run, rows: Tensor) -> Matrices | None:
        return None if self.has_bias else Matrices(rows, [self.matrix(run, it) for it in range(len(self.weights))])

    def matrices_back(self, run: BackwardRun, grad: Tensor, first: int) -> Transposed | None:
        return Transposed(grad, self.matrix(run, 0), self.factor)

    def formula(self, run: Run, x: Tensor) -> list[Tensor]:
        biases = [None if (bias := run.weights[slot]) is None else bias.to(self.dtype) for slot in self.biases]
        x = x if self.factor == 1 else x * self.factor
        return [F.linear(x, self.matrix(run, index), bias) for index, bias in enumerate(biases)]
