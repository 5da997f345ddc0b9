"""A frozen stack of matrices that is held in 4 bits, and is a tensor of its full shape to all code that reads it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from liger_dist._internals.autograd import written_by
from liger_dist._internals.subclass import COPIES, Wrapper, replaced, wrapper
from liger_dist.ops._dispatch import kernels, on_triton

_ATEN = torch.ops.aten
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NF4_BLOCK, MXFP4_BLOCK = 64, 32
_NESTED_BLOCK = 256
NF4_BYTES, MXFP4_BYTES = 0.5 + (1 + 4 / _NESTED_BLOCK) / NF4_BLOCK, 0.5 + 1 / MXFP4_BLOCK  # of a weight
_QUANTISED_AT_ONCE = 2**26  # bitsandbytes counts elements in 32 bits
# A larger stack takes several pieces, and a wait for the device. With a quarter of this, four layers of Qwen3 30B-A3B
# at 4 × 2048 tokens took 1.5 times as long as in bf16 on an H100.
BUFFER_BYTES = 2**30


class Codes(NamedTuple):
    """A weight is `levels[code] * scale`. Its block's scale is `scale_levels[byte]`, in NF4 `* nested + offset`."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # that the weights are rounded to
    data: Tensor  # two codes a byte
    levels: Tensor
    scales: Tensor  # a byte for each block
    scale_levels: Tensor
    nested: Tensor | None = None  # a number for each 256 blocks
    offset: Tensor | None = None

    @property
    def block(self) -> int:
        return MXFP4_BLOCK if self.nested is None else NF4_BLOCK

    def to(self, device: torch.device) -> "Codes":
        return self if device == self.data.device else replaced(Tensor, lambda it: it.to(device), self)

    def dequantise(self, first: int, out: Tensor) -> Tensor:
        """Fill `out` with the matrices from number `first` on."""
        start = first * math.prod(self.shape[1:])
        if on_triton(out):
            kernels("packed").dequantise(self, start, out)
            return out
        blocks = torch.arange(start // self.block, (start + out.numel()) // self.block, device=out.device)
        data, scales = self.data.view(-1, self.block // 2)[blocks], self.scale_levels[self.scales[blocks].int()]
        halves = [data & 15, data >> 4]
        if self.nested is not None and self.offset is not None:
            halves, scales = halves[::-1], scales * self.nested[blocks // _NESTED_BLOCK] + self.offset
        return out.copy_((self.levels[torch.stack(halves, 2).int()] * scales[:, None, None]).view(out.shape))


class Packed(Wrapper):
    """It stays in 4 bits when it is moved, cast, copied or transposed. Any other op gets its weights at full size.

    The scales are no parameters or buffers, so no engine casts them, and the state dict has its usual entries.
    """

    codes: Codes
    transposed: bool  # whether its matrices are the transposes of those in `codes`

    def __new__(cls, codes: Codes, transposed: bool = False, dtype: torch.dtype | None = None) -> "Packed":
        count, *sides = codes.shape
        form = torch.empty(count, *sides[:: -1 if transposed else 1], dtype=dtype or codes.dtype, device="meta")
        packed = wrapper(cls, form, codes.data.device)
        packed.codes, packed.transposed = codes, transposed
        return packed

    @classmethod
    def in_nf4(cls, stack: Tensor) -> "Packed":
        """The very bytes of `quantize_4bit(stack, quant_type="nf4", compress_statistics=True)`."""
        from bitsandbytes import functional

        pieces = stack.detach().flatten().split(_QUANTISED_AT_ONCE)
        found = [functional.quantize_4bit(it, blocksize=NF4_BLOCK, quant_type="nf4") for it in pieces]
        data, largest = torch.cat([it.flatten() for it, _ in found]), torch.cat([state.absmax for _, state in found])
        offset = largest.mean()
        scales, nested = functional.quantize_blockwise(largest - offset, blocksize=_NESTED_BLOCK)
        tables = found[0][1].code.float(), scales, nested.code.float(), nested.absmax, offset
        return cls(Codes(tuple(stack.shape), stack.dtype, data, *tables))

    @classmethod
    def of_mxfp4(cls, blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> "Packed":
        """gpt-oss's (experts, inputs, outputs), from its (experts, outputs, inputs / 32, 16) and their scales."""
        numbers = [*_E2M1, *(-it for it in _E2M1)], [*(2.0 ** (byte - 127) for byte in range(255)), math.nan]
        levels, powers = (torch.tensor(it, dtype=torch.float32, device=blocks.device) for it in numbers)
        shape = *blocks.shape[:2], blocks.shape[2] * MXFP4_BLOCK
        return cls(Codes(shape, dtype, blocks.flatten().clone(), levels, scales.flatten().clone(), powers), True)

    @property
    def stored_bytes(self) -> int:
        return sum(it.nbytes for it in self.codes if isinstance(it, Tensor))

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """`nn.Module.to` moves a parameter so."""
        if not isinstance(other, Packed):
            raise frozen_error()
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.codes, self.transposed = other.codes, other.transposed

    def pieces(self) -> Iterator[tuple[slice, Tensor]]:
        """A few matrices at a time, with their places in the stack. Each piece overwrites the one before."""
        codes, count = self.codes, len(self)
        step = buffer_bytes(codes.shape, codes.dtype.itemsize) // (math.prod(codes.shape[1:]) * codes.dtype.itemsize)
        buffer = torch.empty((step, *codes.shape[1:]), dtype=codes.dtype, device=self.device)
        for first in range(0, count, step):
            piece = codes.dequantise(first, buffer[: count - first]).to(self.dtype)
            yield slice(first, first + len(piece)), piece.mT if self.transposed else piece

    def dequantised(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for span, piece in () if self.is_meta else self.pieces():
            whole[span] = piece
        return whole

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Packed({'MXFP4' if self.codes.nested is None else 'NF4'}, {tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if op in COPIES:
            if (dtype := kwargs.get("dtype") or first.dtype).is_floating_point:
                return cls(first.codes.to(kwargs.get("device") or first.device), first.transposed, dtype)
        elif op is _ATEN.transpose.int and {args[1] % 3, args[2] % 3} == {1, 2}:
            return cls(first.codes, not first.transposed, first.dtype)
        elif op.overloadpacket is _ATEN.set_ and args[1] is first:  # as PEFT's parametrization does
            return first
        whole = replaced(Packed, Packed.dequantised, (args, kwargs))
        result = op(*whole[0], **whole[1])
        # DDP writes each weight back when it starts, and `load_state_dict` may. That is allowed if it changes nothing.
        for own, written in zip(written_by(op, args, kwargs), written_by(op, *whole), strict=True):
            if isinstance(own, Packed) and not torch.equal(own.dequantised(), written):
                raise frozen_error()
            result = own if result is written else result
        return result


def buffer_bytes(shape: tuple[int, ...], size: int) -> int:
    """For a stack with elements of `size` bytes, in pieces that are about equal."""
    matrix = math.prod(shape[1:]) * size
    pieces = -(-shape[0] // max(BUFFER_BYTES // matrix, 1))
    return -(-shape[0] // pieces) * matrix


def frozen_error() -> RuntimeError:
    return RuntimeError(
        "experts in 4 bits cannot be trained or changed; train adapters on them, and to merge those, "
        "load the model at full size"
    )
