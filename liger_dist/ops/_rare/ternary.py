"""Weights of -1, 0, 1 or 2, packed into bytes, and their product with int8 activations."""

import torch
from torch import Tensor

from liger_dist.ops._dispatch import kernels, runs_kernels, without_autocast
from liger_dist.ops._layer import check_device

_EXACT_DEPTH = 2**16  # fp32 holds any sum of so many products of a weight and an int8 value


def pack_weights(intweights: Tensor, bits: int = 2) -> Tensor:
    """The i-th field of each byte holds the i-th part of the rows, plus one. Missing rows are packed as -1."""
    shifts = _shifts(bits)
    if intweights.numel() and not -1 <= int(intweights.min()) <= int(intweights.max()) < 2**bits - 1:
        raise ValueError(f"{bits} bits hold weights from -1 to {2**bits - 2}; quantise them to that range")
    if intweights.is_floating_point() and not torch.equal(intweights, intweights.round()):
        raise ValueError("the weights must be whole numbers; round them")
    rows = -(-len(intweights) // len(shifts))
    packed = intweights.new_zeros(rows, *intweights.shape[1:], dtype=torch.uint8)
    for shift, part in zip(shifts, intweights.split(max(rows, 1)), strict=False):
        packed[: len(part)] |= (part.int() + 1).to(torch.uint8) << shift
    return packed


def unpack_weights(packed: Tensor, bits: int = 2) -> Tensor:
    """The reverse of `pack_weights`, in int32."""
    return torch.cat([(packed >> shift) & (2**bits - 1) for shift in _shifts(bits)]).int() - 1


def _shifts(bits: int) -> range:
    if bits not in (1, 2, 4, 8):
        raise ValueError(f"bits must be 1, 2, 4 or 8, not {bits!r}")
    return range(0, 8, bits)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ unpack_weights(b)` in int32. a: (rows, depth) in int8; b: (depth / 4, width) in uint8."""
    if a.dtype != torch.int8 or b.dtype != torch.uint8:
        raise TypeError(f"a must be int8 and b uint8, not {a.dtype} and {b.dtype}; make b with pack_weights")
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != 4 * len(b):
        raise ValueError(f"a {tuple(a.shape)} needs four columns for each row of b {tuple(b.shape)}; see pack_weights")
    check_device("b", b, a)
    if runs_kernels(a) and kernels("rare.ternary").runs_on(a.device):
        return kernels("rare.ternary").matmul(a.contiguous(), b.contiguous())
    out = a.new_zeros(len(a), b.shape[1], dtype=torch.int32)
    with without_autocast(a):
        for columns, rows in zip(a.split(_EXACT_DEPTH, 1), unpack_weights(b).split(_EXACT_DEPTH), strict=True):
            out += (columns.float() @ rows.float()).int()
    return out
