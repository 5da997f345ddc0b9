"""The gradients of a head, summed chunk by chunk and held until the incoming gradient is known.

A chunk arrives as `grads`, in 16 bits, and `units`, one fp32 factor a token: the logits' gradient is their product. So
nothing underflows in fp16 before the loss scale arrives, and the softmax needs no pass of its own to normalise it.
"""

from copy import copy
from typing import Literal, TypeVar

import torch
from torch import Tensor

from liger_dist.ops._dispatch import kernels, math_dtype, on_triton
from liger_dist.ops._head import ALIGNMENT, MOST_16_BIT_SUMMANDS, Head, add_product, slabs, widens
from liger_dist.ops._tokens import Tokens

# A slab of the weight's gradient that stays in an H100's L2 between its GEMM and its fold.
SLAB_BYTES = 32 * 2**20
# How a 16-bit weight's gradient is summed: as finely as its own size allows, in an fp32 buffer, or with no buffer wider
# than bf16 however many chunks there are.
Summing = Literal["fine", "fp32", "narrow"]
_Holder = TypeVar("_Holder")


class HeadGradients:
    """Each of the three gets a buffer and a GEMM only if `needs` says so."""

    def __init__(self, head: Head, tokens: Tokens, needs: tuple[bool, ...], chunks: int, summing: Summing) -> None:
        hidden, weight, bias = head.hidden, head.weight, head.bias
        self._tokens, self._columns = tokens, weight.shape[1]
        self._narrow = summing == "narrow" and head.dtype == torch.bfloat16 and head.vocabulary % ALIGNMENT == 0
        self._dtypes = (hidden.dtype, weight.dtype, None if bias is None else bias.dtype)
        self._hidden = self._weight = self._bias = None
        if needs[0]:
            allocate = hidden.new_empty if tokens.index is None else hidden.new_zeros
            dtype = torch.float32 if hidden.dtype == torch.float16 else hidden.dtype
            self._hidden = allocate(hidden.shape, dtype=dtype)
        if needs[1]:
            self._weight = _WeightSum(weight, head.dtype, chunks, summing)
        if bias is not None and needs[2]:
            self._bias = bias.new_zeros(bias.shape, dtype=math_dtype(bias))

    def add_parameters(self, hidden: Tensor, grads: Tensor, units: Tensor) -> None:
        """Add a chunk to the gradients of the weight and the bias."""
        if self._weight is None and self._bias is None:
            return
        common = None
        if grads.dtype == torch.float16:  # the units themselves would underflow
            common = units.amax()
            units = units / common
        if self._weight is not None:
            hidden = hidden[:, -self._columns :]
            scaled = hidden.new_empty(hidden.shape)
            scale_rows(hidden, units, scaled)
            self._weight.add(grads.T, scaled, common)
        if self._bias is not None:
            sums = self._bias.new_empty(grads.shape[1], 8)  # eight equal columns keep the GEMM aligned
            columns = units.to(grads.dtype)[:, None].repeat(1, 8)
            for part in slabs(grads.shape[1]):
                add_product(sums[part], grads.T[part], columns, first=True)
            self._bias += sums[:, 0] if common is None else sums[:, 0] * common

    def add_hidden(self, span: slice, weight: Tensor, grads: Tensor, units: Tensor) -> None:
        if self._hidden is None:
            return
        product = grads @ weight if self._narrow else _long_product(grads, weight, units.dtype)
        rows, index = self._hidden.view(-1, weight.shape[1]), self._tokens.index
        if index is None:
            scale_rows(product, units, rows[span])
        else:
            scale_rows(product, units, rows, index[span])

    def scale_tokens(self, factors: Tensor) -> None:
        """Multiply the hidden states' gradient by one factor for each counted token."""
        if self._hidden is not None:
            rows = self._hidden.view(-1, self._hidden.shape[-1])
            scale_rows(rows, self._tokens.spread(factors).reshape(-1).contiguous(), rows)

    def clone(self) -> "HeadGradients":
        """With buffers of its own, for a backward that is not the last."""
        other = _with_cloned_tensors(self)
        other._weight = self._weight and _with_cloned_tensors(self._weight)
        return other

    def finish(self, factor: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients times `factor`, in their tensors' types. This overwrites the buffers."""
        weight = None if self._weight is None else self._weight.finish(factor)
        grads = _scaled(self._hidden, factor), weight, _scaled(self._bias, factor)
        return tuple(None if grad is None else grad.to(dtype) for grad, dtype in zip(grads, self._dtypes, strict=True))


def _with_cloned_tensors(holder: _Holder) -> _Holder:
    other = copy(holder)
    vars(other).update({name: it.clone() for name, it in vars(holder).items() if isinstance(it, Tensor)})
    return other


def _long_product(grads: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`grads @ weight`. A result of too few tiles to fill the card comes as a stack of parts that do."""
    (count, vocabulary), width, done = grads.shape, weight.shape[1], 0
    tiles = -(-count // 128) * -(-width // 256)
    idle = (
        kernels("runtime").multiprocessors(grads.device)
        if grads.is_cuda and grads.dtype.itemsize == 2 and widens(grads)
        else 0
    )
    rounds = 1 if idle // tiles * tiles >= 0.95 * idle else 4  # one is enough if it fills the card
    parts = min(rounds * idle // tiles, vocabulary // 4096) if tiles < 0.9 * idle else 0
    if parts > 1:
        done = vocabulary // (parts * ALIGNMENT) * parts * ALIGNMENT
        left, right = grads[:, :done].view(count, parts, -1).transpose(0, 1), weight[:done].view(parts, -1, width)
        product = torch.bmm(left, right, out_dtype=dtype)
        first = product[0]
    else:
        product = first = grads.new_empty(count, width, dtype=dtype)
    for part in slabs(vocabulary):
        if part.stop > done:
            rest = slice(max(part.start, done), part.stop)
            add_product(first, grads[:, rest], weight[rest], first=rest.start == 0)
    return product


class _WeightSum:
    """The weight's gradient, in a buffer of the weight's own size unless fp32 is asked for.

    Where bf16 is too coarse (many chunks) or fp16 too narrow, the buffer holds fp16 rows with an fp32 unit each: eight
    times finer than bf16, with the range of fp32. It is converted in place at the end.
    """

    def __init__(self, weight: Tensor, compute: torch.dtype, chunks: int, summing: Summing) -> None:
        self._dtype, self._empty = weight.dtype, True
        dtype = math_dtype(weight) if summing == "fp32" else weight.dtype
        coarse = chunks > MOST_16_BIT_SUMMANDS and summing != "narrow"
        packed = dtype.itemsize == 2 and (torch.float16 in (dtype, compute) or coarse)
        self._total = weight.new_empty(weight.shape, dtype=torch.float16 if packed else dtype)
        self._units = weight.new_empty(weight.shape[0], dtype=torch.float32) if packed else None

    def add(self, a: Tensor, b: Tensor, unit: Tensor | None) -> None:
        """Add `a @ b * unit`."""
        total, (vocabulary, width) = self._total, self._total.shape
        if self._units is None and unit is None:
            for part in slabs(vocabulary):
                add_product(total[part], a[part], b, self._empty)
        else:
            dtype = torch.float32 if a.dtype == torch.float16 else a.dtype
            parts = slabs(vocabulary, SLAB_BYTES // (width * dtype.itemsize))
            buffer = total.new_empty(parts[0].stop, width, dtype=dtype)
            for part in parts:
                product = buffer[: part.stop - part.start]
                add_product(product, a[part], b, first=True)
                self._fold(part, product, unit)
        self._empty = False

    def _fold(self, part: slice, product: Tensor, unit: Tensor | None) -> None:
        total = self._total[part]
        if self._units is not None and on_triton(total):
            kernels("rescale").fold(total, self._units[part], product, unit, self._empty)
            return
        value = product.float() if unit is None else product.mul_(unit)
        if self._units is None:
            total.copy_(value) if self._empty else total.add_(value)
            return
        if not self._empty:
            value.addcmul_(total, self._units[part, None])
        self._units[part] = pack_rows(value, total)

    def finish(self, factor: Tensor | None) -> Tensor | None:
        if self._empty:
            return self._total.zero_()
        if self._units is None:
            return _scaled(self._total, factor)
        out = self._total.view(self._dtype)
        scale_rows(self._total, self._units if factor is None else self._units * factor, out)
        return out


def pack_rows(values: Tensor, out: Tensor) -> Tensor:
    """Write `values` to `out` in units that fill the range of fp16, and return them: a power of two for each row."""
    exponents = torch.linalg.vector_norm(values, float("inf"), dim=1).log2().floor() - 13
    units = exponents.clamp(min=-100).exp2()
    out.copy_(values.div_(units[:, None]))
    return units


def scale_rows(source: Tensor, units: Tensor, out: Tensor, index: Tensor | None = None) -> None:
    """`out[index] = source * units[:, None]`, rounded once. `out` may lie in the memory of `source`.

    On a GPU `source` may be a stack of parts, which are summed.
    """
    if on_triton(source):
        kernels("rescale").scale_rows(source, units, out, index)
        return
    step = max(2**20 // source.shape[1], 1)
    for start in range(0, source.shape[0], step):
        rows = slice(start, start + step)
        out[rows if index is None else index[rows]] = (source[rows] * units[rows, None]).to(out.dtype)


def _scaled(values: Tensor | None, factor: Tensor | None) -> Tensor | None:
    if values is None or factor is None:
        return values
    if on_triton(values):
        kernels("rescale").scale(values, factor)
    else:
        values.mul_(factor.item() if values.is_cpu else factor)  # as a tensor it would be rounded to 16 bits first
    return values
